//! Master weights: the `f32` values behind `bf16` and `f16` state, in which updates too small for those dtypes add up.

use sintered_ir::{Kind, Spec};

use super::{Buffer, State};
use crate::error::OrPanic;
use crate::formula::formula;
use crate::{DType, Result, Tensor, trace};

/// The dtype in which state of `dtype` is updated.
pub fn widened(dtype: DType) -> DType {
    if dtype.is_float() { Kind::of(dtype).dtype() } else { dtype }
}

/// What a narrow weight would be if it had never been rounded. For any other weight it is empty.
///
/// An element of the master counts only while it rounds to the weight. So whatever sets, loads or casts the weight
/// wins without knowing of its masters, and a master of zeros is a fresh one.
#[derive(Clone, Debug)]
pub struct Master(pub Buffer);

impl Default for Master {
    fn default() -> Self {
        Self(Buffer::optional())
    }
}

impl Master {
    /// The unsaved master for updates that belong to no optimiser.
    pub fn of(weight: &dyn State) -> &Self {
        weight.cell().master.get_or_init(Self::default)
    }

    /// Fits the master to the weight as that is now stored, and gives it if the weight needs one. The fitting is never
    /// part of a trace.
    #[track_caller]
    pub fn beside(&self, weight: &dyn State) -> Option<&Buffer> {
        trace::suspended(|| self.fit(weight)).or_panic().then_some(&self.0)
    }

    fn fit(&self, weight: &dyn State) -> Result<bool> {
        let cell = (&self.0 as &dyn State).cell();
        if weight.cell().inspect(|spec, _| widened(spec.dtype) == spec.dtype) {
            if cell.inspect(|spec, _| spec.numel() > 0) {
                cell.write(Some(Buffer::nothing()));
            }
            return Ok(false);
        }
        let ((narrow, device), own) = (weight.cell().describe(), cell.describe());
        let spec = Spec::new(DType::F32, narrow.layout);
        if own.0.shape() != spec.shape() {
            cell.write(Some(Tensor::filled(&spec, device, 0)?));
        } else if (&own.0, own.1) != (&spec, device) {
            cell.write(Some(cell.value().try_conform(&spec)?.try_to(device)?));
        }
        Ok(true)
    }

    /// The values that `weights` stand for, given the same elements of their master.
    #[track_caller]
    pub fn resolve(master: &Tensor, weights: &Tensor) -> Tensor {
        Self::resolving().apply(&[master, weights])
    }

    fn resolving() -> &'static crate::Formula {
        formula!("master_weight", |master, weight| {
            master.cast(weight.dtype()).eq(weight).select(master, weight.cast(DType::F32))
        })
    }

    /// Has `change` update the weight: through its master, if it needs one.
    #[track_caller]
    pub fn update(&self, weight: &dyn State, change: impl FnOnce(&dyn State)) {
        let Some(master) = self.beside(weight) else { return change(weight) };
        Self::resolving().update(&[master], &[&weight.cell().value()]);
        change(master);
        formula!("master_weight", |_weight, master| master).update(&[weight], &[&master.tensor()]);
    }

    /// The weight's value at the master's precision.
    #[track_caller]
    pub fn read(&self, weight: &dyn State) -> Tensor {
        let value = weight.cell().value();
        self.beside(weight).map_or_else(|| value.clone(), |master| Self::resolve(&master.tensor(), &value))
    }
}

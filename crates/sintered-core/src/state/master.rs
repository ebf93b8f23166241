//! Master weights: `f32` copies of `bf16` and `f16` state, in which updates that are too small for 16 bits can add up.
//!
//! See Micikevicius et al., "Mixed Precision Training" (2018).

use sintered_ir::{Kind, Spec};

use super::{Buffer, State};
use crate::error::OrPanic;
use crate::formula::formula;
use crate::{DType, Result, Tensor, trace};

/// The dtype in which values of `dtype` are updated and summed: `f32` for a 16-bit float, and otherwise `dtype` itself.
pub fn widened(dtype: DType) -> DType {
    if dtype.is_float() { Kind::of(dtype).dtype() } else { dtype }
}

/// The unrounded `f32` value of a 16-bit weight. For any other weight the buffer is empty.
///
/// An element of the master is valid only while it rounds to the weight's element. Otherwise the weight's element is
/// used. So code that sets, loads or casts a weight need not know of its master, and a master can start as zeros.
#[derive(Clone, Debug)]
pub struct MasterWeight(pub Buffer);

impl Default for MasterWeight {
    fn default() -> Self {
        Self(Buffer::optional())
    }
}

impl MasterWeight {
    /// The master for updates that no optimiser makes, such as `lerp_from`. It is not saved.
    pub fn of(weight: &dyn State) -> &Self {
        weight.cell().master.get_or_init(Self::default)
    }

    /// The master's buffer, if `weight` is 16-bit. The buffer is first given the weight's current shape, layout and
    /// device, which always happens eagerly.
    #[track_caller]
    pub fn buffer_for(&self, weight: &dyn State) -> Option<&Buffer> {
        trace::suspended(|| self.fit(weight)).or_panic().then_some(&self.0)
    }

    /// Makes the buffer match `weight`, and returns whether `weight` needs a master at all.
    fn fit(&self, weight: &dyn State) -> Result<bool> {
        let cell = (&self.0 as &dyn State).cell();
        if weight.cell().inspect(|spec, _| widened(spec.dtype) == spec.dtype) {
            if cell.inspect(|spec, _| spec.numel() > 0) {
                cell.write(Some(Buffer::nothing()));
            }
            return Ok(false);
        }
        let (weight_spec, device) = weight.cell().describe();
        let (own_spec, own_device) = cell.describe();
        let spec = Spec::new(DType::F32, weight_spec.layout);
        if own_spec.shape() != spec.shape() {
            cell.write(Some(Tensor::filled(&spec, device, 0)?));
        } else if own_spec != spec || own_device != device {
            cell.write(Some(cell.value().try_conform(&spec)?.try_to(device)?));
        }
        Ok(true)
    }

    /// The unrounded values of `weights`: the elements of `master` where those are valid, and else those of `weights`.
    #[track_caller]
    pub fn resolve(master: &Tensor, weights: &Tensor) -> Tensor {
        Self::resolving().apply(&[master, weights])
    }

    fn resolving() -> &'static crate::Formula {
        formula!("master_weight", |master, weight| {
            master.cast(weight.dtype()).eq(weight).select(master, weight.cast(DType::F32))
        })
    }

    /// Calls `change` to update the weight. For a 16-bit weight, `change` updates the master, and the weight is rounded
    /// from it.
    #[track_caller]
    pub fn update(&self, weight: &dyn State, change: impl FnOnce(&dyn State)) {
        let Some(master) = self.buffer_for(weight) else { return change(weight) };
        Self::resolving().update(&[master], &[&weight.cell().value()]);
        change(master);
        formula!("master_weight", |_weight, master| master).update(&[weight], &[&master.tensor()]);
    }

    /// As [`MasterWeight::update`], where `change` updates only the rows `ids`.
    #[track_caller]
    pub fn update_rows(&self, weight: &dyn State, ids: &Tensor, change: impl FnOnce(&dyn State)) {
        let Some(master) = self.buffer_for(weight) else { return change(weight) };
        let rows_of = |state: &dyn State| state.cell().value().index_select(0, &ids.clamp_min(0));
        Self::resolving().update_rows(&[master], ids, &[&rows_of(weight)]);
        change(master);
        formula!("master_weight", |_weight, master| master).update_rows(&[weight], ids, &[&rows_of(master)]);
    }

    /// The weight's unrounded value.
    #[track_caller]
    pub fn read(&self, weight: &dyn State) -> Tensor {
        let value = weight.cell().value();
        self.buffer_for(weight).map_or_else(|| value.clone(), |master| Self::resolve(&master.tensor(), &value))
    }
}

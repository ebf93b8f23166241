//! A shared slot for one tensor. Every read and write of state goes through here.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{RwLock, RwLockWriteGuard};
use sintered_ir::Spec;
use smallvec::SmallVec;

use super::State;
use crate::dispatch::Outputs;
use crate::error::{InOp, OrPanic, require};
use crate::{DType, Device, Result, Tensor, no_grad};

pub struct Cell {
    id: u64,
    content: RwLock<Content>,
}

#[derive(Clone)]
pub(super) enum Content {
    Empty,
    /// Untracked, and without gaps.
    Value(Tensor),
    /// To be computed when first read, and then converted to this spec and device.
    Lazy(Spec, Device, Arc<dyn Fn() -> Tensor + Send + Sync>),
    /// To become zeros like whatever another cell holds when this one is first read.
    ZerosLike(Arc<Cell>),
}

impl Cell {
    pub(super) fn new(content: Content) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { id: NEXT.fetch_add(1, Relaxed), content: RwLock::new(content) })
    }

    #[track_caller]
    pub(super) fn holding(value: &Tensor) -> Arc<Self> {
        Self::new(Content::Value(value.detach().try_pack().or_panic()))
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// What a cell that is never empty holds, or will.
    pub(crate) fn describe(&self) -> (Spec, Device) {
        match &*self.content.read() {
            Content::Empty => unreachable!("only gradients can be absent"),
            Content::Value(value) => (value.spec().clone(), value.device()),
            Content::Lazy(spec, device, _) => (spec.clone(), *device),
            Content::ZerosLike(model) => model.describe(),
        }
    }

    pub(crate) fn read(&self) -> Option<Tensor> {
        match &*self.content.read() {
            Content::Empty => return None,
            Content::Value(value) => return Some(value.clone()),
            Content::Lazy(..) | Content::ZerosLike(_) => {}
        }
        self.lock().value().cloned()
    }

    /// The value of a cell that is never empty.
    pub(crate) fn value(&self) -> Tensor {
        self.read().expect("only gradients can be absent")
    }

    /// `value` must be untracked and without gaps.
    pub(crate) fn write(&self, value: Option<Tensor>) {
        *self.content.write() = value.map_or(Content::Empty, Content::Value);
    }

    /// Changes the dtype, layout or device, without computing a lazy value.
    pub(super) fn convert(&self, change: impl FnOnce(&mut Spec, &mut Device)) -> Result<()> {
        if matches!(*self.content.read(), Content::Empty) {
            return Ok(());
        }
        let (mut spec, mut device) = self.describe();
        change(&mut spec, &mut device);
        let mut content = self.content.write();
        *content = match &*content {
            Content::Empty => Content::Empty,
            Content::Value(value) => Content::Value(value.try_conform(&spec)?.try_to(device)?),
            Content::Lazy(_, _, init) => Content::Lazy(spec, device, init.clone()),
            Content::ZerosLike(_) => Content::Value(Tensor::filled(&spec, device, 0)?),
        };
        Ok(())
    }

    /// Casts a float value; others stay as they are.
    pub(super) fn cast(&self, dtype: DType) -> Result<()> {
        require!(dtype.is_float(), "cast", "state can be cast only to a float dtype, not {dtype}");
        self.convert(|spec, _| spec.dtype = if spec.dtype.is_float() { dtype } else { spec.dtype })
    }

    /// Locks the cell for writing, with any lazy value computed.
    fn lock(&self) -> RwLockWriteGuard<'_, Content> {
        let mut content = self.content.write();
        let value = match &*content {
            Content::Empty | Content::Value(_) => return content,
            Content::Lazy(spec, device, init) => {
                let value = no_grad(|| init()).detach();
                assert!(value.shape() == spec.shape(), "lazy state of shape {:?} was given {value:?}", spec.shape());
                value.try_conform(spec).and_then(|value| value.try_to(*device))
            }
            Content::ZerosLike(model) => {
                let (spec, device) = model.describe();
                Tensor::filled(&spec, device, 0)
            }
        };
        *content = Content::Value(value.or_panic());
        content
    }

    fn is_lazy(&self) -> bool {
        matches!(*self.content.read(), Content::Lazy(..) | Content::ZerosLike(_))
    }
}

impl Content {
    fn value(&self) -> Option<&Tensor> {
        match self {
            Self::Value(value) => Some(value),
            _ => None,
        }
    }
}

/// The values of the states being updated. More tensors may be pushed after them.
pub(crate) type Values = SmallVec<[Tensor; 12]>;

/// Replaces the values of `states` by what `change` makes of them, as one step for any other thread. `change` holds the
/// cells' own references, so it may overwrite those that nobody else holds. If it fails, nothing changes.
pub(crate) fn update(
    op: &str,
    states: &[&dyn State],
    change: impl FnOnce(&mut Values) -> Result<Outputs>,
) -> Result<()> {
    require!(!states.is_empty(), op, "there is no state to update");
    let mut cells: SmallVec<[(&Cell, usize); 4]> = states.iter().map(|state| &**state.cell()).zip(0..).collect();
    cells.sort_unstable_by_key(|(cell, _)| cell.id);
    require!(cells.windows(2).all(|pair| pair[0].0.id != pair[1].0.id), op, "the same state is updated twice");
    // A lazy value may look at another of these cells, so it is computed before any is locked.
    cells.iter().filter(|(cell, _)| cell.is_lazy()).for_each(|(cell, _)| drop(cell.lock()));

    let mut locks: SmallVec<[_; 4]> = cells.iter().map(|&(cell, index)| (index, cell.lock())).collect();
    locks.sort_unstable_by_key(|&(index, _)| index);
    let mut taken = Taken { locks, values: Values::new() };
    for (_, content) in &mut taken.locks {
        if let Content::Value(value) = std::mem::replace(&mut **content, Content::Empty) {
            taken.values.push(value);
        }
    }
    let results = change(&mut taken.values).in_op(op)?;
    taken.values.iter_mut().zip(results).for_each(|(value, result)| *value = result);
    Ok(())
}

/// Values taken out of locked cells. They go back when this is dropped, also by a panic.
struct Taken<'a> {
    locks: SmallVec<[(usize, RwLockWriteGuard<'a, Content>); 4]>,
    values: Values,
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.locks
            .iter_mut()
            .zip(self.values.drain(..))
            .for_each(|((_, content), value)| **content = Content::Value(value));
    }
}

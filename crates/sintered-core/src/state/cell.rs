//! A shared slot for one tensor. Every read and write of state goes through here, and so through any open trace.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{ArcRwLockReadGuard, ArcRwLockWriteGuard, RawRwLock, RwLock, RwLockReadGuard, RwLockWriteGuard};
use sintered_ir::Spec;
use smallvec::SmallVec;

use super::{Master, State, widened};
use crate::custom_op::refuse_deadlock;
use crate::dispatch::Outputs;
use crate::error::{InOp, OrPanic, require};
use crate::{DType, Device, Error, Precision, Result, Tensor, no_grad, trace, with_precision};

/// The mutable slot behind a `Param`, a `Buffer` or a `Hyper`. It holds one tensor at a time.
pub struct Cell {
    id: u64,
    /// Rises whenever the content may have changed, while it is locked.
    version: AtomicU64,
    /// False once the content is known not to be lazy, which it never becomes again.
    may_be_lazy: AtomicBool,
    content: Arc<RwLock<Content>>,
    /// See [`Master::of`].
    pub(super) master: OnceLock<Master>,
}

#[derive(Clone)]
pub(crate) enum Content {
    Empty,
    /// Untracked, and without gaps.
    Value(Tensor),
    /// To be computed when first read, and then converted to this spec and device.
    Lazy(Spec, Device, Arc<dyn Fn() -> Tensor + Send + Sync>),
    /// To become zeros like whatever another cell holds when this one is first read.
    ZerosLike(Model),
}

/// The cell that zeros take their form from.
#[derive(Clone)]
pub(crate) struct Model {
    pub cell: Arc<Cell>,
    /// Whether the zeros are `f32` where the cell holds a narrower float.
    pub is_widened: bool,
}

impl Model {
    fn describe(&self) -> (Spec, Device) {
        let (spec, device) = self.cell.describe();
        (if self.is_widened { Spec::new(widened(spec.dtype), spec.layout) } else { spec }, device)
    }

    fn inspect<R>(&self, f: impl FnOnce(&Spec, Device) -> R) -> R {
        let (spec, device) = self.describe();
        f(&spec, device)
    }
}

const PRESENT: &str = "only gradients can be absent";

impl Cell {
    pub(super) fn new(content: Content) -> Arc<Self> {
        let content = Arc::new(RwLock::new(content));
        Arc::new(Self {
            id: trace::next_id(),
            version: AtomicU64::new(0),
            may_be_lazy: AtomicBool::new(true),
            content,
            master: OnceLock::new(),
        })
    }

    #[track_caller]
    pub(super) fn holding(value: &Tensor) -> Arc<Self> {
        Self::new(Content::Value(trace::resolved(&value.detach().try_pack().or_panic())))
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    #[doc(hidden)]
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    /// What a cell that is never empty holds, or will.
    #[doc(hidden)]
    pub fn describe(self: &Arc<Self>) -> (Spec, Device) {
        self.inspect(|spec, device| (spec.clone(), device))
    }

    /// Shows `f` what [`Cell::describe`] would give.
    #[doc(hidden)]
    pub fn inspect<R>(self: &Arc<Self>, f: impl FnOnce(&Spec, Device) -> R) -> R {
        if trace::is_open() {
            // Reading it makes the trace depend on what was found.
            let value = self.value();
            return f(value.spec(), value.device());
        }
        match &*self.shared() {
            Content::Empty => unreachable!("{PRESENT}"),
            Content::Value(value) => f(value.spec(), value.device()),
            Content::Lazy(spec, device, _) => f(spec, *device),
            Content::ZerosLike(model) => model.inspect(f),
        }
    }

    pub(crate) fn read(self: &Arc<Self>) -> Option<Tensor> {
        match trace::with(|trace| trace.current(self)) {
            None => self.stored(),
            Some(Some(current)) => current,
            Some(None) => {
                let stored = self.stored();
                trace::with(|trace| trace.discover(self, stored)).flatten()
            }
        }
    }

    /// The value of a cell that is never empty.
    pub(crate) fn value(self: &Arc<Self>) -> Tensor {
        self.read().expect(PRESENT)
    }

    fn stored(&self) -> Option<Tensor> {
        trace::note_state_access();
        match &*self.shared() {
            Content::Empty => return None,
            Content::Value(value) => return Some(value.clone()),
            Content::Lazy(..) | Content::ZerosLike(_) => {}
        }
        self.lock().value().cloned()
    }

    /// `value` must be untracked and without gaps.
    pub(crate) fn write(self: &Arc<Self>, value: Option<Tensor>) {
        if trace::is_open() {
            trace::with(|trace| trace.write(self, value));
        } else {
            *self.changing() = value.map_or(Content::Empty, Content::Value);
        }
    }

    /// Changes the dtype, layout or device, without computing a lazy value.
    pub(crate) fn convert(self: &Arc<Self>, op: &str, change: impl FnOnce(&mut Spec, &mut Device)) -> Result<()> {
        if trace::with(|trace| trace.is_outside(self.id)) == Some(true) {
            return Err(Error::invalid(op, trace::would_freeze("do it between calls")));
        }
        if matches!(*self.shared(), Content::Empty) {
            return Ok(());
        }
        let (mut spec, mut device) = self.describe();
        change(&mut spec, &mut device);
        let old = if trace::is_open() { Content::Value(self.value()) } else { self.shared().clone() };
        match old {
            Content::Empty => {}
            Content::Value(value) => self.write(Some(value.try_conform(&spec)?.try_to(device)?)),
            Content::Lazy(..) => {
                if let Content::Lazy(old_spec, old_device, _) = &mut *self.changing() {
                    (*old_spec, *old_device) = (spec, device);
                    return Ok(());
                }
                // Another thread has computed it meanwhile.
                self.write(Some(self.value().try_conform(&spec)?.try_to(device)?));
            }
            Content::ZerosLike(_) => self.write(Some(Tensor::filled(&spec, device, 0)?)),
        }
        Ok(())
    }

    /// Casts a float value; others stay as they are.
    pub(super) fn cast(self: &Arc<Self>, dtype: DType) -> Result<()> {
        require!(dtype.is_float(), "cast", "state can be cast only to a float dtype, not {dtype}");
        self.convert("cast", |spec, _| spec.dtype = if spec.dtype.is_float() { dtype } else { spec.dtype })
    }

    /// The cell must be locked for writing, so this needs no atomic addition.
    fn raise_version(&self) {
        self.version.store(self.version() + 1, Relaxed);
    }

    /// Waits for a lock that was not free, unless it is this thread's own.
    #[cold]
    fn wait_for<G>(&self, lock: impl FnOnce() -> G) -> G {
        refuse_deadlock(self.id);
        lock()
    }

    fn shared(&self) -> RwLockReadGuard<'_, Content> {
        self.content.try_read_recursive().unwrap_or_else(|| self.wait_for(|| self.content.read()))
    }

    fn changing(&self) -> RwLockWriteGuard<'_, Content> {
        trace::note_state_access();
        let content = self.content.try_write().unwrap_or_else(|| self.wait_for(|| self.content.write()));
        self.raise_version();
        content
    }

    /// Locks the cell for writing, with any lazy value computed. That is never part of a trace.
    fn lock(&self) -> RwLockWriteGuard<'_, Content> {
        let mut content = self.changing();
        let value = trace::suspended(|| match &*content {
            Content::Empty | Content::Value(_) => None,
            Content::Lazy(spec, device, init) => {
                let value = crate::autograd::untaped(|| with_precision(Precision::F32, || no_grad(|| init())).detach());
                assert!(value.shape() == spec.shape(), "lazy state of shape {:?} was given {value:?}", spec.shape());
                Some(crate::autograd::untaped(|| value.try_conform(spec)?.try_to(*device)))
            }
            Content::ZerosLike(model) => {
                let (spec, device) = model.describe();
                Some(crate::autograd::untaped(|| Tensor::filled(&spec, device, 0)))
            }
        });
        if let Some(value) = value {
            *content = Content::Value(value.or_panic());
        }
        content
    }

    /// Locks the cell while others are locked too, as for a compiled call. Cells must be locked in the order of their ids.
    pub(crate) fn hold(&self, to_write: bool) -> Held {
        if !to_write {
            let content = self.content.try_read_arc().unwrap_or_else(|| self.wait_for(|| self.content.read_arc()));
            return Held::Shared(content);
        }
        let content = self.content.try_write_arc().unwrap_or_else(|| self.wait_for(|| self.content.write_arc()));
        self.raise_version();
        Held::Exclusive(content)
    }

    /// Computes the value, if it is still lazy. That may look at other cells, so none may be locked.
    #[inline]
    pub(super) fn compute_lazy(&self) {
        if !self.may_be_lazy.load(Relaxed) {
            return;
        }
        if matches!(*self.shared(), Content::Lazy(..) | Content::ZerosLike(_)) {
            drop(self.lock());
        }
        self.may_be_lazy.store(false, Relaxed);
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

/// A locked cell.
pub(crate) enum Held {
    Shared(ArcRwLockReadGuard<RawRwLock, Content>),
    Exclusive(ArcRwLockWriteGuard<RawRwLock, Content>),
}

impl Held {
    /// `None` if the cell is empty or still lazy.
    pub fn value(&self) -> Option<&Tensor> {
        match self {
            Self::Shared(content) => content.value(),
            Self::Exclusive(content) => content.value(),
        }
    }

    pub fn value_mut(&mut self) -> Option<&mut Tensor> {
        match self.content_mut() {
            Content::Value(value) => Some(value),
            _ => None,
        }
    }

    pub fn set(&mut self, value: Option<Tensor>) {
        *self.content_mut() = value.map_or(Content::Empty, Content::Value);
    }

    fn content_mut(&mut self) -> &mut Content {
        match self {
            Self::Shared(_) => unreachable!("a cell that is written is locked for writing"),
            Self::Exclusive(content) => content,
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
    let change = |values: &mut Values| {
        let Some(open) = super::gate() else { return change(values) };
        let old = values.clone();
        let keep = |(new, old): (&Tensor, &Tensor)| open.where_cond(new, old).try_conform(new.spec());
        change(values)?.iter().zip(&old).map(keep).collect()
    };
    if trace::is_open() {
        let results = change(&mut states.iter().map(|state| state.cell().value()).collect()).in_op(op)?;
        states.iter().zip(results).for_each(|(state, result)| state.cell().write(Some(result)));
        return Ok(());
    }
    cells.iter().for_each(|(cell, _)| cell.compute_lazy());

    let mut locks: SmallVec<[_; 4]> = cells.iter().map(|&(cell, index)| (index, cell.changing())).collect();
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

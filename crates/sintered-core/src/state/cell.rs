//! The shared slot behind every parameter, buffer and `Hyper`, with its lock and its lazy initialisation.
//!
//! Every read and write of state goes through here. While a trace is open, they go to the trace's own copy of the cell.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{ArcRwLockReadGuard, ArcRwLockWriteGuard, RawRwLock, RwLock, RwLockReadGuard, RwLockWriteGuard};
use sintered_ir::Spec;
use smallvec::SmallVec;

use super::lock_order::lock_order;
use super::{MasterWeight, State, widened};
use crate::custom_op::refuse_deadlock;
use crate::dispatch::Outputs;
use crate::error::{InOp, OrPanic, require};
use crate::{DType, Device, Error, Precision, Result, Tensor, no_grad, trace, with_precision};

/// The mutable slot behind a `Param`, a `Buffer` or a `Hyper`. It holds one tensor at a time.
pub struct StateCell {
    id: u64,
    /// It rises each time that the cell is locked for writing. A compiled plan repacks a weight when this has changed.
    version: AtomicU64,
    /// It turns false once the content is known to be initialised, which saves later calls a lock.
    may_be_lazy: AtomicBool,
    content: Arc<RwLock<CellContent>>,
    /// See [`MasterWeight::of`].
    pub(super) master: OnceLock<MasterWeight>,
}

#[derive(Clone)]
pub(crate) enum CellContent {
    /// No value. Only a gradient's cell can be empty.
    Empty,
    /// A tensor that is detached from autograd and dense in memory.
    Value(Tensor),
    /// `init` runs on the first read, and its result is converted to `spec` and moved to `device`.
    Lazy { spec: Spec, device: Device, init: Arc<dyn Fn() -> Tensor + Send + Sync> },
    /// On the first read, this becomes zeros that are like the value that another cell holds then.
    ZerosLike(ZerosTemplate),
}

/// The cell from which lazy zeros take their shape, layout, dtype and device.
#[derive(Clone)]
pub(crate) struct ZerosTemplate {
    pub cell: Arc<StateCell>,
    /// Whether the zeros are `f32` if the cell holds a 16-bit float.
    pub at_least_f32: bool,
}

impl ZerosTemplate {
    fn describe(&self) -> (Spec, Device) {
        let (spec, device) = self.cell.describe();
        (if self.at_least_f32 { Spec::new(widened(spec.dtype), spec.layout) } else { spec }, device)
    }

    fn inspect<R>(&self, f: impl FnOnce(&Spec, Device) -> R) -> R {
        let (spec, device) = self.describe();
        f(&spec, device)
    }
}

const ONLY_GRADIENTS_ARE_ABSENT: &str = "only gradients can be absent";

impl StateCell {
    pub(super) fn new(content: CellContent) -> Arc<Self> {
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
        Self::new(CellContent::Value(trace::materialized_if_constant(&value.detach().try_pack().or_panic())))
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    #[doc(hidden)]
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    /// The spec and device of the value, without initialising a lazy one. The cell must not be empty.
    #[doc(hidden)]
    pub fn describe(self: &Arc<Self>) -> (Spec, Device) {
        self.inspect(|spec, device| (spec.clone(), device))
    }

    /// Calls `f` on what [`StateCell::describe`] would return, without cloning it.
    #[doc(hidden)]
    pub fn inspect<R>(self: &Arc<Self>, f: impl FnOnce(&Spec, Device) -> R) -> R {
        if trace::is_open() {
            // A real read makes the trace guard on the spec and the device.
            let value = self.value();
            return f(value.spec(), value.device());
        }
        match &*self.read_lock() {
            CellContent::Empty => unreachable!("{ONLY_GRADIENTS_ARE_ABSENT}"),
            CellContent::Value(value) => f(value.spec(), value.device()),
            CellContent::Lazy { spec, device, .. } => f(spec, *device),
            CellContent::ZerosLike(template) => template.inspect(f),
        }
    }

    /// The current value or, inside a trace, a placeholder for it. `None` if the cell is empty.
    pub(crate) fn read(self: &Arc<Self>) -> Option<Tensor> {
        if !trace::is_open() {
            return self.stored();
        }
        if let Some(seen) = trace::with(|trace| trace.seen_cell(self).map(|seen| seen.current.clone())).flatten() {
            return seen;
        }
        // Initialising a lazy value applies ops, which is not allowed inside `trace::with`.
        let stored = self.stored();
        trace::with(|trace| trace.first_read(self, stored)).flatten()
    }

    /// The value of a cell that is never empty.
    pub(crate) fn value(self: &Arc<Self>) -> Tensor {
        self.read().expect(ONLY_GRADIENTS_ARE_ABSENT)
    }

    /// The value that the cell really holds, whether or not a trace is open.
    fn stored(&self) -> Option<Tensor> {
        trace::note_state_access();
        match &*self.read_lock() {
            CellContent::Empty => return None,
            CellContent::Value(value) => return Some(value.clone()),
            CellContent::Lazy { .. } | CellContent::ZerosLike(_) => {}
        }
        self.lock_initialized().value().cloned()
    }

    /// Stores `value`, which must be detached and dense in memory. Inside a trace, only the trace's copy changes.
    pub(crate) fn write(self: &Arc<Self>, value: Option<Tensor>) {
        if trace::is_open() {
            trace::with(|trace| trace.write(self, value));
        } else {
            *self.write_lock() = value.map_or(CellContent::Empty, CellContent::Value);
        }
    }

    /// Converts the value to the dtype, layout or device that `change` sets. A lazy value stays lazy.
    pub(crate) fn convert(self: &Arc<Self>, op: &str, change: &dyn Fn(&mut Spec, &mut Device)) -> Result<()> {
        if trace::with(|trace| trace.is_external(self.id)) == Some(true) {
            return Err(Error::invalid(op, trace::would_freeze("do it between calls")));
        }
        if matches!(*self.read_lock(), CellContent::Empty) {
            return Ok(());
        }
        let (mut spec, mut device) = self.describe();
        change(&mut spec, &mut device);
        let old = if trace::is_open() { CellContent::Value(self.value()) } else { self.read_lock().clone() };
        match old {
            CellContent::Empty => {}
            CellContent::Value(value) => self.write(Some(value.try_conform(&spec)?.try_to(device)?)),
            CellContent::Lazy { .. } => {
                if let CellContent::Lazy { spec: old_spec, device: old_device, .. } = &mut *self.write_lock() {
                    (*old_spec, *old_device) = (spec, device);
                    return Ok(());
                }
                // Another thread has initialised it meanwhile.
                self.write(Some(self.value().try_conform(&spec)?.try_to(device)?));
            }
            CellContent::ZerosLike(_) => self.write(Some(Tensor::filled(&spec, device, 0)?)),
        }
        Ok(())
    }

    /// Casts a float value; others stay as they are.
    pub(super) fn cast(self: &Arc<Self>, dtype: DType) -> Result<()> {
        require!(dtype.is_float(), "cast", "state can be cast only to a float dtype, not {dtype}");
        self.convert("cast", &|spec, _| spec.dtype = if spec.dtype.is_float() { dtype } else { spec.dtype })
    }

    /// The cell must be locked for writing, so this needs no atomic addition.
    fn raise_version(&self) {
        self.version.store(self.version() + 1, Relaxed);
    }

    /// Blocks on a lock that was not free. It panics instead if this thread's own compiled call holds the lock.
    #[cold]
    fn wait_for<G>(&self, lock: impl FnOnce() -> G) -> G {
        refuse_deadlock(self.id);
        lock()
    }

    fn read_lock(&self) -> RwLockReadGuard<'_, CellContent> {
        self.content.try_read_recursive().unwrap_or_else(|| self.wait_for(|| self.content.read()))
    }

    fn write_lock(&self) -> RwLockWriteGuard<'_, CellContent> {
        trace::note_state_access();
        let content = self.content.try_write().unwrap_or_else(|| self.wait_for(|| self.content.write()));
        self.raise_version();
        content
    }

    /// Locks the cell for writing, and initialises a lazy value. The initialisation always runs eagerly, even in a
    /// trace.
    fn lock_initialized(&self) -> RwLockWriteGuard<'_, CellContent> {
        let mut content = self.write_lock();
        let value = trace::suspended(|| match &*content {
            CellContent::Empty | CellContent::Value(_) => None,
            CellContent::Lazy { spec, device, init } => {
                let value = crate::autograd::untaped(|| with_precision(Precision::F32, || no_grad(|| init())).detach());
                assert!(value.shape() == spec.shape(), "lazy state of shape {:?} was given {value:?}", spec.shape());
                Some(crate::autograd::untaped(|| value.try_conform(spec)?.try_to(*device)))
            }
            CellContent::ZerosLike(template) => {
                let (spec, device) = template.describe();
                Some(crate::autograd::untaped(|| Tensor::filled(&spec, device, 0)))
            }
        });
        if let Some(value) = value {
            *content = CellContent::Value(value.or_panic());
        }
        content
    }

    /// Locks the cell with a guard that owns its lock. To lock several cells, lock them in the order of their ids.
    pub(crate) fn lock(&self, to_write: bool) -> CellGuard {
        if !to_write {
            let content = self.content.try_read_arc().unwrap_or_else(|| self.wait_for(|| self.content.read_arc()));
            return CellGuard::Shared(content);
        }
        let content = self.content.try_write_arc().unwrap_or_else(|| self.wait_for(|| self.content.write_arc()));
        self.raise_version();
        CellGuard::Exclusive(content)
    }

    /// Initialises the value if it is still lazy. That may read other cells, so the caller must hold no cell's lock.
    #[inline]
    pub(super) fn initialize(&self) {
        if !self.may_be_lazy.load(Relaxed) {
            return;
        }
        if matches!(*self.read_lock(), CellContent::Lazy { .. } | CellContent::ZerosLike(_)) {
            drop(self.lock_initialized());
        }
        self.may_be_lazy.store(false, Relaxed);
    }
}

impl CellContent {
    fn value(&self) -> Option<&Tensor> {
        match self {
            Self::Value(value) => Some(value),
            _ => None,
        }
    }
}

/// A cell's lock, held for reading or for writing.
pub(crate) enum CellGuard {
    Shared(ArcRwLockReadGuard<RawRwLock, CellContent>),
    Exclusive(ArcRwLockWriteGuard<RawRwLock, CellContent>),
}

impl CellGuard {
    /// `None` if the cell is empty or still lazy.
    pub fn value(&self) -> Option<&Tensor> {
        match self {
            Self::Shared(content) => content.value(),
            Self::Exclusive(content) => content.value(),
        }
    }

    pub fn value_mut(&mut self) -> Option<&mut Tensor> {
        match self.content_mut() {
            CellContent::Value(value) => Some(value),
            _ => None,
        }
    }

    pub fn set(&mut self, value: Option<Tensor>) {
        *self.content_mut() = value.map_or(CellContent::Empty, CellContent::Value);
    }

    fn content_mut(&mut self) -> &mut CellContent {
        match self {
            Self::Shared(_) => unreachable!("a cell that is written is locked for writing"),
            Self::Exclusive(content) => content,
        }
    }
}

/// The values of the state that [`update`] changes. An op's other inputs may be pushed after them.
pub(crate) type StateValues = SmallVec<[Tensor; 12]>;

/// Atomically replaces the values of `states` by the results of `change`, which is called once. If it fails, nothing
/// changes.
///
/// The values are moved out of their cells while `change` runs. So if nobody else holds one, an op can overwrite it in
/// place.
pub(crate) fn update(
    op: &str,
    states: &[&dyn State],
    change: &mut dyn FnMut(&mut StateValues) -> Result<Outputs>,
) -> Result<()> {
    require!(!states.is_empty(), op, "there is no state to update");
    let order = lock_order(&mut states.iter().map(|state| state.cell().id));
    require!(order.windows(2).all(|pair| pair[0].0 != pair[1].0), op, "the same state is updated twice");
    if trace::is_open() {
        let mut values = StateValues::new();
        states.iter().for_each(|state| values.push(state.cell().value()));
        let results = change_if_allowed(&mut values, change).in_op(op)?;
        states.iter().zip(results).for_each(|(state, result)| state.cell().write(Some(result)));
        return Ok(());
    }
    order.iter().for_each(|&(_, position)| states[position].cell().initialize());

    let mut taken = TakenValues { locks: SmallVec::new(), values: StateValues::new() };
    taken.locks.resize_with(states.len(), || None);
    for &(_, position) in &order {
        taken.locks[position] = Some(states[position].cell().write_lock());
    }
    for content in taken.locks.iter_mut().flatten() {
        if let CellContent::Value(value) = std::mem::replace(&mut **content, CellContent::Empty) {
            taken.values.push(value);
        }
    }
    let results = change_if_allowed(&mut taken.values, change).in_op(op)?;
    taken.values.iter_mut().zip(results).for_each(|(value, result)| *value = result);
    Ok(())
}

/// The results of `change`, or the old values where this thread's update condition is false.
fn change_if_allowed(
    values: &mut StateValues,
    change: &mut dyn FnMut(&mut StateValues) -> Result<Outputs>,
) -> Result<Outputs> {
    let Some(condition) = super::update_condition() else { return change(values) };
    let old_values = values.to_vec();
    let mut results = change(values)?;
    for (new, old) in results.iter_mut().zip(&old_values) {
        *new = condition.where_cond(&*new, old).try_conform(new.spec())?;
    }
    Ok(results)
}

/// Values that were moved out of locked cells. Dropping this moves them back, so a panic leaves no cell empty.
struct TakenValues<'a> {
    /// In the order of the values. All are `Some` once the cells are locked.
    locks: SmallVec<[Option<RwLockWriteGuard<'a, CellContent>>; 4]>,
    values: StateValues,
}

impl Drop for TakenValues<'_> {
    fn drop(&mut self) {
        for (content, value) in self.locks.iter_mut().flatten().zip(self.values.drain(..)) {
            **content = CellContent::Value(value);
        }
    }
}

//! Trainable state.

use std::sync::{Arc, OnceLock};

use sintered_ir::{Layout, Spec};

use super::cell::Content;
use super::{Cell, Flag, RowGrad, Rows, tensor_state, widened};
use crate::autograd::{Edge, attach_rows};
use crate::error::{InOp, OrPanic, require};
use crate::tensor::sizes;
use crate::{DType, Device, Result, Shape, Tensor, is_grad_enabled};

/// A float tensor that is trained: it has a gradient, and an optimiser can change it.
///
/// A clone is another handle to the same parameter, which is how weights are tied.
#[derive(Clone)]
pub struct Param(Arc<Shared>);

struct Shared {
    value: Arc<Cell>,
    grad: Arc<Cell>,
    /// Only tables whose layers ask for it have this, so that no other parameter pays for guarding it.
    row_grad: OnceLock<Arc<RowGrad>>,
    frozen: Flag,
    leaf: Edge,
}

tensor_state!(Param);

impl Param {
    /// A parameter that starts as `value`.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        assert!(value.dtype().is_float(), "Param::new: a parameter must be a float tensor, not {}", value.dtype());
        Self::of(Cell::holding(&value), false)
    }

    /// An `f32` parameter whose value `init` computes when it is first read. If it is set before then, as loading
    /// weights does, `init` never runs.
    #[track_caller]
    pub fn lazy(shape: impl Shape, init: impl Fn() -> Tensor + Send + Sync + 'static) -> Self {
        let shape = sizes("Param::lazy", &shape.list()).or_panic();
        let spec = Spec::contiguous(DType::F32, &shape).in_op("Param::lazy").or_panic();
        Self::of(Cell::new(Content::Lazy(spec, Device::cpu(), Arc::new(init))), false)
    }

    fn of(value: Arc<Cell>, frozen: bool) -> Self {
        let grad = Cell::new(Content::Empty);
        let leaf = Edge::param(value.clone(), grad.clone());
        let frozen = Flag::new("whether a parameter is frozen", frozen);
        Self(Arc::new(Shared { value, grad, row_grad: OnceLock::new(), frozen, leaf }))
    }

    /// Keeps the elements in memory with their axes nested in this order, outermost first. Only speed depends on it:
    /// convolution reads weights stored in the order `[2, 3, 1, 0]` without a copy.
    #[track_caller]
    pub fn stored_in_order(self, order: impl Shape) -> Self {
        let order = sizes("stored_in_order", &order.list()).or_panic();
        let layout = Layout::ordered(&self.shape(), &order).in_op("stored_in_order").or_panic();
        for cell in [&self.0.value, &self.0.grad] {
            cell.convert("stored_in_order", |spec, _| spec.layout = layout.clone()).or_panic();
        }
        self
    }

    /// The current value. Gradients flow from it to this parameter, unless that is frozen or recording is off. Later
    /// updates do not change it.
    pub fn tensor(&self) -> Tensor {
        let mut value = self.0.value.value();
        if is_grad_enabled() && !self.is_frozen() {
            value.set_origin(self.0.leaf.clone());
        }
        value
    }

    /// The sum of the gradients since it was last cleared, if there were any. One that is held as rows is made dense.
    pub fn grad(&self) -> Option<Tensor> {
        self.unrounded_grad().map(|grad| grad.cast(self.dtype()))
    }

    /// The gradient as it is held. That of a narrow parameter is `f32` once it has been added to or scaled.
    #[doc(hidden)]
    pub fn unrounded_grad(&self) -> Option<Tensor> {
        let rows = self.0.row_grad.get().and_then(|held| held.read()).map(|rows| rows.to_dense(self.shape()[0]));
        let wide = |x: Tensor| x.cast(widened(x.dtype()));
        self.0.grad.read().into_iter().chain(rows).reduce(|dense, rows| wide(dense) + wide(rows))
    }

    /// Lets this table hold a gradient as rows.
    #[doc(hidden)]
    pub fn allow_row_grad(&self) {
        self.row_grad_slot();
    }

    fn row_grad_slot(&self) -> &Arc<RowGrad> {
        self.0.row_grad.get_or_init(RowGrad::new)
    }

    /// The rows of this table that `ids` names. Their gradients are held as rows: those named by `owners`, which is
    /// `ids` with `-1` for each row that is to get none.
    #[doc(hidden)]
    pub fn rows(&self, ids: &Tensor, owners: &Tensor) -> Result<Tensor> {
        let table = self.tensor();
        let rows = table.detach().try_index_select(0, ids)?;
        Ok(attach_rows(&table, self.row_grad_slot(), owners, rows))
    }

    /// The gradient, if all of it is held as rows.
    #[doc(hidden)]
    pub fn row_grad(&self) -> Option<Rows> {
        self.0.row_grad.get()?.read().filter(|_| self.0.grad.read().is_none())
    }

    /// The elements of the gradient that need not be zero: all of them, unless it is held as rows.
    #[doc(hidden)]
    pub fn grad_values(&self) -> Option<Tensor> {
        self.row_grad().map(|rows| rows.values).or_else(|| self.unrounded_grad())
    }

    /// Replaces what [`Param::grad_values`] gave. Zeros must have stayed zeros, and the dtype may have been widened.
    #[track_caller]
    #[doc(hidden)]
    pub fn set_grad_values(&self, values: Tensor) {
        match self.row_grad() {
            Some(Rows { ids, .. }) => self.row_grad_slot().write(Some(Rows { ids, values })).or_panic(),
            None => {
                let spec = Spec::new(values.dtype(), self.0.value.describe().0.layout);
                self.store_grad(Some(values.detach().try_conform(&spec).or_panic()));
            }
        }
    }

    /// Replaces the value by one of the same shape, dtype and device.
    #[track_caller]
    pub fn set(&self, value: Tensor) {
        self.0.value.write(Some(self.replacement(&value)));
    }

    /// What [`Param::set`] would store.
    #[track_caller]
    #[doc(hidden)]
    pub fn replacement(&self, value: &Tensor) -> Tensor {
        let value = super::gate::passed(value.detach(), || self.0.value.value());
        self.fitted("Param::set", &value).or_panic()
    }

    /// Replaces the gradient by a tensor like the parameter, or clears it with `None`.
    #[track_caller]
    pub fn set_grad(&self, grad: impl Into<Option<Tensor>>) {
        let grad = grad.into().map(|grad| self.fitted("Param::set_grad", &grad));
        self.store_grad(grad.transpose().or_panic());
    }

    fn store_grad(&self, grad: Option<Tensor>) {
        self.0.row_grad.get().into_iter().flat_map(|held| held.cells()).for_each(|cell| cell.write(None));
        self.0.grad.write(grad);
    }

    /// Clears the gradient.
    pub fn zero_grad(&self) {
        self.set_grad(None);
    }

    /// Stops gradients from reaching this parameter, and clears the one it has, so that optimisers skip it.
    #[track_caller]
    pub fn freeze(&self) {
        self.0.frozen.set("freeze", true);
        self.zero_grad();
    }

    /// Undoes [`freeze`](Self::freeze).
    #[track_caller]
    pub fn unfreeze(&self) {
        self.0.frozen.set("unfreeze", false);
    }

    /// Whether the parameter is frozen.
    pub fn is_frozen(&self) -> bool {
        self.0.frozen.get()
    }

    /// Moves the value and the gradient to `device`.
    #[track_caller]
    pub fn to_device(&self, device: Device) -> Result<()> {
        self.convert(|cell| cell.convert("to_device", |_, place| *place = device))
    }

    /// Converts the value and the gradient to another float dtype.
    #[track_caller]
    pub fn cast(&self, dtype: DType) {
        self.convert(|cell| cell.cast(dtype)).or_panic();
    }

    /// A separate parameter with the same value, frozen if this one is, and with no gradient.
    pub fn deep_copy(&self) -> Self {
        self.copy_holding(&self.0.value.value())
    }

    #[doc(hidden)]
    pub fn copy_holding(&self, value: &Tensor) -> Self {
        Self::of(Cell::holding(value), self.is_frozen())
    }

    fn convert(&self, change: impl Fn(&Arc<Cell>) -> Result<()>) -> Result<()> {
        let rows = self.0.row_grad.get().into_iter().flat_map(|held| held.cells());
        [&self.0.value, &self.0.grad].into_iter().chain(rows).try_for_each(change)
    }

    fn fitted(&self, op: &str, value: &Tensor) -> Result<Tensor> {
        let (spec, device) = self.0.value.describe();
        let fits = (value.dtype(), value.shape(), value.device()) == (spec.dtype, spec.shape(), device);
        require!(fits, op, "{value:?} does not fit {self:?}");
        value.detach().try_conform(&spec).in_op(op)
    }
}

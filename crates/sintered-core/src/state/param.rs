//! [`Param`]: a trainable tensor with its gradient.

use std::sync::{Arc, OnceLock};

use sintered_ir::{Layout, Spec};

use super::cell::CellContent;
use super::{GuardedFlag, SparseGrad, SparseGradCells, StateCell, tensor_state, widened};
use crate::autograd::{Edge, attach_sparse_lookup};
use crate::error::{InOp, OrPanic, require};
use crate::tensor::sizes;
use crate::{DType, Device, Formula, Operand, Result, Shape, Tensor, is_grad_enabled};

/// A float tensor that is trained: it has a gradient, and an optimiser can change it.
///
/// A clone is another handle to the same parameter, which is how weights are tied.
#[derive(Clone)]
pub struct Param(Arc<ParamInner>);

struct ParamInner {
    value: Arc<StateCell>,
    grad: Arc<StateCell>,
    /// Only tables with sparse gradients have these cells, so that compiled calls need not lock them for other
    /// parameters.
    sparse_grad: OnceLock<Arc<SparseGradCells>>,
    frozen: GuardedFlag,
    /// The parameter's leaf in the autograd graph. Every tensor from [`Param::tensor`] points at it.
    leaf: Edge,
}

tensor_state!(Param);

/// A parameter's dense gradient, as state that a formula can update.
struct DenseGrad<'a>(&'a Param);

impl crate::State for DenseGrad<'_> {}
impl super::sealed::State for DenseGrad<'_> {
    fn cell(&self) -> &Arc<StateCell> {
        &self.0.0.grad
    }
}

impl Param {
    /// A parameter that starts as `value`.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        assert!(value.dtype().is_float(), "Param::new: a parameter must be a float tensor, not {}", value.dtype());
        Self::of(StateCell::holding(&value), false)
    }

    /// An `f32` parameter whose value `init` computes when it is first read. If it is set before then, as loading
    /// weights does, `init` never runs.
    #[track_caller]
    pub fn lazy(shape: impl Shape, init: impl Fn() -> Tensor + Send + Sync + 'static) -> Self {
        let shape = sizes("Param::lazy", &shape.list()).or_panic();
        let spec = Spec::contiguous(DType::F32, &shape).in_op("Param::lazy").or_panic();
        Self::of(StateCell::new(CellContent::Lazy { spec, device: Device::cpu(), init: Arc::new(init) }), false)
    }

    fn of(value: Arc<StateCell>, frozen: bool) -> Self {
        let grad = StateCell::new(CellContent::Empty);
        let leaf = Edge::param(value.clone(), grad.clone());
        let frozen = GuardedFlag::new("whether a parameter is frozen", frozen);
        Self(Arc::new(ParamInner { value, grad, sparse_grad: OnceLock::new(), frozen, leaf }))
    }

    /// Keeps the elements in memory with their axes nested in this order, outermost first. Only speed depends on it:
    /// convolution reads weights stored in the order `[2, 3, 1, 0]` without a copy.
    #[track_caller]
    pub fn stored_in_order(self, order: impl Shape) -> Self {
        let order = sizes("stored_in_order", &order.list()).or_panic();
        let layout = Layout::ordered(&self.shape(), &order).in_op("stored_in_order").or_panic();
        for cell in [&self.0.value, &self.0.grad] {
            cell.convert("stored_in_order", &|spec, _| spec.layout = layout.clone()).or_panic();
        }
        self
    }

    /// The current value. Gradients flow from it to this parameter, unless that is frozen or recording is off. Later
    /// updates do not change it.
    pub fn tensor(&self) -> Tensor {
        let mut value = self.0.value.value();
        if is_grad_enabled() && !self.is_frozen() {
            value.set_grad_edge(self.0.leaf.clone());
        }
        value
    }

    /// The sum of the gradients since it was last cleared, if there were any. A sparse gradient is returned as a dense
    /// tensor.
    pub fn grad(&self) -> Option<Tensor> {
        self.unrounded_grad().map(|grad| grad.cast(self.dtype()))
    }

    /// The dense gradient in the dtype in which it is stored. For a 16-bit parameter that is `f32` once the gradient
    /// has been accumulated or scaled.
    #[doc(hidden)]
    pub fn unrounded_grad(&self) -> Option<Tensor> {
        let rows = self.0.sparse_grad.get().and_then(|cells| cells.read()).map(|rows| rows.to_dense(self.shape()[0]));
        let wide = |x: Tensor| x.cast(widened(x.dtype()));
        self.0.grad.read().into_iter().chain(rows).reduce(|dense, rows| wide(dense) + wide(rows))
    }

    /// Lets this table have a sparse gradient.
    #[doc(hidden)]
    pub fn allow_sparse_grad(&self) {
        self.sparse_grad_cells();
    }

    fn sparse_grad_cells(&self) -> &Arc<SparseGradCells> {
        self.0.sparse_grad.get_or_init(SparseGradCells::new)
    }

    /// The rows `ids` of this table, with a sparse gradient. `grad_ids` is `ids` with `-1` for each row that is to get
    /// no gradient, such as padding.
    #[doc(hidden)]
    pub fn lookup_rows(&self, ids: &Tensor, grad_ids: &Tensor) -> Result<Tensor> {
        Ok(self.with_sparse_grad_of(grad_ids, self.0.value.value().try_index_select(0, ids)?))
    }

    /// `rows`, whose gradient becomes the sparse gradient of the rows `grad_ids` of this table. Those are as in
    /// a [`SparseGrad`].
    #[doc(hidden)]
    pub fn with_sparse_grad_of(&self, grad_ids: &Tensor, rows: Tensor) -> Tensor {
        attach_sparse_lookup(&self.tensor(), self.sparse_grad_cells(), grad_ids, rows)
    }

    /// The gradient, if it is sparse and has no dense part.
    #[doc(hidden)]
    pub fn sparse_grad(&self) -> Option<SparseGrad> {
        self.0.sparse_grad.get()?.read().filter(|_| self.0.grad.read().is_none())
    }

    /// The stored elements of the gradient: its rows if it is sparse, and otherwise all of it.
    #[doc(hidden)]
    pub fn grad_values(&self) -> Option<Tensor> {
        self.sparse_grad().map(|rows| rows.values).or_else(|| self.unrounded_grad())
    }

    /// Replaces what [`Param::grad_values`] returned. Elements that were zero must still be zero. The dtype may be
    /// wider.
    #[track_caller]
    #[doc(hidden)]
    pub fn set_grad_values(&self, values: Tensor) {
        match self.sparse_grad() {
            Some(SparseGrad { ids, .. }) => self.sparse_grad_cells().write(Some(SparseGrad { ids, values })).or_panic(),
            None => {
                let spec = Spec::new(values.dtype(), self.0.value.describe().0.layout);
                self.store_grad(Some(values.detach().try_conform(&spec).or_panic()));
            }
        }
    }

    /// Replaces [`Param::grad_values`], if there are any, by a formula of them and `operand`, as
    /// [`Param::set_grad_values`] does. The formula must keep the dtype of `f32` and `f64` values, which it may overwrite.
    #[track_caller]
    #[doc(hidden)]
    pub fn map_grad_values(&self, formula: &Formula, operand: &dyn Operand) {
        // A plan finds for itself what it can overwrite.
        let is_plain_call = !crate::trace::is_open() && super::update_condition().is_none();
        let is_dense_and_wide =
            || self.0.sparse_grad.get().is_none() && self.0.grad.read().is_some_and(|grad| grad.dtype().size() >= 4);
        if is_plain_call && is_dense_and_wide() {
            formula.update(&[&DenseGrad(self)], &[operand]);
        } else if let Some(values) = self.grad_values() {
            self.set_grad_values(formula.apply(&[&values, operand]));
        }
    }

    /// Replaces the value by one of the same shape, dtype and device.
    #[track_caller]
    pub fn set(&self, value: Tensor) {
        self.0.value.write(Some(self.replacement(&value)));
    }

    /// The tensor that [`Param::set`] would store, for a caller that sets several cells atomically.
    #[track_caller]
    #[doc(hidden)]
    pub fn replacement(&self, value: &Tensor) -> Tensor {
        let value = super::condition::new_or_old(value.detach(), || self.0.value.value());
        self.conformed("Param::set", &value).or_panic()
    }

    /// Replaces the gradient by a tensor like the parameter, or clears it with `None`.
    #[track_caller]
    pub fn set_grad(&self, grad: impl Into<Option<Tensor>>) {
        let grad = grad.into().map(|grad| self.conformed("Param::set_grad", &grad));
        self.store_grad(grad.transpose().or_panic());
    }

    fn store_grad(&self, grad: Option<Tensor>) {
        self.0.sparse_grad.get().into_iter().flat_map(|cells| cells.cells()).for_each(|cell| cell.write(None));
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
        self.convert_cells(&|cell| cell.convert("to_device", &|_, target| *target = device))
    }

    /// Converts the value and the gradient to another float dtype.
    #[track_caller]
    pub fn cast(&self, dtype: DType) {
        self.convert_cells(&|cell| cell.cast(dtype)).or_panic();
    }

    /// A separate parameter with the same value, frozen if this one is, and with no gradient.
    pub fn deep_copy(&self) -> Self {
        self.copy_holding(&self.0.value.value())
    }

    /// A separate parameter that holds `value`, and is frozen if this one is.
    #[doc(hidden)]
    pub fn copy_holding(&self, value: &Tensor) -> Self {
        Self::of(StateCell::holding(value), self.is_frozen())
    }

    /// Applies `convert` to the cells of the value and of its gradients.
    fn convert_cells(&self, convert: &dyn Fn(&Arc<StateCell>) -> Result<()>) -> Result<()> {
        convert(&self.0.value)?;
        convert(&self.0.grad)?;
        self.0.sparse_grad.get().map_or(Ok(()), |sparse| sparse.cells().into_iter().try_for_each(convert))
    }

    /// Checks that `value` is like this parameter, and gives it the parameter's memory layout.
    fn conformed(&self, op: &str, value: &Tensor) -> Result<Tensor> {
        let (spec, device) = self.0.value.describe();
        let fits = (value.dtype(), value.shape(), value.device()) == (spec.dtype, spec.shape(), device);
        require!(fits, op, "{value:?} does not fit {self:?}");
        value.detach().try_conform(&spec).in_op(op)
    }
}

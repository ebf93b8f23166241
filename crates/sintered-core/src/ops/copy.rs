//! Copies that change a tensor's dtype or layout and nothing else.

use std::cell::RefCell;

use foldhash::HashMap;
use sintered_ir::expr::Expr;
use sintered_ir::op::Map;
use sintered_ir::{Dims, Layout, Number, Spec};

use crate::dispatch::try_apply;
use crate::error::{InOp, OrPanic};
use crate::{DType, Device, Result, Tensor};

/// The expression that stores its input as another dtype.
pub(super) fn conversion(from: DType, to: DType) -> Expr {
    thread_local! {
        static KNOWN: RefCell<HashMap<(DType, DType), Expr>> = RefCell::default();
    }
    KNOWN.with_borrow_mut(|known| known.entry((from, to)).or_insert_with(|| Expr::convert(from, to)).clone())
}

impl Tensor {
    /// Converts the elements. Floats become integers by rounding towards zero, integers wrap to fit, and anything but
    /// zero is `true`. Gradients flow between float dtypes.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self.clone();
        }
        self.try_copy(&Spec::new(dtype, self.spec().packed())).in_op("cast").or_panic()
    }

    /// The same elements in row-major order without gaps, copied only if they are not so already.
    #[track_caller]
    pub fn contiguous(&self) -> Self {
        if self.is_contiguous() {
            return self.clone();
        }
        let spec = Spec::contiguous(self.dtype(), self.shape()).in_op("contiguous").or_panic();
        self.try_copy(&spec).in_op("contiguous").or_panic()
    }

    /// The same elements without gaps and with their axes nested in `order`, copied only if need be.
    pub(crate) fn try_ordered(&self, order: &[usize]) -> Result<Self> {
        if self.spec().is_ordered(order) {
            return Ok(self.clone());
        }
        self.try_copy(&Spec::new(self.dtype(), Layout::ordered(self.shape(), order).in_op("copy")?))
    }

    /// The axes from the outermost in memory to the innermost, for an op that is faster if it keeps that order.
    pub(super) fn preferred_order(&self) -> Dims {
        if crate::trace::is_verbatim() { (0..self.rank()).collect() } else { self.spec().order() }
    }

    /// The same elements without gaps, in the order that they have.
    pub(crate) fn try_pack(&self) -> Result<Self> {
        self.try_ordered(&self.spec().order())
    }

    /// This tensor, or a copy, with exactly this dense spec.
    #[doc(hidden)]
    pub fn try_conform(&self, spec: &Spec) -> Result<Self> {
        if self.spec() == spec { Ok(self.clone()) } else { self.try_copy(spec) }
    }

    /// A copy with this dense spec, to whose shape the tensor is broadcast.
    #[doc(hidden)]
    pub fn try_copy(&self, spec: &Spec) -> Result<Self> {
        let map = Map { domain: Some(spec.layout.clone()), ..Map::new(conversion(self.dtype(), spec.dtype)) };
        Ok(try_apply("copy", map, &[self])?.swap_remove(0))
    }

    /// The same dense tensor in memory of its own.
    pub(crate) fn try_duplicate(&self) -> Result<Self> {
        self.try_copy(self.spec())
    }

    /// Zeros of this dtype and shape, all sharing one place in memory.
    #[doc(hidden)]
    pub fn zero(spec: &Spec, device: Device) -> Self {
        Self::from_number(Number::Bool(false)).cast(spec.dtype).to(device).broadcast_to(spec.shape())
    }
}

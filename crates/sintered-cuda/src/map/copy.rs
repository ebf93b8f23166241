//! Copies and fills, which are small maps that the recipes of other ops use.

use sintered_ir::expr::{Builder, Expr, Instr};
use sintered_ir::op::Map;
use sintered_ir::{DType, Number, Spec};

use crate::recipe::{Array, Recipe, VECTOR_BYTES};

impl Recipe {
    /// Stores the one output of `expr`, to whose shape the inputs are broadcast.
    pub fn store(&mut self, expr: Expr, inputs: &[Array], to: &Array) {
        self.map(&Map { domain: Some(to.packed()), ..Map::new(expr) }, inputs, std::slice::from_ref(to));
    }

    /// Copies `from`, broadcast and converted, to `to`.
    pub fn copy(&mut self, from: &Array, to: &Array) {
        self.store(Expr::convert(from.dtype, to.dtype), std::slice::from_ref(from), to);
    }

    pub fn fill(&mut self, to: &Array, value: Number) {
        let mut builder = Builder::default();
        let value = builder.push(Instr::Const(value));
        self.store(builder.finish(&[(value, to.dtype)]), &[], to);
    }

    /// A temporary copy of `x` with this dtype and layout.
    pub fn copy_to_scratch(&mut self, x: &Array, spec: Spec) -> Array {
        let copy = self.scratch_like(spec);
        self.copy(x, &copy);
        copy
    }

    /// `x` as `dtype`, contiguous and aligned: itself if it is all that, and otherwise a copy.
    pub fn contiguous(&mut self, x: &Array, dtype: DType) -> Array {
        if x.dtype == dtype && x.is_contiguous() && x.ptr.is_aligned(VECTOR_BYTES) {
            return x.clone();
        }
        let copy = self.scratch(dtype, x.shape());
        self.copy(x, &copy);
        copy
    }

    /// `x` if it is aligned, and otherwise a copy in the same memory order, without gaps or broadcasts.
    pub fn aligned(&mut self, x: &Array) -> Array {
        if x.ptr.is_aligned(VECTOR_BYTES) { x.clone() } else { self.copy_to_scratch(x, Spec::new(x.dtype, x.packed())) }
    }
}

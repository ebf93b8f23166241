//! Matrix products.

use sintered_ir::op::{Matmul, Operands, ProductInputs};
use sintered_ir::{Dims, Layout, broadcast_shapes};

use super::narrow::{is_narrow, narrow_product};
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{apply_named, try_apply_named};
use crate::error::{InOp, OrPanic, require};
use crate::{Error, Precision, Result, Tensor};

impl Tensor {
    /// The matrix product over the last two axes; those before them broadcast.
    ///
    /// A vector on the left counts as a row and one on the right as a column, and that axis is dropped from the result.
    /// Transposed and other strided operands are read where they lie.
    ///
    /// As the one exception to the rule that dtypes never mix, `f32` activations take `bf16` or `f16` weights on their
    /// right. The arithmetic and the result are `f32`.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::ones([5, 2, 3]).matmul(&Tensor::ones([3, 4])).shape(), [5, 2, 4]);
    /// ```
    #[track_caller]
    pub fn matmul(&self, rhs: &Self) -> Self {
        self.try_matmul(rhs).or_panic()
    }

    /// As [`matmul`](Self::matmul), for shapes that come from outside.
    pub fn try_matmul(&self, rhs: &Self) -> Result<Self> {
        let refuse = |why: String| {
            Error::invalid("matmul", format_args!("cannot multiply {:?} by {:?}: {why}", self.shape(), rhs.shape()))
        };
        let (Some(&k), Some(&last)) = (self.shape().last(), rhs.shape().last()) else {
            return Err(refuse("both need at least one axis; use `*` for a single number".into()));
        };
        let inner = rhs.shape()[rhs.rank().saturating_sub(2)];
        if k != inner {
            let hint = if k == last { "; did you mean `rhs.t()`?" } else { "" };
            return Err(refuse(format!("inner sizes {k} and {inner} differ{hint}")));
        }
        match (self.rank(), rhs.rank()) {
            (_, 1) => Ok(self.times_matrix(&rhs.unsqueeze(1), None)?.squeeze(-1)),
            (_, 2) => self.times_matrix(rhs, None),
            (1, _) => Ok(self.unsqueeze(0).try_matmul(rhs)?.squeeze(-2)),
            (left, right) => {
                let batch = broadcast_shapes(&self.shape()[..left - 2], &rhs.shape()[..right - 2]);
                let batch = batch.map_err(|why| refuse(format!("their batch {why}")))?;
                let batched = |x: &Self| x.broadcast_to(&[&batch, &x.shape()[x.rank() - 2..]].concat());
                let rhs = if is_narrow(self, rhs) { &rhs.cast(self.dtype()) } else { rhs };
                product(&batched(self), &batched(rhs), None)
            }
        }
    }

    /// `self · weightᵀ + bias`: `[.., inputs]` with a weight `[outputs, inputs]` gives `[.., outputs]`.
    #[track_caller]
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Self {
        self.try_linear(weight, bias).in_op("linear").or_panic()
    }

    #[doc(hidden)]
    pub fn try_linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        let (input, shape) = (self.shape(), weight.shape());
        require!(matches!(shape.len(), 1 | 2), "linear", "the weight must be [outputs, inputs], not {shape:?}");
        let inputs = shape[shape.len() - 1];
        require!(
            input.last() == Some(&inputs),
            "linear",
            "the weight {shape:?} takes {inputs} features, which is not the last size of the input {input:?}"
        );
        match bias {
            Some(bias) if shape.len() == 2 && bias.shape() == &shape[..1] => {
                self.times_matrix(&weight.t(), Some(&bias.contiguous()))
            }
            Some(bias) => {
                let y = self.try_matmul(&weight.t())?;
                bias.spec().expand(y.shape()).in_op("linear")?;
                y.try_add(bias)
            }
            None => self.try_matmul(&weight.t()),
        }
    }

    /// The product of each element of this vector with each of another: `[m]` and `[n]` give `[m, n]`.
    #[track_caller]
    pub fn outer(&self, other: &Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        assert!(a.len() == 1 && b.len() == 1, "outer: needs two vectors, not shapes {a:?} and {b:?}");
        self.unsqueeze(1).try_mul(other).in_op("outer").or_panic()
    }

    /// Takes all leading axes as the rows of one product, which is faster than a batch, and so is the gradient.
    fn times_matrix(&self, matrix: &Self, bias: Option<&Self>) -> Result<Self> {
        if self.rank() == 2 {
            return product(self, matrix, bias);
        }
        let (leading, inner) = self.shape().split_at(self.rank() - 1);
        let rows = self.try_reshape([leading.iter().product(), inner[0]]).in_op("matmul")?;
        let shape: Dims = leading.iter().copied().chain([matrix.shape()[1]]).collect();
        product(&rows, matrix, bias)?.try_reshape(&shape[..])
    }
}

fn product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    if is_narrow(a, b) {
        return narrow_product(a, b, bias);
    }
    let op = Matmul { precision: Precision::current().formats(a.dtype()) };
    Ok(try_apply_named("matmul", op, ProductInputs { first: a, second: b, bias })?.swap_remove(0))
}

/// `a·b`, stored by columns if `like` is. A weight's gradient then comes out in the weight's own order.
fn product_like(like: &Layout, op: &Matmul, a: &Tensor, b: &Tensor) -> Tensor {
    let multiply = |first: &Tensor, second: &Tensor| {
        apply_named("matmul", op.clone(), ProductInputs { first, second, bias: None })
    };
    match *like.strides() {
        [.., down, across] if down != 0 && down < across => multiply(&b.t(), &a.t()).t(),
        _ => multiply(a, b),
    }
}

/// What the derivative of any product saves: each factor's gradient reads the other factor.
pub(super) fn saves_other_factor(wanted: &[bool]) -> Saves {
    let wanted = ProductInputs::of(wanted.iter().copied());
    Saves::inputs(ProductInputs { first: wanted.second, second: wanted.first, bias: None })
}

impl Rules for Matmul {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        Some(saves_other_factor(wanted))
    }

    /// `y = a·b + bias`, so `∂a = g·bᵀ`, `∂b = aᵀ·g` and `∂bias = Σ g`.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let (g, ProductInputs { first: a, second: b, bias }) = (step.g(), ProductInputs::of(step.inputs()));
        let gradients = ProductInputs {
            first: a.gradient(|| product_like(a.spec, self, g, &b.tensor().t())),
            second: b.gradient(|| product_like(b.spec, self, &a.tensor().t(), g)),
            bias: bias.map(|bias| bias.gradient(|| g.sum_to(bias.spec.shape()))),
        };
        gradients.in_order().collect()
    }
}

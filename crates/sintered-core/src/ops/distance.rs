//! Lengths of vectors, and how near two tensors are.

use sintered_ir::op::{Fold, Reduction};
use sintered_ir::{Kind, broadcast_shapes};

use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::tensor::{axis_index, axis_set};
use crate::{Axes, DType, Formula, Integer, Keep, Operand, Result, Tensor, Term};

impl Tensor {
    /// The Euclidean length of all elements.
    #[track_caller]
    pub fn norm(&self) -> Self {
        self.vector_norm((0..self.rank()).collect::<Vec<_>>(), 2.0)
    }

    /// `(Σ |x|ᵖ)^(1/p)` over `axes`. An infinite `p` gives the largest or smallest `|x|`, and 0 counts what is not
    /// zero. Where the norm is 0, so is its gradient.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([[3.0f32, -4.0]]).vector_norm(-1, 2.0).to_vec::<f32>(), [5.0]);
    /// ```
    #[track_caller]
    pub fn vector_norm(&self, axes: impl Axes, p: f64) -> Self {
        let (list, keep) = axes.axes();
        let norms = self.lengths(&list, p).in_op("vector_norm").or_panic().cast(self.dtype());
        if keep { norms } else { norms.squeeze(&list[..]) }
    }

    /// Divides each vector along `axis` by its Euclidean length, or by 1e-12 if that is more.
    #[track_caller]
    pub fn normalize(&self, axis: impl Integer) -> Self {
        self.normalize_with(axis, 2.0, 1e-12)
    }

    /// As [`normalize`](Self::normalize), with any [`vector_norm`](Self::vector_norm) and any least divisor.
    #[track_caller]
    pub fn normalize_with(&self, axis: impl Integer, p: f64, eps: f64) -> Self {
        let lengths = self.lengths(&[axis.wide()], p).in_op("normalize").or_panic();
        let divided = formula!("normalize", |x, length| (x.cast(length.dtype()) / length).cast(x.dtype()));
        divided.apply(&[self, &lengths.clamp_min(eps)])
    }

    /// The cosine of the angle between the vectors along `axis` of two tensors that broadcast. A length counts as at
    /// least 1e-8.
    #[track_caller]
    pub fn cosine_similarity(&self, other: &Self, axis: impl Integer) -> Self {
        self.cosine_similarity_with(other, axis, 1e-8)
    }

    /// As [`cosine_similarity`](Self::cosine_similarity), with any least length.
    #[track_caller]
    pub fn cosine_similarity_with(&self, other: &Self, axis: impl Integer, eps: f64) -> Self {
        const OP: &str = "cosine_similarity";
        assert!(eps >= 0.0, "{OP}: eps must be at least 0, not {eps}");
        let shape = broadcast_shapes(self.shape(), other.shape()).in_op(OP).or_panic();
        let axis = axis_index(OP, axis, &shape).or_panic();
        let (ours, theirs) = (self.dtype(), other.dtype());
        assert!(ours == theirs, "{OP}: cannot mix {ours} and {theirs}; convert one with `cast`");
        // As in PyTorch, a length that is raised to `eps` keeps its gradient.
        let inverse = formula!(OP, |length, eps| 1.0 / length.lt(eps).select(length - length.detach() + eps, length));
        let [a, b] = [self, other].map(|x| x.broadcast_to(&shape));
        let lengths = [&a, &b].map(|x| x.lengths(&[axis as i64], 2.0));
        let [of_a, of_b] = lengths.map(|lengths| lengths.map(|lengths| inverse.apply(&[&lengths, &eps])));
        let (of_a, of_b) = (of_a.in_op(OP).or_panic(), of_b.in_op(OP).or_panic());
        let term = formula!(OP, |a, b, of_a, of_b| (widened(a) * of_a) * (widened(b) * of_b));
        let sum = Fold { reduction: Reduction::Sum, axes: axis_set(OP, &[axis as i64], &shape).or_panic() };
        let sums = term.try_fold(&[&a, &b, &of_a, &of_b], &[Some(sum)]).or_panic().swap_remove(0);
        if shape.is_empty() { sums } else { sums.squeeze(axis) }.cast(ours)
    }

    /// Where `|self - other| <= atol + rtol · |other|`, or the two are equal. NaN is close to nothing.
    #[track_caller]
    pub fn is_close(&self, other: &Self, rtol: f64, atol: f64) -> Self {
        assert!(rtol >= 0.0 && atol >= 0.0, "is_close: the tolerances must be at least 0, not {rtol} and {atol}");
        let close = formula!("is_close", |a, b, rtol, atol| {
            let wide = if a.dtype().is_float() { Kind::of(a.dtype()).dtype() } else { DType::F64 };
            let (equal, [a, b, rtol, atol]) = (a.eq(b), [a, b, rtol, atol].map(|x| x.cast(wide)));
            equal | ((a - b).abs().le(atol + rtol * b.abs()) & b.abs().lt(f64::INFINITY))
        });
        close.apply(&[self, other, &rtol, &atol])
    }

    /// Whether [`is_close`](Self::is_close) holds everywhere. PyTorch's defaults are `rtol` 1e-5 and `atol` 1e-8.
    #[track_caller]
    pub fn allclose(&self, other: &Self, rtol: f64, atol: f64) -> bool {
        self.is_close(other, rtol, atol).all().try_item().in_op("allclose").or_panic() == 1.0
    }

    /// The norms, with the axes kept and in at least `f32`, since squares overflow 16 bits.
    #[doc(hidden)]
    pub fn lengths(&self, axes: &[i64], p: f64) -> Result<Self> {
        const OP: &str = "vector_norm";
        require!(self.dtype().is_float(), OP, "needs a float tensor, not {}; convert it with `cast`", self.dtype());
        require!(!p.is_nan(), OP, "the order must be a number, not NaN");
        let sum = Fold { reduction: Reduction::Sum, axes: axis_set(OP, axes, self.shape())? };
        let empty = sum.axes.count(self.shape()) == 0;
        require!(
            !empty || (0.0..f64::INFINITY).contains(&p),
            OP,
            "axes {axes:?} of shape {:?} hold no elements",
            self.shape()
        );
        let (wide, axes) = (Kind::of(self.dtype()).dtype(), Keep(axes));
        let square_root = formula!(OP, |sum| sum.eq(0.0).select(0.0, sum.eq(0.0).select(1.0, sum).sqrt()));
        // Zero is raised without a gradient, where the slope may be infinite.
        let power = formula!(OP, |x, p| widened(x.eq(0.0).select(x.detach(), x)).abs().pow(p));
        let sum_of = |term: &Formula, operands: &[&dyn Operand]| {
            Ok::<_, crate::Error>(term.try_fold(operands, &[Some(sum)])?.swap_remove(0))
        };
        Ok(match p {
            f64::INFINITY => self.abs().max_axis(axes).cast(wide),
            f64::NEG_INFINITY => self.abs().min_axis(axes).cast(wide),
            0.0 => self.ne(0).cast(wide).sum_axis(axes),
            1.0 => sum_of(formula!(OP, |x| widened(x).abs()), &[self])?,
            2.0 => square_root.apply(&[&sum_of(formula!(OP, |x| widened(x) * widened(x)), &[self])?]),
            _ => power.apply(&[&sum_of(power, &[self, &p])?, &p.recip()]),
        })
    }
}

/// The term in at least `f32`.
fn widened(x: Term<'_>) -> Term<'_> {
    x.cast(Kind::of(x.dtype()).dtype())
}

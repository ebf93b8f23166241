//! Ops whose result's size depends on the data. They read it on the host, so they cannot be compiled.

use sintered_ir::broadcast_shapes;

use crate::error::{InOp, OrPanic, require};
use crate::tensor::existing_axis;
use crate::{DType, Integer, Result, Tensor, trace};

impl Tensor {
    /// The position of each element that is not zero, in row-major order: `i64` of shape `[count, rank]`. Eager only.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([[0i64, 7], [5, 0]]).nonzero().to_vec::<i64>(), [0, 1, 1, 0]);
    /// ```
    #[track_caller]
    pub fn nonzero(&self) -> Self {
        let (places, shape) = (self.cast(DType::Bool).true_places("nonzero").or_panic(), self.shape());
        let strides: Vec<usize> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        let position = |&place: &usize| strides.iter().zip(shape).map(move |(step, size)| (place / step % size) as i64);
        Self::from_vec(places.iter().flat_map(position).collect(), [places.len(), shape.len()]).to(self.device())
    }

    /// A vector of the elements where the `bool` tensor `mask` is true. The two broadcast. Eager only.
    #[track_caller]
    pub fn masked_select(&self, mask: &Self) -> Self {
        const OP: &str = "masked_select";
        assert!(mask.dtype() == DType::Bool, "{OP}: the mask must be bool, not {}", mask.dtype());
        let shape = broadcast_shapes(self.shape(), mask.shape()).in_op(OP).or_panic();
        self.broadcast_to(&shape).flatten().index_select(0, &mask.broadcast_to(&shape).true_places(OP).or_panic())
    }

    /// The distinct elements, in rising order. Each NaN is distinct, and no gradient flows. Eager only.
    #[track_caller]
    pub fn unique(&self) -> Self {
        self.unique_with_counts().0
    }

    /// What [`unique`](Self::unique) gives; for each element, its index in that; and how often each value occurs.
    #[track_caller]
    pub fn unique_with_counts(&self) -> (Self, Self, Self) {
        let (sorted, order) = self.detach().flatten().sort(0);
        let is_first = sorted.ne(sorted.roll(1, 0)).logical_or(Self::arange(self.numel()).to(self.device()).eq(0));
        let values = sorted.index_select(0, &is_first.true_places("unique").or_panic());
        let runs = is_first.cumsum(0) - 1;
        (values, runs.scatter(0, &order, &runs).reshape(self.shape()), runs.bincount(None, 0))
    }

    /// How often each number from 0 up occurs in this vector of integers, or the sum of its `weights` there. The result
    /// has at least `min_len` entries. Eager only; for a fixed length, use [`index_add`](Self::index_add).
    #[track_caller]
    pub fn bincount(&self, weights: Option<&Self>, min_len: usize) -> Self {
        let largest = self.counts("bincount").or_panic().into_iter().max();
        let len = largest.map_or(0, |largest| largest + 1).max(min_len);
        let weights = weights.cloned().unwrap_or_else(|| self.cast(DType::I64).ones_like());
        weights.new_zeros(len).try_index_add(0, self, &weights).in_op("bincount").or_panic()
    }

    /// Repeats each entry of `axis` as often as the integer vector `counts` says for it. Eager only.
    #[track_caller]
    pub fn repeat_each(&self, counts: &Self, axis: impl Integer) -> Self {
        const OP: &str = "repeat_each";
        let (axis, counts) = (existing_axis(OP, axis, self.shape()).or_panic(), counts.counts(OP).or_panic());
        assert!(counts.len() == self.size(axis), "{OP}: {} counts for axis {axis} of {:?}", counts.len(), self.shape());
        let total = counts.iter().fold(0usize, |total, &count| total.saturating_add(count));
        let ids = Self::from_fill(total, |ids: &mut [i64]| {
            let sources = counts.iter().zip(0..).flat_map(|(&count, entry)| std::iter::repeat_n(entry, count));
            ids.iter_mut().zip(sources).for_each(|(id, entry)| *id = entry);
            Ok(())
        });
        self.index_select(axis, &ids.in_op(OP).or_panic().to(self.device()))
    }

    fn true_places(&self, op: &str) -> Result<Vec<usize>> {
        eager_only(op)?;
        Ok(self.try_to_vec::<bool>()?.into_iter().enumerate().filter_map(|(place, x)| x.then_some(place)).collect())
    }

    fn counts(&self, op: &str) -> Result<Vec<usize>> {
        eager_only(op)?;
        require!(self.rank() == 1 && self.dtype().is_integer(), op, "needs a vector of integers, not {self:?}");
        self.check_values(op, &self.ge(0), "the integers must not be negative")?;
        Ok(self.cast(DType::I64).try_to_vec::<i64>()?.into_iter().map(|count| count as usize).collect())
    }
}

fn eager_only(op: &str) -> Result<()> {
    let would_freeze = trace::with(|trace| !trace.serves_one_call()) == Some(true);
    require!(!would_freeze, op, "the result's size depends on the data, so it cannot be compiled; use a mask");
    Ok(())
}

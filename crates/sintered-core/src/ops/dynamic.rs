//! Ops whose result's size depends on the data. They read it on the host, so they cannot be compiled, except for
//! [`Tensor::nonzero_static`], which is told the size.

use sintered_ir::op::{Fold, Nonzero, Reduction, count_true};
use sintered_ir::{AxisSet, broadcast_shapes};
use smallvec::smallvec;

use crate::autograd::Rules;
use crate::dispatch::{Outputs, try_apply};
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::tensor::existing_axis;
use crate::{DType, Device, Integer, Result, Tensor, trace};

impl Tensor {
    /// The position of each element that is not zero, in row-major order: `i64` of shape `[count, rank]`. Eager only.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([[0i64, 7], [5, 0]]).nonzero().to_vec::<i64>(), [0, 1, 1, 0]);
    /// ```
    #[track_caller]
    pub fn nonzero(&self) -> Self {
        self.true_positions("nonzero").or_panic()
    }

    /// As [`nonzero`](Self::nonzero), with exactly `size` rows, so it can be compiled. Further positions are left out,
    /// and rows that are left over hold `fill`.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([0i64, 7, 5]).nonzero_static(3, -1).to_vec::<i64>(), [1, 2, -1]);
    /// ```
    #[track_caller]
    pub fn nonzero_static(&self, size: usize, fill: i64) -> Self {
        self.first_true_positions("nonzero_static", Nonzero { size, fill }).or_panic()
    }

    /// A vector of the elements where the `bool` tensor `mask` is true. The two broadcast. Eager only.
    #[track_caller]
    pub fn masked_select(&self, mask: &Self) -> Self {
        const OP: &str = "masked_select";
        assert!(mask.dtype() == DType::Bool, "{OP}: the mask must be bool, not {}", mask.dtype());
        let shape = broadcast_shapes(self.shape(), mask.shape()).in_op(OP).or_panic();
        let places = mask.broadcast_to(&shape).flatten().true_positions(OP).or_panic();
        self.broadcast_to(&shape).flatten().index_select(0, &places.flatten())
    }

    /// The distinct elements, in rising order. Each NaN is distinct, and no gradient flows. Eager only.
    #[track_caller]
    pub fn unique(&self) -> Self {
        let sorted = self.detach().flatten().sort(0).0;
        sorted.index_select(0, &sorted.run_starts().or_panic())
    }

    /// What [`unique`](Self::unique) gives; for each element, its index in that; and how often each value occurs.
    #[track_caller]
    pub fn unique_with_counts(&self) -> (Self, Self, Self) {
        let (sorted, order) = self.detach().flatten().sort(0);
        let starts = sorted.run_starts().or_panic();
        let mut counts = starts.to_vec::<i64>();
        // Each run ends where the next starts.
        counts.iter_mut().rfold(self.numel() as i64, |end, count| std::mem::replace(count, end - *count));
        let inverse = Self::from_fill(self.shape(), |inverse: &mut [i64]| {
            let order = order.try_to(Device::cpu())?;
            let mut places = order.as_slice::<i64>().unwrap_or_default().iter();
            for (run, &count) in (0..).zip(&counts) {
                places.by_ref().take(count as usize).for_each(|&place| inverse[place as usize] = run);
            }
            Ok(())
        });
        let [inverse, counts] =
            [inverse.or_panic(), Self::from_slice(&counts, counts.len())].map(|x| x.to(self.device()));
        (sorted.index_select(0, &starts), inverse, counts)
    }

    /// How often each number from 0 up occurs in this vector of integers, or the sum of its `weights` there. The result
    /// has at least `min_len` entries. Eager only; for a fixed length, use [`index_add`](Self::index_add).
    #[track_caller]
    pub fn bincount(&self, weights: Option<&Self>, min_len: usize) -> Self {
        let len = self.counts("bincount").or_panic().1.map_or(0, |largest| largest + 1).max(min_len);
        let ones = || Self::new(1i64).to(self.device()).broadcast_to(self.shape());
        let weights = weights.cloned().unwrap_or_else(ones);
        let (got, want) = (weights.shape(), self.shape());
        assert!(got == want, "bincount: the weights have shape {got:?}, not {want:?}");
        self.histogram(&weights, len).in_op("bincount").or_panic()
    }

    /// The sum of the weights at each of `len` ids. Long inputs are cut into parts with histograms of their own, which
    /// threads can fill at the same time.
    fn histogram(&self, weights: &Self, len: usize) -> Result<Self> {
        const PART: usize = 1 << 15;
        let parts = self.numel() / PART;
        // The sums of parts would be rounded to 16 bits, and `bool`s or narrow integers would be widened.
        let is_summed_alike = matches!(weights.dtype(), DType::F32 | DType::F64 | DType::I64);
        if parts < 2 || len > PART / 8 || !is_summed_alike {
            return weights.new_zeros(len).try_index_add(0, self, weights);
        }
        let [ids, terms] = [self, weights].map(|x| x.narrow(0, 0, parts * PART).unflatten(0, [parts, PART]));
        let sums = weights.new_zeros([parts, len]).try_scatter_add(1, &ids, &terms)?.sum_axis(0);
        let [ids, terms] = [self, weights].map(|x| x.narrow(0, parts * PART, self.numel() % PART));
        sums.try_index_add(0, &ids, &terms)
    }

    /// Repeats each entry of `axis` as often as the integer vector `counts` says for it. Eager only.
    #[track_caller]
    pub fn repeat_each(&self, counts: &Self, axis: impl Integer) -> Self {
        const OP: &str = "repeat_each";
        let (axis, counts) = (existing_axis(OP, axis, self.shape()).or_panic(), counts.counts(OP).or_panic().0);
        let counts = counts.as_slice::<i64>().unwrap_or_default();
        assert!(counts.len() == self.size(axis), "{OP}: {} counts for axis {axis} of {:?}", counts.len(), self.shape());
        let total = counts.iter().fold(0usize, |total, &count| total.saturating_add(count as usize));
        let ids = Self::from_fill(total, |ids: &mut [i64]| {
            let sources = counts.iter().zip(0..).flat_map(|(&count, entry)| std::iter::repeat_n(entry, count as usize));
            ids.iter_mut().zip(sources).for_each(|(id, entry)| *id = entry);
            Ok(())
        });
        self.index_select(axis, &ids.in_op(OP).or_panic().to(self.device()))
    }

    fn true_positions(&self, op: &str) -> Result<Self> {
        eager_only(op)?;
        let mask = self.cast(DType::Bool).contiguous();
        let size = count_true(mask.to_contiguous_host(op)?.host_bytes().unwrap_or_default());
        mask.first_true_positions(op, Nonzero { size, fill: 0 })
    }

    fn first_true_positions(&self, op: &str, nonzero: Nonzero) -> Result<Self> {
        let mask = self.cast(DType::Bool).with_an_axis().contiguous();
        try_apply(op, nonzero, &[&mask])?[0].try_narrow(1, 0, self.rank())
    }

    /// Where each run of equal elements of this vector starts.
    fn run_starts(&self) -> Result<Self> {
        let pairs = self.numel().saturating_sub(1);
        let first = Self::full(self.numel() - pairs, true).try_to(self.device())?;
        let differs = self.narrow(0, first.numel(), pairs).ne(self.narrow(0, 0, pairs));
        Ok(Self::try_cat(&[first, differs], 0)?.true_positions("unique")?.flatten())
    }

    /// This vector of integers that are not negative, as contiguous `i64`s on the host, and the largest of them.
    fn counts(&self, op: &str) -> Result<(Self, Option<usize>)> {
        eager_only(op)?;
        require!(self.rank() == 1 && self.dtype().is_integer(), op, "needs a vector of integers, not {self:?}");
        let counts = self.cast(DType::I64).to_contiguous_host(op)?;
        if counts.numel() == 0 {
            return Ok((counts, None));
        }
        let folds = [Reduction::Min, Reduction::Max].map(|reduction| Some(Fold { reduction, axes: AxisSet::all(1) }));
        let extremes = formula!("counts", |count| => [count, count]).try_fold(&[&counts], &folds)?;
        let [least, largest] = [0, 1].map(|which| extremes[which].to_vec::<i64>()[0]);
        if least < 0 {
            self.check_values(op, &self.ge(0), "the integers must not be negative")?;
        }
        Ok((counts, Some(largest as usize)))
    }
}

impl Rules for Nonzero {
    /// The place of true element number `i` is the first at which their running count exceeds `i`.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let mask = inputs[0];
        let places = mask.flatten().cumsum(0).searchsorted_right(&Tensor::arange(self.size).try_to(mask.device())?);
        let (mut rest, mut indices) = (places.clone(), Vec::new());
        for &size in mask.shape().iter().rev() {
            indices.insert(0, rest.remainder(size.max(1)));
            rest = rest.div_floor(size.max(1));
        }
        Ok(smallvec![Tensor::try_stack(&indices, 1)?.masked_fill(places.ge(mask.numel()).unsqueeze(1), self.fill)])
    }
}

fn eager_only(op: &str) -> Result<()> {
    let would_freeze = trace::with(|trace| !trace.serves_one_call()) == Some(true);
    require!(
        !would_freeze,
        op,
        "the result's size depends on the data, so it cannot be compiled; use a mask, or `nonzero_static`"
    );
    Ok(())
}

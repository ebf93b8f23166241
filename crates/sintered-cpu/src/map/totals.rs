//! The totals of the reductions that end a map.
//!
//! A block of values is reduced in `f32` vectors, and that partial result is merged into a 64-bit total. So the error
//! of a sum does not grow with its length. Threads that reduce into the same result get a *slot* each, with totals of
//! its own, and the slots are merged along a fixed tree at the end.
//!
//! A variance keeps a count, a mean and a sum of squared deviations, so a large mean costs it no accuracy. These are
//! merged by the parallel form of Welford's algorithm (Chan, Golub and LeVeque, 1979, "Updating Formulae and a Pairwise
//! Algorithm for Computing Sample Variances").

use std::ops::Range;

use sintered_ir::op::{Map, Reduction};
use sintered_ir::{DType, Fault, Kind, Layout, Number, Spec};

use super::view::TileView;
use crate::kernel::Outputs;
use crate::partition::{SlotTree, for_each_slice};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::simd::{Isa, Simd};

/// The totals in a cache line.
const LINE: usize = 8;
/// Clearing a total, and merging one, in multiply-adds. Totals are seldom in cache.
const CLEARING_COST: f64 = 60.0;
const MERGING_COST: f64 = 100.0;

/// One reduced output. Its totals are `f64`, or the bits of an `i64` for integers and `bool`s.
pub(super) struct Reducer {
    pub reduction: Reduction,
    integer: bool,
    /// Its index among the map's outputs, and among all its operands.
    output: usize,
    pub operand: usize,
    /// How the totals lie, in the order of the loops.
    layout: Layout,
    pub len: usize,
    /// The output, with its axes in that order.
    stored: Spec,
    /// How many values make one result.
    count: usize,
    /// Where its totals start within a slot. A variance has three runs of them: means, squared deviations and counts.
    offset: usize,
}

pub(super) struct Reductions {
    reducers: Vec<Reducer>,
    slot_len: usize,
}

/// How many sets of totals a call needs.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub count: usize,
    /// Whether each task will call [`Reductions::clear_slot`] or [`Reductions::clear_columns`], which saves a pass over
    /// all the slots.
    pub are_cleared_by_tasks: bool,
}

/// The totals of every slot during one call.
pub(super) struct Totals {
    memory: Option<Workspace>,
    start: *mut f64,
}

impl Totals {
    /// For a map without reductions.
    pub const NONE: Self = Self { memory: None, start: std::ptr::null_mut() };
}

/// Some values, reduced. The sum of squared deviations and the count matter only to a variance, for which `value` is
/// their mean.
#[derive(Clone, Copy)]
pub(super) struct Partial {
    pub value: f64,
    pub squares: f64,
    pub count: f64,
}

impl Partial {
    #[inline(always)]
    pub fn single(value: f64) -> Self {
        Self { value, squares: 0.0, count: 1.0 }
    }
}

impl Reductions {
    pub fn new(map: &Map, inputs: usize, outputs: &[Spec], domain: &Layout) -> Self {
        let (order, mut slot_len) = (domain.order(), 0);
        let mut reducers = Vec::new();
        for (output, (fold, spec)) in map.folds.iter().zip(outputs).enumerate() {
            let Some(fold) = fold else { continue };
            const FITS: &str = "a reduced output has the rank of the domain";
            let reducer = Reducer {
                reduction: fold.reduction,
                integer: !Kind::of(spec.dtype).is_float(),
                output,
                operand: inputs + output,
                layout: Layout::ordered(spec.shape(), &order).expect(FITS),
                len: spec.numel(),
                stored: Spec::new(spec.dtype, spec.permute(&order).expect(FITS)),
                count: fold.axes.count(domain.shape()),
                offset: slot_len,
            };
            slot_len += reducer.extent();
            reducers.push(reducer);
        }
        // A whole number of cache lines, so that threads on different slots share none.
        Self { reducers, slot_len: slot_len.next_multiple_of(LINE) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Reducer> {
        self.reducers.iter()
    }

    pub fn len(&self) -> usize {
        self.reducers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.reducers.is_empty()
    }

    /// How many totals a slot has.
    pub fn totals(&self) -> usize {
        self.slot_len
    }

    /// The index of each among the map's operands.
    pub fn operands(&self) -> impl Iterator<Item = usize> {
        self.iter().map(|reducer| reducer.operand)
    }

    /// The layout of an operand's totals, if it is a reduction.
    pub fn layout(&self, operand: usize) -> Option<&Layout> {
        self.iter().find(|reducer| reducer.operand == operand).map(|reducer| &reducer.layout)
    }

    pub fn begin(&self, slots: Slots) -> Result<Totals, Fault> {
        if self.slot_len == 0 {
            return Ok(Totals::NONE);
        }
        let mut memory = Workspace::new::<f64>(slots.count * self.slot_len)?;
        let all = memory.slice::<f64>();
        let work = CLEARING_COST * all.len() as f64;
        if !slots.are_cleared_by_tasks {
            for_each_slice(all, LINE, work, &|line, totals| self.clear(line * LINE, totals));
        }
        Ok(Totals { start: memory.slice().as_mut_ptr(), memory: Some(memory) })
    }

    /// Sets some totals to their identities. They start at total number `first` of all the slots.
    fn clear(&self, first: usize, totals: &mut [f64]) {
        let end = first + totals.len();
        for slot in first / self.slot_len..end.div_ceil(self.slot_len) {
            for reducer in self.iter() {
                let start = slot * self.slot_len + reducer.offset;
                let [start, end] = [start, start + reducer.extent()].map(|at| at.clamp(first, end) - first);
                totals[start..end].fill(reducer.identity());
            }
        }
    }

    /// Sets all the totals of a slot to their identities.
    ///
    /// # Safety
    /// The slot must exist, and no other thread may use it.
    pub unsafe fn clear_slot(&self, totals: &Totals, slot: usize) {
        let first = slot * self.slot_len;
        // SAFETY: the caller's promise.
        self.clear(first, unsafe { std::slice::from_raw_parts_mut(totals.start.add(first), self.slot_len) });
    }

    /// Sets the totals of some columns to their identities, where each reduction has one result for each column.
    ///
    /// # Safety
    /// The slot and the columns must exist, and no other thread may use those totals.
    pub unsafe fn clear_columns(&self, totals: &Totals, slot: usize, columns: &Range<usize>) {
        for reducer in self.iter() {
            for run in (0..reducer.extent()).step_by(reducer.len) {
                let first = self.totals_of(reducer, totals, slot).wrapping_add(run + columns.start);
                // SAFETY: the caller's promise.
                unsafe { std::slice::from_raw_parts_mut(first, columns.len()) }.fill(reducer.identity());
            }
        }
    }

    /// The first total of `reducer` in `slot`.
    #[inline]
    pub fn totals_of(&self, reducer: &Reducer, totals: &Totals, slot: usize) -> *mut f64 {
        totals.start.wrapping_add(slot * self.slot_len + reducer.offset)
    }

    /// Points the views of reduced outputs at their totals in `slot`.
    #[inline]
    pub fn redirect(&self, views: &mut [TileView], totals: &Totals, slot: usize) {
        for reducer in self.iter() {
            let start = self.totals_of(reducer, totals, slot).cast();
            views[reducer.operand] = TileView { start, dtype: DType::F64, ..views[reducer.operand] };
        }
    }

    /// Merges the slots, and writes the results.
    pub fn finish(&self, totals: Totals, mut outputs: Outputs<'_, '_>) {
        let Some(mut memory) = totals.memory else { return };
        let all = memory.slice::<f64>();
        let slots = all.len() / self.slot_len;
        if slots > 1 {
            self.merge_slots(slots, &Disjoint::new(all));
        }
        for reducer in self.iter() {
            reducer.store(&all[reducer.offset..][..reducer.extent()], outputs.take(reducer.output));
        }
    }

    /// The elements of the tree are the results of all the reductions, one after another.
    fn merge_slots(&self, slots: usize, all: &Disjoint<'_, f64>) {
        let merge = |[into, from]: [usize; 2], results: Range<usize>| {
            let mut first = 0;
            for reducer in self.iter() {
                let [start, end] = [results.start, results.end].map(|at| at.saturating_sub(first).min(reducer.len));
                let locate = |slot: usize| all.as_ptr().wrapping_add(slot * self.slot_len + reducer.offset + start);
                // SAFETY: both slots hold all of this reduction's runs, and the tree gives each call its own results.
                unsafe { reducer.merge_totals(locate(into), locate(from), end - start) };
                first += reducer.len;
            }
        };
        let len = self.iter().map(|reducer| reducer.len).sum::<usize>();
        let cost = MERGING_COST * self.slot_len as f64 / len as f64;
        SlotTree { slots, lowest_group: 1, len, cost }.merge(&merge, &|_| {});
    }
}

impl Reducer {
    fn extent(&self) -> usize {
        self.len * if self.reduction == Reduction::Variance { 3 } else { 1 }
    }

    fn identity(&self) -> f64 {
        let (float, integer) = match self.reduction {
            Reduction::Sum | Reduction::Mean | Reduction::Variance => (0.0, 0),
            Reduction::Prod => (1.0, 1),
            Reduction::Max => (f64::NEG_INFINITY, i64::MIN),
            Reduction::Min => (f64::INFINITY, i64::MAX),
        };
        if self.integer { f64::from_bits(integer.cast_unsigned()) } else { float }
    }

    fn store(&self, totals: &[f64], bytes: &mut [u8]) {
        let (totals, divisor) = match self.reduction {
            Reduction::Mean => (totals, self.count as f64),
            Reduction::Variance => (&totals[self.len..2 * self.len], self.count as f64),
            _ => (totals, 1.0),
        };
        let dtype = self.stored.dtype;
        if dtype == DType::F32 && self.stored.is_contiguous() {
            let results = &mut bytes.as_chunks_mut::<4>().0[..self.len];
            return for_each_slice(results, 1, MERGING_COST * self.len as f64, &|first, results| {
                for (to, total) in results.iter_mut().zip(&totals[first..]) {
                    *to = ((total / divisor) as f32).to_ne_bytes();
                }
            });
        }
        for (offset, total) in self.stored.offsets().zip(totals) {
            let result =
                if self.integer { Number::I64(total.to_bits().cast_signed()) } else { Number::F64(total / divisor) };
            result.write(dtype, &mut bytes[offset * dtype.size()..]);
        }
    }

    /// Merges `count` totals of one slot into those of another.
    ///
    /// # Safety
    /// Those totals, in all their runs, must be valid and used by no other thread.
    unsafe fn merge_totals(&self, into: *mut f64, from: *const f64, count: usize) {
        let is_variance = self.reduction == Reduction::Variance;
        // SAFETY: the caller's promise.
        unsafe {
            let run = |run: usize, i: usize| if is_variance { *from.add(run * self.len + i) } else { 0.0 };
            self.merge::<1>(into, count, |i| Partial { value: *from.add(i), squares: run(1, i), count: run(2, i) });
        }
    }

    /// Merges `partial(i)` into the total `i · STRIDE` after `to`, for each `i` below `count`.
    ///
    /// # Safety
    /// Those totals, in all their runs, must be valid and used by no other thread.
    #[inline(always)]
    unsafe fn merge<const STRIDE: usize>(&self, to: *mut f64, count: usize, partial: impl Fn(usize) -> Partial) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.integer {
                for i in 0..count {
                    let total = to.add(i * STRIDE).cast::<i64>();
                    let (a, b) = (*total, partial(i).value.to_bits().cast_signed());
                    *total = match self.reduction {
                        Reduction::Max => a.max(b),
                        Reduction::Min => a.min(b),
                        Reduction::Prod => a.wrapping_mul(b),
                        Reduction::Sum | Reduction::Mean | Reduction::Variance => a.wrapping_add(b),
                    }
                }
            } else if self.reduction == Reduction::Prod {
                for i in 0..count {
                    *to.add(i * STRIDE) *= partial(i).value;
                }
            } else {
                self.merge_floats::<STRIDE>(to, count, partial);
            }
        }
    }

    /// As [`Reducer::merge`], for just the reductions that run on vectors: those of floats, but for products.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub unsafe fn merge_floats<const STRIDE: usize>(
        &self,
        to: *mut f64,
        count: usize,
        partial: impl Fn(usize) -> Partial,
    ) {
        macro_rules! each {
            (|$total:ident, $part:ident| $body:expr) => {
                for i in 0..count {
                    let ($total, $part) = (to.wrapping_add(i * STRIDE), partial(i));
                    // SAFETY: the caller promises these totals.
                    unsafe { $body }
                }
            };
        }
        let len = self.len;
        match self.reduction {
            Reduction::Sum | Reduction::Mean => each!(|total, part| *total += part.value),
            Reduction::Max => {
                each!(|total, part| *total = if *total > part.value || (*total).is_nan() { *total } else { part.value })
            }
            Reduction::Min => {
                each!(|total, part| *total = if *total < part.value || (*total).is_nan() { *total } else { part.value })
            }
            Reduction::Variance => each!(|mean, part| {
                let (squares, seen) = (mean.add(len), mean.add(2 * len));
                let (delta, weight) = (part.value - *mean, part.count / (*seen + part.count).max(1.0));
                *mean += delta * weight;
                *squares += part.squares + delta * (*seen * weight) * delta;
                *seen += part.count;
            }),
            Reduction::Prod => unreachable!("a product takes the plain path"),
        }
    }

    /// Whether each column of a tile has a total of its own. The totals lie densely in the order of the loops, so those
    /// are then neighbours.
    #[inline(always)]
    pub fn keeps_columns(totals: TileView) -> bool {
        assert!(totals.strides[1] <= 1);
        totals.strides[1] == 1
    }

    /// Adds a row of values from the plain evaluator.
    ///
    /// # Safety
    /// `totals` must be valid for a row of that length, and used by no other thread.
    pub unsafe fn add_row(&self, values: &[f64], totals: TileView) {
        let (to, single) = (totals.start.cast::<f64>(), |i: usize| Partial::single(values[i]));
        // SAFETY: the caller's promise.
        unsafe {
            if Self::keeps_columns(totals) {
                self.merge::<1>(to, values.len(), single);
            } else if self.is_sum() {
                *to += values.iter().sum::<f64>();
            } else {
                self.merge::<0>(to, values.len(), single);
            }
        }
    }

    /// Whether its totals are sums of floats.
    pub fn is_sum(&self) -> bool {
        matches!(self.reduction, Reduction::Sum | Reduction::Mean) && !self.integer
    }

    /// Adds each of `sums` to a total, of those that lie `stride` apart from `totals` on.
    ///
    /// # Safety
    /// Those must be valid and used by no other thread, and this must be a sum.
    pub unsafe fn add_sums(&self, isa: Isa, sums: &[f32], totals: *mut f64, stride: usize) {
        // SAFETY: the caller's promise.
        let add = |at: usize, sum: f32| unsafe { *totals.add(at) += f64::from(sum) };
        if stride != 1 {
            return sums.iter().enumerate().for_each(|(i, &sum)| add(i * stride, sum));
        }
        with_simd!(isa, |s| s.enter(
            #[inline(always)]
            || sums.iter().enumerate().for_each(
                #[inline(always)]
                |(i, &sum)| add(i, sum)
            )
        ));
    }

    /// Whether it sums down the columns of a tile whose totals lie like this.
    pub fn sums_columns(&self, totals: TileView) -> bool {
        self.is_sum() && totals.strides[0] == 0 && totals.strides[1] != 0
    }
}

//! The totals of the reductions that end a map.
//!
//! A block of values is reduced in `f32` vectors, and that partial result is merged into a 64-bit total. So the error
//! of a sum does not grow with its length. Threads that reduce into the same result get a *slot* each, with totals of
//! its own, and the slots are merged along a fixed tree at the end.
//!
//! Where the innermost reduced axes are short, as in a group of a few channels, each of their elements has a total of its
//! own. The loops then run across the groups, and each *group* of totals is merged at the end.
//!
//! A variance keeps a count, a mean and a sum of squared deviations, so a large mean costs it no accuracy. These are
//! merged by the parallel form of Welford's algorithm (Chan, Golub and LeVeque, 1979, "Updating Formulae and a Pairwise
//! Algorithm for Computing Sample Variances").

use std::ops::Range;

use sintered_ir::op::{Map, Reduction};
use sintered_ir::{AxisSet, DType, Dims, Fault, Kind, Layout, Spec};

use super::lanewise::{self, Arrays};
use super::view::TileView;
use crate::partition::{SlotTree, for_each_slice, for_each_slice_pair};
use crate::pool::Disjoint;
use crate::scratch::Workspace;
use crate::simd::{Isa, Simd};

/// The totals in a cache line.
const LINE: usize = 8;
/// Clearing a total, and merging one, in multiply-adds. Totals are seldom in cache.
const CLEARING_COST: f64 = 60.0;
const MERGING_COST: f64 = 100.0;
/// Innermost reduced axes with fewer elements than this have a total for each, if that many values go into it.
const LONG_GROUP: usize = 64;
const LEAST_VALUES_PER_TOTAL: usize = 16;

/// One reduced output. Its totals are `f64`, or the bits of an `i64` for integers and `bool`s.
pub(super) struct Reducer {
    pub reduction: Reduction,
    integer: bool,
    /// Its index among the map's operands.
    pub operand: usize,
    /// How the totals lie, in the order of the loops.
    layout: Layout,
    pub len: usize,
    /// How many neighbouring totals make one result.
    group: usize,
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

/// The reduced axes whose elements each get a total.
fn grouped_axes(reduced: AxisSet, domain: &Layout) -> AxisSet {
    let shape = domain.shape();
    let from_innermost = domain.order().into_iter().rev().filter(|&axis| shape[axis] != 1);
    let innermost: AxisSet = from_innermost.take_while(|&axis| reduced.contains(axis)).collect();
    let group = innermost.count(shape);
    let pays = (1..LONG_GROUP).contains(&group) && reduced.count(shape) >= group * LEAST_VALUES_PER_TOTAL;
    if pays { innermost } else { AxisSet::default() }
}

impl Reductions {
    pub fn new(map: &Map, inputs: usize, outputs: &[Spec], domain: &Layout) -> Self {
        let (order, mut slot_len) = (domain.order(), 0);
        let mut reducers = Vec::new();
        for (output, (fold, spec)) in map.folds.iter().zip(outputs).enumerate() {
            let Some(fold) = fold else { continue };
            const FITS: &str = "a reduced output has the rank of the domain";
            let grouped = grouped_axes(fold.axes, domain);
            let size = |axis: usize| if grouped.contains(axis) { domain.shape()[axis] } else { spec.shape()[axis] };
            let layout = Layout::ordered(&(0..spec.rank()).map(size).collect::<Dims>(), &order).expect(FITS);
            let reducer = Reducer {
                reduction: fold.reduction,
                integer: !Kind::of(spec.dtype).is_float(),
                operand: inputs + output,
                len: layout.numel(),
                layout,
                group: grouped.count(domain.shape()),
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

    pub fn get(&self, index: usize) -> &Reducer {
        &self.reducers[index]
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
    ///
    /// # Safety
    /// `starts` must have the first element of each operand, and nothing else may use the reduced outputs.
    pub unsafe fn finish(&self, isa: Isa, totals: Totals, starts: &[*mut u8]) {
        let Some(mut memory) = totals.memory else { return };
        let all = memory.slice::<f64>();
        let slots = all.len() / self.slot_len;
        if slots > 1 {
            self.merge_slots(slots, &Disjoint::new(all));
        }
        for reducer in self.iter() {
            let totals = &mut all[reducer.offset..][..reducer.extent()];
            reducer.merge_groups(totals);
            // SAFETY: the caller's promise.
            unsafe { reducer.store(isa, totals, starts[reducer.operand]) };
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
                unsafe { reducer.merge_totals(locate(into), locate(from), 1, end - start) };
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

    /// Merges each group of totals, and moves the results to the start of each run.
    fn merge_groups(&self, totals: &mut [f64]) {
        if self.group == 1 {
            return;
        }
        let (results, start) = (self.len / self.group, totals.as_mut_ptr());
        for member in 1..self.group {
            // SAFETY: these are the first total of each group, and another of each.
            unsafe { self.merge_totals(start, start.wrapping_add(member), self.group, results) };
        }
        for run in totals.chunks_exact_mut(self.len.max(1)) {
            (0..results).for_each(|result| run[result] = run[result * self.group]);
        }
    }

    /// Turns totals into results, and stores them.
    ///
    /// # Safety
    /// `output` must be the first element of this reduction's output, which nothing else may use.
    unsafe fn store(&self, isa: Isa, totals: &mut [f64], output: *mut u8) {
        let first = if self.reduction == Reduction::Variance { self.len } else { 0 };
        let (results, dtype) = (&mut totals[first..][..self.stored.numel()], self.stored.dtype);
        let is_mean = matches!(self.reduction, Reduction::Mean | Reduction::Variance);
        let wide = if self.integer { DType::I64 } else { DType::F64 };
        let output = TileView { start: output, dtype, strides: [0, 1] };
        let divide = |results: &mut [f64]| {
            if is_mean {
                results.iter_mut().for_each(|total| *total /= self.count as f64);
            }
        };
        if !self.stored.is_contiguous() {
            divide(results);
            for (offset, result) in self.stored.offsets().zip(results) {
                let result = TileView { start: std::ptr::from_mut(result).cast(), dtype: wide, strides: [0; 2] };
                // SAFETY: the offset is that of an element of the output.
                unsafe { output.skip(offset).write(result.read()) };
            }
            return;
        }
        // SAFETY: the caller's promise, and the output is contiguous.
        let bytes = unsafe { std::slice::from_raw_parts_mut(output.start, results.len() * dtype.size()) };
        let work = MERGING_COST * results.len() as f64;
        for_each_slice_pair((results, LINE), (bytes, LINE * dtype.size()), work, &|_, results, bytes| {
            divide(results);
            // SAFETY: both have this many elements of their dtypes.
            unsafe {
                lanewise::convert(
                    isa,
                    [wide, dtype],
                    Arrays::unary(results.as_ptr().cast(), bytes.as_mut_ptr(), results.len()),
                )
            };
        });
    }

    /// Merges `count` totals into as many others. Both lie `stride` apart.
    ///
    /// # Safety
    /// Those totals, in all their runs, must be valid and used by no other thread.
    unsafe fn merge_totals(&self, into: *mut f64, from: *const f64, stride: usize, count: usize) {
        let is_variance = self.reduction == Reduction::Variance;
        // SAFETY: the caller's promise.
        unsafe {
            let total = |run: usize, i: usize| {
                if run == 0 || is_variance { *from.add(run * self.len + i * stride) } else { 0.0 }
            };
            if self.integer {
                self.merge_integers(into.cast(), stride, count, |i| total(0, i).to_bits().cast_signed());
            } else {
                self.merge_floats(into, stride, count, |i| Partial {
                    value: total(0, i),
                    squares: total(1, i),
                    count: total(2, i),
                });
            }
        }
    }

    /// As [`Reducer::merge_floats`], for integers and `bool`s.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub unsafe fn merge_integers(&self, to: *mut i64, stride: usize, count: usize, value: impl Fn(usize) -> i64) {
        macro_rules! each {
            ($combine:path) => {
                for i in 0..count {
                    // SAFETY: the caller promises these totals.
                    unsafe { *to.add(i * stride) = $combine(*to.add(i * stride), value(i)) };
                }
            };
        }
        match self.reduction {
            Reduction::Max => each!(i64::max),
            Reduction::Min => each!(i64::min),
            Reduction::Prod => each!(i64::wrapping_mul),
            Reduction::Sum | Reduction::Mean | Reduction::Variance => each!(i64::wrapping_add),
        }
    }

    /// Merges `partial(i)` into the total `i · stride` after `to`, for each `i` below `count`. The compiler vectorises
    /// this for a stride of 1.
    ///
    /// # Safety
    /// Those totals, in all their runs, must be valid and used by no other thread.
    #[inline(always)]
    pub unsafe fn merge_floats(&self, to: *mut f64, stride: usize, count: usize, partial: impl Fn(usize) -> Partial) {
        macro_rules! each {
            (|$total:ident, $part:ident| $body:expr) => {
                for i in 0..count {
                    let ($total, $part) = (to.wrapping_add(i * stride), partial(i));
                    // SAFETY: the caller promises these totals.
                    unsafe { $body }
                }
            };
        }
        let len = self.len;
        match self.reduction {
            Reduction::Sum | Reduction::Mean => each!(|total, part| *total += part.value),
            Reduction::Prod => each!(|total, part| *total *= part.value),
            Reduction::Max => {
                each!(|total, part| *total = if (*total > part.value) | (*total).is_nan() { *total } else { part.value })
            }
            Reduction::Min => {
                each!(|total, part| *total = if (*total < part.value) | (*total).is_nan() { *total } else { part.value })
            }
            Reduction::Variance => each!(|mean, part| {
                let (squares, seen) = (mean.add(len), mean.add(2 * len));
                let (delta, weight) = (part.value - *mean, part.count / (*seen + part.count).max(1.0));
                *mean += delta * weight;
                *squares += part.squares + delta * (*seen * weight) * delta;
                *seen += part.count;
            }),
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

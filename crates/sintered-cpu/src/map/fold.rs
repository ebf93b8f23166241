//! The reductions that end a map.
//!
//! A block of values is reduced in `f32` vectors, and that partial result is merged into a 64-bit total. So the error
//! of a sum does not grow with its length. A variance keeps a count, a mean and a sum of squared deviations, and merges
//! by Chan's formula, so a large mean costs it no accuracy.

use sintered_ir::op::{Map, Reduction};
use sintered_ir::{DType, Fault, Kind, Layout, Number, Spec};

use super::machine::{Cell, STRIP};
use super::place::Place;
use crate::kernel::Outputs;
use crate::scratch::Workspace;
use crate::simd::{Isa, Simd, Vector, math};

/// One reduced output. Its totals are `f64`, or the bits of an `i64` for integers and `bool`s.
pub(super) struct Fold {
    reduction: Reduction,
    integer: bool,
    output: usize,
    operand: usize,
    /// How the totals lie, in the order of the loops.
    layout: Layout,
    len: usize,
    /// The output, with its axes in that order.
    stored: Spec,
    /// How many values make one result.
    count: usize,
    /// Where its totals start within a slot. A variance has three runs of them: means, squared deviations and counts.
    offset: usize,
}

pub(super) struct Folds {
    folds: Vec<Fold>,
    slot_len: usize,
}

/// The totals of every slot during one call.
pub(super) struct Totals {
    memory: Option<Workspace>,
    start: *mut f64,
}

/// A block of values as the machine left it.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    pub cell: Cell,
    pub lines: usize,
    pub rows_in_line: usize,
    pub columns: usize,
}

impl Lines {
    /// Sums the lines into one of `f32`, which starts afresh or holds an earlier sum.
    ///
    /// # Safety
    /// The cell must be valid for its lines, up to whole strips, and `sum` for one such line.
    pub unsafe fn sum_into(self, isa: Isa, sum: *mut f32, afresh: bool) {
        #[inline(always)]
        unsafe fn add<S: Simd>(s: S, Lines { cell, lines, rows_in_line, columns }: Lines, sum: *mut f32, afresh: bool) {
            for first in (0..(rows_in_line * columns).next_multiple_of(STRIP)).step_by(4 * S::LANES) {
                let start = cell.start.wrapping_add(((first - first % STRIP) & cell.moves) + first % STRIP);
                let mut sums = [s.zero(); 4];
                // SAFETY: four vectors from `first` stay within a strip of each line, and of the sum.
                unsafe {
                    for line in 0..lines {
                        for (i, sum) in sums.iter_mut().enumerate() {
                            *sum = *sum + s.read(start.add(line * cell.line + i * S::LANES));
                        }
                    }
                    for (i, part) in sums.into_iter().enumerate() {
                        let to = sum.add(first + i * S::LANES);
                        s.write(to, if afresh { part } else { part + s.read(to) });
                    }
                }
            }
        }
        with_simd!(isa, |s| s.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { add(s, self, sum, afresh) }
        ));
    }
}

/// Some values, reduced. `spread` and `count` matter only to a variance, for which `value` is their mean.
#[derive(Clone, Copy)]
struct Partial {
    value: f64,
    spread: f64,
    count: f64,
}

impl Partial {
    #[inline(always)]
    fn single(value: f64) -> Self {
        Self { value, spread: 0.0, count: 1.0 }
    }
}

impl Folds {
    pub fn new(map: &Map, inputs: usize, outputs: &[Spec], domain: &Layout) -> Self {
        let (order, mut slot_len) = (domain.order(), 0);
        let mut folds = Vec::new();
        for (output, (fold, spec)) in map.folds.iter().zip(outputs).enumerate() {
            let Some(fold) = fold else { continue };
            const FITS: &str = "a reduced output has the rank of the domain";
            let fold = Fold {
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
            slot_len += fold.extent();
            folds.push(fold);
        }
        // A whole number of cache lines, so that threads on different slots share none.
        Self { folds, slot_len: slot_len.next_multiple_of(8) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Fold> {
        self.folds.iter()
    }

    pub fn len(&self) -> usize {
        self.folds.len()
    }

    pub fn is_empty(&self) -> bool {
        self.folds.is_empty()
    }

    /// How many totals a slot has.
    pub fn totals(&self) -> usize {
        self.slot_len
    }

    /// The index of each among the map's operands.
    pub fn operands(&self) -> impl Iterator<Item = usize> {
        self.iter().map(|fold| fold.operand)
    }

    /// The layout of an operand's totals, if it is a reduction.
    pub fn layout(&self, operand: usize) -> Option<&Layout> {
        self.iter().find(|fold| fold.operand == operand).map(|fold| &fold.layout)
    }

    pub fn begin(&self, slots: usize) -> Result<Totals, Fault> {
        if self.slot_len == 0 {
            return Ok(Totals { memory: None, start: std::ptr::null_mut() });
        }
        let mut memory = Workspace::new::<f64>(slots * self.slot_len)?;
        for slot in memory.slice::<f64>().chunks_exact_mut(self.slot_len) {
            self.iter().for_each(|fold| slot[fold.offset..][..fold.extent()].fill(fold.identity()));
        }
        Ok(Totals { start: memory.slice().as_mut_ptr(), memory: Some(memory) })
    }

    /// The first total of `fold` in `slot`.
    #[inline]
    pub fn totals_of(&self, fold: &Fold, totals: &Totals, slot: usize) -> *mut f64 {
        totals.start.wrapping_add(slot * self.slot_len + fold.offset)
    }

    /// Points the places of reduced outputs at their totals in `slot`.
    #[inline]
    pub fn redirect(&self, places: &mut [Place], totals: &Totals, slot: usize) {
        for fold in self.iter() {
            let start = self.totals_of(fold, totals, slot).cast();
            places[fold.operand] = Place { start, dtype: DType::F64, ..places[fold.operand] };
        }
    }

    /// Merges the slots in order, and writes the results.
    pub fn finish(&self, totals: Totals, mut outputs: Outputs<'_, '_>) {
        let Some(mut memory) = totals.memory else { return };
        let (first, others) = memory.slice::<f64>().split_at_mut(self.slot_len);
        for fold in self.iter() {
            let (totals, len) = (&mut first[fold.offset..][..fold.extent()], fold.len);
            for other in others.chunks_exact(self.slot_len).map(|slot| &slot[fold.offset..][..fold.extent()]) {
                let run = |run: usize, i: usize| {
                    if fold.reduction == Reduction::Variance { other[run * len + i] } else { 0.0 }
                };
                let partial = |i| Partial { value: other[i], spread: run(1, i), count: run(2, i) };
                // SAFETY: `totals` holds all of this fold's runs.
                unsafe { fold.merge::<1>(totals.as_mut_ptr(), len, partial) };
            }
            fold.store(totals, outputs.take(fold.output));
        }
    }
}

impl Fold {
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
            let results = bytes.as_chunks_mut::<4>().0.iter_mut().zip(totals);
            return results.for_each(|(to, total)| *to = ((total / divisor) as f32).to_ne_bytes());
        }
        for (offset, total) in self.stored.offsets().zip(totals) {
            let result =
                if self.integer { Number::I64(total.to_bits().cast_signed()) } else { Number::F64(total / divisor) };
            result.write(dtype, &mut bytes[offset * dtype.size()..]);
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

    /// As [`Fold::merge`], for just the reductions that run on vectors: those of floats, but for products.
    #[inline(always)]
    unsafe fn merge_floats<const STRIDE: usize>(&self, to: *mut f64, count: usize, partial: impl Fn(usize) -> Partial) {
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
                let (spread, seen) = (mean.add(len), mean.add(2 * len));
                let (gap, share) = (part.value - *mean, part.count / (*seen + part.count).max(1.0));
                *mean += gap * share;
                *spread += part.spread + gap * (*seen * share) * gap;
                *seen += part.count;
            }),
            Reduction::Prod => unreachable!("a product takes the plain path"),
        }
    }

    /// Whether each column of a tile has a total of its own. The totals lie densely in the order of the loops, so those
    /// are then neighbours.
    #[inline(always)]
    fn keeps_columns(totals: Place) -> bool {
        assert!(totals.strides[1] <= 1);
        totals.strides[1] == 1
    }

    /// Adds a row of values from the plain evaluator.
    ///
    /// # Safety
    /// `totals` must be valid for a row of that length, and used by no other thread.
    pub unsafe fn add_row(&self, values: &[f64], totals: Place) {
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
    pub fn sums_columns(&self, totals: Place) -> bool {
        self.is_sum() && totals.strides[0] == 0 && totals.strides[1] != 0
    }

    /// Adds a block of values from the machine.
    ///
    /// # Safety
    /// The cell must be valid for its lines, up to whole strips, and `totals` for the rows and columns that they hold.
    pub unsafe fn add_lines(&self, isa: Isa, block: Lines, totals: Place) {
        // SAFETY: the caller's promise.
        unsafe {
            match totals.strides {
                [0, _] if Self::keeps_columns(totals) => with_simd!(isa, |s| s.enter(
                    #[inline(always)]
                    || self.add_columns(s, block, totals)
                )),
                _ => with_simd!(isa, |s| s.enter(
                    #[inline(always)]
                    || self.add_rows(s, block, totals)
                )),
            }
        }
    }

    /// Reduces down the lines, a strip at a time.
    #[inline(always)]
    unsafe fn add_columns<S: Simd>(&self, s: S, block: Lines, totals: Place) {
        let Lines { cell, lines, rows_in_line, columns } = block;
        let used = rows_in_line * columns;
        for first in (0..used).step_by(STRIP) {
            let mut parts = [[0.0; STRIP]; 3];
            for lane in (0..STRIP).step_by(4 * S::LANES) {
                let start = cell.start.wrapping_add((first & cell.moves) + lane);
                // SAFETY: four vectors from `lane` stay within a strip of each line.
                let vectors = unsafe {
                    self.reduce_down(
                        s,
                        lines,
                        #[inline(always)]
                        |line, i| s.read(start.add(line * cell.line + i * S::LANES)),
                    )
                };
                for (part, vectors) in parts.iter_mut().zip(&vectors) {
                    for (i, &vector) in vectors.iter().enumerate() {
                        s.store(&mut part[lane + i * S::LANES..], vector);
                    }
                }
            }
            let (mut lane, end) = (0, STRIP.min(used - first));
            while lane < end {
                let column = (first + lane) % columns;
                let run = (end - lane).min(columns - column);
                let values = &parts[0][lane..lane + run];
                let shifts = &parts[1][lane..lane + run];
                let spreads = &parts[2][lane..lane + run];
                let partial = |i: usize| Partial {
                    value: f64::from(values[i]) + f64::from(shifts[i]),
                    spread: spreads[i].into(),
                    count: lines as f64,
                };
                // SAFETY: these are the totals of columns within the block.
                unsafe { self.merge_floats::<1>(totals.at([0, column]).start.cast(), run, partial) };
                lane += run;
            }
        }
    }

    /// Reduces `count` sets of four vectors lane by lane, to the `value` of a [`Partial`] as a sum of two, and its
    /// `spread`.
    #[inline(always)]
    fn reduce_down<S: Simd>(&self, s: S, count: usize, read: impl Fn(usize, usize) -> S::V) -> [[S::V; 4]; 3] {
        let mut value = [read(0, 0), read(0, 1), read(0, 2), read(0, 3)];
        let (mut shift, mut spread) = ([s.zero(); 4], [s.zero(); 4]);
        macro_rules! down {
            ($from:expr, |$i:ident, $x:ident| $body:expr) => {
                for line in $from..count {
                    for $i in 0..4 {
                        let $x = read(line, $i);
                        $body;
                    }
                }
            };
        }
        match self.reduction {
            Reduction::Max => down!(1, |i, x| value[i] = math::maximum(value[i], x)),
            Reduction::Min => down!(1, |i, x| value[i] = math::minimum(value[i], x)),
            // Distances from the first value are small, so their sum is nearly exact and so is the mean.
            Reduction::Variance => {
                down!(1, |i, x| shift[i] = shift[i] + (x - value[i]));
                for shift in &mut shift {
                    *shift = *shift / s.splat(count as f32);
                }
                down!(0, |i, x| {
                    let distance = x - value[i] - shift[i];
                    spread[i] = distance.mul_add(distance, spread[i])
                });
            }
            Reduction::Sum | Reduction::Mean | Reduction::Prod => down!(1, |i, x| value[i] = value[i] + x),
        }
        [value, shift, spread]
    }

    /// Reduces along each row or, if the reduction runs along neither rows nor columns, merges each value by itself.
    #[inline(always)]
    unsafe fn add_rows<S: Simd>(&self, s: S, block: Lines, totals: Place) {
        let Lines { cell, lines, rows_in_line, columns } = block;
        // With one total for the block, a line counts as one row.
        let (rows, len) = if totals.strides == [0, 0] { (1, rows_in_line * columns) } else { (rows_in_line, columns) };
        let piece = if cell.moves == 0 { STRIP } else { len };
        for (line, row) in (0..lines).flat_map(|line| (0..rows).map(move |row| (line, row))) {
            for column in (0..len).step_by(piece) {
                // SAFETY: the piece lies within one line, and its totals within the block's.
                unsafe {
                    let values = std::slice::from_raw_parts(cell.start.add(line * cell.line + row * len), piece);
                    let to = totals.at([line * rows_in_line + row, column]).start.cast();
                    if Self::keeps_columns(totals) {
                        self.merge_floats::<1>(to, piece, |i| Partial::single(values[i].into()));
                    } else {
                        let partial = self.reduce_along(s, values);
                        self.merge_floats::<0>(to, 1, |_| partial);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn reduce_along<S: Simd>(&self, s: S, values: &[f32]) -> Partial {
        let count = values.len() as f64;
        macro_rules! along {
            ($identity:expr, |$x:ident| $term:expr, $combine:expr) => {{
                let identity = s.splat($identity);
                let mut totals = [identity; 4];
                let mut fours = values.chunks_exact(4 * S::LANES);
                for four in &mut fours {
                    for i in 0..4 {
                        let $x = s.load(&four[i * S::LANES..]);
                        totals[i] = $combine(totals[i], $term);
                    }
                }
                for lanes in fours.remainder().chunks(S::LANES) {
                    let $x = s.load_partial(lanes);
                    totals[0] = $combine(totals[0], s.first(lanes.len()).select($term, identity));
                }
                $combine($combine(totals[0], totals[1]), $combine(totals[2], totals[3]))
            }};
        }
        let add = <S::V as std::ops::Add>::add;
        let value = match self.reduction {
            Reduction::Max => {
                s.reduce(
                    along!(f32::NEG_INFINITY, |x| x, math::maximum),
                    |a, b| if a > b || a.is_nan() { a } else { b },
                )
            }
            Reduction::Min => {
                s.reduce(along!(f32::INFINITY, |x| x, math::minimum), |a, b| if a < b || a.is_nan() { a } else { b })
            }
            Reduction::Sum | Reduction::Mean | Reduction::Prod => s.sum(along!(0.0, |x| x, add)),
            Reduction::Variance => {
                let first = s.splat(values[0]);
                let mean = f64::from(values[0]) + f64::from(s.sum(along!(0.0, |x| x - first, add))) / count;
                let (centre, rounding) = (s.splat(mean as f32), mean - f64::from(mean as f32));
                let squares = f64::from(s.sum(along!(0.0, |x| (x - centre) * (x - centre), add)));
                return Partial { value: mean, spread: squares - (count * rounding * rounding).min(squares), count };
            }
        };
        Partial { value: value.into(), spread: 0.0, count }
    }
}

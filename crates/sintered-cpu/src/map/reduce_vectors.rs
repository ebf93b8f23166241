//! Reduces a block of the interpreter's values in `f32` vectors, and merges that into a reduction's totals.
//!
//! A block's variance takes two passes over values that are shifted by the first of them (Chan, Golub and LeVeque,
//! 1983, "Algorithms for Computing the Sample Variance: Analysis and Recommendations").

use sintered_ir::op::Reduction;

use super::interpreter::{CellAddress, STRIP};
use super::totals::{Partial, Reducer};
use super::view::TileView;
use crate::simd::{Isa, Simd, Vector, math};

/// A block of values as the interpreter left it.
#[derive(Clone, Copy)]
pub(super) struct ValueBlock {
    pub cell: CellAddress,
    pub lines: usize,
    pub rows_in_line: usize,
    pub columns: usize,
}

impl ValueBlock {
    /// Sums the lines into one of `f32`, which starts afresh or holds an earlier sum.
    ///
    /// # Safety
    /// The cell must be valid for its lines, up to whole strips, and `sum` for one such line.
    pub unsafe fn sum_into(self, isa: Isa, sum: *mut f32, afresh: bool) {
        #[inline(always)]
        unsafe fn add<S: Simd>(
            s: S,
            ValueBlock { cell, lines, rows_in_line, columns }: ValueBlock,
            sum: *mut f32,
            afresh: bool,
        ) {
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

impl Reducer {
    /// Adds a block of values from the interpreter.
    ///
    /// # Safety
    /// The cell must be valid for its lines, up to whole strips, and `totals` for the rows and columns that they hold.
    pub unsafe fn add_lines(&self, isa: Isa, block: ValueBlock, totals: TileView) {
        // SAFETY: the caller's promise.
        unsafe {
            match totals.strides {
                [0, across] if across != 0 => with_simd!(isa, |s| s.enter(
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
    unsafe fn add_columns<S: Simd>(&self, s: S, block: ValueBlock, totals: TileView) {
        let ValueBlock { cell, lines, rows_in_line, columns } = block;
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
                let squares = &parts[2][lane..lane + run];
                let partial = |i: usize| Partial {
                    value: f64::from(values[i]) + f64::from(shifts[i]),
                    squares: squares[i].into(),
                    count: lines as f64,
                };
                // SAFETY: these are the totals of columns within the block.
                unsafe { self.merge_floats(totals.at([0, column]).start.cast(), totals.strides[1], run, partial) };
                lane += run;
            }
        }
    }

    /// Reduces `count` sets of four vectors lane by lane, to the `value` of a [`Partial`] as a sum of two, and its
    /// `squares`.
    #[inline(always)]
    fn reduce_down<S: Simd>(&self, s: S, count: usize, read: impl Fn(usize, usize) -> S::V) -> [[S::V; 4]; 3] {
        let mut value = [read(0, 0), read(0, 1), read(0, 2), read(0, 3)];
        let (mut shift, mut squares) = ([s.zero(); 4], [s.zero(); 4]);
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
                    squares[i] = distance.mul_add(distance, squares[i])
                });
            }
            Reduction::Sum | Reduction::Mean | Reduction::Prod => down!(1, |i, x| value[i] = value[i] + x),
        }
        [value, shift, squares]
    }

    /// Reduces along each row or, if the reduction runs along neither rows nor columns, merges each value by itself.
    #[inline(always)]
    unsafe fn add_rows<S: Simd>(&self, s: S, block: ValueBlock, totals: TileView) {
        let ValueBlock { cell, lines, rows_in_line, columns } = block;
        // With one total for the block, a line counts as one row.
        let (rows, len) = if totals.strides == [0, 0] { (1, rows_in_line * columns) } else { (rows_in_line, columns) };
        let piece = if cell.moves == 0 { STRIP } else { len };
        for (line, row) in (0..lines).flat_map(|line| (0..rows).map(move |row| (line, row))) {
            for column in (0..len).step_by(piece) {
                // SAFETY: the piece lies within one line, and its totals within the block's.
                unsafe {
                    let values = std::slice::from_raw_parts(cell.start.add(line * cell.line + row * len), piece);
                    let to = totals.at([line * rows_in_line + row, column]).start.cast();
                    if totals.strides[1] != 0 {
                        self.merge_floats(to, totals.strides[1], piece, |i| Partial::single(values[i].into()));
                    } else {
                        let partial = self.reduce_along(s, values);
                        self.merge_floats(to, 1, 1, |_| partial);
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn reduce_along<S: Simd>(&self, s: S, values: &[f32]) -> Partial {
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
                return Partial { value: mean, squares: squares - (count * rounding * rounding).min(squares), count };
            }
        };
        Partial { value: value.into(), squares: 0.0, count }
    }
}

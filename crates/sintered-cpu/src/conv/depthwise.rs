//! Depthwise convolution, where each channel has one filter of its own. All three directions are sums of elementwise
//! products over a rectangle, with vectors along the channels.

use std::ops::Range;

use sintered_ir::Fault;
use sintered_ir::op::ConvDirection;

use super::addend::Addend;
use super::geometry::{ConvAxis, ConvGeometry};
use crate::matmul::split::SplitK;
use crate::partition::{AxisSplit, even_part, slots_for};
use crate::product::{Epilogue, Factors, Product};
use crate::simd::{Isa, Simd, Vector};

/// The elements of a piece of a row. It and the rows that it reads should fit in L1.
const PIECE: usize = 2048;

pub(super) struct Depthwise {
    isa: Isa,
    direction: ConvDirection,
    g: ConvGeometry,
    /// A task is one piece of one row of the images that are written or, for the weight gradient, of the gradient.
    height: usize,
    pieces: AxisSplit,
    /// What the pixels of a row read, sorted by their distance modulo `period`.
    runs: Vec<PixelRun>,
    period: usize,
}

/// Along one axis, the taps that reach a position and what they read. Both advance evenly.
#[derive(Clone, Copy, Default)]
struct TapRange {
    count: usize,
    tap: usize,
    source: usize,
    /// From one tap to the next, and from its source to the next one's.
    steps: [isize; 2],
}

/// `count` positions, `period` apart, that the same taps reach. `tap_range` is the first one's.
struct PixelRun {
    first: usize,
    count: usize,
    tap_range: TapRange,
}

/// For each channel, `result = addend + Σ a · b` over `rows` by `columns` pairs. Strides count pixels.
struct WindowSum {
    factors: [*const f32; 2],
    rows: (usize, [isize; 2]),
    columns: (usize, [isize; 2]),
    addend: Addend,
    result: *mut f32,
    /// How far the second factor and the result move on from one sum of a run to the next.
    steps: [usize; 2],
}

fn tap_range(direction: ConvDirection, axis: &ConvAxis, position: usize) -> TapRange {
    let source = |tap: usize| match direction {
        ConvDirection::InputGradient => {
            let start = (position + axis.padding).checked_sub(tap * axis.dilation)?;
            Some(start / axis.stride).filter(|&output| output < axis.output && start % axis.stride == 0)
        }
        _ => Some(axis.source(position, tap) as usize).filter(|&input| input < axis.input),
    };
    let mut pairs = (0..axis.taps).filter_map(|tap| Some((tap, source(tap)?)));
    let Some((tap, source)) = pairs.next() else { return TapRange::default() };
    let steps =
        pairs.clone().next().map_or([0; 2], |next| [(next.0 - tap) as isize, next.1 as isize - source as isize]);
    TapRange { count: 1 + pairs.count(), tap, source, steps }
}

impl Depthwise {
    pub fn new(isa: Isa, direction: ConvDirection, g: ConvGeometry) -> Self {
        let (height, width, period) = match direction {
            ConvDirection::InputGradient => (g.y.input, g.x.input, g.x.stride),
            _ => (g.y.output, g.x.output, 1),
        };
        let mut runs = Vec::<PixelRun>::new();
        for first in (0..period.min(width)).flat_map(|phase| (phase..width).step_by(period)) {
            let tap_range = tap_range(direction, &g.x, first);
            let taps = |tap_range: TapRange| (tap_range.tap, tap_range.count);
            match runs.last_mut() {
                Some(last) if last.first + last.count * period == first && taps(last.tap_range) == taps(tap_range) => {
                    last.count += 1
                }
                _ => runs.push(PixelRun { first, count: 1, tap_range }),
            }
        }
        let pieces = AxisSplit::by_len(width, (PIECE / g.groups).max(16), 1);
        Self { isa: isa.for_rows_of(g.groups), direction, g, height, pieces, runs, period }
    }

    /// # Safety
    /// The factors and `result` must be whole, with these pixels of the row left to this call.
    unsafe fn write_row(&self, factors: Factors<'_>, row: usize, piece: &Range<usize>, result: *mut f32) {
        let (ConvGeometry { y, x, groups: channels, .. }, down) =
            (self.g, tap_range(self.direction, &self.g.y, row % self.height));
        let (height, width, advance) = if self.direction == ConvDirection::Forward {
            (y.input, x.input, x.stride)
        } else {
            (y.output, x.output, 1)
        };
        let rows = (down.count, [down.steps[0] * x.taps as isize, down.steps[1] * width as isize]);
        for &PixelRun { first, count, tap_range: across } in &self.runs {
            let index = |position: usize| position.saturating_sub(first).div_ceil(self.period).min(count);
            let (start, end) = (index(piece.start), index(piece.end));
            let source = (row / self.height * height + down.source) * width + across.source + start * advance;
            let weights = factors.second.as_ptr().wrapping_add((down.tap * x.taps + across.tap) * channels);
            let sum = WindowSum {
                factors: [weights, factors.first.as_ptr().wrapping_add(source.wrapping_mul(channels))],
                rows,
                columns: (across.count, across.steps),
                addend: Addend::of(factors.bias, 0),
                steps: [advance, self.period],
                result: result.wrapping_add((row * self.pieces.len + first + start * self.period) * channels),
            };
            // SAFETY: a tap range holds only taps and sources that exist, and the positions lie in the piece.
            unsafe { self.sums(sum, end - start) };
        }
    }

    /// # Safety
    /// The factors and `result` must be whole, with `result` left to this call.
    unsafe fn add_row(&self, factors: Factors<'_>, row: usize, piece: &Range<usize>, result: *mut f32) {
        let (ConvGeometry { y, x, groups: channels, .. }, down) =
            (self.g, tap_range(self.direction, &self.g.y, row % self.height));
        for tap in 0..x.taps {
            let readers = x.readers(tap, 0..x.input);
            let readers = readers.start.max(piece.start)..readers.end.min(piece.end);
            if readers.is_empty() || down.count == 0 {
                continue;
            }
            let source = (row / self.height * y.input + down.source) * x.input + x.source(readers.start, tap) as usize;
            let (gradient, input) = ((row * x.output + readers.start) * channels, source * channels);
            let result = result.wrapping_add((down.tap * x.taps + tap) * channels);
            let factors = [factors.first[gradient..].as_ptr(), factors.second[input..].as_ptr()];
            let sum = WindowSum {
                factors,
                rows: (1, [0; 2]),
                columns: (readers.len(), [1, x.stride as isize]),
                addend: Addend::Earlier,
                steps: [y.dilation * x.input, x.taps],
                result,
            };
            // SAFETY: these taps read pixels that exist.
            unsafe { self.sums(sum, down.count) };
        }
    }

    /// Takes a run of `count` sums.
    ///
    /// # Safety
    /// All that they read and write must be valid.
    unsafe fn sums(&self, mut sum: WindowSum, mut count: usize) {
        let channels = self.g.groups;
        for stride in sum.rows.1.iter_mut().chain(&mut sum.columns.1) {
            *stride = stride.wrapping_mul(channels as isize);
        }
        sum.steps = sum.steps.map(|step| step.wrapping_mul(channels));
        with_simd!(self.isa, |s| s.enter(
            #[inline(always)]
            move || {
                while count > 0 {
                    // SAFETY: the caller's promise.
                    let done = unsafe {
                        match count {
                            1 => all_channels::<_, 1, 8>(s, &sum, channels),
                            2 => all_channels::<_, 2, 4>(s, &sum, channels),
                            3 | 5 | 6 | 9 => all_channels::<_, 3, 2>(s, &sum, channels),
                            _ => all_channels::<_, 4, 2>(s, &sum, channels),
                        }
                    };
                    let [source_step, result_step] = sum.steps.map(|step| step.wrapping_mul(done));
                    sum.factors[1] = sum.factors[1].wrapping_add(source_step);
                    sum.result = sum.result.wrapping_add(result_step);
                    count -= done;
                }
            }
        ));
    }
}

/// Takes `P` sums at once, which share their loads of the first factor, and gives that number.
#[inline(always)]
unsafe fn all_channels<S: Simd, const P: usize, const V: usize>(s: S, sum: &WindowSum, channels: usize) -> usize {
    let mut at = 0;
    // SAFETY: each call keeps to the caller's channels.
    unsafe {
        while at + V * S::LANES <= channels {
            some_channels::<S, P, V>(s, sum, at, S::LANES);
            at += V * S::LANES;
        }
        while at < channels {
            some_channels::<S, P, 1>(s, sum, at, channels - at);
            at += S::LANES;
        }
    }
    P
}

/// `V` vectors of up to `len` channels each, from channel `at`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "each shape would compile iterators of its own")]
unsafe fn some_channels<S: Simd, const P: usize, const V: usize>(s: S, sum: &WindowSum, at: usize, len: usize) {
    let step = |[a, b]: [*const f32; 2], by: [isize; 2]| [a.wrapping_offset(by[0]), b.wrapping_offset(by[1])];
    let (mut sums, mut row) = ([[s.zero(); V]; P], step(sum.factors, [at as isize; 2]));
    // SAFETY: the caller's promise.
    unsafe {
        for _ in 0..sum.rows.0 {
            let mut pair = row;
            for _ in 0..sum.columns.0 {
                for j in 0..V {
                    let shared = s.read_up_to(pair[0].add(j * S::LANES), len);
                    for p in 0..P {
                        let own = s.read_up_to(pair[1].add(p * sum.steps[0] + j * S::LANES), len);
                        sums[p][j] = shared.mul_add(own, sums[p][j]);
                    }
                }
                pair = step(pair, sum.columns.1);
            }
            row = step(row, sum.rows.1);
        }
        for p in 0..P {
            for j in 0..V {
                let to = sum.result.add(p * sum.steps[1] + at + j * S::LANES);
                let addend = match sum.addend {
                    Addend::Nothing => s.zero(),
                    Addend::Bias(bias) => s.read_up_to(bias.add(at + j * S::LANES), len),
                    Addend::Earlier => s.read_up_to(to, len),
                };
                s.write_up_to(to, len, sums[p][j] + addend);
            }
        }
    }
}

impl Product for Depthwise {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let ([_, filters, _], channels) = (self.g.lens(), self.g.groups);
        assert!([factors.first.len(), factors.second.len(), result.len()] == self.g.lens_in_order(self.direction));
        assert!(factors.bias.is_none_or(|bias| bias.len() == channels));
        let (rows, work) = (self.g.batch * self.height, 4.0 * self.g.work());
        let tasks = rows * self.pieces.count;
        let locate = |task: usize| (task / self.pieces.count, self.pieces.piece(task % self.pieces.count));

        if self.direction == ConvDirection::WeightGradient {
            let parts = SplitK::new(slots_for(work).min(tasks).max(1), [self.g.taps(), channels]);
            return parts.run((parts.partials, work), result, epilogue, &|slots, result, feed| {
                for slot in slots {
                    // SAFETY: each slot has its own partial result.
                    let part = unsafe { result.slice(slot * filters..(slot + 1) * filters) };
                    part.fill(0.0);
                    for (row, piece) in even_part(tasks, parts.partials, slot).map(locate) {
                        // SAFETY: the lengths were checked.
                        unsafe { self.add_row(factors, row, &piece, part.as_mut_ptr()) };
                    }
                    feed.push(0..parts.rows, 0..channels);
                }
            });
        }
        let whole = SplitK::new(1, [rows * self.pieces.len, channels]);
        whole.run((tasks, work), result, epilogue, &|tasks, result, feed| {
            for (row, piece) in tasks.map(locate) {
                // SAFETY: the lengths were checked, and each task has its own pixels.
                unsafe { self.write_row(factors, row, &piece, result.as_ptr()) };
                feed.push(row * self.pieces.len + piece.start..row * self.pieces.len + piece.end, 0..channels);
            }
        })
    }
}

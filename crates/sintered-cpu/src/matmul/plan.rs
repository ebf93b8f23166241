//! Chooses, from shapes and strides, how each factor is read and how a product is cut into blocks and tasks.

use super::problem::{Left, Problem};
use super::split::{Cut, MAX_CHUNKS, chunks_for};
use super::view::{LINE, TILE_ROWS, spread, widths};
use crate::simd::Isa;

/// Elements of a factor that stay in a 32 KB L1 cache whatever their strides.
const IN_L1: usize = 6144;
/// The depth of a block: six rows of the first factor take 6 KB of L1.
const DEPTH: usize = 256;
/// Elements of a packed block of the second factor: half of the 512 KB L2 cache of a Zen 3 core.
const IN_L2: usize = 64 << 10;
/// Elements of a strip of the first factor.
const STRIP: usize = 12 << 10;
/// Up to this many rows or columns, the other factor is used too little to be worth packing.
const THIN: usize = 8;
/// How many rows of a large factor are read side by side when it is not packed.
const STREAMS: usize = 8;
/// The most blocks that are added one after another, where the result is small enough to sum in parts.
const LONGEST_SUM: usize = 256;

/// How the second factor reaches the microkernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Right {
    InPlace,
    Packed,
    /// As contiguous columns, for dot products.
    Columns,
    CopiedColumns,
}

#[derive(Debug)]
pub(super) struct Plan {
    pub right: Right,
    pub copy_left: bool,
    /// A task is one piece of each of these, for one matrix of the batch.
    pub rows: Cut,
    pub columns: Cut,
    pub parts: Cut,
    /// A task works through its part in blocks of this depth, and through its rows in strips of this height.
    pub depth: usize,
    pub strip: usize,
    pub tasks: usize,
    pub chunks: usize,
    /// Whether the factors are large enough to be fetched ahead of their use.
    pub prefetch: bool,
}

impl Plan {
    pub fn new(isa: Isa, problem: &Problem) -> Self {
        let Problem { batch, m, k, n, ref left, ref right, .. } = *problem;
        let (lanes, width) = widths(isa);
        let strided = if let Left::Strided(left) = left { Some(left) } else { None };
        let left_in_rows = strided.map_or(matches!(left, Left::Gathered(_)), |left| left.column == 1);
        let may_dot = k >= 4 * lanes * m.min(n) && !matches!(left, Left::GatheredTransposed(_));
        let dots = may_dot && ((m <= THIN && right.row == 1) || (n < lanes.max(THIN) && left_in_rows));

        let mut depth = Cut::up_to(k, if dots { 8 * DEPTH } else { DEPTH }, LINE).step;
        let compact = |stride: usize| stride * depth <= IN_L1 || stride <= 4 * LINE;
        let in_rows = right.column == 1 && n % lanes == 0;
        let streamed_right = !dots && m <= THIN && right.column == 1 && !compact(right.row);
        let streamed_left = !dots && n <= THIN && strided.is_some_and(|left| left.row == 1 && !compact(left.column));
        let right = match () {
            () if dots && right.row == 1 => Right::Columns,
            () if dots => Right::CopiedColumns,
            () if streamed_right || (in_rows && right.row * depth <= IN_L1) => Right::InPlace,
            () if in_rows && m <= 6 * TILE_ROWS && compact(right.row) => Right::InPlace,
            () => Right::Packed,
        };
        let copy_left = strided.is_some_and(|left| !left_in_rows && (dots || !(streamed_left || compact(left.column))));
        if streamed_right || streamed_left {
            depth = depth.min(if streamed_left { 4 * STREAMS } else { STREAMS });
        }

        let widest = match right {
            Right::Packed => (IN_L2 / depth.max(1)).min(1024),
            Right::CopiedColumns => (IN_L2 / depth).max(THIN),
            Right::InPlace | Right::Columns => 4096 / m.min(4),
        };
        // What a task spends on each element of a factor before it can use it, in multiply-adds.
        let left_cost = if copy_left || strided.is_none() { 6.0 } else { 1.5 };
        let right_cost = if right == Right::Packed { 6.0 } else { 1.5 };
        let [rows, columns, parts] = divide(problem, [left_cost, right_cost], widest, [TILE_ROWS, width, depth.max(1)]);
        let strip = Cut::up_to(rows.step, (STRIP / depth.max(columns.step / 2).max(1)).clamp(12, 192), TILE_ROWS).step;
        let tasks = batch * rows.count * columns.count * parts.count;
        let chunks = chunks_for(work(problem)).min(tasks);
        let prefetch = !dots && !streamed_right && !streamed_left && (m + n) * k > 2 * IN_L1;
        Self { right, copy_left, rows, columns, parts, depth, strip, tasks, chunks, prefetch }
    }

    /// The stride of a copy of `len` contiguous elements, with a vector's room to spare.
    pub fn stride(len: usize) -> usize {
        spread(len + LINE - 1)
    }
}

/// In multiply-adds, counting four for each element moved.
fn work(problem: &Problem) -> f64 {
    let [batch, m, k, n] = [problem.batch, problem.m, problem.k, problem.n].map(|len| len as f64);
    batch * (m * k * n + 4.0 * (m * k + k * n + m * n))
}

/// Cuts `m`, `n` and `k`. It keeps halving the axis that repeats the least work, until there are enough tasks or more
/// would cost too much.
fn divide(problem: &Problem, [left_cost, right_cost]: [f64; 2], widest: usize, units: [usize; 3]) -> [Cut; 3] {
    /// What storing and adding an element of a partial result costs, in multiply-adds.
    const PART_COST: f64 = 48.0;
    let Problem { batch, m, k, n, .. } = *problem;
    let (lens, costs) = ([m, n, k], [right_cost, left_cost, PART_COST]);
    // The partial results never take more memory than the factors.
    let most_parts = ((m + n).saturating_mul(k) / (m * n)).clamp(1, 16 * MAX_CHUNKS);
    let mut pieces = [1, n.div_ceil(widest), k.div_ceil(LONGEST_SUM * units[2].max(DEPTH / 4)).clamp(1, most_parts)];
    let wanted = chunks_for(work(problem));
    loop {
        let cuts: [Cut; 3] = std::array::from_fn(|axis| Cut::into(lens[axis], pieces[axis], units[axis]));
        let tasks = batch * cuts.iter().map(|cut| cut.count).product::<usize>();
        let added = |axis: usize| costs[axis] / cuts[axis].step as f64;
        let can_halve = |&axis: &usize| cuts[axis].step > units[axis] && (axis < 2 || 2 * pieces[2] <= most_parts);
        let tolerated = match tasks {
            0..4 => 0.25,
            4..16 => 0.04,
            _ => 0.01,
        };
        match (0..3).filter(can_halve).min_by(|&a, &b| added(a).total_cmp(&added(b))) {
            Some(axis) if tasks < wanted && added(axis) <= tolerated => pieces[axis] *= 2,
            _ => return cuts,
        }
    }
}

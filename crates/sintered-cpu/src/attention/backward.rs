//! The gradient. A task is the heads of one sample that share their keys, so it alone adds to their gradients, in a
//! fixed order. For each block of queries and keys it finds the weights `P` again, and with `g` the result's gradient:
//! `∂v += Pᵀ·g`, `∂S = P · (g·vᵀ - Σ g·result) · scale`, `∂q += ∂S·k` and `∂k += ∂Sᵀ·q`.
//!
//! If such tasks are too few for the threads, there are two kinds in their place. One has some keys of a block and gives
//! their `∂k` and `∂v`, and the other has a span of queries and gives their `∂q`. Both find `P` and `∂S`, which makes
//! seven products of five, but each sum keeps its terms and their order.

use std::ops::Range;

use sintered_ir::Fault;
use sintered_ir::op::{AttentionGrad, AttentionGradOutputs};

use super::head::{AttentionHead, QueryRow};
use super::problem::{AttentionProblem, HeadStrides, STRIP, blocks, output_row};
use crate::kernel::{Inputs, Kernel, Outputs};
use crate::matmul::dots;
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::view::{MatrixView, Panels, ResultView, odd_line_stride};
use crate::partition::{AxisSplit, estimated_time, for_each_range, tasks_to_fill_threads};
use crate::pool::{self, Disjoint};
use crate::scratch::ThreadScratch;
use crate::simd::Simd;
use crate::simd::ragged::{load, sum_vectors};

/// The queries and the keys of a block. With heads of 64 features, all that it needs fits half of a 512 KiB cache.
const BLOCK_SIDE: usize = 128;

pub(super) struct AttentionBackward {
    pub op: AttentionGrad,
    pub problem: AttentionProblem,
    pub gradient: HeadStrides,
    pub result: HeadStrides,
    /// Of the gradients of the queries, keys and values.
    pub gradients: [HeadStrides; 3],
}

/// A head, with what only the gradient has.
struct HeadWithGradient<'a> {
    head: AttentionHead<'a>,
    g: MatrixView,
    result: MatrixView,
    statistics: &'a [[f32; 2]],
    /// Of the queries, keys and values.
    gradients: [ResultView; 3],
}

/// A block of keys, packed for the three products that it is the second factor of.
struct PackedKeys {
    range: Range<usize>,
    k: Panels,
    k_transposed: Panels,
    v_transposed: Panels,
}

/// What one task writes, for the heads that share their keys.
#[derive(Clone)]
struct GradientShare {
    /// The heads of the group, and the queries of each whose gradient is wanted.
    members: Range<usize>,
    queries: Range<usize>,
    /// The keys whose gradients are wanted. They are all, or whole strips of one block. If there are any, the members
    /// are the whole group.
    keys: Range<usize>,
}

impl Kernel for AttentionBackward {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let p = &self.problem;
        let (inputs, AttentionGradOutputs { dq, dk, dv }) = (self.op.inputs(inputs), AttentionGradOutputs::of(outputs));
        let gradients = [dq, dk, dv].map(|output| Disjoint::new(output.take::<f32>()));
        let groups = p.heads / p.group_size;
        let work = p.work(5.0, p.keys);
        let head_of = |task: usize, member: usize| {
            let (batch, group) = (task / groups, task % groups);
            let index = group * p.group_size + member;
            let head = p.head(&inputs.forward, batch, index);
            HeadWithGradient {
                g: self.gradient.matrix(inputs.gradient.get(), batch, index),
                result: self.result.matrix(inputs.outputs.result.get(), batch, index),
                statistics: &inputs.outputs.statistics.get()[head.first_row..][..p.queries],
                gradients: [(0, index), (1, group), (2, group)]
                    .map(|(at, index)| self.gradients[at].target(gradients[at].as_ptr(), batch, index)),
                head,
            }
        };
        if let Some((spans, run_len)) = self.finer_tasks(work) {
            // Tasks of the two kinds alternate in proportion, so that each thread's run has about the same work.
            let key_blocks = AxisSplit::by_step(p.keys, BLOCK_SIDE);
            let runs = AxisSplit::by_step(key_blocks.piece_len, run_len);
            let key_tasks = key_blocks.count * runs.count;
            let each = key_tasks + p.group_size * spans.count;
            pool::run(p.batch * groups * each, &|task| {
                let [before, after] = [0, 1].map(|next| ((task % each + next) * key_tasks).div_ceil(each));
                let share = if after > before {
                    let (block, run) = (key_blocks.piece(before / runs.count), runs.piece(before % runs.count));
                    let [start, end] = [run.start, run.end].map(|key| block.end.min(block.start + key));
                    GradientShare { members: 0..p.group_size, queries: 0..0, keys: start..end }
                } else {
                    let (member, span) = ((task % each - before) / spans.count, (task % each - before) % spans.count);
                    GradientShare { members: member..member + 1, queries: spans.piece(span), keys: 0..0 }
                };
                // SAFETY: the views are those of the checked specs, and each task has its own rows of the outputs.
                unsafe { self.group(&|member| head_of(task / each, member), share, &mut []) };
            });
            return Ok(());
        }
        let run_task = |task: usize| {
            // A thread usually goes on to the next task. If each is one block, fetching is a large share of its time.
            let mut ahead = [PrefetchRegion::NOTHING; 5];
            let is_one_block = (STRIP..=BLOCK_SIDE).contains(&p.keys) && p.queries <= BLOCK_SIDE;
            if is_one_block && task + 1 < p.batch * groups {
                let HeadWithGradient { head, gradients: [dq, dk, dv], .. } = head_of(task + 1, 0);
                let dq = PrefetchRegion::result(dq, p.queries, p.depth);
                let dk = PrefetchRegion::result(dk, p.keys, p.depth);
                let dv = PrefetchRegion::result(dv, p.keys, p.width);
                let [k, v] = p.first_keys(&head, BLOCK_SIDE);
                let products = 2 * p.group_size * p.keys.div_ceil(STRIP);
                ahead = [dq, dk, dv, k, v].map(|region| region.over(products));
            }
            let all = GradientShare { members: 0..p.group_size, queries: 0..p.queries, keys: 0..p.keys };
            // SAFETY: the views are those of the checked specs, and each task has its own heads of all three outputs.
            unsafe { self.group(&|member| head_of(task, member), all, &mut ahead) };
        };
        for_each_range(p.batch * groups, work, &|tasks| tasks.for_each(run_task));
        Ok(())
    }
}

impl AttentionBackward {
    /// For tasks of two kinds, the spans of the queries and the most keys of a task. `None` if whole groups are faster.
    fn finer_tasks(&self, work: f64) -> Option<(AxisSplit, usize)> {
        let (p, threads) = (&self.problem, tasks_to_fill_threads(work));
        let groups = p.batch * p.heads / p.group_size;
        let time = 1.7 * work / threads as f64;
        let has_enough_blocks = groups * p.keys.div_ceil(BLOCK_SIDE) >= 2 * threads;
        let run_len = if has_enough_blocks { BLOCK_SIDE } else { 2 * STRIP };
        let spans = AxisSplit::by_count(p.queries, (2 * threads).div_ceil(p.batch * p.heads), 2 * STRIP);
        let is_faster = threads > groups && time < 0.8 * estimated_time(groups, work / groups as f64);
        (is_faster && p.keys > run_len).then_some((spans, run_len))
    }

    /// # Safety
    /// `head_of` must give valid views for each head of one group, and nothing else may use the share's gradients.
    unsafe fn group<'a>(
        &self,
        head_of: &dyn Fn(usize) -> HeadWithGradient<'a>,
        share: GradientShare,
        ahead: &mut [PrefetchRegion],
    ) {
        let (p, HeadWithGradient { head, gradients, .. }) = (&self.problem, head_of(0));
        let features = p.depth.max(p.width);
        let len = p.packed_len(BLOCK_SIDE, features).max(p.packed_len(features, BLOCK_SIDE));
        let mut packs = [len; 3].map(ThreadScratch::new::<f32>);
        let [k_pack, k_transposed_pack, v_transposed_pack] = packs.each_mut().map(|pack| pack.slice(len));
        // SAFETY: the rows and blocks are cut to the sizes of the head.
        unsafe {
            let clear =
                |target, rows: &Range<usize>, len| rows.clone().for_each(|row| output_row(target, row, len).fill(0.0));
            share.members.clone().for_each(|member| clear(head_of(member).gradients[0], &share.queries, p.depth));
            clear(gradients[1], &share.keys, p.depth);
            clear(gradients[2], &share.keys, p.width);
            for block in blocks(0..head.seen(p.queries - 1, &(0..head.keys)), BLOCK_SIDE) {
                let first_query = head.first_seeing(block.start);
                let range = match share.keys.is_empty() {
                    true if first_query < share.queries.end => block,
                    _ => block.start.max(share.keys.start)..block.end.min(share.keys.end),
                };
                if range.is_empty() {
                    continue;
                }
                let (k, v, count) = (head.k.at(range.start, 0), head.v.at(range.start, 0), range.len());
                let keys = PackedKeys {
                    k: p.pack(k, [count, p.depth], k_pack),
                    k_transposed: p.pack(k.transposed(), [p.depth, count], k_transposed_pack),
                    v_transposed: p.pack(v.transposed(), [p.width, count], v_transposed_pack),
                    range,
                };
                for member in share.members.clone().map(head_of) {
                    for queries in blocks(first_query..p.queries, BLOCK_SIDE) {
                        self.block(&member, queries, &keys, &share, ahead);
                    }
                }
            }
        }
    }

    /// Adds what a block gives to the share's gradients.
    ///
    /// # Safety
    /// As [`AttentionBackward::group`], and the ranges must lie in the head.
    unsafe fn block(
        &self,
        member: &HeadWithGradient<'_>,
        queries: Range<usize>,
        keys: &PackedKeys,
        share: &GradientShare,
        ahead: &mut [PrefetchRegion],
    ) {
        let (p, head, stride) = (&self.problem, &member.head, odd_line_stride(BLOCK_SIDE));
        let (square, pack_len) = (BLOCK_SIDE * stride, p.packed_len(BLOCK_SIDE, p.depth.max(p.width)));
        let mut scratch = ThreadScratch::new::<f32>(2 * square + pack_len);
        let (weights, rest) = scratch.slice::<f32>(2 * square + pack_len).split_at_mut(square);
        let (d_scores, pack) = rest.split_at_mut(square);
        // SAFETY: every product is cut to the block, which `weights` and `d_scores` have room for.
        unsafe {
            for strip in blocks(queries.clone(), STRIP) {
                let seen = head.seen(strip.end - 1, &keys.range);
                let strip = match share.keys.is_empty() {
                    true => strip.start.max(share.queries.start)..strip.end.min(share.queries.end),
                    false => strip,
                };
                if strip.is_empty() || seen == 0 {
                    continue;
                }
                let start = (strip.start - queries.start) * stride;
                let (weights, d_scores) = (&mut weights[start..], &mut d_scores[start..]);
                let (q, g, rows) = (head.q.at(strip.start, 0), member.g.at(strip.start, 0), strip.len());
                let [scores, products] =
                    [&mut *weights, &mut *d_scores].map(|to| ResultView::new(to.as_mut_ptr(), stride));
                let result = PrefetchRegion::block(member.result.at(strip.start, 0), rows, p.width);
                p.multiply(
                    [rows, p.depth, p.whole_vectors(seen)],
                    q,
                    keys.k_transposed,
                    scores,
                    &mut [PrefetchRegion::block(g, rows, p.width)],
                );
                let packed_rows = p.first_unpacked_query().saturating_sub(strip.start);
                if packed_rows < rows {
                    let (sizes, k) = ([rows - packed_rows, p.depth, seen], head.k.at(keys.range.start, 0).transposed());
                    dots::multiply(p.isa, sizes, q.at(packed_rows, 0), k, scores.at(packed_rows, 0));
                }
                p.multiply([rows, p.width, p.whole_vectors(seen)], g, keys.v_transposed, products, &mut [result]);
                with_simd!(p.isa, |s| self.differentiate(s, member, (&strip, &keys.range), [weights, d_scores]));
                if share.queries.is_empty() {
                    continue;
                }
                let next = PrefetchRegion::block(head.q.at(strip.end, 0), STRIP.min(p.queries - strip.end), p.depth);
                let d_scores = MatrixView::row_major(d_scores.as_ptr(), stride);
                p.multiply(
                    [rows, seen, p.depth],
                    d_scores,
                    keys.k,
                    member.gradients[0].at(strip.start, 0),
                    &mut [next],
                );
            }
            if share.keys.is_empty() {
                return;
            }
            let seen = head.seen(queries.end - 1, &keys.range);
            for (left, right, features, target) in
                [(d_scores, head.q, p.depth, member.gradients[1]), (weights, member.g, p.width, member.gradients[2])]
            {
                let right = p.pack(right.at(queries.start, 0), [queries.len(), features], pack);
                for strip in blocks(0..seen, STRIP) {
                    let first_key = keys.range.start + strip.start;
                    let skipped = head.first_seeing(first_key).saturating_sub(queries.start);
                    let left = MatrixView::row_major(left.as_ptr(), stride).at(skipped, strip.start).transposed();
                    let right = Panels { data: right.data.wrapping_add(skipped * right.row), ..right };
                    let sizes = [strip.len(), queries.len() - skipped, features];
                    p.multiply(sizes, left, right, target.at(first_key, 0), ahead);
                }
            }
        }
    }

    /// Turns a strip of `q·kᵀ` into `P`, and of `g·vᵀ` into `∂S`. Each row ends in as many zeros as any strip reads.
    ///
    /// # Safety
    /// The strip must lie in the head.
    unsafe fn differentiate<S: Simd>(
        &self,
        s: S,
        member: &HeadWithGradient<'_>,
        (strip, keys): (&Range<usize>, &Range<usize>),
        [weights, d_scores]: [&mut [f32]; 2],
    ) {
        let (stride, width) = (odd_line_stride(BLOCK_SIDE), self.problem.width);
        s.enter(
            #[inline(always)]
            || {
                let mut row_dots = [0.0; STRIP];
                for (row_dot, query) in row_dots.iter_mut().zip(strip.clone()) {
                    // SAFETY: the op's shape rule leaves no gaps in the rows of the result and its gradient.
                    let [g, y] = [member.g, member.result]
                        .map(|x| unsafe { std::slice::from_raw_parts(x.at(query, 0).data, width) });
                    *row_dot = sum_vectors(
                        s,
                        width,
                        #[inline(always)]
                        |range| load(s, &g[range.clone()]) * load(s, &y[range]),
                    );
                }
                let rows = weights.chunks_mut(stride).zip(d_scores.chunks_mut(stride));
                for ((query, row_dot), (weights, d_scores)) in strip.clone().zip(row_dots).zip(rows) {
                    let row = QueryRow { query, first_key: keys.start, seen: member.head.seen(query, keys) };
                    let [largest, inverse_sum] = member.statistics[query];
                    member.head.differentiate(s, row, [weights, d_scores], [largest, inverse_sum, row_dot]);
                    if row.seen < keys.len() {
                        for row in [&mut weights[row.seen..], &mut d_scores[row.seen..]] {
                            let zeros = row.len().min(STRIP);
                            row[..zeros].fill(0.0);
                        }
                    }
                }
            },
        );
    }
}

//! The forward pass. A task is a span of one head's queries, and goes through the keys block by block.
//!
//! The softmax is found online (Milakov and Gimelshein, 2018, "Online normalizer calculation for softmax"). Each query
//! keeps its largest score `m`, the sum `l` of its exponentials, and its unnormalised result `o`. For a block's scores
//! `s`:
//!
//! ```text
//! m' = max(m, max s)      l' = l·exp(m - m') + Σ exp(s - m')      o' = o·exp(m - m') + exp(s - m')·v
//! ```
//!
//! At the end the result is `o / l`, and `m` and `1 / l` are kept for the gradient. A query's result does not depend on
//! its span, so spans are cut for the threads that exist. For a few queries, [`super::decoding`] cuts the keys instead.

use std::ops::Range;

use sintered_ir::Fault;
use sintered_ir::op::AttentionOutputs;

use super::decoding;
use super::head::{AttentionHead, MAX_KEYS, QueryRow};
use super::problem::{AttentionProblem, FEW_QUERIES, HeadStrides, STRIP, TASK_QUERIES, blocks, output_row};
use crate::kernel::{Inputs, Kernel, Outputs};
use crate::matmul::dots;
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::view::{MatrixView, Panels, ResultView, odd_line_stride, tile_width};
use crate::partition::{for_each_range, tasks_to_fill_threads};
use crate::pool::Disjoint;
use crate::scratch::ThreadScratch;
use crate::simd::Simd;

pub(super) struct AttentionForward {
    pub problem: AttentionProblem,
    pub result: HeadStrides,
}

impl Kernel for AttentionForward {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let p = &self.problem;
        let (inputs, outputs) = (&p.op.inputs(inputs), AttentionOutputs::of(outputs));
        let (result, statistics) =
            (Disjoint::new(outputs.result.take::<f32>()), Disjoint::new(outputs.statistics.take()));
        let most_keys = (0..p.batch).map(|batch| p.head::<f32>(inputs, batch, 0).keys).max().unwrap_or(0);
        let (work, key_pieces) = (p.work(2.0, most_keys), decoding::key_pieces(p, most_keys));
        if key_pieces > 1 {
            return decoding::run(self, inputs, (key_pieces, work), (&result, &statistics));
        }
        let span_len = self.span_len(work);
        let spans = p.queries.div_ceil(span_len);
        let tasks = p.batch * p.heads * spans;
        let find = |task: usize| {
            let (batch, index, first) = (task / spans / p.heads, task / spans % p.heads, task % spans * span_len);
            let result = self.result.target(result.as_ptr(), batch, index);
            (p.head(inputs, batch, index), first..p.queries.min(first + span_len), result)
        };
        let run_task = |task: usize| {
            let (head, span, result) = find(task);
            // A thread usually goes on to the next task, whose short rows the processor would not fetch by itself.
            let mut ahead = [PrefetchRegion::NOTHING; 4];
            if span.len() > STRIP && task + 1 < tasks {
                let (next, rows, result) = find(task + 1);
                let [k, v] = p.first_keys(&next, MAX_KEYS);
                let q = PrefetchRegion::block(next.q.at(rows.start, 0), rows.len(), p.depth);
                ahead = [PrefetchRegion::result(result.at(rows.start, 0), rows.len(), p.width), k, v, q];
            }
            // SAFETY: the views are those of the checked specs, and each task has its own rows of both outputs.
            unsafe {
                let statistics = statistics.slice(head.first_row + span.start..head.first_row + span.end);
                self.attend(&head, [span.clone(), 0..head.keys], result, statistics, ahead);
                self.normalise(span, statistics, result);
            }
        };
        for_each_range(tasks, work, &|tasks| tasks.for_each(run_task));
        Ok(())
    }
}

impl AttentionForward {
    /// The queries of a task: [`TASK_QUERIES`], or that halved until the threads have even shares. Spans always start
    /// at a whole strip.
    fn span_len(&self, work: f64) -> usize {
        let (p, threads, mut len) = (&self.problem, tasks_to_fill_threads(work), TASK_QUERIES);
        let is_even = |len: usize| {
            let (heads, spans) = (p.batch * p.heads, p.queries.div_ceil(len));
            heads.is_multiple_of(threads) || heads * spans >= 3 * threads
        };
        while len > STRIP && !is_even(len) {
            len /= 2;
        }
        len
    }

    /// Writes the unnormalised results of a span of queries over some of the keys, with each query's largest
    /// score and its sum.
    ///
    /// # Safety
    /// `result` must be the head's, and nothing else may use the span's rows of it.
    pub unsafe fn attend(
        &self,
        head: &AttentionHead<'_>,
        [span, all_keys]: [Range<usize>; 2],
        result: ResultView,
        statistics: &mut [[f32; 2]],
        ahead: [PrefetchRegion; 4],
    ) {
        let (p, stride) = (&self.problem, odd_line_stride(MAX_KEYS));
        let (depth, width) = (p.depth, p.width);
        let lens = [p.packed_len(depth, MAX_KEYS), p.packed_len(MAX_KEYS, width), STRIP * stride];
        let mut scratch = lens.map(ThreadScratch::new::<f32>);
        let [key_block, value_block, scores] = &mut scratch;
        let (key_block, value_block, scores) =
            (key_block.slice(lens[0]), value_block.slice(lens[1]), scores.slice(lens[2]));
        let few = span.len() <= FEW_QUERIES;

        statistics.fill([f32::NEG_INFINITY, 0.0]);
        // SAFETY: every block is cut to the span's queries and the keys in use, and every strip of scores to `scores`.
        unsafe {
            span.clone().for_each(|query| output_row(result, query, width).fill(0.0));
            let used = head.seen(span.end - 1, &(0..head.keys)).min(all_keys.end);
            for keys in blocks(all_keys.start..used, MAX_KEYS) {
                let mut ahead = ahead.map(|ahead| ahead.over(2 * span.len().div_ceil(STRIP)));
                let ahead = if keys.end == used { &mut ahead[..] } else { &mut [] };
                let (k, v) = (head.k.at(keys.start, 0).transposed(), head.v.at(keys.start, 0));
                let packed_keys =
                    (span.start < p.first_unpacked_query()).then(|| p.pack(k, [depth, keys.len()], key_block));
                let values = match few && v.column == 1 && width.is_multiple_of(p.isa.lanes()) {
                    true => Panels::row_major(v.data, v.row, tile_width(p.isa)),
                    false => p.pack(v, [keys.len(), width], value_block),
                };
                let first_query = head.first_seeing(keys.start);
                let strips = blocks(span.clone(), STRIP).map(|strip| strip.start.max(first_query)..strip.end);
                for strip in strips.filter(|strip| !strip.is_empty()) {
                    let (q, seen) = (head.q.at(strip.start, 0), head.seen(strip.end - 1, &keys));
                    let (sizes, target) = ([strip.len(), depth, seen], ResultView::new(scores.as_mut_ptr(), stride));
                    match packed_keys {
                        Some(packed) => {
                            p.multiply([strip.len(), depth, p.whole_vectors(seen)], q, packed, target, ahead)
                        }
                        None => dots::multiply(p.isa, sizes, q, k, target),
                    }
                    let statistics = &mut statistics[strip.start - span.start..][..strip.len()];
                    with_simd!(p.isa, |s| self.online_softmax(s, head, (&strip, &keys), scores, statistics, result));
                    let weights = MatrixView::row_major(scores.as_ptr(), stride);
                    p.multiply([strip.len(), seen, width], weights, values, result.at(strip.start, 0), ahead);
                }
            }
        }
    }

    /// Turns a strip of dot products into weights, and shrinks what earlier blocks gave where a maximum has risen.
    ///
    /// # Safety
    /// As [`AttentionForward::attend`], for the strip's rows.
    unsafe fn online_softmax<S: Simd>(
        &self,
        s: S,
        head: &AttentionHead<'_>,
        (strip, keys): (&Range<usize>, &Range<usize>),
        scores: &mut [f32],
        statistics: &mut [[f32; 2]],
        result: ResultView,
    ) {
        let (stride, widest) = (odd_line_stride(MAX_KEYS), head.seen(strip.end - 1, keys));
        let row = |query| QueryRow { query, first_key: keys.start, seen: head.seen(query, keys) };
        s.enter(
            #[inline(always)]
            || {
                // Two loops, so that the exponentials of a row need not wait for its maximum.
                for ((query, dots), [largest, sum]) in
                    strip.clone().zip(scores.chunks_mut(stride)).zip(&mut *statistics)
                {
                    let earlier = std::mem::replace(largest, head.score(s, row(query), dots, *largest));
                    if *largest > earlier && earlier > f32::NEG_INFINITY {
                        let shrink = (earlier - *largest).exp();
                        *sum *= shrink;
                        // SAFETY: the caller's promise.
                        unsafe { output_row(result, query, self.problem.width) }.iter_mut().for_each(|x| *x *= shrink);
                    }
                }
                for ((query, scores), [largest, sum]) in strip.clone().zip(scores.chunks_mut(stride)).zip(statistics) {
                    let row = row(query);
                    *sum +=
                        head.exponentiate(s, row, scores, if *largest == f32::NEG_INFINITY { 0.0 } else { *largest });
                    scores[row.seen.next_multiple_of(S::LANES).min(widest)..widest].fill(0.0);
                }
            },
        );
    }

    /// Divides each result by the sum of its weights, and leaves the statistics as the op defines them.
    ///
    /// # Safety
    /// As [`AttentionForward::attend`].
    pub unsafe fn normalise(&self, span: Range<usize>, statistics: &mut [[f32; 2]], result: ResultView) {
        with_simd!(self.problem.isa, |s| s.enter(
            #[inline(always)]
            || {
                for (query, [largest, sum]) in span.zip(statistics) {
                    [*largest, *sum] = if *sum == 0.0 { [0.0; 2] } else { [*largest, sum.recip()] };
                    // SAFETY: the caller's promise.
                    unsafe { output_row(result, query, self.problem.width) }.iter_mut().for_each(|x| *x *= *sum);
                }
            },
        ));
    }
}

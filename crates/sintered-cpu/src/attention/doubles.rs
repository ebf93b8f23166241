//! Attention and its gradient in `f64`, a block of scores at a time as in `f32`, on the products of
//! [`crate::matmul::wide`]. The loops over a row of scores are plain ones, which the compiler makes vectors of.

use std::ops::Range;

use sintered_ir::Fault;
use sintered_ir::op::{AttentionGrad, AttentionGradInputs, AttentionGradOutputs, AttentionOutputs};

use super::head::{AttentionHead, MaskValues, QueryRow, combine};
use super::problem::{AttentionProblem, HeadStrides, blocks, output_row};
use crate::kernel::{Inputs, Kernel, Outputs};
use crate::matmul::view::{MatrixView, ResultView};
use crate::matmul::wide::{BLOCK_COLUMNS, BLOCK_DEPTH, Block, BlockMultiplier};
use crate::partition::for_each_range;
use crate::pool::Disjoint;
use crate::scratch::ThreadScratch;
use crate::simd::{Simd, fold, largest_number, math64};

/// The size of a block of scores. Both directions use the same blocks, and so find the same scores to the last bit.
const QUERIES: usize = 96;
const KEYS: usize = BLOCK_COLUMNS;

/// One thread's work on one head.
struct HeadBlocks<'a> {
    problem: &'a AttentionProblem,
    head: AttentionHead<'a, f64>,
    multiplier: &'a mut BlockMultiplier,
}

fn block_view(block: &[f64]) -> MatrixView<f64> {
    MatrixView::row_major(block.as_ptr(), KEYS)
}

impl HeadBlocks<'_> {
    /// The blocks of keys that any of these queries sees.
    fn key_blocks(&self, queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        blocks(0..self.head.seen(queries.end - 1, &(0..self.head.keys)), KEYS)
    }

    /// # Safety
    /// The views must be valid for an `m` by `k` and a `k` by `n` factor, and nothing else may use the target.
    unsafe fn multiply(&mut self, [m, k, n]: [usize; 3], [left, right]: [MatrixView<f64>; 2], target: ResultView<f64>) {
        for columns in blocks(0..n, BLOCK_COLUMNS) {
            for depth in blocks(0..k, BLOCK_DEPTH) {
                let block = Block {
                    sizes: [m, depth.len(), columns.len()],
                    left: left.at(0, depth.start),
                    right: right.at(depth.start, columns.start),
                    target: target.accumulating(depth.start > 0).at(0, columns.start),
                };
                // SAFETY: the caller's promise.
                unsafe { self.multiplier.multiply(block) };
            }
        }
    }

    /// Fills `block` with the dot products of some rows of each matrix.
    ///
    /// # Safety
    /// Those rows must exist, with so many features.
    unsafe fn dots(&mut self, rows: [(MatrixView<f64>, &Range<usize>); 2], features: usize, block: &mut [f64]) {
        let [(left, queries), (right, keys)] = rows;
        assert!(queries.len() * KEYS <= block.len() && keys.len() <= KEYS);
        let factors = [left.at(queries.start, 0), right.at(keys.start, 0).transposed()];
        // SAFETY: the caller's promise, and the block has room for the products.
        unsafe {
            self.multiply([queries.len(), features, keys.len()], factors, ResultView::new(block.as_mut_ptr(), KEYS))
        }
    }

    /// Turns a query's dot products with `keys` into scores, which are -∞ where it sees no key.
    #[inline(always)]
    fn score(&self, query: usize, keys: &Range<usize>, dots: &mut [f64]) -> QueryRow {
        let (seen, scale) = (self.head.seen(query, keys), self.problem.op.scale.to_f64());
        let (visible, hidden) = dots.split_at_mut(seen);
        hidden.iter_mut().for_each(|x| *x = f64::NEG_INFINITY);
        visible.iter_mut().for_each(|x| *x *= scale);
        if let Some(mask) = &self.head.mask {
            let start = query * mask.row + keys.start * mask.column;
            let if_seen = |x, seen| if seen != 0 { x } else { f64::NEG_INFINITY };
            match mask.values {
                MaskValues::Added(values) => combine(visible, &values[start..], mask.column, |x, bias| x + bias),
                MaskValues::Seen(values) => combine(visible, &values[start..], mask.column, if_seen),
            }
        }
        QueryRow { query, first_key: keys.start, seen }
    }

    /// Multiplies by dropout's factors, if there is any dropout.
    #[inline(always)]
    fn drop_out<S: Simd>(&self, s: S, row: QueryRow, values: &mut [f64]) {
        let Some((dropout, rate)) = self.head.dropout.as_ref().zip(self.problem.op.dropout) else { return };
        let gain = 1.0 / (1.0 - rate.to_f64());
        for (x, factor) in values.iter_mut().zip(dropout.factors(s, row)) {
            *x *= if factor == 0.0 { 0.0 } else { gain };
        }
    }

    /// # Safety
    /// The queries must exist, and `result` must be the head's, with their rows left to this call.
    unsafe fn attend(&mut self, queries: Range<usize>, result: ResultView<f64>, statistics: &mut [[f64; 2]]) {
        let (&AttentionProblem { isa, depth, width, .. }, AttentionHead { q, k, v, .. }) = (self.problem, &self.head);
        let (q, k, v) = (*q, *k, *v);
        let mut scratch = ThreadScratch::new::<f64>(QUERIES * KEYS);
        let block = scratch.slice::<f64>(QUERIES * KEYS);
        // SAFETY: the caller's promise. One row is used at a time.
        let result_row = |query: usize| unsafe { output_row(result, query, width) };
        queries.clone().for_each(|query| result_row(query).fill(0.0));
        statistics.fill([f64::NEG_INFINITY, 0.0]);

        for keys in self.key_blocks(&queries) {
            // SAFETY: these queries and keys exist.
            unsafe { self.dots([(q, &queries), (k, &keys)], depth, block) };
            with_simd!(isa, |s| s.enter(
                #[inline(always)]
                || for ((query, row), [largest, sum]) in
                    queries.clone().zip(block.chunks_mut(KEYS)).zip(&mut *statistics)
                {
                    let scores = &mut row[..keys.len()];
                    let row = self.score(query, &keys, scores);
                    let earlier = std::mem::replace(largest, largest_number(scores).max(*largest));
                    if *largest != earlier && keys.start > 0 {
                        let correction = math64::exp_on(s, earlier - *largest);
                        *sum *= correction;
                        result_row(query).iter_mut().for_each(|x| *x *= correction);
                    }
                    let shift = if *largest == f64::NEG_INFINITY { 0.0 } else { *largest };
                    scores.iter_mut().for_each(
                        #[inline(always)]
                        |x| *x = math64::exp_on(s, *x - shift),
                    );
                    *sum += fold(scores, 0.0, |x| x, |a, b| a + b);
                    self.drop_out(s, row, scores);
                }
            ));
            let (factors, target) = ([block_view(block), v.at(keys.start, 0)], result.at(queries.start, 0));
            // SAFETY: the block holds the weights of these queries and keys.
            unsafe { self.multiply([queries.len(), keys.len(), width], factors, target) };
        }
        for (query, statistics) in queries.zip(statistics) {
            let [largest, sum] = *statistics;
            *statistics = if sum == 0.0 { [0.0; 2] } else { [largest, sum.recip()] };
            result_row(query).iter_mut().for_each(|x| *x *= statistics[1]);
        }
    }

    /// Adds these queries' share to the head's three gradients. With `P` the weights and `F` the dropout's factors:
    /// `∂S = P (F g·vᵀ - g·y) · scale`, `∂q = ∂S·k`, `∂k = ∂Sᵀ·q` and `∂v = (P F)ᵀ·g`.
    ///
    /// # Safety
    /// The queries must exist, all the views must be the head's, and nothing else may use the gradients.
    unsafe fn differentiate(
        &mut self,
        queries: Range<usize>,
        [g, y]: [MatrixView<f64>; 2],
        statistics: &[[f64; 2]],
        [dq, dk, dv]: [ResultView<f64>; 3],
    ) {
        let (&AttentionProblem { isa, depth, width, .. }, AttentionHead { q, k, v, .. }) = (self.problem, &self.head);
        let (q, k, v, scale) = (*q, *k, *v, self.problem.op.scale.to_f64());
        let mut scratch = ThreadScratch::new::<f64>(2 * QUERIES * KEYS);
        let (weights, d_scores) = scratch.slice::<f64>(2 * QUERIES * KEYS).split_at_mut(QUERIES * KEYS);
        let mut row_dots = [0.0; QUERIES];
        for (query, dot) in queries.clone().zip(&mut row_dots) {
            // SAFETY: both matrices have this row.
            *dot = (0..width).map(|at| unsafe { *g.at(query, at).data * *y.at(query, at).data }).sum();
        }

        for keys in self.key_blocks(&queries) {
            // SAFETY: these queries and keys exist.
            unsafe {
                self.dots([(q, &queries), (k, &keys)], depth, weights);
                self.dots([(g, &queries), (v, &keys)], width, d_scores);
            }
            with_simd!(isa, |s| s.enter(
                #[inline(always)]
                || for (number, query) in queries.clone().enumerate() {
                    let weights = &mut weights[number * KEYS..][..keys.len()];
                    let d_scores = &mut d_scores[number * KEYS..][..keys.len()];
                    let (row, [largest, inverse_sum]) = (self.score(query, &keys, weights), statistics[query]);
                    self.drop_out(s, row, d_scores);
                    for (weight, d_score) in weights.iter_mut().zip(d_scores) {
                        *weight = math64::exp_on(s, *weight - largest) * inverse_sum;
                        *d_score = (*d_score - row_dots[number]) * scale * *weight;
                    }
                    self.drop_out(s, row, weights);
                }
            ));
            let (weights, d_scores, [m, n]) = (block_view(weights), block_view(d_scores), [queries.len(), keys.len()]);
            // SAFETY: the blocks hold these queries and keys, whose rows the other matrices have.
            unsafe {
                self.multiply([m, n, depth], [d_scores, k.at(keys.start, 0)], dq.at(queries.start, 0));
                self.multiply([n, m, depth], [d_scores.transposed(), q.at(queries.start, 0)], dk.at(keys.start, 0));
                self.multiply([n, m, width], [weights.transposed(), g.at(queries.start, 0)], dv.at(keys.start, 0));
            }
        }
    }
}

pub(super) struct DoubleForward {
    pub problem: AttentionProblem,
    pub result: HeadStrides,
}

impl Kernel for DoubleForward {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (problem, AttentionOutputs { result, statistics }) = (&self.problem, AttentionOutputs::of(outputs));
        let (result, statistics) = (Disjoint::new(result.take::<f64>()), Disjoint::new(statistics.take::<[f64; 2]>()));
        let (inputs, strips) = (problem.op.inputs(inputs), problem.queries.div_ceil(QUERIES));
        for_each_range(problem.batch * problem.heads * strips, problem.work(4.0, problem.keys), &|tasks| {
            let multiplier = &mut BlockMultiplier::new(problem.isa);
            for task in tasks {
                let (sample, number, first) =
                    (task / strips / problem.heads, task / strips % problem.heads, task % strips * QUERIES);
                let (head, queries) =
                    (problem.head(&inputs, sample, number), first..problem.queries.min(first + QUERIES));
                let target = self.result.target(result.as_ptr(), sample, number);
                // SAFETY: each task has its own rows of both outputs.
                unsafe {
                    let statistics = statistics.slice(head.first_row + queries.start..head.first_row + queries.end);
                    HeadBlocks { problem, head, multiplier }.attend(queries, target, statistics);
                }
            }
        });
        Ok(())
    }
}

pub(super) struct DoubleBackward {
    pub op: AttentionGrad,
    pub problem: AttentionProblem,
    pub gradient: HeadStrides,
    pub result: HeadStrides,
    pub gradients: [HeadStrides; 3],
}

impl Kernel for DoubleBackward {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let AttentionGradOutputs { dq, dk, dv } = AttentionGradOutputs::of(outputs);
        let gradients = [dq, dk, dv].map(|gradient| Disjoint::new(gradient.take::<f64>()));
        let AttentionGradInputs { gradient, outputs, forward } = self.op.inputs(inputs);
        let (problem, groups) = (&self.problem, self.problem.heads / self.problem.group_size);
        // A task is all the heads that share their keys.
        for_each_range(problem.batch * groups, problem.work(10.0, problem.keys), &|tasks| {
            let multiplier = &mut BlockMultiplier::new(problem.isa);
            for (sample, group) in tasks.map(|task| (task / groups, task % groups)) {
                let cleared = |which: usize, head: usize, [rows, features]: [usize; 2]| {
                    let target = self.gradients[which].target(gradients[which].as_ptr(), sample, head);
                    // SAFETY: the head is this task's.
                    (0..rows).for_each(|row| unsafe { output_row(target, row, features) }.fill(0.0));
                    target
                };
                let dk = cleared(1, group, [problem.keys, problem.depth]);
                let dv = cleared(2, group, [problem.keys, problem.width]);
                for number in group * problem.group_size..(group + 1) * problem.group_size {
                    let (dq, head) =
                        (cleared(0, number, [problem.queries, problem.depth]), problem.head(&forward, sample, number));
                    let statistics = &outputs.statistics.get::<[f64; 2]>()[head.first_row..];
                    let g = self.gradient.matrix(gradient.get(), sample, number);
                    let y = self.result.matrix(outputs.result.get(), sample, number);
                    let mut head = HeadBlocks { problem, head, multiplier };
                    for queries in blocks(0..problem.queries, QUERIES) {
                        // SAFETY: these are views of the head, which is this task's.
                        unsafe { head.differentiate(queries, [g, y], statistics, [dq, dk, dv]) };
                    }
                }
            }
        });
        Ok(())
    }
}

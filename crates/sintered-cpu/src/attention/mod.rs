//! `f32` attention and its gradient, a block of scores at a time. No more of the score matrix ever exists, and blocks
//! that a causal mask or a key length hides are skipped. This is the method of FlashAttention (Dao and others).
//!
//! The products are [`crate::matmul`]'s micro-kernels, and [`weights`] turns each row of scores into weights.

mod backward;
mod forward;
#[cfg(test)]
mod tests;
mod weights;

use std::ops::Range;

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{
    Attention, AttentionGrad, AttentionGradInputs, AttentionGradOutputs, AttentionInputs, AttentionOutputs, Causal,
};
use sintered_ir::{DType, Spec};

use crate::kernel::{Input, Selection, accept, require_elements, require_f32};
use crate::matmul::microkernel::{self, BlockProduct};
use crate::matmul::pack::pack;
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::view::{MatrixView, Panels, ResultView, tile_width};
use crate::pool;
use crate::simd::Isa;

/// Rows that are multiplied at once. It is how finely the edge of a causal mask is followed.
const STRIP: usize = 24;
/// Queries in one task of the forward pass. Packing a block of keys costs about as much as three queries.
const SPAN: usize = 8 * STRIP;
/// Up to this many queries, as in generation, read the keys and values where they lie.
const FEW: usize = 3;
/// The most keys in a block.
const MAX_KEYS: usize = 256;
/// Wider heads are decomposed, since their blocks would not fit any cache.
const MAX_FEATURES: usize = 2048;
/// Multiply-adds in one chunk: some 10 µs of work.
const CHUNK: usize = 1 << 18;

/// What both directions ask of a call.
fn check(op: &Attention, AttentionInputs { q, v, .. }: AttentionInputs<&Spec>) -> Result<(), NoKernel> {
    require_f32(q)?;
    NoKernel::unless(!op.precision.is_mixed(), "the CPU kernel does not round its factors")?;
    require_elements(q)?;
    require_elements(v)?;
    NoKernel::unless(q.shape()[3].max(v.shape()[3]) <= MAX_FEATURES, "a head has more than 2048 features")
}

pub(crate) fn select_forward<'a>(
    isa: Isa,
    op: &'a Attention,
    inputs: &'a [Spec],
    outputs: &'a [Spec],
) -> Selection<'a> {
    let (inputs, result) = (op.inputs(inputs), AttentionOutputs::of(outputs).result);
    check(op, inputs)?;
    accept(move || Box::new(forward::Forward { problem: Problem::new(isa, op, inputs), result: Strides::of(result) }))
}

pub(crate) fn select_backward<'a>(
    isa: Isa,
    op: &'a AttentionGrad,
    inputs: &'a [Spec],
    outputs: &'a [Spec],
) -> Selection<'a> {
    let AttentionGradOutputs { dq, dk, dv } = AttentionGradOutputs::of(outputs);
    let AttentionGradInputs { gradient, outputs, forward } = op.inputs(inputs);
    check(&op.attention, forward)?;
    accept(move || {
        Box::new(backward::Backward {
            op: op.clone(),
            problem: Problem::new(isa, &op.attention, forward),
            gradient: Strides::of(gradient),
            result: Strides::of(outputs.result),
            slopes: [dq, dk, dv].map(Strides::of),
        })
    })
}

/// Of a tensor `[batch, head, row, column]`.
#[derive(Clone, Copy)]
struct Strides([usize; 4]);

impl Strides {
    fn of(spec: &Spec) -> Self {
        Self(std::array::from_fn(|axis| if spec.shape()[axis] == 1 { 1 } else { spec.strides()[axis] }))
    }

    #[inline(always)]
    fn offset(self, batch: usize, head: usize, row: usize) -> usize {
        batch * self.0[0] + head * self.0[1] + row * self.0[2]
    }

    fn matrix(self, data: &[f32], batch: usize, head: usize) -> MatrixView {
        MatrixView { data: data.as_ptr().wrapping_add(self.offset(batch, head, 0)), row: self.0[2], column: self.0[3] }
    }

    /// A head of an output, whose products add to what it holds.
    fn target(self, data: *mut f32, batch: usize, head: usize) -> ResultView {
        ResultView::new(data.wrapping_add(self.offset(batch, head, 0)), self.0[2]).accumulating(true)
    }
}

/// What the specs decide, for both directions.
struct Problem {
    isa: Isa,
    op: Attention,
    batch: usize,
    heads: usize,
    /// How many heads share their keys.
    sharing: usize,
    queries: usize,
    keys: usize,
    /// The features of a query or key, and of a value.
    depth: usize,
    width: usize,
    scale: f32,
    strides: [Strides; 3],
    mask: Option<(DType, Strides)>,
    key_len_stride: usize,
}

impl Problem {
    fn new(isa: Isa, op: &Attention, inputs: AttentionInputs<&Spec>) -> Self {
        let AttentionInputs { q, k, v, mask, key_len, .. } = inputs;
        let [batch, heads, queries, depth] = std::array::from_fn(|axis| q.shape()[axis]);
        let [_, groups, keys, width] = std::array::from_fn(|axis| v.shape()[axis]);
        Self {
            isa,
            op: op.clone(),
            batch,
            heads,
            sharing: heads / groups,
            queries,
            keys,
            depth,
            width,
            scale: op.scale.to_f64() as f32,
            strides: [q, k, v].map(Strides::of),
            mask: mask.map(|mask| (mask.dtype, Strides::of(mask))),
            key_len_stride: key_len.map_or(0, |lens| lens.strides()[0]),
        }
    }

    fn head<'a>(&'a self, inputs: &AttentionInputs<Input<'a>>, batch: usize, head: usize) -> Head<'a> {
        let len = |lens: Input| lens.get::<i64>()[batch * self.key_len_stride].clamp(0, self.keys as i64) as usize;
        let keys = inputs.key_len.map_or(self.keys, len);
        let [q, k, v] = self.strides;
        let first_row = (batch * self.heads + head) * self.queries;
        Head {
            q: q.matrix(inputs.q.get(), batch, head),
            k: k.matrix(inputs.k.get(), batch, head / self.sharing),
            v: v.matrix(inputs.v.get(), batch, head / self.sharing),
            keys,
            first_row,
            lead: match self.op.causal {
                None => keys as isize,
                Some(Causal::TopLeft) => 1,
                Some(Causal::BottomRight) => keys as isize + 1 - self.queries as isize,
            },
            scale: self.scale,
            mask: self.mask.zip(inputs.mask).map(|((dtype, strides), input)| {
                let start = strides.offset(batch, head, 0);
                let values = match dtype {
                    DType::Bool => weights::MaskValues::Seen(&input.get()[start..]),
                    _ => weights::MaskValues::Added(&input.get()[start..]),
                };
                weights::Mask { values, row: strides.0[2], column: strides.0[3] }
            }),
            dropout: self
                .op
                .dropout
                .zip(inputs.random_key)
                .map(|(rate, input)| weights::Dropout::new(rate.to_f64(), input.get(), first_row, self.keys)),
        }
    }

    /// The queries from this one on meet the keys where they lie, in [`crate::matmul::dots`].
    ///
    /// That kernel adds its terms in another order than the one for packed keys. The gradient subtracts the largest
    /// score of the forward pass from scores that it finds again, so both must choose alike: one rounding error in a
    /// score of 10⁹ would make its weight infinite.
    fn first_unpacked_query(&self) -> usize {
        let last_span = (self.queries - 1) / SPAN * SPAN;
        let features_are_contiguous = self.strides[..2].iter().all(|strides| strides.0[3] == 1);
        if features_are_contiguous && self.queries - last_span <= FEW { last_span } else { self.queries }
    }

    /// Runs `task` on each of `tasks`, which take about `work` multiply-adds each.
    fn for_each(tasks: usize, work: usize, task: impl Fn(usize) + Sync) {
        let per_chunk = CHUNK.div_ceil(work);
        pool::run(tasks.div_ceil(per_chunk), |chunk| {
            (chunk * per_chunk..tasks.min((chunk + 1) * per_chunk)).for_each(&task);
        });
    }

    /// What a task reads first of the keys and the values.
    fn first_keys(&self, head: &Head<'_>, block: usize) -> [PrefetchRegion; 2] {
        [(head.k, self.depth), (head.v, self.width)]
            .map(|(x, features)| PrefetchRegion::block(x, head.keys.min(block), features))
    }

    /// The floats that [`Problem::pack`] needs.
    fn packed_len(&self, rows: usize, columns: usize) -> usize {
        rows * columns.next_multiple_of(tile_width(self.isa))
    }

    /// Copies a block into `to` as the second factor of a product.
    ///
    /// # Safety
    /// `from` must be valid at this size.
    unsafe fn pack(&self, from: MatrixView, [rows, columns]: [usize; 2], to: &mut [f32]) -> Panels {
        let to = Panels::packed(to[..self.packed_len(rows, columns)].as_mut_ptr(), rows, tile_width(self.isa));
        // SAFETY: the caller's promise, and `to` has just been cut to the padded size.
        unsafe { pack(self.isa, from, rows, columns, to) };
        to
    }

    /// # Safety
    /// The views must be valid for an `m` by `k` and a `k` by `n` factor, and nothing else may use the target.
    unsafe fn multiply(
        &self,
        [m, k, n]: [usize; 3],
        left: MatrixView,
        right: Panels,
        target: ResultView,
        ahead: &mut [PrefetchRegion],
    ) {
        // SAFETY: the caller's promise.
        unsafe { microkernel::multiply(self.isa, &BlockProduct { m, k, n, left, right, target }, ahead) }
    }
}

/// One head of one sample.
struct Head<'a> {
    q: MatrixView,
    k: MatrixView,
    v: MatrixView,
    /// How many keys are in use.
    keys: usize,
    /// The index of its first query among those of all heads.
    first_row: usize,
    /// Query `i` sees the keys before `i + lead`.
    lead: isize,
    scale: f32,
    mask: Option<weights::Mask<'a>>,
    dropout: Option<weights::Dropout>,
}

impl Head<'_> {
    /// How many of `keys` a query sees, from their first.
    #[inline(always)]
    fn seen(&self, query: usize, keys: &Range<usize>) -> usize {
        query.saturating_add_signed(self.lead).saturating_sub(keys.start).min(keys.len())
    }

    /// The first query that sees a key.
    fn first_seeing(&self, key: usize) -> usize {
        (key + 1).saturating_add_signed(-self.lead)
    }
}

/// `range` in pieces of `len`, the last perhaps shorter.
fn blocks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

/// The first `len` elements of a row of an output.
///
/// # Safety
/// They must lie in the output, and nothing else may use them while the result lives.
#[inline(always)]
unsafe fn output_row<'a>(target: ResultView, row: usize, len: usize) -> &'a mut [f32] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(target.at(row, 0).data, len) }
}

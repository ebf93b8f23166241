//! What the forward pass and the gradient share: the sizes of a call, its heads, and their products.

use std::ops::Range;

use bytemuck::Pod;
use sintered_ir::op::{Attention, AttentionInputs, Causal};
use sintered_ir::{DType, Spec};

use super::head::{AttentionHead, AttentionMask, DropoutMask, MaskValues};
use crate::kernel::Input;
use crate::matmul::microkernel::{self, BlockProduct};
use crate::matmul::pack::pack;
use crate::matmul::prefetch::PrefetchRegion;
use crate::matmul::view::{MatrixView, Panels, ResultView, tile_width};
use crate::simd::Isa;

/// Rows that are multiplied at once. It is how finely the edge of a causal mask is followed.
pub(super) const STRIP: usize = 24;
/// The most queries in one task of the forward pass. Packing a block of keys costs about as much as three queries.
pub(super) const TASK_QUERIES: usize = 8 * STRIP;
/// Up to this many queries, as in generation, read the keys and values where they lie.
pub(super) const FEW_QUERIES: usize = 3;

/// Of a tensor `[batch, head, row, column]`.
#[derive(Clone, Copy)]
pub(super) struct HeadStrides([usize; 4]);

impl HeadStrides {
    pub fn of(spec: &Spec) -> Self {
        Self(std::array::from_fn(|axis| if spec.shape()[axis] == 1 { 1 } else { spec.strides()[axis] }))
    }

    #[inline(always)]
    pub fn offset(self, batch: usize, head: usize, row: usize) -> usize {
        batch * self.0[0] + head * self.0[1] + row * self.0[2]
    }

    pub fn matrix<T>(self, data: &[T], batch: usize, head: usize) -> MatrixView<T> {
        MatrixView { data: data.as_ptr().wrapping_add(self.offset(batch, head, 0)), row: self.0[2], column: self.0[3] }
    }

    /// A head of an output, whose products add to what it holds.
    pub fn target<T: Copy>(self, data: *mut T, batch: usize, head: usize) -> ResultView<T> {
        ResultView::new(data.wrapping_add(self.offset(batch, head, 0)), self.0[2]).accumulating(true)
    }
}

/// What the specs decide, for both directions.
pub(super) struct AttentionProblem {
    pub isa: Isa,
    pub op: Attention,
    pub batch: usize,
    pub heads: usize,
    /// How many heads share their keys.
    pub group_size: usize,
    pub queries: usize,
    pub keys: usize,
    /// The features of a query or key, and of a value.
    pub depth: usize,
    pub width: usize,
    pub scale: f32,
    pub strides: [HeadStrides; 3],
    pub mask: Option<(DType, HeadStrides)>,
    pub key_len_stride: usize,
}

impl AttentionProblem {
    pub fn new(isa: Isa, op: &Attention, inputs: AttentionInputs<&Spec>) -> Self {
        let AttentionInputs { q, k, v, mask, key_len, .. } = inputs;
        let [batch, heads, queries, depth] = std::array::from_fn(|axis| q.shape()[axis]);
        let [_, groups, keys, width] = std::array::from_fn(|axis| v.shape()[axis]);
        Self {
            isa,
            op: op.clone(),
            batch,
            heads,
            group_size: heads / groups,
            queries,
            keys,
            depth,
            width,
            scale: op.scale.to_f64() as f32,
            strides: [q, k, v].map(HeadStrides::of),
            mask: mask.map(|mask| (mask.dtype, HeadStrides::of(mask))),
            key_len_stride: key_len.map_or(0, |lens| lens.strides()[0]),
        }
    }

    pub fn head<'a, T: Pod>(
        &'a self,
        inputs: &AttentionInputs<Input<'a>>,
        batch: usize,
        head: usize,
    ) -> AttentionHead<'a, T> {
        let len = |lens: Input| lens.get::<i64>()[batch * self.key_len_stride].clamp(0, self.keys as i64) as usize;
        let keys = inputs.key_len.map_or(self.keys, len);
        let [q, k, v] = self.strides;
        let first_row = (batch * self.heads + head) * self.queries;
        AttentionHead {
            q: q.matrix(inputs.q.get(), batch, head),
            k: k.matrix(inputs.k.get(), batch, head / self.group_size),
            v: v.matrix(inputs.v.get(), batch, head / self.group_size),
            keys,
            first_row,
            causal_offset: match self.op.causal {
                None => keys as isize,
                Some(Causal::TopLeft) => 1,
                Some(Causal::BottomRight) => keys as isize + 1 - self.queries as isize,
            },
            scale: self.scale,
            mask: self.mask.zip(inputs.mask).map(|((dtype, strides), input)| {
                let start = strides.offset(batch, head, 0);
                let values = match dtype {
                    DType::Bool => MaskValues::Seen(&input.get()[start..]),
                    _ => MaskValues::Added(&input.get()[start..]),
                };
                AttentionMask { values, row: strides.0[2], column: strides.0[3] }
            }),
            dropout: self
                .op
                .dropout
                .zip(inputs.random_key)
                .map(|(rate, input)| DropoutMask::new(rate.to_f64(), input.get(), first_row, self.keys)),
        }
    }

    /// The queries from this one on meet the keys where they lie, in [`crate::matmul::dots`].
    ///
    /// That kernel adds its terms in another order than the one for packed keys. The gradient subtracts the largest
    /// score of the forward pass from scores that it finds again, so both must choose alike: one rounding error in a
    /// score of 10⁹ would make its weight infinite.
    pub fn first_unpacked_query(&self) -> usize {
        let last_span = (self.queries - 1) / TASK_QUERIES * TASK_QUERIES;
        let features_are_contiguous = self.strides[..2].iter().all(|strides| strides.0[3] == 1);
        if features_are_contiguous && self.queries - last_span <= FEW_QUERIES { last_span } else { self.queries }
    }

    /// The work of so many products of every query with so many keys of each sample, in multiply-adds.
    pub fn work(&self, products: f64, keys: usize) -> f64 {
        /// Reading a key costs as much as multiplying it by this many queries.
        const READING: usize = 10;
        /// A score's share of the softmax costs as much as this many more features.
        const SOFTMAX: usize = 16;
        /// What a product costs however small it is.
        const HEAD_START: f64 = 20e3;

        let features = (self.depth + self.width) / 2 + SOFTMAX;
        let each_head = (self.queries + READING) as f64 * (keys * features) as f64 + HEAD_START;
        products * (self.batch * self.heads) as f64 * each_head
    }

    /// What a task reads first of the keys and the values.
    pub fn first_keys(&self, head: &AttentionHead<'_>, block: usize) -> [PrefetchRegion; 2] {
        [(head.k, self.depth), (head.v, self.width)]
            .map(|(x, features)| PrefetchRegion::block(x, head.keys.min(block), features))
    }

    /// The scores to compute for so many packed keys. Panels and rows of scores both have room for whole vectors, which are
    /// faster to store.
    pub fn whole_vectors(&self, keys: usize) -> usize {
        keys.next_multiple_of(self.isa.lanes())
    }

    /// The floats that [`AttentionProblem::pack`] needs.
    pub fn packed_len(&self, rows: usize, columns: usize) -> usize {
        rows * columns.next_multiple_of(tile_width(self.isa))
    }

    /// Copies a block into `to` as the second factor of a product.
    ///
    /// # Safety
    /// `from` must be valid at this size.
    pub unsafe fn pack(&self, from: MatrixView, [rows, columns]: [usize; 2], to: &mut [f32]) -> Panels {
        let to = Panels::packed(to[..self.packed_len(rows, columns)].as_mut_ptr(), rows, tile_width(self.isa));
        // SAFETY: the caller's promise, and `to` has just been cut to the padded size.
        unsafe { pack(self.isa, from, rows, columns, to) };
        to
    }

    /// # Safety
    /// The views must be valid for an `m` by `k` and a `k` by `n` factor, and nothing else may use the target.
    pub unsafe fn multiply(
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

/// `range` in pieces of `len`, the last perhaps shorter. An empty range has none.
pub(super) fn blocks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

/// The first `len` elements of a row of an output.
///
/// # Safety
/// They must lie in the output, and nothing else may use them while the result lives.
#[inline(always)]
pub(super) unsafe fn output_row<'a, T: Copy>(target: ResultView<T>, row: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(target.at(row, 0).data, len) }
}

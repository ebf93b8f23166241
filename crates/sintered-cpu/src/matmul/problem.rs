//! What the blocked driver multiplies: a batch of matrices that lie in memory or are gathered from it.

use std::ops::Range;

use sintered_ir::Spec;
use smallvec::SmallVec;

use super::view::MatrixView;

/// The factors of a matmul, as they lie in memory.
#[derive(Clone)]
pub(super) struct StridedProduct {
    /// `[batch, m, k, n]`.
    pub sizes: [usize; 4],
    pub left: StridedBatch,
    pub right: StridedBatch,
}

impl StridedProduct {
    /// From checked factors `[.., m, k]` and `[.., k, n]`.
    pub fn of(a: &Spec, b: &Spec) -> Self {
        let [mut m, k, n] = [a.shape()[a.rank() - 2], a.shape()[a.rank() - 1], b.shape()[b.rank() - 1]];
        let (mut left, mut right) = (StridedBatch::of(a), StridedBatch::of(b));
        // Matrices that follow each other and share their second factor are one taller matrix.
        while let (Some(&(len, stride)), Some((_, 0))) = (left.batch.last(), right.batch.last())
            && (m == 1 || (m > 1 && stride == m * left.row_stride))
        {
            (left.row_stride, m) = (stride / m, m * len);
            left.batch.pop();
            right.batch.pop();
        }
        Self { sizes: [left.batch.iter().map(|&(len, _)| len).product(), m, k, n], left, right }
    }

    /// A column-major matrix times a vector fills whole vectors only as the transposed product.
    pub fn is_better_transposed(&self) -> bool {
        let [_, m, _, n] = self.sizes;
        n == 1 && m > 1 && self.left.has_contiguous_columns()
    }

    /// `rightᵀ · leftᵀ`.
    pub fn transposed(self) -> Self {
        let [batch, m, k, n] = self.sizes;
        Self { sizes: [batch, n, k, m], left: self.right.transposed(), right: self.left.transposed() }
    }
}

/// A batch of matrices with any strides.
#[derive(Clone, Debug)]
pub(crate) struct StridedBatch {
    /// The length and stride of each leading axis, outermost first.
    pub batch: SmallVec<[(usize, usize); 4]>,
    /// The stride from one row to the next.
    pub row_stride: usize,
    /// The stride from one column to the next.
    pub column_stride: usize,
}

impl StridedBatch {
    pub fn of(spec: &Spec) -> Self {
        let leading = spec.rank() - 2;
        // The stride of an axis of one element is free, and 1 opens the fast paths.
        let stride = |axis: usize| if spec.shape()[axis] == 1 { 1 } else { spec.strides()[axis] };
        let batch = spec.axes().take(leading).filter(|&(len, _)| len != 1).collect();
        Self { batch, row_stride: stride(leading), column_stride: stride(leading + 1) }
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.column_stride == 1
    }

    pub fn has_contiguous_columns(&self) -> bool {
        self.row_stride == 1
    }

    pub fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    /// Where a matrix of the batch starts.
    #[inline]
    pub fn offset(&self, mut index: usize) -> usize {
        let Some((&(_, outermost), inner)) = self.batch.split_first() else { return 0 };
        let mut offset = 0;
        for &(len, stride) in inner.iter().rev() {
            (offset, index) = (offset + index % len * stride, index / len);
        }
        offset + index * outermost
    }

    pub fn matrix<T>(&self, data: &[T], index: usize) -> MatrixView<T> {
        MatrixView {
            data: data.as_ptr().wrapping_add(self.offset(index)),
            row: self.row_stride,
            column: self.column_stride,
        }
    }

    /// The elements that matrices of this size reach.
    pub fn span(&self, rows: usize, columns: usize) -> usize {
        let mut span = 1;
        for &(len, stride) in self.batch.iter().chain(&[(rows, self.row_stride), (columns, self.column_stride)]) {
            if len == 0 {
                return 0;
            }
            span += (len - 1) * stride;
        }
        span
    }
}

/// A batch of matrices that is never stored whole, such as a convolution's patches. Blocks are gathered when needed.
pub(crate) trait ImplicitMatrix: Send + Sync {
    /// Writes a block of matrix `index` to `to`, in rows of `stride`. Each row has a vector's room to spare, which may
    /// be overwritten.
    fn gather(&self, from: &[f32], index: usize, block: [Range<usize>; 2], to: &mut [f32], stride: usize);
}

/// Where the left factor comes from.
pub(crate) enum LeftFactor {
    /// It lies in memory.
    Strided(StridedBatch),
    /// Each strip is gathered into contiguous rows.
    Gathered(Box<dyn ImplicitMatrix>),
    /// It is the transpose of what is gathered, so each strip has contiguous columns.
    GatheredTransposed(Box<dyn ImplicitMatrix>),
}

impl LeftFactor {
    pub fn is_gathered(&self) -> bool {
        !matches!(self, Self::Strided(_))
    }

    pub fn has_contiguous_rows(&self) -> bool {
        match self {
            Self::Strided(matrices) => matrices.has_contiguous_rows(),
            Self::Gathered(_) => true,
            Self::GatheredTransposed(_) => false,
        }
    }
}

/// How the products of a batch lie in the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    /// One below another, as in a batched matmul.
    Stacked,
    /// One beside another, as the groups of a convolution lie among its channels.
    SideBySide,
    /// Each product is one row, which the result holds as a piece of its only column.
    Column,
}

/// `batch` products of `m` by `k` and `k` by `n` matrices.
pub(crate) struct MatmulProblem {
    pub batch: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub left: LeftFactor,
    pub right: StridedBatch,
    pub placement: Placement,
    /// Whether the op's first input is the right factor.
    pub swapped: bool,
    /// Whether each element of the factors is two `bf16`s, which follow each other along `k`.
    pub bf16_pairs: bool,
}

impl MatmulProblem {
    /// Products of plain `f32` factors in the op's order, whose results follow each other.
    pub fn stacked([batch, m, k, n]: [usize; 4], left: LeftFactor, right: StridedBatch) -> Self {
        Self { batch, m, k, n, left, right, placement: Placement::Stacked, swapped: false, bf16_pairs: false }
    }
}

//! Choosing one of several blocks of columns for each row, as a network with output buckets does.

use crate::error::{InOp, OrPanic, require};
use crate::sparse::Parts;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// For each row, the block of columns that its bucket names: `[rows, blocks · width]` gives `[rows, width]`.
    ///
    /// `buckets` holds an integer for each row. `Linear::forward_block` avoids
    /// computing the other blocks at all.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let x = Tensor::arange(8).reshape([2, 4]);
    /// assert_eq!(x.select_block(&Tensor::new([1i64, 0]), 2).to_vec::<i64>(), [2, 3, 4, 5]);
    /// ```
    ///
    /// # Panics
    /// If a bucket is not in `0..blocks`.
    #[track_caller]
    pub fn select_block(&self, buckets: &Self, blocks: usize) -> Self {
        const OP: &str = "select_block";
        assert!(self.rank() == 2, "{OP}: the input must be [rows, columns], not {:?}", self.shape());
        let (rows, columns) = (self.shape()[0], self.shape()[1]);
        let chosen = || {
            check_blocks(buckets, blocks, [rows, columns])?;
            let index = buckets.try_reshape([rows, 1, 1])?.broadcast_to(&[rows, 1, columns / blocks]);
            self.try_reshape([rows, blocks, columns / blocks])?
                .try_gather(1, &index)?
                .try_reshape([rows, columns / blocks])
        };
        chosen().in_op(OP).or_panic()
    }

    /// `self.linear(weight, bias).select_block(buckets, blocks)`, computing only the chosen blocks.
    #[doc(hidden)]
    pub fn try_block_linear(&self, weight: &Self, bias: Option<&Self>, buckets: &Self, blocks: usize) -> Result<Self> {
        let (input, inputs) = (self.shape(), weight.shape()[1]);
        require!(matches!(input, &[_, own] if own == inputs), "", "the input must be [rows, {inputs}], not {input:?}");
        let columns = block_columns(buckets, blocks, [input[0], weight.shape()[0]])?;
        let y = Parts { ids: &columns.cast(DType::I32), offsets: None, values: None }.dots(self, weight)?;
        match bias {
            Some(bias) => y.try_add(bias.try_index_select(0, &columns.flatten())?.try_reshape(y.shape())?),
            None => Ok(y),
        }
    }
}

fn check_blocks(buckets: &Tensor, blocks: usize, [rows, columns]: [usize; 2]) -> Result<()> {
    require!(blocks > 0 && columns.is_multiple_of(blocks), "", "{columns} columns do not make {blocks} equal blocks");
    let fits = buckets.dtype().is_integer() && [&[rows][..], &[rows, 1]].contains(&buckets.shape());
    require!(fits, "", "the buckets must be one integer for each of {rows} rows, not {buckets:?}");
    Ok(())
}

/// The columns of each row's block, `[rows, columns / blocks]`.
fn block_columns(buckets: &Tensor, blocks: usize, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    check_blocks(buckets, blocks, [rows, columns])?;
    let all = Tensor::arange(columns).try_to(buckets.device())?.try_reshape([blocks, columns / blocks])?;
    all.try_index_select(0, &buckets.flatten())
}

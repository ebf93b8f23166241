//! Windows of a long file of token ids, for training a language model.

use std::fmt;
use std::path::Path;

use super::{Batch, BatchContext, Dataset};
use crate::io::tokens::{TokenFile, TokenFormat};
use crate::{DType, Error, Result, Tensor};

/// A file of token ids, cut into windows that are read as they are needed. The file may be far larger than memory.
///
/// The inputs of a batch are `i64` of shape `[batch, window]`, and the targets are the tokens one place later.
///
/// ```
/// use sintered::data::TokenDataset;
/// use sintered::io::{TokenFormat, write_tokens};
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("train.bin");
/// write_tokens(10..17, TokenFormat::U16, &path)?;
/// let loader = DataLoader::new(TokenDataset::open(&path, TokenFormat::U16, 3)?, 2);
/// let batch = loader.iter().next().unwrap()?;
/// assert_eq!(batch.inputs.to_vec::<i64>(), [10, 11, 12, 13, 14, 15]);
/// assert_eq!(batch.targets.to_vec::<i64>(), [11, 12, 13, 14, 15, 16]);
/// # Ok::<(), sintered::Error>(())
/// ```
///
/// The tokens are those that the file held when it was opened. If a program has written into it or cut it short since,
/// a batch is an error.
#[derive(Clone)]
pub struct TokenDataset {
    file: TokenFile,
    window: usize,
    stride: usize,
}

impl TokenDataset {
    /// Opens a file of plain little-endian ids. If it has the header of a NumPy vector or an llm.c shard, that header
    /// decides the format instead.
    ///
    /// # Errors
    /// If the file is missing or damaged, or has too few tokens for one window and its last target; or if it is
    /// plainly something else, such as text, an archive, or ids of four bytes where `format` says two.
    ///
    /// # Panics
    /// If `window` is 0.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>, format: TokenFormat, window: usize) -> Result<Self> {
        assert!(window > 0, "TokenDataset: the window must be at least 1");
        let file = TokenFile::open(path.as_ref(), format)?;
        if file.len() <= window {
            return Err(Error::file(path, format!("it has {} tokens, too few for a window of {window}", file.len())));
        }
        Ok(Self { file, window, stride: window })
    }

    /// The distance between the starts of windows. By default they do not overlap.
    ///
    /// # Panics
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn stride(self, stride: usize) -> Self {
        assert!(stride > 0, "TokenDataset: the stride must be at least 1");
        Self { stride, ..self }
    }

    /// How many tokens the file holds.
    pub fn tokens(&self) -> usize {
        self.file.len()
    }
}

impl Dataset for TokenDataset {
    type Batch = Batch;

    fn len(&self) -> usize {
        (self.tokens() - self.window - 1) / self.stride + 1
    }

    fn batch(&self, indices: &[usize], _: &mut BatchContext) -> Result<Batch> {
        // A window is read with one more token, which is the target of its last.
        let mut windows = Vec::with_capacity(indices.len());
        for &index in indices {
            windows.push(self.file.read(index * self.stride, self.window + 1)?);
        }
        let tokens = Tensor::try_stack(&windows, 0)?.cast(DType::I64);
        let from = |start: usize| tokens.narrow(1, start, self.window).contiguous();
        Ok(Batch { inputs: from(0), targets: from(1) })
    }
}

impl fmt::Debug for TokenDataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenDataset")
            .field("tokens", &self.tokens())
            .field("window", &self.window)
            .finish_non_exhaustive()
    }
}

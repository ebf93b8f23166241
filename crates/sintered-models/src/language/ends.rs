//! The two ends of a language model, its table of tokens and its head, and the facts that generation needs.

use std::path::Path;

use sintered::Result;
use sintered::prelude::*;

use super::defaults::Defaults;
use crate::config::Config;
use crate::layers::Start;
use crate::pretrained::Quantizer;

#[derive(Clone, Debug)]
pub struct Outline {
    pub(super) vocab: usize,
    pub(super) max_len: usize,
    pub(super) layers: usize,
    pub(super) kv_heads: usize,
    pub(super) head_width: usize,
    pub(super) defaults: Defaults,
    pub(super) config: Config,
}

impl Outline {
    pub(super) fn save_extras(&self, folder: &Path) -> Result<()> {
        self.defaults.save(folder)
    }
}

/// A vector for each id.
#[derive(Debug, Module)]
pub(super) enum Table {
    Plain(Embedding),
    Quantized { weight: QuantizedWeight },
}

impl Table {
    /// A table of tokens and the head that predicts them, which may share their weight.
    pub fn with_head(start: Start, [vocab, width]: [usize; 2], padding: Option<i64>, tied: bool) -> (Self, Linear) {
        let (table, head) = (start.tokens(vocab, width, padding), start.linear(width, vocab, false));
        let head = if tied { head.with_weight(table.weight().clone()) } else { head };
        (Self::Plain(table), head)
    }

    #[track_caller]
    pub fn forward(&self, ids: &Tensor, dtype: DType) -> Tensor {
        match self {
            Self::Plain(table) => table.forward(ids).cast(dtype),
            Self::Quantized { weight } => weight.embedding(ids),
        }
    }

    pub fn quantize(&mut self, quantizer: Quantizer<'_>) -> Result<()> {
        if let Self::Plain(table) = self {
            *self = Self::Quantized { weight: quantizer(table.weight())? };
        }
        Ok(())
    }
}

pub(super) fn quantize<'a>(layers: impl IntoIterator<Item = &'a mut Linear>, quantizer: Quantizer<'_>) -> Result<()> {
    layers.into_iter().try_for_each(|layer| {
        let weight = quantizer(layer.weight())?;
        *layer = std::mem::replace(layer, Linear::new(1, 1)).with_quantized_weight(weight);
        Ok(())
    })
}

//! A language model's embeddings and its output head, and the quantising of its layers.

use sintered::Result;
use sintered::prelude::*;

use crate::layers::NormalInit;
use crate::pretrained::Quantizer;

/// An embedding of tokens or of positions, which may be quantised.
#[derive(Debug, Module)]
pub(super) enum LmEmbedding {
    Plain(Embedding),
    Quantized { weight: QuantizedWeight },
}

impl LmEmbedding {
    /// An embedding of tokens, and the head that predicts them. If they are `tied`, they share one weight.
    pub fn with_head(init: NormalInit, [vocab, width]: [usize; 2], padding: Option<i64>, tied: bool) -> (Self, Linear) {
        let (table, head) = (init.token_embedding(vocab, width, padding), init.linear(width, vocab, false));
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

//! Attention masks, which say which keys each query of an attention layer may see.

use crate::{AttentionOptions, DType, Tensor};

/// The keys that an attention layer hides from its queries: causal, padding and arbitrary masks.
///
/// In a `bool` mask, **true hides**. That is as in PyTorch's layers, and unlike in [`AttentionOptions::mask`]. A float
/// mask is additive to the scores.
///
/// ```
/// use sintered::prelude::*;
///
/// let tokens = Tensor::new([[5i64, 9, 0, 0], [3, 1, 4, 0]]);
/// let mask = AttentionMask::causal().key_padding(&tokens.eq(0));
/// let y = MultiheadAttention::new(8, 2).forward_masked(&Embedding::new(10, 8).forward(&tokens), &mask);
/// assert_eq!(y.shape(), [2, 4, 8]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionMask {
    causal: bool,
    padding: Option<Tensor>,
    pairs: Option<Tensor>,
}

impl AttentionMask {
    /// Hides nothing.
    pub fn none() -> Self {
        Self::default()
    }

    /// Hides later keys from each query, and skips computing their scores. If there are more keys than queries, the
    /// last query is aligned with the last key.
    pub fn causal() -> Self {
        Self { causal: true, ..Self::default() }
    }

    /// Also hides some keys of each sample from all its queries: PyTorch's `key_padding_mask`, `[batch, keys]`.
    pub fn key_padding(self, padding: &Tensor) -> Self {
        Self { padding: Some(padding.clone()), ..self }
    }

    /// Also hides some pairs: PyTorch's `attn_mask`. It is `[queries, keys]` or `[batch · heads, queries, keys]`, or
    /// has four axes and broadcasts to `[batch, heads, queries, keys]`.
    pub fn pairs(self, pairs: &Tensor) -> Self {
        Self { pairs: Some(pairs.clone()), ..self }
    }

    /// Converts this to the options of the attention op, for queries `q` of shape `[batch, heads, queries, width]`.
    #[track_caller]
    pub(super) fn options(&self, q: &Tensor, keys: usize) -> AttentionOptions {
        let (batch, heads) = (q.size(0), q.size(1));
        let mut masks = Vec::new();
        if let Some(padding) = &self.padding {
            let shape = padding.shape();
            let fits = shape == [batch, keys] || (batch == 1 && shape == [keys]);
            assert!(fits, "AttentionMask: key_padding has shape {shape:?}, not [batch, keys] = [{batch}, {keys}]");
            masks.push(padding.reshape([batch, 1, 1, keys]));
        }
        masks.extend(self.pairs.iter().map(|pairs| match *pairs.shape() {
            [merged, _, _] if merged == batch * heads => pairs.unflatten(0, [batch, heads]),
            _ => pairs.clone(),
        }));
        let all_bool = masks.iter().all(|mask| mask.dtype() == DType::Bool);
        let additive = |mask: &Tensor| match mask.dtype() {
            DType::Bool => mask.where_cond(f64::NEG_INFINITY, 0.0).cast(q.dtype()),
            _ => mask.clone(),
        };
        let combined = if all_bool {
            masks.into_iter().reduce(|a, b| a.logical_or(b)).map(|hidden| hidden.logical_not())
        } else {
            masks.iter().map(additive).reduce(|a, b| a + b)
        };
        let mut options = AttentionOptions::new().grouped_keys(true);
        if let Some(mask) = &combined {
            options = options.mask(mask);
        }
        if self.causal { options.causal_bottom_right() } else { options }
    }
}

//! The input of a text model.

use sintered::prelude::*;

/// A batch of token ids, perhaps padded. A plain tensor of ids converts to one.
#[derive(Clone, Debug, Tensors)]
#[non_exhaustive]
pub struct Tokens {
    /// Integers `[batch, length]`.
    pub ids: Tensor,
    /// Of the same shape: true or 1 for a token, and false or 0 for padding. It is `transformers`' `attention_mask`.
    pub mask: Option<Tensor>,
    /// Of the same shape: which text of a pair each token belongs to. Only BERT reads it.
    pub type_ids: Option<Tensor>,
}

impl Tokens {
    /// Ids without padding.
    pub fn new(ids: Tensor) -> Self {
        Self { ids, mask: None, type_ids: None }
    }

    /// Sets the [`mask`](#structfield.mask).
    #[must_use]
    pub fn with_mask(self, mask: Tensor) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Sets the [`type_ids`](#structfield.type_ids).
    #[must_use]
    pub fn with_type_ids(self, type_ids: Tensor) -> Self {
        Self { type_ids: Some(type_ids), ..self }
    }

    /// These tokens on `device`.
    #[must_use]
    #[track_caller]
    pub fn to(&self, device: Device) -> Self {
        let moved = |part: &Option<Tensor>| part.as_ref().map(|part| part.to(device));
        Self { ids: self.ids.to(device), mask: moved(&self.mask), type_ids: moved(&self.type_ids) }
    }

    /// Checks the shapes, for a model that takes up to `limit` tokens, and returns the length.
    #[track_caller]
    pub(crate) fn checked_len(&self, limit: usize) -> usize {
        let shape = self.ids.shape();
        assert!(shape.len() == 2 && shape[1] > 0, "Tokens: the ids must have shape [batch, length], not {shape:?}");
        assert!(shape[1] <= limit, "Tokens: there are {} tokens, but the model takes up to {limit}", shape[1]);
        for part in self.mask.iter().chain(&self.type_ids) {
            assert!(part.shape() == shape, "Tokens: {part:?} does not have the shape of the ids, {shape:?}");
        }
        shape[1]
    }

    /// The mask as `bool`s.
    pub(crate) fn bool_mask(&self) -> Option<Tensor> {
        self.mask.as_ref().map(|mask| mask.cast(DType::Bool))
    }
}

impl From<&Tensor> for Tokens {
    fn from(ids: &Tensor) -> Self {
        Self::new(ids.clone())
    }
}

impl From<&Self> for Tokens {
    fn from(tokens: &Self) -> Self {
        tokens.clone()
    }
}

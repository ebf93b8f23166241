//! The KV cache, which keeps the keys and values of earlier tokens, so that generating a token need not recompute them.

use sintered_core::internal::formula;

use crate::{AttentionOptions, Buffer, GradContext, Indices, Module, Tensor, custom_grad, is_grad_enabled};

/// A KV cache: the keys and values of each attention layer of a model, updated in place.
///
/// It has a fixed capacity and its length is a tensor, so one compiled step serves every position. A step calls
/// [`attend`](Self::attend) in each layer, and then [`advance`](Self::advance). The `forward_cached` of the transformer
/// stacks does both.
///
/// Gradients reach the keys and values of the tokens that a call adds; earlier ones are constants. A cache is not saved
/// to files.
///
/// ```
/// use sintered::prelude::*;
///
/// let cache = KvCache::new(1, [1, 2, 16, 8]);
/// let step = compile(|x: &Tensor| {
///     let y = cache.attend(0, x, x, x, AttentionOptions::new());
///     cache.advance(1);
///     y
/// });
/// let x = Tensor::randn([1, 2, 5, 8]);
/// let cached: Vec<_> = (0..5).map(|at| step.call(&x.narrow(2, at, 1))).collect();
///
/// let whole = x.scaled_dot_product_attention(&x, &x, AttentionOptions::new().causal());
/// assert!((Tensor::cat(&cached, 2) - whole).abs().max().item() < 1e-5);
/// assert_eq!((cache.len(), step.stats().traces()), (5, 1));
/// ```
#[derive(Debug, Module)]
pub struct KvCache {
    layers: Vec<[Buffer; 2]>,
    /// For a decoder, each layer's keys and values of the encoder's output.
    pub(super) memory: Vec<[Buffer; 2]>,
    len: Buffer,
    capacity: usize,
}

impl KvCache {
    /// An empty `f32` cache for `layers` layers, whose keys and values each have room for
    /// `[batch, heads, capacity, head_width]`. With grouped-query attention, `heads` counts the heads of keys.
    #[track_caller]
    pub fn new(layers: usize, shape: [usize; 4]) -> Self {
        Self::like(&Tensor::zeros(()), layers, shape)
    }

    /// As [`KvCache::new`], with the dtype and the device of `template`.
    #[track_caller]
    pub(super) fn like(template: &Tensor, layers: usize, shape: [usize; 4]) -> Self {
        Self {
            layers: (0..layers).map(|_| [(); 2].map(|()| Buffer::unsaved(template.new_zeros(shape)))).collect(),
            memory: Vec::new(),
            len: Buffer::unsaved(Tensor::new(0i64).to(template.device())),
            capacity: shape[2],
        }
    }

    /// How many tokens it holds. A compiled function cannot read this, and uses [`positions`](Self::positions) instead.
    #[track_caller]
    pub fn len(&self) -> usize {
        self.len.tensor().item() as usize
    }

    /// Whether it holds no token.
    #[track_caller]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many tokens it has room for.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The positions of the next `count` tokens, as `i64`.
    #[track_caller]
    pub fn positions(&self, count: usize) -> Tensor {
        Tensor::arange(count).to(self.len.device()) + self.len.tensor()
    }

    /// Stores one layer's keys and values for the new tokens, and lets their queries attend causally to all tokens so
    /// far.
    ///
    /// `q`, `k` and `v` are `[batch, heads, tokens, head_width]`. A mask in `options` spans the whole capacity.
    ///
    /// # Panics
    /// If the cache is full. The message gives the capacity, and the first position that does not fit.
    #[track_caller]
    pub fn attend(&self, layer: usize, q: &Tensor, k: &Tensor, v: &Tensor, options: AttentionOptions) -> Tensor {
        assert!(layer < self.layers.len(), "KvCache: there is no layer {layer} among {}", self.layers.len());
        let ([keys, values], len) = (&self.layers[layer], self.len.tensor());
        let fits = q.rank() == 4 && k.rank() == 4 && q.size(2) == k.size(2) && k.shape() == v.shape();
        assert!(fits, "KvCache: {q:?}, {k:?} and {v:?} are not queries, keys and values of the same tokens");
        keys.set_slice(2, &len, k);
        values.set_slice(2, &len, v);
        let options = options.grouped_keys(true).causal_bottom_right().key_len(&(len + k.size(2)));
        q.scaled_dot_product_attention(
            &self.with_grad_for_newest(keys, k),
            &self.with_grad_for_newest(values, v),
            options,
        )
    }

    /// The value of `stored`, whose gradient flows to the `newest` entries. It costs nothing without a backward pass.
    fn with_grad_for_newest(&self, stored: &Buffer, newest: &Tensor) -> Tensor {
        let stored = stored.tensor();
        if !(newest.requires_grad() && is_grad_enabled()) {
            return stored;
        }
        let of_newest = |step: &GradContext<'_>| vec![Some(step.grad(0).index_select(2, step.input(1))), None];
        custom_grad("KvCache", &[newest, &self.positions(newest.size(2))], |_| vec![stored], of_newest).swap_remove(0)
    }

    /// Adds `count` to the length, once every layer has stored that many tokens.
    #[track_caller]
    pub fn advance(&self, count: usize) {
        formula!("KvCache::advance", |len, count| len + count).update(&[&self.len], &[&count]);
    }

    /// Removes every token. A decoder's cache keeps the keys and values of the encoder's output.
    #[track_caller]
    pub fn clear(&self) {
        self.len.set(self.len.tensor().zeros_like());
    }

    /// Makes sample `i` a copy of what sample `samples[i]` was, as beam search needs.
    #[track_caller]
    pub fn reorder(&self, samples: &(impl Indices + ?Sized)) {
        for buffer in self.layers.iter().chain(&self.memory).flatten() {
            buffer.set(buffer.tensor().index_select(0, samples));
        }
    }
}

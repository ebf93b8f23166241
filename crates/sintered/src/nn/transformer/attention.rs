//! The multi-head attention layer.

use super::{AttentionMask, KvCache};
use crate::nn::{Init, Layer, Linear, RotaryPositions};
use crate::{AttentionOptions, Mode, Module, Param, Stateful, Tensor};

/// The weights that project the inputs to queries, keys and values. They are one matrix if the inputs are equally wide.
#[derive(Debug, Module)]
enum Projections {
    Packed { in_proj_weight: Param },
    Separate { q_proj_weight: Param, k_proj_weight: Param, v_proj_weight: Param },
}

/// Multi-head attention, over `[batch, length, width]` or one sample `[length, width]`. `forward` is self-attention
/// without a mask.
///
/// Its parameters have PyTorch's names. `in_proj_weight` and `in_proj_bias` hold the rows for the queries, the keys and
/// the values in turn, and `out_proj` is the output projection. See Vaswani et al., "Attention Is All You Need" (2017).
///
/// ```
/// use sintered::prelude::*;
///
/// let attention = MultiheadAttention::new(32, 4).kv_heads(2);
/// let (x, memory) = (Tensor::randn([2, 5, 32]), Tensor::randn([2, 9, 32]));
/// assert_eq!(attention.forward_masked(&x, &AttentionMask::causal()).shape(), [2, 5, 32]);
/// assert_eq!(attention.forward_cross(&x, &memory, &memory, &AttentionMask::none()).shape(), [2, 5, 32]);
/// ```
#[derive(Debug, Module)]
pub struct MultiheadAttention {
    #[module(flatten)]
    projections: Projections,
    in_proj_bias: Option<Param>,
    out_proj: Linear,
    rotary: Option<RotaryPositions>,
    mode: Mode,
    dropout: f64,
    #[module(flatten)]
    sizes: AttentionSizes,
}

#[derive(Clone, Copy, Debug, Stateful)]
struct AttentionSizes {
    heads: usize,
    kv_heads: usize,
    head_width: usize,
    /// The features of the inputs for the queries, the keys and the values.
    inputs: [usize; 3],
}

/// The three inputs of attention, in the order in which their rows are packed.
#[derive(Clone, Copy)]
enum Qkv {
    Queries,
    Keys,
    Values,
}

#[track_caller]
pub(super) fn xavier(shape: [usize; 2]) -> Param {
    Init::xavier_uniform().param(shape)
}

impl AttentionSizes {
    /// The features of the queries, the keys and the values.
    fn outputs(self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_width)
    }

    #[track_caller]
    fn draw(self) -> (Projections, Param) {
        let (inputs, outputs) = (self.inputs, self.outputs());
        let (total, weight) = (outputs.iter().sum::<usize>(), |at: usize| xavier([outputs[at], inputs[at]]));
        let projections = if inputs == [inputs[0]; 3] {
            Projections::Packed { in_proj_weight: xavier([total, inputs[0]]) }
        } else {
            Projections::Separate { q_proj_weight: weight(0), k_proj_weight: weight(1), v_proj_weight: weight(2) }
        };
        (projections, Param::new(Tensor::zeros(total)))
    }
}

impl MultiheadAttention {
    /// A layer with biases and no dropout.
    ///
    /// # Panics
    /// If `heads` does not divide `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize) -> Self {
        let divides = width > 0 && width.is_multiple_of(heads);
        assert!(divides, "MultiheadAttention: {heads} heads do not divide the width {width}");
        let sizes = AttentionSizes { heads, kv_heads: heads, head_width: width / heads, inputs: [width; 3] };
        let (projections, bias) = sizes.draw();
        let out_proj = Linear::new(width, width).with_bias(Param::new(Tensor::zeros(width)));
        let in_proj_bias = Some(bias);
        Self { projections, in_proj_bias, out_proj, rotary: None, mode: Mode::new(), dropout: 0.0, sizes }
    }

    #[track_caller]
    fn resized(self, sizes: AttentionSizes) -> Self {
        let (projections, bias) = sizes.draw();
        Self { projections, in_proj_bias: self.in_proj_bias.map(|_| bias), sizes, ..self }
    }

    /// Grouped-query attention (GQA): there are only this many heads of keys and values, and each is shared by
    /// neighbouring heads of queries. With 1, it is multi-query attention.
    ///
    /// See Ainslie et al., "GQA: Training Generalized Multi-Query Transformer Models from Multi-Head Checkpoints"
    /// (2023).
    ///
    /// # Panics
    /// If it does not divide the number of heads.
    #[must_use]
    #[track_caller]
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        let sizes = AttentionSizes { kv_heads, ..self.sizes };
        let heads = sizes.heads;
        assert!(heads.is_multiple_of(kv_heads), "MultiheadAttention: {kv_heads} kv_heads do not divide {heads} heads");
        self.resized(sizes)
    }

    /// The features of the inputs for the keys and the values: PyTorch's `kdim` and `vdim`. If they are not the layer's
    /// width, `q_proj_weight`, `k_proj_weight` and `v_proj_weight` take the place of `in_proj_weight`.
    #[must_use]
    #[track_caller]
    pub fn kv_widths(self, key: usize, value: usize) -> Self {
        let sizes = AttentionSizes { inputs: [self.sizes.inputs[0], key, value], ..self.sizes };
        self.resized(sizes)
    }

    /// In training mode, applies dropout with probability `p` to the attention weights.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, p: f64) -> Self {
        assert!((0.0..=1.0).contains(&p), "MultiheadAttention: dropout must be between 0 and 1, not {p}");
        Self { dropout: p, ..self }
    }

    /// Leaves out every bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { in_proj_bias: None, out_proj: self.out_proj.without_bias(), ..self }
    }

    /// Applies rotary position embedding (RoPE) to the queries and the keys.
    ///
    /// # Panics
    /// If `rotary` is not as wide as a head.
    #[must_use]
    #[track_caller]
    pub fn rotary(self, rotary: RotaryPositions) -> Self {
        let (got, want) = (rotary.width, self.sizes.head_width);
        assert!(got == want, "MultiheadAttention: the rotary positions have width {got}, but a head has {want}");
        Self { rotary: Some(rotary), ..self }
    }

    /// The output projection, which mixes the heads' results.
    pub fn out_proj(&self) -> &Linear {
        &self.out_proj
    }

    /// Self-attention: each position of `x` attends to every position that `mask` does not hide.
    #[track_caller]
    pub fn forward_masked(&self, x: &Tensor, mask: &AttentionMask) -> Tensor {
        let [q, k, v] = self.project_self(x);
        self.merge_heads(&self.attend(&self.rotated(q), &self.rotated(k), &v, mask), x)
    }

    /// Cross-attention: each position of `query` attends to those of `key` and `value`, which may be of another length.
    #[track_caller]
    pub fn forward_cross(&self, query: &Tensor, key: &Tensor, value: &Tensor, mask: &AttentionMask) -> Tensor {
        self.attend_to_memory(query, &self.project_memory(key, value), mask)
    }

    /// Causal self-attention for the new tokens `x`, using layer `layer` of the KV cache. Call [`KvCache::advance`]
    /// once all layers have seen them. Any tensors in `mask` must span the cache's capacity.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &KvCache, layer: usize, mask: &AttentionMask) -> Tensor {
        let [mut q, mut k, v] = self.project_self(x);
        if let Some(rotary) = &self.rotary {
            let positions = cache.positions(q.size(2));
            (q, k) = (rotary.forward_at(&q, &positions), rotary.forward_at(&k, &positions));
        }
        self.merge_heads(&cache.attend(layer, &q, &k, &v, self.options(&q, cache.capacity(), mask)), x)
    }

    /// An empty cache of `capacity` tokens for `layers` layers like this one.
    #[track_caller]
    pub fn new_cache(&self, layers: usize, batch: usize, capacity: usize) -> KvCache {
        let shape = [batch, self.sizes.kv_heads, capacity, self.sizes.head_width];
        KvCache::like(&self.out_proj.weight().tensor(), layers, shape)
    }

    /// The attention weights, without dropout: `[batch, heads, queries, keys]`, or without `batch` for one sample. The
    /// other methods never store this matrix.
    #[track_caller]
    pub fn weights(&self, query: &Tensor, key: &Tensor, mask: &AttentionMask) -> Tensor {
        let (q, k) = (self.rotated(self.project(Qkv::Queries, query)), self.rotated(self.project(Qkv::Keys, key)));
        let (keys, options) = (k.size(2), mask.options(&q, k.size(2)));
        // With the identity matrix as the values, the result of attention is its weights.
        let weights = q.scaled_dot_product_attention(&k, &Tensor::eye(keys).cast(k.dtype()).to(k.device()), options);
        if query.rank() == 2 { weights.squeeze(0) } else { weights }
    }

    /// Projects the keys and values of cross-attention. A decoder does that only once, however many tokens it
    /// generates.
    #[track_caller]
    pub(super) fn project_memory(&self, key: &Tensor, value: &Tensor) -> [Tensor; 2] {
        [self.rotated(self.project(Qkv::Keys, key)), self.project(Qkv::Values, value)]
    }

    #[track_caller]
    pub(super) fn attend_to_memory(&self, query: &Tensor, [k, v]: &[Tensor; 2], mask: &AttentionMask) -> Tensor {
        self.merge_heads(&self.attend(&self.rotated(self.project(Qkv::Queries, query)), k, v, mask), query)
    }

    /// Gives the output projection Xavier's initialisation too.
    pub(super) fn xavier(self) -> Self {
        let weight = xavier([self.sizes.inputs[0]; 2]);
        Self { out_proj: self.out_proj.with_weight(weight), ..self }
    }

    /// Checks the shape of an input, and gives it a batch axis if it has none.
    #[track_caller]
    fn batched(&self, part: Qkv, x: &Tensor) -> Tensor {
        let (shape, width) = (x.shape(), self.sizes.inputs[part as usize]);
        let fits = matches!(*shape, [_, last] | [_, _, last] if last == width);
        let role = ["queries", "keys", "values"][part as usize];
        assert!(fits, "MultiheadAttention: the {role} need shape [batch, length, {width}], not {shape:?}");
        if x.rank() == 2 { x.unsqueeze(0) } else { x.clone() }
    }

    /// `[batch, length, features]` to `[batch, heads, length, head_width]`.
    fn split_heads(&self, x: &Tensor) -> Tensor {
        x.unflatten(2, [x.size(2) / self.sizes.head_width, self.sizes.head_width]).transpose(1, 2)
    }

    #[track_caller]
    fn merge_heads(&self, heads: &Tensor, query: &Tensor) -> Tensor {
        let y = self.out_proj.forward(&heads.transpose(1, 2).flatten_from(2));
        if query.rank() == 2 { y.squeeze(0) } else { y }
    }

    /// Projects `x` to the queries, the keys or the values, and splits the heads.
    #[track_caller]
    fn project(&self, part: Qkv, x: &Tensor) -> Tensor {
        let (outputs, index) = (self.sizes.outputs(), part as usize);
        let rows = |packed: &Param| packed.tensor().narrow(0, outputs[..index].iter().sum::<usize>(), outputs[index]);
        let weight = match &self.projections {
            Projections::Packed { in_proj_weight } => rows(in_proj_weight),
            Projections::Separate { q_proj_weight: q, k_proj_weight: k, v_proj_weight: v } => [q, k, v][index].tensor(),
        };
        self.split_heads(&self.batched(part, x).linear(&weight, self.in_proj_bias.as_ref().map(rows).as_ref()))
    }

    /// Projects `x` to the queries, the keys and the values with one matrix product.
    #[track_caller]
    fn project_self(&self, x: &Tensor) -> [Tensor; 3] {
        let Projections::Packed { in_proj_weight } = &self.projections else {
            panic!("MultiheadAttention: self-attention needs equal widths, not {:?}", self.sizes.inputs);
        };
        let bias = self.in_proj_bias.as_ref().map(Param::tensor);
        let parts = self.batched(Qkv::Queries, x).linear(&in_proj_weight.tensor(), bias.as_ref());
        let parts = parts.split_sizes(self.sizes.outputs(), 2);
        [0, 1, 2].map(|part| self.split_heads(&parts[part]))
    }

    fn rotated(&self, x: Tensor) -> Tensor {
        match &self.rotary {
            Some(rotary) => rotary.forward(&x),
            None => x,
        }
    }

    #[track_caller]
    fn options(&self, q: &Tensor, keys: usize, mask: &AttentionMask) -> AttentionOptions {
        mask.options(q, keys).dropout(if self.dropout > 0.0 && self.mode.is_training() { self.dropout } else { 0.0 })
    }

    #[track_caller]
    fn attend(&self, q: &Tensor, k: &Tensor, v: &Tensor, mask: &AttentionMask) -> Tensor {
        q.scaled_dot_product_attention(k, v, self.options(q, k.size(2), mask))
    }
}

impl Layer for MultiheadAttention {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_masked(x, &AttentionMask::none())
    }
}

//! Scaled dot-product attention.

use sintered_ir::op::{Attention, AttentionGrad, Causal, Distribution, Extras, Random};
use sintered_ir::{Dims, Kind, Number, broadcast_shapes};
use smallvec::smallvec;

use crate::autograd::{Gradients, Rules, Saves, Step};
use crate::dispatch::{Outputs, try_apply};
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::{DType, Error, Keep, Precision, Result, Tensor};

const OP: &str = "scaled_dot_product_attention";

/// The settings of [`Tensor::scaled_dot_product_attention`]. A query sees only the keys that all of them allow.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    mask: Option<Tensor>,
    key_len: Option<Tensor>,
    causal: Option<Causal>,
    scale: Option<f64>,
    dropout: f64,
    grouped: bool,
}

impl AttentionOptions {
    /// Every query sees every key, and the scale is `1 / √width`.
    pub fn new() -> Self {
        Self::default()
    }

    /// A mask that broadcasts to `[.., heads, queries, keys]`: `bool`, **true where a query sees a key**, or floats
    /// that are added to the scores. If it needs a gradient, the scores are stored.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Query `i` sees keys `0..=i`: PyTorch's `is_causal`.
    pub fn causal(self) -> Self {
        Self { causal: Some(Causal::TopLeft), ..self }
    }

    /// As [`causal`](Self::causal), but the last query is level with the last key in use, as when the queries are the
    /// newest tokens and the keys come from a cache.
    pub fn causal_bottom_right(self) -> Self {
        Self { causal: Some(Causal::BottomRight), ..self }
    }

    /// Uses only the first `len` keys: one integer, or one for each sample. It is clamped to the keys that there are.
    ///
    /// The other keys cost no time, and `len` may change between calls of a compiled function without a new trace.
    pub fn key_len(self, len: &Tensor) -> Self {
        Self { key_len: Some(len.clone()), ..self }
    }

    /// What the dot products are multiplied by.
    ///
    /// # Panics
    /// If it is not finite.
    #[track_caller]
    pub fn scale(self, scale: f64) -> Self {
        assert!(scale.is_finite(), "AttentionOptions: the scale must be finite, not {scale}");
        Self { scale: Some(scale), ..self }
    }

    /// Drops this share of the weights, in any mode, and scales up the others.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[track_caller]
    pub fn dropout(self, p: f64) -> Self {
        assert!((0.0..=1.0).contains(&p), "AttentionOptions: dropout must be between 0 and 1, not {p}");
        Self { dropout: p, ..self }
    }

    /// Lets the keys and values have fewer heads, each shared by neighbouring heads of the queries: PyTorch's
    /// `enable_gqa`.
    pub fn grouped_keys(self, grouped: bool) -> Self {
        Self { grouped, ..self }
    }
}

impl Tensor {
    /// `softmax(self · keyᵀ / √width) · value`, without ever storing the scores.
    ///
    /// These queries are `[.., heads, queries, width]`, `key` is `[.., heads, keys, width]` and `value` is
    /// `[.., heads, keys, out]`; the axes before the last two broadcast. Views are read where they lie. The result is
    /// `[.., heads, queries, out]`, stored so that merging its heads copies nothing. A query that sees no key gives
    /// zeros.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let [q, k, v] = [(); 3].map(|_| Tensor::randn([2, 10, 4, 8]).transpose(1, 2));
    /// let y = q.scaled_dot_product_attention(&k, &v, AttentionOptions::new().causal());
    /// assert_eq!(y.transpose(1, 2).flatten_from(2).shape(), [2, 10, 32]);
    /// // The first query sees only the first key.
    /// assert_eq!(y.select(2, 0).to_vec::<f32>(), v.select(2, 0).to_vec::<f32>());
    /// ```
    #[track_caller]
    pub fn scaled_dot_product_attention(&self, key: &Self, value: &Self, options: AttentionOptions) -> Self {
        attend([self, key, value], &options).in_op(OP).or_panic()
    }
}

/// The shape before the last two axes that the inputs broadcast to, and the heads of the keys if it ends in heads.
fn leading_shape(shapes: [&[usize]; 3], grouped: bool) -> Option<(Dims, Option<usize>)> {
    let [q, k, v] = shapes.map(|shape| &shape[..shape.len() - 2]);
    let mut keys = broadcast_shapes(k, v).ok()?;
    let groups = keys.last().copied().unwrap_or(1);
    if let (true, Some(heads), Some(groups)) = (grouped, q.last(), keys.last_mut()) {
        *groups = heads.is_multiple_of(*groups).then_some(*heads)?;
    }
    let leading = broadcast_shapes(q, &keys).ok()?;
    let has_heads = leading.len() > 1 || (grouped && !leading.is_empty());
    Some((leading, has_heads.then_some(groups)))
}

/// Brings the inputs to the primitive's four axes.
fn attend([q, k, v]: [&Tensor; 3], options: &AttentionOptions) -> Result<Tensor> {
    let shapes = [q, k, v].map(Tensor::shape);
    let misfit = |why: &str| Error::invalid(OP, format_args!("queries, keys and values of shapes {shapes:?}: {why}"));
    let [&[.., queries, depth], &[.., keys, key_depth], &[.., values, width]] = shapes else {
        return Err(misfit("each needs at least two axes"));
    };
    if depth != key_depth || keys != values {
        return Err(misfit("queries and keys must be equally wide, and keys and values equally many"));
    }
    let (leading, groups) = leading_shape(shapes, options.grouped).ok_or_else(|| {
        misfit(match options.grouped {
            true => "the batch axes must broadcast, and the keys' heads must divide the queries'",
            false => "the leading axes must broadcast; for fewer heads of keys, use `grouped_keys`",
        })
    })?;
    let (samples, heads) = leading.split_at(leading.len() - usize::from(groups.is_some()));
    let (batch, heads, groups) =
        (samples.iter().product(), heads.first().map_or(1, |&heads| heads), groups.unwrap_or(1));
    let folded = |x: &Tensor, role: &str, [heads, rows, columns]: [usize; 3]| {
        let shape = [samples, &[heads][..leading.len() - samples.len()], &[rows, columns]].concat();
        require!(
            x.spec().expand(&shape).is_ok(),
            OP,
            "the {role} of shape {:?} must broadcast to {shape:?}",
            x.shape()
        );
        x.broadcast_to(&shape).try_reshape([batch, heads, rows, columns])
    };

    let mut inputs = vec![
        folded(q, "queries", [heads, queries, depth])?,
        folded(k, "keys", [groups, keys, depth])?,
        folded(v, "values", [groups, keys, width])?,
    ];
    if let Some(mask) = &options.mask {
        inputs.push(folded(mask, "mask", [heads, queries, keys])?);
    }
    if let Some(len) = &options.key_len {
        let fits = len.dtype().is_integer() && len.spec().expand(samples).is_ok();
        require!(fits, OP, "key_len must be one integer or integers of shape {samples:?}, not {len:?}");
        let len = if len.rank() == 0 { len.try_to(q.device())? } else { len.clone() };
        inputs.push(len.cast(DType::I64).broadcast_to(samples).try_reshape(batch)?);
    }
    let dropout = (options.dropout > 0.0).then_some(Number::F64(options.dropout));
    if dropout.is_some() {
        inputs.push(Tensor::randint(0, i64::MAX, 2).try_to(q.device())?);
    }
    let op = Attention {
        scale: Number::F64(options.scale.unwrap_or((depth.max(1) as f64).sqrt().recip())),
        causal: options.causal,
        masked: options.mask.is_some(),
        limited: options.key_len.is_some(),
        dropout,
        precision: Precision::current().formats(q.dtype()),
    };
    try_apply(OP, op, &inputs.iter().collect::<Vec<_>>())?[0].try_reshape([&leading[..], &[queries, width]].concat())
}

/// The whole matrix of weights, as the decompositions need it. Everything is at least `f32`.
struct Unrolled {
    q: Tensor,
    /// With a head for each of the queries'.
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    /// What dropout multiplies the weights by.
    factors: Tensor,
    statistics: [Tensor; 2],
}

/// The queries, keys and values as [`Unrolled`] has them, and the scores, which are -∞ where a key is hidden.
pub fn attention_scores(op: &Attention, inputs: &[&Tensor]) -> Result<([Tensor; 3], Tensor)> {
    let (wide, device) = (Kind::of(inputs[0].dtype()).dtype(), inputs[0].device());
    let ([batch, heads, queries], keys) = ([0, 1, 2].map(|axis| inputs[0].size(axis)), inputs[1].size(2));
    let [q, k, v] = [0, 1, 2].map(|input| {
        let (x, mut shape) = (inputs[input].cast(wide), inputs[input].shape().to_vec());
        shape.insert(2, heads.checked_div(shape[1]).unwrap_or(0));
        x.unsqueeze(2).broadcast_to(&shape).flatten_axes(1, 2)
    });
    let Extras { mask, key_len, .. } = op.extras(inputs[3..].iter().copied());

    let mut scores = q.try_matmul(&k.t())? * op.scale.to_f64();
    if let Some(mask) = mask {
        let is_bool = mask.dtype() == DType::Bool;
        scores = if is_bool { mask.where_cond(scores, f64::NEG_INFINITY) } else { scores + mask.cast(wide) };
    }
    let len = key_len.map_or(Tensor::new(keys as i64), |len| len.clamp(0, keys).reshape([batch, 1, 1, 1]));
    let level = Tensor::arange(queries).to(device).unsqueeze(1) + 1;
    let seen = match op.causal {
        None => len,
        Some(Causal::TopLeft) => level.minimum(len),
        Some(Causal::BottomRight) => level + len - queries,
    };
    scores = Tensor::arange(keys).to(device).lt(seen).where_cond(scores, f64::NEG_INFINITY);
    Ok(([q, k, v], scores))
}

impl Unrolled {
    fn new(op: &Attention, inputs: &[&Tensor]) -> Result<Self> {
        let ([q, k, v], scores) = attention_scores(op, inputs)?;
        let (wide, [batch, heads, queries, keys]) = (scores.dtype(), [0, 1, 2, 3].map(|axis| scores.size(axis)));
        let random_key = op.extras(inputs[3..].iter().copied()).random_key;

        let largest = if keys == 0 { scores.detach().sum_axis(Keep(3)) } else { scores.detach().max_axis(Keep(3)) };
        let largest = largest.masked_fill(largest.eq(f64::NEG_INFINITY), 0.0);
        let powers = formula!(OP, |score, largest| (score - largest).exp()).apply(&[&scores, &largest]);
        let inverse = formula!(OP, |sum| sum.eq(0.0).select(0.0, 1.0 / sum.eq(0.0).select(1.0, sum)));
        let inverse_sum = inverse.apply(&[&powers.sum_axis(Keep(3))]);

        let factors = match op.dropout.zip(random_key) {
            Some((rate, key)) => {
                let (rate, shape) = (rate.to_f64(), [batch, heads, queries, keys.next_multiple_of(4)]);
                let random = Random { distribution: Distribution::Uniform, shape: shape[..].into(), skip: 0 };
                let kept = try_apply(OP, random, &[key])?[0].narrow(3, 0, keys).ge(rate);
                kept.cast(wide) * if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 }
            }
            None => powers.new_ones(()),
        };
        Ok(Self { q, k, v, weights: powers * &inverse_sum, factors, statistics: [largest, inverse_sum.detach()] })
    }
}

impl Rules for Attention {
    /// The gradient of a mask is as large as the scores, so the decomposition finds it.
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        let everything = (0..wanted.len()).fold(Saves::NOTHING.output(0).output(1), Saves::input);
        (!wanted[3..].contains(&true)).then_some(everything)
    }

    fn differentiable_outputs(&self) -> usize {
        1
    }

    fn vjp(&self, step: Step<'_>) -> Gradients {
        let g = if step.g().spec().strides()[3] == 1 { step.g().clone() } else { step.g().contiguous() };
        let forward = (0..step.wanted.len()).map(|input| step.input(input));
        let inputs: Vec<_> = [&g, step.output(0), step.output(1)].into_iter().chain(forward).collect();
        let slopes = try_apply("backward", AttentionGrad { attention: self.clone() }, &inputs).or_panic();
        (0..step.wanted.len()).map(|input| slopes.get(input).cloned()).collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let Unrolled { v, weights, factors, statistics, .. } = Unrolled::new(self, inputs)?;
        Ok(smallvec![(weights * factors).try_matmul(&v)?, Tensor::try_cat(&statistics, 3)?])
    }
}

impl Rules for AttentionGrad {
    /// With `P` the weights, `F` the dropout's factors and `H = (g·vᵀ) F`: `∂S = P (H - Σ P H) · scale`, `∂q = ∂S·k`,
    /// `∂k = ∂Sᵀ·q` and `∂v = (P F)ᵀ·g`.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let Unrolled { q, k, v, weights, factors, .. } = Unrolled::new(&self.attention, &inputs[3..])?;
        let g = inputs[0].cast(q.dtype());
        let pulls = g.try_matmul(&v.t())? * &factors;
        let slopes = (&pulls - (&pulls * &weights).sum_axis(Keep(3))) * &weights * self.attention.scale.to_f64();
        let (groups, sharing) = (inputs[4].size(1), q.size(1).checked_div(inputs[4].size(1)).unwrap_or(0));
        let shared = |x: Tensor| x.reshape([x.size(0), groups, sharing, x.size(2), x.size(3)]).sum_axis(2);
        Ok(smallvec![slopes.matmul(&k), shared(slopes.t().matmul(&q)), shared((weights * factors).t().matmul(&g))])
    }
}

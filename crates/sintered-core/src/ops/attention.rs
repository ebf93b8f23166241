//! Scaled dot-product attention (Vaswani and others, 2017, "Attention Is All You Need"): its options, the folding of
//! its batch axes into the primitive's, and its derivative and decomposition.

use sintered_ir::op::{
    Attention, AttentionGrad, AttentionGradInputs, AttentionGradOutputs, AttentionInputs, AttentionOutputs, Causal,
    Distribution, Operands, Random,
};
use sintered_ir::{Dims, Kind, Number, broadcast_shapes};

use crate::autograd::{BackwardStep, Gradients, RecordedInput, RecordedOutput, Rules, Saves};
use crate::dispatch::{Outputs, try_apply, try_apply_named};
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

    let q = folded(q, "queries", [heads, queries, depth])?;
    let k = folded(k, "keys", [groups, keys, depth])?;
    let v = folded(v, "values", [groups, keys, width])?;
    let mask = options.mask.as_ref().map(|mask| folded(mask, "mask", [heads, queries, keys])).transpose()?;
    let for_each_sample = |len: &Tensor| {
        let fits = len.dtype().is_integer() && len.spec().expand(samples).is_ok();
        require!(fits, OP, "key_len must be one integer or integers of shape {samples:?}, not {len:?}");
        let len = if len.rank() == 0 { len.try_to(q.device())? } else { len.clone() };
        len.cast(DType::I64).broadcast_to(samples).try_reshape(batch)
    };
    let key_len = options.key_len.as_ref().map(for_each_sample).transpose()?;
    let dropout = (options.dropout > 0.0).then_some(Number::F64(options.dropout));
    let random_key = dropout.map(|_| Tensor::randint(0, i64::MAX, 2).try_to(q.device())).transpose()?;

    let op = Attention {
        scale: Number::F64(options.scale.unwrap_or((depth.max(1) as f64).sqrt().recip())),
        causal: options.causal,
        masked: options.mask.is_some(),
        limited: options.key_len.is_some(),
        dropout,
        precision: Precision::current().formats(q.dtype()),
    };
    let (mask, key_len, random_key) = (mask.as_ref(), key_len.as_ref(), random_key.as_ref());
    let inputs = AttentionInputs { q: &q, k: &k, v: &v, mask, key_len, random_key };
    let result = AttentionOutputs::of(try_apply_named(OP, op, inputs)?).result;
    result.try_reshape([&leading[..], &[queries, width]].concat())
}

/// The whole matrix of scores, and the tensors that it is made from. Everything is at least `f32`.
pub struct AttentionScores {
    q: Tensor,
    /// The keys, repeated so that there is a head for each of the queries'.
    k: Tensor,
    /// The values, repeated likewise.
    pub v: Tensor,
    /// `q·kᵀ · scale + mask`, and -∞ where a key is hidden.
    pub scores: Tensor,
}

impl AttentionScores {
    /// For the inputs of `op`.
    pub fn new(op: &Attention, inputs: AttentionInputs<&Tensor>) -> Result<Self> {
        let AttentionInputs { q, k, v, mask, key_len, .. } = inputs;
        let (wide, device) = (Kind::of(q.dtype()).dtype(), q.device());
        let (batch, heads) = (q.size(0), q.size(1));
        let (queries, keys) = (q.size(2), k.size(2));
        let [q, k, v] = [q, k, v].map(|x| {
            let mut shape = x.shape().to_vec();
            shape.insert(2, heads.checked_div(x.size(1)).unwrap_or(0));
            x.cast(wide).unsqueeze(2).broadcast_to(&shape).flatten_axes(1, 2)
        });

        let mut scores = q.try_matmul(&k.t())? * op.scale.to_f64();
        if let Some(mask) = mask {
            let is_bool = mask.dtype() == DType::Bool;
            scores = if is_bool { mask.where_cond(scores, f64::NEG_INFINITY) } else { scores + mask.cast(wide) };
        }
        let keys_in_use = key_len.map_or(Tensor::new(keys as i64), |len| len.clamp(0, keys).reshape([batch, 1, 1, 1]));
        let queries_so_far = Tensor::arange(queries).to(device).unsqueeze(1) + 1;
        let keys_seen = match op.causal {
            None => keys_in_use,
            Some(Causal::TopLeft) => queries_so_far.minimum(keys_in_use),
            Some(Causal::BottomRight) => queries_so_far + keys_in_use - queries,
        };
        if op.causal.is_some() || key_len.is_some() {
            scores = Tensor::arange(keys).to(device).lt(keys_seen).where_cond(scores, f64::NEG_INFINITY);
        }
        Ok(Self { q, k, v, scores })
    }
}

/// The softmax of the scores, as the decompositions need it.
struct AttentionWeights {
    weights: Tensor,
    dropout: DropoutFactors,
    /// The two columns of [`AttentionOutputs::statistics`].
    statistics: [Tensor; 2],
}

/// What dropout multiplies the weights by, if there is any.
struct DropoutFactors(Option<Tensor>);

impl DropoutFactors {
    fn apply(&self, x: Tensor) -> Tensor {
        match &self.0 {
            Some(factors) => x * factors,
            None => x,
        }
    }
}

impl AttentionWeights {
    fn new(op: &Attention, scores: &Tensor, random_key: Option<&Tensor>) -> Result<Self> {
        let [batch, heads, queries, keys] = [0, 1, 2, 3].map(|axis| scores.size(axis));
        let largest = if keys == 0 { scores.detach().sum_axis(Keep(3)) } else { scores.detach().max_axis(Keep(3)) };
        let largest = largest.masked_fill(largest.eq(f64::NEG_INFINITY), 0.0);
        let powers = formula!(OP, |score, largest| (score - largest).exp()).apply(&[scores, &largest]);
        let inverse = formula!(OP, |sum| sum.eq(0.0).select(0.0, 1.0 / sum.eq(0.0).select(1.0, sum)));
        let inverse_sum = inverse.apply(&[&powers.sum_axis(Keep(3))]);

        let dropout = match op.dropout.zip(random_key) {
            Some((rate, key)) => {
                let (rate, shape) = (rate.to_f64(), [batch, heads, queries, keys.next_multiple_of(4)]);
                let random = Random { distribution: Distribution::Uniform, shape: shape[..].into(), skip: 0 };
                let kept = try_apply(OP, random, &[key])?[0].narrow(3, 0, keys).ge(rate);
                Some(kept.cast(scores.dtype()) * if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 })
            }
            None => None,
        };
        Ok(Self {
            weights: powers * &inverse_sum,
            dropout: DropoutFactors(dropout),
            statistics: [largest, inverse_sum.detach()],
        })
    }
}

impl Rules for Attention {
    /// The gradient of a mask is as large as the scores, so the decomposition finds it.
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        let mask_needs_gradient = self.inputs(wanted).mask == Some(&true);
        let every_input = Saves::inputs(self.inputs(std::iter::repeat(true)));
        (!mask_needs_gradient).then(|| every_input.and_outputs(AttentionOutputs { result: true, statistics: true }))
    }

    fn differentiable_outputs(&self) -> usize {
        1
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let has_contiguous_rows = step.g().spec().strides()[3] == 1;
        let inputs = AttentionGradInputs {
            gradient: &if has_contiguous_rows { step.g().clone() } else { step.g().contiguous() },
            outputs: AttentionOutputs::of(step.outputs().map(RecordedOutput::tensor)),
            forward: self.inputs(step.inputs().map(RecordedInput::tensor)),
        };
        let gradients = try_apply_named("backward", AttentionGrad { attention: self.clone() }, inputs).or_panic();
        let AttentionGradOutputs { dq, dk, dv } = AttentionGradOutputs::of(gradients.into_iter().map(Some));
        AttentionInputs { q: dq, k: dk, v: dv, mask: None, key_len: None, random_key: None }.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let inputs = self.inputs(inputs.iter().copied());
        let AttentionScores { v, scores, .. } = AttentionScores::new(self, inputs)?;
        let AttentionWeights { weights, dropout, statistics } =
            AttentionWeights::new(self, &scores, inputs.random_key)?;
        drop(scores);
        let result = dropout.apply(weights).try_matmul(&v)?;
        Ok(AttentionOutputs { result, statistics: Tensor::try_cat(&statistics, 3)? }.in_order().collect())
    }
}

impl Rules for AttentionGrad {
    /// With `P` the weights and `F` the dropout's factors: `∂P = (g·vᵀ) F`, `∂S = P (∂P - Σ P ∂P) · scale`,
    /// `∂q = ∂S·k`, `∂k = ∂Sᵀ·q` and `∂v = (P F)ᵀ·g`.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (op, AttentionGradInputs { gradient, forward, .. }) =
            (&self.attention, self.inputs(inputs.iter().copied()));
        let AttentionScores { q, k, v, scores } = AttentionScores::new(op, forward)?;
        let AttentionWeights { weights, dropout, .. } = AttentionWeights::new(op, &scores, forward.random_key)?;
        drop(scores);
        let g = gradient.cast(q.dtype());
        let d_weights = dropout.apply(g.try_matmul(&v.t())?);
        let row_dots = (&d_weights * &weights).sum_axis(Keep(3));
        let d_scores = (d_weights - row_dots) * &weights * op.scale.to_f64();

        let groups = forward.k.size(1);
        let heads_in_group = q.size(1).checked_div(groups).unwrap_or(0);
        let sum_groups = |x: Tensor| x.reshape([x.size(0), groups, heads_in_group, x.size(2), x.size(3)]).sum_axis(2);
        let gradients = AttentionGradOutputs {
            dq: d_scores.matmul(&k),
            dk: sum_groups(d_scores.t().matmul(&q)),
            dv: sum_groups(dropout.apply(weights).t().matmul(&g)),
        };
        Ok(gradients.in_order().collect())
    }
}

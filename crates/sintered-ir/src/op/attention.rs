//! Scaled dot-product attention and its gradient.

use super::operands::{OperandList, append, check_count, next, operands};
use super::{Operands, Precision, Primitive, common_float, has_contiguous_rows, mixed_dtypes};
use crate::{DType, Invalid, Layout, Number, Spec, ensure};

/// Results are stored `[batch, position, head, feature]`, so that merging their heads is a view.
const HEADS_INSIDE: [usize; 4] = [0, 2, 1, 3];

/// Which key each query is level with. It sees that key and those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Causal {
    /// The first query is level with the first key.
    TopLeft,
    /// The last query is level with the last key in use.
    BottomRight,
}

/// `softmax(q·kᵀ · scale + mask) · v`, from [`AttentionInputs`] to [`AttentionOutputs`].
///
/// Below, `b` counts samples, `h` heads of queries, `g` heads of keys, `l` queries and `s` keys. Each `h / g`
/// neighbouring heads of queries share their keys, which is grouped-query attention.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// What the dot products are multiplied by.
    pub scale: Number,
    /// Whether queries see only keys up to their own.
    pub causal: Option<Causal>,
    /// Whether there is a mask.
    pub masked: bool,
    /// Whether there are key lengths.
    pub limited: bool,
    /// The share of the weights that is dropped.
    pub dropout: Option<Number>,
    /// The number formats. Queries, keys, values and the gradient of the result are factors. A kernel may also round
    /// the weights and their gradients, which are factors that it makes itself.
    pub precision: Precision,
}

/// The inputs of an [`Attention`], as [`Attention::inputs`] names them.
#[derive(Clone, Copy, Debug)]
pub struct AttentionInputs<T> {
    /// The queries, `[b, h, l, d]` with any strides.
    pub q: T,
    /// The keys, `[b, g, s, d]` with any strides.
    pub k: T,
    /// The values, `[b, g, s, e]` with any strides.
    pub v: T,
    /// `[b, h, l, s]` with any strides: `bool`, true where a query sees a key, or floats that are added to the scores.
    pub mask: Option<T>,
    /// `i64[b]` with any stride: how many keys are in use, from the first. Each is clamped to `0..=s`.
    pub key_len: Option<T>,
    /// The input of a uniform [`Random`](super::Random) of shape `[b, h, l, s']`, with `s` rounded up to a multiple of
    /// 4. A weight is dropped if its number is below the rate.
    pub random_key: Option<T>,
}

impl<T> Operands<T> for AttentionInputs<T> {
    fn append_to(self, list: &mut OperandList<T>) {
        append(list, &mut [Some(self.q), Some(self.k), Some(self.v), self.mask, self.key_len, self.random_key]);
    }
}

operands! {
    /// The outputs of an [`Attention`].
    pub struct AttentionOutputs {
        /// `[b, h, l, e]`. A query that sees no key gives zeros.
        result,
        /// `[b, h, l, 2]` and at least `f32`: each query's largest score and the reciprocal of the sum of
        /// `exp(score - largest)`, or two zeros if it sees no key. With these the gradient needs no stored scores.
        statistics,
    }
}

impl Attention {
    /// Names the items that stand for the inputs.
    #[inline]
    pub fn inputs<T>(&self, items: impl IntoIterator<Item = T>) -> AttentionInputs<T> {
        let items = &mut items.into_iter();
        AttentionInputs {
            q: next(items),
            k: next(items),
            v: next(items),
            mask: self.masked.then(|| next(items)),
            key_len: self.limited.then(|| next(items)),
            random_key: self.dropout.map(|_| next(items)),
        }
    }

    fn check_inputs(&self, inputs: AttentionInputs<&Spec>) -> Result<AttentionOutputs<Spec>, Invalid> {
        let AttentionInputs { q, k, v, mask, key_len, random_key } = inputs;
        common_float([q, k, v])?;
        let dtype = self.precision.output;
        let shapes = [q.shape(), k.shape(), v.shape()];
        let [&[batch, heads, queries, depth], &[_, groups, keys, _], &[_, _, _, width]] = shapes else {
            return Err(Invalid(format!("expected shapes [batch, heads, length, width], not {shapes:?}")));
        };
        let keys_fit = k.shape() == [batch, groups, keys, depth] && heads.is_multiple_of(groups);
        let values_fit = v.shape() == [batch, groups, keys, width];
        ensure!(keys_fit && values_fit, "queries, keys and values of shapes {shapes:?} do not fit together");
        if let Some(mask) = mask {
            ensure!(mask.shape() == [batch, heads, queries, keys], "the mask {mask} does not fit {shapes:?}");
            if mask.dtype != DType::Bool && mask.dtype != dtype {
                return Err(mixed_dtypes(dtype, mask.dtype));
            }
        }
        if let Some(lens) = key_len {
            ensure!(lens.dtype == DType::I64 && lens.shape() == [batch], "expected {batch} key lengths, not {lens}");
        }
        if let Some(key) = random_key {
            ensure!(*key == Spec::contiguous(DType::I64, &[2])?, "the random key must be i64[2], not {key}");
        }
        Ok(AttentionOutputs {
            result: heads_inside(dtype, &[batch, heads, queries, width])?,
            statistics: Spec::contiguous(self.precision.accumulator, &[batch, heads, queries, 2])?,
        })
    }

    /// The operations of one product over all pairs of a query and a key, for each feature.
    fn pair_flops(&self, q: &Spec, k: &Spec) -> f64 {
        let (queries, keys) = (q.shape()[2] as f64, k.shape()[2] as f64);
        let side = queries.min(keys);
        let pairs = match self.causal {
            None => queries * keys,
            Some(Causal::TopLeft) => queries * side - side * side / 2.0,
            Some(Causal::BottomRight) => keys * side - side * side / 2.0,
        };
        2.0 * pairs * (q.shape()[0] * q.shape()[1]) as f64
    }
}

fn heads_inside(dtype: DType, shape: &[usize]) -> Result<Spec, Invalid> {
    Ok(Spec::new(dtype, Layout::ordered(shape, &HEADS_INSIDE)?))
}

impl Primitive for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let count = self.inputs(0..).in_order().count();
        check_count(inputs, count..=count)?;
        Ok(self.check_inputs(self.inputs(inputs))?.in_order().collect())
    }

    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        let AttentionInputs { q, k, v, .. } = self.inputs(inputs);
        self.pair_flops(q, k) * (q.shape()[3] + v.shape()[3]) as f64
    }
}

/// The gradient of an [`Attention`], from [`AttentionGradInputs`] to [`AttentionGradOutputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionGrad {
    /// The forward op.
    pub attention: Attention,
}

/// The inputs of an [`AttentionGrad`], as [`AttentionGrad::inputs`] names them.
#[derive(Clone, Copy, Debug)]
pub struct AttentionGradInputs<T> {
    /// The gradient of the result, with any strides but no gaps along the last axis.
    pub gradient: T,
    /// What the forward op gave.
    pub outputs: AttentionOutputs<T>,
    /// What the forward op took.
    pub forward: AttentionInputs<T>,
}

impl<T> Operands<T> for AttentionGradInputs<T> {
    fn append_to(self, list: &mut OperandList<T>) {
        append(list, &mut [Some(self.gradient)]);
        self.outputs.append_to(list);
        self.forward.append_to(list);
    }
}

operands! {
    /// The outputs of an [`AttentionGrad`].
    pub struct AttentionGradOutputs {
        /// The gradient of the queries.
        dq,
        /// The gradient of the keys.
        dk,
        /// The gradient of the values.
        dv,
    }
}

impl AttentionGrad {
    /// Names the items that stand for the inputs.
    #[inline]
    pub fn inputs<T>(&self, items: impl IntoIterator<Item = T>) -> AttentionGradInputs<T> {
        let items = &mut items.into_iter();
        AttentionGradInputs {
            gradient: next(items),
            outputs: AttentionOutputs::of(&mut *items),
            forward: self.attention.inputs(items),
        }
    }
}

impl Primitive for AttentionGrad {
    fn name(&self) -> &'static str {
        "attention_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let count = self.inputs(0..).in_order().count();
        check_count(inputs, count..=count)?;
        let AttentionGradInputs { gradient, outputs, forward } = self.inputs(inputs);
        let expected = self.attention.check_inputs(forward)?;
        let outputs_fit = *outputs.result == expected.result && *outputs.statistics == expected.statistics;
        let gradient_fits = gradient.dtype == forward.q.dtype && gradient.shape() == outputs.result.shape();
        ensure!(outputs_fit && gradient_fits && has_contiguous_rows(gradient), "{inputs:?} do not fit together");

        let like = |x: &Spec| heads_inside(outputs.result.dtype, x.shape());
        let gradients = AttentionGradOutputs { dq: like(forward.q)?, dk: like(forward.k)?, dv: like(forward.v)? };
        Ok(gradients.in_order().collect())
    }

    /// The scores are found again, and the four other products are the gradient's own.
    fn flops(&self, inputs: &[Spec], _: &[Spec]) -> f64 {
        let AttentionInputs { q, k, v, .. } = self.inputs(inputs).forward;
        self.attention.pair_flops(q, k) * (3 * q.shape()[3] + 2 * v.shape()[3]) as f64
    }
}

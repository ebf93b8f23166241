//! The norms whose statistics come from one sample: layer, RMS, group and instance norm.

use sintered_ir::op::{Norm, NormInputs, NormOutputs};
use sintered_ir::{AxisSet, Number};

use crate::dispatch::try_apply_named;
use crate::error::{InOp, OrPanic, require};
use crate::tensor::sizes;
use crate::{Result, Shape, Tensor};

impl Tensor {
    /// Gives mean 0 and variance 1 over the last axes, which have `shape`, then scales by `weight` and shifts by
    /// `bias`. Both have that shape too. `eps` is added to the variance.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([[1.0f32, 5.0]]).layer_norm(2, None, None, 0.0).to_vec::<f32>(), [-1.0, 1.0]);
    /// ```
    #[track_caller]
    pub fn layer_norm(&self, shape: impl Shape, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Self {
        self.norm_rows(&shape.list(), [weight, bias], eps, true).in_op("layer_norm").or_panic()
    }

    /// Divides by the root of the mean square, plus `eps`, over the last axes, which have `shape`. Then it scales by
    /// `weight`, which has that shape too.
    #[track_caller]
    pub fn rms_norm(&self, shape: impl Shape, weight: Option<&Self>, eps: f64) -> Self {
        self.norm_rows(&shape.list(), [weight, None], eps, false).in_op("rms_norm").or_panic()
    }

    /// Splits the channels of `[batch, channels, ..]` into `groups`, and gives each group of each sample mean 0 and
    /// variance 1. Then it scales by `weight` and shifts by `bias`, which are `[channels]`.
    #[track_caller]
    pub fn group_norm(&self, groups: usize, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Self {
        self.norm_groups(groups, [weight, bias], eps).in_op("group_norm").or_panic()
    }

    /// [`group_norm`](Self::group_norm) with a group for each channel, which must hold more than one value.
    #[track_caller]
    pub fn instance_norm(&self, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Self {
        let shape = self.shape();
        let several = shape.iter().skip(2).any(|&size| size != 1);
        assert!(several, "instance_norm: expected [batch, channels, ..] with several values a channel, not {shape:?}");
        self.norm_groups(shape[1], [weight, bias], eps).in_op("instance_norm").or_panic()
    }

    fn norm_rows(&self, shape: &[i64], affine: [Option<&Self>; 2], eps: f64, centred: bool) -> Result<Self> {
        let (shape, input) = (sizes("norm", shape)?, self.shape());
        require!(!shape.is_empty(), "norm", "the normalised shape needs at least one axis");
        require!(input.ends_with(&shape), "norm", "the input of shape {input:?} does not end in {shape:?}");
        let (rows, width): (usize, usize) =
            (input[..input.len() - shape.len()].iter().product(), shape.iter().product());
        let norm = Norm { axes: AxisSet::from_iter([1]), eps: Number::F64(eps), centred };
        let matrix = self.try_reshape([rows, width])?.contiguous();
        matrix.normalised(norm, affine, &shape, &[width])?.try_reshape(input)
    }

    fn norm_groups(&self, groups: usize, affine: [Option<&Self>; 2], eps: f64) -> Result<Self> {
        let input = self.shape();
        require!(input.len() >= 2, "norm", "expected shape [batch, channels, ..], not {input:?}");
        let channels = input[1];
        require!(
            groups > 0 && channels.is_multiple_of(groups),
            "norm",
            "{groups} groups do not divide {channels} channels"
        );
        let is_one_value = self.numel() == groups && input[0] == 1;
        require!(!is_one_value, "norm", "a group needs more than one value, but {input:?} has {groups} groups");
        let norm = Norm { axes: AxisSet::from_iter([2, 3]), eps: Number::F64(eps), centred: true };
        let grouped = self.try_reshape([input[0], groups, channels / groups, input[2..].iter().product()])?;
        grouped.normalised(norm, affine, &[channels], &[1, groups, channels / groups, 1])?.try_reshape(input)
    }

    /// The weight and the bias must have the shape `given`, and meet this tensor with the shape `used`.
    fn normalised(&self, norm: Norm, affine: [Option<&Self>; 2], given: &[usize], used: &[usize]) -> Result<Self> {
        require!(!norm.eps.to_f64().is_nan(), "norm", "eps must be a number, not NaN");
        let operand = |name: &str, x: Option<&Self>, neutral: i32| {
            let Some(x) = x else { return Ok(self.new_full(used, neutral)) };
            require!(x.shape() == given, "norm", "the {name} has shape {:?}, not {given:?}", x.shape());
            x.contiguous().try_reshape(used)
        };
        let (weight, bias) = (operand("weight", affine[0], 1)?, operand("bias", affine[1], 0)?);
        let inputs = NormInputs { x: self, weight: &weight, bias: &bias };
        Ok(NormOutputs::of(try_apply_named("norm", norm, inputs)?).y)
    }
}

//! Convolution layers for one, two and three spatial axes, and transposed convolutions.

use super::Layer;
use super::weights::{WeightRng, with_shape_checked};
use crate::{ConvOptions, Module, PadMode, Param, PerAxis, Tensor};

/// The weight and bias of any convolution layer.
#[derive(Debug, Module)]
struct Filters {
    weight: Param,
    bias: Option<Param>,
    /// The name of the layer, for errors.
    name: &'static str,
    inputs: usize,
    outputs: usize,
    transposed: bool,
    /// `groups` changes the weight's shape, and draws it again from this. It is `None` once the user has supplied a
    /// parameter.
    #[module(skip)]
    rng: Option<WeightRng>,
}

impl Filters {
    #[track_caller]
    fn new(name: &'static str, [inputs, outputs]: [usize; 2], kernel: &[usize], transposed: bool) -> Self {
        assert!(!kernel.contains(&0), "{name}: the kernel must not be empty, but is {kernel:?}");
        let (rng, channels) = (WeightRng::reserve(), if transposed { [inputs, outputs] } else { [outputs, inputs] });
        let (weight, bias) = draw_weight_and_bias(&rng, &[&channels, kernel].concat(), outputs);
        Self { weight, bias: Some(bias), name, inputs, outputs, transposed, rng: Some(rng) }
    }

    #[track_caller]
    fn grouped(self, groups: usize) -> Self {
        let Self { name, inputs, outputs, .. } = self;
        assert!(
            groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "{name}: {groups} groups do not divide both {inputs} input and {outputs} output channels"
        );
        let Some(rng) = &self.rng else { panic!("{name}: set `groups` before `with_weight` and `with_bias`") };
        let mut shape = self.weight.shape();
        shape[1] = if self.transposed { outputs } else { inputs } / groups;
        let (weight, bias) = draw_weight_and_bias(rng, &shape, outputs);
        Self { weight, bias: self.bias.and(Some(bias)), ..self }
    }

    #[track_caller]
    fn positive<const N: usize>(&self, setting: &str, sizes: [usize; N]) -> [usize; N] {
        assert!(!sizes.contains(&0), "{}: the {setting} must be at least 1, but is {sizes:?}", self.name);
        sizes
    }
}

#[track_caller]
fn draw_weight_and_bias(rng: &WeightRng, shape: &[usize], outputs: usize) -> (Param, Param) {
    // The kernels can read a weight without repacking it if it is stored in the order height, width, second channel
    // axis, first channel axis. They treat a depth as part of the second channel axis.
    let order: &[usize] = match shape.len() {
        3 => &[2, 1, 0],
        4 => &[2, 3, 1, 0],
        _ => &[3, 4, 2, 1, 0],
    };
    let fan_in = shape[1..].iter().fold(1, |fan: usize, &size| fan.saturating_mul(size));
    (rng.uniform(0, shape, fan_in).stored_in_order(order), rng.uniform(1, &[outputs], fan_in))
}

/// Defines a layer for `$rank` spatial axes that calls the tensor method `$op`.
macro_rules! conv {
    ($(#[$doc:meta])* $name:ident, $rank:literal, $op:ident) => {
        conv!(@any $(#[$doc])* $name, $rank, $op, false, "`[outputs, inputs / groups, kernel..]`");

        impl $name {
            /// Pads so that the output has the input's size. See [`ConvOptions::same_padding`].
            #[must_use]
            #[inline]
            pub fn same_padding(self) -> Self {
                Self { options: self.options.same_padding(), causal: false, ..self }
            }
        }
    };
    ($(#[$doc:meta])* transposed $name:ident, $rank:literal, $op:ident) => {
        conv!(@any $(#[$doc])* $name, $rank, $op, true, "`[inputs, outputs / groups, kernel..]`");

        impl $name {
            /// The extra length at the end of each axis of the output. It must be less than the stride or the dilation.
            #[must_use]
            pub fn output_padding(self, padding: impl PerAxis<$rank>) -> Self {
                Self { options: self.options.output_padding(padding), ..self }
            }
        }
    };
    (@any $(#[$doc:meta])* $name:ident, $rank:literal, $op:ident, $transposed:literal, $weight:literal) => {
        #[doc = concat!("[`Tensor::", stringify!($op), "`] as a layer.")]
        ///
        #[doc = concat!("`weight` is ", $weight, " and `bias` is `[outputs]`.")]
        /// Both start uniform within `±1/√fan_in`. Sizes are one number for all axes, or one for each.
        ///
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $name {
            #[module(flatten)]
            filters: Filters,
            options: ConvOptions<$rank>,
            dilation: [usize; $rank],
            causal: bool,
        }

        impl $name {
            /// A layer with a bias, a stride of 1 and no padding.
            ///
            /// # Panics
            /// If a side of the kernel is 0.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: impl PerAxis<$rank>) -> Self {
                let filters = Filters::new(stringify!($name), [inputs, outputs], &kernel.sizes(), $transposed);
                Self { filters, options: ConvOptions::new(), dilation: [1; $rank], causal: false }
            }

            /// The step from one window to the next. It must be at least 1.
            #[must_use]
            #[track_caller]
            pub fn stride(self, stride: impl PerAxis<$rank>) -> Self {
                Self { options: self.options.stride(self.filters.positive("stride", stride.sizes())), ..self }
            }

            /// How many zeros are added on each side of the input. A transposed convolution instead crops its output by
/// that much.
            #[must_use]
            pub fn padding(self, padding: impl PerAxis<$rank>) -> Self {
                Self { options: self.options.padding(padding), causal: false, ..self }
            }

            /// The spacing between the kernel's elements. It must be at least 1.
            #[must_use]
            #[track_caller]
            pub fn dilation(self, dilation: impl PerAxis<$rank>) -> Self {
                let dilation = self.filters.positive("dilation", dilation.sizes());
                Self { options: self.options.dilation(dilation), dilation, ..self }
            }

            /// Splits the channels into independent groups. As many groups as inputs is a depthwise convolution.
            ///
            /// # Panics
            /// If `groups` does not divide both channel counts, or if it follows `with_weight` or `with_bias`.
            #[must_use]
            #[track_caller]
            #[inline]
            pub fn groups(self, groups: usize) -> Self {
                Self { filters: self.filters.grouped(groups), options: self.options.groups(groups), ..self }
            }

            /// Leaves the bias out, as is usual before batch norm.
            #[must_use]
            #[inline]
            pub fn without_bias(self) -> Self {
                Self { filters: Filters { bias: None, ..self.filters }, ..self }
            }

            /// Uses `weight`, which may be shared with another layer.
            ///
            /// # Panics
            /// If its shape differs from that of the layer's own.
            #[must_use]
            #[track_caller]
            #[inline]
            pub fn with_weight(self, weight: Param) -> Self {
                let weight = with_shape_checked(concat!(stringify!($name), "::with_weight"), weight, &self.weight().shape());
                Self { filters: Filters { weight, rng: None, ..self.filters }, ..self }
            }

            /// Uses `bias`, which may be shared with another layer.
            ///
            /// # Panics
            /// If its shape is not `[outputs]`.
            #[must_use]
            #[track_caller]
            #[inline]
            pub fn with_bias(self, bias: Param) -> Self {
                let bias = Some(with_shape_checked(concat!(stringify!($name), "::with_bias"), bias, &[self.filters.outputs]));
                Self { filters: Filters { bias, rng: None, ..self.filters }, ..self }
            }

            #[doc = concat!("The weight, ", $weight, ".")]
            #[inline]
            pub fn weight(&self) -> &Param {
                &self.filters.weight
            }

            /// The bias, `[outputs]`, if there is one.
            #[inline]
            pub fn bias(&self) -> Option<&Param> {
                self.filters.bias.as_ref()
            }
        }

        impl Layer for $name {
            #[inline]
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                let (weight, bias) = (self.weight().tensor(), self.bias().map(Param::tensor));
                if !self.causal {
                    return x.$op(&weight, bias.as_ref(), self.options);
                }
                let past = (weight.size(-1) - 1).saturating_mul(self.dilation[0]);
                x.pad([past, 0], PadMode::Constant(0.0)).$op(&weight, bias.as_ref(), self.options)
            }
        }
    };
}

conv!(
    /// It maps `[n, inputs, length]` to `[n, outputs, length']`.
    Conv1d, 1, conv1d
);
conv!(
    /// It maps `[n, inputs, h, w]` to `[n, outputs, h', w']`.
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let conv = Conv2d::new(3, 16, 3).stride(2).padding(1).without_bias();
    /// assert_eq!(conv.forward(&Tensor::ones([8, 3, 32, 32])).shape(), [8, 16, 16, 16]);
    /// ```
    Conv2d, 2, conv2d
);
conv!(
    /// It maps `[n, inputs, d, h, w]` to `[n, outputs, d', h', w']`.
    Conv3d, 3, conv3d
);
conv!(
    /// It maps `[n, inputs, length]` to `[n, outputs, length']`.
    transposed ConvTranspose1d, 1, conv_transpose1d
);
conv!(
    /// It maps `[n, inputs, h, w]` to `[n, outputs, h', w']`.
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let doubling = ConvTranspose2d::new(16, 3, 4).stride(2).padding(1);
    /// assert_eq!(doubling.forward(&Tensor::ones([8, 16, 7, 7])).shape(), [8, 3, 14, 14]);
    /// ```
    transposed ConvTranspose2d, 2, conv_transpose2d
);

impl Conv1d {
    /// Makes this a causal convolution, in which no output depends on a later input. It pads only the start, and
    /// replaces any other padding. With a stride of 1, the output is as long as the input.
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let conv = Conv1d::new(4, 8, 3).dilation(2).causal();
    /// assert_eq!(conv.forward(&Tensor::ones([1, 4, 50])).shape(), [1, 8, 50]);
    /// ```
    #[must_use]
    pub fn causal(self) -> Self {
        Self { causal: true, ..self.padding(0) }
    }
}

//! Pointwise ops, and the activation layers.

use sintered::prelude::*;

use super::Entry;
use crate::files::dtype;

pub const TABLES: &[&[Entry]] = &[UNARY, BINARY, OTHERS, LAYERS];

functions!(UNARY, |a| a[0], [
    abs ceil clipped_relu cos cosh erf exp expm1 floor gelu gelu_tanh hardsigmoid hardswish is_finite is_inf is_nan log
    log10 log1p log2 log_sigmoid logical_not mish pairwise_product reciprocal relu relu6 round rsqrt sigmoid sign silu
    sin sinh softplus sqrt square squared_clipped_relu tan tanh trunc
] ());

functions!(BINARY, |a| a[0], [
    div_floor div_trunc eq ge gt le logical_and logical_or logical_xor lt maximum minimum ne pow remainder
] (&a[1]));

functions! { OTHERS, |a|
    "add" => &a[0] + &a[1],
    "sub" => &a[0] - &a[1],
    "mul" => &a[0] * &a[1],
    "div" => &a[0] / &a[1],
    "neg" => -&a[0],
    "mul/scalar" => &a[0] * 3,
    "pow/scalar" => a[0].pow(a.number("exponent")),
    "cast" => a[0].cast(dtype(a.text("to"))),
    "clamp" => a[0].clamp(0, 1),
    "clamp_max" => a[0].clamp_max(1),
    "clamp_min" => a[0].clamp_min(0),
    "clamp_straight_through" => a[0].clamp_straight_through(0, 1),
    "fake_quantize" => a[0].fake_quantize(16),
    "elu" => a[0].elu(1.0),
    "glu" => a[0].glu(a.axis()),
    "hardtanh" => a[0].hardtanh(-1.0, 1.0),
    "leaky_relu" => a[0].leaky_relu(0.1),
    "softplus_with" => a[0].softplus_with(2.0, 10.0),
    "lerp" => a[0].lerp(&a[1], 0.25),
    "is_close" => a[0].is_close(&a[1], 0.25, 0.125),
    "allclose" => Tensor::new(a[0].allclose(&a[1], 0.25, 100.0)),
    "masked_fill" => a[0].masked_fill(&a[1], 2),
    "where_cond" => a[2].where_cond(&a[0], &a[1]),
}

layers! { LAYERS, |a|
    "ClippedRelu" => ClippedRelu,
    "Elu" => Elu::new(1.0),
    "Gelu" => Gelu::new(),
    "Glu" => Glu::new(a.axis() as isize),
    "Hardsigmoid" => Hardsigmoid,
    "Hardswish" => Hardswish,
    "Hardtanh" => Hardtanh::new(-1.0, 1.0),
    "LeakyRelu" => LeakyRelu::new(0.1),
    "LogSigmoid" => LogSigmoid,
    "Mish" => Mish,
    "PRelu" => PRelu::new(a.size("channels")),
    "Relu" => Relu,
    "Relu6" => Relu6,
    "Sigmoid" => Sigmoid,
    "Silu" => Silu,
    "Softplus" => Softplus::new(),
    "SquaredClippedRelu" => SquaredClippedRelu,
    "Tanh" => Tanh,
}

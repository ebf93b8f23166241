//! Arithmetic, comparisons, elementary functions and activations.

use sintered::{Operand, Tensor};

use crate::args::Args;

family! { |a|
    "add" => a.input() + times_alpha(a, "other"),
    "sub" => a.input() - times_alpha(a, "other"),
    "mul" => a.input() * a.tensor("other"),
    "div" => divide(a),
    "pow" => a.input().pow(a.tensor("exponent")),
    "remainder" => a.input().remainder(a.tensor("other")),
    "maximum" => a.input().maximum(a.tensor("other")),
    "minimum" => a.input().minimum(a.tensor("other")),
    "lt" => a.input().lt(a.tensor("other")),
    "le" => a.input().le(a.tensor("other")),
    "gt" => a.input().gt(a.tensor("other")),
    "ge" => a.input().ge(a.tensor("other")),
    "eq" => a.input().eq(a.tensor("other")),
    "ne" => a.input().ne(a.tensor("other")),
    "logical_and" => a.input().logical_and(a.tensor("other")),
    "logical_or" => a.input().logical_or(a.tensor("other")),
    "add.Scalar" => a.input() + a.number("other"),
    "sub.Scalar" => a.input() - a.number("other"),
    "mul.Scalar" => a.input() * a.number("other"),
    "div.Scalar" => a.input() / a.number("other"),
    "pow.Scalar" => a.input().pow(a.number("exponent")),
    "remainder.Scalar" => a.input().remainder(a.number("other")),
    "lt.Scalar" => a.input().lt(a.number("other")),
    "le.Scalar" => a.input().le(a.number("other")),
    "gt.Scalar" => a.input().gt(a.number("other")),
    "ge.Scalar" => a.input().ge(a.number("other")),
    "eq.Scalar" => a.input().eq(a.number("other")),
    "ne.Scalar" => a.input().ne(a.number("other")),
    "neg" => -a.input(),
    "abs" => a.input().abs(),
    "sign" => a.input().sign(),
    "floor" => a.input().floor(),
    "ceil" => a.input().ceil(),
    "round" => a.input().round(),
    "isnan" => a.input().is_nan(),
    "isinf" => a.input().is_inf(),
    "isfinite" => a.input().is_finite(),
    "exp" => a.input().exp(),
    "log" => a.input().log(),
    "log1p" => a.input().log1p(),
    "log2" => a.input().log2(),
    "sqrt" => a.input().sqrt(),
    "rsqrt" => a.input().rsqrt(),
    "reciprocal" => a.input().reciprocal(),
    "square" => a.input().square(),
    "expm1" => a.input().expm1(),
    "sin" => a.input().sin(),
    "cos" => a.input().cos(),
    "tanh" => a.input().tanh(),
    "erf" => a.input().erf(),
    "sigmoid" => a.input().sigmoid(),
    "logical_not" => a.input().logical_not(),
    "F.relu" => a.input().relu(),
    "F.relu6" => a.input().relu6(),
    "F.silu" => a.input().silu(),
    "F.mish" => a.input().mish(),
    "F.hardswish" => a.input().hardswish(),
    "F.hardsigmoid" => a.input().hardsigmoid(),
    "F.logsigmoid" => a.input().log_sigmoid(),
    "clamp" => clamp(a, |name| a.number(name)),
    "clamp.Tensor" => clamp(a, |name| a.tensor(name)),
    "where" => a.tensor("condition").where_cond(a.input(), a.tensor("other")),
    "masked_fill" => a.input().masked_fill(a.tensor("mask"), a.number("value")),
    "lerp" => a.input().lerp(a.tensor("end"), a.tensor("weight")),
    "lerp.Scalar" => a.input().lerp(a.tensor("end"), a.number("weight")),
    "F.hardtanh" => a.input().hardtanh(a.number("min_val"), a.number("max_val")),
    "F.leaky_relu" => a.input().leaky_relu(a.number("negative_slope")),
    "F.elu" => a.input().elu(a.number("alpha")),
    "F.gelu" => gelu(a),
    "F.softplus" => a.input().softplus_with(a.number("beta"), a.number("threshold")),
    "F.glu" => a.input().glu(a.int("dim")),
}

/// PyTorch's `alpha` is a product here, as a user would write it.
pub(super) fn times_alpha(a: &Args, name: &str) -> Tensor {
    if a.number("alpha") == 1.0 { a.tensor(name).clone() } else { a.tensor(name) * a.number("alpha") }
}

fn divide(a: &Args) -> Tensor {
    let (x, y) = (a.input(), a.tensor("other"));
    if a.is_null("rounding_mode") {
        return x / y;
    }
    if a.choice("rounding_mode", &[("floor", true), ("trunc", false)]) { x.div_floor(y) } else { x.div_trunc(y) }
}

fn clamp<B: Operand>(a: &Args, bound: impl Fn(&str) -> B) -> Tensor {
    match (a.is_null("min"), a.is_null("max")) {
        (false, false) => a.input().clamp(bound("min"), bound("max")),
        (false, true) => a.input().clamp_min(bound("min")),
        (true, false) => a.input().clamp_max(bound("max")),
        (true, true) => crate::args::inexpressible("min", None::<f64>),
    }
}

fn gelu(a: &Args) -> Tensor {
    if a.choice("approximate", &[("tanh", true), ("none", false)]) { a.input().gelu_tanh() } else { a.input().gelu() }
}

//! The scalar functions and casts as ONNX nodes.
//!
//! Most are one ONNX op. A function is written out as terms instead if ONNX has no op for it, if its op means something
//! else at the edges, or if ONNX Runtime's is inaccurate there. In those terms each instruction stands for ONNX's own
//! op, with ONNX's meaning: see [`native_op`].

use std::f64::consts::FRAC_2_SQRT_PI;

use sintered_ir::Kind;
use sintered_ir::expr::{self, Binary, Instr, Term, TermType, Unary};

use super::graph::{Attribute, OnnxGraph, OnnxValue};
use crate::DType;

/// A value and its dtype.
pub(super) type TypedValue<'a> = (&'a OnnxValue, DType);

/// 2⁶³, which as a constant beside integers becomes the largest of them.
const BEYOND_I64: f64 = -(i64::MIN as f64);

/// A function written out as terms, whose argument has a term for each operand.
type TermFn = for<'a> fn(&[Term<'a>]) -> Term<'a>;

/// The dtype in which the model holds values of `dtype`: `f32`, `f64`, `i64` or `bool`. Runtimes lack most kernels for
/// the others.
pub(super) fn computing_dtype(dtype: DType) -> DType {
    Kind::of(dtype).dtype()
}

/// The nodes for an instruction other than an input, with Sintered's meaning.
pub(super) fn lower(graph: &mut OnnxGraph, instr: Instr, operands: &[TypedValue<'_>]) -> OnnxValue {
    let dtype = operands.first().map(|operand| operand.1);
    let is_float = dtype.is_some_and(DType::is_float);
    let body: TermFn = match instr {
        Instr::Cast(_, to) => return convert(graph, operands[0].0, operands[0].1, to),
        Instr::Unary(Unary::Sign, _) if is_float => {
            |x| x[0].gt(0.0).cast(x[0].dtype()) - x[0].lt(0.0).cast(x[0].dtype())
        }
        Instr::Unary(Unary::Relu, _) if !is_float => |x| x[0].maximum(0.0),
        Instr::Unary(Unary::Trunc, _) if is_float => |x| x[0].gt(0.0).select(x[0].floor(), x[0].ceil()),
        // The runtime's own has an absolute error of 1e-7, so it is 0 below -17.
        Instr::Unary(Unary::Sigmoid, _) => |x| 1.0 / (1.0 + (-x[0]).exp()),
        Instr::Unary(Unary::Expm1, _) => |x| expm1(x[0]),
        Instr::Unary(Unary::Log1p, _) => |x| log1p(x[0]),
        Instr::Unary(Unary::Erf, _) if dtype == Some(DType::F64) => |x| erf(x[0]),
        Instr::Binary(Binary::Rem, ..) if is_float => |x| remainder(x[0], x[1]),
        Instr::Binary(Binary::DivFloor, ..) if is_float => |x| floor_divide(x[0], x[1]),
        Instr::Binary(Binary::Rem, ..) => |x| x[0].remainder(safe_divisor(x[1])),
        Instr::Binary(Binary::DivFloor, ..) => |x| floor_divide_integers(x[0], x[1]),
        Instr::Binary(Binary::Div, ..) if !is_float => |x| divide_integers(x[0], x[1]),
        Instr::Binary(Binary::Pow, ..) if !is_float => |x| power_of_integers(x[0], x[1]),
        _ => return native_op(graph, instr, operands),
    };
    emit_terms(graph, operands, body)
}

/// The value that storing `x` as `to` gives, in the computing dtype of `to`: floats round, and integers wrap.
pub(super) fn convert(graph: &mut OnnxGraph, x: &OnnxValue, from: DType, to: DType) -> OnnxValue {
    let x = if from.is_float() && to.is_integer() {
        emit_terms(graph, &[(x, from)], |x| saturated(x[0]))
    } else {
        graph.cast(x, from, computing_dtype(to))
    };
    let narrow = graph.cast(&x, computing_dtype(to), to);
    graph.cast(&narrow, to, computing_dtype(to))
}

/// ONNX counts a negative index from the end, but for us it is out of range. This replaces each by one that is too
/// large.
pub(super) fn without_negative_indexing(graph: &mut OnnxGraph, indices: &OnnxValue) -> OnnxValue {
    if let OnnxValue::Tensor { tensor, .. } = indices
        && tensor.to_vec::<i64>().iter().all(|&index| index >= 0)
    {
        return indices.clone();
    }
    emit_terms(graph, &[(indices, DType::I64)], |index| index[0].lt(0.0).select(BEYOND_I64, index[0]))
}

/// Adds a node for each instruction of `body`, with ONNX's meaning, and gives the result.
pub(super) fn emit_terms(graph: &mut OnnxGraph, operands: &[TypedValue<'_>], body: TermFn) -> OnnxValue {
    let mut types = Vec::new();
    for &(_, dtype) in operands {
        types.push(TermType { dtype, scalar: false });
    }
    let expr = expr::write(&types, |terms| vec![body(terms)]).expect("the terms suit their operands");
    let mut values: Vec<OnnxValue> = Vec::new();
    for (_, instr) in expr.vars() {
        let mut instr_operands = Vec::new();
        for var in instr.operands() {
            instr_operands.push((&values[var.index()], expr.kind(var).dtype()));
        }
        values.push(match instr {
            Instr::Input(input) => operands[input].0.clone(),
            _ => native_op(graph, instr, &instr_operands),
        });
    }
    let (result, _) = expr.outputs()[0];
    values[result.index()].clone()
}

/// ONNX's own op for an instruction. Its remainder of floats has the sign of the dividend, and a cast is undefined for
/// a float that no integer holds.
fn native_op(graph: &mut OnnxGraph, instr: Instr, operands: &[TypedValue<'_>]) -> OnnxValue {
    match (instr, operands) {
        (Instr::Const(number), _) => OnnxValue::Scalar(number),
        (Instr::Cast(_, to), &[(x, from)]) => graph.cast(x, from, to),
        (Instr::Unary(function, _), &[(x, dtype)]) => match unary_name(function, dtype) {
            Some(name) => graph.op(name, &[x]),
            None => x.clone(),
        },
        (Instr::Binary(function, ..), &[(a, dtype), (b, _)]) => binary(graph, function, a, b, dtype),
        (Instr::Select(..), &[(condition, _), (a, dtype), (b, _)]) => {
            // The runtime has no `Where` that chooses among `bool`s.
            let where_dtype = if dtype == DType::Bool { DType::I32 } else { dtype };
            let (a, b) = (graph.cast(a, dtype, where_dtype), graph.cast(b, dtype, where_dtype));
            let chosen = graph.op("Where", &[condition, &a, &b]);
            graph.cast(&chosen, where_dtype, dtype)
        }
        _ => unreachable!("{instr:?} does not have {} operands", operands.len()),
    }
}

/// `None` for a function that changes nothing.
fn unary_name(function: Unary, dtype: DType) -> Option<&'static str> {
    Some(match function {
        Unary::Detach => return None,
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc if dtype.is_integer() => return None,
        Unary::Neg => "Neg",
        Unary::Abs => "Abs",
        Unary::Sign => "Sign",
        Unary::Floor => "Floor",
        Unary::Ceil => "Ceil",
        Unary::Round => "Round",
        Unary::Relu => "Relu",
        Unary::Sqrt => "Sqrt",
        Unary::Exp => "Exp",
        Unary::Log => "Log",
        Unary::Sin => "Sin",
        Unary::Cos => "Cos",
        Unary::Tanh => "Tanh",
        Unary::Erf => "Erf",
        Unary::Trunc | Unary::Expm1 | Unary::Log1p | Unary::Sigmoid => unreachable!("{function:?} is written out"),
    })
}

/// ONNX's own op for a function of two values of `dtype`.
pub(super) fn binary(graph: &mut OnnxGraph, function: Binary, a: &OnnxValue, b: &OnnxValue, dtype: DType) -> OnnxValue {
    let name = match (function, dtype) {
        (Binary::Add | Binary::Max, DType::Bool) => "Or",
        (Binary::Mul | Binary::Min, DType::Bool) => "And",
        (Binary::Lt | Binary::Le, DType::Bool) => {
            let (a, b) = (graph.cast(a, dtype, DType::I64), graph.cast(b, dtype, DType::I64));
            return binary(graph, function, &a, &b, DType::I64);
        }
        (Binary::Ne, _) => {
            let equal = graph.op("Equal", &[a, b]);
            return graph.op("Not", &[&equal]);
        }
        (Binary::Rem, _) => return graph.op_with("Mod", &[a, b], &[("fmod", Attribute::int(dtype.is_float()))]),
        (Binary::Add, _) => "Add",
        (Binary::Sub, _) => "Sub",
        (Binary::Mul, _) => "Mul",
        (Binary::Div, _) => "Div",
        (Binary::Pow, _) => "Pow",
        (Binary::Max, _) => "Max",
        (Binary::Min, _) => "Min",
        (Binary::Lt, _) => "Less",
        (Binary::Le, _) => "LessOrEqual",
        (Binary::Eq, _) => "Equal",
        (Binary::DivFloor, _) => unreachable!("{function:?} is written out"),
    };
    graph.op(name, &[a, b])
}

/// Kahan's method: the logarithm of the rounded power says which argument that power is exact for.
fn expm1(x: Term<'_>) -> Term<'_> {
    let power = x.exp();
    let corrected = power.eq(1.0).select(x, (power - 1.0) * (x / power.log()));
    x.abs().lt(1.0).select(corrected, power - 1.0)
}

/// Kahan's method: the logarithm of the rounded sum, scaled by the share of `x` that the sum kept.
fn log1p(x: Term<'_>) -> Term<'_> {
    let sum = x + 1.0;
    (sum.eq(1.0) | sum.eq(f64::INFINITY)).select(x, sum.log() * (x / (sum - 1.0)))
}

/// The runtime has no `Erf` of `f64`. This is `2/√π · exp(-x²) · Σ x · (2x²)ⁿ / (2n + 1)!!`, whose terms have one sign.
/// From 6 on the result rounds to 1, and up to there 100 terms give every digit.
fn erf(x: Term<'_>) -> Term<'_> {
    let square = x * x;
    let factor = |n: i32| square * (2.0 / f64::from(2 * n + 1));
    let mut series = factor(100) + 1.0;
    for n in (1..100).rev() {
        series = series * factor(n) + 1.0;
    }
    x.abs().ge(6.0).select(x.sign(), x * FRAC_2_SQRT_PI * (-square).exp() * series)
}

/// Whether ONNX's remainder of floats, `rest`, lacks the sign of the divisor.
fn has_other_sign<'a>(rest: Term<'a>, divisor: Term<'a>) -> Term<'a> {
    (rest * divisor.sign()).lt(0.0)
}

fn remainder<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let rest = a.remainder(b);
    has_other_sign(rest, b).select(rest + b, rest)
}

/// Works from the exact remainder, since `a / b` itself may round up to an integer.
fn floor_divide<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let rest = a.remainder(b);
    b.eq(0.0).select(a / b, ((a - rest) / b).round() - has_other_sign(rest, b).cast(a.dtype()))
}

/// 1 in place of -1. Dividing the least integer by -1 ends the process of the runtime.
fn safe_divisor(b: Term<'_>) -> Term<'_> {
    b.eq(-1.0).select(1.0, b)
}

fn divide_integers<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    b.eq(-1.0).select(-a, a / safe_divisor(b))
}

fn floor_divide_integers<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let quotient = divide_integers(a, b);
    let was_rounded_up = (quotient * b).ne(a) & a.lt(0.0).ne(b.lt(0.0));
    quotient - was_rounded_up.cast(DType::I64)
}

/// Exponentiation by squaring. The runtime's `Pow` goes through `f64`, and so loses the last digits.
fn power_of_integers<'a>(base: Term<'a>, exponent: Term<'a>) -> Term<'a> {
    let factor = |square: Term<'a>, bits: Term<'a>| bits.remainder(2.0).eq(0.0).select(1.0, square);
    let (mut square, mut bits) = (base, exponent);
    let mut power = factor(square, bits);
    for _ in 1..i64::BITS {
        (square, bits) = (square * square, bits / 2.0);
        power = power * factor(square, bits);
    }
    (exponent.lt(0.0) & base.abs().ne(1.0)).select(0.0, power)
}

/// A float as an `i64`: the nearest one if it is beyond them all, and 0 for NaN.
fn saturated(x: Term<'_>) -> Term<'_> {
    let within = x.abs().lt(BEYOND_I64).select(x, 0.0).cast(DType::I64);
    x.ge(BEYOND_I64).select(BEYOND_I64, x.le(-BEYOND_I64).select(-BEYOND_I64, within))
}

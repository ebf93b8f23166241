//! The scalar functions and casts.
//!
//! Where ONNX has no op for one, or its op means something else at the edges, or ONNX Runtime's is inaccurate there, the
//! function is written out as terms. In those, each instruction stands for ONNX's own op: see [`plain`].

use std::f64::consts::FRAC_2_SQRT_PI;

use sintered_ir::expr::{self, Binary, Instr, Term, TermType, Unary};

use super::graph::{Attribute, Graph, Wire};
use super::lower::wide;
use crate::DType;

/// A wire, and the dtype that is on it.
pub(super) type Typed<'a> = (&'a Wire, DType);

/// 2⁶³, which as a constant beside integers becomes the largest of them.
const BEYOND_I64: f64 = -(i64::MIN as f64);

/// The nodes for an instruction other than an input, with Sintered's meaning.
pub(super) fn lower(graph: &mut Graph, instr: Instr, operands: &[Typed<'_>]) -> Wire {
    let dtype = operands.first().map(|operand| operand.1);
    let is_float = dtype.is_some_and(DType::is_float);
    let body: for<'a> fn(&[Term<'a>]) -> Term<'a> = match instr {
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
        _ => return plain(graph, instr, operands),
    };
    written_out(graph, operands, body)
}

/// The value that storing `x` as `to` gives, in the dtype of that one's kind: floats round, and integers wrap.
pub(super) fn convert(graph: &mut Graph, x: &Wire, from: DType, to: DType) -> Wire {
    let x = if from.is_float() && to.is_integer() {
        written_out(graph, &[(x, from)], |x| saturated(x[0]))
    } else {
        graph.cast(x, from, wide(to))
    };
    let narrow = graph.cast(&x, wide(to), to);
    graph.cast(&narrow, to, wide(to))
}

/// ONNX counts a negative index from the end. For us it is out of range, so it is made so there too.
pub(super) fn unwrapped_index(graph: &mut Graph, index: &Wire) -> Wire {
    if let Wire::Tensor(constant, _) = index
        && constant.to_vec::<i64>().iter().all(|&place| place >= 0)
    {
        return index.clone();
    }
    written_out(graph, &[(index, DType::I64)], |index| index[0].lt(0.0).select(BEYOND_I64, index[0]))
}

/// The nodes for terms whose instructions stand for ONNX's own ops.
pub(super) fn written_out(
    graph: &mut Graph,
    operands: &[Typed<'_>],
    body: for<'a> fn(&[Term<'a>]) -> Term<'a>,
) -> Wire {
    let types: Vec<_> = operands.iter().map(|&(_, dtype)| TermType { dtype, scalar: false }).collect();
    let expr = expr::write(&types, |terms| vec![body(terms)]).expect("the terms suit their operands");
    let mut wires: Vec<Wire> = Vec::new();
    for (_, instr) in expr.vars() {
        let read: Vec<_> = instr.operands().map(|var| (&wires[var.index()], expr.kind(var).dtype())).collect();
        let wire = if let Instr::Input(input) = instr { operands[input].0.clone() } else { plain(graph, instr, &read) };
        wires.push(wire);
    }
    wires.swap_remove(expr.outputs()[0].0.index())
}

/// ONNX's own op for an instruction. Its remainder of floats has the sign of the dividend, and a cast is undefined for
/// a float that no integer holds.
fn plain(graph: &mut Graph, instr: Instr, operands: &[Typed<'_>]) -> Wire {
    match (instr, operands) {
        (Instr::Const(number), _) => Wire::Number(number),
        (Instr::Cast(_, to), &[(x, from)]) => graph.cast(x, from, to),
        (Instr::Unary(function, _), &[(x, dtype)]) => match unary_name(function, dtype) {
            Some(name) => graph.op(name, &[x]),
            None => x.clone(),
        },
        (Instr::Binary(function, ..), &[(a, dtype), (b, _)]) => binary(graph, function, a, b, dtype),
        (Instr::Select(..), &[(condition, _), (a, dtype), (b, _)]) => {
            let between = if dtype == DType::Bool { DType::I32 } else { dtype };
            let [a, b] = [a, b].map(|x| graph.cast(x, dtype, between));
            let chosen = graph.op("Where", &[condition, &a, &b]);
            graph.cast(&chosen, between, dtype)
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

pub(super) fn binary(graph: &mut Graph, function: Binary, a: &Wire, b: &Wire, dtype: DType) -> Wire {
    let name = match (function, dtype) {
        (Binary::Add | Binary::Max, DType::Bool) => "Or",
        (Binary::Mul | Binary::Min, DType::Bool) => "And",
        (Binary::Lt | Binary::Le, DType::Bool) => {
            let [a, b] = [a, b].map(|x| graph.cast(x, dtype, DType::I64));
            return binary(graph, function, &a, &b, DType::I64);
        }
        (Binary::Ne, _) => {
            let equal = graph.op("Equal", &[a, b]);
            return graph.op("Not", &[&equal]);
        }
        (Binary::Rem, _) => return graph.with("Mod", &[a, b], vec![("fmod", Attribute::int(dtype.is_float()))]),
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
    let series = (1..100).rev().fold(factor(100) + 1.0, |sum, n| sum * factor(n) + 1.0);
    x.abs().ge(6.0).select(x.sign(), x * FRAC_2_SQRT_PI * (-square).exp() * series)
}

/// Whether ONNX's remainder of floats, `rest`, lacks the sign of the divisor.
fn opposes<'a>(rest: Term<'a>, divisor: Term<'a>) -> Term<'a> {
    (rest * divisor.sign()).lt(0.0)
}

fn remainder<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let rest = a.remainder(b);
    opposes(rest, b).select(rest + b, rest)
}

/// Works from the exact remainder, since `a / b` itself may round up to an integer.
fn floor_divide<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let rest = a.remainder(b);
    b.eq(0.0).select(a / b, ((a - rest) / b).round() - opposes(rest, b).cast(a.dtype()))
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

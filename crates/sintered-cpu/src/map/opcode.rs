//! The instructions of a map's bytecode, and what each does to a vector.

use sintered_ir::expr::{Binary, Unary};

/// `x` is the accumulator, and `a` and `b` are the instruction's cells. `bool`s are masks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub(super) enum Opcode {
    Nothing,
    Add,
    Sub,
    SubFrom,
    Mul,
    Div,
    DivInto,
    Max,
    MaxOf,
    Min,
    MinOf,
    /// `x >= a ? a : x`.
    Lower,
    Lt,
    Gt,
    Le,
    Ge,
    Eq,
    Ne,
    And,
    Or,
    Xor,
    Same,
    /// `!x & a`, `x & !a`, `!x | a` and `x | !a`.
    MaskLt,
    MaskGt,
    MaskLe,
    MaskGe,
    /// `x · a + b`, `x + a · b`, `b - x · a` and `x - a · b`.
    MulAdd,
    AddMul,
    MulSubFrom,
    SubMul,
    /// `Add`, `Mul`, `MulAdd` and `AddMul` where `a` is uniform, so that one load serves the whole strip.
    AddUniform,
    MulUniform,
    MulUniformAdd,
    AddMulUniform,
    /// `x ? a : b`, `a ? x : b` and `a ? b : x`.
    Select,
    KeepWhere,
    ReplaceWhere,
    Neg,
    Abs,
    Relu,
    Sqrt,
    MaskToFloat,
    FloatToMask,
    // The rest need many registers, or wider lanes, so they run in `run_out_of_line`.
    Sign,
    Floor,
    Ceil,
    Round,
    Trunc,
    RoundToF16,
    RoundToBf16,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Erf,
    DivFloor,
    DivFloorInto,
    Rem,
    RemOf,
    Pow,
    PowOf,
}

impl Opcode {
    pub fn unary(f: Unary) -> Self {
        match f {
            Unary::Neg => Self::Neg,
            Unary::Abs => Self::Abs,
            Unary::Sign => Self::Sign,
            Unary::Floor => Self::Floor,
            Unary::Ceil => Self::Ceil,
            Unary::Round => Self::Round,
            Unary::Trunc => Self::Trunc,
            Unary::Relu => Self::Relu,
            Unary::Sqrt => Self::Sqrt,
            Unary::Exp => Self::Exp,
            Unary::Expm1 => Self::Expm1,
            Unary::Log => Self::Log,
            Unary::Log1p => Self::Log1p,
            Unary::Sin => Self::Sin,
            Unary::Cos => Self::Cos,
            Unary::Tanh => Self::Tanh,
            Unary::Sigmoid => Self::Sigmoid,
            Unary::Erf => Self::Erf,
            Unary::Detach => unreachable!("detaching needs no instruction"),
        }
    }

    /// The opcodes for floats, with the accumulator as the first argument and as the second.
    pub fn binary(f: Binary) -> [Self; 2] {
        match f {
            Binary::Add => [Self::Add; 2],
            Binary::Sub => [Self::Sub, Self::SubFrom],
            Binary::Mul => [Self::Mul; 2],
            Binary::Div => [Self::Div, Self::DivInto],
            Binary::DivFloor => [Self::DivFloor, Self::DivFloorInto],
            Binary::Rem => [Self::Rem, Self::RemOf],
            Binary::Pow => [Self::Pow, Self::PowOf],
            Binary::Max => [Self::Max, Self::MaxOf],
            Binary::Min => [Self::Min, Self::MinOf],
            Binary::Lt => [Self::Lt, Self::Gt],
            Binary::Le => [Self::Le, Self::Ge],
            Binary::Eq => [Self::Eq; 2],
            Binary::Ne => [Self::Ne; 2],
        }
    }

    /// As [`Opcode::binary`], for masks.
    pub fn logical(f: Binary) -> [Self; 2] {
        match f {
            Binary::Add | Binary::Max => [Self::Or; 2],
            Binary::Mul | Binary::Min => [Self::And; 2],
            Binary::Lt => [Self::MaskLt, Self::MaskGt],
            Binary::Le => [Self::MaskLe, Self::MaskGe],
            Binary::Eq => [Self::Same; 2],
            Binary::Ne => [Self::Xor; 2],
            Binary::Sub | Binary::Div | Binary::DivFloor | Binary::Rem | Binary::Pow => {
                unreachable!("{f:?} takes no bool")
            }
        }
    }

    /// Roughly its time, in simple instructions.
    pub fn cost(self) -> usize {
        match self {
            Self::Div | Self::DivInto | Self::Sqrt | Self::RoundToF16 | Self::RoundToBf16 => 5,
            _ if self as u8 >= Self::DivFloor as u8 => 60,
            _ if self as u8 >= Self::Exp as u8 => 16,
            _ => 1,
        }
    }
}

/// Matches the opcodes that take an instruction or two. For each it calls the macro `$each` with a closure from the
/// accumulator, and the cells that are named by number or as `uniform`, to the new accumulator.
macro_rules! simple {
    ($s:ident, $opcode:expr, $each:ident, $other:pat => $otherwise:expr) => {
        match $opcode {
            Opcode::Nothing => {}
            Opcode::AddUniform => $each!(|x, a @ uniform| x + a),
            Opcode::MulUniform => $each!(|x, a @ uniform| x * a),
            Opcode::MulUniformAdd => $each!(|x, a @ uniform, b @ 1| x.mul_add(a, b)),
            Opcode::AddMulUniform => $each!(|x, a @ uniform, b @ 1| b.mul_add(a, x)),
            Opcode::Add => $each!(|x, a @ 0| x + a),
            Opcode::Sub => $each!(|x, a @ 0| x - a),
            Opcode::SubFrom => $each!(|x, a @ 0| a - x),
            Opcode::Mul => $each!(|x, a @ 0| x * a),
            Opcode::Div => $each!(|x, a @ 0| x / a),
            Opcode::DivInto => $each!(|x, a @ 0| a / x),
            Opcode::Max => $each!(|x, a @ 0| $crate::simd::math::maximum(x, a)),
            Opcode::MaxOf => $each!(|x, a @ 0| $crate::simd::math::maximum(a, x)),
            Opcode::MinOf => $each!(|x, a @ 0| $crate::simd::math::minimum(a, x)),
            Opcode::Min => $each!(|x, a @ 0| $crate::simd::math::minimum(x, a)),
            Opcode::Lower => $each!(|x, a @ 0| a.le(x).select(a, x)),
            Opcode::Lt => $each!(|x, a @ 0| x.lt(a)),
            Opcode::Gt => $each!(|x, a @ 0| a.lt(x)),
            Opcode::Le => $each!(|x, a @ 0| x.le(a)),
            Opcode::Ge => $each!(|x, a @ 0| a.le(x)),
            Opcode::Eq => $each!(|x, a @ 0| x.eq(a)),
            Opcode::Ne => $each!(|x, a @ 0| x.ne(a)),
            Opcode::And => $each!(|x, a @ 0| x.and(a)),
            Opcode::Or => $each!(|x, a @ 0| x.or(a)),
            Opcode::Xor => $each!(|x, a @ 0| x.xor(a)),
            Opcode::Same => $each!(|x, a @ 0| x.int_eq(a)),
            Opcode::MaskLt => $each!(|x, a @ 0| x.xor(a).and(a)),
            Opcode::MaskGt => $each!(|x, a @ 0| x.xor(a).and(x)),
            Opcode::MaskLe => $each!(|x, a @ 0| x.int_eq(a).or(a)),
            Opcode::MaskGe => $each!(|x, a @ 0| x.int_eq(a).or(x)),
            Opcode::MulAdd => $each!(|x, a @ 0, b @ 1| x.mul_add(a, b)),
            Opcode::AddMul => $each!(|x, a @ 0, b @ 1| a.mul_add(b, x)),
            Opcode::MulSubFrom => $each!(|x, a @ 0, b @ 1| x.neg_mul_add(a, b)),
            Opcode::SubMul => $each!(|x, a @ 0, b @ 1| a.neg_mul_add(b, x)),
            Opcode::Select => $each!(|x, a @ 0, b @ 1| x.select(a, b)),
            Opcode::KeepWhere => $each!(|x, a @ 0, b @ 1| a.select(x, b)),
            Opcode::ReplaceWhere => $each!(|x, a @ 0, b @ 1| a.select(b, x)),
            Opcode::Neg => $each!(|x| $crate::simd::math::neg($s, x)),
            Opcode::Abs => $each!(|x| $crate::simd::math::abs($s, x)),
            Opcode::Relu => $each!(|x| $s.zero().max(x)),
            Opcode::Sqrt => $each!(|x| x.sqrt()),
            Opcode::MaskToFloat => $each!(|x| x.and($s.splat(1.0))),
            Opcode::FloatToMask => $each!(|x| x.ne($s.zero())),
            $other => $otherwise,
        }
    };
}

/// As [`simple`], for the functions of the accumulator alone that take many instructions.
macro_rules! elementary {
    ($s:ident, $opcode:expr, $each:ident, $other:pat => $otherwise:expr) => {
        match $opcode {
            Opcode::Sign => {
                $each!(|x| $s.zero().lt(x).and($s.splat(1.0)).or(x.lt($s.zero()).and($s.splat(-1.0))))
            }
            Opcode::Floor => $each!(|x| x.floor()),
            Opcode::Ceil => $each!(|x| x.ceil()),
            Opcode::Round => $each!(|x| x.round()),
            Opcode::Trunc => $each!(|x| x.trunc()),
            Opcode::RoundToF16 => $each!(|x| $crate::simd::math::round_to_f16($s, x)),
            Opcode::RoundToBf16 => $each!(|x| $crate::simd::math::round_to_bf16($s, x)),
            Opcode::Exp => $each!(|x| $crate::simd::math::exp($s, x)),
            Opcode::Expm1 => $each!(|x| $crate::simd::math::expm1($s, x)),
            Opcode::Log => $each!(|x| $crate::simd::math::log($s, x)),
            Opcode::Log1p => $each!(|x| $crate::simd::math::log1p($s, x)),
            Opcode::Tanh => $each!(|x| $crate::simd::math::tanh($s, x)),
            Opcode::Sigmoid => $each!(|x| $crate::simd::math::sigmoid($s, x)),
            Opcode::Erf => $each!(|x| $crate::simd::math::erf($s, x)),
            $other => $otherwise,
        }
    };
}

pub(super) use {elementary, simple};

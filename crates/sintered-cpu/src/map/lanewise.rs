//! Loops that apply one function to each element of some dense arrays, for each dtype. The compiler vectorises them for
//! each instruction set. They take any byte but 0 for a true `bool`.

use half::f16;
use sintered_ir::DType::{self, BF16, Bool, F16, F32, F64, I32, I64, U8};
use sintered_ir::expr::{Binary, Unary};

use crate::simd::{Isa, MAX_LANES, Simd, math64};

/// The arrays of one call of a [`Loop`]. A function of fewer than four arguments ignores the last ones.
#[derive(Clone, Copy)]
pub(super) struct Arrays {
    pub out: *mut u8,
    pub arguments: [*const u8; 4],
    pub len: usize,
}

/// The arrays must have `len` aligned elements of the loop's types, and `out` must overlap none of the others.
pub(super) type Loop = unsafe fn(Isa, Arrays);

impl Arrays {
    pub fn unary(from: *const u8, out: *mut u8, len: usize) -> Self {
        Self { out, arguments: [from; 4], len }
    }

    #[inline(always)]
    unsafe fn get<T>(self, argument: usize, at: usize) -> T {
        // SAFETY: the caller promises an element of this type there.
        unsafe { self.arguments[argument].cast::<T>().add(at).read() }
    }

    #[inline(always)]
    unsafe fn set<T>(self, at: usize, value: T) {
        // SAFETY: the caller promises an element of this type there.
        unsafe { self.out.cast::<T>().add(at).write(value) }
    }
}

/// The [`Loop`] of an expression in up to four typed arguments. The expression's type is that of the results.
macro_rules! each {
    (|$a:ident: $A:ty $(, $b:ident: $B:ty $(, $c:ident: $C:ty $(, $d:ident: $D:ty)?)?)?| $body:expr) => {
        (|isa: Isa, arrays: Arrays| {
            with_simd!(isa, |s| s.enter(
                #[inline(always)]
                move || {
                    for at in 0..arrays.len {
                        // SAFETY: the caller of a `Loop` promises these elements.
                        unsafe {
                            let $a: $A = arrays.get(0, at);
                            $(let $b: $B = arrays.get(1, at); $(let $c: $C = arrays.get(2, at); $(let $d: $D = arrays.get(3, at);)?)?)?
                            arrays.set(at, $body);
                        }
                    }
                }
            ))
        }) as Loop
    };
}

/// As [`each`], for a fast form that may need fused multiply-add, and serves only where `covers` holds. The reference form
/// serves the other elements, and instruction sets that are not tuned. So no result depends on its neighbours.
macro_rules! fast_or_reference {
    (|$($x:ident @ $argument:literal),*: $T:ty => $R:ty| $fast:expr, covers: $covers:expr, reference: $reference:expr) => {{
        unsafe fn run<S: Simd>(s: S, arrays: Arrays) {
            let covers_all = S::TUNED && s.enter(#[inline(always)] move || {
                let mut covers_all = true;
                for at in 0..arrays.len {
                    // SAFETY: the caller of a `Loop` promises these elements.
                    unsafe {
                        $(let $x: $T = arrays.get($argument, at);)*
                        arrays.set::<$R>(at, $fast);
                        covers_all &= $covers;
                    }
                }
                covers_all
            });
            if covers_all {
                return;
            }
            for at in 0..arrays.len {
                // SAFETY: as above.
                unsafe {
                    $(let $x: $T = arrays.get($argument, at);)*
                    let is_done = S::TUNED & $covers;
                    if !is_done {
                        arrays.set::<$R>(at, $reference);
                    }
                }
            }
        }
        // SAFETY: the promise of the caller of a `Loop`.
        (|isa: Isa, arrays: Arrays| with_simd!(isa, |s| unsafe { run(s, arrays) })) as Loop
    }};
}

/// `None` if the function must be applied in a wider dtype.
pub(super) fn unary(f: Unary, dtype: DType) -> Option<Loop> {
    macro_rules! of_floats {
        ($T:ty, $otherwise:expr) => {
            match f {
                Unary::Neg => each!(|x: $T| -x),
                Unary::Abs => each!(|x: $T| x.abs()),
                Unary::Relu => each!(|x: $T| if x < 0.0 { 0.0 } else { x }),
                _ => return $otherwise,
            }
        };
    }
    macro_rules! of_integers {
        ($T:ty) => {
            match f {
                Unary::Neg => each!(|x: $T| x.wrapping_neg()),
                Unary::Abs => each!(|x: $T| x.wrapping_abs()),
                Unary::Sign => each!(|x: $T| x.signum()),
                Unary::Relu => each!(|x: $T| x.max(0)),
                _ => return None,
            }
        };
    }
    Some(match dtype {
        F64 => of_floats!(f64, unary_of_doubles(f)),
        F32 => of_floats!(f32, None),
        I64 => of_integers!(i64),
        I32 => of_integers!(i32),
        U8 if f == Unary::Neg => each!(|x: u8| x.wrapping_neg()),
        U8 if f == Unary::Sign => each!(|x: u8| x.min(1)),
        _ => return None,
    })
}

fn unary_of_doubles(f: Unary) -> Option<Loop> {
    macro_rules! elementary {
        ($function:ident, |$x:ident| $fast:expr, $covers:expr) => {
            fast_or_reference!(|$x @ 0: f64 => f64| $fast, covers: $covers, reference: Unary::$function.float()($x))
        };
    }
    Some(match f {
        Unary::Sign => each!(|x: f64| if x > 0.0 { 1.0 } else { 0.0 } - if x < 0.0 { 1f64 } else { 0.0 }),
        Unary::Floor => each!(|x: f64| x.floor()),
        Unary::Ceil => each!(|x: f64| x.ceil()),
        Unary::Round => each!(|x: f64| x.round_ties_even()),
        Unary::Trunc => each!(|x: f64| x.trunc()),
        Unary::Sqrt => each!(|x: f64| x.sqrt()),
        Unary::Exp => elementary!(Exp, |x| math64::exp(x), true),
        Unary::Expm1 => elementary!(Expm1, |x| math64::expm1(x), true),
        Unary::Log => elementary!(Log, |x| math64::log(x), true),
        Unary::Log1p => elementary!(Log1p, |x| math64::log1p(x), true),
        Unary::Sin => elementary!(Sin, |x| math64::sine(x, 0), x.abs() <= math64::SINE_RANGE),
        Unary::Cos => elementary!(Cos, |x| math64::sine(x, 1), x.abs() <= math64::SINE_RANGE),
        Unary::Tanh => elementary!(Tanh, |x| math64::tanh(x), true),
        Unary::Sigmoid => elementary!(Sigmoid, |x| math64::sigmoid(x), true),
        Unary::Erf => elementary!(Erf, |x| math64::erf(x), true),
        Unary::Neg | Unary::Abs | Unary::Relu | Unary::Detach => return None,
    })
}

/// `None` if the function must be applied in a wider dtype. Integer divisors must not be 0.
pub(super) fn binary(f: Binary, dtype: DType) -> Option<Loop> {
    macro_rules! comparison {
        ($T:ty) => {
            match f {
                Binary::Lt => each!(|a: $T, b: $T| u8::from(a < b)),
                Binary::Le => each!(|a: $T, b: $T| u8::from(a <= b)),
                Binary::Eq => each!(|a: $T, b: $T| u8::from(a == b)),
                Binary::Ne => each!(|a: $T, b: $T| u8::from(a != b)),
                _ => return None,
            }
        };
    }
    macro_rules! in_doubles {
        ($T:ty, $function:ident, |$a:ident, $b:ident| $fast:expr, $covers:expr) => {
            fast_or_reference!(
                |$a @ 0, $b @ 1: $T => $T| { let ($a, $b) = (f64::from($a), f64::from($b)); $fast as $T },
                covers: { let ($a, $b) = (f64::from($a), f64::from($b)); $covers },
                reference: Binary::$function.float()($a.into(), $b.into()) as $T
            )
        };
    }
    macro_rules! of_floats {
        ($T:ty, $pow:path) => {
            match f {
                Binary::Add => each!(|a: $T, b: $T| a + b),
                Binary::Sub => each!(|a: $T, b: $T| a - b),
                Binary::Mul => each!(|a: $T, b: $T| a * b),
                Binary::Div => each!(|a: $T, b: $T| a / b),
                Binary::Max => each!(|a: $T, b: $T| if (a >= b) | a.is_nan() { a } else { b }),
                Binary::Min => each!(|a: $T, b: $T| if (a <= b) | a.is_nan() { a } else { b }),
                Binary::Pow => in_doubles!($T, Pow, |a, b| $pow(a, b), a.is_finite() & b.is_finite()),
                Binary::DivFloor => {
                    in_doubles!($T, DivFloor, |a, b| math64::floor_division(a, b)[0], math64::divides_exactly(a, b))
                }
                Binary::Rem => {
                    in_doubles!($T, Rem, |a, b| math64::floor_division(a, b)[1], math64::divides_exactly(a, b))
                }
                _ => comparison!($T),
            }
        };
    }
    macro_rules! of_integers {
        ($T:ty) => {
            match f {
                Binary::Add => each!(|a: $T, b: $T| a.wrapping_add(b)),
                Binary::Sub => each!(|a: $T, b: $T| a.wrapping_sub(b)),
                Binary::Mul => each!(|a: $T, b: $T| a.wrapping_mul(b)),
                Binary::Max => each!(|a: $T, b: $T| a.max(b)),
                Binary::Min => each!(|a: $T, b: $T| a.min(b)),
                _ => comparison!($T),
            }
        };
    }
    // Floats hold integers of this size exactly, and round no quotient of them to an integer.
    macro_rules! division {
        ($function:ident, |$a:ident, $b:ident| $fast:expr) => {
            fast_or_reference!(
                |$a @ 0, $b @ 1: i64 => i64| { let ($a, $b) = ($a as f64, $b as f64); to_integer($fast) },
                covers: ($a.unsigned_abs() | $b.unsigned_abs()) < 1 << 51,
                reference: Binary::$function.integer()($a, $b)
            )
        };
    }
    Some(match (dtype, f) {
        (F64, _) => of_floats!(f64, math64::pow),
        (F32, _) => of_floats!(f32, math64::rough_pow),
        (I64, Binary::Div) => division!(Div, |a, b| a / b),
        (I64, Binary::DivFloor) => division!(DivFloor, |a, b| (a / b).floor()),
        (I64, Binary::Rem) => division!(Rem, |a, b| (a / b).floor().mul_add(-b, a)),
        (I64, Binary::Pow) => each!(|a: i64, b: i64| Binary::Pow.integer()(a, b)),
        (I64, _) => of_integers!(i64),
        (I32, _) => of_integers!(i32),
        (U8, _) => of_integers!(u8),
        (Bool, Binary::Add | Binary::Max) => each!(|a: u8, b: u8| (a | b).min(1)),
        (Bool, Binary::Mul | Binary::Min) => each!(|a: u8, b: u8| a.min(b).min(1)),
        (Bool, Binary::Lt) => each!(|a: u8, b: u8| u8::from((a == 0) & (b != 0))),
        (Bool, Binary::Le) => each!(|a: u8, b: u8| u8::from((a == 0) | (b != 0))),
        (Bool, Binary::Eq) => each!(|a: u8, b: u8| u8::from((a == 0) == (b == 0))),
        (Bool, Binary::Ne) => each!(|a: u8, b: u8| u8::from((a == 0) != (b == 0))),
        _ => return None,
    })
}

/// The second argument where the first, a `bool`, is true, and the third elsewhere.
pub(super) fn select(dtype: DType) -> Loop {
    // Given a choice between two loads, the compiler may choose an address instead, and then makes no vectors.
    macro_rules! by_mask {
        ($T:ty) => {
            each!(|condition: u8, yes: $T, no: $T| no ^ ((yes ^ no) & <$T>::from(condition != 0).wrapping_neg()))
        };
    }
    match dtype.size() {
        1 => by_mask!(u8),
        4 => by_mask!(u32),
        8 => by_mask!(u64),
        _ => unreachable!("{dtype} values are held as f32"),
    }
}

/// The third argument where the first two compare so, and the fourth elsewhere. All are `f64`.
pub(super) fn select_where(f: Binary) -> Option<Loop> {
    Some(match f {
        Binary::Lt => each!(|a: f64, b: f64, yes: f64, no: f64| if a < b { yes } else { no }),
        Binary::Le => each!(|a: f64, b: f64, yes: f64, no: f64| if a <= b { yes } else { no }),
        Binary::Eq => each!(|a: f64, b: f64, yes: f64, no: f64| if a == b { yes } else { no }),
        Binary::Ne => each!(|a: f64, b: f64, yes: f64, no: f64| if a != b { yes } else { no }),
        _ => return None,
    })
}

/// `x as i64`, which the compiler does not vectorise.
#[inline(always)]
fn to_integer(x: f64) -> i64 {
    const LIMIT: f64 = -(i64::MIN as f64);
    let small = if x.abs() < LIMIT { x } else { 0.0 };
    // SAFETY: it is finite, and within the range of the result.
    let y = unsafe { small.to_int_unchecked() };
    let y = if x >= LIMIT { i64::MAX } else { y };
    if x <= -LIMIT { i64::MIN } else { y }
}

const I32_LIMIT: f32 = -(i32::MIN as f32);

/// `x as i32`, if that does not saturate.
#[inline(always)]
fn to_small_integer(x: f32) -> i32 {
    let small = if x.abs() < I32_LIMIT { x } else { 0.0 };
    // SAFETY: it is finite, and within the range of the result.
    unsafe { small.to_int_unchecked() }
}

/// The bits of the nearest `bf16`, with ties to even.
#[inline(always)]
fn to_bf16(x: f32) -> u16 {
    const QUIET: u32 = 1 << 22;
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    (if x.is_nan() { bits | QUIET } else { rounded } >> 16) as u16
}

/// Converts as `Number::cast` does. `None` if the two need a dtype between them.
pub(super) fn cast(from: DType, to: DType) -> Option<Loop> {
    Some(match (from, to) {
        (BF16, F32) => each!(|x: u16| u32::from(x) << 16),
        (F32, BF16) => each!(|x: f32| to_bf16(x)),
        // SAFETY: the promise of the caller of a `Loop`.
        (F16, F32) => |isa, arrays| with_simd!(isa, |s| unsafe { widen_f16(s, arrays) }),
        // SAFETY: as above.
        (F32, F16) => |isa, arrays| with_simd!(isa, |s| unsafe { narrow_to_f16(s, arrays) }),
        (F32, F64) => each!(|x: f32| f64::from(x)),
        (F64, F32) => each!(|x: f64| x as f32),
        (F32, I64) => each!(|x: f32| to_integer(x.into())),
        (F64, I64) => each!(|x: f64| to_integer(x)),
        (I64, F32) => each!(|x: i64| x as f32),
        (I64, F64) => each!(|x: i64| x as f64),
        (I32, F32) => each!(|x: i32| x as f32),
        (U8, F32) => each!(|x: u8| f32::from(x)),
        (Bool, F32) => each!(|x: u8| if x != 0 { 1f32 } else { 0.0 }),
        (Bool, F64) => each!(|x: u8| if x != 0 { 1f64 } else { 0.0 }),
        (Bool, I64) => each!(|x: u8| i64::from(x != 0)),
        (F32, I32) => {
            fast_or_reference!(|x @ 0: f32 => i32| to_small_integer(x), covers: x.abs() < I32_LIMIT, reference: x as i64 as i32)
        }
        (I32, F64) => each!(|x: i32| f64::from(x)),
        (I32, I64) => each!(|x: i32| i64::from(x)),
        (U8, I64) => each!(|x: u8| i64::from(x)),
        (I64, I32) => each!(|x: i64| x as i32),
        (I64, U8) => each!(|x: i64| x as u8),
        (F32, Bool) => each!(|x: f32| u8::from(x != 0.0)),
        (F64, Bool) => each!(|x: f64| u8::from(x != 0.0)),
        (I64, Bool) => each!(|x: i64| u8::from(x != 0)),
        (I32, Bool) => each!(|x: i32| u8::from(x != 0)),
        (U8, Bool) | (Bool, U8) => each!(|x: u8| u8::from(x != 0)),
        _ => return None,
    })
}

/// Converts from `f64` or `i64` to a dtype of that kind.
///
/// # Safety
/// As for a [`Loop`].
pub(super) unsafe fn convert(isa: Isa, [from, to]: [DType; 2], Arrays { out, arguments: [start, ..], len }: Arrays) {
    const STAGED: usize = 256;
    // SAFETY: the caller's promise, and each piece fits the staging buffer.
    unsafe {
        if from == to {
            return start.copy_to_nonoverlapping(out, len * to.size());
        }
        if let Some(direct) = cast(from, to) {
            return direct(isa, Arrays::unary(start, out, len));
        }
        let mut staging = [0f32; STAGED];
        for first in (0..len).step_by(STAGED) {
            let (staged, len) = (staging.as_mut_ptr().cast(), STAGED.min(len - first));
            convert(isa, [from, F32], Arrays::unary(start.add(first * from.size()), staged, len));
            convert(isa, [F32, to], Arrays::unary(staged, out.add(first * to.size()), len));
        }
    }
}

/// Turns `bool`s into masks of 32 bits.
pub(super) fn bool_to_mask() -> Loop {
    each!(|x: u8| u32::from(x != 0).wrapping_neg())
}

unsafe fn widen_f16<S: Simd>(s: S, Arrays { out, arguments: [from, ..], len }: Arrays) {
    // SAFETY: the promise of the caller of a `Loop`.
    let (from, out) = unsafe {
        (std::slice::from_raw_parts(from.cast::<f16>(), len), std::slice::from_raw_parts_mut(out.cast(), len))
    };
    s.enter(
        #[inline(always)]
        || {
            let whole = len - len % S::LANES;
            for (from, out) in from.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
                s.store(out, s.load_f16(from));
            }
            if whole < len {
                let mut last = [f16::ZERO; MAX_LANES];
                last[..len - whole].copy_from_slice(&from[whole..]);
                s.store_partial(&mut out[whole..], s.load_f16(&last));
            }
        },
    );
}

unsafe fn narrow_to_f16<S: Simd>(s: S, Arrays { out, arguments: [from, ..], len }: Arrays) {
    // SAFETY: the promise of the caller of a `Loop`.
    let (from, out) = unsafe {
        (std::slice::from_raw_parts(from.cast::<f32>(), len), std::slice::from_raw_parts_mut(out.cast(), len))
    };
    s.enter(
        #[inline(always)]
        || {
            let whole = len - len % S::LANES;
            for (from, out) in from.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
                s.store_f16(out, s.load(from));
            }
            if whole < len {
                let mut last = [f16::ZERO; MAX_LANES];
                s.store_f16(&mut last, s.load_partial(&from[whole..]));
                out[whole..].copy_from_slice(&last[..len - whole]);
            }
        },
    );
}

//! How a uniform value of any dtype is held: as an `f64` or, for integers and `bool`s, as the bits of an `i64`
//! in one.

use sintered_ir::{Kind, Number};

#[inline]
fn hold_integer(x: i64) -> f64 {
    f64::from_bits(x.cast_unsigned())
}

#[inline]
fn held_integer(x: f64) -> i64 {
    x.to_bits().cast_signed()
}

#[inline]
pub(super) fn to_held(number: Number) -> f64 {
    if number.kind().is_float() { number.to_f64() } else { hold_integer(number.to_i64()) }
}

#[inline]
pub(super) fn from_held(held: f64, kind: Kind) -> Number {
    if kind.is_float() { Number::F64(held) } else { Number::I64(held_integer(held)) }.cast(kind.dtype())
}

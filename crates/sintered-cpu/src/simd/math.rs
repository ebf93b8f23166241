//! Elementary functions on vectors. The polynomials are minimax fits on the ranges named beside them, and the map
//! kernel's tests hold each function to the error stated here. Results below the smallest normal float may be 0.
//!
//! Arguments are reduced by the method of Cody and Waite (1980, "Software Manual for the Elementary Functions"): the
//! constant that is subtracted comes in short parts, whose products are exact.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LOG2_E};

use super::vector::{Splat, Vector};

const SIGN: u32 = 1 << 31;
/// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// `ln 2` in two parts. The first is short, so that its products with exponents are exact.
const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];

/// Horner's rule, highest power first. As a macro it leaves the compiler no loop to unroll in each kernel.
macro_rules! polynomial {
    ($s:ident, $x:expr, [$first:expr $(, $coefficient:expr)* $(,)?]) => {{
        let x = $x;
        $s.splat($first)$(.mul_add(x, $s.splat($coefficient)))*
    }};
}

#[inline(always)]
pub(crate) fn abs<S: Splat>(s: S, x: S::V) -> S::V {
    x.and(s.bits(!SIGN))
}

#[inline(always)]
pub(crate) fn neg<S: Splat>(s: S, x: S::V) -> S::V {
    x.xor(s.bits(SIGN))
}

/// `y`, which has the sign of `x` unless it is zero, with that sign at zero too.
#[inline(always)]
fn signed_as<S: Splat>(s: S, y: S::V, x: S::V) -> S::V {
    y.or(x.and(s.bits(SIGN)))
}

/// The larger of each pair; NaN wins, and `a` wins a tie between zeros.
#[inline(always)]
pub(crate) fn maximum<V: Vector>(a: V, b: V) -> V {
    b.max(a).or(b.ne(b))
}

/// The smaller of each pair; NaN wins, and `a` wins a tie between zeros.
#[inline(always)]
pub(crate) fn minimum<V: Vector>(a: V, b: V) -> V {
    b.min(a).or(b.ne(b))
}

/// The nearest `bf16`, with ties to even.
#[inline(always)]
pub(crate) fn round_to_bf16<S: Splat>(s: S, x: S::V) -> S::V {
    const LAST_BIT: u32 = 1 << 16;
    // A set mask is -1.
    let is_odd = x.and(s.bits(LAST_BIT)).int_eq(s.bits(LAST_BIT));
    let rounded = x.int_add(s.bits(LAST_BIT / 2 - 1)).int_sub(is_odd);
    x.ne(x).select(s.splat(f32::NAN), rounded).and(s.bits(!(LAST_BIT - 1)))
}

/// The nearest `f16`, with ties to even.
#[inline(always)]
pub(crate) fn round_to_f16<S: Splat>(s: S, x: S::V) -> S::V {
    let size = s.splat(65536.0).min(abs(s, x));
    // Adding a number that is 13 bits larger rounds off the 13 bits that an `f16` lacks.
    let power = size.and(s.splat(f32::INFINITY)).max(s.splat(half::f16::MIN_POSITIVE.to_f32_const()));
    let rounder = power * s.splat(8192.0);
    let rounded = size + rounder - rounder;
    let overflows = s.splat(half::f16::MAX.to_f32_const()).lt(rounded);
    signed_as(s, overflows.select(s.splat(f32::INFINITY), rounded), x)
}

/// Splits `eˣ` into `(1 + q) · scale`, to be doubled where `x > 0`. That keeps `scale` finite up to the overflow of the
/// result itself. Returns `q`, `scale` and the mask of `x > 0`.
#[inline(always)]
fn exp_parts<S: Splat>(s: S, x: S::V) -> (S::V, S::V, S::V) {
    let x = s.splat(-88.0).max(s.splat(89.0).min(x));
    let biased = x.mul_add(s.splat(LOG2_E), s.splat(ROUNDER + 127.0));
    let n = biased - s.splat(ROUNDER + 127.0);
    let r = n.neg_mul_add(s.splat(LN_2[1]), n.neg_mul_add(s.splat(LN_2[0]), x));
    // (eʳ - 1 - r) / r², for |r| ≤ ln 2 / 2.
    let tail = polynomial!(s, r, [1.394_620_5e-3, 8.366_455e-3, 4.166_628_8e-2, 1.666_654_5e-1, 0.5]);
    let positive = s.zero().lt(x);
    (tail.mul_add(r * r, r), biased.int_add(positive).int_to_exponent(), positive)
}

/// `eˣ`, within 2 ulp.
#[inline(always)]
pub(crate) fn exp<S: Splat>(s: S, x: S::V) -> S::V {
    let (q, scale, doubled) = exp_parts(s, x);
    let y = q.mul_add(scale, scale);
    y + y.and(doubled)
}

/// `eˣ - 1`, within 3 ulp.
#[inline(always)]
pub(crate) fn expm1<S: Splat>(s: S, x: S::V) -> S::V {
    let (q, scale, doubled) = exp_parts(s, x);
    let y = q.mul_add(scale, scale - doubled.select(s.splat(0.5), s.splat(1.0)));
    signed_as(s, y + y.and(doubled), x)
}

/// The natural logarithm, within 2 ulp.
#[inline(always)]
pub(crate) fn log<S: Splat>(s: S, x: S::V) -> S::V {
    // x = 2ⁿ · (1 + f), with 1 + f between √½ and √2.
    let exponent = x.int_sub(s.splat(FRAC_1_SQRT_2)).exponent_to_int();
    let (n, f) = (exponent.int_to_float(), x.int_sub(exponent.int_to_exponent()) - s.splat(1.0));
    // (log(1 + f) - f) / f².
    #[rustfmt::skip]
    let tail = polynomial!(s, f, [
        -7.865_377_5e-2, 1.287_917_3e-1, -1.312_531e-1, 1.418_142_5e-1, -1.662_496_9e-1, 2.000_228_2e-1,
        -2.500_079_6e-1, 3.333_331_6e-1, -0.5,
    ]);
    let y = n.mul_add(s.splat(LN_2[0]), tail.mul_add(f * f, n * s.splat(LN_2[1])) + f);
    let y = x.lt(s.splat(f32::INFINITY)).select(y, x).or(x.lt(s.zero()));
    x.eq(s.zero()).select(s.splat(f32::NEG_INFINITY), y)
}

/// `log(1 + x)`, within 3 ulp.
#[inline(always)]
pub(crate) fn log1p<S: Splat>(s: S, x: S::V) -> S::V {
    let sum = x + s.splat(1.0);
    // What rounding the sum lost, to first order. It is NaN where the sum is 0 or infinite.
    let lost = (x - (sum - s.splat(1.0))) / sum;
    signed_as(s, log(s, sum) + lost.and(lost.eq(lost)), x)
}

/// The hyperbolic tangent, within 4 ulp.
#[inline(always)]
pub(crate) fn tanh<S: Splat>(s: S, x: S::V) -> S::V {
    let size = s.splat(10.0).min(abs(s, x));
    // Half of e²ˣ - 1, since the argument is positive. At 0 the choice of a half makes no difference.
    let (q, scale, doubled) = exp_parts(s, size + size);
    let half = q.mul_add(scale, (scale - s.splat(0.5)).and(doubled));
    signed_as(s, half / (half + s.splat(1.0)), x)
}

/// `1 / (1 + e⁻ˣ)`, within 4 ulp.
#[inline(always)]
pub(crate) fn sigmoid<S: Splat>(s: S, x: S::V) -> S::V {
    s.splat(1.0) / (s.splat(1.0) + exp(s, neg(s, x)))
}

/// The error function, within 3 ulp.
#[inline(always)]
pub(crate) fn erf<S: Splat>(s: S, x: S::V) -> S::V {
    let size = s.splat(4.0).min(abs(s, x));
    // erf(x) / x in x², for x ≤ 1.
    #[rustfmt::skip]
    let near = size * polynomial!(s, size * size, [
        7.889_119e-5, -8.020_841e-4, 5.189_535e-3, -2.685_444_4e-2, 1.128_36e-1, -3.761_262_6e-1,
        std::f32::consts::FRAC_2_SQRT_PI,
    ]);
    // log₂(1 - erf x), for 1 ≤ x ≤ 4.
    #[rustfmt::skip]
    let octaves = polynomial!(s, size, [
        2.404_698_6e-4, -3.982_706_5e-3, 3.046_030_7e-2, -1.466_357_4e-1, -9.230_105e-1, -1.624_665_6, -8.228_865e-4,
    ]);
    let biased = octaves + s.splat(ROUNDER + 127.0);
    // 2ᶠ, for |f| ≤ 1/2. The power cannot overflow, so it needs fewer steps than `exp` takes.
    #[rustfmt::skip]
    let fraction = polynomial!(s, octaves - (biased - s.splat(ROUNDER + 127.0)), [
        1.326_472_4e-3, 9.671_513e-3, 5.550_733_6e-2, 2.402_224_2e-1, std::f32::consts::LN_2, 1.0,
    ]);
    let far = fraction.neg_mul_add(biased.int_to_exponent(), s.splat(1.0));
    signed_as(s, size.lt(s.splat(1.0)).select(near, far), x)
}

/// Up to this size, [`sine`] reduces its argument exactly.
pub(crate) const SINE_RANGE: f32 = 6000.0;

/// `sin(x + quarter_turns · π/2)`, within 3 ulp for `|x| ≤ SINE_RANGE`.
#[inline(always)]
pub(crate) fn sine<S: Splat>(s: S, x: S::V, quarter_turns: u32) -> S::V {
    let rounded = x.mul_add(s.splat(FRAC_2_PI), s.splat(ROUNDER));
    let (n, quadrant) = (rounded - s.splat(ROUNDER), rounded.int_add(s.bits(quarter_turns)));
    // π/2 in parts of 11 bits or fewer, so that the products are exact even without fused multiply-add.
    let mut r = x;
    for part in [1.570_312_5, 4.837_513e-4, 7.549_533_6e-8, 2.563_344e-12] {
        r = n.neg_mul_add(s.splat(part), r);
    }
    // Both in r², for |r| ≤ π/4.
    let square = r * r;
    let sin = polynomial!(s, square, [-1.951_380_8e-4, 8.332_159e-3, -1.666_665_5e-1]).mul_add(square * r, r);
    let cos = polynomial!(s, square, [2.443_225e-5, -1.388_731_6e-3, 4.166_664_6e-2, -0.5, 1.0]);
    let (odd, opposite) = (quadrant.and(s.bits(1)).int_eq(s.bits(1)), quadrant.and(s.bits(2)).int_eq(s.bits(2)));
    odd.select(cos, signed_as(s, sin, r)).xor(opposite.and(s.bits(SIGN)))
}

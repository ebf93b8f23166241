//! Elementary functions of `f64`, without branches or tables, so that the compiler vectorises a loop over any of them.
//!
//! They need fused multiply-add. The polynomials are Chebyshev fits on the ranges named beside them, and the map kernel's
//! tests hold each function to the error stated here. Results below the smallest normal float may be 0.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};

use super::Simd;

/// From here on, every float is an integer.
const TWO_TO_52: f64 = 4_503_599_627_370_496.0;
/// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
const ROUNDER: f64 = 1.5 * TWO_TO_52;
const MANTISSA_BITS: u32 = 52;
const EXPONENT_BIAS: u64 = 1023;
/// What rounding to `f64` takes from `ln 2`, and from 2/3.
const LN_2_REST: f64 = 2.3190468138462996e-17;
const TWO_THIRDS_REST: f64 = 3.700743415417188e-17;

/// A polynomial, highest power first, by Horner's rule in `x²` on its odd and its even terms. Those are independent, which
/// halves the time that the processor waits for results.
#[inline(always)]
fn polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    let (square, mut chains) = (x * x, [coefficients[0], coefficients[1]]);
    // The constant term comes last, so that the others are rounded at their own size.
    for at in 2..N - 1 {
        chains[at % 2] = chains[at % 2].mul_add(square, coefficients[at]);
    }
    chains[(N - 1) % 2].mul_add(x, chains[N % 2]).mul_add(x, coefficients[N - 1])
}

/// `2ⁿ`, for an integer `n` among the normal exponents.
#[inline(always)]
fn power_of_two(n: f64) -> f64 {
    f64::from_bits((n + ROUNDER).to_bits().wrapping_add(EXPONENT_BIAS) << MANTISSA_BITS)
}

/// Splits `x` into `(m + n) · ln 2 + r + tiny`, with `|r| ≤ ln 2 / 2`. Two powers of 2 stay finite beyond where `eˣ`
/// does. Returns `m`, `n`, `r` and `tiny`.
#[inline(always)]
fn split_octaves(x: f64) -> [f64; 4] {
    let x = x.clamp(-746.0, 710.0);
    let octaves = x.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    let half = octaves.mul_add(0.5, ROUNDER) - ROUNDER;
    [half, octaves - half, octaves.mul_add(-LN_2, x), octaves * -LN_2_REST]
}

/// `(eʳ - 1 - r) / r²`, for `|r| ≤ ln 2 / 2`.
#[inline(always)]
#[rustfmt::skip]
fn exp_tail(r: f64) -> f64 {
    polynomial(r, [
        2.09147553258932e-9, 2.5105312729622103e-8, 2.755727347871858e-7, 2.755725517000089e-6, 2.480158732567746e-5,
        1.984126987500228e-4, 1.3888888888883711e-3, 8.333333333326084e-3, 4.166666666666667e-2, 0.1666666666666667, 0.5,
    ])
}

/// Splits `eˣ` into `(1 + q) · 2ᵐ · 2ⁿ`. Returns `q`, `m` and `n`.
#[inline(always)]
fn exp_parts(x: f64) -> [f64; 3] {
    let [m, n, r, tiny] = split_octaves(x);
    let r = r + tiny;
    [exp_tail(r).mul_add(r * r, r), m, n]
}

/// `eˣ`, within 2 ulp.
#[inline(always)]
pub(crate) fn exp(x: f64) -> f64 {
    let [q, m, n] = exp_parts(x);
    q.mul_add(power_of_two(m), power_of_two(m)) * power_of_two(n)
}

/// [`exp`], or the standard library's on a set that may lack fused multiply-add.
#[inline(always)]
pub(crate) fn exp_on<S: Simd>(_: S, x: f64) -> f64 {
    if S::TUNED { exp(x) } else { x.exp() }
}

/// `eˣ - 1`, within 3 ulp.
#[inline(always)]
pub(crate) fn expm1(x: f64) -> f64 {
    let [q, m, n] = exp_parts(x);
    (q.mul_add(power_of_two(m), power_of_two(m) - power_of_two(-n)) * power_of_two(n)).copysign(x)
}

/// Splits a positive `x` into `2ⁿ · m`, with `m` between √½ and √2. Returns `n` and `m`.
#[inline(always)]
fn split_exponent(x: f64) -> [f64; 2] {
    let shifted = x.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let n = f64::from_bits((shifted >> MANTISSA_BITS) | TWO_TO_52.to_bits()) - (TWO_TO_52 + EXPONENT_BIAS as f64);
    [n, f64::from_bits((shifted & ((1 << MANTISSA_BITS) - 1)) + FRAC_1_SQRT_2.to_bits())]
}

/// With `s = (m - 1) / (m + 1)`, `log m = 2s + 2s³/3 + s⁵ · log_tail(s²)`, for `m` between √½ and √2.
#[inline(always)]
#[rustfmt::skip]
fn log_tail(square: f64) -> f64 {
    polynomial(square, [
        0.11724327060846747, 0.11706126464563398, 0.1333480879881234, 0.1538459488700718, 0.18181818336099848,
        0.22222222221652765, 0.2857142857142937, 0.4,
    ])
}

/// The natural logarithm, within 2 ulp.
#[inline(always)]
pub(crate) fn log(x: f64) -> f64 {
    let [n, m] = split_exponent(x);
    let (f, s) = (m - 1.0, (m - 1.0) / (m + 1.0));
    // 2s is f - s·f, which leaves the rounding of s in a small term.
    let beyond_first = s * s * log_tail(s * s).mul_add(s * s, 2.0 / 3.0);
    let y = n.mul_add(LN_2, s.mul_add(beyond_first - f, n * LN_2_REST) + f);
    let y = if x < f64::INFINITY { y } else { x };
    let y = if x < 0.0 { f64::NAN } else { y };
    if x == 0.0 { f64::NEG_INFINITY } else { y }
}

/// `log(1 + x)`, within 3 ulp.
#[inline(always)]
pub(crate) fn log1p(x: f64) -> f64 {
    let sum = x + 1.0;
    // What rounding the sum lost, to first order. It is NaN where the sum is 0 or infinite.
    let lost = (x - (sum - 1.0)) / sum;
    (log(sum) + if lost.is_nan() { 0.0 } else { lost }).copysign(x)
}

/// The hyperbolic tangent, within 4 ulp.
#[inline(always)]
pub(crate) fn tanh(x: f64) -> f64 {
    let growth = expm1(2.0 * x.abs().clamp(0.0, 20.0));
    (growth / (growth + 2.0)).copysign(x)
}

/// `1 / (1 + e⁻ˣ)`, within 4 ulp.
#[inline(always)]
pub(crate) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + exp(-x))
}

/// The error function, within 3 ulp.
#[inline(always)]
pub(crate) fn erf(x: f64) -> f64 {
    let size = x.abs().clamp(0.0, 6.0);
    // erf(x) / x in x², for x ≤ 1.
    #[rustfmt::skip]
    let near = size * polynomial(size * size, [
        -7.795898827002142e-10, 1.3720064546777686e-8, -1.6208483801871705e-7, 1.6447424703317362e-6,
        -1.492473690741966e-5, 1.2055294904839707e-4, -8.548325975389692e-4, 5.2239776071164225e-3,
        -2.686617064323777e-2, 0.11283791670945006, -0.37612638903183543, std::f64::consts::FRAC_2_SQRT_PI,
    ]);
    // (1 - erf x) · e^(x²) in (x - 3) / (x + 3), for 1 ≤ x ≤ 6.
    #[rustfmt::skip]
    let scaled_complement = polynomial((size - 3.0) / (size + 3.0), [
        1.2801900862962662e-6, 2.023603179641757e-6, -8.008021319412685e-6, -1.284889451252353e-5, 6.406182073530546e-5,
        4.525472635483354e-5, -5.970623517093284e-4, 7.077464443901538e-4, 4.269136347508256e-3, -2.4392499318273194e-2,
        7.166583719774874e-2, -0.15011593650078744, 0.24560380171233195, -0.32623356004303716, 0.17900115118138996,
    ]);
    let far = scaled_complement.mul_add(-exp(-size * size), 1.0);
    if size < 1.0 { near } else { far }.copysign(x)
}

/// Up to this size, [`sine`] reduces its argument accurately.
pub(crate) const SINE_RANGE: f64 = 1e9;

/// `sin(x + quarter_turns · π/2)`, within 3 ulp for `|x| ≤ SINE_RANGE`.
#[inline(always)]
pub(crate) fn sine(x: f64, quarter_turns: u64) -> f64 {
    let rounded = x.mul_add(FRAC_2_PI, ROUNDER);
    let (n, quadrant) = (rounded - ROUNDER, rounded.to_bits().wrapping_add(quarter_turns));
    // π/2 in three parts. Each is positive, which keeps the sign of a zero.
    let r = (-n).mul_add(FRAC_PI_2, x);
    let r = (-n).mul_add(1.082856673921914e-32, (-n).mul_add(6.123233995736765e-17, r));
    // Both in r², for |r| ≤ π/4.
    let square = r * r;
    #[rustfmt::skip]
    let sin_tail = polynomial(square, [
        1.5917848524808262e-10, -2.5051127944014188e-8, 2.755731608381636e-6, -1.9841269836722418e-4,
        8.333333333330925e-3, -0.16666666666666666,
    ]);
    #[rustfmt::skip]
    let cos = polynomial(square, [
        -1.1382456778061306e-11, 2.0876143827993133e-9, -2.7557317260008837e-7, 2.480158729874307e-5,
        -1.3888888888887382e-3, 4.1666666666666664e-2, -0.5, 1.0,
    ]);
    let y = if quadrant & 1 == 1 { cos } else { sin_tail.mul_add(square * r, r).copysign(r) };
    if quadrant & 2 == 2 { -y } else { y }
}

/// A sum and its rounding error, if `a` is zero or the larger (Dekker's Fast2Sum).
#[inline(always)]
fn exact_sum(a: f64, b: f64) -> [f64; 2] {
    [a + b, b - ((a + b) - a)]
}

/// A product and its rounding error.
#[inline(always)]
fn exact_product(a: f64, b: f64) -> [f64; 2] {
    [a * b, a.mul_add(b, -(a * b))]
}

/// The logarithm of a positive number as a sum of two floats, to about 64 bits.
#[inline(always)]
fn long_log(x: f64) -> [f64; 2] {
    let [n, m] = split_exponent(x);
    let divisor = m + 1.0;
    let s = (m - 1.0) / divisor;
    let s_rest = (s.mul_add(-divisor, m - 1.0) - s * (m - (divisor - 1.0))) / divisor;

    let [square, square_rest] = exact_product(s, s);
    let [cube, cube_rest] = exact_product(square, s);
    let [cubic, cubic_rest] = exact_product(cube, 2.0 / 3.0);
    let cubic_rest = cubic_rest + square_rest.mul_add(s, cube_rest) * (2.0 / 3.0) + cube * TWO_THIRDS_REST;
    let [octaves, octaves_rest] = exact_product(n, LN_2);

    let [sum, first_error] = exact_sum(octaves, 2.0 * s);
    let [sum, second_error] = exact_sum(sum, cubic);
    // The series has the slope 2 / (1 - s²).
    let from_s_rest = s_rest * polynomial(square, [2.0, 2.0, 2.0]);
    let rests = n.mul_add(LN_2_REST, octaves_rest) + first_error + second_error + cubic_rest + from_s_rest;
    exact_sum(sum, (cube * square).mul_add(log_tail(square), rests))
}

/// `e^(x + rest)` for a tiny `rest`, with hardly more error than its last rounding.
#[inline(always)]
fn long_exp(x: f64, rest: f64) -> f64 {
    let [m, n, r, tiny] = split_octaves(x);
    let [r, r_rest] = exact_sum(r, tiny + rest);
    let [linear, linear_rest] = exact_sum(1.0, r);
    (linear + exp_tail(r).mul_add(r * r, r_rest.mul_add(linear, linear_rest))) * power_of_two(m) * power_of_two(n)
}

/// `aᵇ` from `|a|ᵇ`, which need not be right where `a` or `b` is zero.
#[inline(always)]
fn signed_power(a: f64, b: f64, size: f64) -> f64 {
    let power_of_zero = if b > 0.0 { 0.0 } else { f64::INFINITY };
    let size = if a == 0.0 { power_of_zero } else { size };
    let is_integer = b.trunc() == b;
    let is_odd = is_integer & ((0.5 * b).trunc() != 0.5 * b);
    let y = if is_odd { size.copysign(a) } else { size };
    let y = if (a < 0.0) & !is_integer { f64::NAN } else { y };
    if b == 0.0 { 1.0 } else { y }
}

/// `aᵇ` of finite numbers, within 1 ulp. A power that a float can hold is exact.
#[inline(always)]
pub(crate) fn pow(a: f64, b: f64) -> f64 {
    let [log, log_rest] = long_log(a.abs());
    let [exponent, rest] = exact_product(b, log);
    let rest = if exponent.abs() < 750.0 { b.mul_add(log_rest, rest) } else { 0.0 };
    signed_power(a, b, long_exp(exponent, rest))
}

/// `aᵇ` of finite numbers, accurate enough to be rounded to `f32`.
#[inline(always)]
pub(crate) fn rough_pow(a: f64, b: f64) -> f64 {
    signed_power(a, b, exp(b * log(a.abs())))
}

/// Whether [`floor_division`] is exact.
#[inline(always)]
pub(crate) fn divides_exactly(a: f64, b: f64) -> bool {
    (a.abs() < 0.5 * TWO_TO_52 * b.abs()) & b.is_finite()
}

/// `a / b` rounded down, and the remainder, which has the sign of `b`.
#[inline(always)]
pub(crate) fn floor_division(a: f64, b: f64) -> [f64; 2] {
    // The quotient may have been rounded up to an integer. The sign of the exact remainder shows that too.
    let quotient = (a / b).trunc();
    let rest = quotient.mul_add(-b, a);
    let is_one_too_many = (rest != 0.0) & ((rest < 0.0) != (b < 0.0));
    let rest = if rest == 0.0 { rest.copysign(a) } else { rest };
    let [quotient, rest] = if is_one_too_many { [quotient - 1.0, rest + b] } else { [quotient, rest] };
    [quotient.copysign(a / b), rest]
}

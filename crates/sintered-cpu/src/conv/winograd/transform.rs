//! The transforms of Winograd's minimal filtering, with vectors along the channels.
//!
//! In one dimension, `y = Aᵀ(Gw ⊙ Bᵀx)` and `∂w = Gᵀ(A∂y ⊙ Bᵀx)`. `G` and `A` evaluate a polynomial at the
//! points below, `Bᵀ` holds the numerators of Lagrange's basis, and its denominators are folded into `G`. In two
//! dimensions each is applied down the columns and then along the rows.

use std::hint::black_box;

use super::accuracy::{AccuracyReport, EnergyMeter};
use super::tile::{MAX_POSITIONS, TileKind};
use crate::matmul::view::LINE;
use crate::simd::{Isa, Simd, Vector, prefetch, prefetch_for_write};

/// F(2, 3) has the points 0, ±1 and ∞, F(4, 3) has 0, ±`P`, ±`Q` and ∞, and F(4, 2) has those but for 0.
///
/// Nearly reciprocal points lose far less accuracy than 1 and 2, and these have powers that `f32` holds exactly.
const P: f32 = 0.6875;
const Q: f32 = 1.5;
const P2: f32 = P * P;
const Q2: f32 = Q * Q;
const DENOMINATORS: [f32; 3] = [P2 * Q2, 2.0 * P2 * (P2 - Q2), 2.0 * Q2 * (Q2 - P2)];
const STRIDED_DENOMINATORS: [f32; 2] = [2.0 * P * (P2 - Q2), 2.0 * Q * (Q2 - P2)];

#[derive(Clone, Copy)]
pub(super) enum Transform {
    /// `Bᵀ`
    Input,
    /// `G`
    Filter,
    /// `Aᵀ`, plus this bias.
    Output(*const f32),
    /// `A`
    OutputGradient,
    /// `Gᵀ`
    FilterGradient,
}

/// Where the channels of each element of a square start, row by row: at an address of the table plus an offset.
#[derive(Clone, Copy)]
pub(super) struct TilePointers<'a> {
    pub table: &'a [*const f32; MAX_POSITIONS],
    pub offset: usize,
    /// How far on the memory lies that will be read next. A square is more streams than a processor follows by itself.
    pub ahead: usize,
}

/// Transforms `len` channels. The two transforms that give results also check their accuracy.
///
/// # Safety
/// `len` must be at least a vector. The elements of `from` and any bias must be valid for reading `len` channels, and
/// those of `to` for writing them, and none may be both.
pub(super) unsafe fn apply(
    isa: Isa,
    tile: TileKind,
    transform: Transform,
    from: TilePointers,
    to: TilePointers,
    len: usize,
) -> AccuracyReport {
    macro_rules! with {
        ($line:ident, $from:literal, $to:literal, $results:literal, $bias:expr) => {
            with_simd!(isa, |s| s.enter(
                #[inline(always)]
                // SAFETY: the caller's promise.
                move || unsafe {
                    square::<_, $from, $to, $results>(
                        s,
                        #[inline(always)]
                        |x| $line(s, x),
                        from,
                        to,
                        len,
                        $bias,
                    )
                }
            ))
        };
    }
    match (tile, transform) {
        (TileKind::Two, Transform::Input) => with!(input_2, 4, 4, false, None),
        (TileKind::Two, Transform::Filter) => with!(filter_2, 3, 4, false, None),
        (TileKind::Two, Transform::Output(bias)) => with!(output_2, 4, 2, true, Some(bias)),
        (TileKind::Two, Transform::OutputGradient) => with!(output_gradient_2, 2, 4, false, None),
        (TileKind::Two, Transform::FilterGradient) => with!(filter_gradient_2, 4, 3, true, None),
        (TileKind::Four, Transform::Input) => with!(input_4, 6, 6, false, None),
        (TileKind::Four, Transform::Filter) => with!(filter_4, 3, 6, false, None),
        (TileKind::Four, Transform::Output(bias)) => with!(output_4, 6, 4, true, Some(bias)),
        (TileKind::Four, Transform::OutputGradient) => with!(output_gradient_4, 4, 6, false, None),
        (TileKind::Four, Transform::FilterGradient) => with!(filter_gradient_4, 6, 3, true, None),
        (TileKind::Strided, Transform::Input) => with!(input_strided, 9, 9, false, None),
        (TileKind::Strided, Transform::Output(bias)) => with!(output_strided, 9, 4, true, Some(bias)),
        (TileKind::StridedBack, Transform::Input) => with!(input_back, 5, 9, false, None),
        (TileKind::StridedBack, Transform::Output(bias)) => with!(output_back, 9, 8, true, Some(bias)),
        (_, Transform::Filter) => with!(filter_strided, 3, 6, false, None),
        (TileKind::Strided, Transform::OutputGradient) => with!(output_gradient_strided, 4, 9, false, None),
        (TileKind::Strided, Transform::FilterGradient) => with!(filter_gradient_strided, 6, 3, true, None),
        (TileKind::StridedBack, _) => unreachable!("this tile serves only the input gradient"),
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "rows and columns swap between the two passes")]
unsafe fn square<S: Simd, const FROM: usize, const TO: usize, const RESULTS: bool>(
    s: S,
    line: impl Fn([S::V; FROM]) -> [S::V; TO],
    from: TilePointers,
    to: TilePointers,
    len: usize,
    bias: Option<*const f32>,
) -> AccuracyReport {
    let mut meter = EnergyMeter::<S, TO>::new(s);
    for vector in 0..len.div_ceil(S::LANES) {
        // A last partial vector overlaps the one before.
        let at = (vector * S::LANES).min(len - S::LANES);
        // Left in sight, these sums would be made again for each element.
        let [from_at, to_at] = black_box([from.offset + at, to.offset + at]);
        if (vector * S::LANES).is_multiple_of(LINE) {
            for address in &from.table[..FROM * FROM] {
                prefetch(address.wrapping_add(from_at + from.ahead));
            }
            for address in &to.table[..TO * TO] {
                prefetch_for_write(address.wrapping_add(to_at + LINE));
            }
        }
        let mut half = [[s.zero(); FROM]; TO];
        for j in 0..FROM {
            let mut column = [s.zero(); FROM];
            for i in 0..FROM {
                // SAFETY: the caller's promise.
                column[i] = unsafe { s.read(from.table[i * FROM + j].wrapping_add(from_at)) };
                if RESULTS {
                    meter.add_product([i, j], FROM, column[i]);
                }
            }
            let column = line(column);
            for i in 0..TO {
                half[i][j] = column[i];
            }
        }
        for i in 0..TO {
            let row = line(half[i]);
            for j in 0..TO {
                // SAFETY: the caller's promise.
                unsafe {
                    let value = if let Some(bias) = bias { row[j] + s.read(bias.add(at)) } else { row[j] };
                    s.write(to.table[i * TO + j].wrapping_add(to_at).cast_mut(), value);
                }
                if RESULTS {
                    meter.add_result([i, j], row[j]);
                }
            }
        }
    }
    if RESULTS { meter.finish() } else { AccuracyReport::default() }
}

#[inline(always)]
fn input_2<S: Simd>(_: S, x: [S::V; 4]) -> [S::V; 4] {
    [x[0] - x[2], x[2] + x[1], x[2] - x[1], x[3] - x[1]]
}

#[inline(always)]
fn filter_2<S: Simd>(s: S, w: [S::V; 3]) -> [S::V; 4] {
    let [plus, minus] = pair(s, (w[0] + w[2]) * s.splat(0.5), w[1], 0.5);
    [w[0], plus, minus, w[2]]
}

#[inline(always)]
fn output_2<S: Simd>(_: S, m: [S::V; 4]) -> [S::V; 2] {
    [m[1] + m[2] + m[0], m[1] - m[2] + m[3]]
}

#[inline(always)]
fn output_gradient_2<S: Simd>(_: S, y: [S::V; 2]) -> [S::V; 4] {
    [y[0], y[0] + y[1], y[0] - y[1], y[1]]
}

#[inline(always)]
fn filter_gradient_2<S: Simd>(s: S, u: [S::V; 4]) -> [S::V; 3] {
    let sum = u[1] + u[2];
    [scaled(s, sum, 0.5, u[0]), (u[1] - u[2]) * s.splat(0.5), scaled(s, sum, 0.5, u[3])]
}

#[inline(always)]
fn input_4<S: Simd>(s: S, x: [S::V; 6]) -> [S::V; 6] {
    let p = pair(s, scaled(s, x[2], -Q2, x[4]), scaled(s, x[1], -Q2, x[3]), P);
    let q = pair(s, scaled(s, x[2], -P2, x[4]), scaled(s, x[1], -P2, x[3]), Q);
    let zero = scaled(s, x[0], P2 * Q2, scaled(s, x[2], -(P2 + Q2), x[4]));
    let infinity = scaled(s, x[1], P2 * Q2, scaled(s, x[3], -(P2 + Q2), x[5]));
    [zero, p[0], p[1], q[0], q[1], infinity]
}

#[inline(always)]
fn filter_4<S: Simd>(s: S, w: [S::V; 3]) -> [S::V; 6] {
    let [at_zero, at_p, at_q] = DENOMINATORS;
    let p = pair(s, scaled(s, w[2], P2 / at_p, w[0] * s.splat(1.0 / at_p)), w[1], P / at_p);
    let q = pair(s, scaled(s, w[2], Q2 / at_q, w[0] * s.splat(1.0 / at_q)), w[1], Q / at_q);
    [w[0] * s.splat(1.0 / at_zero), p[0], p[1], q[0], q[1], w[2]]
}

#[inline(always)]
fn output_4<S: Simd>(s: S, m: [S::V; 6]) -> [S::V; 4] {
    let (even, odd) = ([m[1] + m[2], m[3] + m[4]], [m[1] - m[2], m[3] - m[4]]);
    let cubic = scaled(s, odd[0], P2 * P, scaled(s, odd[1], Q2 * Q, m[5]));
    [even[0] + even[1] + m[0], blend(s, odd, P, Q), blend(s, even, P2, Q2), cubic]
}

#[inline(always)]
fn output_gradient_4<S: Simd>(s: S, y: [S::V; 4]) -> [S::V; 6] {
    let p = pair(s, scaled(s, y[2], P2, y[0]), scaled(s, y[3], P2, y[1]), P);
    let q = pair(s, scaled(s, y[2], Q2, y[0]), scaled(s, y[3], Q2, y[1]), Q);
    [y[0], p[0], p[1], q[0], q[1], y[3]]
}

#[inline(always)]
fn filter_gradient_4<S: Simd>(s: S, u: [S::V; 6]) -> [S::V; 3] {
    let [at_zero, at_p, at_q] = DENOMINATORS;
    let (even, odd) = ([u[1] + u[2], u[3] + u[4]], [u[1] - u[2], u[3] - u[4]]);
    let first = scaled(s, u[0], 1.0 / at_zero, blend(s, even, 1.0 / at_p, 1.0 / at_q));
    [first, blend(s, odd, P / at_p, Q / at_q), blend(s, even, P2 / at_p, Q2 / at_q) + u[5]]
}

/// `Bᵀ` of F(4, 2).
#[inline(always)]
fn input_outer<S: Simd>(s: S, x: [S::V; 5]) -> [S::V; 5] {
    let p = pair(s, scaled(s, x[1], -Q2, x[3]), scaled(s, x[0], -Q2, x[2]), P);
    let q = pair(s, scaled(s, x[1], -P2, x[3]), scaled(s, x[0], -P2, x[2]), Q);
    [p[0], p[1], q[0], q[1], scaled(s, x[0], P2 * Q2, scaled(s, x[2], -(P2 + Q2), x[4]))]
}

/// `Aᵀ` of F(4, 2), which is that of F(4, 3) without the point 0. Adding -0 changes nothing, so it costs nothing.
#[inline(always)]
fn output_outer<S: Simd>(s: S, m: [S::V; 9]) -> [S::V; 4] {
    output_4(s, [s.splat(-0.0), m[0], m[1], m[2], m[3], m[4]])
}

#[inline(always)]
fn input_strided<S: Simd>(s: S, x: [S::V; 9]) -> [S::V; 9] {
    let v = input_outer(s, [x[0], x[2], x[4], x[6], x[8]]);
    [v[0], v[1], v[2], v[3], v[4], x[1], x[3], x[5], x[7]]
}

#[inline(always)]
fn input_back<S: Simd>(s: S, x: [S::V; 5]) -> [S::V; 9] {
    let v = input_outer(s, x);
    [v[0], v[1], v[2], v[3], v[4], x[0], x[1], x[2], x[3]]
}

#[inline(always)]
fn filter_strided<S: Simd>(s: S, w: [S::V; 3]) -> [S::V; 6] {
    let [at_p, at_q] = STRIDED_DENOMINATORS;
    let p = pair(s, w[2] * s.splat(P / at_p), w[0], 1.0 / at_p);
    let q = pair(s, w[2] * s.splat(Q / at_q), w[0], 1.0 / at_q);
    [p[0], p[1], q[0], q[1], w[2], w[1]]
}

#[inline(always)]
fn output_strided<S: Simd>(s: S, m: [S::V; 9]) -> [S::V; 4] {
    let y = output_outer(s, m);
    [y[0] + m[5], y[1] + m[6], y[2] + m[7], y[3] + m[8]]
}

#[inline(always)]
fn output_back<S: Simd>(s: S, m: [S::V; 9]) -> [S::V; 8] {
    let y = output_outer(s, m);
    [m[5], y[0], m[6], y[1], m[7], y[2], m[8], y[3]]
}

#[inline(always)]
fn output_gradient_strided<S: Simd>(s: S, y: [S::V; 4]) -> [S::V; 9] {
    let z = output_gradient_4(s, y);
    [z[1], z[2], z[3], z[4], z[5], y[0], y[1], y[2], y[3]]
}

#[inline(always)]
fn filter_gradient_strided<S: Simd>(s: S, u: [S::V; 6]) -> [S::V; 3] {
    let [at_p, at_q] = STRIDED_DENOMINATORS;
    let (even, odd) = ([u[0] + u[1], u[2] + u[3]], [u[0] - u[1], u[2] - u[3]]);
    [blend(s, odd, 1.0 / at_p, 1.0 / at_q), u[5], blend(s, even, P / at_p, Q / at_q) + u[4]]
}

/// `x · factor + plus`
#[inline(always)]
fn scaled<S: Simd>(s: S, x: S::V, factor: f32, plus: S::V) -> S::V {
    x.mul_add(s.splat(factor), plus)
}

/// `even ± odd · factor`
#[inline(always)]
fn pair<S: Simd>(s: S, even: S::V, odd: S::V, factor: f32) -> [S::V; 2] {
    [odd.mul_add(s.splat(factor), even), odd.neg_mul_add(s.splat(factor), even)]
}

/// `x[0] · first + x[1] · second`
#[inline(always)]
fn blend<S: Simd>(s: S, x: [S::V; 2], first: f32, second: f32) -> S::V {
    scaled(s, x[1], second, x[0] * s.splat(first))
}

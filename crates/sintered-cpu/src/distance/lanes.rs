//! The few vector operations that distances need, for `f32` and for `f64`.

use bytemuck::Pod;

use crate::simd::{MAX_LANES, Simd, Vector};

pub(super) trait Float: Pod + Send + Sync {
    type Vector<S: Simd>: Copy;

    #[inline(always)]
    fn lanes<S: Simd>() -> usize {
        S::LANES * size_of::<f32>() / size_of::<Self>()
    }

    fn splat<S: Simd>(s: S, x: Self) -> Self::Vector<S>;
    fn load<S: Simd>(s: S, from: &[Self]) -> Self::Vector<S>;
    fn load_partial<S: Simd>(s: S, from: &[Self]) -> Self::Vector<S>;
    fn store_partial<S: Simd>(s: S, to: &mut [Self], v: Self::Vector<S>);
    fn add<S: Simd>(a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn sub<S: Simd>(a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn mul_add<S: Simd>(a: Self::Vector<S>, b: Self::Vector<S>, c: Self::Vector<S>) -> Self::Vector<S>;
    fn sqrt<S: Simd>(v: Self::Vector<S>) -> Self::Vector<S>;
    fn abs<S: Simd>(s: S, v: Self::Vector<S>) -> Self::Vector<S>;
    /// `v` times the sign of `of`, which is 0 for 0 and for NaN.
    fn times_sign<S: Simd>(s: S, v: Self::Vector<S>, of: Self::Vector<S>) -> Self::Vector<S>;
    /// Divides each of `x` by its divisor, or makes it 0 if that is 0.
    fn divide_unless_zero(x: &mut [Self], divisors: &[Self]);
}

macro_rules! divide_unless_zero {
    () => {
        #[inline(always)]
        fn divide_unless_zero(x: &mut [Self], divisors: &[Self]) {
            for (x, &divisor) in x.iter_mut().zip(divisors) {
                *x = if divisor == 0.0 { 0.0 } else { *x / divisor };
            }
        }
    };
}

impl Float for f32 {
    type Vector<S: Simd> = S::V;

    #[inline(always)]
    fn splat<S: Simd>(s: S, x: Self) -> S::V {
        s.splat(x)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, from: &[Self]) -> S::V {
        s.load(from)
    }

    #[inline(always)]
    fn load_partial<S: Simd>(s: S, from: &[Self]) -> S::V {
        if from.len() >= S::LANES { s.load(from) } else { s.load_partial(from) }
    }

    #[inline(always)]
    fn store_partial<S: Simd>(s: S, to: &mut [Self], v: S::V) {
        if to.len() >= S::LANES { s.store(to, v) } else { s.store_partial(to, v) }
    }

    #[inline(always)]
    fn add<S: Simd>(a: S::V, b: S::V) -> S::V {
        a + b
    }

    #[inline(always)]
    fn sub<S: Simd>(a: S::V, b: S::V) -> S::V {
        a - b
    }

    #[inline(always)]
    fn mul_add<S: Simd>(a: S::V, b: S::V, c: S::V) -> S::V {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn sqrt<S: Simd>(v: S::V) -> S::V {
        v.sqrt()
    }

    #[inline(always)]
    fn abs<S: Simd>(s: S, v: S::V) -> S::V {
        v.and(s.bits(u32::MAX >> 1))
    }

    #[inline(always)]
    fn times_sign<S: Simd>(s: S, v: S::V, of: S::V) -> S::V {
        s.zero().lt(<Self as Float>::abs(s, of)).select(v.xor(of.and(s.splat(-0.0))), s.zero())
    }

    divide_unless_zero!();
}

/// An array, whose first lanes fill one register of the set. The compiler makes each operation on them one instruction.
type Doubles = [f64; MAX_LANES / 2];

#[inline(always)]
fn lanewise<S: Simd>(lane: impl Fn(usize) -> f64) -> Doubles {
    let mut lanes = Doubles::default();
    for (index, value) in lanes[..f64::lanes::<S>()].iter_mut().enumerate() {
        *value = lane(index);
    }
    lanes
}

impl Float for f64 {
    type Vector<S: Simd> = Doubles;

    #[inline(always)]
    fn splat<S: Simd>(_: S, x: Self) -> Doubles {
        lanewise::<S>(|_| x)
    }

    #[inline(always)]
    fn load<S: Simd>(_: S, from: &[Self]) -> Doubles {
        let from = &from[..Self::lanes::<S>()];
        lanewise::<S>(|lane| from[lane])
    }

    #[inline(always)]
    fn load_partial<S: Simd>(_: S, from: &[Self]) -> Doubles {
        let mut lanes = Doubles::default();
        lanes[..from.len()].copy_from_slice(from);
        lanes
    }

    #[inline(always)]
    fn store_partial<S: Simd>(_: S, to: &mut [Self], v: Doubles) {
        let lanes = Self::lanes::<S>();
        if to.len() >= lanes { to[..lanes].copy_from_slice(&v[..lanes]) } else { to.copy_from_slice(&v[..to.len()]) }
    }

    #[inline(always)]
    fn add<S: Simd>(a: Doubles, b: Doubles) -> Doubles {
        lanewise::<S>(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn sub<S: Simd>(a: Doubles, b: Doubles) -> Doubles {
        lanewise::<S>(|lane| a[lane] - b[lane])
    }

    /// The fallback set has no fused instruction.
    #[inline(always)]
    fn mul_add<S: Simd>(a: Doubles, b: Doubles, c: Doubles) -> Doubles {
        lanewise::<S>(|lane| if S::TUNED { a[lane].mul_add(b[lane], c[lane]) } else { a[lane] * b[lane] + c[lane] })
    }

    #[inline(always)]
    fn sqrt<S: Simd>(v: Doubles) -> Doubles {
        lanewise::<S>(|lane| v[lane].sqrt())
    }

    #[inline(always)]
    fn abs<S: Simd>(_: S, v: Doubles) -> Doubles {
        lanewise::<S>(|lane| v[lane].abs())
    }

    #[inline(always)]
    fn times_sign<S: Simd>(_: S, v: Doubles, of: Doubles) -> Doubles {
        lanewise::<S>(|lane| if of[lane].abs() > 0.0 { v[lane] * 1f64.copysign(of[lane]) } else { 0.0 })
    }

    divide_unless_zero!();
}

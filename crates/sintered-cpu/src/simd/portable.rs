//! Vectors as plain arrays, for processors without a set of their own here.

use super::vector::{ConcreteVector, Simd, Splat, Vector};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable<const N: usize>;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Lanes<const N: usize>([f32; N]);

impl<const N: usize> Splat for Portable<N> {
    type V = Lanes<N>;

    #[inline(always)]
    fn splat(self, x: f32) -> Lanes<N> {
        Lanes([x; N])
    }
}

impl<const N: usize> Simd for Portable<N> {
    const LANES: usize = N;
    const REGISTERS: usize = if N == 16 { 32 } else { 16 };
    // On AArch64 this is only the fallback. Elsewhere it is the only set, or the one that tests tile like AVX-512.
    const TUNED: bool = N == 16 || !cfg!(target_arch = "aarch64");

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline]
    fn transpose(self, rows: &mut [Lanes<N>]) {
        for i in 0..N {
            for j in 0..i {
                (rows[i].0[j], rows[j].0[i]) = (rows[j].0[i], rows[i].0[j]);
            }
        }
    }
}

fn mask(set: bool) -> f32 {
    f32::from_bits(u32::from(set).wrapping_neg())
}

/// Defines each method by what it does to one lane.
macro_rules! by_lane {
    ($($name:ident($this:ident $(, $argument:ident)*) => $body:expr,)*) => {$(
        #[inline]
        fn $name(mut self $(, $argument: Self)*) -> Self {
            for lane in 0..N {
                let ($this, $($argument,)*) = (self.0[lane], $($argument.0[lane],)*);
                self.0[lane] = $body;
            }
            self
        }
    )*};
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<const N: usize> std::ops::$operator for Lanes<N> {
            type Output = Self;
            by_lane! { $method(a, b) => std::ops::$operator::$method(a, b), }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<const N: usize> ConcreteVector for Lanes<N> {
    #[inline]
    fn any(self) -> bool {
        self.0.iter().any(|lane| lane.to_bits() != 0)
    }
}

impl<const N: usize> Vector for Lanes<N> {
    by_lane! {
        mul_add(a, b, c) => a * b + c,
        neg_mul_add(a, b, c) => c - a * b,
        max(a, b) => if a > b { a } else { b },
        min(a, b) => if a < b { a } else { b },
        sqrt(a) => a.sqrt(),
        floor(a) => a.floor(),
        ceil(a) => a.ceil(),
        round(a) => a.round_ties_even(),
        trunc(a) => a.trunc(),
        lt(a, b) => mask(a < b),
        le(a, b) => mask(a <= b),
        eq(a, b) => mask(a == b),
        ne(a, b) => mask(a != b),
        select(set, yes, no) => if set.to_bits() != 0 { yes } else { no },
        and(a, b) => f32::from_bits(a.to_bits() & b.to_bits()),
        or(a, b) => f32::from_bits(a.to_bits() | b.to_bits()),
        xor(a, b) => f32::from_bits(a.to_bits() ^ b.to_bits()),
        int_add(a, b) => f32::from_bits(a.to_bits().wrapping_add(b.to_bits())),
        int_sub(a, b) => f32::from_bits(a.to_bits().wrapping_sub(b.to_bits())),
        int_eq(a, b) => mask(a.to_bits() == b.to_bits()),
        int_to_exponent(a) => f32::from_bits(a.to_bits() << 23),
        exponent_to_int(a) => f32::from_bits((a.to_bits() as i32 >> 23) as u32),
        int_to_float(a) => a.to_bits() as i32 as f32,
    }
}

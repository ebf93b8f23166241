//! The traits that kernels are written in: an instruction set, and its vectors.

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

/// No vector has more lanes than this.
pub(crate) const MAX_LANES: usize = 16;

/// What makes vectors. It is all that the elementary functions need, so the map's JIT can also record them.
pub(crate) trait Splat: Copy {
    type V: Vector;

    fn splat(self, x: f32) -> Self::V;

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat(0.0)
    }

    /// These bits in every lane.
    #[inline(always)]
    fn bits(self, bits: u32) -> Self::V {
        self.splat(f32::from_bits(bits))
    }
}

/// An instruction set that this processor has.
pub(crate) trait Simd: Splat<V: ConcreteVector> + Send + Sync + 'static {
    const LANES: usize;
    /// How many vectors fit in registers.
    const REGISTERS: usize;
    /// Whether kernels compile their unrolled variants for this set. The fallback set gets the general ones alone,
    /// which give the same bits, since few programs run it and every program waits for it to build.
    const TUNED: bool = true;

    /// Runs `f`, which must be `#[inline(always)]`, in a function compiled for this set.
    fn enter<R>(self, f: impl FnOnce() -> R) -> R;

    /// Transposes the square of the first `LANES` vectors.
    fn transpose(self, rows: &mut [Self::V]);

    /// # Safety
    /// `from` must be valid for reading `LANES` elements.
    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> Self::V {
        // SAFETY: a vector is `LANES` floats with no invalid bit patterns, and `self` proves that it may exist.
        unsafe { from.cast::<Self::V>().read_unaligned() }
    }

    /// # Safety
    /// `to` must be valid for writing `LANES` elements.
    #[inline(always)]
    unsafe fn write(self, to: *mut f32, v: Self::V) {
        // SAFETY: a vector is `LANES` floats.
        unsafe { to.cast::<Self::V>().write_unaligned(v) }
    }

    /// The first `LANES` elements. Panics if there are fewer.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::V {
        // SAFETY: the slice has just been cut to `LANES` elements.
        unsafe { self.read(from[..Self::LANES].as_ptr()) }
    }

    /// Writes the first `LANES` elements. Panics if there are fewer.
    #[inline(always)]
    fn store(self, to: &mut [f32], v: Self::V) {
        // SAFETY: the slice has just been cut to `LANES` elements.
        unsafe { self.write(to[..Self::LANES].as_mut_ptr(), v) }
    }

    /// Up to `LANES` elements, and zeros for those that `from` lacks.
    #[inline(always)]
    fn load_partial(self, from: &[f32]) -> Self::V {
        let mut lanes = [0.0; MAX_LANES];
        lanes[..Self::LANES].iter_mut().zip(from).for_each(|(lane, &x)| *lane = x);
        self.load(&lanes)
    }

    /// Writes as many lanes as `to` has room for.
    #[inline(always)]
    fn store_partial(self, to: &mut [f32], v: Self::V) {
        to.iter_mut().zip(&self.lanes(v)[..Self::LANES]).for_each(|(x, &lane)| *x = lane);
    }

    /// As [`Simd::load_partial`] of `len` elements, but a plain read if they fill the vector.
    ///
    /// # Safety
    /// `from` must be valid for reading `len` elements, or `LANES` if that is fewer.
    #[inline(always)]
    unsafe fn read_up_to(self, from: *const f32, len: usize) -> Self::V {
        // SAFETY: the caller's promise.
        unsafe {
            if len >= Self::LANES { self.read(from) } else { self.load_partial(std::slice::from_raw_parts(from, len)) }
        }
    }

    /// As [`Simd::store_partial`] to `len` elements, but a plain write if the vector fits.
    ///
    /// # Safety
    /// `to` must be valid for writing `len` elements, or `LANES` if that is fewer.
    #[inline(always)]
    unsafe fn write_up_to(self, to: *mut f32, len: usize, v: Self::V) {
        // SAFETY: the caller's promise.
        unsafe {
            if len >= Self::LANES {
                self.write(to, v);
            } else {
                self.store_partial(std::slice::from_raw_parts_mut(to, len), v);
            }
        }
    }

    /// The first `LANES` elements, widened. Panics if there are fewer.
    #[inline(always)]
    fn load_bf16(self, from: &[bf16]) -> Self::V {
        widened(self, from, |x| f32::from_bits(u32::from(x.to_bits()) << 16))
    }

    /// As [`Simd::load_bf16`].
    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> Self::V {
        let mut lanes = [0.0; MAX_LANES];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(&from[..Self::LANES], &mut lanes[..Self::LANES]);
        self.load(&lanes)
    }

    /// Rounds to the first `LANES` elements. Panics if there are fewer.
    #[inline(always)]
    fn store_f16(self, to: &mut [f16], v: Self::V) {
        half::slice::HalfFloatSliceExt::convert_from_f32_slice(&mut to[..Self::LANES], &self.lanes(v)[..Self::LANES]);
    }

    /// As [`Simd::load_bf16`].
    #[inline(always)]
    fn load_i8(self, from: &[i8]) -> Self::V {
        widened(self, from, f32::from)
    }

    /// A mask of the first `count` lanes.
    #[inline(always)]
    fn first(self, count: usize) -> Self::V {
        const INDEX: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        self.load(&INDEX).lt(self.splat(count.min(MAX_LANES) as f32))
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn lanes(self, v: Self::V) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, v);
        lanes
    }

    /// Combines the lanes pairwise: each of the lower half with its partner in the upper half, until one is left.
    #[inline(always)]
    fn reduce(self, v: Self::V, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = self.lanes(v);
        let mut half = Self::LANES / 2;
        while half > 0 {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
            half /= 2;
        }
        lanes[0]
    }

    /// The sum of the lanes.
    #[inline(always)]
    fn sum(self, v: Self::V) -> f32 {
        self.reduce(v, |a, b| a + b)
    }

    /// The largest of the lanes, none of which may be NaN.
    #[inline(always)]
    fn largest(self, v: Self::V) -> f32 {
        self.reduce(v, |a, b| if a > b { a } else { b })
    }
}

#[inline(always)]
fn widened<S: Simd, T: Copy>(s: S, from: &[T], widen: impl Fn(T) -> f32) -> S::V {
    let mut lanes = [0.0; MAX_LANES];
    lanes.iter_mut().zip(&from[..S::LANES]).for_each(|(lane, &x)| *lane = widen(x));
    s.load(&lanes)
}

/// Lanes of `f32`. A mask is a vector whose lanes have all bits set, or none.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self · b + c`, rounded once where the set can.
    fn mul_add(self, b: Self, c: Self) -> Self;
    /// `c - self · b`, likewise.
    fn neg_mul_add(self, b: Self, c: Self) -> Self;
    /// `self` if it is greater, else `other`. So a NaN in `other` is kept and one in `self` is not.
    fn max(self, other: Self) -> Self;
    /// `self` if it is less, else `other`.
    fn min(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    fn ceil(self) -> Self;
    /// Ties go to the even integer.
    fn round(self) -> Self;
    fn trunc(self) -> Self;

    fn lt(self, other: Self) -> Self;
    fn le(self, other: Self) -> Self;
    fn eq(self, other: Self) -> Self;
    /// Set where either is NaN, too.
    fn ne(self, other: Self) -> Self;
    /// For a mask: `yes` where it is set, else `no`.
    fn select(self, yes: Self, no: Self) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;

    // These treat the bits of a lane as an `i32`.
    fn int_add(self, other: Self) -> Self;
    fn int_sub(self, other: Self) -> Self;
    fn int_eq(self, other: Self) -> Self;
    /// Shifts by the 23 bits of a mantissa, which moves an integer into the exponent.
    fn int_to_exponent(self) -> Self;
    /// Shifts the other way, keeping the sign.
    fn exponent_to_int(self) -> Self;
    /// The nearest float to each integer.
    fn int_to_float(self) -> Self;
}

/// A vector whose lanes have values now, unlike the stand-ins that the map's JIT records.
pub(crate) trait ConcreteVector: Vector + Send + Sync {
    /// For a mask: whether any lane is set.
    fn any(self) -> bool;
}

/// Implements the operators and [`Vector`] for a wrapper of a register type, from one intrinsic expression for each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    (
        $vector:ident
        operators { $($operator:ident $method:ident => $intrinsic:ident,)* }
        any($mask:ident) => $any:expr,
        $($name:ident($this:ident $(, $argument:ident)*) => $body:expr,)*
    ) => {
        $(impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only where its instruction set was detected.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        })*

        impl $crate::simd::vector::ConcreteVector for $vector {
            #[inline(always)]
            fn any(self) -> bool {
                let $mask = self.0;
                // SAFETY: a vector exists only where its instruction set was detected.
                unsafe { $any }
            }
        }

        impl $crate::simd::vector::Vector for $vector {
            $(#[inline(always)]
            fn $name(self $(, $argument: Self)*) -> Self {
                let ($this, $($argument,)*) = (self.0, $($argument.0,)*);
                // SAFETY: a vector exists only where its instruction set was detected.
                Self(unsafe { $body })
            })*
        }
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;

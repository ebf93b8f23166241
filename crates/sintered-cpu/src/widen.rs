//! Widening numbers in a form that the compiler makes vector code of.

use half::{bf16, f16};

/// A value that converts to `A` exactly.
pub(crate) trait Widen<A>: Copy {
    fn widen(self) -> A;
}

impl<T: Copy> Widen<T> for T {
    #[inline(always)]
    fn widen(self) -> T {
        self
    }
}

impl Widen<f32> for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Widen<f32> for f16 {
    /// It only selects, so it becomes vector code, and it makes no subnormal `f32`, which would be flushed.
    #[inline(always)]
    fn widen(self) -> f32 {
        const EXPONENT_SHIFT: u32 = (127 - 15) << 23;
        let (sign, magnitude) = (u32::from(self.to_bits()) & 0x8000, u32::from(self.to_bits()) & 0x7FFF);
        let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
        let normal = (magnitude << 13) + if magnitude >= 0x7C00 { 2 * EXPONENT_SHIFT } else { EXPONENT_SHIFT };
        f32::from_bits(sign << 16 | if magnitude < 0x400 { subnormal } else { normal })
    }
}

macro_rules! widen_through_f32 {
    ($($float:ty),*) => {$(
        impl Widen<f64> for $float {
            #[inline(always)]
            fn widen(self) -> f64 {
                Widen::<f32>::widen(self).into()
            }
        }
    )*};
}

widen_through_f32!(f32, bf16, f16);

#[cfg(test)]
#[test]
fn every_f16_widens_exactly() {
    for half in (0..=u16::MAX).map(f16::from_bits) {
        let wide: f32 = half.widen();
        assert!(wide.to_bits() == half.to_f32().to_bits() || (wide.is_nan() && half.is_nan()), "{half}");
    }
}

//! Four lanes on AArch64.

use std::arch::aarch64::{
    vreinterpretq_f32_s32 as from_signed, vreinterpretq_f32_u32 as float, vreinterpretq_s32_f32 as signed,
    vreinterpretq_u32_f32 as int, *,
};

use super::vector::{Simd, Splat, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F32x4(float32x4_t);

impl Neon {
    /// NEON is part of every AArch64 target that has an operating system, so `enter` has nothing to enable.
    pub fn detect() -> Option<Self> {
        cfg!(target_feature = "neon").then_some(Self(()))
    }
}

impl Splat for Neon {
    type V = F32x4;

    #[inline(always)]
    fn splat(self, x: f32) -> F32x4 {
        // SAFETY: `self` proves NEON.
        F32x4(unsafe { vdupq_n_f32(x) })
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    #[inline]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [F32x4]) {
        let rows = &mut rows[..4];
        // SAFETY: `self` proves NEON.
        unsafe {
            let (ac, bd) = (vzipq_f32(rows[0].0, rows[2].0), vzipq_f32(rows[1].0, rows[3].0));
            let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
            rows.copy_from_slice(&[F32x4(low.0), F32x4(low.1), F32x4(high.0), F32x4(high.1)]);
        }
    }
}

intrinsics! {
    F32x4
    operators {
        Add add => vaddq_f32,
        Sub sub => vsubq_f32,
        Mul mul => vmulq_f32,
        Div div => vdivq_f32,
    }
    any(mask) => vmaxvq_u32(int(mask)) != 0,
    mul_add(a, b, c) => vfmaq_f32(c, a, b),
    neg_mul_add(a, b, c) => vfmsq_f32(c, a, b),
    max(a, b) => vbslq_f32(vcgtq_f32(a, b), a, b),
    min(a, b) => vbslq_f32(vcltq_f32(a, b), a, b),
    sqrt(a) => vsqrtq_f32(a),
    floor(a) => vrndmq_f32(a),
    ceil(a) => vrndpq_f32(a),
    round(a) => vrndnq_f32(a),
    trunc(a) => vrndq_f32(a),
    lt(a, b) => float(vcltq_f32(a, b)),
    le(a, b) => float(vcleq_f32(a, b)),
    eq(a, b) => float(vceqq_f32(a, b)),
    ne(a, b) => float(vmvnq_u32(vceqq_f32(a, b))),
    select(mask, yes, no) => vbslq_f32(int(mask), yes, no),
    and(a, b) => float(vandq_u32(int(a), int(b))),
    or(a, b) => float(vorrq_u32(int(a), int(b))),
    xor(a, b) => float(veorq_u32(int(a), int(b))),
    int_add(a, b) => float(vaddq_u32(int(a), int(b))),
    int_sub(a, b) => float(vsubq_u32(int(a), int(b))),
    int_eq(a, b) => float(vceqq_u32(int(a), int(b))),
    int_to_exponent(a) => float(vshlq_n_u32::<23>(int(a))),
    exponent_to_int(a) => from_signed(vshrq_n_s32::<23>(signed(a))),
    int_to_float(a) => vcvtq_f32_s32(signed(a)),
}

//! Floats of 8 bits, as the Open Compute Project and PyTorch define them. Every one is exactly an `f32`.

/// Each is named for its bits of exponent and of mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Float8 {
    /// It has no infinities, and is NaN when all bits but the sign are set.
    E4M3,
    /// The upper byte of an `f16`.
    E5M2,
    /// These two have no infinities, and their one NaN takes the place of negative zero.
    E4M3Fnuz,
    E5M2Fnuz,
    /// A power of two without a sign, used as a scale.
    E8M0,
}

impl Float8 {
    /// The value of each byte.
    pub fn values(self) -> [f32; 256] {
        std::array::from_fn(|byte| self.value(byte as u8))
    }

    fn value(self, byte: u8) -> f32 {
        match (self, byte) {
            (Self::E4M3, 0x7f | 0xff) | (Self::E4M3Fnuz | Self::E5M2Fnuz, 0x80) | (Self::E8M0, 0xff) => f32::NAN,
            (Self::E4M3, _) => finite(byte, 3, 7),
            (Self::E4M3Fnuz, _) => finite(byte, 3, 8),
            (Self::E5M2Fnuz, _) => finite(byte, 2, 16),
            (Self::E5M2, _) => half::f16::from_bits(u16::from(byte) << 8).to_f32(),
            // 2⁻¹²⁷ is subnormal as an `f32`.
            (Self::E8M0, 0) => f32::from_bits(1 << 22),
            (Self::E8M0, _) => f32::from_bits(u32::from(byte) << 23),
        }
    }
}

/// A sign, an exponent with this `bias`, and a mantissa, as in IEEE 754.
fn finite(byte: u8, mantissa_bits: i32, bias: i32) -> f32 {
    let (exponent, mantissa) = (i32::from(byte & 0x7f) >> mantissa_bits, byte & ((1 << mantissa_bits) - 1));
    let leading_one = if exponent == 0 { 0 } else { 1 << mantissa_bits };
    let unit = f32::from_bits(((127 + exponent.max(1) - bias - mantissa_bits) as u32) << 23);
    let magnitude = f32::from(leading_one + mantissa) * unit;
    if byte < 0x80 { magnitude } else { -magnitude }
}

//! The number formats of the ops that sum products.

use crate::{DType, Kind, Number};

/// The number formats of a sum of products.
///
/// The factors are stored as `output` or, already rounded, as `operands`. Whatever is added to the sum is stored as
/// `output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Precision {
    /// What the two factors are rounded to.
    pub operands: DType,
    /// Whether `f32` factors are rounded further, to TF32's ten bits of fraction.
    pub tf32: bool,
    /// What products are formed and summed in.
    pub accumulator: DType,
    /// What the result is stored as.
    pub output: DType,
}

impl Precision {
    /// Operands and result in `dtype`, summed in its [`Kind`].
    pub const fn of(dtype: DType) -> Self {
        Self { operands: dtype, tf32: false, accumulator: Kind::of(dtype).dtype(), output: dtype }
    }

    /// Whether the factors keep fewer bits than the result is stored with.
    pub fn is_mixed(self) -> bool {
        self.tf32 || self.operands != self.output
    }

    /// A factor, rounded to the nearest. Ties go to the even value, but for TF32 away from zero.
    #[inline]
    pub fn round(self, x: f32) -> f32 {
        if self.tf32 && x.is_finite() {
            return f32::from_bits((x.to_bits() + 0x1000) & !0x1fff);
        }
        Number::F32(x).cast(self.operands).to_f32()
    }
}

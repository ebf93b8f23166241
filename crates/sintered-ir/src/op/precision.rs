//! The number formats of the ops that sum products, and which of their inputs those formats apply to.

use smallvec::{SmallVec, smallvec};

use super::{Op, ProductInputs};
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

impl Op {
    /// The number formats, if this is a matmul, a convolution or one of its gradients.
    pub fn precision(&self) -> Option<Precision> {
        match self {
            Self::Matmul(op) => Some(op.precision),
            _ => self.as_conv().map(|(conv, _)| conv.precision),
        }
    }

    /// The number formats of any op that has them: those of [`Op::precision`], attention and recurrent layers.
    pub fn formats(&self) -> Option<Precision> {
        self.clone().formats_mut().copied()
    }

    /// As [`Op::formats`], to change them.
    pub fn formats_mut(&mut self) -> Option<&mut Precision> {
        match self {
            Self::Matmul(op) => Some(&mut op.precision),
            Self::Conv(conv) => Some(&mut conv.precision),
            Self::ConvInputGrad(op) => Some(&mut op.conv.precision),
            Self::ConvWeightGrad(op) => Some(&mut op.conv.precision),
            Self::Attention(attention) => Some(&mut attention.precision),
            Self::AttentionGrad(op) => Some(&mut op.attention.precision),
            Self::Recurrent(layer) => Some(&mut layer.precision),
            Self::RecurrentGrad(op) => Some(&mut op.layer.precision),
            _ => None,
        }
    }

    /// The positions of the inputs that the op's formats round. A recurrent layer lists none, since it makes one of its
    /// factors itself, step by step.
    pub fn factor_positions(&self) -> SmallVec<[usize; 4]> {
        match self {
            Self::Attention(op) => {
                let at = op.inputs(0..);
                smallvec![at.q, at.k, at.v]
            }
            Self::AttentionGrad(op) => {
                let at = op.inputs(0..);
                smallvec![at.gradient, at.forward.q, at.forward.k, at.forward.v]
            }
            _ if self.precision().is_some() => {
                let at = ProductInputs::positions();
                smallvec![at.first, at.second]
            }
            _ => SmallVec::new(),
        }
    }
}

//! Which ops have a [`Precision`], and which of their inputs it rounds.

use smallvec::{SmallVec, smallvec};

use super::{GroupedInputs, Op, Precision, ProductInputs};

impl Op {
    /// The number formats, if this is a matmul, a convolution or one of its gradients.
    pub fn precision(&self) -> Option<Precision> {
        match self {
            Self::Matmul(op) => Some(op.precision),
            _ => self.as_conv().map(|(conv, _)| conv.precision),
        }
    }

    /// The number formats of any op that has them: those of [`Op::precision`], grouped matmuls, attention and recurrent layers.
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
            Self::GroupedMatmul(op) => Some(&mut op.precision),
            Self::GroupedMatmulGrad(op) => Some(&mut op.precision),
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
            Self::GroupedMatmul(_) | Self::GroupedMatmulGrad(_) => {
                let at = GroupedInputs::positions();
                smallvec![at.first, at.second]
            }
            _ if self.precision().is_some() => {
                let at = ProductInputs::positions();
                smallvec![at.first, at.second]
            }
            _ => SmallVec::new(),
        }
    }
}

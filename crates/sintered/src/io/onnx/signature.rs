//! What a model declares about each of its inputs and outputs.

use crate::DType;

pub(super) struct TensorSignature {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Dimension>,
}

/// The size of one axis.
pub(super) enum Dimension {
    Fixed(usize),
    /// A size that is known only when the model runs. All axes of one name have one size.
    Named(String),
}

//! A tensor of the trace, once it has been lowered to an ONNX value.

use sintered_ir::{Dims, Spec};

use crate::DType;
use crate::io::onnx::graph::{OnnxGraph, OnnxValue};
use crate::io::onnx::scalar::computing_dtype;

/// Broadcasting is put off until an op needs it, since most ONNX ops do it themselves.
#[derive(Clone)]
pub(super) struct LoweredTensor {
    pub value: OnnxValue,
    /// The shape that `value` has. It broadcasts to `shape`.
    pub unexpanded_shape: Dims,
    /// The shape that the tensor has in the trace.
    pub shape: Dims,
    /// The dtype that `value` has, which is a [computing dtype](computing_dtype).
    pub dtype: DType,
}

impl LoweredTensor {
    /// `value` must have all of `shape`, and the computing dtype of `dtype`.
    pub fn new(value: OnnxValue, shape: &[usize], dtype: DType) -> Self {
        let shape = Dims::from_slice(shape);
        Self { value, unexpanded_shape: shape.clone(), shape, dtype: computing_dtype(dtype) }
    }

    /// An input or a constant, which has its own dtype in the file.
    pub fn from_leaf(graph: &mut OnnxGraph, leaf: &OnnxValue, spec: &Spec) -> Self {
        let value = graph.cast(leaf, spec.dtype, computing_dtype(spec.dtype));
        graph.record_shape(&value, spec.shape());
        Self::new(value, spec.shape(), spec.dtype)
    }

    /// A value that has the whole shape.
    pub fn expanded(&self, graph: &mut OnnxGraph) -> OnnxValue {
        if self.unexpanded_shape == self.shape {
            return self.value.clone();
        }
        graph.record_shape(&self.value, &self.unexpanded_shape);
        let expanded = graph.op("Expand", &[&self.value, &OnnxValue::ints(&self.shape)]);
        graph.record_shape(&expanded, &self.shape);
        expanded
    }

    /// The size that `value` has along an axis of `shape`. That is 1 for a leading axis that it lacks.
    pub fn unexpanded_size(&self, axis: usize) -> usize {
        let missing_axes = self.shape.len() - self.unexpanded_shape.len();
        if axis < missing_axes { 1 } else { self.unexpanded_shape[axis - missing_axes] }
    }
}

/// Each of `tensors`, [expanded](LoweredTensor::expanded).
pub(super) fn expand_all(graph: &mut OnnxGraph, tensors: &[LoweredTensor]) -> Vec<OnnxValue> {
    let mut values = Vec::new();
    for tensor in tensors {
        values.push(tensor.expanded(graph));
    }
    values
}

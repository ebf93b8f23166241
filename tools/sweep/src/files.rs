//! Tensors in files of raw bytes, through which the two sides get the same data and compare their results.

use std::fs::{self, File};
use std::io::Read;

use serde::{Deserialize, Serialize};
use sintered::{DType, Error, Tensor};

use crate::Result;

/// A contiguous array in a file, and the view of it that is the tensor.
#[derive(Deserialize, Serialize)]
pub struct Stored {
    path: String,
    dtype: String,
    shape: Vec<usize>,
    /// The start, end and step of a slice of the array's last axis.
    #[serde(default)]
    slice: Option<[usize; 3]>,
    /// A permutation of the axes, which follows the slice.
    #[serde(default)]
    permute: Option<Vec<usize>>,
    /// Whether a backward pass asks for its gradient.
    #[serde(default)]
    pub gradient: bool,
}

impl Stored {
    pub fn write(tensor: &Tensor, path: String) -> Result<Self> {
        fs::write(&path, tensor.to_bytes())?;
        let (dtype, shape) = (tensor.dtype().to_string(), tensor.shape().to_vec());
        Ok(Self { path, dtype, shape, slice: None, permute: None, gradient: false })
    }

    pub fn read(&self) -> Result<Tensor> {
        let mut file = File::open(&self.path)?;
        let fill = |bytes: &mut [u8]| file.read_exact(bytes).map_err(Error::other);
        let mut tensor = Tensor::from_fill_bytes(dtype(&self.dtype), &self.shape[..], fill)?;
        if let Some([start, end, step]) = self.slice {
            tensor = tensor.slice_axis(-1, start..end, step);
        }
        if let Some(axes) = &self.permute {
            tensor = tensor.permute(&axes[..]);
        }
        Ok(tensor)
    }
}

/// The dtype that prints as `name`.
pub fn dtype(name: &str) -> DType {
    match name {
        "f32" => DType::F32,
        "f64" => DType::F64,
        "bf16" => DType::BF16,
        "f16" => DType::F16,
        "i64" => DType::I64,
        "i32" => DType::I32,
        "u8" => DType::U8,
        "bool" => DType::Bool,
        _ => panic!("there is no dtype {name}"),
    }
}

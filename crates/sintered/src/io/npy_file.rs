//! One tensor as a NumPy `.npy` file.

use std::path::Path;

use super::formats::npy;
use super::weights::Weights;
use crate::{Error, Result, Tensor, atomic};

/// Reads a NumPy `.npy` file, in either byte order and in C or Fortran order.
///
/// 8-bit signed and 16-bit integers become `i32`, and wider unsigned ones `i64`.
/// [`TensorFile`](super::TensorFile) reads and writes `.npz` archives.
///
/// ```
/// use sintered::io::{read_npy, write_npy};
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("x.npy");
/// write_npy(&Tensor::eye(3), &path)?;
/// assert_eq!(read_npy(&path)?.shape(), [3, 3]);
/// # Ok::<(), sintered::Error>(())
/// ```
///
/// # Errors
/// If the file is missing or damaged, or holds anything but one array of real numbers.
pub fn read_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let weights = Weights::open_to_read_now(path.as_ref())?;
    if !weights.names().eq([""]) {
        return Err(Error::file(path, "it holds named tensors, not one array; read it with `TensorFile::read`"));
    }
    weights.read("")
}

/// Writes a NumPy `.npy` file atomically.
///
/// As in NumPy, a tensor that lies in Fortran order, such as a transposed matrix, is written so. NumPy has no `bf16`,
/// so that is written as `f32`.
///
/// # Errors
/// If the file cannot be written. What was at `path` before is then still there.
pub fn write_npy(tensor: &Tensor, path: impl AsRef<Path>) -> Result<()> {
    atomic::replace(path.as_ref(), |out| npy::write(tensor, out)).map_err(|cause| Error::file(path, cause))
}

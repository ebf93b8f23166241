//! Files: weights and other state as safetensors or in PyTorch's, NumPy's and fastnn's formats; models as ONNX; and
//! data as IDX or token ids.
//!
//! Every error names the file and the cause. Nothing is allocated on a header's word alone, and a write replaces its
//! file whole or not at all.

// The modules are grouped in layers, from the lowest up. None uses a later group.

// Bytes in and out.
mod error;
mod input;
pub(crate) mod protobuf;

// Elements and tensors as files store them.
mod encoding;
mod float8;
mod stored_tensor;

// Files of named tensors.
mod formats;
mod model_folder;
mod version;

// What users call.
mod idx;
mod npy_file;
#[cfg(feature = "onnx")]
mod onnx;
mod tensor_file;
pub(crate) mod tokens;
mod weights;

use std::path::Path;

pub use self::idx::{parse_idx, read_idx};
pub use self::npy_file::{read_npy, write_npy};
#[cfg(feature = "onnx")]
pub use self::onnx::OnnxExport;
pub use self::tensor_file::TensorFile;
pub use self::tokens::{TokenFormat, write_tokens};
pub use self::weights::Weights;
use crate::{Result, Stateful};

/// Saves a module, an optimiser or any other [`Stateful`] value under PyTorch's names: as safetensors, unless the
/// file's name asks for [another format](TensorFile::write).
///
/// A tied weight is written under each of its names, as in PyTorch's `state_dict`. Equal state gives equal bytes.
/// [`TensorFile::write`] says what becomes of a file that is there already.
///
/// ```
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("linear.safetensors");
/// let (trained, fresh) = (Linear::new(3, 2), Linear::new(3, 2));
/// save(&trained, &path)?;
/// load(&fresh, &path)?;
/// assert_eq!(fresh.weight().tensor().to_vec::<f32>(), trained.weight().tensor().to_vec::<f32>());
/// # Ok::<(), sintered::Error>(())
/// ```
///
/// # Errors
/// If the file cannot be written. What was at `path` before is then still there.
#[track_caller]
pub fn save(state: &(impl Stateful + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    contents(state).write(path)
}

/// [`save`] in shards of at most `max_shard_bytes`, as [`TensorFile::write_sharded`] writes them. [`load`] takes the
/// index, whose usual name is `model.safetensors.index.json`.
///
/// # Errors
/// If a file cannot be written. An earlier index and its shards are then still there.
#[track_caller]
pub fn save_sharded(state: &(impl Stateful + ?Sized), index: impl AsRef<Path>, max_shard_bytes: usize) -> Result<()> {
    contents(state).write_sharded(index, max_shard_bytes)
}

#[track_caller]
fn contents(state: &(impl Stateful + ?Sized)) -> TensorFile {
    TensorFile { tensors: state.state_dict(), metadata: version::current_metadata() }
}

/// Loads a file from [`save`], or anything else that [`Weights::open`] takes, into `state`.
///
/// The file must hold exactly the tensors that `save` would write, except that one name of a tied weight is enough.
/// Floats are converted to the dtype that they have in `state`, and values go to the device that they have there. Of a
/// PyTorch training checkpoint, the one dict that has `state`'s names is taken. [`Weights`] adapts other files.
///
/// # Errors
/// If the file is missing, damaged or from a newer version, or if it does not fit: the error then lists every missing,
/// extra and misshapen tensor. After an error `state` is as it was.
#[track_caller]
pub fn load(state: &(impl Stateful + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    Weights::open_to_read_now(path.as_ref())?.load_into(state)
}

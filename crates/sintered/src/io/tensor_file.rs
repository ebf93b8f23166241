//! A file of tensors held whole in memory, and writing one.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use super::formats::{npy, pytorch, safetensors, shards};
use super::model_folder;
use super::weights::Weights;
use crate::{Error, Result, Tensor, atomic};

/// The whole contents of a file: named tensors, and text about them.
///
/// ```
/// use sintered::io::TensorFile;
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("features.safetensors");
/// let mut file = TensorFile::default();
/// file.tensors.insert("features".into(), Tensor::zeros([2, 3]));
/// file.metadata.insert("source".into(), "survey".into());
/// file.write(&path)?;
/// assert_eq!(TensorFile::read(&path)?.tensors["features"].shape(), [2, 3]);
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TensorFile {
    /// The tensors by name.
    pub tensors: BTreeMap<String, Tensor>,
    /// The header's free text.
    pub metadata: BTreeMap<String, String>,
}

impl TensorFile {
    /// Reads anything that [`Weights::open`] takes onto the CPU, with little memory beyond that of the tensors.
    /// What is no tensor is [passed over](Weights::passed_over).
    ///
    /// # Errors
    /// As for `Weights::open`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Weights::open_to_read_now(path.as_ref())?.read_all()
    }

    /// Writes the file atomically. Equal contents give equal bytes.
    ///
    /// A name that ends in `.pt`, `.pth` or `.bin` gives a dict for `torch.load`, and `.npz` an archive for
    /// `numpy.load`; neither keeps the metadata. Any other name gives safetensors.
    ///
    /// A file that is replaced keeps its permissions, and a symbolic link is followed. If the name is one of those in a
    /// model's folder, such as `pytorch_model.bin`, then a file of other weights that would be loaded from the folder
    /// in its place is renamed to end in `.superseded`.
    ///
    /// # Errors
    /// If it cannot be written, is read-only, or is not a plain file. What was at `path` before is then still there.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write_to(path.as_ref())
    }

    fn write_to(&self, path: &Path) -> Result<()> {
        atomic::replace(path, |out| self.write_in_format_of(path, out)).map_err(|cause| Error::file(path, cause))?;
        self.rename_superseded(path)
    }

    fn write_in_format_of(&self, path: &Path, out: &mut dyn Write) -> io::Result<()> {
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        match ending.to_str() {
            Some("pt" | "pth" | "bin") => pytorch::write(&self.tensors, out),
            Some("npz") => npy::write_archive(&self.tensors, out),
            Some("npy" | "fdl" | "onnx") => {
                Err(io::Error::other("named tensors are written as .safetensors, .pt or .npz"))
            }
            _ => safetensors::write(&self.tensors, &self.metadata, out),
        }
    }

    /// Writes an index, whose name ends in `.safetensors.index.json`, and beside it safetensors files with at most
    /// `max_shard_bytes` of values each. A larger tensor gets a file to itself, and every file has the metadata.
    ///
    /// The shards of an earlier index at that path are removed once the new set is whole. Beside
    /// `model.safetensors.index.json`, a `model.safetensors` with other weights is renamed to end in `.superseded`.
    ///
    /// # Errors
    /// If a file cannot be written. The earlier index and its shards are then still there.
    pub fn write_sharded(&self, index: impl AsRef<Path>, max_shard_bytes: usize) -> Result<()> {
        shards::write(&self.tensors, &self.metadata, index.as_ref(), max_shard_bytes)?;
        self.rename_superseded(index.as_ref())
    }

    fn rename_superseded(&self, saved: &Path) -> Result<()> {
        model_folder::rename_superseded(saved, &|other| self.is_saved_at(other))
    }

    /// Whether the file at `path` holds these tensors and no others.
    fn is_saved_at(&self, path: &Path) -> bool {
        let Ok(saved) = Weights::open_to_read_now(path) else { return false };
        let is_saved = |(name, ours): (&String, &Tensor)| {
            let is_alike = saved.dtype(name) == Some(ours.dtype()) && saved.shape(name) == Some(ours.shape());
            is_alike && saved.read(name).is_ok_and(|theirs| theirs.to_bytes() == ours.to_bytes())
        };
        saved.names().count() == self.tensors.len() && self.tensors.iter().all(is_saved)
    }
}

impl Weights {
    /// Reads every tensor onto the CPU.
    ///
    /// # Errors
    /// If one cannot be read.
    pub fn read_all(&self) -> Result<TensorFile> {
        self.check_builder_errors()?;
        let mut tensors = BTreeMap::new();
        for name in self.names() {
            tensors.insert(name.to_owned(), self.read(name)?);
        }
        Ok(TensorFile { tensors, metadata: self.metadata().clone() })
    }
}

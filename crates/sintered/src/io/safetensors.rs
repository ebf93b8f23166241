//! Safetensors files, streamed one tensor at a time: a length, a JSON header, then little-endian values.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Map, json};

use super::{atomic, invalid};
use crate::{DType, Error, Result, Tensor};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const METADATA_KEY: &str = "__metadata__";

const DTYPES: [(DType, Dtype); 8] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::BF16, Dtype::BF16),
    (DType::F16, Dtype::F16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

/// The whole contents of a safetensors file: named tensors, and text about them.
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
    /// Reads a file onto the CPU, with no memory beyond that of the tensors and the header.
    ///
    /// # Errors
    /// If it is missing or damaged, has a header of more than 100 MB, or holds a dtype that tensors cannot have.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Reader::open(path.as_ref())?.read()
    }

    /// Writes the file atomically. Equal contents give equal bytes.
    ///
    /// # Errors
    /// If it cannot be written. What was at `path` before is then still there.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        atomic::replace(path.as_ref(), |out| self.write_to(out)).map_err(|cause| Error::file(path.as_ref(), cause))
    }

    /// The `safetensors` crate's writer orders metadata at random and does not flush to the disk, so it is not used.
    fn write_to(&self, out: &mut dyn Write) -> io::Result<()> {
        // Widest first, which keeps every tensor aligned.
        let mut tensors: Vec<_> = self.tensors.iter().collect();
        tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));

        let (mut header, mut start) = (Map::from_iter([(METADATA_KEY.to_owned(), json!(self.metadata))]), 0);
        for &(name, tensor) in &tensors {
            let dtype = DTYPES.iter().find(|(ours, _)| *ours == tensor.dtype()).expect("every dtype is listed").1;
            let end = start + tensor.numel() * tensor.dtype().size();
            let entry = json!({ "dtype": dtype, "shape": tensor.shape(), "data_offsets": [start, end] });
            if header.insert(name.clone(), entry).is_some() {
                return Err(io::Error::other(format!("the format keeps the name {name:?} for itself")));
            }
            start = end;
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        if header.len() as u64 > MAX_HEADER_BYTES {
            return Err(io::Error::other(format!("names and metadata take more than {MAX_HEADER_BYTES} bytes")));
        }

        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        tensors.into_iter().try_for_each(|(_, tensor)| {
            let mut bytes = tensor.to_bytes();
            swap_little_endian(tensor.dtype(), &mut bytes);
            out.write_all(&bytes)
        })
    }
}

/// An open file whose header has been read, and agrees with its length.
pub(super) struct Reader<'a> {
    path: &'a Path,
    file: File,
    /// In the order of their values, which follow one another with no gaps.
    forms: Vec<(String, DType, Vec<usize>)>,
    metadata: BTreeMap<String, String>,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        Self::read_header(path).map_err(|cause| Error::file(path, cause))
    }

    fn read_header(path: &'a Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let file_len = file.metadata()?.len();
        let Some(rest) = file_len.checked_sub(8) else {
            return Err(invalid(format!("it has only {file_len} bytes, too few for a safetensors file")));
        };
        let mut start = [0; 8];
        file.read_exact(&mut start)?;
        let header_len = u64::from_le_bytes(start);
        if header_len > MAX_HEADER_BYTES {
            return Err(invalid(format!("it is not a safetensors file: it starts with \"{}\"", start.escape_ascii())));
        }
        let Some(data_len) = rest.checked_sub(header_len) else {
            return Err(invalid(format!("it is cut short: its header needs {header_len} bytes, but {rest} follow")));
        };

        let mut header = vec![0; header_len as usize];
        file.read_exact(&mut header)?;
        // Parsing also checks that the offsets leave no gaps and agree with the shapes.
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|cause| invalid(format!("its header is not valid: {cause}")))?;
        let needed = header.data_len() as u64;
        if needed != data_len {
            let fault = if needed > data_len { "it is cut short" } else { "it is too long" };
            return Err(invalid(format!("{fault}: its tensors need {needed} bytes, but {data_len} follow the header")));
        }

        let mut entries: Vec<_> = header.tensors().into_iter().collect();
        entries.sort_by_key(|(_, entry)| entry.data_offsets);
        let forms = entries.into_iter().map(|(name, entry)| match DTYPES.iter().find(|pair| pair.1 == entry.dtype) {
            Some(&(dtype, _)) => Ok((name, dtype, entry.shape.clone())),
            None => Err(invalid(format!("{name:?} has the dtype {}, which is not supported", entry.dtype))),
        });
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok(Self { path, file, forms: forms.collect::<io::Result<_>>()?, metadata })
    }

    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The name, dtype and shape of each tensor.
    pub fn forms(&self) -> impl Iterator<Item = (&str, DType, &[usize])> {
        self.forms.iter().map(|(name, dtype, shape)| (name.as_str(), *dtype, shape.as_slice()))
    }

    pub fn read(self) -> Result<TensorFile> {
        let Self { path, mut file, forms, metadata } = self;
        let read = |(name, dtype, shape): (String, DType, Vec<usize>)| {
            let fill = |bytes: &mut [u8]| {
                file.read_exact(bytes).map_err(Error::other)?;
                swap_little_endian(dtype, bytes);
                Ok(())
            };
            match Tensor::from_fill_bytes(dtype, shape.as_slice(), fill) {
                Ok(tensor) => Ok((name, tensor)),
                Err(cause) => Err(Error::file(path, format!("{name:?} cannot be read: {cause}"))),
            }
        };
        Ok(TensorFile { tensors: forms.into_iter().map(read).collect::<Result<_>>()?, metadata })
    }
}

/// Converts between little-endian order and this machine's.
fn swap_little_endian(dtype: DType, bytes: &mut [u8]) {
    if cfg!(target_endian = "big") {
        bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
}

//! A tensor that still lies in its file: what every format's header is turned into, and the one way to read it.

use std::collections::BTreeMap;
use std::io::{self, Read};

use sintered_ir::Layout;

use super::encoding::Encoding;
use super::error::invalid;
use super::input::{ByteRange, InputFile};
use crate::{DType, Error, Result, Tensor};

/// How many elements are converted at a time, and how many bytes are compared.
const CHUNK_LEN: usize = 1 << 18;

/// What a file's header says that it holds.
#[derive(Default)]
pub(super) struct Listing {
    pub tensors: Vec<(String, StoredTensor)>,
    pub metadata: BTreeMap<String, String>,
    pub naming: NamingScheme,
    /// What cannot be read as a tensor, by name, with the reason.
    pub passed_over: BTreeMap<String, String>,
}

impl Listing {
    pub fn push(&mut self, name: String, tensor: StoredTensor) {
        self.tensors.push((name, tensor));
    }

    /// Adds a tensor, or passes it over if it is [unsupported](super::error::unsupported). Any other error makes the
    /// whole file invalid.
    pub fn push_or_pass_over(&mut self, name: String, tensor: io::Result<StoredTensor>) -> io::Result<()> {
        match tensor {
            Ok(tensor) => self.push(name, tensor),
            Err(cause) if cause.kind() == io::ErrorKind::Unsupported => {
                self.passed_over.insert(name, cause.to_string());
            }
            Err(cause) => return Err(invalid(format!("{name:?}: {cause}"))),
        }
        Ok(())
    }
}

/// How a file's names relate to a model's.
#[derive(Clone, Default)]
pub(super) enum NamingScheme {
    /// They are the same.
    #[default]
    Plain,
    /// The file is a dict of dicts, and the model may be any one of those. These are the inner dicts that hold tensors.
    Nested(Vec<String>),
    /// They are the names that fastnn gives its layers' weights.
    Fastnn,
}

#[derive(Clone)]
pub(super) struct StoredTensor {
    values: ByteRange,
    encoding: Encoding,
    layout: Layout,
}

impl StoredTensor {
    /// The tensor whose first element is at the start of `values`.
    pub fn new(values: ByteRange, encoding: Encoding, layout: Layout) -> io::Result<Self> {
        let needed = layout.span().saturating_mul(encoding.element.size());
        if needed > values.len() {
            return Err(wrong_length(layout.shape(), needed as u64, values.len() as u64));
        }
        Ok(Self { values, encoding, layout })
    }

    pub fn dtype(&self) -> DType {
        self.encoding.element.dtype()
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub fn file(&self) -> &InputFile {
        self.values.file()
    }

    /// `count` elements of a vector, from `start`.
    pub fn narrow(&self, start: usize, count: usize) -> io::Result<Self> {
        Self::new(self.values.after(start * self.encoding.element.size()), self.encoding, row_major(&[count])?)
    }

    /// The bytes that reading it unpacks, or that it takes once it is dense if that is more.
    pub fn unpacked_bytes(&self) -> usize {
        let elements = self.layout.span().max(self.layout.numel());
        elements.saturating_mul(self.encoding.element.size()).saturating_add(self.values.bytes_to_unpack_first())
    }

    /// Copies it into aligned memory as `dtype`, with the strides that it has in the file. Errors call it `name`.
    pub fn read_as(&self, dtype: DType, name: &str) -> Result<Tensor> {
        self.read(dtype).map_err(|cause| Error::file(self.file().path(), format!("{name:?} cannot be read: {cause}")))
    }

    fn read(&self, dtype: DType) -> Result<Tensor> {
        let mut reader = self.values.reader()?;
        let len = self.layout.span();
        let values = if dtype == self.dtype() {
            self.encoding.read_tensor(&mut reader, &[len])
        } else {
            Tensor::from_fill_bytes(dtype, len, |out| self.convert_into(&mut reader, dtype, out))
        };
        values?.with_layout(self.layout.clone(), 0).map_err(Error::other)
    }

    /// Fills `out` with elements of `dtype`. It goes chunk by chunk, so that it needs no second copy of the tensor.
    fn convert_into(&self, reader: &mut dyn Read, dtype: DType, out: &mut [u8]) -> Result<()> {
        for out in out.chunks_mut(CHUNK_LEN * dtype.size()) {
            let chunk = self.encoding.read_tensor(reader, &[out.len() / dtype.size()])?;
            out.copy_from_slice(&chunk.cast(dtype).to_bytes());
        }
        Ok(())
    }

    /// Whether the two are stored as the same bytes, which is found without holding either in memory.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        self.encoding == other.encoding && self.layout == other.layout && self.has_bytes_of(other).unwrap_or(false)
    }

    fn has_bytes_of(&self, other: &Self) -> io::Result<bool> {
        let (mut our_reader, mut their_reader) = (self.values.reader()?, other.values.reader()?);
        let mut remaining = self.layout.span() * self.encoding.element.size();
        let mut ours = vec![0; remaining.min(CHUNK_LEN)];
        let mut theirs = ours.clone();
        while remaining > 0 && ours == theirs {
            let count = remaining.min(CHUNK_LEN);
            our_reader.read_exact(&mut ours[..count])?;
            their_reader.read_exact(&mut theirs[..count])?;
            remaining -= count;
        }
        Ok(ours == theirs)
    }
}

/// The cause for a file in which `found` bytes follow a header whose shape needs another number.
pub(super) fn wrong_length(shape: &[usize], needed: u64, found: u64) -> io::Error {
    let fault = if found < needed { "it is cut short" } else { "it is too long" };
    invalid(format!("{fault}: the shape {shape:?} needs {needed} bytes, but {found} follow"))
}

/// The layout of a shape from a header, in row-major order.
pub(super) fn row_major(shape: &[usize]) -> io::Result<Layout> {
    Layout::contiguous(shape).map_err(|cause| invalid(cause.to_string()))
}

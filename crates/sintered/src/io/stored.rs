//! A tensor that still lies in its file: what every format's header is turned into, and the one way to read it.

use std::collections::BTreeMap;
use std::io::{self, Read};

use sintered_ir::Layout;

use super::encoding::Encoding;
use super::invalid;
use super::region::Region;
use super::source::Source;
use crate::{DType, Error, Result, Tensor};

/// Elements that are converted or compared at a time.
const CHUNK: usize = 1 << 18;

/// What a file's header says that it holds.
#[derive(Default)]
pub(super) struct Listing {
    pub tensors: Vec<(String, Stored)>,
    pub metadata: BTreeMap<String, String>,
    pub dialect: Dialect,
    /// What cannot be read as a tensor, by name, with the reason.
    pub passed_over: BTreeMap<String, String>,
}

impl Listing {
    /// Adds a tensor, or passes it over if it is [unsupported](super::unsupported). Any other error is the file's.
    pub fn add(&mut self, name: String, tensor: io::Result<Stored>) -> io::Result<()> {
        match tensor {
            Ok(tensor) => self.tensors.push((name, tensor)),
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
pub(super) enum Dialect {
    #[default]
    Plain,
    /// With the names of the inner dicts that hold tensors. A model may be any one of those.
    Nested(Vec<String>),
    Fastnn,
}

#[derive(Clone)]
pub(super) struct Stored {
    values: Region,
    encoding: Encoding,
    layout: Layout,
}

impl Stored {
    /// The tensor whose first element starts `values`.
    pub fn new(values: Region, encoding: Encoding, layout: Layout) -> io::Result<Self> {
        let (needed, there) = (layout.span().saturating_mul(encoding.scalar.size()), values.len());
        if needed > there {
            let shape = layout.shape();
            return Err(invalid(format!(
                "it is cut short: the shape {shape:?} needs {needed} bytes, but {there} follow"
            )));
        }
        Ok(Self { values, encoding, layout })
    }

    pub fn dtype(&self) -> DType {
        self.encoding.scalar.dtype()
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub fn source(&self) -> &Source {
        self.values.source()
    }

    /// `count` elements of a vector, from `start`.
    pub fn run(&self, start: usize, count: usize) -> io::Result<Self> {
        Self::new(self.values.after(start * self.encoding.scalar.size()), self.encoding, row_major(&[count])?)
    }

    /// The bytes that reading it unpacks, or that it takes once it is dense.
    pub fn cost(&self) -> usize {
        let elements = self.layout.span().max(self.layout.numel());
        elements.saturating_mul(self.encoding.scalar.size()).saturating_add(self.values.approach())
    }

    /// Copies it into aligned memory as `dtype`, with the strides that it has in the file. A conversion goes piece by
    /// piece, so it needs no second copy.
    pub fn read_as(&self, dtype: DType, name: &str) -> Result<Tensor> {
        let own = self.dtype();
        let decode = |from: &mut dyn Read, out: &mut [u8]| Ok(self.encoding.decode(from, out)?);
        let values = self.with_bytes(|from| {
            Tensor::from_fill_bytes(dtype, self.layout.span(), |out| {
                if dtype == own {
                    return decode(from, out);
                }
                out.chunks_mut(CHUNK * dtype.size()).try_for_each(|out| {
                    let piece = Tensor::from_fill_bytes(own, out.len() / dtype.size(), |piece| decode(from, piece))?;
                    out.copy_from_slice(&piece.cast(dtype).to_bytes());
                    Ok(())
                })
            })
        });
        let tensor = values.and_then(|values| values.with_layout(self.layout.clone(), 0).map_err(Error::other));
        tensor.map_err(|cause| Error::file(self.source().path(), format!("{name:?} cannot be read: {cause}")))
    }

    /// Whether the two are spelt with the same bytes, which is found without holding either.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        let compare = |ours: &mut dyn Read, theirs: &mut dyn Read| {
            let mut left = self.layout.span() * self.encoding.scalar.size();
            let (mut a, mut b) = (vec![0; left.min(CHUNK)], vec![0; left.min(CHUNK)]);
            while left > 0 && a == b {
                let count = left.min(CHUNK);
                ours.read_exact(&mut a[..count]).and_then(|()| theirs.read_exact(&mut b[..count]))?;
                left -= count;
            }
            Ok(a == b)
        };
        (self.encoding, &self.layout) == (other.encoding, &other.layout)
            && self.with_bytes(|ours| other.with_bytes(|theirs| compare(ours, theirs))).unwrap_or(false)
    }

    fn with_bytes<R>(&self, read: impl FnOnce(&mut dyn Read) -> Result<R>) -> Result<R> {
        read(&mut self.values.reader()?)
    }
}

/// The layout of a shape from a header, in row-major order.
pub(super) fn row_major(shape: &[usize]) -> io::Result<Layout> {
    Layout::contiguous(shape).map_err(|cause| invalid(cause.to_string()))
}

//! How a file stores one element, and the conversion to and from a tensor's bytes.

use std::io::{self, Read, Write};

use super::error::invalid;
use super::float8::Float8;
use crate::{DType, Result, Tensor};

/// The type of an element in a file. Integers that no tensor can hold become the next wider dtype, and such floats
/// `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ElementType {
    /// A type that tensors have too.
    Plain(DType),
    I8,
    I16,
    U16,
    U32,
    U64,
    F8(Float8),
}

impl ElementType {
    /// Bytes for one element in the file.
    pub fn size(self) -> usize {
        match self {
            Self::Plain(dtype) => dtype.size(),
            Self::I8 | Self::F8(_) => 1,
            Self::I16 | Self::U16 => 2,
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }

    /// The dtype that it is read as.
    pub fn dtype(self) -> DType {
        match self {
            Self::Plain(dtype) => dtype,
            Self::I8 | Self::I16 | Self::U16 => DType::I32,
            Self::U32 | Self::U64 => DType::I64,
            Self::F8(_) => DType::F32,
        }
    }
}

/// A type of element, and the order of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Encoding {
    pub element: ElementType,
    pub big_endian: bool,
}

impl Encoding {
    pub fn little_endian(element: ElementType) -> Self {
        Self { element, big_endian: false }
    }

    /// Reads a tensor of `shape` whose elements are in row-major order.
    pub fn read_tensor(self, from: &mut dyn Read, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_fill_bytes(self.element.dtype(), shape, |out| Ok(self.decode(from, out)?))
    }

    /// Fills `out` with elements. They are read into its start, and widened in place if the dtype is wider.
    fn decode(self, from: &mut dyn Read, out: &mut [u8]) -> io::Result<()> {
        let stored_len = out.len() / self.element.dtype().size() * self.element.size();
        from.read_exact(&mut out[..stored_len])?;
        if self.big_endian != cfg!(target_endian = "big") {
            swap_byte_order(&mut out[..stored_len], self.element.size());
        }
        match self.element {
            ElementType::Plain(_) => {}
            ElementType::I8 => widen(out, |bytes| i32::from(i8::from_ne_bytes(bytes)).to_ne_bytes()),
            ElementType::I16 => widen(out, |bytes| i32::from(i16::from_ne_bytes(bytes)).to_ne_bytes()),
            ElementType::U16 => widen(out, |bytes| i32::from(u16::from_ne_bytes(bytes)).to_ne_bytes()),
            ElementType::U32 => widen(out, |bytes| i64::from(u32::from_ne_bytes(bytes)).to_ne_bytes()),
            ElementType::F8(kind) => {
                let values = kind.values();
                widen(out, |[byte]| values[usize::from(byte)].to_ne_bytes());
            }
            ElementType::U64 => {
                for &bytes in out.as_chunks().0 {
                    let value = u64::from_ne_bytes(bytes);
                    if i64::try_from(value).is_err() {
                        return Err(invalid(format!("{value} does not fit in i64")));
                    }
                }
            }
        }
        Ok(())
    }
}

/// Reverses the bytes of each element of `size` bytes.
fn swap_byte_order(bytes: &mut [u8], size: usize) {
    // With a constant size, each reversal is one instruction.
    fn reverse_each<const SIZE: usize>(bytes: &mut [u8]) {
        for element in bytes.as_chunks_mut::<SIZE>().0 {
            element.reverse();
        }
    }
    match size {
        1 => {}
        2 => reverse_each::<2>(bytes),
        4 => reverse_each::<4>(bytes),
        8 => reverse_each::<8>(bytes),
        _ => unreachable!("no element has {size} bytes"),
    }
}

/// Spreads the narrow elements at the start of `bytes` over all of it. The last goes first, so none is overwritten.
fn widen<const NARROW: usize, const WIDE: usize>(bytes: &mut [u8], convert: impl Fn([u8; NARROW]) -> [u8; WIDE]) {
    for index in (0..bytes.len() / WIDE).rev() {
        let narrow = bytes.as_chunks().0[index];
        bytes.as_chunks_mut().0[index] = convert(narrow);
    }
}

/// The bytes that [`encode`] writes.
pub(super) fn byte_len(tensor: &Tensor) -> usize {
    tensor.numel() * tensor.dtype().size()
}

/// Writes the elements little-endian, in row-major order.
pub(super) fn encode(tensor: &Tensor, out: &mut dyn Write) -> io::Result<()> {
    let mut bytes = tensor.to_bytes();
    if cfg!(target_endian = "big") {
        swap_byte_order(&mut bytes, tensor.dtype().size());
    }
    out.write_all(&bytes)
}

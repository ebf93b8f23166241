//! How files spell one element, and the conversion to and from a tensor's bytes.

use std::io::{self, Read, Write};

use super::float8::Float8;
use super::invalid;
use crate::{DType, Tensor};

/// A type of element. Integers that no tensor can hold become the next wider dtype, and such floats `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scalar {
    Plain(DType),
    I8,
    I16,
    U16,
    U32,
    U64,
    F8(Float8),
}

impl Scalar {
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
    pub scalar: Scalar,
    pub big_endian: bool,
}

impl Encoding {
    pub fn little(scalar: Scalar) -> Self {
        Self { scalar, big_endian: false }
    }

    /// Fills `out` with elements of the scalar's dtype.
    pub fn decode(self, from: &mut dyn Read, out: &mut [u8]) -> io::Result<()> {
        let size = self.scalar.size();
        let stored = out.len() / self.scalar.dtype().size() * size;
        from.read_exact(&mut out[..stored])?;
        if self.big_endian != cfg!(target_endian = "big") {
            out[..stored].chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        match self.scalar {
            Scalar::Plain(_) => {}
            Scalar::I8 => widen(out, |bytes| i32::from(i8::from_ne_bytes(bytes)).to_ne_bytes()),
            Scalar::I16 => widen(out, |bytes| i32::from(i16::from_ne_bytes(bytes)).to_ne_bytes()),
            Scalar::U16 => widen(out, |bytes| i32::from(u16::from_ne_bytes(bytes)).to_ne_bytes()),
            Scalar::U32 => widen(out, |bytes| i64::from(u32::from_ne_bytes(bytes)).to_ne_bytes()),
            Scalar::F8(kind) => {
                let values = kind.values();
                widen(out, |[byte]| values[usize::from(byte)].to_ne_bytes());
            }
            Scalar::U64 => {
                let mut values = out.as_chunks().0.iter().map(|&bytes| u64::from_ne_bytes(bytes));
                if let Some(value) = values.find(|&value| i64::try_from(value).is_err()) {
                    return Err(invalid(format!("{value} does not fit in i64")));
                }
            }
        }
        Ok(())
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
        bytes.chunks_exact_mut(tensor.dtype().size()).for_each(<[u8]>::reverse);
    }
    out.write_all(&bytes)
}

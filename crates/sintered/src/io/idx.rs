//! IDX, the format of MNIST: two zero bytes, a type, a rank, the sizes, then the values, all big-endian.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use super::encoding::{ElementType, Encoding};
use super::error::invalid;
use super::input::read_up_to;
use super::stored_tensor::wrong_length;
use crate::{DType, Error, Result, Tensor};

/// The most bytes of values that a file may hold, unpacked. The 8.1 million images of MNIST8M take 6.4 GB.
const MAX_BYTES: u64 = 16 << 30;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// Reads an IDX file, plain or gzipped, such as those of MNIST and Fashion-MNIST.
///
/// The tensor has the file's shape and type, except that 8-bit and 16-bit signed integers become `i32`.
///
/// # Errors
/// If the file is missing or damaged, holds fewer or more values than its header says, or more than 16 GiB of them.
pub fn read_idx(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    File::open(path).and_then(|mut file| unpack(&mut file)).map_err(|cause| Error::file(path, cause))
}

/// [`read_idx`] for a file that is already in memory.
///
/// ```
/// let labels = sintered::io::parse_idx(&[0, 0, 8, 1, 0, 0, 0, 3, 9, 0, 4])?;
/// assert_eq!(labels.to_vec::<u8>(), [9, 0, 4]);
/// # Ok::<(), sintered::Error>(())
/// ```
///
/// # Errors
/// As for `read_idx`.
pub fn parse_idx(mut bytes: &[u8]) -> Result<Tensor> {
    unpack(&mut bytes).map_err(|cause| Error::invalid("parse_idx", cause.to_string()))
}

/// Browsers unpack downloads and keep their names, so the contents say whether a file is gzipped.
fn unpack(file: &mut dyn Read) -> io::Result<Tensor> {
    let mut reader = BufReader::new(file);
    let is_gzipped = reader.fill_buf()?.starts_with(GZIP_MAGIC);
    let tensor = if is_gzipped { decode(&mut MultiGzDecoder::new(reader)) } else { decode(&mut reader) };
    tensor.map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => invalid("it is cut short".to_owned()),
        _ => cause,
    })
}

fn decode(reader: &mut dyn Read) -> io::Result<Tensor> {
    let start = four_bytes(reader)?;
    let element = match start {
        [0, 0, 0x08, _] => ElementType::Plain(DType::U8),
        [0, 0, 0x09, _] => ElementType::I8,
        [0, 0, 0x0B, _] => ElementType::I16,
        [0, 0, 0x0C, _] => ElementType::Plain(DType::I32),
        [0, 0, 0x0D, _] => ElementType::Plain(DType::F32),
        [0, 0, 0x0E, _] => ElementType::Plain(DType::F64),
        _ => return Err(invalid(format!("it is not an IDX file: it starts with \"{}\"", start.escape_ascii()))),
    };
    let [.., rank] = start;
    let mut shape = Vec::new();
    let mut needed = element.size() as u64;
    for _ in 0..rank {
        let size = u32::from_be_bytes(four_bytes(reader)?);
        shape.push(size as usize);
        needed = needed.saturating_mul(size.into());
    }
    if needed > MAX_BYTES {
        return Err(invalid(format!("its header gives the shape {shape:?}, which is above the limit of 16 GiB")));
    }

    // Asking for one byte too many finds trailing data, and makes gzip check its checksum.
    let bytes = read_up_to(reader, needed + 1)?;
    let found = bytes.len() as u64;
    if found < needed {
        return Err(wrong_length(&shape, needed, found));
    }
    if found > needed {
        return Err(invalid(format!("it is too long: the shape {shape:?} needs {needed} bytes, but more follow")));
    }
    Encoding { element, big_endian: true }.read_tensor(&mut bytes.as_slice(), &shape).map_err(io::Error::other)
}

fn four_bytes(reader: &mut dyn Read) -> io::Result<[u8; 4]> {
    let mut bytes = [0; 4];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}

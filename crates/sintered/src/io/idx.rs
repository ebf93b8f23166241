//! IDX, the format of MNIST: two zero bytes, a type, a rank, the sizes, then the values, all big-endian.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use super::invalid;
use crate::{Element, Error, Result, Tensor};

/// The most bytes of values that a file may hold, unpacked. The 8.1 million images of MNIST8M take 6.4 GB.
const MAX_BYTES: u64 = 16 << 30;

/// Reads an IDX file, plain or gzipped, such as those of MNIST and Fashion-MNIST.
///
/// The tensor has the file's shape and type, except that 8-bit and 16-bit signed integers become `i32`.
///
/// # Errors
/// If the file is missing or damaged, holds fewer or more values than its header says, or more than 16 GiB of them.
pub fn read_idx(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    File::open(path).and_then(|file| unpack(BufReader::new(file))).map_err(|cause| Error::file(path, cause))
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
pub fn parse_idx(bytes: &[u8]) -> Result<Tensor> {
    unpack(bytes).map_err(|cause| Error::invalid("parse_idx", cause.to_string()))
}

/// Browsers unpack downloads and keep their names, so the contents say whether a file is gzipped.
fn unpack(mut source: impl BufRead) -> io::Result<Tensor> {
    let gzipped = source.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let tensor = if gzipped { decode(&mut MultiGzDecoder::new(source)) } else { decode(&mut source) };
    tensor.map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => invalid("it is cut short".to_owned()),
        _ => cause,
    })
}

fn decode(source: &mut dyn Read) -> io::Result<Tensor> {
    match word(source)? {
        [0, 0, 0x08, rank] => array(source, rank, u8::from_be_bytes),
        [0, 0, 0x09, rank] => array(source, rank, |bytes| i32::from(i8::from_be_bytes(bytes))),
        [0, 0, 0x0B, rank] => array(source, rank, |bytes| i32::from(i16::from_be_bytes(bytes))),
        [0, 0, 0x0C, rank] => array(source, rank, i32::from_be_bytes),
        [0, 0, 0x0D, rank] => array(source, rank, f32::from_be_bytes),
        [0, 0, 0x0E, rank] => array(source, rank, f64::from_be_bytes),
        start => Err(invalid(format!("it is not an IDX file: it starts with \"{}\"", start.escape_ascii()))),
    }
}

/// Reads the sizes, and then values of `N` bytes each.
fn array<T: Element, const N: usize>(
    source: &mut dyn Read,
    rank: u8,
    value: impl Fn([u8; N]) -> T,
) -> io::Result<Tensor> {
    let shape: Vec<_> = (0..rank).map(|_| Ok(u32::from_be_bytes(word(source)?) as usize)).collect::<io::Result<_>>()?;
    let needed = shape.iter().fold(N as u64, |bytes, &size| bytes.saturating_mul(size as u64));
    if needed > MAX_BYTES {
        return Err(invalid(format!("its header gives the shape {shape:?}, which is above the limit of 16 GiB")));
    }

    // The buffer grows as bytes arrive. Asking for one too many finds trailing data, and makes gzip check its sum.
    let mut bytes = Vec::new();
    source.take(needed + 1).read_to_end(&mut bytes)?;
    match bytes.len() as u64 {
        found if found < needed => {
            return Err(invalid(format!(
                "it is cut short: the shape {shape:?} needs {needed} bytes, but {found} follow"
            )));
        }
        found if found > needed => {
            return Err(invalid(format!("it is too long: the shape {shape:?} needs {needed} bytes, but more follow")));
        }
        _ => {}
    }
    let fill = |values: &mut [T]| {
        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(slot, &bytes)| *slot = value(bytes));
        Ok(())
    };
    Tensor::from_fill(shape.as_slice(), fill).map_err(io::Error::other)
}

fn word(source: &mut dyn Read) -> io::Result<[u8; 4]> {
    let mut word = [0; 4];
    source.read_exact(&mut word).map(|()| word)
}

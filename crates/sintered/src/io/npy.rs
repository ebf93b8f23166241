//! NumPy's formats: `.npy`, a short Python dict and then the values, and `.npz`, a zip archive of those.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::Path;

use sintered_ir::Layout;

use super::encoding::{Encoding, Scalar, byte_len, encode};
use super::region::{ArchiveWriter, Region};
use super::stored::{Listing, Stored};
use super::{Weights, invalid, unsupported};
use crate::atomic;
use crate::{DType, Error, Result, Tensor};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit is 10,000.
const MAX_HEADER_BYTES: usize = 1 << 16;

const SCALARS: [(&str, Scalar); 12] = [
    ("f4", Scalar::Plain(DType::F32)),
    ("f8", Scalar::Plain(DType::F64)),
    ("f2", Scalar::Plain(DType::F16)),
    ("i8", Scalar::Plain(DType::I64)),
    ("i4", Scalar::Plain(DType::I32)),
    ("u1", Scalar::Plain(DType::U8)),
    ("b1", Scalar::Plain(DType::Bool)),
    ("i1", Scalar::I8),
    ("i2", Scalar::I16),
    ("u2", Scalar::U16),
    ("u4", Scalar::U32),
    ("u8", Scalar::U64),
];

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
    atomic::replace(path.as_ref(), |out| write(tensor, out)).map_err(|cause| Error::file(path, cause))
}

/// The array of a `.npy` file.
pub(super) fn array(file: &Region) -> io::Result<Stored> {
    let mut reader = file.reader()?;
    let mut take = |count: usize| {
        let mut bytes = Vec::new();
        reader.by_ref().take(count as u64).read_to_end(&mut bytes)?;
        if bytes.len() == count { Ok(bytes) } else { Err(invalid("it is cut short inside its header".into())) }
    };
    let width = match take(8)?.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        Some(version) => return Err(invalid(format!("its format is version {}, but 3 is the last known", version[0]))),
        None => return Err(invalid("it is not a NumPy array".into())),
    };
    let header_len = take(width)?.iter().rev().fold(0, |len, &byte| len << 8 | usize::from(byte));
    if header_len > MAX_HEADER_BYTES {
        return Err(invalid(format!("its header claims {header_len} bytes, above the limit of {MAX_HEADER_BYTES}")));
    }
    let (encoding, layout) = parse_header(&String::from_utf8_lossy(&take(header_len)?))?;

    let values = file.after(8 + width + header_len);
    let (needed, there) = (layout.numel().saturating_mul(encoding.scalar.size()), values.len());
    if there > needed {
        let shape = layout.shape();
        return Err(invalid(format!("it is too long: the shape {shape:?} needs {needed} bytes, but {there} follow")));
    }
    Stored::new(values, encoding, layout)
}

/// Reads a header such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
fn parse_header(header: &str) -> io::Result<(Encoding, Layout)> {
    let header = header.replace('"', "'");
    let bad = |key: &str| invalid(format!("its header has no valid '{key}'"));
    let value =
        |key: &str| Some(header.split_once(&format!("'{key}'"))?.1.trim_start().strip_prefix(':')?.trim_start());
    let between = |key, open, close| Some(value(key)?.strip_prefix(open)?.split_once(close)?.0);

    if between("descr", '[', ']').is_some() {
        return Err(unsupported("it holds records with named fields; save each field as an array of its own".into()));
    }
    let descr = between("descr", '\'', '\'').ok_or_else(|| bad("descr"))?;
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let Some(&(_, scalar)) = SCALARS.iter().find(|pair| pair.0 == code) else {
        let what = if code.starts_with('O') { "pickled Python objects" } else { "values that are not real numbers" };
        return Err(unsupported(format!("it holds {what} (dtype {descr:?}), which is not supported")));
    };
    let big_endian = descr.starts_with('>') || (!descr.starts_with('<') && cfg!(target_endian = "big"));

    // Python 2 wrote an `L` after a long integer.
    let sizes = between("shape", '(', ')').ok_or_else(|| bad("shape"))?.trim().split_terminator(',');
    let shape: Result<Vec<usize>, _> = sizes.map(|size| size.trim().trim_end_matches('L').parse()).collect();
    let shape = shape.map_err(|_| bad("shape"))?;
    let mut order: Vec<_> = (0..shape.len()).collect();
    match value("fortran_order") {
        Some(text) if text.starts_with("True") => order.reverse(),
        Some(text) if text.starts_with("False") => {}
        _ => return Err(bad("fortran_order")),
    }
    Ok((Encoding { scalar, big_endian }, Layout::ordered(&shape, &order).map_err(|cause| invalid(cause.to_string()))?))
}

/// The arrays of a `.npz` archive.
pub(super) fn list_archive(entries: &BTreeMap<String, Region>) -> io::Result<Listing> {
    // An archive that was packed again on macOS has a second entry of each name, for the file's attributes.
    let is_array = |entry: &str| entry.ends_with(".npy") && !entry.starts_with("__MACOSX/");
    if let Some(entry) = entries.keys().next().filter(|_| !entries.keys().any(|entry| is_array(entry))) {
        return Err(invalid(format!("it is a zip archive, but not NumPy's or PyTorch's: it holds {entry:?}")));
    }
    let mut listing = Listing::default();
    for (entry, bytes) in entries {
        match entry.strip_suffix(".npy").filter(|_| is_array(entry)) {
            Some(name) => listing.add(name.to_owned(), array(bytes))?,
            None => listing.add(entry.clone(), Err(unsupported("it is not a NumPy array".into())))?,
        }
    }
    Ok(listing)
}

fn write(tensor: &Tensor, out: &mut dyn Write) -> io::Result<()> {
    let tensor = if tensor.dtype() == DType::BF16 { tensor.detach().cast(DType::F32) } else { tensor.detach() };
    let code = SCALARS.iter().find(|pair| pair.1 == Scalar::Plain(tensor.dtype())).expect("the rest are listed").0;
    let reversed = tensor.permute((0..tensor.rank()).rev().collect::<Vec<_>>());
    let fortran = reversed.is_contiguous() && !tensor.is_contiguous();
    let (order, shape) = (if fortran { "True" } else { "False" }, tensor.shape().iter().map(|size| format!("{size},")));
    let header = format!("{{'descr': '<{code}', 'fortran_order': {order}, 'shape': ({})}}", shape.collect::<String>());

    // The values start at a multiple of 64, after a line feed.
    let width = (header.len() + 11).next_multiple_of(64) - 11;
    out.write_all(&[MAGIC, &[1, 0], &(width as u16 + 1).to_le_bytes()].concat())?;
    writeln!(out, "{header:width$}")?;
    encode(if fortran { &reversed } else { &tensor }, out)
}

pub(super) fn write_archive(tensors: &BTreeMap<String, Tensor>, out: &mut dyn Write) -> io::Result<()> {
    let mut archive = ArchiveWriter::new(out);
    for (name, tensor) in tensors {
        write(tensor, archive.entry(&format!("{name}.npy"), 2 * byte_len(tensor))?)?;
    }
    archive.finish()
}

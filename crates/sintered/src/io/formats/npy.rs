//! NumPy's formats: `.npy`, a short Python dict and then the values, and `.npz`, a zip archive of those.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use sintered_ir::Layout;

use super::zip_archive::{Archive, ArchiveWriter};
use crate::io::encoding::{ElementType, Encoding, byte_len, encode};
use crate::io::error::{invalid, unsupported};
use crate::io::input::{ByteRange, SliceScanner, read_up_to};
use crate::io::stored_tensor::{Listing, StoredTensor, wrong_length};
use crate::{DType, Tensor};

pub(in crate::io) const MAGIC: &[u8] = b"\x93NUMPY";
/// A file starts with the magic number and two bytes of version. The header's length and the header follow.
const PREAMBLE_BYTES: usize = MAGIC.len() + 2;
/// NumPy's own limit is 10,000.
const MAX_HEADER_BYTES: usize = 1 << 16;

const ELEMENT_TYPES: [(&str, ElementType); 12] = [
    ("f4", ElementType::Plain(DType::F32)),
    ("f8", ElementType::Plain(DType::F64)),
    ("f2", ElementType::Plain(DType::F16)),
    ("i8", ElementType::Plain(DType::I64)),
    ("i4", ElementType::Plain(DType::I32)),
    ("u1", ElementType::Plain(DType::U8)),
    ("b1", ElementType::Plain(DType::Bool)),
    ("i1", ElementType::I8),
    ("i2", ElementType::I16),
    ("u2", ElementType::U16),
    ("u4", ElementType::U32),
    ("u8", ElementType::U64),
];

/// The array of a `.npy` file.
pub(in crate::io) fn array(file: &ByteRange) -> io::Result<StoredTensor> {
    let reader = &mut file.reader()?;
    let length_bytes = match read_header_part(reader, PREAMBLE_BYTES)?.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        Some(version) => return Err(invalid(format!("its format is version {}, but 3 is the last known", version[0]))),
        None => return Err(invalid("it is not a NumPy array".into())),
    };
    let header_len = SliceScanner(&read_header_part(reader, length_bytes)?).number(length_bytes)?;
    if header_len > MAX_HEADER_BYTES {
        return Err(invalid(format!("its header claims {header_len} bytes, above the limit of {MAX_HEADER_BYTES}")));
    }
    let header = NpyHeader::new(&read_header_part(reader, header_len)?);
    let (encoding, layout) = (header.encoding()?, header.layout()?);

    let values = file.after(PREAMBLE_BYTES + length_bytes + header_len);
    let needed = layout.numel().saturating_mul(encoding.element.size());
    if values.len() > needed {
        return Err(wrong_length(layout.shape(), needed as u64, values.len() as u64));
    }
    StoredTensor::new(values, encoding, layout)
}

fn read_header_part(reader: &mut dyn Read, count: usize) -> io::Result<Vec<u8>> {
    let bytes = read_up_to(reader, count as u64)?;
    if bytes.len() == count { Ok(bytes) } else { Err(invalid("it is cut short inside its header".into())) }
}

/// A Python dict such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`, with single quotes only.
struct NpyHeader(String);

impl NpyHeader {
    fn new(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).replace('"', "'"))
    }

    fn encoding(&self) -> io::Result<Encoding> {
        if self.enclosed_value("descr", '[', ']').is_some() {
            let cause = "it holds records with named fields; save each field as an array of its own";
            return Err(unsupported(cause.into()));
        }
        let descr = self.enclosed_value("descr", '\'', '\'').ok_or_else(|| bad_key("descr"))?;
        let (big_endian, code) = match descr.as_bytes().first() {
            Some(b'>') => (true, &descr[1..]),
            Some(b'<') => (false, &descr[1..]),
            Some(b'|' | b'=') => (cfg!(target_endian = "big"), &descr[1..]),
            _ => (cfg!(target_endian = "big"), descr),
        };
        let Some(&(_, element)) = ELEMENT_TYPES.iter().find(|(known, _)| *known == code) else {
            let what =
                if code.starts_with('O') { "pickled Python objects" } else { "values that are not real numbers" };
            return Err(unsupported(format!("it holds {what} (dtype {descr:?}), which is not supported")));
        };
        Ok(Encoding { element, big_endian })
    }

    fn layout(&self) -> io::Result<Layout> {
        let sizes = self.enclosed_value("shape", '(', ')').ok_or_else(|| bad_key("shape"))?;
        let mut shape = Vec::new();
        for size in sizes.trim().split_terminator(',') {
            // Python 2 wrote an `L` after a long integer.
            shape.push(size.trim().trim_end_matches('L').parse().map_err(|_| bad_key("shape"))?);
        }
        let mut order: Vec<_> = (0..shape.len()).collect();
        match self.text_after_key("fortran_order") {
            Some(text) if text.starts_with("True") => order.reverse(),
            Some(text) if text.starts_with("False") => {}
            _ => return Err(bad_key("fortran_order")),
        }
        Layout::ordered(&shape, &order).map_err(|cause| invalid(cause.to_string()))
    }

    /// The rest of the header, from the value of `key` on.
    fn text_after_key(&self, key: &str) -> Option<&str> {
        let (_, rest) = self.0.split_once(format!("'{key}'").as_str())?;
        Some(rest.trim_start().strip_prefix(':')?.trim_start())
    }

    /// What stands between the brackets or quotes of the value of `key`.
    fn enclosed_value(&self, key: &str, open: char, close: char) -> Option<&str> {
        let (inside, _) = self.text_after_key(key)?.strip_prefix(open)?.split_once(close)?;
        Some(inside)
    }
}

fn bad_key(key: &str) -> io::Error {
    invalid(format!("its header has no valid '{key}'"))
}

/// The arrays of a `.npz` archive.
pub(super) fn list_archive(archive: &Archive) -> io::Result<Listing> {
    let has_arrays = archive.names.iter().any(|entry| array_name(entry).is_some());
    if !has_arrays && let Some(entry) = archive.names.first() {
        return Err(invalid(format!("it is a zip archive, but not NumPy's or PyTorch's: it holds {entry:?}")));
    }
    let mut listing = Listing::default();
    for entry in &archive.names {
        match array_name(entry) {
            Some(name) => listing.push_or_pass_over(name.to_owned(), array(&archive.entries[entry]))?,
            None => listing.push_or_pass_over(entry.clone(), Err(unsupported("it is not a NumPy array".into())))?,
        }
    }
    Ok(listing)
}

/// The name of the array in an entry of an archive, if it holds one.
fn array_name(entry: &str) -> Option<&str> {
    // An archive that was packed again on macOS has a second entry of each name, for the file's attributes.
    if entry.starts_with("__MACOSX/") { None } else { entry.strip_suffix(".npy") }
}

/// Writes a `.npy` file of version 1.0.
pub(in crate::io) fn write(tensor: &Tensor, out: &mut dyn Write) -> io::Result<()> {
    let tensor = if tensor.dtype() == DType::BF16 { tensor.detach().cast(DType::F32) } else { tensor.detach() };
    let own_element = ElementType::Plain(tensor.dtype());
    let (code, _) = ELEMENT_TYPES.iter().find(|(_, element)| *element == own_element).expect("the rest are listed");

    // Fortran order is the row-major order of the tensor with its axes reversed.
    let mut axes: Vec<_> = (0..tensor.rank()).collect();
    axes.reverse();
    let reversed = tensor.permute(axes.as_slice());
    let is_fortran = reversed.is_contiguous() && !tensor.is_contiguous();

    let mut sizes = String::new();
    for size in tensor.shape() {
        sizes += &format!("{size},");
    }
    let fortran_order = if is_fortran { "True" } else { "False" };
    let header = format!("{{'descr': '<{code}', 'fortran_order': {fortran_order}, 'shape': ({sizes})}}");

    // The header is padded with spaces and ends in a line feed, so that the values start at a multiple of 64.
    let header_start = PREAMBLE_BYTES + size_of::<u16>();
    let header_len = (header_start + header.len() + 1).next_multiple_of(64) - header_start;
    out.write_all(MAGIC)?;
    out.write_all(&[1, 0])?;
    out.write_all(&(header_len as u16).to_le_bytes())?;
    writeln!(out, "{header:width$}", width = header_len - 1)?;
    encode(if is_fortran { &reversed } else { &tensor }, out)
}

/// Writes a `.npz` archive.
pub(in crate::io) fn write_archive(tensors: &BTreeMap<String, Tensor>, out: &mut dyn Write) -> io::Result<()> {
    let mut archive = ArchiveWriter::new(out);
    for (name, tensor) in tensors {
        // A `bf16` tensor takes twice its size, as `f32`.
        let most_bytes = 2 * byte_len(tensor);
        write(tensor, archive.entry(&format!("{name}.npy"), most_bytes)?)?;
    }
    archive.finish()
}

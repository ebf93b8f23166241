//! The safetensors format: a length, a JSON header, then little-endian values.

use std::collections::BTreeMap;
use std::io::{self, Write};

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Map, Value, json};
use sintered_core::internal::sorting;

use crate::io::encoding::{ElementType, Encoding, byte_len, encode};
use crate::io::error::{invalid, unsupported};
use crate::io::float8::Float8;
use crate::io::input::{ByteRange, InputFile};
use crate::io::stored_tensor::{Listing, StoredTensor, row_major};
use crate::{DType, Tensor};

/// The format's own limit.
pub(super) const MAX_HEADER_BYTES: usize = 100_000_000;
/// The header's length comes first, as a little-endian `u64`.
const LENGTH_BYTES: usize = 8;
const METADATA_KEY: &str = "__metadata__";

const ELEMENT_TYPES: [(ElementType, Dtype); 18] = [
    (ElementType::Plain(DType::F32), Dtype::F32),
    (ElementType::Plain(DType::F64), Dtype::F64),
    (ElementType::Plain(DType::BF16), Dtype::BF16),
    (ElementType::Plain(DType::F16), Dtype::F16),
    (ElementType::Plain(DType::I64), Dtype::I64),
    (ElementType::Plain(DType::I32), Dtype::I32),
    (ElementType::Plain(DType::U8), Dtype::U8),
    (ElementType::Plain(DType::Bool), Dtype::BOOL),
    (ElementType::I8, Dtype::I8),
    (ElementType::I16, Dtype::I16),
    (ElementType::U16, Dtype::U16),
    (ElementType::U32, Dtype::U32),
    (ElementType::U64, Dtype::U64),
    (ElementType::F8(Float8::E4M3), Dtype::F8_E4M3),
    (ElementType::F8(Float8::E5M2), Dtype::F8_E5M2),
    (ElementType::F8(Float8::E4M3Fnuz), Dtype::F8_E4M3FNUZ),
    (ElementType::F8(Float8::E5M2Fnuz), Dtype::F8_E5M2FNUZ),
    (ElementType::F8(Float8::E8M0), Dtype::F8_E8M0),
];

/// Reads the header, and checks it against the length of the file.
pub(super) fn list(file: &InputFile) -> io::Result<Listing> {
    let header_len = read_header_len(file)?;
    // Parsing also checks that the offsets leave no gaps and agree with the shapes.
    let header: Metadata = serde_json::from_slice(&file.bytes(LENGTH_BYTES, header_len)?)
        .map_err(|cause| invalid(format!("its header is not valid: {cause}")))?;
    let all_values = ByteRange::whole_file(file).after(LENGTH_BYTES + header_len);
    let (needed, found) = (header.data_len(), all_values.len());
    if needed != found {
        let fault = if needed > found { "it is cut short" } else { "it is too long" };
        return Err(invalid(format!("{fault}: its tensors need {needed} bytes, but {found} follow the header")));
    }

    let mut listing = Listing::default();
    if let Some(metadata) = header.metadata() {
        for (key, text) in metadata {
            listing.metadata.insert(key.clone(), text.clone());
        }
    }
    for name in header.offset_keys() {
        let entry = header.info(&name).expect("the header has given this name");
        let values = all_values.after(entry.data_offsets.0);
        let tensor = match ELEMENT_TYPES.iter().find(|(_, dtype)| *dtype == entry.dtype) {
            Some(&(element, _)) => {
                StoredTensor::new(values, Encoding::little_endian(element), row_major(&entry.shape)?)
            }
            None => Err(unsupported(format!("it has the dtype {}, which is not supported", entry.dtype))),
        };
        listing.push_or_pass_over(name, tensor)?;
    }
    Ok(listing)
}

fn read_header_len(file: &InputFile) -> io::Result<usize> {
    let Some(&bytes) = file.bytes(0, LENGTH_BYTES)?.first_chunk() else {
        return Err(invalid(format!("it has only {} bytes, too few for a safetensors file", file.len())));
    };
    let header_len = u64::from_le_bytes(bytes);
    if header_len > MAX_HEADER_BYTES as u64 {
        return Err(invalid(format!("its header claims {header_len} bytes, above the limit of {MAX_HEADER_BYTES}")));
    }
    let rest = file.len() - LENGTH_BYTES;
    if header_len as usize > rest {
        return Err(invalid(format!("it is cut short: its header needs {header_len} bytes, but {rest} follow")));
    }
    Ok(header_len as usize)
}

/// The `safetensors` crate's writer orders metadata at random and does not flush to the disk, so it is not used.
pub(in crate::io) fn write(
    tensors: &BTreeMap<String, Tensor>,
    metadata: &BTreeMap<String, String>,
    out: &mut dyn Write,
) -> io::Result<()> {
    // The widest dtypes go first, which keeps every tensor aligned.
    let mut in_file_order: Vec<_> = tensors.iter().collect();
    sorting::sort_by(&mut in_file_order, |(_, a), (_, b)| b.dtype().size().cmp(&a.dtype().size()));

    let header = header(&in_file_order, metadata)?;
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    for (_, tensor) in &in_file_order {
        encode(tensor, out)?;
    }
    Ok(())
}

/// The JSON for tensors that follow one another in this order, padded with spaces so that the first is aligned.
fn header(tensors: &[(&String, &Tensor)], metadata: &BTreeMap<String, String>) -> io::Result<Vec<u8>> {
    let mut entries = Map::new();
    entries.insert(METADATA_KEY.to_owned(), json!(metadata));
    let mut start = 0;
    for &(name, tensor) in tensors {
        let own_element = ElementType::Plain(tensor.dtype());
        let (_, dtype) = ELEMENT_TYPES.iter().find(|(element, _)| *element == own_element).expect("all are listed");
        let end = start + byte_len(tensor);
        let entry = json!({ "dtype": dtype.to_string(), "shape": tensor.shape(), "data_offsets": [start, end] });
        if entries.insert(name.clone(), entry).is_some() {
            return Err(io::Error::other(format!("the format keeps the name {name:?} for itself")));
        }
        start = end;
    }
    let mut header = Value::Object(entries).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err(io::Error::other(format!("names and metadata take more than {MAX_HEADER_BYTES} bytes")));
    }
    Ok(header)
}

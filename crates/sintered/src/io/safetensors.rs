//! The safetensors format: a length, a JSON header, then little-endian values.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Map, json};
use sintered_core::internal::sorting::{self, by_name};

use super::encoding::{Encoding, Scalar, byte_len, encode};
use super::float8::Float8;
use super::region::Region;
use super::source::Source;
use super::stored::{Listing, Stored, row_major};
use super::{invalid, unsupported};
use crate::{DType, Tensor};

/// The format's own limit.
pub(super) const MAX_HEADER_BYTES: usize = 100_000_000;
const METADATA_KEY: &str = "__metadata__";

const SCALARS: [(Scalar, Dtype); 18] = [
    (Scalar::Plain(DType::F32), Dtype::F32),
    (Scalar::Plain(DType::F64), Dtype::F64),
    (Scalar::Plain(DType::BF16), Dtype::BF16),
    (Scalar::Plain(DType::F16), Dtype::F16),
    (Scalar::Plain(DType::I64), Dtype::I64),
    (Scalar::Plain(DType::I32), Dtype::I32),
    (Scalar::Plain(DType::U8), Dtype::U8),
    (Scalar::Plain(DType::Bool), Dtype::BOOL),
    (Scalar::I8, Dtype::I8),
    (Scalar::I16, Dtype::I16),
    (Scalar::U16, Dtype::U16),
    (Scalar::U32, Dtype::U32),
    (Scalar::U64, Dtype::U64),
    (Scalar::F8(Float8::E4M3), Dtype::F8_E4M3),
    (Scalar::F8(Float8::E5M2), Dtype::F8_E5M2),
    (Scalar::F8(Float8::E4M3Fnuz), Dtype::F8_E4M3FNUZ),
    (Scalar::F8(Float8::E5M2Fnuz), Dtype::F8_E5M2FNUZ),
    (Scalar::F8(Float8::E8M0), Dtype::F8_E8M0),
];

/// Reads the header, and checks it against the length of the file.
pub(super) fn list(source: &Source) -> io::Result<Listing> {
    let Ok(header_len) = source.bytes(0, 8)?.try_into() else {
        return Err(invalid(format!("it has only {} bytes, too few for a safetensors file", source.len())));
    };
    let header_len = u64::from_le_bytes(header_len);
    if header_len > MAX_HEADER_BYTES as u64 {
        return Err(invalid(format!("its header claims {header_len} bytes, above the limit of {MAX_HEADER_BYTES}")));
    }
    let (header_len, rest) = (header_len as usize, source.len() - 8);
    let Some(there) = rest.checked_sub(header_len) else {
        return Err(invalid(format!("it is cut short: its header needs {header_len} bytes, but {rest} follow")));
    };

    // Parsing also checks that the offsets leave no gaps and agree with the shapes.
    let header: Metadata = serde_json::from_slice(&source.bytes(8, header_len)?)
        .map_err(|cause| invalid(format!("its header is not valid: {cause}")))?;
    let needed = header.data_len();
    if needed != there {
        let fault = if needed > there { "it is cut short" } else { "it is too long" };
        return Err(invalid(format!("{fault}: its tensors need {needed} bytes, but {there} follow the header")));
    }

    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    sorting::sort_by_key(&mut entries, |(_, entry)| entry.data_offsets);
    let metadata = by_name(header.metadata().clone().into_iter().flatten());
    let mut listing = Listing { metadata, ..Listing::default() };
    for (name, entry) in entries {
        let values = Region::whole(source).after(8 + header_len + entry.data_offsets.0);
        let tensor = match SCALARS.iter().find(|pair| pair.1 == entry.dtype) {
            Some(&(scalar, _)) => Stored::new(values, Encoding::little(scalar), row_major(&entry.shape)?),
            None => Err(unsupported(format!("it has the dtype {}, which is not supported", entry.dtype))),
        };
        listing.add(name, tensor)?;
    }
    Ok(listing)
}

/// The `safetensors` crate's writer orders metadata at random and does not flush to the disk, so it is not used.
pub(super) fn write<'a>(
    tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
    metadata: &BTreeMap<String, String>,
    out: &mut dyn Write,
) -> io::Result<()> {
    // Widest first, which keeps every tensor aligned.
    let mut tensors: Vec<_> = tensors.into_iter().collect();
    sorting::sort_by_key(&mut tensors, |(_, tensor)| Reverse(tensor.dtype().size()));

    let (mut header, mut start) = (Map::from_iter([(METADATA_KEY.to_owned(), json!(metadata))]), 0);
    for &(name, tensor) in &tensors {
        let dtype = SCALARS.iter().find(|pair| pair.0 == Scalar::Plain(tensor.dtype())).expect("all are listed").1;
        let end = start + byte_len(tensor);
        let entry = json!({ "dtype": dtype, "shape": tensor.shape(), "data_offsets": [start, end] });
        if header.insert(name.clone(), entry).is_some() {
            return Err(io::Error::other(format!("the format keeps the name {name:?} for itself")));
        }
        start = end;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err(io::Error::other(format!("names and metadata take more than {MAX_HEADER_BYTES} bytes")));
    }

    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    tensors.into_iter().try_for_each(|(_, tensor)| encode(tensor, out))
}

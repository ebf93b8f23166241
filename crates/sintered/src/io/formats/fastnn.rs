//! fastnn's `.fdl` files: a magic number, a version and a count, and then each tensor's name, shape and `f32` values.
//! Every count, length and size is a little-endian `u32`.

use std::io;

use crate::DType;
use crate::io::encoding::{ElementType, Encoding};
use crate::io::error::invalid;
use crate::io::input::{ByteRange, InputFile, RangeScanner};
use crate::io::stored_tensor::{Listing, NamingScheme, StoredTensor, row_major};

pub(super) const MAGIC: &[u8] = &0x4644_4C00u32.to_le_bytes();

pub(super) fn list(file: &InputFile) -> io::Result<Listing> {
    let mut rest = RangeScanner(ByteRange::whole_file(file).after(MAGIC.len()));
    let version = rest.number(4)?;
    if version != 1 {
        return Err(invalid(format!("it is a fastnn file of version {version}, but only version 1 is known")));
    }
    let mut listing = Listing { naming: NamingScheme::Fastnn, ..Listing::default() };
    for _ in 0..rest.number(4)? {
        let name_len = rest.number(4)?;
        let name = String::from_utf8(rest.take(name_len)?.to_vec()?)
            .map_err(|_| invalid("it is damaged: a name is not UTF-8".into()))?;
        let tensor = take_tensor(&mut rest, &name)?;
        listing.push(name, tensor);
    }
    match rest.0.len() {
        0 => Ok(listing),
        extra => Err(invalid(format!("it is too long: {extra} bytes follow its last tensor"))),
    }
}

fn take_tensor(rest: &mut RangeScanner, name: &str) -> io::Result<StoredTensor> {
    let rank = rest.number(4)?;
    if rank > sintered_ir::MAX_RANK {
        return Err(invalid(format!("{name:?} claims {rank} axes")));
    }
    let mut shape = Vec::new();
    for _ in 0..rank {
        shape.push(rest.number(4)?);
    }
    let layout = row_major(&shape)?;
    let values = rest.take(layout.numel().saturating_mul(size_of::<f32>()))?;
    StoredTensor::new(values, Encoding::little_endian(ElementType::Plain(DType::F32)), layout)
}

//! Reading the bytes of a file by offset. Nothing here knows about tensors.
//!
//! An [`InputFile`] is a whole file, on the disk or in memory. A [`ByteRange`] is a part of one that has not been read
//! yet, and may be compressed. The scanners take numbers and runs of bytes off the front of a slice or a range.

mod byte_range;
mod disk_file;
mod input_file;
mod scanner;

pub(super) use self::byte_range::{ByteRange, EntryFormat, read_up_to};
pub(super) use self::input_file::InputFile;
pub(super) use self::scanner::{RangeScanner, SliceScanner};

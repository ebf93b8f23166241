//! Telling the format of a file from its first bytes, whatever its name, and handing it to that format's reader.

use std::io;

use super::zip_archive::Archive;
use super::{fastnn, npy, pytorch, safetensors};
use crate::io::error::invalid;
use crate::io::input::{ByteRange, InputFile};
use crate::io::stored_tensor::Listing;
use crate::{Error, Result};

/// The tensors of a file may take this many bytes, and `MAX_GROWTH` times the file's size on top. Compression and views
/// could otherwise make a small file fill all memory.
const ALWAYS_ALLOWED_BYTES: usize = 1 << 30;
const MAX_GROWTH: usize = 100;

pub(super) enum FileFormat {
    Safetensors,
    /// NumPy's `.npz`, or a file of PyTorch 1.6 or later.
    Zip,
    Npy,
    /// A file of an older PyTorch.
    Pickle,
    Fastnn,
    ShardIndex,
    /// Not tensors, with what it is instead.
    Other(String),
}

impl FileFormat {
    /// The format of a file that starts with `head`.
    pub fn of(head: &[u8]) -> Self {
        match head {
            // Safetensors has no magic number, and starts with the length of its header as 8 bytes. The low ones could
            // be any other format's magic number, so the zeros of the high ones are looked for first.
            [_, _, _, _, 0, 0, 0, 0] | [_, _, _, _, 0, _, 0, 0, b'{', ..] => Self::Safetensors,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            [0x80, 2..=5, ..] => Self::Pickle,
            _ if head.starts_with(npy::MAGIC) => Self::Npy,
            _ if head.starts_with(fastnn::MAGIC) => Self::Fastnn,
            _ if head.len() < 8 => Self::Other(format!("it has only {} bytes, too few to hold tensors", head.len())),
            _ if opening_text(head).starts_with(b"{") => Self::ShardIndex,
            _ => Self::Other(match failed_download(head) {
                Some(cause) => cause.into(),
                None => format!("it is in no known format: it starts with \"{}\"", head[..8].escape_ascii()),
            }),
        }
    }
}

pub(super) fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

fn opening_text(head: &[u8]) -> &[u8] {
    without_byte_order_mark(head).trim_ascii_start()
}

/// What to say if a failed download or checkout has left some text in a file's place.
pub(in crate::io) fn failed_download(head: &[u8]) -> Option<&'static str> {
    const PAGE_OPENINGS: [&str; 6] = ["<!doctype", "<html", "<head", "<body", "<?xml", "<!--"];
    let text = opening_text(head).to_ascii_lowercase();
    if text.starts_with(b"version https://git-lfs") {
        return Some("it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`");
    }
    let is_page = PAGE_OPENINGS.iter().any(|tag| text.starts_with(tag.as_bytes()));
    is_page.then_some("it is an HTML or XML page; the download probably failed")
}

/// Lists a file that holds its tensors itself, unlike an index of shards.
pub(in crate::io) fn list_single_file(file: &InputFile) -> Result<Listing> {
    list_by_format(file).map_err(|cause| Error::file(file.path(), cause))
}

fn list_by_format(file: &InputFile) -> io::Result<Listing> {
    let listing = match FileFormat::of(&file.head()?) {
        FileFormat::Safetensors => safetensors::list(file),
        FileFormat::Zip => {
            let archive = Archive::open(file)?;
            match pytorch::root_folder(&archive) {
                Some(root) => pytorch::list_archive(&archive, root),
                None => npy::list_archive(&archive),
            }
        }
        FileFormat::Npy => {
            let mut listing = Listing::default();
            listing.push(String::new(), npy::array(&ByteRange::whole_file(file))?);
            Ok(listing)
        }
        FileFormat::Pickle => pytorch::list_legacy(file),
        FileFormat::Fastnn => fastnn::list(file),
        FileFormat::ShardIndex => Err(invalid("it is JSON, not a file of tensors".into())),
        FileFormat::Other(cause) => Err(invalid(cause)),
    }?;
    check_growth(&listing, file.len())?;
    Ok(listing)
}

fn check_growth(listing: &Listing, file_len: usize) -> io::Result<()> {
    let mut total = 0usize;
    for (_, tensor) in &listing.tensors {
        total = total.saturating_add(tensor.unpacked_bytes());
    }
    if total > file_len.saturating_mul(MAX_GROWTH).saturating_add(ALWAYS_ALLOWED_BYTES) {
        let limit = format!("1 GiB plus {MAX_GROWTH} times that");
        return Err(invalid(format!(
            "it has {file_len} bytes but would unpack to {total}, above the limit of {limit}"
        )));
    }
    Ok(())
}

//! Which format a file of tensors is in. Its first bytes say so, whatever its name.

use std::io;
use std::path::Path;

use super::region::Region;
use super::source::Source;
use super::stored::Listing;
use super::{fastnn, folder, invalid, npy, pytorch, safetensors, shards};
use crate::{Error, Result};

pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The tensors of a file may take this many bytes, and this many times the file's size on top. Compression and views
/// could otherwise make a small file fill all memory.
const FREE_BYTES: usize = 1 << 30;
const MAX_GROWTH: usize = 100;

enum Format {
    Safetensors,
    Zip,
    Npy,
    Pickle,
    Fastnn,
    Index,
    /// Not tensors, with what it is instead.
    Other(String),
}

fn opening_text(head: &[u8]) -> &[u8] {
    head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).trim_ascii_start()
}

/// What to say if a failed download or checkout has left some text in a file's place.
pub(super) fn stand_in(bytes: &[u8]) -> Option<&'static str> {
    let text = opening_text(bytes).to_ascii_lowercase();
    if text.starts_with(b"version https://git-lfs") {
        return Some("it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`");
    }
    let is_page =
        ["<!doctype", "<html", "<head", "<body", "<?xml", "<!--"].iter().any(|tag| text.starts_with(tag.as_bytes()));
    is_page.then_some("it is an HTML or XML page; the download probably failed")
}

/// The format of a file that starts with `bytes`.
fn detect(bytes: &[u8]) -> Format {
    match (bytes, opening_text(bytes)) {
        // The length of a header may start with any byte, but no text holds zeros.
        ([_, _, _, _, 0, 0, 0, 0] | [_, _, _, _, 0, _, 0, 0, b'{', ..], _) => Format::Safetensors,
        ([b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..], _) => Format::Zip,
        ([0x80, 2..=5, ..], _) => Format::Pickle,
        _ if bytes.starts_with(npy::MAGIC) => Format::Npy,
        _ if bytes.starts_with(fastnn::MAGIC) => Format::Fastnn,
        _ if bytes.len() < 8 => Format::Other(format!("it has only {} bytes, too few to hold tensors", bytes.len())),
        (_, [b'{', ..]) => Format::Index,
        _ => Format::Other(match stand_in(bytes) {
            Some(cause) => cause.into(),
            None => format!("it is in no known format: it starts with \"{}\"", bytes[..8].escape_ascii()),
        }),
    }
}

/// Opens a file, or the file of weights in a model's folder.
pub(super) fn open(path: &Path) -> Result<Source> {
    if path.is_dir() { Source::open(&folder::weights_in(path)?) } else { Source::open(path) }
}

/// Lists a file of tensors, or all the shards of an index. It is an error if all that it holds is passed over.
pub(super) fn list(source: &Source) -> Result<Listing> {
    let in_file = |cause| Error::file(source.path(), cause);
    let listing = match detect(&source.head().map_err(in_file)?) {
        Format::Index => shards::list(source)?,
        _ => list_one(source)?,
    };
    match listing.passed_over.first_key_value().filter(|_| listing.tensors.is_empty()) {
        Some((name, why)) if name.is_empty() => Err(in_file(invalid(why.clone()))),
        Some((name, why)) => Err(in_file(invalid(format!("it has no tensor that can be read; {name:?}: {why}")))),
        None => Ok(listing),
    }
}

/// Lists a file that holds its tensors itself.
pub(super) fn list_one(source: &Source) -> Result<Listing> {
    let listing = source.head().and_then(|head| match detect(&head) {
        Format::Safetensors => safetensors::list(source),
        Format::Zip => Region::entries(source).and_then(|entries| match pytorch::root(&entries) {
            Some(root) => pytorch::list_archive(&entries, root),
            None => npy::list_archive(&entries),
        }),
        Format::Npy => npy::array(&Region::whole(source))
            .map(|array| Listing { tensors: vec![(String::new(), array)], ..Listing::default() }),
        Format::Pickle => pytorch::list_old(source),
        Format::Fastnn => fastnn::list(source),
        Format::Index => Err(invalid("it is JSON, not a file of tensors".into())),
        Format::Other(cause) => Err(invalid(cause)),
    });
    listing.and_then(|listing| check_growth(listing, source.len())).map_err(|cause| Error::file(source.path(), cause))
}

fn check_growth(listing: Listing, size: usize) -> io::Result<Listing> {
    let total = listing.tensors.iter().fold(0usize, |total, (_, tensor)| total.saturating_add(tensor.cost()));
    if total > size.saturating_mul(MAX_GROWTH).saturating_add(FREE_BYTES) {
        let limit = format!("1 GiB plus {MAX_GROWTH} times that");
        return Err(invalid(format!("it has {size} bytes but would unpack to {total}, above the limit of {limit}")));
    }
    Ok(listing)
}

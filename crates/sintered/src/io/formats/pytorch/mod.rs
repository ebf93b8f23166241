//! PyTorch's own files: a pickle that describes tensors, and the storages that they are views of.
//!
//! Since PyTorch 1.6 these are entries of a zip archive. In the legacy form before that, they follow one another.

mod flatten;
mod objects;
mod pickle;
mod write;

use std::io;

use foldhash::HashMap;

use self::flatten::flatten;
use self::pickle::{MAX_PICKLE_BYTES, ParsedPickle};
pub(in crate::io) use self::write::write;
use super::zip_archive::Archive;
use crate::io::error::invalid;
use crate::io::input::{ByteRange, InputFile, RangeScanner, SliceScanner};
use crate::io::stored_tensor::Listing;

/// The pickled number that opens a legacy file, after the two bytes that name the protocol.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// The folder that holds the pickle, with its slash, if the archive is PyTorch's.
pub(super) fn root_folder(archive: &Archive) -> Option<&str> {
    for name in &archive.names {
        if let Some(root) = name.strip_suffix("data.pkl")
            && let Some((_, below_top_folder)) = root.split_once('/')
            && !below_top_folder.contains('/')
        {
            return Some(root);
        }
    }
    None
}

pub(super) fn list_archive(archive: &Archive, root: &str) -> io::Result<Listing> {
    let entry = |name: &str| archive.entries.get(&format!("{root}{name}"));
    if entry("constants.pkl").is_some() {
        return Err(invalid("it is a TorchScript program; save `torch.jit.load(path).state_dict()` instead".into()));
    }
    let bytes = match entry("data.pkl") {
        Some(pickle) if pickle.len() <= MAX_PICKLE_BYTES => pickle.to_vec()?,
        _ => return Err(pickle::too_large()),
    };
    let big_endian = match entry("byteorder") {
        Some(order) => order.first(3).to_vec()? == b"big",
        None => false,
    };
    let contents = pickle::parse(&mut SliceScanner(&bytes))?;
    flatten(&contents, big_endian, &|key| entry(&format!("data/{key}")).cloned())
}

pub(super) fn list_legacy(file: &InputFile) -> io::Result<Listing> {
    if !file.bytes(0, 32)?.windows(LEGACY_MAGIC.len()).any(|start| start == LEGACY_MAGIC) {
        return Err(invalid("it is a plain pickle, not a file from `torch.save`".into()));
    }
    // Only parsing the pickles tells where they end, so ever more of the file is read until they fit.
    let mut read_len = 1 << 16;
    loop {
        let start = file.bytes(0, read_len)?;
        let mut rest = SliceScanner(&start);
        match LegacyHeader::parse(&mut rest) {
            Ok(header) => return header.list(ByteRange::whole_file(file).after(start.len() - rest.0.len())),
            Err(cause) if read_len >= file.len().min(MAX_PICKLE_BYTES) => return Err(cause),
            Err(_) => read_len *= 2,
        }
    }
}

/// The pickles at the start of a legacy file that matter.
struct LegacyHeader<'a> {
    /// What was given to `torch.save`.
    contents: ParsedPickle<'a>,
    /// The keys of the storages, in the order in which those follow.
    storage_keys: ParsedPickle<'a>,
}

impl<'a> LegacyHeader<'a> {
    fn parse(bytes: &mut SliceScanner<'a>) -> io::Result<Self> {
        // The magic number, the version, and a description of the machine come first.
        for _ in 0..3 {
            pickle::parse(bytes)?;
        }
        Ok(Self { contents: pickle::parse(bytes)?, storage_keys: pickle::parse(bytes)? })
    }

    /// `after_header` holds the storages. Each is its count of elements in 8 bytes, and then those elements.
    fn list(&self, after_header: ByteRange) -> io::Result<Listing> {
        let element_sizes = self.contents.objects.element_sizes();
        let ParsedPickle { objects, root } = &self.storage_keys;
        let mut rest = RangeScanner(after_header);
        let mut storages = HashMap::default();
        for &key in objects.items(*root)? {
            let key = objects.text(key)?.to_owned();
            let Some(&element_size) = element_sizes.get(&key) else {
                return Err(invalid(format!("it is damaged: no tensor uses storage {key:?}")));
            };
            let len = rest.number(8)?.saturating_mul(element_size);
            storages.insert(key, rest.take(len)?);
        }
        flatten(&self.contents, false, &|key| storages.get(key).cloned())
    }
}

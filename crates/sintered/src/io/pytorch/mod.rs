//! PyTorch's own files: a pickle that describes tensors, and the storages that they are views of.
//!
//! Since PyTorch 1.6 these are entries of a zip archive. Before, they followed one another.

mod objects;
mod pickle;
mod write;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;

use self::objects::{Id, Object, Objects, View};
pub(super) use self::write::write;
use super::bytes::{Bytes, Rest};
use super::encoding::Encoding;
use super::invalid;
use super::region::Region;
use super::source::Source;
use super::stored::{Dialect, Listing, Stored};

/// The pickled number that opens a file of the old form, after the two bytes that name the protocol.
const OLD_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// A pickle holds any NumPy arrays that were saved beside the tensors.
const MAX_PICKLE_BYTES: usize = 1 << 30;
/// For all the names and text in a pickle, once it is flattened.
const MAX_TEXT_BYTES: usize = 100_000_000;
/// Of the objects that are passed over. A checkpoint may list a million paths.
const MAX_REPORTED: usize = 1000;
const MAX_DEPTH: usize = 32;

/// The folder of the pickle, with its slash, if the archive is PyTorch's.
pub(super) fn root(entries: &BTreeMap<String, Region>) -> Option<&str> {
    entries.keys().filter_map(|name| name.strip_suffix("data.pkl")).find(|root| root.matches('/').count() == 1)
}

pub(super) fn list_archive(entries: &BTreeMap<String, Region>, root: &str) -> io::Result<Listing> {
    let entry = |name: &str| entries.get(&format!("{root}{name}"));
    if entry("constants.pkl").is_some() {
        return Err(invalid("it is a TorchScript program; save `torch.jit.load(path).state_dict()` instead".into()));
    }
    let pickle = entry("data.pkl").filter(|pickle| pickle.len() <= MAX_PICKLE_BYTES);
    let pickle = pickle
        .ok_or_else(|| invalid(format!("its pickle is above the limit of {MAX_PICKLE_BYTES} bytes")))?
        .to_vec()?;
    let big_endian = entry("byteorder").map(|order| order.first(3).to_vec()).transpose()?.is_some_and(|o| o == b"big");
    let (objects, top) = pickle::parse(&mut Bytes(&pickle))?;
    flatten(&objects, top, big_endian, &|key| entry(&format!("data/{key}")).cloned())
}

/// The old form: five pickles, of which the fourth is the contents and the fifth lists the storages that follow.
pub(super) fn list_old(source: &Source) -> io::Result<Listing> {
    if !source.bytes(0, 32)?.windows(OLD_MAGIC.len()).any(|start| start == OLD_MAGIC) {
        return Err(invalid("it is a plain pickle, not a file from `torch.save`".into()));
    }
    // Only parsing the pickles tells where they end, so ever more of the file is read until they fit.
    let mut len = 1 << 16;
    loop {
        let start = source.bytes(0, len)?;
        let mut bytes = Bytes(&start);
        match (0..5).map(|_| pickle::parse(&mut bytes)).collect::<io::Result<Vec<_>>>() {
            Ok(pickles) => {
                let storages = Region::whole(source).after(start.len() - bytes.0.len());
                return list_storages(&pickles[3], &pickles[4], Rest(storages));
            }
            Err(cause) if len >= source.len().min(MAX_PICKLE_BYTES) => return Err(cause),
            Err(_) => len *= 2,
        }
    }
}

/// Each storage of the old form is its count of elements, and then those.
fn list_storages((objects, top): &(Objects, Id), (keys, list): &(Objects, Id), mut rest: Rest) -> io::Result<Listing> {
    let sizes = objects.element_sizes();
    let mut storages = BTreeMap::new();
    for &key in keys.items(*list)? {
        let key = keys.text(key)?;
        let size = sizes.get(key).ok_or_else(|| invalid(format!("it is damaged: no tensor uses storage {key:?}")))?;
        let len = rest.number(8)?.saturating_mul(*size);
        storages.insert(key, rest.take(len)?);
    }
    flatten(objects, *top, false, &|key| storages.get(key).cloned())
}

fn flatten(
    objects: &Objects,
    top: Id,
    big_endian: bool,
    storage: &dyn Fn(&str) -> Option<Region>,
) -> io::Result<Listing> {
    let mut walk = Walk { objects, name: String::new(), room: MAX_TEXT_BYTES, found: Found::default() };
    walk.visit(top, 0, false)?;
    let Found { views, metadata, passed_over, mut sections } = walk.found;
    let stored = |(name, view): (String, &View)| {
        let values = storage(view.storage).ok_or_else(|| invalid(format!("it lacks the values of {name:?}")))?;
        let values = values.after(view.offset.saturating_mul(view.scalar.size()));
        let stored = Stored::new(values, Encoding { scalar: view.scalar, big_endian }, view.layout.clone());
        let stored = stored.map_err(|cause| invalid(format!("{name:?}: {cause}")))?;
        Ok((name, stored))
    };
    sections.retain(|section| !section.is_empty());
    let tensors = views.into_iter().map(stored).collect::<io::Result<_>>()?;
    Ok(Listing { tensors, metadata, passed_over, dialect: Dialect::Nested(sections) })
}

#[derive(Default)]
struct Found<'a> {
    views: Vec<(String, &'a View<'a>)>,
    metadata: BTreeMap<String, String>,
    passed_over: BTreeMap<String, String>,
    sections: Vec<String>,
}

/// Joins the keys and indices on the way to each tensor with dots.
struct Walk<'a> {
    objects: &'a Objects<'a>,
    name: String,
    /// Objects can be shared, so a small pickle can stand for a vast tree. Each visit uses some of this up.
    room: usize,
    found: Found<'a>,
}

impl Walk<'_> {
    fn visit(&mut self, id: Id, depth: usize, in_dict: bool) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("it is nested more than {MAX_DEPTH} deep")));
        }
        let objects = self.objects;
        self.spend(16)?;
        match &objects[id] {
            Object::Tensor(view) => {
                self.spend(self.name.len() + 200)?;
                self.found.views.push((self.name.clone(), view));
            }
            Object::Dict(items) => {
                let pairs = items.as_chunks().0;
                if pairs.iter().any(|&[_, value]| matches!(objects[value], Object::Tensor(_))) {
                    self.found.sections.push(self.name.clone());
                }
                for (index, &[key, value]) in pairs.iter().enumerate() {
                    // A key such as a tuple or a tensor has no text, so its place stands for it.
                    let key = objects[key].to_text().unwrap_or_else(|| format!("?{index}"));
                    self.descend(&key, value, depth, true)?;
                }
            }
            Object::Sequence(items) => {
                for (index, &item) in items.iter().enumerate() {
                    self.descend(&index.to_string(), item, depth, false)?;
                }
            }
            Object::Foreign(foreign) => {
                if self.found.passed_over.len() < MAX_REPORTED {
                    self.spend(self.name.len())?;
                    self.found.passed_over.insert(self.name.clone(), foreign.reason());
                }
            }
            other => {
                if let Some(text) = other.to_text().filter(|_| in_dict) {
                    self.spend(self.name.len() + text.len() + 64)?;
                    self.found.metadata.insert(self.name.clone(), text);
                }
            }
        }
        Ok(())
    }

    fn descend(&mut self, key: &str, child: Id, depth: usize, in_dict: bool) -> io::Result<()> {
        self.spend(key.len())?;
        let parent = self.name.len();
        write!(self.name, "{}{key}", if parent == 0 { "" } else { "." }).expect("a string takes any text");
        self.visit(child, depth + 1, in_dict)?;
        self.name.truncate(parent);
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        let too_much = || invalid(format!("its names and text are above the limit of {MAX_TEXT_BYTES} bytes"));
        self.room = self.room.checked_sub(bytes).ok_or_else(too_much)?;
        Ok(())
    }
}

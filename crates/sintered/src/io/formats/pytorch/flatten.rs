//! Turning the nested dicts and lists of a pickle into a flat listing. The keys and indices on the way to each value
//! are joined with dots, so `{"model": {"bias": tensor}}` has the tensor `model.bias`.

use std::io;

use super::objects::{Object, ObjectId, Objects, PickledTensor};
use super::pickle::ParsedPickle;
use crate::io::encoding::Encoding;
use crate::io::error::invalid;
use crate::io::input::ByteRange;
use crate::io::stored_tensor::{Listing, NamingScheme, StoredTensor};

/// For all the names and text in a pickle, once it is flattened.
const MAX_TEXT_BYTES: usize = 100_000_000;
/// What is counted against that limit, beyond their text, for visiting any object, for a tensor and for an entry of the
/// metadata.
const BYTES_PER_VISIT: usize = 16;
const BYTES_PER_TENSOR: usize = 200;
const BYTES_PER_METADATA_ENTRY: usize = 64;
/// How many of the objects that are passed over are listed. A checkpoint may hold a million paths.
const MAX_PASSED_OVER: usize = 1000;
const MAX_DEPTH: usize = 32;

/// `storage` gives the bytes of the storage that has a key.
pub(super) fn flatten(
    pickle: &ParsedPickle<'_>,
    big_endian: bool,
    storage: &dyn Fn(&str) -> Option<ByteRange>,
) -> io::Result<Listing> {
    let mut flattener = Flattener {
        objects: &pickle.objects,
        name: String::new(),
        remaining_bytes: MAX_TEXT_BYTES,
        listing: Listing::default(),
        tensors: Vec::new(),
        inner_dicts: Vec::new(),
    };
    flattener.visit(pickle.root, 0, Container::Sequence)?;

    let mut listing = Listing { naming: NamingScheme::Nested(flattener.inner_dicts), ..flattener.listing };
    for (name, tensor) in flattener.tensors {
        let Some(storage) = storage(tensor.storage_key) else {
            return Err(invalid(format!("it lacks the values of {name:?}")));
        };
        let values = storage.after(tensor.offset.saturating_mul(tensor.element.size()));
        let stored = StoredTensor::new(values, Encoding { element: tensor.element, big_endian }, tensor.layout.clone());
        listing.push_or_pass_over(name, stored)?;
    }
    Ok(listing)
}

/// What an object is an item of. Numbers and strings become metadata only in a dict, where they have a name.
#[derive(Clone, Copy, PartialEq)]
enum Container {
    Dict,
    Sequence,
}

struct Flattener<'a> {
    objects: &'a Objects<'a>,
    /// The dotted name of the object that is being visited.
    name: String,
    /// Objects can be shared, so a small pickle can stand for a vast tree. Each visit uses some of this up.
    remaining_bytes: usize,
    /// The metadata and what is passed over.
    listing: Listing,
    tensors: Vec<(String, &'a PickledTensor<'a>)>,
    /// The names of the dicts below the outermost one that hold tensors.
    inner_dicts: Vec<String>,
}

impl Flattener<'_> {
    fn visit(&mut self, id: ObjectId, depth: usize, container: Container) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("it is nested more than {MAX_DEPTH} deep")));
        }
        let objects = self.objects;
        self.spend(BYTES_PER_VISIT)?;
        match &objects[id] {
            Object::Tensor(tensor) => {
                self.spend(self.name.len() + BYTES_PER_TENSOR)?;
                self.tensors.push((self.name.clone(), tensor));
            }
            Object::Dict(items) => {
                let pairs = items.as_chunks().0;
                let holds_tensors = pairs.iter().any(|&[_, value]| matches!(objects[value], Object::Tensor(_)));
                if holds_tensors && !self.name.is_empty() {
                    self.inner_dicts.push(self.name.clone());
                }
                for (index, &[key, value]) in pairs.iter().enumerate() {
                    // A key such as a tuple or a tensor has no text, so its position stands for it.
                    let key = objects[key].to_text().unwrap_or_else(|| format!("?{index}"));
                    self.visit_item(&key, value, depth, Container::Dict)?;
                }
            }
            Object::Sequence(items) => {
                for (index, &item) in items.iter().enumerate() {
                    self.visit_item(&index.to_string(), item, depth, Container::Sequence)?;
                }
            }
            Object::Unsupported(unsupported) => {
                if self.listing.passed_over.len() < MAX_PASSED_OVER {
                    self.spend(self.name.len())?;
                    self.listing.passed_over.insert(self.name.clone(), unsupported.reason());
                }
            }
            other => {
                if container == Container::Dict
                    && let Some(text) = other.to_text()
                {
                    self.spend(self.name.len() + text.len() + BYTES_PER_METADATA_ENTRY)?;
                    self.listing.metadata.insert(self.name.clone(), text);
                }
            }
        }
        Ok(())
    }

    /// Visits the item under `key` of the container that is being visited, which lies at `depth`.
    fn visit_item(&mut self, key: &str, item: ObjectId, depth: usize, container: Container) -> io::Result<()> {
        self.spend(key.len())?;
        let parent_len = self.name.len();
        if parent_len > 0 {
            self.name.push('.');
        }
        self.name.push_str(key);
        self.visit(item, depth + 1, container)?;
        self.name.truncate(parent_len);
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        if bytes > self.remaining_bytes {
            return Err(invalid(format!("its names and text are above the limit of {MAX_TEXT_BYTES} bytes")));
        }
        self.remaining_bytes -= bytes;
        Ok(())
    }
}

//! Writing a flat dict of tensors, with only what `torch.load(weights_only=True)` allows.

use std::collections::BTreeMap;
use std::io::{self, Write};

use foldhash::HashMap;

use super::objects::TORCH_TYPES;
use super::pickle::code::*;
use crate::Tensor;
use crate::io::encoding::{ElementType, byte_len, encode};
use crate::io::formats::zip_archive::ArchiveWriter;
use crate::io::stored_tensor::row_major;

/// Tied weights share one storage, as they do when PyTorch writes them.
pub(in crate::io) fn write(tensors: &BTreeMap<String, Tensor>, out: &mut dyn Write) -> io::Result<()> {
    let mut pickler = Pickler(vec![PROTO, 2, EMPTY_DICT]);
    // A storage's key is its position in this list.
    let mut storages = Vec::new();
    let mut key_by_address = HashMap::default();
    for (name, tensor) in tensors {
        let key = *key_by_address.entry(tensor.address()).or_insert(storages.len());
        if key == storages.len() {
            storages.push(tensor);
        }
        pickler.text(name).tensor(tensor, key)?.raw(&[SETITEM]);
    }
    pickler.raw(&[STOP]);

    let mut archive = ArchiveWriter::new(out);
    let mut add_entry = |name: &str, bytes: &[u8]| archive.entry(name, bytes.len())?.write_all(bytes);
    add_entry("archive/data.pkl", &pickler.0)?;
    add_entry("archive/byteorder", b"little")?;
    add_entry("archive/version", b"3\n")?;
    for (key, tensor) in storages.iter().enumerate() {
        encode(tensor, archive.entry(&format!("archive/data/{key}"), byte_len(tensor))?)?;
    }
    archive.finish()
}

/// The bytes of a pickle so far. Each method appends the instructions that put one object on the stack.
struct Pickler(Vec<u8>);

impl Pickler {
    /// `_rebuild_tensor_v2(storage, 0, shape, strides, False, OrderedDict())`.
    fn tensor(&mut self, tensor: &Tensor, storage_key: usize) -> io::Result<&mut Self> {
        let layout = row_major(tensor.shape())?;
        self.name("torch._utils", "_rebuild_tensor_v2").raw(&[MARK]);
        self.storage(tensor, storage_key).size(0).sizes(layout.shape()).sizes(layout.strides()).raw(&[NEWFALSE]);
        self.name("collections", "OrderedDict").raw(&[EMPTY_TUPLE, REDUCE]);
        Ok(self.raw(&[TUPLE, REDUCE]))
    }

    /// The reference `("storage", class, key, "cpu", length)` to values outside the pickle.
    fn storage(&mut self, tensor: &Tensor, key: usize) -> &mut Self {
        let torch_type = TORCH_TYPES.iter().find(|known| known.element == ElementType::Plain(tensor.dtype()));
        let class = torch_type.and_then(|known| known.storage).expect("every dtype has a class of storage");
        self.raw(&[MARK]).text("storage").name("torch", class).text(&key.to_string()).text("cpu");
        self.size(tensor.numel()).raw(&[TUPLE, BINPERSID])
    }

    fn name(&mut self, module: &str, name: &str) -> &mut Self {
        self.raw(&[GLOBAL]).raw(format!("{module}\n{name}\n").as_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.raw(&[BINUNICODE]).raw(&(text.len() as u32).to_le_bytes()).raw(text.as_bytes())
    }

    fn size(&mut self, size: usize) -> &mut Self {
        self.raw(&[LONG1, 8]).raw(&(size as u64).to_le_bytes())
    }

    fn sizes(&mut self, sizes: &[usize]) -> &mut Self {
        self.raw(&[MARK]);
        for &size in sizes {
            self.size(size);
        }
        self.raw(&[TUPLE])
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

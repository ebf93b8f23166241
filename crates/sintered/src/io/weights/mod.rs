//! An open file of weights, and the builder methods that change its names and tensors before anything is read.

mod fastnn_names;
mod lazy_tensor;
mod load;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sintered_core::internal::{existing_axis, require};
use sintered_ir::Spec;

use self::lazy_tensor::{LazyTensor, TensorFn};
use super::input::InputFile;
use super::stored_tensor::{Listing, NamingScheme};
use super::{formats, model_folder};
use crate::module::TensorSource;
use crate::{DType, Error, Integer, Result, Tensor};

/// An open file of weights, to be adapted to a model and loaded into it.
///
/// Opening reads only the file's header. Each builder method acts on the names as the ones before it left
/// them, and reads nothing; a fault in one is reported when the weights are read. Loading reads one tensor at a time,
/// so a new model needs little more memory than its own weights.
///
/// ```
/// use sintered::io::{TensorFile, Weights};
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// # let mut file = TensorFile::default();
/// # file.tensors.insert("net.dense.kernel".into(), Tensor::ones([4, 8]));
/// # file.tensors.insert("net.dense.bias".into(), Tensor::ones([8]));
/// # file.write(&path)?;
/// #[derive(Module)]
/// struct Net {
///     dense: Linear,
///     head: Linear,
/// }
///
/// let net = Net { dense: Linear::new(4, 8), head: Linear::new(8, 2) };
/// let left_out = Weights::open(&path)?
///     .strip_prefix("net.")
///     .transform(|name| name.ends_with(".kernel"), |kernel| Ok(kernel.t()))
///     .rename(|name| name.replace(".kernel", ".weight"))
///     .load_partly_into(&net)?;
/// assert_eq!(left_out.missing, ["head.weight", "head.bias"]);
/// # Ok::<(), sintered::Error>(())
/// ```
///
/// The tensors are those that the file held when it was opened, even if it has been replaced or deleted since. If a
/// program has written into it or cut it short, reading is an error.
#[derive(Clone)]
pub struct Weights {
    /// What errors name.
    path: PathBuf,
    tensors: BTreeMap<String, LazyTensor>,
    metadata: BTreeMap<String, String>,
    passed_over: BTreeMap<String, String>,
    naming: NamingScheme,
    keep_dtype: bool,
    /// What went wrong in the builder methods. It is reported when the weights are read.
    builder_errors: Vec<String>,
}

impl Weights {
    /// Opens a file, whose contents decide its format:
    ///
    /// - safetensors;
    /// - PyTorch's `.pt`, `.pth` or `.bin`, without running any code. The keys of nested dicts are joined with dots,
    ///   and their numbers and strings become metadata;
    /// - NumPy's `.npz`, or `.npy`, whose one array has the empty name;
    /// - fastnn's `.fdl`, whose layers' names become ours when it is loaded;
    /// - the JSON index of a set of shards;
    /// - or a model's folder, with `model.safetensors`, `pytorch_model.bin` or the index of either.
    ///
    /// 8-bit floats become `f32`. What no tensor can hold is [passed over](Self::passed_over).
    ///
    /// # Errors
    /// If a file is missing, damaged or in no known format, or if all that it holds is passed over.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_to_read_now(path.as_ref()).inspect(Self::wait_until_changes_show)
    }

    /// [`open`](Self::open) for a caller that is done with the file before the user's code runs again.
    pub(super) fn open_to_read_now(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { &model_folder::weights_in(path)? } else { path };
        Self::from_file(&InputFile::open(path)?)
    }

    /// Makes sure that a write into one of the files from now on is noticed when it is read.
    fn wait_until_changes_show(&self) {
        for tensor in self.tensors.values() {
            if let LazyTensor::InFile { tensor, .. } = tensor {
                tensor.file().wait_until_changes_show();
            }
        }
    }

    /// [`open`](Self::open) for a file that is already in memory, such as one from `include_bytes!`.
    ///
    /// # Errors
    /// As for `open`.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::from_file(&InputFile::in_memory(Box::new(bytes)))
    }

    fn from_file(file: &InputFile) -> Result<Self> {
        let Listing { tensors, metadata, naming, passed_over } = formats::list(file)?;
        let mut weights = Self { metadata, naming, passed_over, ..Self::empty(file.path()) };
        for (name, tensor) in tensors {
            weights.insert(name.clone(), LazyTensor::InFile { name_in_file: name, tensor });
        }
        weights.check_builder_errors()?;
        Ok(weights)
    }

    fn empty(path: &Path) -> Self {
        Self {
            path: path.into(),
            tensors: BTreeMap::new(),
            metadata: BTreeMap::new(),
            passed_over: BTreeMap::new(),
            naming: NamingScheme::Plain,
            keep_dtype: false,
            builder_errors: Vec::new(),
        }
    }

    /// The names of the tensors, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The shape of a tensor, if there is one of this name.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(LazyTensor::shape)
    }

    /// The dtype of a tensor, if there is one of this name.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.tensors.get(name).map(LazyTensor::dtype)
    }

    /// The file's free text.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// What the file holds that cannot be read as a tensor, under its name in the file and with the reason: an array of
    /// strings, a complex or sparse tensor, or a Python object such as an `argparse.Namespace`. Of a pickle, the first
    /// thousand are listed.
    pub fn passed_over(&self) -> &BTreeMap<String, String> {
        &self.passed_over
    }

    /// Gives each tensor the name that `rename` makes of its present one.
    #[must_use]
    pub fn rename(self, mut rename: impl FnMut(&str) -> String) -> Self {
        self.rename_all(&mut rename)
    }

    fn rename_all(mut self, rename: &mut dyn FnMut(&str) -> String) -> Self {
        for (name, tensor) in std::mem::take(&mut self.tensors) {
            self.insert(rename(&name), tensor);
        }
        self
    }

    /// Takes `prefix` off the names that start with it, and leaves the others as they are.
    #[must_use]
    pub fn strip_prefix(self, prefix: &str) -> Self {
        self.rename(|name| name.strip_prefix(prefix).unwrap_or(name).to_owned())
    }

    /// Puts `prefix` before every name, to load a part of a larger model.
    #[must_use]
    pub fn add_prefix(self, prefix: &str) -> Self {
        self.rename(|name| format!("{prefix}{name}"))
    }

    /// Keeps only the tensors whose names start with `prefix`, and takes it off: `within("state_dict.")`.
    #[must_use]
    pub fn within(self, prefix: &str) -> Self {
        let mut kept = self.ignore(|name| !name.starts_with(prefix));
        if kept.tensors.is_empty() {
            kept.builder_errors.push(format!("no name starts with {prefix:?}"));
        }
        kept.strip_prefix(prefix)
    }

    /// Drops the tensors whose names `unwanted` accepts. They are not read, and not reported as extra.
    #[must_use]
    pub fn ignore(mut self, mut unwanted: impl FnMut(&str) -> bool) -> Self {
        self.take_matching(&mut unwanted);
        self
    }

    /// Passes each tensor whose name `chosen` accepts through `change` when it is read.
    ///
    /// `change` is also called once now, on zeros, to learn the shape and dtype of its result.
    #[must_use]
    pub fn transform(
        self,
        mut chosen: impl FnMut(&str) -> bool,
        change: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.transform_matching(&mut chosen, Arc::new(move |inputs| change(&inputs[0])))
    }

    fn transform_matching(mut self, chosen: &mut dyn FnMut(&str) -> bool, change: TensorFn) -> Self {
        for (name, tensor) in self.take_matching(chosen) {
            self.insert_computed(name, vec![tensor], change.clone());
        }
        self
    }

    /// Replaces the tensors `parts` by one called `name`, which joins them along `axis`.
    #[must_use]
    pub fn concat(mut self, parts: &[impl AsRef<str>], axis: impl Integer, name: impl Into<String>) -> Self {
        let mut inputs = Vec::new();
        for part in parts {
            if let Some(input) = self.take(part.as_ref()) {
                inputs.push(input);
            }
        }
        let found_all = inputs.len() == parts.len();
        if found_all {
            self.insert_computed(name.into(), inputs, join_along(axis.wide()));
        }
        self
    }

    /// Replaces the tensor `name` by equal pieces along `axis`, one for each of the names `parts`.
    #[must_use]
    pub fn split(mut self, name: &str, axis: impl Integer, parts: &[impl AsRef<str>]) -> Self {
        let Some(whole) = self.take(name) else { return self };
        let axis = axis.wide();
        for (index, part) in parts.iter().enumerate() {
            self.insert_computed(part.as_ref().to_owned(), vec![whole.clone()], piece_along(axis, index, parts.len()));
        }
        self
    }

    /// Adds a tensor that the file lacks.
    #[must_use]
    pub fn with_tensor(mut self, name: &str, tensor: Tensor) -> Self {
        self.insert(name.into(), LazyTensor::InMemory(tensor));
        self
    }

    /// Whether the model's floats take the dtypes that they have in the file. By default it is the other way round.
    #[must_use]
    pub fn keep_dtype(self, keep_dtype: bool) -> Self {
        Self { keep_dtype, ..self }
    }

    /// Reads one tensor onto the CPU.
    ///
    /// # Errors
    /// If there is none of this name, or it cannot be read.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.check_builder_errors()?;
        let tensor = self.tensors.get(name).ok_or_else(|| Error::file(&self.path, self.why_absent(name)))?;
        tensor.read(tensor.dtype())
    }

    fn why_absent(&self, name: &str) -> String {
        match self.passed_over.get(name) {
            Some(why) => format!("{name:?} was passed over: {why}"),
            None => format!("{name:?} is missing"),
        }
    }

    pub(super) fn check_builder_errors(&self) -> Result<()> {
        if self.builder_errors.is_empty() {
            return Ok(());
        }
        Err(Error::file(&self.path, self.builder_errors.join("; ")))
    }

    fn insert(&mut self, name: String, tensor: LazyTensor) {
        if self.tensors.insert(name.clone(), tensor).is_some() {
            self.builder_errors.push(format!("two tensors are named {name:?}"));
        }
    }

    fn insert_computed(&mut self, name: String, inputs: Vec<LazyTensor>, function: TensorFn) {
        match LazyTensor::computed(inputs, function) {
            Ok(tensor) => self.insert(name, tensor),
            Err(cause) => self.builder_errors.push(format!("{name:?} cannot be made: {cause}")),
        }
    }

    fn take(&mut self, name: &str) -> Option<LazyTensor> {
        let tensor = self.tensors.remove(name);
        if tensor.is_none() {
            self.builder_errors.push(self.why_absent(name));
        }
        tensor
    }

    /// Takes out the tensors whose names `is_match` accepts.
    fn take_matching(&mut self, is_match: &mut dyn FnMut(&str) -> bool) -> BTreeMap<String, LazyTensor> {
        let mut taken = BTreeMap::new();
        for (name, tensor) in std::mem::take(&mut self.tensors) {
            let destination = if is_match(&name) { &mut taken } else { &mut self.tensors };
            destination.insert(name, tensor);
        }
        taken
    }
}

/// The function that joins its inputs along `axis`.
fn join_along(axis: i64) -> TensorFn {
    Arc::new(move |parts| Tensor::try_cat(&parts.iter().collect::<Vec<_>>(), axis))
}

/// The function that cuts its input into `count` equal pieces along `axis`, and gives the one with this `index`.
fn piece_along(axis: i64, index: usize, count: usize) -> TensorFn {
    Arc::new(move |inputs| {
        let whole = &inputs[0];
        let size = whole.shape()[existing_axis("split", axis, whole.shape())?];
        require!(size.is_multiple_of(count), "split", "{size} does not divide into {count}");
        let piece = whole.try_narrow(axis, index * (size / count), size / count)?;
        // A view would keep the whole alive.
        piece.try_copy(&Spec::new(piece.dtype(), piece.spec().packed()))
    })
}

/// Takes a [`state_dict`](crate::Stateful::state_dict), to adapt it as a file would be.
impl From<BTreeMap<String, Tensor>> for Weights {
    fn from(tensors: BTreeMap<String, Tensor>) -> Self {
        let mut weights = Self::empty(Path::new("the state dict"));
        for (name, tensor) in tensors {
            weights.insert(name, LazyTensor::InMemory(tensor));
        }
        weights
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut map = f.debug_map();
        for (name, tensor) in &self.tensors {
            map.entry(name, &format!("{}{:?}", tensor.dtype(), tensor.shape()));
        }
        map.finish()
    }
}

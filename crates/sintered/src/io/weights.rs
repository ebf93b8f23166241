//! Loading weights that were saved under other names or in other forms than a model's own.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sintered_core::internal::{existing_axis, sorting::by_name};

use super::pending::{Function, Pending};
use super::source::Source;
use super::stored::{Dialect, Listing};
use super::{TensorFile, check_version, fastnn, format};
use crate::module::{Incoming, LeftOut, Policy, SavedState, Shapes};
use crate::{DType, Error, Integer, Result, Stateful, Tensor};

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
    tensors: BTreeMap<String, Pending>,
    metadata: BTreeMap<String, String>,
    passed_over: BTreeMap<String, String>,
    dialect: Dialect,
    keep_dtype: bool,
    faults: Vec<String>,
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
        let weights = Self::open_to_read_now(path.as_ref())?;
        for tensor in weights.tensors.values() {
            if let Pending::Stored(_, stored) = tensor {
                stored.source().wait_until_changes_show();
            }
        }
        Ok(weights)
    }

    /// [`open`](Self::open) for a caller that is done with the file before the user's code runs again.
    pub(super) fn open_to_read_now(path: &Path) -> Result<Self> {
        Self::of(&format::open(path)?)
    }

    /// [`open`](Self::open) for a file that is already in memory, such as one from `include_bytes!`.
    ///
    /// # Errors
    /// As for `open`.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::of(&Source::in_memory(bytes))
    }

    fn of(source: &Source) -> Result<Self> {
        let Listing { tensors, metadata, dialect, passed_over } = format::list(source)?;
        let mut weights = Self { dialect, passed_over, ..Self::empty(source.path(), metadata) };
        for (name, stored) in tensors {
            weights.insert(name.clone(), Pending::Stored(name, stored));
        }
        weights.check().map(|()| weights)
    }

    fn empty(path: &Path, metadata: BTreeMap<String, String>) -> Self {
        Self {
            path: path.into(),
            tensors: BTreeMap::new(),
            metadata,
            passed_over: BTreeMap::new(),
            dialect: Dialect::Plain,
            keep_dtype: false,
            faults: Vec::new(),
        }
    }

    /// The names of the tensors, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The shape of a tensor, if there is one of this name.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(Pending::shape)
    }

    /// The dtype of a tensor, if there is one of this name.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.tensors.get(name).map(Pending::dtype)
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
    pub fn rename(mut self, mut rename: impl FnMut(&str) -> String) -> Self {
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
            kept.faults.push(format!("no name starts with {prefix:?}"));
        }
        kept.strip_prefix(prefix)
    }

    /// Drops the tensors whose names `unwanted` accepts. They are not read, and not reported as extra.
    #[must_use]
    pub fn ignore(mut self, mut unwanted: impl FnMut(&str) -> bool) -> Self {
        self.tensors.retain(|name, _| !unwanted(name));
        self
    }

    /// Passes each tensor whose name `chosen` accepts through `change` when it is read.
    ///
    /// `change` is also called once now, on zeros, to learn the shape and dtype of its result.
    #[must_use]
    pub fn transform(
        mut self,
        mut chosen: impl FnMut(&str) -> bool,
        change: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let function: Function = Arc::new(move |inputs| change(&inputs[0]));
        let chosen: Vec<_> = self.tensors.extract_if(.., |name, _| chosen(name)).collect();
        for (name, tensor) in chosen {
            self.compute(name, vec![tensor], function.clone());
        }
        self
    }

    /// Replaces the tensors `parts` by one called `name`, which joins them along `axis`.
    #[must_use]
    pub fn concat(mut self, parts: &[impl AsRef<str>], axis: impl Integer, name: impl Into<String>) -> Self {
        let (axis, inputs) =
            (axis.wide(), parts.iter().filter_map(|part| self.take(part.as_ref())).collect::<Vec<_>>());
        if inputs.len() == parts.len() {
            let join = move |parts: &[Tensor]| Tensor::try_cat(&parts.iter().collect::<Vec<_>>(), axis);
            self.compute(name.into(), inputs, Arc::new(join));
        }
        self
    }

    /// Replaces the tensor `name` by equal pieces along `axis`, one for each of the names `parts`.
    #[must_use]
    pub fn split(mut self, name: &str, axis: impl Integer, parts: &[impl AsRef<str>]) -> Self {
        let Some(whole) = self.take(name) else { return self };
        let (axis, count) = (axis.wide(), parts.len());
        for (index, part) in parts.iter().enumerate() {
            let piece = move |whole: &[Tensor]| {
                let size = whole[0].shape()[existing_axis("split", axis, whole[0].shape())?];
                sintered_core::internal::require!(
                    size.is_multiple_of(count),
                    "split",
                    "{size} does not divide into {count}"
                );
                // A view would keep the whole alive.
                let piece = whole[0].try_narrow(axis, index * (size / count), size / count)?;
                piece.try_copy(&sintered_ir::Spec::new(piece.dtype(), piece.spec().packed()))
            };
            self.compute(part.as_ref().to_owned(), vec![whole.clone()], Arc::new(piece));
        }
        self
    }

    /// Adds a tensor that the file lacks.
    #[must_use]
    pub fn with_tensor(mut self, name: &str, tensor: Tensor) -> Self {
        self.insert(name.into(), Pending::Ready(tensor));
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
        self.check()?;
        let tensor = self.tensors.get(name).ok_or_else(|| Error::file(&self.path, self.absence_of(name)))?;
        tensor.read(tensor.dtype())
    }

    /// Reads every tensor onto the CPU.
    ///
    /// # Errors
    /// If one cannot be read.
    pub fn read_all(&self) -> Result<TensorFile> {
        self.check()?;
        let tensors: Result<Vec<_>> = self.names().map(|name| Ok((name.to_owned(), self.read(name)?))).collect();
        Ok(TensorFile { tensors: by_name(tensors?), metadata: self.metadata.clone() })
    }

    /// Loads everything into `state`, by the rules of [`load`](crate::load).
    ///
    /// # Errors
    /// As for `load`. After an error `state` is as it was.
    #[track_caller]
    pub fn load_into(&self, state: &(impl Stateful + ?Sized)) -> Result<()> {
        self.load(&SavedState::of(state), false).map(drop)
    }

    /// Loads the tensors that fit `state`, leaves the rest of it as it is, and says what was left out.
    ///
    /// # Errors
    /// If a tensor cannot be read, or nothing at all fits. After an error `state` is as it was.
    #[track_caller]
    pub fn load_partly_into(&self, state: &(impl Stateful + ?Sized)) -> Result<LeftOut> {
        self.load(&SavedState::of(state), true)
    }

    fn load(&self, state: &SavedState, partial: bool) -> Result<LeftOut> {
        check_version(&self.metadata).map_err(|cause| Error::file(&self.path, cause))?;
        let wanted = state.shapes();
        let adapted = match &self.dialect {
            Dialect::Plain => self.clone(),
            Dialect::Nested(sections) => self.clone().section_with(&wanted, sections),
            Dialect::Fastnn => fastnn::adapt(self.clone(), &wanted),
        };
        adapted.check()?;
        let refuse = |faults| match adapted.prefix_hint(&wanted) {
            Some(_) if self.metadata.contains_key("sintered_checkpoint") => Error::file(
                &self.path,
                "it is a whole run; load a part with `Checkpoint::read(..)?.load(\"model\", ..)`",
            ),
            hint => Error::file(
                &self.path,
                format!("{faults}{}{}", hint.unwrap_or_default(), self.passed_over_hint(&wanted)),
            ),
        };
        state.accept(&adapted.tensors, Policy { partial, keep_dtype: self.keep_dtype }, refuse)
    }

    fn has_any(&self, prefix: &str, wanted: &Shapes<'_>) -> bool {
        wanted.keys().any(|name| self.tensors.contains_key(&format!("{prefix}{name}")))
    }

    /// Narrows a training checkpoint to the one inner dict that has the model's names.
    fn section_with(mut self, wanted: &Shapes<'_>, sections: &[String]) -> Self {
        if self.has_any("", wanted) {
            return self;
        }
        let prefixes = sections.iter().map(|section| format!("{section}."));
        match &prefixes.filter(|prefix| self.has_any(prefix, wanted)).collect::<Vec<_>>()[..] {
            [] => {}
            [only] => return self.within(only),
            several => {
                self.faults.push(format!("each of {several:?} has the model's names; choose with `Weights::within`"))
            }
        }
        self
    }

    /// Wrappers such as PyTorch's `DataParallel` put a prefix before every name.
    fn prefix_hint(&self, wanted: &Shapes<'_>) -> Option<String> {
        let longest = wanted.keys().max_by_key(|name| name.len()).filter(|_| !self.has_any("", wanted))?;
        let prefix = self.names().filter_map(|name| name.strip_suffix(longest)).find(|prefix| prefix.ends_with('.'))?;
        Some(format!("\nthe file's names start with {prefix:?}; `Weights::within` takes that off"))
    }

    /// What was passed over may be what a model lacks, under its own name or inside a pickled object.
    fn passed_over_hint(&self, wanted: &Shapes<'_>) -> String {
        let is_wanted = |name: &&String| wanted.keys().any(|wanted| name.ends_with(wanted));
        let (likely, others): (Vec<_>, Vec<_>) = self.passed_over.keys().partition(is_wanted);
        likely.into_iter().chain(others).take(3).map(|name| format!("\n{}", self.absence_of(name))).collect()
    }

    fn absence_of(&self, name: &str) -> String {
        match self.passed_over.get(name) {
            Some(why) => format!("{name:?} was passed over: {why}"),
            None => format!("{name:?} is missing"),
        }
    }

    fn check(&self) -> Result<()> {
        if self.faults.is_empty() { Ok(()) } else { Err(Error::file(&self.path, self.faults.join("; "))) }
    }

    fn insert(&mut self, name: String, tensor: Pending) {
        if self.tensors.insert(name.clone(), tensor).is_some() {
            self.faults.push(format!("two tensors are named {name:?}"));
        }
    }

    fn take(&mut self, name: &str) -> Option<Pending> {
        let tensor = self.tensors.remove(name);
        if tensor.is_none() {
            self.faults.push(self.absence_of(name));
        }
        tensor
    }

    fn compute(&mut self, name: String, inputs: Vec<Pending>, function: Function) {
        match Pending::computed(inputs, function) {
            Ok(tensor) => self.insert(name, tensor),
            Err(cause) => self.faults.push(format!("{name:?} cannot be made: {cause}")),
        }
    }
}

/// Takes a [`state_dict`](Stateful::state_dict), to adapt it as a file would be.
impl From<BTreeMap<String, Tensor>> for Weights {
    fn from(tensors: BTreeMap<String, Tensor>) -> Self {
        let tensors = by_name(tensors.into_iter().map(|(name, tensor)| (name, Pending::Ready(tensor))));
        Self { tensors, ..Self::empty(Path::new("the state dict"), BTreeMap::new()) }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let form = |tensor: &Pending| format!("{}{:?}", tensor.dtype(), tensor.shape());
        f.debug_map().entries(self.tensors.iter().map(|(name, tensor)| (name, form(tensor)))).finish()
    }
}

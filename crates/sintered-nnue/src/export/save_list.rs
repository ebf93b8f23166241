//! Save lists: which tensors go into `raw.bin` and `quantised.bin`, in what order and form.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use sintered::{DType, Error, Module, Result, Tensor};

use super::layout::StoredTensor;
use super::origin::{check_network, layout_of};
use super::{Files, LAYOUT, Layout, Number, QUANTISED, Weights, bullet_params, f32_bytes, f32_values, write_folder};
use crate::error::{InFile, ensure, in_file};
use crate::{Architecture, existing, json};

type Transform = Arc<dyn Fn(Tensor, &Weights) -> Result<Tensor> + Send + Sync>;

/// One entry of a [`SaveList`]. Its transforms apply in the order in which they are given, and quantising comes last.
#[derive(Clone)]
pub struct Saved {
    /// A tensor's name, or `None` if the entry is the bytes in `literal`.
    name: Option<String>,
    literal: Vec<u8>,
    transforms: Vec<Transform>,
    transposed: bool,
    /// Whether a transform has had the chance to add a factoriser.
    folded: bool,
    number: Number,
    scale: u32,
    round: bool,
    saturate: bool,
}

impl Saved {
    /// The tensor of this name, as plain `f32` unless it is [quantised](Self::quantise).
    pub fn tensor(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::bytes([]) }
    }

    /// These bytes, such as a header. They go into `quantised.bin` only.
    pub fn bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            name: None,
            literal: bytes.into(),
            transforms: Vec::new(),
            transposed: false,
            folded: false,
            number: Number::F32,
            scale: 1,
            round: false,
            saturate: false,
        }
    }

    /// Adds the layer's factoriser to each of its buckets.
    #[must_use]
    pub fn fold_factoriser(self) -> Self {
        let name = self.name.clone().unwrap_or_default();
        self.transform(move |value, weights| weights.folded(&name, &value))
    }

    /// Makes a weight `[outputs, inputs]`, so that each output bucket lies together. A bias stays as it is.
    #[must_use]
    pub fn transpose(mut self) -> Self {
        self.transforms.push(Arc::new(|value, _| Ok(if value.rank() == 2 { value.t() } else { value })));
        Self { transposed: !self.transposed, ..self }
    }

    /// Changes the tensor in a way of your own, which may use the other weights.
    #[must_use]
    pub fn transform(mut self, change: impl Fn(Tensor, &Weights) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        self.transforms.push(Arc::new(change));
        Self { folded: true, ..self }
    }

    /// Multiplies by `scale` in `f64`, and stores the result as `number`. Integers are truncated, as bullet's are.
    #[must_use]
    pub fn quantise(self, number: Number, scale: u32) -> Self {
        Self { number, scale, ..self }
    }

    /// Whether to round to the nearest integer, halves away from zero, and not truncate.
    #[must_use]
    pub fn round(self, round: bool) -> Self {
        Self { round, ..self }
    }

    /// Whether a value outside the integer's range becomes the nearest inside it. By default it is an error.
    #[must_use]
    pub fn saturate(self, saturate: bool) -> Self {
        Self { saturate, ..self }
    }

    /// The tensor after its transforms.
    fn value(&self, name: &str, weights: &Weights) -> Result<Tensor> {
        let value = self.transforms.iter().try_fold(weights.get(name)?.clone(), |value, change| change(value, weights));
        let value = value.map_err(|cause| Error::other(format!("cannot export `{name}`: {cause}")))?;
        ensure!(self.scale > 0, "cannot export `{name}`: its scale must be above 0");
        Ok(value.cast(DType::F32))
    }

    /// Appends the values, scaled and in this entry's type.
    fn store(&self, name: &str, values: &[f32], out: &mut Vec<u8>) -> Result<()> {
        let (number, scale, size) = (self.number, self.scale, self.number.size());
        let limit = f64::from(1u32 << (8 * size - 1));
        for (index, &value) in values.iter().enumerate() {
            ensure!(value.is_finite(), "cannot export `{name}`: its element {index} is {value}");
            let scaled = f64::from(value) * f64::from(scale);
            if number == Number::F32 {
                out.extend((scaled as f32).to_le_bytes());
                continue;
            }
            let whole = if self.round { scaled.round() } else { scaled.trunc() };
            let stored = whole.clamp(-limit, limit - 1.0);
            ensure!(
                stored == whole || self.saturate,
                "cannot export `{name}`: its element {index} is {value}, which times {scale} is {whole}, outside the \
                 range of {number}; use a lower scale or a wider type, clip the weights, or saturate"
            );
            out.extend(&(stored as i32).to_le_bytes()[..size]);
        }
        Ok(())
    }
}

impl fmt::Debug for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "Saved({name} times {} as {})", self.scale, self.number),
            None => write!(f, "Saved({} bytes)", self.literal.len()),
        }
    }
}

/// What an engine's network file holds. The files have the bytes that bullet writes for the same list.
///
/// ```
/// use sintered_nnue::export::{Number::I16, SaveList, Saved};
///
/// let list = SaveList::new([
///     Saved::tensor("l0w").fold_factoriser().quantise(I16, 255).round(true),
///     Saved::tensor("l0b").quantise(I16, 255).round(true),
///     Saved::tensor("l1w").transpose().quantise(I16, 64).round(true),
///     Saved::tensor("l1b").quantise(I16, 255 * 64).round(true),
/// ]);
/// ```
#[derive(Clone, Debug)]
pub struct SaveList {
    entries: Vec<Saved>,
    network: Option<Architecture>,
}

impl SaveList {
    /// These entries, in this order.
    pub fn new(entries: impl IntoIterator<Item = Saved>) -> Self {
        Self { entries: entries.into_iter().collect(), network: None }
    }

    /// Has the layout record the network's shape, which [`IntegerNetwork`](super::IntegerNetwork) needs.
    #[must_use]
    pub fn describing(self, architecture: &Architecture) -> Self {
        Self { network: Some(architecture.clone()), ..self }
    }

    /// Where each tensor will lie.
    ///
    /// # Errors
    /// If a tensor is unknown, a transform fails, or a factoriser is neither folded in nor saved.
    pub fn layout(&self, weights: &Weights) -> Result<Layout> {
        self.lay_out(weights, |_, _, _| Ok(()))
    }

    /// The contents of `quantised.bin`: the entries, padded to a multiple of 64 bytes with the text `bullet`.
    ///
    /// # Errors
    /// As for [`layout`](Self::layout), or if a value is not finite or does not fit its type. It names the tensor.
    pub fn quantised(&self, weights: &Weights) -> Result<Vec<u8>> {
        self.quantise(weights).map(|(bytes, _)| bytes)
    }

    /// The contents of `raw.bin`: the listed tensors as `f32`, with no transform, and so with no factoriser folded in.
    ///
    /// # Errors
    /// If a tensor is unknown.
    pub fn raw(&self, weights: &Weights) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for name in self.names() {
            bytes.extend(f32_bytes(&weights.get(name)?.to_vec()));
        }
        Ok(bytes)
    }

    /// Writes `raw.bin`, `quantised.bin` and `quantised.json` into a folder, which is made if need be.
    ///
    /// # Errors
    /// As for [`quantised`](Self::quantised), or if the folder has one of those files with other contents or cannot be
    /// written. No file is left half written.
    pub fn write(&self, weights: &Weights, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, files) = (folder.as_ref(), self.files(weights)?);
        if files.iter().any(|(name, bytes)| existing::differs(&folder.join(name), bytes)) {
            return Err(in_file(folder, format!("it holds another network; {}", existing::REMEDY)));
        }
        Ok(write_folder(folder, &files)?)
    }

    /// As [`write`](Self::write), replacing the files of any network that is there.
    pub fn overwrite(&self, weights: &Weights, folder: impl AsRef<Path>) -> Result<()> {
        Ok(write_folder(folder.as_ref(), &self.files(weights)?)?)
    }

    /// Loads a `raw.bin` that was written with this list.
    ///
    /// # Errors
    /// If its size is not that of the list, the list leaves out a parameter, or a `quantised.json` beside it records
    /// another list or network. The module is then as it was.
    pub fn load_raw(&self, path: impl AsRef<Path>, module: &(impl Module + ?Sized)) -> Result<()> {
        let (path, params) = (path.as_ref(), bullet_params(module));
        check_network(path, module)?;
        self.check_wrote(path)?;
        if let Some(absent) = params.iter().find(|param| !self.lists(&param.name)) {
            return Err(in_file(path, format!("it does not hold `{}`; use optimiser_state/weights.bin", absent.name)));
        }
        let mut listed = Vec::new();
        for name in self.names() {
            let unknown = || super::unknown_tensor(name, params.iter().map(|param| &*param.name));
            listed.push(params.iter().find(|param| param.name == name).ok_or_else(unknown)?);
        }

        let bytes = read_exactly(path, listed.iter().map(|param| size_of::<f32>() * param.len()).sum())?;
        let (mut rest, mut values) = (&bytes[..], Vec::new());
        for param in &listed {
            let (own, after) = rest.split_at(size_of::<f32>() * param.len());
            values.push(param.to_own_form(&f32_values(own))?);
            rest = after;
        }
        for (listed, value) in listed.iter().zip(values) {
            listed.param.set(value);
        }
        Ok(())
    }

    /// Refuses a `raw.bin` whose layout, if it has one, lists other tensors than this list does.
    fn check_wrote(&self, raw: &Path) -> Result<()> {
        let Some(layout) = layout_of(raw)? else { return Ok(()) };
        let written: Vec<_> = layout.tensors.iter().map(|tensor| &*tensor.name).collect();
        if self.names().eq(written.iter().copied()) {
            return Ok(());
        }
        let cause = format!("it holds {}, in that order, and the save list does not", written.join(", "));
        Err(in_file(raw, format!("{cause}; use that list, or optimiser_state/weights.bin")))
    }

    pub(crate) fn files(&self, weights: &Weights) -> Result<Files> {
        let (quantised, layout) = self.quantise(weights)?;
        Ok(vec![("raw.bin", self.raw(weights)?), (QUANTISED, quantised), (LAYOUT, json::to_bytes(&layout))])
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter_map(|entry| entry.name.as_deref())
    }

    fn lists(&self, name: &str) -> bool {
        self.names().any(|listed| listed == name)
    }

    fn quantise(&self, weights: &Weights) -> Result<(Vec<u8>, Layout)> {
        let mut bytes = Vec::new();
        let layout = self.lay_out(weights, |entry, name, values| {
            bytes.extend(&entry.literal);
            values.map_or(Ok(()), |values| entry.store(name, &values.to_vec(), &mut bytes))
        })?;
        bytes.extend(b"bullet".iter().cycle().take(layout.bytes - bytes.len()));
        Ok((bytes, layout))
    }

    /// Shows `each` every entry, with its name and transformed values if it is a tensor.
    fn lay_out(
        &self,
        weights: &Weights,
        mut each: impl FnMut(&Saved, &str, Option<&Tensor>) -> Result<()>,
    ) -> Result<Layout> {
        let (mut offset, mut tensors) = (0, Vec::new());
        for entry @ Saved { number, scale, .. } in &self.entries {
            let Some(name) = &entry.name else {
                each(entry, "", None)?;
                offset += entry.literal.len();
                continue;
            };
            let loses_factoriser =
                !entry.folded && weights.factoriser_of(name).is_some_and(|factoriser| !self.lists(&factoriser));
            ensure!(!loses_factoriser, "cannot export `{name}` without its factoriser: fold that in, or save it too");
            let value = entry.value(name, weights)?;
            each(entry, name, Some(&value))?;
            let (shape, transposed) = (value.shape().to_vec(), entry.transposed && value.rank() == 2);
            tensors.push(StoredTensor {
                name: name.clone(),
                offset,
                number: *number,
                shape,
                scale: *scale,
                transposed,
            });
            offset += value.numel() * number.size();
        }
        Ok(Layout::new(offset.next_multiple_of(64), tensors, self.network.clone()))
    }
}

/// Reads a file only if it has the size that is `needed`, since a wrong one may be huge.
fn read_exactly(path: &Path, needed: usize) -> Result<Vec<u8>> {
    let size = path.metadata().in_file(path)?.len();
    let bytes = if size == needed as u64 { std::fs::read(path).in_file(path)? } else { Vec::new() };
    if bytes.len() != needed {
        return Err(in_file(path, format!("it has {size} bytes, but this network's has {needed}")));
    }
    Ok(bytes)
}

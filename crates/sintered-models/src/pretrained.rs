//! Loading and saving whole models: the steps that all architectures share.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use sintered::io::{TensorFile, Weights};
use sintered::module::{Entry, Visitor};
use sintered::prelude::*;
use sintered::{Error, Result};

use crate::config::Config;
use crate::disk::make_folder;
use crate::source::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles};
use crate::{Source, WeightFormat};

/// Reads the weight that belongs to a parameter, and returns it quantised to 8 bits.
pub type Quantizer<'a> = &'a mut dyn FnMut(&Param) -> Result<QuantizedWeight>;

/// What each kind of model has to implement. Users cannot name this trait, which seals [`Pretrained`].
pub trait Architecture: Module + Sized {
    /// Builds the model that the config describes. Its weights are lazy, so none is allocated yet.
    fn build(files: &ModelFiles) -> Result<Self>;

    /// Gives a file's tensors this model's names and layouts. Optional parts that the file lacks are dropped.
    fn adapt(&mut self, files: &ModelFiles, weights: Weights) -> Result<Weights>;

    /// Replaces every matrix by its 8-bit form. `None` if this kind of model cannot be quantised.
    fn quantize(&mut self, _quantizer: Quantizer<'_>) -> Option<Result<()>> {
        None
    }

    /// Undoes [`Architecture::adapt`] for one tensor.
    fn export(&self, name: String, tensor: Tensor) -> (String, Tensor) {
        (name, tensor)
    }

    /// What goes in `config.json`.
    fn config(&self) -> Config;

    /// Writes any files besides `config.json` and the weights.
    fn save_extras(&self, _folder: &Path) -> Result<()> {
        Ok(())
    }
}

/// A model that is kept as Hugging Face's libraries keep it: a folder with `config.json` and the weights.
pub trait Pretrained: Architecture {
    /// Loads a model, on the CPU and in evaluation mode.
    ///
    /// # Errors
    /// If a file is missing or damaged, the architecture is another, a setting is not implemented, or the weights do
    /// not fit the settings. The settings are checked before any weights are downloaded.
    fn from_pretrained(source: impl Into<Source>) -> Result<Self> {
        let source = source.into();
        let files = source.open()?;
        let mut model = Self::build(&files)?;
        if !source.ignores_adapter && files.find(ADAPTER_CONFIG)?.is_some() {
            return Err(files.error(format!(
                "it also has an {ADAPTER_CONFIG}, which `transformers` would apply; load it with \
                 `Source::without_adapter`, and then the adapter with `Lora::from_pretrained` unless that is merged"
            )));
        }
        let weights = files.weights(&model.config())?;
        let weights = model.adapt(&files, weights)?;
        choose_dtypes(&model, source.format, |name| weights.dtype(name));
        if source.format == WeightFormat::Int8 {
            load_quantized(&mut model, &weights, &files)?;
        } else {
            weights.load_into(&model)?;
        }
        model.eval();
        Ok(model)
    }

    /// The model that a source's settings describe, with random `f32` weights and in training mode.
    ///
    /// # Errors
    /// As for [`from_pretrained`](Self::from_pretrained). The source needs no weights.
    fn from_config(source: impl Into<Source>) -> Result<Self> {
        Self::build(&source.into().open()?)
    }

    /// Writes the weights and the settings into `folder`, which is made if need be. `transformers` or `timm` loads it.
    ///
    /// `transformers` applies any adapter that it finds beside a model, so the files of one that is in the folder are
    /// moved to a new folder inside it, `adapter` or else `adapter-2` and so on.
    ///
    /// # Errors
    /// If the model has adapters or 8-bit weights, which those libraries cannot load, or if a file cannot be
    /// written. Each file is replaced atomically, the weights first.
    fn save_pretrained(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, mut obstacle) = (folder.as_ref(), None);
        Linear::for_each_in(self, |name, layer| {
            if layer.quantized_weight().is_some() {
                obstacle.get_or_insert_with(|| "8-bit weights cannot be saved; load them in another format".to_owned());
            } else if layer.adapter().is_some() {
                obstacle.get_or_insert_with(|| format!("{name} has an adapter; merge it or detach it first"));
            }
        });
        obstacle.map_or(Ok(()), |cause| Err(Error::file(folder, cause)))?;

        // A tied weight is written once, under its first name.
        let params = self.named_parameters().into_iter().map(|(name, param)| (name, param.tensor().detach()));
        let buffers = self.named_buffers().into_iter().map(|(name, buffer)| (name, buffer.tensor()));
        let tensors: BTreeMap<_, _> = params.chain(buffers).map(|(name, tensor)| self.export(name, tensor)).collect();
        // `transformers` casts all weights to this dtype, so it is a 16-bit one only if all the matrices have that.
        let mut dtypes = tensors.values().filter(|tensor| tensor.rank() >= 2).map(Tensor::dtype);
        let dtype = match dtypes.next().filter(|&first| dtypes.all(|dtype| dtype == first)) {
            Some(DType::BF16) => "bfloat16",
            Some(DType::F16) => "float16",
            Some(DType::F64) => "float64",
            _ => "float32",
        };
        write_weights(tensors, folder, "model.safetensors")?;
        let config = self.config().without("transformers_weights");
        config.with("dtype", dtype).with("torch_dtype", dtype).write(&folder.join("config.json"))?;
        self.save_extras(folder)?;
        move_adapter_aside(folder)
    }
}

fn move_adapter_aside(folder: &Path) -> Result<()> {
    if !folder.join(ADAPTER_CONFIG).exists() {
        return Ok(());
    }
    let mut candidates =
        (1..).map(|count| folder.join(if count == 1 { "adapter".into() } else { format!("adapter-{count}") }));
    let target = candidates.find(|target| !target.exists()).expect("the names have no end");
    make_folder(&target)?;
    for name in ADAPTER_WEIGHTS.into_iter().chain([ADAPTER_CONFIG]).filter(|name| folder.join(name).exists()) {
        std::fs::rename(folder.join(name), target.join(name)).map_err(|cause| Error::file(folder.join(name), cause))?;
    }
    Ok(())
}

pub(crate) fn write_weights(tensors: BTreeMap<String, Tensor>, folder: &Path, name: &str) -> Result<()> {
    let mut file = TensorFile::default();
    file.tensors = tensors;
    file.metadata.insert("format".into(), "pt".into());
    make_folder(folder)?;
    file.write(folder.join(name))
}

/// Calls `action` on each matrix of `model`, once for each of its names.
fn for_each_matrix(model: &impl Module, mut action: impl FnMut(&str, &Param)) {
    Visitor::walk(model, |name, entry| match entry {
        Entry::Param(param) if param.shape().len() == 2 => action(name, param),
        _ => {}
    });
}

/// Sets the dtype of each matrix before it is loaded. The weights are still lazy, so nothing is converted.
fn choose_dtypes(model: &impl Module, format: WeightFormat, stored: impl Fn(&str) -> Option<DType>) {
    for_each_matrix(model, |name, param| match (format, stored(name)) {
        (WeightFormat::BF16, _) | (WeightFormat::Stored, Some(DType::BF16)) => param.cast(DType::BF16),
        (WeightFormat::F16, _) | (WeightFormat::Stored, Some(DType::F16)) => param.cast(DType::F16),
        _ => {}
    });
}

/// Quantises each matrix as it is read, so that the whole model is never in memory at full precision.
fn load_quantized(model: &mut impl Architecture, weights: &Weights, files: &ModelFiles) -> Result<()> {
    let mut names: HashMap<u64, Vec<String>> = HashMap::new();
    for_each_matrix(model, |name, param| names.entry(param.id()).or_default().push(name.into()));
    let mut quantized: HashMap<u64, QuantizedWeight> = HashMap::new();
    let mut quantizer = |param: &Param| {
        if let Some(tied) = quantized.get(&param.id()) {
            return Ok(tied.clone());
        }
        let names = &names[&param.id()];
        let name = names.iter().find(|name| weights.shape(name).is_some()).unwrap_or(&names[0]);
        let weight = weights.read(name)?;
        if weight.shape() != param.shape() || !weight.dtype().is_float() {
            return Err(
                files.error(format!("{name:?} is {weight:?}, but floats of shape {:?} are needed", param.shape()))
            );
        }
        Ok(quantized.entry(param.id()).or_insert(QuantizedWeight::new(&weight)).clone())
    };
    model.quantize(&mut quantizer).unwrap_or_else(|| Err(files.error("8-bit weights are for language models only")))?;
    let done: HashSet<_> = names.into_values().flatten().collect();
    let rest: BTreeMap<_, _> = model.named_parameters().into_iter().collect();
    weights.clone().ignore(|name| done.contains(name)).load_into(&rest)
}

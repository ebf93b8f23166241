//! Low-rank adaptation (LoRA): two thin matrices beside each chosen `Linear`, which are trained while the model stays
//! frozen.

mod modules_to_save;
mod names;
mod peft;
mod selection;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use modules_to_save::AdaptedState;
use names::FileNames;
use sintered::module::{Entry, Visitor};
use sintered::prelude::*;
use sintered::{Error, Result};

use crate::config::Config;
use crate::origin::Origin;

/// The layers that LoRA adapts, and the size of its adapters. It is like PEFT's `LoraConfig`.
///
/// See Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models" (2021).
///
/// ```
/// use sintered_models::prelude::*;
///
/// let model = Sequential::new().then(Linear::new(64, 32)).then(Relu).then(Linear::new(32, 10));
/// let lora = LoraConfig::new(4).alpha(8.0).targets(["0"]).also_train(["2"]).attach(&model)?;
/// assert_eq!(lora.parameters().numel(), 4 * (64 + 32) + 330);
/// lora.merge(&model)?;
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LoraConfig {
    rank: usize,
    alpha: f64,
    dropout: f64,
    rank_stabilized: bool,
    targets: Vec<String>,
    also_train: Vec<String>,
    keeps_ties: bool,
}

/// Whether `pattern` is the whole of a dotted name, or its last parts.
fn matches(name: &str, pattern: &str) -> bool {
    name.strip_suffix(pattern).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether `name` is, or lies inside, a module that `pattern` matches.
fn is_inside(name: &str, pattern: &str) -> bool {
    matches(name, pattern) || name.match_indices('.').any(|(end, _)| matches(&name[..end], pattern))
}

fn lora_error(cause: String) -> Error {
    Error::other(format!("LoRA: {cause}"))
}

impl LoraConfig {
    /// Adapters of this rank on every `Linear` but a language model's head, with an `alpha` of 8 and no dropout.
    ///
    /// # Panics
    /// If `rank` is 0.
    #[track_caller]
    pub fn new(rank: usize) -> Self {
        assert!(rank > 0, "LoraConfig: the rank must be at least 1");
        Self {
            rank,
            alpha: 8.0,
            dropout: 0.0,
            rank_stabilized: false,
            targets: Vec::new(),
            also_train: Vec::new(),
            keeps_ties: false,
        }
    }

    /// An adapter's output is scaled by `alpha / rank`.
    ///
    /// # Panics
    /// If it is not finite.
    #[track_caller]
    pub fn alpha(self, alpha: f64) -> Self {
        assert!(alpha.is_finite(), "LoraConfig: alpha must be finite, not {alpha}");
        Self { alpha, ..self }
    }

    /// Scales by `alpha / √rank` instead, like PEFT's `use_rslora`. See Kalajdzievski, "A Rank Stabilization Scaling
    /// Factor for Fine-Tuning with LoRA" (2023).
    pub fn rank_stabilized(self, rank_stabilized: bool) -> Self {
        Self { rank_stabilized, ..self }
    }

    /// In training mode, applies dropout with probability `p` to each adapter's input.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[track_caller]
    pub fn dropout(self, p: f64) -> Self {
        assert!((0.0..=1.0).contains(&p), "LoraConfig: dropout must be between 0 and 1, not {p}");
        Self { dropout: p, ..self }
    }

    /// Adapts only the layers whose dotted names end in one of these, such as `q_proj`: PEFT's `target_modules`.
    pub fn targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Also trains and saves all the parameters of these modules, as a new head needs. It is PEFT's `modules_to_save`.
    ///
    /// As in PEFT, such a module is untied from any other that shares its weight, so training a language model's head
    /// leaves its embedding of tokens as it is.
    pub fn also_train(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { also_train: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Keeps the ties of what [`also_train`](Self::also_train) names, so that a tied head and embedding are trained as
    /// one.
    pub fn ensure_weight_tying(self, keeps_ties: bool) -> Self {
        Self { keeps_ties, ..self }
    }

    /// Freezes `model` and gives its layers adapters, whose output starts as zero.
    ///
    /// # Errors
    /// If a name matches nothing, or a layer has an adapter already. The model is then as it was.
    pub fn attach(&self, model: &impl Module) -> Result<Lora> {
        let (lora, state) = self.prepare(model).map_err(lora_error)?;
        lora.install(model, state.untied);
        Ok(lora)
    }

    fn is_target(&self, name: &str) -> bool {
        let is_named = self.targets.iter().any(|target| matches(name, target));
        let is_default_target = self.targets.is_empty() && name != "lm_head";
        let is_fully_trained = self.also_train.iter().any(|module| is_inside(name, module));
        (is_named || is_default_target) && !is_fully_trained
    }

    /// Makes the adapters, without changing the model.
    fn prepare(&self, model: &impl Module) -> Result<(Lora, AdaptedState), String> {
        let (mut adapters, mut by_address) = (BTreeMap::new(), HashMap::new());
        let (mut layers, mut occupied) = (Vec::new(), None);
        Linear::for_each_in(model, |name, layer| {
            layers.push(name.to_owned());
            if layer.adapter().is_some() {
                occupied.get_or_insert_with(|| name.to_owned());
            }
            if self.is_target(name) {
                // A layer that has several names has one adapter.
                let adapter =
                    by_address.entry(std::ptr::from_ref(layer)).or_insert_with(|| Arc::new(self.adapter(layer)));
                adapters.insert(name.to_owned(), adapter.clone());
            }
        });
        if let Some(name) = occupied {
            return Err(format!("the layer {name:?} has an adapter already; merge it or detach it first"));
        }
        let unmatched = self.targets.iter().find(|target| !adapters.keys().any(|name| matches(name, target)));
        if let Some(target) = unmatched {
            return Err(format!("the model has no `Linear` {target:?} to adapt; they end in {:?}", endings(&layers)));
        }
        if adapters.is_empty() {
            return Err("the model has no `Linear` to adapt".into());
        }
        let state = AdaptedState::of(model, self)?;
        if let Some(device) = model.named_parameters().first().map(|(_, param)| param.device()) {
            adapters.to_device(device).map_err(|error| error.to_string())?;
        }
        let origin = Origin::of(model);
        let is_new = |name: &str| origin.iter().flat_map(|it| &it.new_modules).any(|module| is_inside(name, module));
        let mut frozen = state.params.clone();
        frozen.retain(|name, _| is_new(name) && !state.trained.contains_key(name));
        let lora = Lora {
            fully_trained: state.trained.clone(),
            layers,
            config: self.clone(),
            buffers: state.buffers.clone(),
            frozen: Arc::new(Mutex::new(frozen)),
            base_model_info: peft::describe(origin.as_ref(), |name| adapters.contains_key(name)),
            is_transposed: origin.as_ref().map_or(|_| false, |origin| origin.is_transposed),
            file_names: FileNames::of(origin.as_ref()),
            adapters,
        };
        Ok((lora, state))
    }

    fn adapter(&self, layer: &Linear) -> LoraAdapter {
        let (shape, rank) = (layer.weight().shape(), self.rank);
        let zeros = Init::constant(0.0).param([shape[0], rank]);
        LoraAdapter {
            down: Linear::new(shape[1], rank).without_bias(),
            up: Linear::new(rank, shape[0]).without_bias().with_weight(zeros),
            dropout: (self.dropout > 0.0).then(|| Dropout::new(self.dropout)),
            scale: self.alpha / if self.rank_stabilized { (rank as f64).sqrt() } else { rank as f64 },
        }
    }
}

/// The distinct last parts of these names.
fn endings<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    let endings: std::collections::BTreeSet<_> = names.into_iter().filter_map(|name| name.rsplit('.').next()).collect();
    endings.into_iter().collect()
}

#[derive(Debug, Module)]
struct LoraAdapter {
    #[module(rename = "lora_A")]
    down: Linear,
    #[module(rename = "lora_B")]
    up: Linear,
    dropout: Option<Dropout>,
    scale: f64,
}

impl Layer for LoraAdapter {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let mut input = x.cast(self.down.weight().dtype());
        if let Some(dropout) = &self.dropout {
            input = dropout.forward(&input);
        }
        self.up.forward(&(self.down.forward(&input) * self.scale)).cast(x.dtype())
    }
}

/// The adapters of one model, from [`LoraConfig::attach`] or [`Lora::from_pretrained`].
///
/// Its `parameters()` are what there is to train, under PEFT's names. Dropping it leaves the adapters in the model.
#[derive(Debug, Module)]
pub struct Lora {
    #[module(flatten)]
    adapters: BTreeMap<String, Arc<LoraAdapter>>,
    #[module(flatten)]
    fully_trained: BTreeMap<String, Param>,
    /// The name of every `Linear` of the model.
    layers: Vec<String>,
    #[module(skip)]
    config: LoraConfig,
    /// The buffers of the modules that are trained in full.
    #[module(skip)]
    buffers: BTreeMap<String, Buffer>,
    /// Parameters that are not trained but must be saved, since the base model's files lack them.
    #[module(skip)]
    frozen: Arc<Mutex<BTreeMap<String, Param>>>,
    /// What the saved config says of the base model.
    #[module(skip)]
    base_model_info: Config,
    #[module(skip)]
    is_transposed: fn(&str) -> bool,
    #[module(skip)]
    file_names: FileNames,
}

impl Lora {
    fn frozen(&self) -> MutexGuard<'_, BTreeMap<String, Param>> {
        self.frozen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Freezes `model` and attaches the adapters. `untied` has a new weight for each `Linear` that has to be untied.
    fn install(&self, model: &impl Module, mut untied: BTreeMap<String, Param>) {
        Linear::for_each_in(model, |name, layer| {
            if let Some(own) = untied.remove(name) {
                layer.untie_weight(own);
            }
        });
        model.freeze();
        self.fully_trained.values().for_each(Param::unfreeze);
        self.for_each_layer(model, |_, layer, adapter| layer.set_adapter(adapter.clone()));
    }

    fn for_each_layer(&self, model: &impl Module, mut action: impl FnMut(&str, &Linear, &Arc<LoraAdapter>)) {
        Linear::for_each_in(model, |name, layer| {
            if let Some(adapter) = self.adapters.get(name) {
                action(name, layer, adapter);
            }
        });
    }

    fn check_attached(&self, model: &impl Module) -> Result<()> {
        let mut attached = 0;
        self.for_each_layer(model, |_, layer, adapter| {
            let held = layer.adapter().map(|held| held.parameters());
            let down = held.as_ref().and_then(|held| held.get("lora_A.weight"));
            attached += usize::from(down.is_some_and(|down| down.id() == adapter.down.weight().id()));
        });
        if attached == self.adapters.len() {
            Ok(())
        } else {
            Err(lora_error("these adapters are not in that model".into()))
        }
    }

    /// Takes the adapters out of `model`. It stays frozen, and what [`LoraConfig::also_train`] named stays as trained,
    /// and untied.
    ///
    /// # Errors
    /// If they are not in it.
    pub fn remove(&self, model: &impl Module) -> Result<()> {
        self.check_attached(model)?;
        self.for_each_layer(model, |_, layer, _| drop(layer.take_adapter()));
        Ok(())
    }

    /// Adds each adapter's product to its layer's weight and detaches it, so that it costs no time any more.
    ///
    /// A 16-bit weight becomes `f32`, since rounding it again would lose most of what was learned. Only in a model that
    /// has no `f32` parameter, and so computes in 16 bits, does it keep its dtype.
    ///
    /// # Errors
    /// If the adapters are not in `model`, or one is on a weight that is in 8 bits or tied to another layer. The model
    /// is then as it was.
    pub fn merge(&self, model: &impl Module) -> Result<()> {
        self.check_attached(model)?;
        let adapters = self.adapters.parameters();
        let is_own = |param: &Param| adapters.iter().all(|(_, other)| other.id() != param.id());
        let computes_in_f32 = model.parameters().iter().any(|(_, param)| param.dtype() == DType::F32 && is_own(param));
        let mut handles: HashMap<u64, Vec<*const Param>> = HashMap::new();
        Visitor::walk(model, |_, entry| {
            if let Entry::Param(param) = entry {
                handles.entry(param.id()).or_default().push(param);
            }
        });
        let mut obstacle = None;
        self.for_each_layer(model, |name, layer, _| match handles.get(&layer.weight().id()) {
            None => obstacle = Some(format!("{name:?} has 8-bit weights; load the model in another format to merge")),
            Some(all) if all.iter().any(|&handle| !std::ptr::eq(handle, layer.weight())) => {
                obstacle = Some(format!("the weight of {name:?} is tied to another layer, which merging would change"));
            }
            Some(_) => {}
        });
        obstacle.map_or(Ok(()), |cause| Err(lora_error(cause)))?;
        // A later save must hold these weights as they were before the merge.
        self.frozen().values_mut().for_each(|param| *param = param.deep_copy());
        self.for_each_layer(model, |_, layer, adapter| {
            if layer.take_adapter().is_some() {
                if computes_in_f32 {
                    layer.cast(DType::F32);
                }
                let [weight, up, down] =
                    [layer, &adapter.up, &adapter.down].map(|part| part.weight().tensor().detach());
                let wide = if weight.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
                let merged = weight.cast(wide) + up.cast(wide).matmul(&down.cast(wide)) * adapter.scale;
                layer.weight().set(merged.cast(weight.dtype()));
            }
        });
        Ok(())
    }
}

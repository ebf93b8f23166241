//! PEFT's `modules_to_save`: the modules that are trained in full beside the adapters, and the untying of their
//! weights.

use std::collections::BTreeMap;

use sintered::module::{Entry, Visitor};
use sintered::prelude::*;

use super::{LoraConfig, is_inside};

/// A model's state as it will be once the adapters are in it. Making it changes nothing.
pub(super) struct AdaptedState {
    /// Every parameter, under each of its names.
    pub params: BTreeMap<String, Param>,
    /// Those that are trained.
    pub trained: BTreeMap<String, Param>,
    /// The saved buffers of the trained modules, such as batch norm's statistics.
    pub buffers: BTreeMap<String, Buffer>,
    /// The weight of its own that each of these `Linear`s is to get.
    pub untied: BTreeMap<String, Param>,
}

/// One name of a parameter.
struct ParamUse {
    name: String,
    param: Param,
    /// Two layers with a tied weight have a handle each, but a layer that has two names has only one.
    handle: *const Param,
}

impl AdaptedState {
    pub fn of(model: &impl Module, config: &LoraConfig) -> Result<Self, String> {
        let is_chosen = |name: &str| config.also_train.iter().any(|pattern| is_inside(name, pattern));
        let (mut uses, mut buffers) = (Vec::new(), BTreeMap::new());
        Visitor::walk(model, |name, entry| match entry {
            Entry::Param(param) => uses.push(ParamUse { name: name.into(), param: param.clone(), handle: param }),
            Entry::Buffer(buffer) if buffer.is_saved() && is_chosen(name) => {
                buffers.insert(name.to_owned(), buffer.clone());
            }
            _ => {}
        });
        let is_empty = |pattern: &&String| !uses.iter().any(|param_use| is_inside(&param_use.name, pattern));
        if let Some(pattern) = config.also_train.iter().find(is_empty) {
            return Err(format!("the model has no parameters of its own in {pattern:?}"));
        }

        let untied = if config.keeps_ties { BTreeMap::new() } else { untie(model, &mut uses, is_chosen)? };
        let chosen: Vec<_> =
            uses.iter().filter(|param_use| is_chosen(&param_use.name)).map(|it| it.param.id()).collect();
        let params: BTreeMap<_, _> = uses.into_iter().map(|param_use| (param_use.name, param_use.param)).collect();
        let mut trained = params.clone();
        trained.retain(|_, param| chosen.contains(&param.id()));
        Ok(Self { params, trained, buffers, untied })
    }
}

/// PEFT trains a copy of each chosen module, which is tied to nothing. The same effect comes from giving a copy to each
/// `Linear` that shares a chosen weight. This puts those copies in `uses`, and returns them by the layers' names.
fn untie(
    model: &impl Module,
    uses: &mut [ParamUse],
    is_chosen: impl Fn(&str) -> bool,
) -> Result<BTreeMap<String, Param>, String> {
    let chosen_tie = |uses: &[ParamUse], id: u64| {
        let sharing = || uses.iter().filter(|param_use| param_use.param.id() == id);
        let chosen = sharing().find(|param_use| is_chosen(&param_use.name))?;
        let other = sharing().find(|param_use| param_use.handle != chosen.handle)?;
        Some([chosen.name.clone(), other.name.clone()])
    };
    let mut untied = BTreeMap::new();
    Linear::for_each_in(model, |name, layer| {
        let is_own = |param_use: &ParamUse| std::ptr::eq(param_use.handle, layer.weight());
        let Some(id) = uses.iter().find(|param_use| is_own(param_use)).map(|param_use| param_use.param.id()) else {
            return;
        };
        if chosen_tie(uses, id).is_some() {
            let copy = layer.weight().deep_copy();
            uses.iter_mut().filter(|param_use| is_own(param_use)).for_each(|param_use| param_use.param = copy.clone());
            untied.insert(name.to_owned(), copy);
        }
    });
    match uses.iter().find_map(|param_use| chosen_tie(uses, param_use.param.id())) {
        Some([chosen, other]) => Err(format!(
            "{chosen:?} is tied to {other:?}, and only the weight of a `Linear` can be untied; \
             `ensure_weight_tying` trains them as one"
        )),
        None => Ok(untied),
    }
}

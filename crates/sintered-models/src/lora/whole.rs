//! The modules that are trained whole beside the adapters, and what becomes of the weights that they share.

use std::collections::BTreeMap;

use sintered::module::{Entry, Visitor};
use sintered::prelude::*;

use super::{LoraConfig, lies_in};

/// A model's state as it will be once the adapters are in it. Making it changes nothing.
pub(super) struct Parts {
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
struct Holder {
    name: String,
    param: Param,
    /// Two layers with a tied weight have a handle each, but a layer that has two names has only one.
    handle: *const Param,
}

impl Parts {
    pub fn of(model: &impl Module, config: &LoraConfig) -> Result<Self, String> {
        let is_chosen = |name: &str| config.also_train.iter().any(|pattern| lies_in(name, pattern));
        let (mut holders, mut buffers) = (Vec::new(), BTreeMap::new());
        Visitor::walk(model, |name, entry| match entry {
            Entry::Param(param) => holders.push(Holder { name: name.into(), param: param.clone(), handle: param }),
            Entry::Buffer(buffer) if buffer.is_saved() && is_chosen(name) => {
                buffers.insert(name.to_owned(), buffer.clone());
            }
            _ => {}
        });
        let is_empty = |pattern: &&String| !holders.iter().any(|holder| lies_in(&holder.name, pattern));
        if let Some(pattern) = config.also_train.iter().find(is_empty) {
            return Err(format!("the model has no parameters of its own in {pattern:?}"));
        }

        let untied = if config.keeps_ties { BTreeMap::new() } else { untie(model, &mut holders, is_chosen)? };
        let chosen: Vec<_> = holders.iter().filter(|holder| is_chosen(&holder.name)).map(|it| it.param.id()).collect();
        let params: BTreeMap<_, _> = holders.into_iter().map(|holder| (holder.name, holder.param)).collect();
        let mut trained = params.clone();
        trained.retain(|_, param| chosen.contains(&param.id()));
        Ok(Self { params, trained, buffers, untied })
    }
}

/// PEFT trains a copy of each chosen module, which is tied to nothing. The same results here if each `Linear` that shares
/// a chosen weight gets a copy. This gives the copies to `holders`, and lists them by layer.
fn untie(
    model: &impl Module,
    holders: &mut [Holder],
    is_chosen: impl Fn(&str) -> bool,
) -> Result<BTreeMap<String, Param>, String> {
    let chosen_tie = |holders: &[Holder], id: u64| {
        let sharing = || holders.iter().filter(|holder| holder.param.id() == id);
        let chosen = sharing().find(|holder| is_chosen(&holder.name))?;
        let other = sharing().find(|holder| holder.handle != chosen.handle)?;
        Some([chosen.name.clone(), other.name.clone()])
    };
    let mut untied = BTreeMap::new();
    Linear::for_each_in(model, |name, layer| {
        let is_own = |holder: &Holder| std::ptr::eq(holder.handle, layer.weight());
        let Some(id) = holders.iter().find(|holder| is_own(holder)).map(|holder| holder.param.id()) else { return };
        if chosen_tie(holders, id).is_some() {
            let copy = layer.weight().deep_copy();
            holders.iter_mut().filter(|holder| is_own(holder)).for_each(|holder| holder.param = copy.clone());
            untied.insert(name.to_owned(), copy);
        }
    });
    match holders.iter().find_map(|holder| chosen_tie(holders, holder.param.id())) {
        Some([chosen, other]) => Err(format!(
            "{chosen:?} is tied to {other:?}, and only the weight of a `Linear` can be untied; \
             `ensure_weight_tying` trains them as one"
        )),
        None => Ok(untied),
    }
}

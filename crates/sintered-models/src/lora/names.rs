//! Translates between a model's names for its modules and the names in its files, which are the ones that PEFT uses.

use std::collections::{BTreeMap, BTreeSet};

use sintered::io::Weights;
use sintered::prelude::*;

use super::is_inside;
use crate::origin::Origin;

/// By default the names are the same.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FileNames(Option<fn(&str) -> String>);

/// The module that holds a tensor, and the rest of its name. An adapter counts as a part of its layer.
pub(super) fn split(tensor: &str) -> (&str, &str) {
    tensor.split_at(tensor.find(".lora_").or(tensor.rfind('.')).unwrap_or(0))
}

impl FileNames {
    pub fn of(origin: Option<&Origin>) -> Self {
        Self(origin.and_then(|origin| origin.file_name))
    }

    pub fn module(self, name: &str) -> String {
        self.0.map_or_else(|| name.into(), |rename| rename(name))
    }

    pub fn tensor(self, name: &str) -> String {
        let (module, rest) = split(name);
        self.module(module) + rest
    }

    /// The list to write to a config for `patterns`, which match `modules`. If the files use other names, the patterns
    /// would not match there, so it lists each module's full name instead.
    pub fn export_patterns<'a>(self, patterns: Vec<&str>, modules: impl Iterator<Item = &'a str>) -> Vec<String> {
        if self.0.is_none() {
            return patterns.into_iter().map(Into::into).collect();
        }
        modules.map(|name| self.module(name)).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Gives an adapter's weights and its `modules_to_save` the names of `model`.
    pub fn import(self, model: &impl Module, weights: Weights, patterns: &mut Vec<String>) -> Weights {
        if self.0.is_none() {
            return weights;
        }
        let modules = model.named_parameters().into_iter().map(|(name, _)| split(&name).0.to_owned());
        let ours: BTreeMap<_, _> = modules.map(|module| (self.module(&module), module)).collect();
        let chosen = ours.iter().filter(|(theirs, _)| patterns.iter().any(|pattern| is_inside(theirs, pattern)));
        *patterns = chosen.map(|(_, module)| module.clone()).collect();
        weights.rename(|name| {
            let (module, rest) = split(name);
            ours.get(module).map_or(module, String::as_str).to_owned() + rest
        })
    }
}

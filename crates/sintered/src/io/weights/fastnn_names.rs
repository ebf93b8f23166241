//! How the names and shapes of fastnn's layers become ours.

use super::Weights;
use crate::Tensor;
use crate::module::ShapesByName;

/// A part of one of fastnn's dotted names, and what it may be called here, best first.
const SYNONYMS: [(&str, &[&str]); 16] = [
    ("gamma", &["weight"]),
    ("beta", &["bias"]),
    ("input_weight", &["weight_ih_l0"]),
    ("hidden_weight", &["weight_hh_l0"]),
    ("input_bias", &["bias_ih_l0"]),
    ("hidden_bias", &["bias_hh_l0"]),
    ("output", &["out_proj"]),
    ("attention", &["self_attn"]),
    ("self_attention", &["self_attn"]),
    ("cross_attention", &["multihead_attn"]),
    ("norm_attention", &["norm1"]),
    ("norm_self", &["norm1"]),
    ("norm_cross", &["norm2"]),
    ("norm_feedforward", &["norm3", "norm2"]),
    ("up", &["linear1"]),
    ("down", &["linear2"]),
];

/// Gives fastnn's tensors the names and shapes in `wanted`. A name that `wanted` has already is left alone, so a
/// model's own `gamma` or `up` keeps its meaning.
pub(super) fn adapt(weights: Weights, wanted: &ShapesByName<'_>) -> Weights {
    let is_training_state = |name: &str| name.starts_with("optim/") || name.starts_with("meta/");
    let weights = weights.ignore(is_training_state).strip_prefix("param/").strip_prefix("buffer/");
    let model = ModelNames(wanted.keys().copied().collect());
    let weights = join_attention_projections(weights, &model);
    let weights = weights.rename(|name| model.translate(name).unwrap_or_else(|| name.to_owned()));
    let weights = squeeze_conv1d_filters(weights, wanted);
    add_batch_counts(weights, wanted)
}

/// fastnn's attention has a layer each for queries, keys and values, where ours has one for all three.
fn join_attention_projections(original: Weights, model: &ModelNames<'_>) -> Weights {
    let mut weights = original.clone();
    for name in original.names() {
        if let Some((layer, parameter)) = name.rsplit_once("query.")
            && let Some(joined) = model.translate(&format!("{layer}in_proj_{parameter}"))
        {
            let part = |projection: &str| format!("{layer}{projection}.{parameter}");
            weights = weights.concat(&[part("query"), part("key"), part("value")], 0, joined);
        }
    }
    weights
}

/// fastnn's 1-D convolutions are 2-D ones of height 1.
fn squeeze_conv1d_filters(weights: Weights, wanted: &ShapesByName<'_>) -> Weights {
    let mut filters = Vec::new();
    for (&name, shape) in wanted {
        if let Some(&[outputs, inputs, 1, width]) = weights.shape(name)
            && shape[..] == [outputs, inputs, width]
        {
            filters.push(name);
        }
    }
    weights.transform(|name| filters.contains(&name), |filter| Ok(filter.squeeze(2)))
}

/// fastnn's batch norms count no batches.
fn add_batch_counts(mut weights: Weights, wanted: &ShapesByName<'_>) -> Weights {
    for name in wanted.keys() {
        if let Some(layer) = name.strip_suffix("num_batches_tracked")
            && weights.shape(name).is_none()
            && weights.shape(&format!("{layer}running_mean")).is_some()
        {
            weights = weights.with_tensor(name, Tensor::new(0i64));
        }
    }
    weights
}

/// The names of a model's state, in alphabetical order.
struct ModelNames<'a>(Vec<&'a str>);

impl ModelNames<'_> {
    /// The model's name for one of fastnn's. It is built part by part, from the prefixes that the model has.
    fn translate(&self, name: &str) -> Option<String> {
        let mut prefixes = vec![String::new()];
        for part in name.split('.') {
            let choices = names_for_part(part);
            let mut longer_prefixes = Vec::new();
            for prefix in &prefixes {
                for choice in &choices {
                    let longer = if prefix.is_empty() { choice.clone() } else { format!("{prefix}.{choice}") };
                    if self.contains(&longer) || self.has_module(&longer) {
                        longer_prefixes.push(longer);
                    }
                }
            }
            prefixes = longer_prefixes;
        }
        prefixes.iter().find(|whole| self.contains(whole)).cloned()
    }

    fn contains(&self, name: &str) -> bool {
        self.first_from(name) == Some(name)
    }

    fn has_module(&self, module: &str) -> bool {
        let prefix = format!("{module}.");
        self.first_from(&prefix).is_some_and(|name| name.starts_with(&prefix))
    }

    /// The first name that does not come before `start`.
    fn first_from(&self, start: &str) -> Option<&str> {
        self.0.get(self.0.partition_point(|&name| name < start)).copied()
    }
}

/// What a part of a name may be called here, best first.
fn names_for_part(part: &str) -> Vec<String> {
    let mut names = vec![part.to_owned()];
    if let Some(&(_, synonyms)) = SYNONYMS.iter().find(|(theirs, _)| *theirs == part) {
        for &synonym in synonyms {
            names.push(synonym.to_owned());
        }
    }
    // Our stacks of transformer layers keep those in a field, `layers`.
    if let Ok(index) = part.parse::<usize>() {
        names.push(format!("layers.{index}"));
    }
    names
}

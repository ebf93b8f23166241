//! Which layers PEFT adapts, given an adapter's config.

use fancy_regex::Regex;
use serde_json::Value;
use sintered::Result;

use super::matches;
use crate::config::Config;

const TARGETS: &str = "target_modules";
const EXCLUDED: &str = "exclude_modules";
const LAYERS: &str = "layers_to_transform";
/// PEFT's targets for Llama, GPT-2 and BERT where the config names none.
const DEFAULT_TARGETS: [&str; 5] = ["q_proj", "v_proj", "c_attn", "query", "value"];

enum NameFilter {
    Endings(Vec<String>),
    /// It must match the whole name.
    Pattern(Regex),
}

pub(super) struct TargetSelection {
    targets: NameFilter,
    excluded: NameFilter,
    layers: Vec<usize>,
    /// Each captures the number of the layer that a name is in.
    layer_patterns: Vec<Regex>,
}

fn regex(config: &Config, key: &str, pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|cause| config.error(key, format!("which cannot be read as a pattern: {cause}")))
}

impl NameFilter {
    fn read(config: &Config, key: &str, default: &[&str]) -> Result<Self> {
        match config.value(key) {
            Some(Value::String(all)) if all == "all-linear" => regex(config, key, "^(?!lm_head$)").map(Self::Pattern),
            Some(Value::String(pattern)) => regex(config, key, &format!("^(?:{pattern})$")).map(Self::Pattern),
            _ => Ok(Self::Endings(config.get(key)?.unwrap_or_else(|| default.iter().map(|&it| it.into()).collect()))),
        }
    }

    fn contain(&self, name: &str) -> bool {
        match self {
            Self::Endings(endings) => endings.iter().any(|ending| matches(name, ending)),
            Self::Pattern(pattern) => pattern.is_match(name).unwrap_or(false),
        }
    }
}

impl TargetSelection {
    pub fn read(config: &Config) -> Result<Self> {
        let lists = config.one_or_many::<String>("layers_pattern")?.unwrap_or_default();
        let mut starts: Vec<_> = lists.iter().map(|list| format!(r"^(?:.*?\.)??{list}")).collect();
        if starts.is_empty() {
            starts.push(r"^.*?\.[^.]*".into());
        }
        let numbered = |start| regex(config, "layers_pattern", &format!(r"{start}\.(?<layer>\d+)\."));
        Ok(Self {
            targets: NameFilter::read(config, TARGETS, &DEFAULT_TARGETS)?,
            excluded: NameFilter::read(config, EXCLUDED, &[])?,
            layers: config.one_or_many(LAYERS)?.unwrap_or_default(),
            layer_patterns: starts.iter().map(numbered).collect::<Result<_>>()?,
        })
    }

    /// The key that leaves this `Linear` out, if any does.
    pub fn excluding_key(&self, name: &str) -> Option<&'static str> {
        if self.excluded.contain(name) {
            return Some(EXCLUDED);
        }
        if !self.targets.contain(name) {
            return Some(TARGETS);
        }
        // `layers_to_transform` applies only to a layer that was matched by an ending, and not by a regex or its whole
        // name.
        let by_ending =
            matches!(&self.targets, NameFilter::Endings(endings) if !endings.iter().any(|whole| whole == name));
        let in_layers = self.layers.is_empty() || self.layer_of(name).is_some_and(|at| self.layers.contains(&at));
        (by_ending && !in_layers).then_some(LAYERS)
    }

    fn layer_of(&self, name: &str) -> Option<usize> {
        let found = self.layer_patterns.iter().find_map(|pattern| pattern.captures(name).ok().flatten())?;
        found.name("layer")?.as_str().parse().ok()
    }
}

//! The settings in `tokenizer_config.json` that act outside the pipeline: padding, truncation and cleaning up spaces.

use serde_json::{Map, Value, json};
use sintered::Result;
use tokenizers::TruncationDirection;

use super::class::TokenizerClass;
use crate::config::Config;
use crate::keys;

const CLEAN_UP: &str = "clean_up_tokenization_spaces";
const CLEAN_UP_BPE: &str = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";

/// `fix_mistral_regex` has an effect only on a vocabulary larger than this, and only if the model is of one of these
/// types or has no type.
const MISTRAL_VOCABULARY: usize = 100_000;
const MISTRAL_TYPES: [&str; 5] = ["ministral", "mistral", "mistral3", "pixtral", "voxtral"];

#[derive(Clone, Copy)]
pub(super) struct TokenizerSettings {
    pub pads_left: bool,
    pub truncates_left: bool,
    /// Whether the model is told which text of a pair each token belongs to.
    pub gives_type_ids: bool,
    /// Whether decoding removes the spaces before punctuation.
    pub cleans_up: bool,
}

impl TokenizerSettings {
    /// `model` is `config.json`, and `inner` still has the padding and the truncation of its file.
    pub fn read(config: &Config, model: &Config, class: TokenizerClass, inner: &tokenizers::Tokenizer) -> Result<Self> {
        config.check_keys(&keys::TOKENIZER)?;
        if config.value("auto_map").is_some_and(|map| map.is_array() || !map["AutoTokenizer"].is_null()) {
            return Err(
                config.error("auto_map", "but a tokenizer's own code is never run; remove the key to do without")
            );
        }
        let may_be_mistral = model.get::<String>("model_type")?.is_none_or(|name| MISTRAL_TYPES.contains(&&*name));
        if config.flag("fix_mistral_regex", false)? && may_be_mistral && inner.get_vocab_size(true) > MISTRAL_VOCABULARY
        {
            config.refuse_if_set(&["fix_mistral_regex"])?;
        }

        let is_left = |key, default: bool| config.choice(key, Some(side(default)), &[("left", true), ("right", false)]);
        let file_pads_left = inner.get_padding().map(|own| matches!(own.direction, tokenizers::PaddingDirection::Left));
        let file_truncates_left = inner.get_truncation().is_some_and(|own| own.direction == TruncationDirection::Left);

        let inputs = config.get::<Vec<String>>("model_input_names")?;
        let takes = |input: &str| inputs.as_ref().map(|names| names.iter().any(|name| name == input));
        if takes("attention_mask") == Some(false) {
            return Err(config.error("model_input_names", "but padding is always masked; add \"attention_mask\""));
        }
        let is_bpe = matches!(inner.get_model(), tokenizers::ModelWrapper::BPE(_));
        Ok(Self {
            pads_left: is_left("padding_side", file_pads_left.unwrap_or(class.pads_left()))?,
            truncates_left: is_left("truncation_side", file_truncates_left)?,
            gives_type_ids: takes("token_type_ids").unwrap_or(class == TokenizerClass::Bert),
            cleans_up: config.flag(CLEAN_UP, false)? && (!is_bpe || config.flag(CLEAN_UP_BPE, false)?),
        })
    }

    /// Writes the settings that may have come from `tokenizer.json`, which is saved without them.
    pub fn write(self, config: &mut Map<String, Value>) {
        config.insert("padding_side".into(), json!(side(self.pads_left)));
        config.insert("truncation_side".into(), json!(side(self.truncates_left)));
    }
}

fn side(is_left: bool) -> &'static str {
    if is_left { "left" } else { "right" }
}

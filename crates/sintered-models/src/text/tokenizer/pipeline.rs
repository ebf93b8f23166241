//! The normaliser, pre-tokenizer, decoder and post-processor of each class of tokenizer, in the JSON of
//! `tokenizer.json`.

use serde_json::{Value, json};
use sintered::Result;
use tokenizers::PostProcessorWrapper;
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::processors::template::TemplateProcessing;

use super::class::TokenizerClass;
use super::special::SpecialTokens;
use crate::config::Config;

/// How Qwen cuts a text into words.
const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// What a class has in place of the file's own steps. `model` holds the settings beside the vocabulary.
#[derive(Default)]
pub(super) struct TokenizerPipeline {
    normalizer: Value,
    pre_tokenizer: Value,
    model: Value,
    decoder: Value,
}

impl TokenizerPipeline {
    /// `None` for the generic class, which keeps the steps of `file`.
    pub fn of(class: TokenizerClass, config: &Config, special: &SpecialTokens, file: &Value) -> Result<Option<Self>> {
        let prefix_space = |default| config.flag("add_prefix_space", default);
        let unknown = || special.require("unk_token", config);
        Ok(Some(match class {
            TokenizerClass::Generic => return Ok(None),
            TokenizerClass::Bert | TokenizerClass::DistilBert | TokenizerClass::MpNet => {
                Self::word_pieces(config, unknown()?)?
            }
            TokenizerClass::Gpt2 | TokenizerClass::Roberta => Self::bytes(prefix_space(false)?),
            TokenizerClass::GptNeoX => {
                Self { normalizer: json!({ "type": "NFC" }), ..Self::bytes(prefix_space(false)?) }
            }
            TokenizerClass::Qwen2 => {
                let mut bytes = Self::bytes(prefix_space(false)?);
                bytes.pre_tokenizer["use_regex"] = json!(false);
                let steps = [split(json!({ "Regex": QWEN_WORDS }), "Isolated"), bytes.pre_tokenizer];
                let pre_tokenizer = json!({ "type": "Sequence", "pretokenizers": steps });
                Self { normalizer: json!({ "type": "NFC" }), pre_tokenizer, ..bytes }
            }
            TokenizerClass::Llama => {
                let scheme = match (prefix_space(true)?, config.flag("legacy", false)?) {
                    (false, _) => "never",
                    (true, true) => "always",
                    (true, false) => "first",
                };
                Self { pre_tokenizer: metaspace(scheme, false), ..Self::pieces_or_bytes(None, prefix_space(true)?) }
            }
            TokenizerClass::CodeLlama => {
                let scheme = if prefix_space(true)? { "first" } else { "never" };
                Self { pre_tokenizer: metaspace(scheme, false), ..Self::pieces_or_bytes(Some(unknown()?), true) }
            }
            TokenizerClass::Gemma => Self {
                normalizer: replace(" ", "▁"),
                pre_tokenizer: split(json!({ "String": " " }), "MergedWithPrevious"),
                ..Self::pieces_or_bytes(Some(unknown()?), false)
            },
            TokenizerClass::XlmRoberta => {
                let is_unset = !config.keys().any(|key| key == "add_prefix_space");
                Self::unigram(file, 3, if prefix_space(is_unset)? { "always" } else { "never" })
            }
            TokenizerClass::T5 => Self::unigram(file, 2, "always"),
        }))
    }

    fn word_pieces(config: &Config, unknown: &str) -> Result<Self> {
        Ok(Self {
            normalizer: json!({
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": config.flag("tokenize_chinese_chars", true)?,
                "strip_accents": config.get::<bool>("strip_accents")?,
                "lowercase": config.flag("do_lower_case", true)?,
            }),
            pre_tokenizer: json!({ "type": "BertPreTokenizer" }),
            model: json!({
                "type": "WordPiece",
                "unk_token": unknown,
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            }),
            decoder: json!({ "type": "WordPiece", "prefix": "##", "cleanup": true }),
        })
    }

    /// GPT-2's byte-level BPE.
    fn bytes(prefix_space: bool) -> Self {
        let step = json!({ "type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true });
        Self { pre_tokenizer: step.clone(), model: json!({ "type": "BPE" }), decoder: step, ..Self::default() }
    }

    /// SentencePiece's BPE, which spells out in bytes what it has no piece for.
    fn pieces_or_bytes(unknown: Option<&str>, strips_first_space: bool) -> Self {
        let mut steps = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if strips_first_space {
            steps.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        Self {
            model: json!({ "type": "BPE", "unk_token": unknown, "fuse_unk": true, "byte_fallback": true }),
            decoder: json!({ "type": "Sequence", "decoders": steps }),
            ..Self::default()
        }
    }

    /// SentencePiece's unigram model. Of the file's normaliser it keeps the table of characters.
    fn unigram(file: &Value, unknown_id: u32, scheme: &str) -> Self {
        let own = &file["normalizer"];
        let steps = own["normalizers"].as_array().map_or(std::slice::from_ref(own), Vec::as_slice);
        let words = [json!({ "type": "WhitespaceSplit" }), metaspace(scheme, true)];
        Self {
            normalizer: steps.iter().find(|step| step["type"] == "Precompiled").cloned().unwrap_or_default(),
            pre_tokenizer: json!({ "type": "Sequence", "pretokenizers": words }),
            model: json!({ "type": "Unigram", "unk_id": unknown_id, "byte_fallback": false }),
            decoder: metaspace(scheme, true),
        }
    }

    /// Puts these steps into `file`, and removes its added tokens. `Err` names the kind of model that `file` lacks.
    pub fn install(mut self, file: &mut Value) -> Result<(), String> {
        // Older files do not name the type of their model.
        let own = &file["model"];
        let own_type = match (&own["vocab"], &own["merges"]) {
            (Value::Array(_), _) => Some("Unigram"),
            (Value::Object(_), Value::Array(_)) => Some("BPE"),
            (Value::Object(_), _) => Some("WordPiece"),
            _ => None,
        };
        if own_type != self.model["type"].as_str() {
            return Err(self.model["type"].to_string());
        }
        self.model["vocab"] = file["model"]["vocab"].take();
        if own_type == Some("BPE") {
            self.model["merges"] = file["model"]["merges"].take();
        }
        file["normalizer"] = self.normalizer;
        file["pre_tokenizer"] = self.pre_tokenizer;
        file["model"] = self.model;
        file["decoder"] = self.decoder;
        file["added_tokens"] = json!([]);
        Ok(())
    }
}

fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split })
}

fn split(pattern: Value, behavior: &str) -> Value {
    json!({ "type": "Split", "pattern": pattern, "behavior": behavior, "invert": false })
}

fn replace(old: &str, new: &str) -> Value {
    json!({ "type": "Replace", "pattern": { "String": old }, "content": new })
}

/// The step that puts special tokens around a text or a pair. They must be in `inner` already.
pub(super) fn post_processor(
    class: TokenizerClass,
    config: &Config,
    special: &SpecialTokens,
    inner: &tokenizers::Tokenizer,
) -> Result<Option<PostProcessorWrapper>> {
    let token = |name: &str| -> Result<(String, u32)> {
        let text = special.require(name, config)?;
        let id = inner.token_to_id(text).ok_or_else(|| config.error(name, "which is no token"))?;
        Ok((text.into(), id))
    };
    // A piece is a text (`$A`, `$B`) or the name of a special token, and then its type id.
    let template = |single: &str, pair: &str, names: &[&str]| {
        let tokens: Vec<_> = names.iter().map(|name| token(name)).collect::<Result<_>>()?;
        let spell = |pieces: &str| -> Vec<String> {
            let named = names.iter().zip(&tokens);
            let spell = |piece: &str| {
                named.clone().fold(piece.to_owned(), |piece, (name, token)| piece.replace(name, &token.0))
            };
            pieces.split(' ').map(spell).collect()
        };
        let build = || -> Result<_, String> {
            let mut builder = TemplateProcessing::builder();
            builder.try_single(spell(single))?.try_pair(spell(pair))?.special_tokens(tokens.clone());
            builder.build().map_err(|cause| cause.to_string())
        };
        build()
            .map(|step| Some(step.into()))
            .map_err(|cause| config.error(names[0], format!("which is wrong: {cause}")))
    };
    match class {
        TokenizerClass::Generic
        | TokenizerClass::Gpt2
        | TokenizerClass::Qwen2
        | TokenizerClass::Llama
        | TokenizerClass::Gemma => Ok(inner.get_post_processor().cloned()),
        TokenizerClass::GptNeoX => Ok(None),
        TokenizerClass::Roberta | TokenizerClass::MpNet => {
            Ok(Some(RobertaProcessing::new(token("sep_token")?, token("cls_token")?).add_prefix_space(false).into()))
        }
        TokenizerClass::Bert | TokenizerClass::DistilBert => {
            template("cls_token $A sep_token", "cls_token $A sep_token $B:1 sep_token:1", &["cls_token", "sep_token"])
        }
        TokenizerClass::XlmRoberta => {
            let pair = "bos_token $A eos_token eos_token $B eos_token";
            template("bos_token $A eos_token", pair, &["bos_token", "eos_token"])
        }
        TokenizerClass::CodeLlama => template("bos_token $A", "bos_token $A bos_token:1 $B:1", &["bos_token"]),
        TokenizerClass::T5 => template("$A eos_token", "$A eos_token $B eos_token", &["eos_token"]),
    }
}

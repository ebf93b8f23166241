//! A model's tokenizer, with its special tokens and its chat template.

mod class;
mod pipeline;
mod settings;
mod special;
mod stream;

use std::fmt;
use std::iter::repeat_n;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};
use sintered::prelude::*;
use sintered::{Error, Result};
use tokenizers::normalizers::{Lowercase, NormalizerWrapper, Sequence};
use tokenizers::{Encoding, PostProcessor, TruncationDirection, TruncationParams, truncate_encodings};

use self::class::TokenizerClass;
use self::pipeline::TokenizerPipeline;
use self::settings::TokenizerSettings;
use self::special::SpecialTokens;
pub use self::stream::TextStream;
use super::chat::{self, ChatTemplates, Message};
use crate::config::Config;
use crate::disk::{read_text, write_text};
use crate::source::ModelFiles;
use crate::{Source, Tokens, json};

const VOCABULARY: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const MODEL: &str = "config.json";

/// Turns text into token ids and back, as `transformers`' `AutoTokenizer` does with a model's files.
///
/// The vocabulary is that of `tokenizer.json`. The class and the settings in `tokenizer_config.json` decide the rest.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// What errors name.
    path: PathBuf,
    config: Config,
    class: TokenizerClass,
    settings: TokenizerSettings,
    special: SpecialTokens,
    templates: ChatTemplates,
    limit: Option<usize>,
    multiple: usize,
}

impl Tokenizer {
    /// Loads the tokenizer of a model.
    ///
    /// # Errors
    /// If it has no `tokenizer.json`, a file is damaged, or its class or a setting is not implemented.
    pub fn from_pretrained(source: impl Into<Source>) -> Result<Self> {
        Self::read(&source.into().open()?)
    }

    pub(crate) fn read(files: &ModelFiles) -> Result<Self> {
        let config = files.optional_config(CONFIG)?.unwrap_or_else(|| Config::empty(CONFIG));
        let path = files.require(VOCABULARY)?;
        let not_one = |cause: &dyn fmt::Display| Error::file(&path, format!("it is not a tokenizer: {cause}"));
        let text = read_text(&path)?;
        let mut file: Value = serde_json::from_str(&text).map_err(|cause| not_one(&cause))?;

        let model = match TokenizerClass::needs_model_type(&config, &file)? {
            true => files.optional_config(MODEL)?,
            false => files.config_if_cached(MODEL)?,
        };
        let model = model.unwrap_or_else(|| Config::empty(MODEL));
        let class = TokenizerClass::choose(&config, &model, &text)?;
        let special = SpecialTokens::read(files, &config, class, &file)?;
        if let Some(pipeline) = TokenizerPipeline::of(class, &config, &special, &file)? {
            let lacks = |kind| format!("it has no {kind} model, which a {} needs; {}", class.name(), class::REMEDY);
            pipeline.install(&mut file).map_err(|kind| Error::file(&path, lacks(kind)))?;
        }
        let mut inner = tokenizers::Tokenizer::deserialize(&file).map_err(|cause| not_one(&cause))?;
        let settings = TokenizerSettings::read(&config, &model, class, &inner)?;
        inner.with_padding(None).with_truncation(None).map_err(|cause| not_one(&cause))?;
        special.add_to(&mut inner, class).map_err(|cause| Error::file(&path, cause.to_string()))?;
        let post_processor = pipeline::post_processor(class, &config, &special, &inner)?;
        inner.with_post_processor(post_processor);
        inner.set_encode_special_tokens(config.flag("split_special_tokens", false)?);

        let templates = ChatTemplates::read(files, &config, path.parent().unwrap_or(&path))?;
        Ok(Self { inner, path, config, class, settings, special, templates, limit: None, multiple: 1 })
    }

    /// Writes the tokenizer into `folder`, which is made if need be. Its chat templates replace any that are there.
    ///
    /// # Errors
    /// If a file cannot be written. Each is replaced atomically.
    pub fn save_pretrained(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        write_text(&folder.join(VOCABULARY), &self.inner.to_string(false).map_err(|cause| self.error(cause))?)?;
        // A key that is `null` stays, since it turns a default off.
        let entry = |key: &str| (key.to_owned(), self.config.value(key).cloned().unwrap_or_default());
        let mut config: Map<_, _> = self.config.keys().filter(|key| *key != chat::KEY).map(entry).collect();
        config.insert("tokenizer_class".into(), self.class.name().into());
        self.settings.write(&mut config);
        self.special.write(&self.inner, &mut config);
        // The templates go first, since the config that is replaced may hold the only copy of them.
        self.templates.write(folder)?;
        json::write(&folder.join(CONFIG), &config.into())
    }

    /// Turns on truncation to `len` tokens. Special tokens count towards that, and are kept. The end is cut off, or the
    /// start if the `truncation_side` is `left`.
    ///
    /// # Panics
    /// If that leaves no room beside the special tokens of a pair of texts.
    #[must_use]
    #[track_caller]
    pub fn truncate_to(self, len: usize) -> Self {
        let least = self.shortest_limit();
        assert!(len >= least, "Tokenizer::truncate_to: the length must be at least {least}, not {len}");
        Self { limit: Some(len), ..self }
    }

    /// The limit in the tokenizer's config. Files that set no limit hold a huge number instead.
    pub(super) fn model_max_len(&self) -> usize {
        let limit = self.config.value("model_max_length").or(self.config.value("max_len")).and_then(Value::as_f64);
        limit.map_or(usize::MAX, |limit| limit as usize).min(*crate::config::COUNT.end())
    }

    /// Makes it lower-case all text but the special tokens.
    pub(super) fn lower_casing(mut self) -> Result<Self> {
        let mut steps: Vec<_> = match self.inner.get_normalizer() {
            Some(NormalizerWrapper::Sequence(steps)) => steps.as_ref().to_vec(),
            one => one.into_iter().cloned().collect(),
        };
        if !steps.iter().any(|step| matches!(step, NormalizerWrapper::Lowercase(_))) {
            steps.insert(0, Lowercase.into());
            let changed = self.inner.with_normalizer(Some(Sequence::new(steps))).map(drop);
            changed.map_err(|cause| self.error(cause))?;
        }
        Ok(self)
    }

    pub(super) fn shortest_limit(&self) -> usize {
        self.special_count(true).max(self.special_count(false)) + 1
    }

    /// How many special tokens go around a text, or a pair.
    fn special_count(&self, is_pair: bool) -> usize {
        self.inner.get_post_processor().map_or(0, |around| around.added_tokens(is_pair))
    }

    /// Pads batches to a multiple of `len` tokens, but not beyond a [limit](Self::truncate_to). A compiled function
    /// then sees only a few shapes.
    ///
    /// # Panics
    /// If `len` is 0.
    #[must_use]
    #[track_caller]
    pub fn pad_to_multiple_of(self, len: usize) -> Self {
        assert!(len > 0, "Tokenizer::pad_to_multiple_of: the length must be at least 1");
        Self { multiple: len, ..self }
    }

    fn error(&self, cause: impl fmt::Display) -> Error {
        Error::file(&self.path, cause.to_string())
    }

    /// The ids of `text`, with the special tokens that the model expects around it, such as BERT's `[CLS]`.
    ///
    /// # Errors
    /// If the tokenizer has no token for some of the text, and none for the unknown.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    fn ids(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        let gap =
            self.special.get("fill_token").filter(|gap| self.class == TokenizerClass::CodeLlama && text.contains(gap));
        if let Some(gap) = gap {
            return Err(self.error(format!("the text has {gap}, but Code Llama's infilling is not implemented")));
        }
        Ok(self.encoding(text, None, special)?.get_ids().into())
    }

    /// Encodes and truncates. `tokenizers` can truncate a pair itself, but it stops reading each text at the limit, and
    /// so misjudges which is longer.
    fn encoding(&self, first: &str, second: Option<&str>, special: bool) -> Result<Encoding> {
        let encode = || {
            let bare = |text: &str| self.inner.encode_fast(text, false);
            let (mut first, mut second) = (bare(first)?, second.map(bare).transpose()?);
            if let Some(limit) = self.limit {
                let max_length = limit - if special { self.special_count(second.is_some()) } else { 0 };
                let direction =
                    if self.settings.truncates_left { TruncationDirection::Left } else { TruncationDirection::Right };
                let cut = TruncationParams { max_length, direction, ..TruncationParams::default() };
                (first, second) = truncate_encodings(first, second, &cut)?;
            }
            first.set_overflowing(Vec::new());
            if let Some(second) = &mut second {
                second.set_overflowing(Vec::new());
                second.set_type_ids(vec![1; second.len()]);
            }
            self.inner.post_process(first, second, special)
        };
        encode().map_err(|cause| self.error(cause))
    }

    /// Encodes texts, and pads them to one length, on the tokenizer's `padding_side`.
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    pub fn encode_batch(&self, texts: &[impl AsRef<str>]) -> Result<Tokens> {
        let tokens = self.padded(texts.iter().map(|text| (text.as_ref(), None)))?;
        Ok(Tokens { type_ids: None, ..tokens })
    }

    /// As [`encode_batch`](Self::encode_batch), for pairs of texts such as a question and a passage. There are
    /// type ids if the model takes them, as BERT does.
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    pub fn encode_pairs(&self, pairs: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Tokens> {
        self.padded(pairs.iter().map(|(first, second)| (first.as_ref(), Some(second.as_ref()))))
    }

    fn padded<'a>(&self, inputs: impl Iterator<Item = (&'a str, Option<&'a str>)>) -> Result<Tokens> {
        let encode = |(first, second)| self.encoding(first, second, true);
        let texts: Vec<_> = inputs.map(encode).collect::<Result<_>>()?;
        let longest = texts.iter().map(Encoding::len).fold(1, usize::max);
        let len = longest.next_multiple_of(self.multiple).min(self.limit.unwrap_or(usize::MAX)).max(longest);
        let table = |part: fn(&Encoding) -> &[u32], filler: u32| {
            let rows = texts.iter().flat_map(|text| {
                let padding = len - text.len();
                let before = if self.settings.pads_left { padding } else { 0 };
                repeat_n(filler, before).chain(part(text).iter().copied()).chain(repeat_n(filler, padding - before))
            });
            Tensor::from_vec(rows.map(i64::from).collect(), [texts.len(), len])
        };
        // Padding is masked, so any id serves if the model has none for it.
        let pad = self.special.get("pad_token").and_then(|token| self.token_id(token)).unwrap_or(0);
        let tokens = Tokens::new(table(Encoding::get_ids, pad))
            .with_mask(table(Encoding::get_attention_mask, 0).cast(DType::Bool));
        let type_ids = self.settings.gives_type_ids.then(|| table(Encoding::get_type_ids, 0));
        Ok(Tokens { type_ids, ..tokens })
    }

    /// The text of `ids`, without special tokens or ids that the tokenizer lacks.
    ///
    /// # Errors
    /// If the tokenizer's decoder fails.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let text = self.decode_raw(ids, true)?;
        Ok(if self.settings.cleans_up { stream::clean_up(text) } else { text })
    }

    /// The text of `ids` as the decoder gives it, with no spaces cleaned up.
    pub(crate) fn decode_raw(&self, ids: &[u32], skip_special: bool) -> Result<String> {
        self.inner.decode(ids, skip_special).map_err(|cause| self.error(cause))
    }

    /// Whether this is a token such as `<0xE2>`, which is decoded together with the byte tokens around it.
    pub(crate) fn is_byte(&self, id: u32) -> bool {
        self.inner.id_to_token(id).is_some_and(|token| token.len() == 6 && token.starts_with("<0x"))
    }

    /// A decoder for tokens that come one at a time.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream::new(self)
    }

    /// The id of one whole token.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The id of the token that ends a text, if the tokenizer's files name one.
    pub fn eos_id(&self) -> Option<u32> {
        self.token_id(self.special.get("eos_token")?)
    }

    /// Whether the model has a chat template.
    pub fn has_chat_template(&self) -> bool {
        self.templates.default_template().is_some()
    }

    /// Applies the model's chat template, like `apply_chat_template`. Unless the last turn is the assistant's, the
    /// opening of its answer is appended, as with `add_generation_prompt`.
    ///
    /// # Errors
    /// If the model has no template, there is no message, or the template fails or refuses these messages.
    pub fn render_chat(&self, messages: &[Message]) -> Result<String> {
        let error = |cause: String| Error::file(self.path.parent().unwrap_or(&self.path), cause);
        let template =
            self.templates.default_template().ok_or_else(|| error("the model has no chat template".into()))?;
        chat::render(template, self.special.named(), messages).map_err(error)
    }

    /// The ids of what [`render_chat`](Self::render_chat) gives. As in `transformers`, a message that spells out a
    /// special token gets that token.
    ///
    /// # Errors
    /// As for `render_chat` and [`encode`](Self::encode).
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.config.refuse_if_set(&["sanitize_control_tokens"])?;
        self.ids(&self.render_chat(messages)?, false)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tokenizer").field(&self.path).finish()
    }
}

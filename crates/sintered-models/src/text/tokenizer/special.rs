//! Special and added tokens, which can be set by four files and by the tokenizer's class.
//!
//! If `tokenizer_config.json` has an `added_tokens_decoder`, that lists the added tokens. Otherwise `tokenizer.json`
//! and `added_tokens.json` list them, and `special_tokens_map.json` overrides the config.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use sintered::Result;
use tokenizers::AddedToken;

use super::class::{STANDARD, TokenizerClass};
use crate::config::Config;
use crate::keys;
use crate::source::ModelFiles;

const LISTED: &str = "added_tokens_decoder";
/// A list of special tokens without names, or an object of those with names of the model's own.
const EXTRA: &str = "extra_special_tokens";
/// The older key for that list.
const ADDITIONAL: &str = "additional_special_tokens";
const MODEL_SPECIFIC: &str = "model_specific_special_tokens";
const MAP_FILE: &str = "special_tokens_map.json";

#[derive(Clone, Default, Deserialize)]
struct TokenSpec {
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    /// By default, only a token that is not special is looked for in the normalised text.
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
}

/// The two ways in which a file can write a token.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a token must be a string, or an object with a \"content\"")]
enum TokenInFile {
    Text(String),
    Object(TokenSpec),
}

impl From<TokenInFile> for TokenSpec {
    fn from(written: TokenInFile) -> Self {
        match written {
            TokenInFile::Text(content) => Self { content, special: true, ..Self::default() },
            TokenInFile::Object(token) => token,
        }
    }
}

impl TokenSpec {
    fn plain(content: &str) -> Self {
        TokenInFile::Text(content.into()).into()
    }

    fn added(&self) -> AddedToken {
        let Self { single_word, lstrip, rstrip, special, .. } = *self;
        let normalized = self.normalized.unwrap_or(!special);
        AddedToken { content: self.content.clone(), single_word, lstrip, rstrip, normalized, special }
    }
}

#[derive(Clone)]
pub(super) struct SpecialTokens {
    /// The tokens with names such as `eos_token`, in the order in which they are added. `None` turns off the class's
    /// own.
    named: Vec<(String, Option<TokenSpec>)>,
    unnamed: Vec<TokenSpec>,
    /// The added tokens by id, which only orders them: a new one gets the next free id.
    listed: BTreeMap<u32, TokenSpec>,
}

impl SpecialTokens {
    /// `file` is `tokenizer.json`.
    pub fn read(files: &ModelFiles, config: &Config, class: TokenizerClass, file: &Value) -> Result<Self> {
        let listed = config.get(LISTED)?;
        let map = if listed.is_some() { None } else { files.optional_config(MAP_FILE)? };
        let map = map.unwrap_or_else(|| Config::empty(MAP_FILE));
        if let Some(key) = map.keys().find(|key| keys::TOKENIZER.is_read(key)) {
            return Err(map.error(key, "which is read only from tokenizer_config.json; move it there"));
        }
        let (given, extra) = (named_in_files(config, &map)?, extra_in_files(config, &map)?);

        let listed = match listed {
            Some(listed) => listed,
            None => {
                let standard = STANDARD.iter().filter_map(|name| given.get(*name)?.as_ref());
                listed_in_older_files(files, file, &standard.chain(extra.iter().flatten()).collect::<Vec<_>>())?
            }
        };
        let unnamed = match extra {
            Some(extra) => extra,
            None => with_class_extras(list(&map, ADDITIONAL)?.or(list(config, ADDITIONAL)?), config, class)?,
        };
        let mut named = with_class_defaults(given, class, file);
        let mask_is_text = [&map, config].iter().find_map(|file| file.value("mask_token")).is_none_or(Value::is_string);
        if class == TokenizerClass::MpNet && mask_is_text {
            let masks = named.iter_mut().filter(|(name, _)| name == "mask_token");
            masks.filter_map(|(_, token)| token.as_mut()).for_each(|mask| mask.lstrip = true);
        }
        Ok(Self { named, unnamed, listed })
    }

    /// The names and the texts of the tokens that have names.
    pub fn named(&self) -> impl Iterator<Item = (&str, &str)> {
        self.named.iter().filter_map(|(name, token)| Some((name.as_str(), token.as_ref()?.content.as_str())))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.named().find(|(own, _)| *own == name).map(|(_, text)| text)
    }

    pub fn require(&self, name: &str, config: &Config) -> Result<&str> {
        self.get(name).ok_or_else(|| config.error(name, "but this class of tokenizer needs it"))
    }

    /// Adds the listed tokens to `inner`, and then the special ones that are not among them.
    pub fn add_to(&self, inner: &mut tokenizers::Tokenizer, class: TokenizerClass) -> tokenizers::Result<()> {
        let present: Vec<_> = inner.get_added_tokens_decoder().into_values().collect();
        let mut tokens: Vec<_> = self.listed.values().filter(|token| !present.contains(&token.added())).collect();
        let is_added = |text: &str| {
            present.iter().any(|token| token.content == text) || self.listed.values().any(|token| token.content == text)
        };
        let special = self.named.iter().filter_map(|(_, token)| token.as_ref()).chain(&self.unnamed);
        tokens.extend(special.clone().filter(|token| !is_added(&token.content)));

        // Python numbers these in the order of the file's keys, which JSON does not promise to keep.
        let has_no_fixed_order =
            |name: &str| !STANDARD.contains(&name) && class.special_tokens().iter().all(|own| own.0 != name);
        let is_new = |text: &str| !is_added(text) && inner.token_to_id(text).is_none();
        let unordered: Vec<_> = self.named().filter(|(name, text)| has_no_fixed_order(name) && is_new(text)).collect();
        if let [(first, _), (second, _), ..] = unordered[..] {
            return Err(
                format!("it lacks both {first} and {second}, so their ids are ambiguous; add them to it").into()
            );
        }

        let finish = |token: &TokenSpec| {
            let special = token.special || self.named().any(|(_, text)| text == token.content);
            TokenSpec { special, ..token.clone() }.added()
        };
        inner.add_tokens(tokens.into_iter().map(finish))?;
        if class == TokenizerClass::Qwen2 {
            inner.add_tokens(special.map(|token| TokenSpec::plain(&token.content).added()))?;
        }
        Ok(())
    }

    /// Writes all of this into a config, so that the older files are no longer read.
    pub fn write(&self, inner: &tokenizers::Tokenizer, config: &mut Map<String, Value>) {
        let mut oddly_named = Map::new();
        for (name, token) in &self.named {
            let section = if name.ends_with("_token") { &mut *config } else { &mut oddly_named };
            section.insert(name.clone(), json!(token.as_ref().map(|token| &token.content)));
        }
        config.remove(MODEL_SPECIFIC);
        config.insert(EXTRA.into(), oddly_named.into());
        config.insert(ADDITIONAL.into(), self.unnamed.iter().map(|token| token.content.as_str()).collect());
        // A token that was special once stays so, whatever a later file has said of it.
        let mut added = BTreeMap::from_iter(inner.get_added_tokens_decoder());
        for token in added.values_mut() {
            token.special = inner.get_added_vocabulary().is_special_token(&token.content);
        }
        config.insert(LISTED.into(), json!(added));
    }
}

fn list(file: &Config, key: &str) -> Result<Option<Vec<TokenSpec>>> {
    Ok(file.get::<Vec<TokenInFile>>(key)?.map(|tokens| tokens.into_iter().map(TokenSpec::from).collect()))
}

fn is_object(file: &Config, key: &str) -> bool {
    file.value(key).is_some_and(Value::is_object)
}

/// The tokens that the config and the map name. `None` stands for `null`.
fn named_in_files(config: &Config, map: &Config) -> Result<BTreeMap<String, Option<TokenSpec>>> {
    let mut named = BTreeMap::new();
    let mut take = |file: &Config, is_wanted: &dyn Fn(&str) -> bool| -> Result<()> {
        for key in file.keys().filter(|key| is_wanted(key)) {
            named.insert(key.to_owned(), file.get::<TokenInFile>(key)?.map(TokenSpec::from));
        }
        Ok(())
    };
    // `add_bos_token` and its like are flags.
    let is_own = |file: &Config, key: &str| {
        let is_token = file.value(key).is_none_or(|value| value.is_string() || value["content"].is_string());
        key.ends_with("_token") && !STANDARD.contains(&key) && is_token
    };
    // The map wins for the standard names, and the config for the model's own.
    take(config, &|key| STANDARD.contains(&key))?;
    take(map, &|key| STANDARD.contains(&key) || is_own(map, key))?;
    take(config, &|key| is_own(config, key))?;
    for (file, key) in [(config, MODEL_SPECIFIC), (config, EXTRA), (map, EXTRA)] {
        if is_object(file, key) {
            take(&file.section(key)?, &|_| true)?;
        }
    }
    Ok(named)
}

/// The special tokens without names. `None` leaves them to the older key, in the map and then in the config.
fn extra_in_files(config: &Config, map: &Config) -> Result<Option<Vec<TokenSpec>>> {
    let has = |key: &str| config.keys().any(|own| own == key);
    let is_empty = config.value(EXTRA).is_none_or(|extra| *extra == json!([]) || *extra == json!({}));
    let key = if is_empty && has(ADDITIONAL) { ADDITIONAL } else { EXTRA };
    let is_list = has(key) && !is_object(config, key);
    let own = if is_list { Some(list(config, key)?.unwrap_or_default()) } else { None };
    if is_object(map, EXTRA) {
        return Ok(None);
    }
    Ok(match list(map, EXTRA)? {
        Some(more) => Some([own.unwrap_or_default(), more].concat()),
        None => own,
    })
}

fn listed_in_older_files(files: &ModelFiles, file: &Value, special: &[&TokenSpec]) -> Result<BTreeMap<u32, TokenSpec>> {
    let mut listed = BTreeMap::new();
    if let Some(added) = files.optional_config("added_tokens.json")? {
        for content in added.keys() {
            let id = added.get(content)?.ok_or_else(|| added.error(content, "but it must be an id"))?;
            let special = special.iter().any(|token| token.content == content);
            listed.insert(id, TokenSpec { special, normalized: Some(!special), ..TokenSpec::plain(content) });
        }
    }
    for entry in file["added_tokens"].as_array().into_iter().flatten() {
        let read = || Ok::<_, serde_json::Error>((u32::deserialize(&entry["id"])?, TokenSpec::deserialize(entry)?));
        let (id, token) =
            read().map_err(|cause| files.error(format!("tokenizer.json has a bad added token: {cause}")))?;
        listed.insert(id, token);
    }
    Ok(listed)
}

fn with_class_extras(
    additional: Option<Vec<TokenSpec>>,
    config: &Config,
    class: TokenizerClass,
) -> Result<Vec<TokenSpec>> {
    let mut tokens = additional.unwrap_or_default();
    if class == TokenizerClass::T5 && !tokens.iter().any(|token| token.content.contains("<extra_id_")) {
        let count = config.in_range("extra_ids", 100, 0..=10_000)?;
        tokens.extend((0..count).map(|index| TokenSpec::plain(&format!("<extra_id_{index}>"))));
    }
    // A token of the class's own stays special when the config gives its name to another string.
    for (name, default) in class.special_tokens() {
        if !STANDARD.contains(&name) && config.value(name).is_some_and(Value::is_string) {
            tokens.extend(default.map(TokenSpec::plain));
        }
    }
    Ok(tokens)
}

/// Fills in what the files leave open, and orders the names: the standard ones, the class's, and the rest.
fn with_class_defaults(
    mut given: BTreeMap<String, Option<TokenSpec>>,
    class: TokenizerClass,
    file: &Value,
) -> Vec<(String, Option<TokenSpec>)> {
    let mut defaults: Vec<(&str, Option<&str>)> = class.special_tokens();
    defaults.extend(file["padding"]["pad_token"].as_str().map(|token| ("pad_token", Some(token))));
    for (name, token) in &defaults {
        given.entry((*name).into()).or_insert_with(|| token.map(TokenSpec::plain));
    }
    let ordered = STANDARD.into_iter().chain(defaults.iter().map(|(name, _)| *name));
    let first: Vec<_> = ordered.filter_map(|name| given.remove_entry(name)).collect();
    first.into_iter().chain(given).collect()
}

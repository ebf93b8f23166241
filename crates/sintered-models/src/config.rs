//! [`Config`]: one of a model's JSON settings files. It is read through checks whose errors name the file and the key.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use sintered::{Error, Result};

use crate::json;

// The weights of norms are allocated as soon as a model is built, so the first two limits bound the memory that a
// config alone can claim.
pub(crate) const LAYERS: RangeInclusive<usize> = 1..=256;
pub(crate) const WIDTH: RangeInclusive<usize> = 1..=1 << 15;
/// The allowed sizes of a vocabulary, a context or a feed-forward layer.
pub(crate) const COUNT: RangeInclusive<usize> = 1..=1 << 24;
/// The allowed numbers of classes. The limit is lower, since a name is allocated for each class.
pub(crate) const CLASSES: RangeInclusive<usize> = 1..=1 << 20;

/// A JSON object, or a section of one. `null` counts as absent.
#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    /// The keys that lead to this section, each followed by a dot.
    prefix: String,
    values: Map<String, Value>,
}

impl Serialize for Config {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.values.serialize(serializer)
    }
}

impl Config {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Ok(Self { values: json::read(path)?, ..Self::empty(path) })
    }

    pub(crate) fn empty(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().into(), prefix: String::new(), values: Map::new() }
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        json::write(path, &self.values.clone().into())
    }

    /// Sets `key`. A value that is `null` in JSON, such as `None`, removes the key instead.
    #[must_use]
    pub(crate) fn with(mut self, key: &str, value: impl Serialize) -> Self {
        match json!(value) {
            Value::Null => self.values.remove(key),
            value => self.values.insert(key.into(), value),
        };
        self
    }

    #[must_use]
    pub(crate) fn without(mut self, key: &str) -> Self {
        self.values.remove(key);
        self
    }

    /// Removes every key for which `keep` is false.
    #[must_use]
    pub(crate) fn retain(mut self, keep: impl Fn(&str) -> bool) -> Self {
        self.values.retain(|key, _| keep(key));
        self
    }

    /// Whether the key is there as `null`, which for a few keys is not the same as being absent.
    pub(crate) fn is_null(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(Value::is_null)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// The error for a key whose value is wrong. It reads `"key" is VALUE, {why}`.
    pub(crate) fn error(&self, key: &str, why: impl std::fmt::Display) -> Error {
        let prefix = &self.prefix;
        let cause = match self.value(key) {
            Some(value) => format!("\"{prefix}{key}\" is {:.200}, {why}", json::to_line(value)),
            None => format!("\"{prefix}{key}\" is missing, {why}"),
        };
        Error::file(&self.path, cause)
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self.value(key).map(json::with_finite_numbers).map(T::deserialize).transpose();
        parsed.map_err(|cause| self.error(key, format!("which is wrong: {cause}")))
    }

    /// A list. A single value counts as a list that holds only it.
    pub(crate) fn one_or_many<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Vec<T>>> {
        match self.value(key) {
            Some(Value::Array(_)) => self.get(key),
            _ => Ok(self.get(key)?.map(|one| vec![one])),
        }
    }

    pub(crate) fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// A flag that is on if it is missing, but off if it is `null`, since Python treats `None` as false.
    pub(crate) fn flag_on_by_default(&self, key: &str) -> Result<bool> {
        self.flag(key, !self.is_null(key))
    }

    pub(crate) fn in_range<T>(&self, key: &str, default: T, range: RangeInclusive<T>) -> Result<T>
    where
        T: DeserializeOwned + PartialOrd + std::fmt::Debug,
    {
        let value = self.get(key)?.unwrap_or(default);
        if range.contains(&value) {
            return Ok(value);
        }
        Err(self.error(key, format!("but it must be from {:?} to {:?}", range.start(), range.end())))
    }

    /// A number from 0 to 1, such as a dropout probability, an epsilon or a standard deviation.
    pub(crate) fn fraction(&self, key: &str, default: f64) -> Result<f64> {
        self.in_range(key, default, 0.0..=1.0)
    }

    /// A number of heads, which must divide `whole`.
    pub(crate) fn divisor(&self, key: &str, default: usize, whole: usize) -> Result<usize> {
        let parts = self.in_range(key, default, WIDTH)?;
        if whole.is_multiple_of(parts) { Ok(parts) } else { Err(self.error(key, format!("but must divide {whole}"))) }
    }

    /// Looks up the name under `key` among `choices`. Without a `default` name, the key must be present.
    pub(crate) fn choice<T: Clone>(&self, key: &str, default: Option<&str>, choices: &[(&str, T)]) -> Result<T> {
        let name = self.get::<String>(key)?;
        let chosen = choices.iter().find(|(choice, _)| Some(*choice) == name.as_deref().or(default));
        chosen.map(|(_, value)| value.clone()).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
            self.error(key, format!("but only {} can be loaded here", names.join(" or ")))
        })
    }

    /// Fails if `key` is set to anything but `supported`.
    pub(crate) fn allow_only(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let same = |value: &Value| *value == supported || value.as_f64().is_some_and(|x| Some(x) == supported.as_f64());
        match self.value(key) {
            Some(value) if !same(value) => Err(self.error(key, format!("but only {supported} is implemented"))),
            _ => Ok(()),
        }
    }

    /// Fails if any of these options, which are not implemented, is set to something other than `false` or an empty
    /// value.
    pub(crate) fn refuse_if_set(&self, keys: &[&str]) -> Result<()> {
        let is_on = |key: &&&str| self.value(key).is_some_and(|on| ![json!(false), json!([]), json!({})].contains(on));
        keys.iter().find(is_on).map_or(Ok(()), |key| Err(self.error(key, "which is not implemented")))
    }

    /// The classes of `transformers` that saved the model.
    pub(crate) fn architectures(&self) -> Result<Vec<String>> {
        Ok(self.one_or_many("architectures")?.unwrap_or_default())
    }

    /// The object under `key`, or an empty one.
    pub(crate) fn section(&self, key: &str) -> Result<Self> {
        let values = self.get(key)?.unwrap_or_default();
        Ok(Self { path: self.path.clone(), prefix: format!("{}{key}.", self.prefix), values })
    }

    /// The names of a classifier's classes, as `transformers` keeps them.
    pub(crate) fn labels(&self) -> Result<Vec<String>> {
        let Some(named) = self.get::<BTreeMap<usize, String>>("id2label")? else {
            return Ok(numbered_labels(self.in_range("num_labels", 2, CLASSES)?));
        };
        if named.is_empty() || !named.keys().copied().eq(0..named.len()) {
            return Err(self.error("id2label", "but its keys must count up from 0"));
        }
        let count = self.in_range("num_labels", named.len(), CLASSES)?;
        Ok(if count == named.len() { named.into_values().collect() } else { numbered_labels(count) })
    }

    #[must_use]
    pub(crate) fn with_labels(self, labels: &[String]) -> Self {
        let named: BTreeMap<_, _> = labels.iter().enumerate().collect();
        let numbered: BTreeMap<_, _> = labels.iter().zip(0..).collect();
        self.with("id2label", named).with("label2id", numbered).without("num_labels").without("_num_labels")
    }
}

/// The names that `transformers` gives to classes that have none.
pub(crate) fn numbered_labels(count: usize) -> Vec<String> {
    (0..count).map(|class| format!("LABEL_{class}")).collect()
}

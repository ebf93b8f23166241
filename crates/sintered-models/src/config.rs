//! A model's JSON settings, read with checks whose errors name the file and the key.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use sintered::{Error, Result};

use crate::{json, keys};

// Norms are filled when they are made, so the first two limits bound the memory that a config alone can claim.
pub(crate) const LAYERS: RangeInclusive<usize> = 1..=256;
pub(crate) const WIDTH: RangeInclusive<usize> = 1..=1 << 15;
/// Of a vocabulary, a context, a list of labels or a feed-forward layer.
pub(crate) const COUNT: RangeInclusive<usize> = 1..=1 << 24;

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

    /// The same with `key` set, or without it if the value is `None`.
    #[must_use]
    pub(crate) fn with(mut self, key: &str, value: impl Serialize) -> Self {
        match json!(value) {
            Value::Null => self.values.remove(key),
            value => self.values.insert(key.into(), value),
        };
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

    /// The error for a key whose value is wrong. `why` follows the value.
    pub(crate) fn fault(&self, key: &str, why: impl std::fmt::Display) -> Error {
        let prefix = &self.prefix;
        let cause = match self.value(key) {
            Some(value) => format!("\"{prefix}{key}\" is {:.200}, {why}", json::spell(value)),
            None => format!("\"{prefix}{key}\" is missing, {why}"),
        };
        Error::file(&self.path, cause)
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self.value(key).map(json::saturated).map(T::deserialize).transpose();
        parsed.map_err(|cause| self.fault(key, format!("which is wrong: {cause}")))
    }

    /// A list, or one value that stands for a list of it.
    pub(crate) fn one_or_many<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Vec<T>>> {
        match self.value(key) {
            Some(Value::Array(_)) => self.get(key),
            _ => Ok(self.get(key)?.map(|one| vec![one])),
        }
    }

    pub(crate) fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// A flag that is on if it is missing, but off if it is `null`, which Python takes for false.
    pub(crate) fn on_unless_denied(&self, key: &str) -> Result<bool> {
        self.flag(key, !self.is_null(key))
    }

    pub(crate) fn within<T>(&self, key: &str, default: T, range: RangeInclusive<T>) -> Result<T>
    where
        T: DeserializeOwned + PartialOrd + std::fmt::Debug,
    {
        let value = self.get(key)?.unwrap_or(default);
        if range.contains(&value) {
            return Ok(value);
        }
        Err(self.fault(key, format!("but it must be from {:?} to {:?}", range.start(), range.end())))
    }

    /// A number from 0 to 1: a rate of dropout, an epsilon or a deviation.
    pub(crate) fn share(&self, key: &str, default: f64) -> Result<f64> {
        self.within(key, default, 0.0..=1.0)
    }

    /// A number of heads, which must divide `whole`.
    pub(crate) fn divisor(&self, key: &str, default: usize, whole: usize) -> Result<usize> {
        let parts = self.within(key, default, WIDTH)?;
        if whole.is_multiple_of(parts) { Ok(parts) } else { Err(self.fault(key, format!("but must divide {whole}"))) }
    }

    /// What the name under `key` stands for. Without a `default` name the key must be there.
    pub(crate) fn choice<T: Clone>(&self, key: &str, default: Option<&str>, choices: &[(&str, T)]) -> Result<T> {
        let name = self.get::<String>(key)?;
        let chosen = choices.iter().find(|(choice, _)| Some(*choice) == name.as_deref().or(default));
        chosen.map(|(_, value)| value.clone()).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
            self.fault(key, format!("but only {} can be loaded here", names.join(" or ")))
        })
    }

    /// Refuses any other value than `supported`.
    pub(crate) fn only(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let same = |value: &Value| *value == supported || value.as_f64().is_some_and(|x| Some(x) == supported.as_f64());
        match self.value(key) {
            Some(value) if !same(value) => Err(self.fault(key, format!("but only {supported} is implemented"))),
            _ => Ok(()),
        }
    }

    /// Refuses these options, unless they are off or empty.
    pub(crate) fn refuse(&self, keys: &[&str]) -> Result<()> {
        let is_on = |key: &&&str| self.value(key).is_some_and(|on| ![json!(false), json!([]), json!({})].contains(on));
        keys.iter().find(is_on).map_or(Ok(()), |key| Err(self.fault(key, "which is not implemented")))
    }

    /// Checks that this is the config of a plain model of this type.
    pub(crate) fn of_type(&self, model_type: &str) -> Result<()> {
        self.choice("model_type", None, &[(model_type, ())])?;
        self.check(&keys::MODEL)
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
            return Ok(numbered_labels(self.within("num_labels", 2, CLASSES)?));
        };
        if named.is_empty() || !named.keys().copied().eq(0..named.len()) {
            return Err(self.fault("id2label", "but its keys must count up from 0"));
        }
        let count = self.within("num_labels", named.len(), CLASSES)?;
        Ok(if count == named.len() { named.into_values().collect() } else { numbered_labels(count) })
    }

    #[must_use]
    pub(crate) fn with_labels(self, labels: &[String]) -> Self {
        let named: BTreeMap<_, _> = labels.iter().enumerate().collect();
        let numbered: BTreeMap<_, _> = labels.iter().zip(0..).collect();
        self.with("id2label", named).with("label2id", numbered).with("num_labels", ()).with("_num_labels", ())
    }
}

/// Each class has a name in memory.
pub(crate) const CLASSES: RangeInclusive<usize> = 1..=1 << 20;

pub(crate) fn numbered_labels(count: usize) -> Vec<String> {
    (0..count).map(|class| format!("LABEL_{class}")).collect()
}

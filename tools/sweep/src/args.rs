//! What an entry is called with: tensors by position, and settings by name.

use std::ops::Index;

use serde_json::{Map, Value};
use sintered::{SparseTensor, Tensor};

/// The arguments of one call. A setting that is missing, or of another type, is a bug in the sweep and panics.
pub struct Args<'a> {
    pub tensors: &'a [Tensor],
    pub sparse: Option<&'a SparseTensor>,
    pub settings: &'a Map<String, Value>,
}

impl Index<usize> for Args<'_> {
    type Output = Tensor;

    fn index(&self, position: usize) -> &Tensor {
        &self.tensors[position]
    }
}

impl Args<'_> {
    fn setting<'a, T>(&'a self, name: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> T {
        self.settings.get(name).and_then(convert).unwrap_or_else(|| panic!("the setting {name} is missing or mistyped"))
    }

    pub fn int(&self, name: &str) -> i64 {
        self.setting(name, Value::as_i64)
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.setting(name, |list| list.as_array()?.iter().map(Value::as_i64).collect())
    }

    pub fn size(&self, name: &str) -> usize {
        self.int(name) as usize
    }

    pub fn number(&self, name: &str) -> f64 {
        self.setting(name, Value::as_f64)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.setting(name, Value::as_bool)
    }

    pub fn text(&self, name: &str) -> &str {
        self.setting(name, Value::as_str)
    }

    /// The value that the setting names among `choices`.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> T {
        self.setting(name, |chosen| choices.iter().find(|(text, _)| chosen == text).map(|&(_, value)| value))
    }

    pub fn axis(&self) -> i64 {
        self.int("axis")
    }

    pub fn axes(&self) -> Vec<i64> {
        self.ints("axes")
    }

    pub fn sparse(&self) -> &SparseTensor {
        self.sparse.expect("a sparse entry has the setting `sparse`")
    }
}

//! What Python makes of a template's values: what can be looped over, and how arguments are passed.

use std::sync::{Arc, Mutex, PoisonError};

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind, from_args};
use minijinja::{Error, ErrorKind, Value};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

pub(super) fn fail<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidOperation, why.into()))
}

/// A Python generator, which filters such as `select` and `map` return. It is true even if it is empty, has no length,
/// and is read only once.
#[derive(Debug)]
pub(super) struct PyGenerator(Mutex<std::vec::IntoIter<Value>>);

impl PyGenerator {
    pub fn of(items: Vec<Value>) -> Value {
        Value::from_object(Self(Mutex::new(items.into_iter())))
    }

    pub fn next(&self) -> Option<Value> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).next()
    }
}

impl Object for PyGenerator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// MiniJinja keeps some lists lazy.
pub(super) fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

/// Whether it has a length. What is undefined is empty, but `none` is not.
pub(super) fn is_sequence(value: &Value) -> bool {
    is_list(value) || matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Map)
}

pub(super) fn is_number(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
}

/// What a loop over `value` meets.
pub(super) fn items_of(value: &Value) -> Result<Vec<Value>> {
    match value.downcast_object_ref::<PyGenerator>() {
        Some(generator) => Ok(std::iter::from_fn(|| generator.next()).collect()),
        None if is_sequence(value) => Ok(value.try_iter()?.collect()),
        None => fail(format!("{} is not iterable", value.kind())),
    }
}

/// The keys and the values of a mapping.
pub(super) fn pairs_of(value: &Value) -> Result<Vec<(Value, Value)>> {
    match value.as_object().filter(|_| value.kind() == ValueKind::Map).and_then(|map| map.try_iter_pairs()) {
        Some(pairs) => Ok(pairs.collect()),
        None => fail(format!("{} is not a mapping", value.kind())),
    }
}

/// The arguments of these names, each given by position or by keyword. One that is not given is undefined.
pub(super) fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Value; N]> {
    let (positional, keywords): (&[Value], Kwargs) = from_args(args)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = [const { Value::UNDEFINED }; N];
    bound[..positional.len()].clone_from_slice(positional);
    for at in (positional.len()..N).filter(|&at| keywords.has(names[at])) {
        bound[at] = keywords.get(names[at])?;
    }
    keywords.assert_all_used()?;
    Ok(bound)
}

/// An argument whose default is Python's `None`.
pub(super) fn optional(value: &Value) -> Option<&Value> {
    (!value.is_undefined() && !value.is_none()).then_some(value)
}

pub(super) fn string(value: &Value) -> Result<&str> {
    value.as_str().map_or_else(|| fail(format!("expected a string, not {}", value.kind())), Ok)
}

pub(super) fn integer(value: &Value) -> Result<i64> {
    let is_whole = value.is_integer() || value.kind() == ValueKind::Bool;
    if is_whole { i64::try_from(value.clone()) } else { fail(format!("expected an integer, not {}", value.kind())) }
}

pub(super) fn float(value: &Value) -> Result<f64> {
    if value.kind() == ValueKind::Bool { Ok(f64::from(value.is_true())) } else { f64::try_from(value.clone()) }
}

/// A count of times, where a missing or negative one is no limit.
pub(super) fn limit(value: &Value) -> Result<usize> {
    let count = optional(value).map(integer).transpose()?;
    Ok(count.and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX))
}

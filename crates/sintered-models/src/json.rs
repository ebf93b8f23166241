//! JSON as Python's `json` reads and writes it, which has the bare numbers `NaN`, `Infinity` and `-Infinity`.
//!
//! A [`Value`] cannot hold those, so each is held as a string that starts with a null character.

use std::borrow::Cow;
use std::path::Path;

use fancy_regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::Value;
use sintered::{Error, Result};

use crate::disk::{read_text, write_text};

const MAX_BYTES: usize = 16 << 20;
const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    let cause = if text.trim_start().starts_with('<') {
        "it is an HTML page; the download probably failed".into()
    } else if text.len() > MAX_BYTES {
        format!("it is above the limit of {MAX_BYTES} bytes")
    } else {
        match serde_json::from_str(&quote_non_finite(&text)) {
            Ok(value) => return Ok(value),
            Err(cause) => format!("it is not the JSON that is expected: {cause}"),
        }
    };
    Err(Error::file(path, cause))
}

pub(crate) fn write(path: &Path, value: &Value) -> Result<()> {
    write_text(path, &unquote_non_finite(format!("{value:#}\n")))
}

/// The value as JSON on one line.
pub(crate) fn to_line(value: &Value) -> String {
    unquote_non_finite(value.to_string())
}

/// Prepares a value for deserialising. An infinity becomes the largest `f64`, which is infinite as an `f32`. `NaN`
/// becomes the string `"NaN"`, which cannot be deserialised as a number.
pub(crate) fn with_finite_numbers(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(with_finite_numbers).collect(),
        Value::Object(entries) => {
            entries.iter().map(|(key, value)| (key.clone(), with_finite_numbers(value))).collect()
        }
        _ => match value.as_str() {
            Some("\0Infinity") => f64::MAX.into(),
            Some("\0-Infinity") => f64::MIN.into(),
            Some("\0NaN") => "NaN".into(),
            _ => value.clone(),
        },
    }
}

fn quoted(number: &str) -> String {
    format!(r#""\u0000{number}""#)
}

fn quote_non_finite(text: &str) -> Cow<'_, str> {
    if !NON_FINITE.iter().any(|number| text.contains(number)) {
        return text.into();
    }
    // Strings are matched too, so that the words inside them are passed over.
    let string_or_number = Regex::new(r#""(?:[^"\\]|\\.)*"|(NaN|-?Infinity)"#).expect("the pattern is valid");
    string_or_number.replace_all(text, |found: &Captures<'_>| match found.get(1) {
        Some(number) => quoted(number.as_str()),
        None => found[0].to_owned(),
    })
}

fn unquote_non_finite(text: String) -> String {
    NON_FINITE.iter().fold(text, |text, number| text.replace(&quoted(number), number))
}

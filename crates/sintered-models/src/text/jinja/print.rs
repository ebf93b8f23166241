//! Values as text, as Python's `str`, `repr` and `json.dumps` write them.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::values::{Result, bind, fail, float, integer, is_list, items_of, optional, pairs_of, string};

/// A namespace can hold itself.
const MAX_DEPTH: usize = 100;
const MAX_INDENT: i64 = 1000;

pub(super) fn str(value: &Value) -> Result<String> {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String => Ok(value.to_string()),
        _ => repr(value, 0),
    }
}

fn repr(value: &Value, depth: usize) -> Result<String> {
    let inner = |value: &Value| repr(value, deeper(depth)?);
    Ok(match value.kind() {
        ValueKind::Undefined => "Undefined".into(),
        ValueKind::Number if !value.is_integer() => repr_of_float(float(value)?),
        ValueKind::None | ValueKind::Bool | ValueKind::Number => value.to_string(),
        ValueKind::String => repr_of_string(string(value)?),
        ValueKind::Map => {
            let entry = |(key, value): &(Value, Value)| Ok(format!("{}: {}", inner(key)?, inner(value)?));
            format!("{{{}}}", pairs_of(value)?.iter().map(entry).collect::<Result<Vec<_>>>()?.join(", "))
        }
        _ if is_list(value) => {
            format!("[{}]", items_of(value)?.iter().map(inner).collect::<Result<Vec<_>>>()?.join(", "))
        }
        _ => return fail("a generator or a function has no text"),
    })
}

fn deeper(depth: usize) -> Result<usize> {
    if depth < MAX_DEPTH { Ok(depth + 1) } else { fail(format!("a value is nested more than {MAX_DEPTH} deep")) }
}

/// Rust chooses the same digits, and an exponent for the same numbers, but writes that without a sign or padding.
fn repr_of_float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn repr_of_string(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    // After the first character, Rust escapes just those that Unicode calls unprintable.
    let is_printable = |c: char| c.is_ascii_graphic() || format!(" {c}").escape_debug().count() == 2;
    let escape = |c: char| match (c, u32::from(c)) {
        _ if c == quote || c == '\\' => format!("\\{c}"),
        ('\n' | '\r' | '\t', _) => c.escape_default().to_string(),
        _ if is_printable(c) => c.to_string(),
        (_, code @ ..=0xff) => format!("\\x{code:02x}"),
        (_, code @ ..=0xffff) => format!("\\u{code:04x}"),
        (_, code) => format!("\\U{code:08x}"),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// A number of spaces, or a string.
pub(super) fn indentation(width: &Value) -> Result<String> {
    match width.as_str() {
        Some(text) => Ok(text.into()),
        None if integer(width)? > MAX_INDENT => fail(format!("an indent is above the limit of {MAX_INDENT}")),
        None => Ok(" ".repeat(integer(width)?.max(0) as usize)),
    }
}

/// The filter `tojson`. Unlike Jinja's own, that of `transformers` escapes no HTML.
pub(super) fn tojson(value: &Value, args: &[Value]) -> Result<String> {
    let [ascii, indent, separators, sorted] = bind(args, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = optional(&indent).map(indentation).transpose()?;
    let separators = optional(&separators).map(items_of).transpose()?;
    let (comma, colon) = match separators.as_deref() {
        None => (if indent.is_some() { "," } else { ", " }, ": "),
        Some([comma, colon]) => (string(comma)?, string(colon)?),
        Some(_) => return fail("tojson needs two separators"),
    };
    JsonWriter { ascii: ascii.is_true(), sorted: sorted.is_true(), indent, comma, colon }.dump(value, 0)
}

struct JsonWriter<'a> {
    ascii: bool,
    sorted: bool,
    indent: Option<String>,
    comma: &'a str,
    colon: &'a str,
}

impl JsonWriter<'_> {
    fn dump(&self, value: &Value, depth: usize) -> Result<String> {
        let inner = |value: &Value| self.dump(value, deeper(depth)?);
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => str(value)?.replace("nan", "NaN").replace("inf", "Infinity"),
            ValueKind::String => self.quote(string(value)?),
            ValueKind::Map => {
                let mut pairs = pairs_of(value)?;
                if self.sorted {
                    pairs.sort_by(|a, b| a.0.cmp(&b.0));
                }
                let entry = |(key, value): &(Value, Value)| {
                    let key = key.as_str().map_or_else(|| inner(key), |key| Ok(key.into()))?;
                    Ok([&self.quote(&key), self.colon, &inner(value)?].concat())
                };
                format!("{{{}}}", self.lay_out(pairs.iter().map(entry).collect::<Result<_>>()?, depth))
            }
            _ if is_list(value) => {
                format!("[{}]", self.lay_out(items_of(value)?.iter().map(inner).collect::<Result<_>>()?, depth))
            }
            kind => return fail(format!("{kind} cannot be written as JSON")),
        })
    }

    /// What stands between the brackets.
    fn lay_out(&self, entries: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !entries.is_empty()) else {
            return entries.join(self.comma);
        };
        let [outer, inner] = [depth, depth + 1].map(|depth| format!("\n{}", indent.repeat(depth)));
        format!("{inner}{}{outer}", entries.join(&format!("{}{inner}", self.comma)))
    }

    fn quote(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ascii {
            return quoted;
        }
        let escape = |unit: u16| match unit {
            ..0x7f => char::from(unit as u8).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}

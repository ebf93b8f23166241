//! The methods of Python's strings, lists and dictionaries, where MiniJinja's own are missing or differ.

use minijinja::{ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::operators::printable;
use super::values::{Result, bind, fail, is_list, items_of, limit, optional, string};

pub(super) fn call(state: &State<'_, '_>, value: &Value, method: &str, args: &[Value]) -> Result<Value> {
    let shared = |args: &[Value]| pycompat::unknown_method_callback(state, value, method, args);
    match (value.as_str(), method) {
        (Some(_), "upper" | "lower" | "capitalize" | "replace" | "startswith" | "endswith" | "isascii") => shared(args),
        (Some(text), "isalpha" | "isalnum" | "isnumeric") => Ok((shared(args)?.is_true() && !text.is_empty()).into()),
        (Some(_), "format") => shared(&printable(args)?),
        (Some(text), _) => of_string(text, method, args),
        (None, "index") if is_list(value) => {
            let [item] = bind(args, ["value"])?;
            let position = items_of(value)?.iter().position(|own| *own == item);
            position.map_or_else(|| fail("the item is not in the list"), |position| Ok(position.into()))
        }
        (None, "count") if is_list(value) => {
            pycompat::unknown_method_callback(state, &items_of(value)?.into(), method, args)
        }
        (None, _) => shared(args),
    }
}

pub(super) fn of_string(text: &str, method: &str, args: &[Value]) -> Result<Value> {
    let all = |holds: fn(char) -> bool| bind(args, []).map(|[]| !text.is_empty() && text.chars().all(holds));
    let only_case = |this: fn(char) -> bool, other: fn(char) -> bool| {
        bind(args, []).map(|[]| text.chars().any(this) && !text.chars().any(other))
    };
    Ok(match method {
        "isspace" => all(is_space)?.into(),
        "isdigit" | "isdecimal" if text.chars().all(|c| c.is_ascii() || !c.is_numeric()) => {
            all(|c| c.is_ascii_digit())?.into()
        }
        "islower" => only_case(char::is_lowercase, char::is_uppercase)?.into(),
        "isupper" => only_case(char::is_uppercase, char::is_lowercase)?.into(),
        "title" => bind(args, []).map(|[]| title(text, |c| !c.is_lowercase() && !c.is_uppercase()))?.into(),
        "strip" | "lstrip" | "rstrip" => {
            let [chars] = bind(args, ["chars"])?;
            let chars = optional(&chars).map(string).transpose()?;
            let is_stripped = |c: char| chars.map_or(is_space(c), |chars| chars.contains(c));
            let text = if method == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
            if method == "lstrip" { text } else { text.trim_end_matches(is_stripped) }.into()
        }
        "split" | "rsplit" => {
            let [separator, most] = bind(args, ["sep", "maxsplit"])?;
            split(text, optional(&separator).map(string).transpose()?, limit(&most)?, method == "rsplit")?
        }
        "splitlines" => bind(args, ["keepends"]).map(|[keep]| Value::from_iter(lines(text, keep.is_true())))?,
        "join" => {
            let [items] = bind(args, ["iterable"])?;
            items_of(&items)?.iter().map(string).collect::<Result<Vec<_>>>()?.join(text).into()
        }
        "count" | "find" | "rfind" | "index" | "rindex" | "partition" | "rpartition" | "removeprefix"
        | "removesuffix" => {
            let [part] = bind(args, ["sub"])?;
            search(text, method, string(&part)?)?
        }
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

/// The methods that look for `part`. Positions are counted in characters.
fn search(text: &str, method: &str, part: &str) -> Result<Value> {
    let found = if method.starts_with('r') { text.rfind(part) } else { text.find(part) };
    Ok(match (method, found) {
        ("count", _) => text.matches(part).count().into(),
        ("removeprefix", _) => text.strip_prefix(part).unwrap_or(text).into(),
        ("removesuffix", _) => text.strip_suffix(part).unwrap_or(text).into(),
        ("partition" | "rpartition", Some(at)) => Value::from_iter([&text[..at], part, &text[at + part.len()..]]),
        ("partition", None) => Value::from_iter([text, "", ""]),
        ("rpartition", None) => Value::from_iter(["", "", text]),
        (_, Some(at)) => text[..at].chars().count().into(),
        ("find" | "rfind", None) => (-1).into(),
        (_, None) => return fail(format!("{part:?} is not in the string")),
    })
}

/// Python counts the four separators of ASCII as white space.
pub(super) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// Upper case at the start and after each character that ends a word, and lower case elsewhere.
pub(super) fn title(text: &str, ends_word: fn(char) -> bool) -> String {
    let capitalize = |word: &str| {
        let (first, rest) = word.split_at(word.chars().next().map_or(0, char::len_utf8));
        first.to_uppercase() + &rest.to_lowercase()
    };
    text.split_inclusive(ends_word).map(capitalize).collect()
}

/// Cuts at most `most` times, at `separator` or else at each run of white space.
fn split(text: &str, separator: Option<&str>, most: usize, from_end: bool) -> Result<Value> {
    if separator == Some("") {
        return fail("the separator is empty");
    }
    let (mut parts, mut rest) = (Vec::new(), text);
    loop {
        if separator.is_none() {
            rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        }
        let cut = match (separator, from_end) {
            _ if parts.len() == most => None,
            (Some(separator), false) => rest.split_once(separator),
            (Some(separator), true) => rest.rsplit_once(separator),
            (None, false) => rest.split_once(is_space),
            (None, true) => rest.rsplit_once(is_space),
        };
        let Some((before, after)) = cut else { break };
        parts.push(if from_end { after } else { before });
        rest = if from_end { before } else { after };
    }
    if separator.is_some() || !rest.is_empty() {
        parts.push(rest);
    }
    if from_end {
        parts.reverse();
    }
    Ok(Value::from_iter(parts))
}

pub(super) fn lines(text: &str, keep_ends: bool) -> Vec<&str> {
    const BREAKS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let (mut lines, mut rest) = (Vec::new(), text);
    while let Some((at, found)) = rest.match_indices(BREAKS).next() {
        let end = at + if rest[at..].starts_with("\r\n") { 2 } else { found.len() };
        lines.push(&rest[..if keep_ends { end } else { at }]);
        rest = &rest[end..];
    }
    lines.extend((!rest.is_empty()).then_some(rest));
    lines
}

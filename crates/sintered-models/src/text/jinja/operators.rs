//! The operators whose meaning in Python differs from MiniJinja's.
//!
//! MiniJinja has no hook for them. But a filter takes its operands from the same stack, so each such instruction of a
//! compiled template is replaced by a call of one, under a name that no template can spell.

use std::cmp::Ordering;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{Environment, FormatStyle, Value, format_filter};

use super::print;
use super::values::{Result, fail, float, integer, is_list, is_number, items_of, optional, string};

pub(super) fn add_to(jinja: &mut Environment<'_>) {
    jinja.add_filter("(for)", items_of);
    jinja.add_filter("(+)", add);
    jinja.add_filter("(/)", divide);
    jinja.add_filter("(//)", floor_divide);
    jinja.add_filter("(%)", remainder);
    jinja.add_filter("(~)", |a: &Value, b: &Value| -> Result<String> { Ok(print::str(a)? + &print::str(b)?) });
    jinja.add_filter("(in)", is_in);
    jinja.add_filter("(:)", slice);
    for (filter, name, kind) in METHODS {
        jinja.add_filter(filter, move |value: &Value| attribute_or_method(value, name, kind));
    }
    for (name, holds) in COMPARISONS {
        jinja.add_filter(format!("({name})"), move |a: &Value, b: &Value| compare(a, b).map(holds));
    }
}

/// The methods that templates ask for without calling them, as in `x.items is defined`, to learn the type of a value.
const METHODS: [(&str, &str, ValueKind); 6] = [
    ("(.get)", "get", ValueKind::Map),
    ("(.items)", "items", ValueKind::Map),
    ("(.keys)", "keys", ValueKind::Map),
    ("(.values)", "values", ValueKind::Map),
    ("(.split)", "split", ValueKind::String),
    ("(.strip)", "strip", ValueKind::String),
];

type OrderingTest = fn(Ordering) -> bool;
pub(super) const COMPARISONS: [(&str, OrderingTest); 4] =
    [("<", Ordering::is_lt), ("<=", Ordering::is_le), (">", Ordering::is_gt), (">=", Ordering::is_ge)];

pub(super) fn substitute(program: &mut Instructions<'_>) {
    // The last number says that the filter has no slot in the machine's cache.
    let call = |name, operands| Instruction::ApplyFilter(name, Some(operands), u8::MAX);
    // Nothing can be inserted, since jumps hold addresses. So a loop starts with a detour to the end of the program.
    let end = program.add(Instruction::Return);
    for at in 0..end {
        let (detour, line) = (program.len() as u32, program.get_line(at).unwrap_or(0) as u16);
        let replacement = match program.get(at) {
            Some(Instruction::Add) => call("(+)", 2),
            Some(Instruction::Div) => call("(/)", 2),
            Some(Instruction::IntDiv) => call("(//)", 2),
            Some(Instruction::Rem) => call("(%)", 2),
            Some(Instruction::StringConcat) => call("(~)", 2),
            Some(Instruction::In) => call("(in)", 2),
            Some(Instruction::Slice) => call("(:)", 4),
            Some(Instruction::Lt) => call("(<)", 2),
            Some(Instruction::Lte) => call("(<=)", 2),
            Some(Instruction::Gt) => call("(>)", 2),
            Some(Instruction::Gte) => call("(>=)", 2),
            Some(Instruction::GetAttr(name)) => match METHODS.iter().find(|(_, method, _)| method == name) {
                Some((filter, ..)) => call(filter, 1),
                None => continue,
            },
            Some(&Instruction::PushLoop(flags)) => {
                for step in [call("(for)", 1), Instruction::PushLoop(flags), Instruction::Jump(at + 1)] {
                    program.add_with_line(step, line);
                }
                Instruction::Jump(detour)
            }
            _ => continue,
        };
        *program.get_mut(at).expect("it lies before the end") = replacement;
    }
}

fn attribute_or_method(value: &Value, name: &'static str, kind: ValueKind) -> Result<Value> {
    let attribute = value.get_attr(name)?;
    if !attribute.is_undefined() || value.kind() != kind {
        return Ok(attribute);
    }
    Ok(Value::from_function(move || fail::<()>(format!("the method {name} can only be called directly"))))
}

fn mismatch<T>(operator: &str, a: &Value, b: &Value) -> Result<T> {
    fail(format!("{operator} cannot be used on {} and {}", a.kind(), b.kind()))
}

/// The text with what is special to HTML escaped, unless it is marked as safe.
pub(super) fn escaped(value: &Value) -> Result<String> {
    const ENTITIES: [(char, &str); 5] = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    let entities = if value.is_safe() { &[][..] } else { &ENTITIES };
    Ok(entities.iter().fold(print::str(value)?, |text, (special, entity)| text.replace(*special, entity)))
}

fn add(a: &Value, b: &Value) -> Result<Value> {
    match (a.as_str(), b.as_str()) {
        // A string that is marked as safe escapes what is added to it.
        (Some(_), Some(_)) if a.is_safe() || b.is_safe() => Ok(Value::from_safe_string(escaped(a)? + &escaped(b)?)),
        (Some(a), Some(b)) => Ok([a, b].concat().into()),
        _ if is_list(a) && is_list(b) => Ok([items_of(a)?, items_of(b)?].concat().into()),
        _ if !is_number(a) || !is_number(b) => mismatch("+", a, b),
        _ => match (integer(a), integer(b)) {
            (Ok(a), Ok(b)) => Ok((i128::from(a) + i128::from(b)).into()),
            _ => Ok((float(a)? + float(b)?).into()),
        },
    }
}

fn divide(a: &Value, b: &Value) -> Result<f64> {
    if !is_number(a) || !is_number(b) {
        return mismatch("a division", a, b);
    }
    if float(b)? == 0.0 { fail("division by zero") } else { Ok(float(a)? / float(b)?) }
}

fn floor_divide(a: &Value, b: &Value) -> Result<Value> {
    let quotient = divide(a, b)?;
    Ok(match (integer(a), integer(b), integer(&remainder(a, b)?)) {
        (Ok(a), Ok(b), Ok(rest)) => ((i128::from(a) - i128::from(rest)) / i128::from(b)).into(),
        _ => quotient.floor().into(),
    })
}

/// Formats a string, or gives a remainder with the sign of the divisor.
pub(super) fn remainder(a: &Value, b: &Value) -> Result<Value> {
    if let Some(format) = a.as_str() {
        let args = if is_list(b) { items_of(b)? } else { vec![b.clone()] };
        return printf(format, &args);
    }
    divide(a, b)?;
    Ok(match (integer(a).map(i128::from), integer(b).map(i128::from)) {
        (Ok(a), Ok(b)) => ((a % b + b) % b).into(),
        _ => {
            let (rest, divisor) = (float(a)? % float(b)?, float(b)?);
            if rest * divisor < 0.0 { rest + divisor } else { rest }.into()
        }
    })
}

pub(super) fn printf(format: &str, args: &[Value]) -> Result<Value> {
    // A mapping is there to be looked into, as in `%(name)s`.
    let args = if format.contains("%(") { args.to_vec() } else { printable(args)? };
    format_filter(FormatStyle::Printf, format, &args).map(Value::from)
}

/// Arguments for a format, with each list and mapping as Python's text.
pub(super) fn printable(args: &[Value]) -> Result<Vec<Value>> {
    let is_nested = |arg: &Value| is_list(arg) || arg.kind() == ValueKind::Map && !arg.is_kwargs();
    args.iter().map(|arg| if is_nested(arg) { print::str(arg).map(Value::from) } else { Ok(arg.clone()) }).collect()
}

pub(super) fn is_in(item: &Value, container: &Value) -> Result<bool> {
    match container.as_str() {
        Some(text) => Ok(text.contains(string(item)?)),
        None => Ok(items_of(container)?.contains(item)),
    }
}

pub(super) fn compare(a: &Value, b: &Value) -> Result<Ordering> {
    match (a.as_str(), b.as_str()) {
        (Some(a), Some(b)) => Ok(a.cmp(b)),
        _ if is_number(a) && is_number(b) => float(a)?.partial_cmp(&float(b)?).map_or_else(|| mismatch("<", a, b), Ok),
        _ if is_list(a) && is_list(b) => {
            let (a, b) = (items_of(a)?, items_of(b)?);
            a.iter().zip(&b).find(|(a, b)| a != b).map_or(Ok(a.len().cmp(&b.len())), |(a, b)| compare(a, b))
        }
        _ => mismatch("a comparison", a, b),
    }
}

fn slice(value: &Value, start: &Value, stop: &Value, step: &Value) -> Result<Value> {
    let step = optional(step).map_or(Ok(1), integer)?;
    if step == 0 {
        return fail("the step of a slice cannot be 0");
    }
    let indices = |len: usize| -> Result<Vec<usize>> {
        let len = len as i64;
        // Going backwards, -1 is the index before the first.
        let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
        let index_of = |bound: &Value, default: i64| -> Result<i64> {
            let Some(index) = optional(bound).map(integer).transpose()? else { return Ok(default) };
            Ok(if index < 0 { index + len } else { index }.clamp(low, high))
        };
        let stride = step.unsigned_abs() as usize;
        Ok(match step > 0 {
            true => (index_of(start, low)?..index_of(stop, high)?).step_by(stride).map(|at| at as usize).collect(),
            false => (index_of(stop, low)? + 1..=index_of(start, high)?)
                .rev()
                .step_by(stride)
                .map(|at| at as usize)
                .collect(),
        })
    };
    if let Some(text) = value.as_str() {
        let chars: Vec<_> = text.chars().collect();
        return Ok(indices(chars.len())?.into_iter().map(|at| chars[at]).collect::<String>().into());
    }
    if !is_list(value) {
        return fail(format!("{} cannot be sliced", value.kind()));
    }
    let items = items_of(value)?;
    Ok(indices(items.len())?.into_iter().map(|at| items[at].clone()).collect())
}

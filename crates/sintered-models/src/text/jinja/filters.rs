//! Jinja's filters and tests. Most are MiniJinja's, behind Python's rules for what they take and give.

use std::cmp::Ordering;

use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, State, Value, filters, tests};

use super::values::{
    PyGenerator, Result, bind, fail, float, integer, is_number, is_sequence, items_of, limit, optional, pairs_of,
    string,
};
use super::{methods, operators, print};

type Filter = fn(&Value, &[Value]) -> Result<Value>;

/// The filters that MiniJinja lacks, or has with another meaning.
const OWN: [(&str, Filter); 23] = [
    ("count", length),
    ("d", default),
    ("default", default),
    ("e", escape),
    ("escape", escape),
    ("first", first),
    ("float", to_float),
    ("format", |value, args| operators::printf(&print::str(value)?, args)),
    ("indent", indent),
    ("int", to_integer),
    ("items", items),
    ("join", join),
    ("last", last),
    ("length", length),
    ("max", |value, args| extreme(value, args, Ordering::Greater)),
    ("min", |value, args| extreme(value, args, Ordering::Less)),
    ("replace", replace),
    ("reverse", reverse),
    ("round", round),
    ("string", |value, _| if value.is_safe() { Ok(value.clone()) } else { print::str(value).map(Value::from) }),
    ("title", |value, _| {
        Ok(methods::title(&print::str(value)?, |c| methods::is_space(c) || "-({[<".contains(c)).into())
    }),
    ("tojson", |value, args| print::tojson(value, args).map(Value::from)),
    ("trim", |value, args| methods::of_string(&print::str(value)?, "strip", args)),
];

/// What one of MiniJinja's filters takes, and gives.
#[derive(Clone, Copy)]
enum FilterSignature {
    Text,
    List,
    ListToGenerator,
    /// The same, but anything false, such as `none`, counts as empty.
    Selection,
}

pub(super) fn add_filters(jinja: &mut Environment<'_>) {
    for (name, filter) in OWN {
        jinja.add_filter(name, move |value: &Value, args: Rest<Value>| filter(value, &args));
    }
    jinja.add_filter("abs", filters::abs);
    jinja.add_filter("dictsort", filters::dictsort);
    let wrapped = [
        ("capitalize", FilterSignature::Text, Value::from_function(filters::capitalize)),
        ("lower", FilterSignature::Text, Value::from_function(filters::lower)),
        ("safe", FilterSignature::Text, Value::from_function(filters::safe)),
        ("upper", FilterSignature::Text, Value::from_function(filters::upper)),
        ("groupby", FilterSignature::List, Value::from_function(filters::groupby)),
        ("list", FilterSignature::List, Value::from_function(filters::list)),
        ("sort", FilterSignature::List, Value::from_function(filters::sort)),
        ("sum", FilterSignature::List, Value::from_function(filters::sum)),
        ("batch", FilterSignature::ListToGenerator, Value::from_function(filters::batch)),
        ("slice", FilterSignature::ListToGenerator, Value::from_function(filters::slice)),
        ("unique", FilterSignature::ListToGenerator, Value::from_function(filters::unique)),
        ("map", FilterSignature::Selection, Value::from_function(filters::map)),
        ("reject", FilterSignature::Selection, Value::from_function(filters::reject)),
        ("rejectattr", FilterSignature::Selection, Value::from_function(filters::rejectattr)),
        ("select", FilterSignature::Selection, Value::from_function(filters::select)),
        ("selectattr", FilterSignature::Selection, Value::from_function(filters::selectattr)),
    ];
    for (name, signature, filter) in wrapped {
        jinja.add_filter(name, move |state: &State<'_, '_>, value: &Value, args: Rest<Value>| -> Result<Value> {
            let input = match signature {
                FilterSignature::Text if value.is_safe() => value.clone(),
                FilterSignature::Text => print::str(value)?.into(),
                FilterSignature::Selection if !value.is_true() => Vec::<Value>::new().into(),
                _ => items_of(value)?.into(),
            };
            let output = filter.call(state, &[&[input], &args[..]].concat())?;
            match signature {
                FilterSignature::Text | FilterSignature::List => Ok(output),
                FilterSignature::ListToGenerator | FilterSignature::Selection => items_of(&output).map(PyGenerator::of),
            }
        });
    }
}

pub(super) fn add_tests(jinja: &mut Environment<'_>) {
    type Test = fn(&Value) -> bool;
    let plain: [(&str, Test); 14] = [
        ("boolean", tests::is_boolean),
        ("defined", tests::is_defined),
        ("escaped", tests::is_safe),
        ("false", tests::is_false),
        ("float", tests::is_float),
        ("integer", tests::is_integer),
        ("iterable", |value| is_sequence(value) || value.downcast_object_ref::<PyGenerator>().is_some()),
        ("mapping", tests::is_mapping),
        ("none", tests::is_none),
        ("number", is_number),
        ("sequence", is_sequence),
        ("string", tests::is_string),
        ("true", tests::is_true),
        ("undefined", tests::is_undefined),
    ];
    for (name, test) in plain {
        jinja.add_test(name, move |value: &Value| test(value));
    }
    for name in ["lower", "upper"] {
        jinja.add_test(name, move |value: &Value| methods::of_string(&print::str(value)?, &format!("is{name}"), &[]));
    }
    for (name, rest) in [("even", 0.0), ("odd", 1.0)] {
        jinja.add_test(name, move |value: &Value| float(value).map(|number| number.rem_euclid(2.0) == rest));
    }
    jinja.add_test("divisibleby", |a: &Value, b: &Value| operators::remainder(a, b).map(|rest| !rest.is_true()));
    jinja.add_test("in", operators::is_in);
    jinja.add_test("sameas", tests::is_sameas);
    jinja.add_test("filter", tests::is_filter);
    jinja.add_test("test", tests::is_test);
    ["==", "eq", "equalto"].into_iter().for_each(|name| jinja.add_test(name, tests::is_eq));
    ["!=", "ne"].into_iter().for_each(|name| jinja.add_test(name, tests::is_ne));
    let words: [&[&str]; 4] = [&["lt", "lessthan"], &["le"], &["gt", "greaterthan"], &["ge"]];
    for ((symbol, holds), words) in operators::COMPARISONS.into_iter().zip(words) {
        for &name in words.iter().chain([&symbol]) {
            jinja.add_test(name, move |a: &Value, b: &Value| operators::compare(a, b).map(holds));
        }
    }
}

fn or(value: Value, default: impl Into<Value>) -> Value {
    if value.is_undefined() { default.into() } else { value }
}

fn default(value: &Value, args: &[Value]) -> Result<Value> {
    let [other, replaces_false] = bind(args, ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || replaces_false.is_true() && !value.is_true();
    Ok(match is_missing {
        true if args.is_empty() => "".into(),
        true => other,
        false => value.clone(),
    })
}

fn escape(value: &Value, _: &[Value]) -> Result<Value> {
    operators::escaped(value).map(Value::from_safe_string)
}

fn length(value: &Value, _: &[Value]) -> Result<Value> {
    if !is_sequence(value) {
        return fail(format!("{} has no length", value.kind()));
    }
    value.len().map_or_else(|| items_of(value).map(|items| items.len()), Ok).map(Value::from)
}

fn first(value: &Value, _: &[Value]) -> Result<Value> {
    let first = match value.downcast_object_ref::<PyGenerator>() {
        Some(generator) => generator.next(),
        None => items_of(value)?.into_iter().next(),
    };
    Ok(first.unwrap_or_default())
}

fn last(value: &Value, _: &[Value]) -> Result<Value> {
    if !is_sequence(value) {
        return fail(format!("{} has no last item", value.kind()));
    }
    Ok(items_of(value)?.pop().unwrap_or_default())
}

fn reverse(value: &Value, _: &[Value]) -> Result<Value> {
    if let Some(text) = value.as_str() {
        return Ok(text.chars().rev().collect::<String>().into());
    }
    let items: Vec<_> = items_of(value)?.into_iter().rev().collect();
    Ok(if is_sequence(value) { PyGenerator::of(items) } else { items.into() })
}

fn items(value: &Value, _: &[Value]) -> Result<Value> {
    let pairs = if value.is_undefined() { Vec::new() } else { pairs_of(value)? };
    Ok(PyGenerator::of(pairs.into_iter().map(|(key, value)| vec![key, value].into()).collect()))
}

/// What a dotted path such as `function.name` leads to, or the item itself if there is no path.
fn attribute(item: &Value, path: &Value) -> Result<Value> {
    let Some(path) = optional(path) else { return Ok(item.clone()) };
    let step =
        |item: Value, key: &str| key.parse().map_or_else(|_| item.get_attr(key), |at| item.get_item_by_index(at));
    print::str(path)?.split('.').try_fold(item.clone(), step)
}

fn join(value: &Value, args: &[Value]) -> Result<Value> {
    let [separator, path] = bind(args, ["d", "attribute"])?;
    let texts = items_of(value)?.iter().map(|item| print::str(&attribute(item, &path)?)).collect::<Result<Vec<_>>>()?;
    Ok(texts.join(&print::str(&separator)?).into())
}

/// The first item that no other goes beyond in this direction.
fn extreme(value: &Value, args: &[Value], direction: Ordering) -> Result<Value> {
    let [case_sensitive, path] = bind(args, ["case_sensitive", "attribute"])?;
    let key = |item: &Value| -> Result<Value> {
        let key = attribute(item, &path)?;
        Ok(key.as_str().filter(|_| !case_sensitive.is_true()).map_or(key.clone(), |text| text.to_lowercase().into()))
    };
    let mut items = items_of(value)?.into_iter();
    let first = items.next().unwrap_or_default();
    items.try_fold(first, |best, item| {
        Ok(if operators::compare(&key(&item)?, &key(&best)?)? == direction { item } else { best })
    })
}

fn replace(value: &Value, args: &[Value]) -> Result<Value> {
    let [old, new, count] = bind(args, ["old", "new", "count"])?;
    Ok(print::str(value)?.replacen(&print::str(&old)?, &print::str(&new)?, limit(&count)?).into())
}

fn indent(value: &Value, args: &[Value]) -> Result<Value> {
    let [width, first, blank] = bind(args, ["width", "first", "blank"])?;
    let (margin, text) = (print::indentation(&or(width, 4))?, format!("{}\n", string(value)?));
    let indent = |(at, line): (usize, &str)| {
        let is_indented = if at == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        if is_indented { format!("{margin}{line}") } else { line.into() }
    };
    Ok(methods::lines(&text, false).into_iter().enumerate().map(indent).collect::<Vec<_>>().join("\n").into())
}

/// The number that a value is or spells, if any.
fn number(value: &Value) -> Result<Option<f64>> {
    match value.kind() {
        ValueKind::Undefined => fail("an undefined value is not a number"),
        ValueKind::String => Ok(string(value)?.trim_matches(methods::is_space).parse().ok()),
        _ => is_number(value).then(|| float(value)).transpose(),
    }
}

fn to_float(value: &Value, args: &[Value]) -> Result<Value> {
    let [default] = bind(args, ["default"])?;
    Ok(number(value)?.map_or(or(default, 0.0), Value::from))
}

fn to_integer(value: &Value, args: &[Value]) -> Result<Value> {
    let [default] = bind(args, ["default"])?;
    // A float would round a long integer.
    let exact = value.to_string().trim().parse::<i128>().ok();
    let truncated = number(value)?.filter(|number| number.is_finite()).map(|number| number as i128);
    Ok(exact.or(truncated).map_or(or(default, 0), Value::from))
}

/// Rounds a tie to the even digit.
fn round(value: &Value, args: &[Value]) -> Result<Value> {
    let [digits, method] = bind(args, ["precision", "method"])?;
    let Ok(digits) = u8::try_from(integer(&or(digits, 0))?) else { return fail("round takes from 0 to 255 digits") };
    let (number, scale) = (float(value)?, 10f64.powi(digits.into()));
    Ok(match string(&or(method, "common"))? {
        "common" if value.is_integer() => value.clone(),
        "common" => format!("{number:.*}", usize::from(digits)).parse().unwrap_or(number).into(),
        "ceil" => ((number * scale).ceil() / scale).into(),
        "floor" => ((number * scale).floor() / scale).into(),
        other => return fail(format!("round has no method {other:?}")),
    })
}

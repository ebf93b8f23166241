//! Jinja as `transformers` runs it.

use std::fs;

use serde_json::json;
use sintered::Result;
use sintered_models::prelude::*;

use crate::fixtures::*;

fn render(template: &str) -> Result<String> {
    let folder = copy_of("llama");
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let chat = [Message::system("Be brief."), Message::user("Où?"), Message::assistant("Here.")];
    Tokenizer::from_pretrained(&folder)?.render_chat(&chat)
}

/// Each case is a template and what Python makes of it, or `null` if that fails.
/// `tools/pretrained/chat_templates.py` checks the file against Python.
#[track_caller]
fn assert_as_in_python(feature: &str) {
    let cases: Vec<(String, Option<String>)> =
        serde_json::from_value(read_json(fixture("templates.json"))[feature].clone()).unwrap();
    let fault = |(template, want): &(String, Option<String>)| {
        let got = render(template);
        (got.as_ref().ok() != want.as_ref()).then(|| format!("{template}\n   got {got:?}\n  want {want:?}"))
    };
    let faults: Vec<_> = cases.iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_generation_block_gives_its_body() {
    assert_as_in_python("generation_blocks");
}

#[test]
fn tojson_writes_what_json_dumps_does() {
    assert_as_in_python("tojson");
}

#[test]
fn loops_know_their_neighbours_and_keep_the_order_of_keys() {
    assert_as_in_python("loops");
}

#[test]
fn none_and_undefined_pass_or_fail_as_in_jinja() {
    assert_as_in_python("none_and_undefined");
}

#[test]
fn values_print_as_in_python() {
    assert_as_in_python("printing");
}

#[test]
fn operators_filters_and_methods_are_pythons() {
    for feature in ["operators", "filters", "methods"] {
        assert_as_in_python(feature);
    }
}

#[test]
fn a_raw_block_keeps_its_white_space() {
    assert_as_in_python("raw_blocks");
}

#[test]
fn a_macros_default_is_refused_only_if_it_reads_an_argument() {
    assert_as_in_python("macro_defaults");
    assert_refused(render("{% macro f(a, b=[1, a]) %}{{ b }}{% endmacro %}{{ f(1) }}"), &["default", "argument a"]);
    let call = "{% macro f() %}{{ caller(1) }}{% endmacro %}{% call(a, b=a) f() %}{{ b }}{% endcall %}";
    assert_refused(render(call), &["default", "argument a"]);
}

#[test]
fn strftime_now_formats_the_present() {
    let text = render("{{ strftime_now('%Y|%d %b|%f|%z%%f') }}").unwrap();
    let [year, day, microseconds, rest] = text.split('|').collect::<Vec<_>>()[..] else { panic!("{text}") };
    let years_since_1970 = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 31_556_952;
    assert!(year.parse::<u64>().unwrap().abs_diff(1970 + years_since_1970) <= 1, "{text}");
    assert_eq!((day.len(), microseconds.len(), rest), (6, 6, "%f"), "{text}");
}

#[test]
fn an_empty_conversation_is_refused() {
    assert_refused(Tokenizer::from_pretrained(fixture("llama")).unwrap().render_chat(&[]), &["no message"]);
}

#[test]
fn saving_keeps_every_named_template_and_no_earlier_one() {
    let named = json!([{ "name": "default", "template": "plain" }, { "name": "tool_use", "template": "tools" }]);
    let (first, second) = (copy_of("llama"), tempfile::tempdir().unwrap());
    let source = edited("bert", "tokenizer_config.json", json!({ "chat_template": named }));
    Tokenizer::from_pretrained(&source).unwrap().save_pretrained(&first).unwrap();
    Tokenizer::from_pretrained(&first).unwrap().save_pretrained(&second).unwrap();
    assert_eq!(fs::read_to_string(second.path().join("additional_chat_templates/tool_use.jinja")).unwrap(), "tools");
    assert_eq!(Tokenizer::from_pretrained(&second).unwrap().render_chat(&[Message::user("")]).unwrap(), "plain");

    Tokenizer::from_pretrained(fixture("bert")).unwrap().save_pretrained(&second).unwrap();
    assert!(!Tokenizer::from_pretrained(&second).unwrap().has_chat_template());
}

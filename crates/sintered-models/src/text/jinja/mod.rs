//! Jinja as `transformers` runs it.
//!
//! MiniJinja parses and runs a template, but its values behave like Rust's where Jinja's are Python's: it loops over
//! `none`, prints a list as JSON, and counts in bytes. So it starts here with no filter, test or method, and gets those
//! that give Python's result. The rest are errors.

mod filters;
mod macros;
mod methods;
mod operators;
mod print;
mod values;

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::machinery::{self, CodeGenerator, Span, Token, Vm, WhitespaceConfig};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Value, functions};

use self::values::{Result, fail};

const NAME: &str = "chat_template";
/// The most instructions that a template may run. It is a hundred times what a common one needs for a thousand
/// messages.
const FUEL: u64 = 10_000_000;
const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };

pub(super) fn render(template: &str, variables: Value) -> Result<String> {
    // Jinja reads every line ending as a line feed.
    let source = rewrite(&template.replace("\r\n", "\n").replace('\r', "\n"));
    let mut generator = CodeGenerator::new(NAME, &source);
    generator.compile_stmt(&machinery::parse(&source, NAME, syntax(), WHITESPACE)?);
    let (mut program, blocks) = generator.finish();
    if !blocks.is_empty() {
        return fail("{% block %} is not implemented");
    }
    macros::check_defaults(&tokens(&source).map(|(token, _)| token).collect::<Vec<_>>())?;
    operators::substitute(&mut program);

    let (environment, mut text) = (environment(), String::new());
    let mut output = machinery::make_string_output(&mut text);
    Vm::new(&environment).eval(&program, variables, &BTreeMap::new(), &mut output, AutoEscape::None)?;
    Ok(text)
}

/// The usual delimiters. The type has fields or none, depending on MiniJinja's features.
fn syntax() -> SyntaxConfig {
    Default::default()
}

/// The tokens before any error. The parser reports that, with the template's name.
fn tokens(source: &str) -> impl Iterator<Item = (Token<'_>, Span)> {
    machinery::tokenize(source, false, syntax(), WHITESPACE).map_while(Result::ok)
}

/// Rewrites the tags and strings that MiniJinja would read differently from Jinja.
fn rewrite(source: &str) -> String {
    let (mut result, mut copied, mut opens_tag) = (String::new(), 0, false);
    for (token, span) in tokens(source) {
        let range = span.start_offset as usize..span.end_offset as usize;
        let rewritten = match &token {
            // `{% generation %}` only marks the assistant's words for training, and `{% with %}` is a plain scope.
            Token::Ident(tag @ ("generation" | "endgeneration")) if opens_tag => {
                Some(tag.replace("generation", "with"))
            }
            Token::String(_) => Some(rewrite_escapes(&source[range.clone()])),
            Token::TemplateData(_) if ends_in_raw_tag(&source[..range.start]) => {
                rewrite_raw_block(&source[range.clone()], &source[range.end..])
            }
            _ => None,
        };
        if let Some(rewritten) = rewritten {
            result = result + &source[copied..range.start] + &rewritten;
            copied = range.end;
        }
        opens_tag = matches!(token, Token::BlockStart);
    }
    result + &source[copied..]
}

/// Whether this ends in a `{% raw %}` that keeps the white space after it.
fn ends_in_raw_tag(source: &str) -> bool {
    let start = source.strip_suffix("%}").and_then(|rest| rest.trim_end().strip_suffix("raw"));
    start.is_some_and(|start| start.trim_end().trim_end_matches(['-', '+']).ends_with("{%"))
}

/// MiniJinja drops the first line feed of a raw block, and all of one that has only spaces. Jinja keeps both.
fn rewrite_raw_block(body: &str, rest: &str) -> Option<String> {
    if body.starts_with('\n') {
        return Some(format!("\n{body}"));
    }
    let is_blank = body.trim().is_empty() && !body.contains('\n');
    (is_blank && !rest.starts_with("{%-")).then(|| format!("{body}{{%+ endraw %}}{{% raw %}}"))
}

/// MiniJinja's escapes are mostly JSON's, and Jinja's are Python's.
fn rewrite_escapes(literal: &str) -> String {
    let rewrite = |part: &str| {
        let mut pieces = part.split(r"\U");
        let start = pieces.next().unwrap_or_default().to_owned();
        let text = pieces.fold(start, |text, piece| {
            let code = piece.get(..8).and_then(|digits| u32::from_str_radix(digits, 16).ok());
            // Python refuses a code that is no character, as MiniJinja does a bare `\u`.
            let Some(character) = code.and_then(char::from_u32) else { return text + r"\u?" + piece };
            let units =
                character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\u{unit:04x}")).collect::<String>();
            text + &units + &piece[8..]
        });
        text.replace(r"\a", r"\x07").replace(r"\v", r"\x0b").replace(r"\/", r"\\/")
    };
    literal.split(r"\\").map(rewrite).collect::<Vec<_>>().join(r"\\")
}

fn environment() -> Environment<'static> {
    let mut jinja = Environment::empty();
    jinja.set_fuel(Some(FUEL));
    jinja.set_formatter(|output, _, value| Ok(output.write_str(&print::str(value)?)?));
    jinja.set_unknown_method_callback(methods::call);
    jinja.add_function("dict", functions::dict);
    jinja.add_function("namespace", functions::namespace);
    jinja.add_function("range", functions::range);
    jinja.add_function("raise_exception", |why: &Value| fail::<()>(print::str(why)?));
    jinja.add_function("strftime_now", strftime_now);
    filters::add_filters(&mut jinja);
    filters::add_tests(&mut jinja);
    operators::add_to(&mut jinja);
    jinja
}

/// The local time. Python's has microseconds, and no time zone.
fn strftime_now(format: &str) -> Result<String> {
    let translate = |part: &str| part.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let translated = format.split("%%").map(translate).collect::<Vec<_>>().join("%%");
    let mut text = String::new();
    match write!(text, "{}", chrono::Local::now().naive_local().format(&translated)) {
        Ok(()) => Ok(text),
        Err(_) => fail(format!("strftime_now does not know the format {format:?}")),
    }
}

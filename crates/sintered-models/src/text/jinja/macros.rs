//! The macros that MiniJinja would run differently: it works out their defaults from the last to the first, so that
//! none sees the arguments before it.

use minijinja::machinery::Token;

use super::values::{Result, fail};

/// Refuses a macro or a call block that has a default which reads one of its arguments.
pub(super) fn check_defaults(tokens: &[Token<'_>]) -> Result<()> {
    (0..tokens.len()).try_for_each(|at| match &tokens[at..] {
        [Token::BlockStart, Token::Ident("macro"), _, Token::ParenOpen, ..] => check_signature(&tokens[at + 3..]),
        [Token::BlockStart, Token::Ident("call"), Token::ParenOpen, ..] => check_signature(&tokens[at + 2..]),
        _ => Ok(()),
    })
}

/// `tokens` start at the opening parenthesis.
fn check_signature(tokens: &[Token<'_>]) -> Result<()> {
    let (mut depth, mut arguments, mut read) = (1, Vec::new(), Vec::new());
    for neighbours in tokens.windows(3) {
        match neighbours {
            [_, Token::ParenOpen | Token::BracketOpen | Token::BraceOpen, _] => depth += 1,
            [_, Token::ParenClose, _] if depth == 1 => break,
            [_, Token::ParenClose | Token::BracketClose | Token::BraceClose, _] => depth -= 1,
            [Token::ParenOpen | Token::Comma, Token::Ident(name), _] if depth == 1 => arguments.push(name),
            // An attribute, a filter, a test or a keyword is no variable.
            [Token::Dot | Token::Pipe | Token::Ident("is"), _, _] | [_, _, Token::Assign] => {}
            [_, Token::Ident(name), _] => read.push(name),
            _ => {}
        }
    }
    let Some(name) = read.iter().find(|name| arguments.contains(name)) else { return Ok(()) };
    fail(format!("a macro's default reads its argument {name}, which is not implemented; set the value in its body"))
}

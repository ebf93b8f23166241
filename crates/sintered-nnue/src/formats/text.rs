//! Lines of `FEN | score | result`, as people and their scripts write them.

use std::borrow::Cow;
use std::str::FromStr;

use sintered::{Error, Result};

use super::entry::LabelledBoard;
use crate::GameResult;
use crate::chess::{Board, Position};

/// What may stand between the fields, in the order in which they are tried. A FEN has none but perhaps a tab.
const SEPARATORS: [char; 4] = ['|', ';', '\t', ','];
/// What word processors and spreadsheets put in the place of `-`.
const DASHES: [char; 3] = ['\u{2212}', '\u{2013}', '\u{2014}'];
/// What a header may call each field.
const TITLES: [&[&str]; 3] = [&["fen", "position"], &["score", "eval", "cp"], &["result", "wdl", "outcome"]];

/// Whether it is a line that a table has besides its data: the header, an empty row, or Excel's `sep=`.
pub(super) fn holds_no_position(line: &str) -> bool {
    let is_title = |(field, titles): (&str, &[&str])| titles.iter().any(|title| title.eq_ignore_ascii_case(field));
    let is_header = || fields(line).is_some_and(|fields| fields.into_iter().zip(TITLES).all(is_title));
    let is_empty_row = || line.chars().all(|letter| SEPARATORS.contains(&letter) || matches!(letter, ' ' | '"'));
    let names_separator = || line.strip_prefix("sep=").is_some_and(|separator| separator.len() <= 1);
    // Every FEN has a slash, which spares nearly every line the other tests.
    !line.contains('/') && (is_header() || is_empty_row() || names_separator())
}

/// The three fields of a line, without spaces or quotes. Others may follow, such as a move or a note, but none that
/// could be the score or the result.
fn fields(line: &str) -> Option<[&str; 3]> {
    SEPARATORS.into_iter().find_map(|separator| {
        let mut fields = line.split(separator).map(|field| unwrapped(field.trim(), '"', '"'));
        let three = [fields.next()?, fields.next()?, fields.next()?];
        fields.all(|extra| extra.chars().next().is_none_or(char::is_alphabetic)).then_some(three)
    })
}

fn unwrapped(field: &str, open: char, close: char) -> &str {
    field.strip_prefix(open).and_then(|rest| rest.strip_suffix(close)).map_or(field, str::trim)
}

pub(super) fn parse(line: &str) -> Result<LabelledBoard, String> {
    let line = if line.is_ascii() { Cow::from(line) } else { line.replace(DASHES, "-").into() };
    let Some([fen, score, result]) = fields(&line) else {
        let start: String = line.chars().take(100).collect();
        return Err(format!("expected `FEN | score | result`, three fields in that order, but found {start:?}"));
    };
    let board = Board::from_fen(fen).map_err(|cause| format!("the first field, {fen:?}, is not a FEN: {cause}"))?;
    let whole = "a whole number of centipawns from -32768 to 32767";
    let whites_score = score.parse().map_err(|_| format!("the score is {score:?}, not {whole}"))?;
    let forms = "1.0, 0.5, 0.0, 1-0, 1/2-1/2 or 0-1";
    let whites_outcome = outcome(result).ok_or_else(|| format!("the result is {result:?}, not {forms}"))?;
    Ok(LabelledBoard { board, whites_score, whites_outcome })
}

fn outcome(field: &str) -> Option<GameResult> {
    match unwrapped(field, '[', ']') {
        "1-0" | "1,0" => Some(GameResult::Win),
        "1/2" | "1/2-1/2" | "½-½" | "0.5-0.5" | "0,5" => Some(GameResult::Draw),
        "0-1" | "0,0" => Some(GameResult::Loss),
        // What is left of `0.5` when a file is cut.
        number if number.ends_with('.') => None,
        number => {
            let points: f32 = number.parse().ok()?;
            [GameResult::Loss, GameResult::Draw, GameResult::Win].into_iter().find(|outcome| outcome.points() == points)
        }
    }
}

/// From a line of the text format.
impl FromStr for Position {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        Ok(parse(line).map_err(Error::other)?.entry().position())
    }
}

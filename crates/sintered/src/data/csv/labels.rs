//! Which spellings of a label are one class, and which look too alike to be taken for two.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

use sintered_core::internal::sorting;

use super::grid::Quoted;
use super::numbers::{doubtful_mark, is_missing, is_number};
use super::{Csv, DecimalMark};
use crate::data::unicode::normalized;

/// An `f64` tells apart any two numbers of this many digits.
const EXACT_DIGITS: usize = 15;

/// The first row that has the fault, and its cause.
pub(super) type Fault = (usize, String);

/// The labels of one column.
pub(super) struct Spellings<'a> {
    options: &'a Csv,
    /// Each different cell and its first row, in the order of the file.
    cells: Vec<(&'a str, usize)>,
    /// Whether the classes are numbered, so that a cell such as `NaN` is a gap and not a name.
    all_numbers: bool,
    /// Whether every number is whole. `1.0` is then the `1` that pandas made a float, and no code beside `1.1` and `1.10`.
    all_whole: bool,
}

impl<'a> Spellings<'a> {
    pub fn new(column: impl Iterator<Item = &'a str>, options: &'a Csv) -> Self {
        let mut seen = HashSet::new();
        let cells: Vec<_> = column.zip(0..).filter(|&(cell, _)| seen.insert(cell)).collect();
        let filled = || cells.iter().map(|&(cell, _)| cell).filter(|cell| !is_missing(cell));
        let all_numbers = filled().next().is_some() && filled().all(is_number);
        let all_whole = filled().all(|cell| !is_number(cell) || integer(cell).is_some());
        Self { options, cells, all_numbers, all_whole }
    }

    /// The classes that occur, sorted: by value if all are numbers.
    pub fn classes(&self) -> Result<Vec<String>, Fault> {
        let mut first_of_its_look = HashMap::new();
        for &(cell, row) in &self.cells {
            let label = self.label(cell).map_err(|cause| (row, cause))?;
            let first = *first_of_its_look.entry(self.look(label)).or_insert(label);
            if first != label && self.identity(first) != self.identity(label) {
                let (how, option) = match first.to_lowercase() == label.to_lowercase() {
                    true => ("letter case", "match_case"),
                    false => ("how it is typed", "match_spelling"),
                };
                let (label, first) = (Quoted(label), Quoted(first));
                return Err((row, format!("{label} differs from {first} only in {how}; mend it, or set `{option}`")));
            }
        }
        let mut classes: Vec<String> = first_of_its_look.into_values().map(|label| self.name(label).into()).collect();
        sorting::sort_by(&mut classes, Ord::cmp);
        if classes.iter().all(|class| is_number(class)) {
            sorting::sort_by(&mut classes, |a, b| value(a).partial_cmp(&value(b)).expect("the values are finite"));
        }
        Ok(classes)
    }

    /// The place in `classes` of each different cell.
    pub fn ids(&self, classes: &[String]) -> Result<HashMap<&'a str, i64>, Fault> {
        let classes: Vec<_> = classes.iter().map(|class| normalized(class)).collect();
        let by_name: HashMap<_, i64> = classes.iter().map(|class| &**class).zip(0..).collect();
        let by_identity: HashMap<_, i64> = classes.iter().map(|class| self.identity(class)).zip(0..).collect();
        let id = |cell: &'a str| {
            if let Some(&id) = by_name.get(cell).filter(|_| !cell.is_empty()) {
                return Ok(id);
            }
            let label = normalized(self.label(cell)?);
            let id = by_identity.get(&self.identity(&label)).copied();
            id.ok_or_else(|| format!("{} is not among the classes", Quoted(&label)))
        };
        self.cells.iter().map(|&(cell, row)| Ok((cell, id(cell).map_err(|cause| (row, cause))?))).collect()
    }

    fn label(&self, cell: &'a str) -> Result<&'a str, String> {
        if self.all_numbers && !cell.is_empty() && is_missing(cell) {
            let gap = || format!("{} stands for a missing label; fill it in, or set `fill_text`", Quoted(cell));
            return self.options.fill_text.as_deref().ok_or_else(gap);
        }
        self.options.text_of(cell)
    }

    /// What the class of a label is called.
    fn name<'l>(&self, label: &'l str) -> Cow<'l, str> {
        let may_be_a_float = self.all_whole && self.options.match_spelling != Some(true);
        let has_zero_decimals = may_be_a_float && label.contains(['.', ',']);
        match has_zero_decimals.then(|| integer(label)).flatten() {
            Some(integer) => integer.to_string().into(),
            None => label.into(),
        }
    }

    /// What the labels of one class have in common.
    fn identity<'l>(&self, label: &'l str) -> Cow<'l, str> {
        self.fold(label, self.options.match_spelling == Some(false), self.options.match_case == Some(false))
    }

    /// What labels have in common that are one class, or that may be meant as one.
    fn look<'l>(&self, label: &'l str) -> Cow<'l, str> {
        self.fold(label, self.options.match_spelling != Some(true), self.options.match_case != Some(true))
    }

    fn fold<'l>(&self, label: &'l str, spelling: bool, case: bool) -> Cow<'l, str> {
        let label = self.name(label);
        if !spelling && !case {
            return label;
        }
        let plain = if spelling { plainly_typed(&label, self.all_numbers) } else { label.to_string() };
        let folded = if case { plain.to_lowercase() } else { plain };
        if folded == label { label } else { folded.into() }
    }
}

/// Undoes what differs from one typist to the next: full-width letters (by Unicode's NFKC), curly punctuation, invisible
/// characters, runs of spaces, a full stop at the end, and the zeros round a number.
fn plainly_typed(label: &str, among_numbers: bool) -> String {
    let plain = |c| match c {
        '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}' | '\u{feff}' => None,
        '‘' | '’' => Some('\''),
        '“' | '”' => Some('"'),
        '‐' | '–' | '—' | '\u{2212}' => Some('-'),
        _ => Some(c),
    };
    let label: String = label.nfkc().filter_map(plain).collect();
    let label = label.split_whitespace().collect::<Vec<_>>().join(" ");
    let label = label.strip_suffix('.').filter(|word| word.ends_with(char::is_alphanumeric)).unwrap_or(&label);
    // A code of many digits is not taken for a number, nor is one such as `1E3` among names.
    let is_short = label.bytes().filter(u8::is_ascii_digit).count() <= EXACT_DIGITS;
    let is_code = !is_short || (label.contains(['e', 'E']) && !among_numbers);
    // Adding zero turns -0 into 0.
    value(label).filter(|_| !is_code).map_or_else(|| label.to_owned(), |value| (value + 0.0).to_string())
}

fn value(label: &str) -> Option<f64> {
    DecimalMark::BOTH.iter().find_map(|mark| mark.parse(label))
}

/// The integer that a label is, whichever decimal mark its file uses.
fn integer(label: &str) -> Option<i64> {
    DecimalMark::BOTH.iter().find_map(|mark| mark.parse_integer(label)).filter(|_| doubtful_mark(label).is_none())
}

//! Which spellings of a label are one class, and which look too alike to be taken for two.

use std::borrow::Cow;

use foldhash::HashMap;
use sintered_core::internal::sorting;
use unicode_normalization::UnicodeNormalization;

use super::grid::{Column, Quoted};
use super::numbers::{ambiguous_mark, is_missing, is_number};
use super::{Csv, DecimalMark};
use crate::data::unicode::{normalized, single_spaced};

/// An `f64` tells apart any two numbers of this many digits.
const EXACT_DIGITS: usize = 15;

/// What is wrong with a label, and the first row that has it.
pub(super) struct LabelError {
    pub row: usize,
    pub cause: String,
}

/// Which differences between two labels do not count.
#[derive(Clone, Copy)]
struct Ignored {
    spelling: bool,
    case: bool,
}

/// The labels of one column.
pub(super) struct Spellings<'a> {
    options: &'a Csv,
    /// Each different cell and its first row, in the order of the file.
    cells: Vec<(&'a str, usize)>,
    /// Where each cell is in `cells`.
    index_of_cell: HashMap<&'a str, usize>,
    /// Whether the classes are numbered, so that a cell such as `NaN` is a gap and not a name.
    all_numbers: bool,
    /// Whether every number is whole. `1.0` is then a `1` that pandas made a float, and not a code like `1.1` and
    /// `1.10`.
    all_whole: bool,
}

impl<'a> Spellings<'a> {
    pub fn new(column: &'a Column, options: &'a Csv) -> Self {
        let (mut cells, mut index_of_cell) = (Vec::new(), HashMap::default());
        let (mut has_numbers, mut has_names, mut all_whole) = (false, false, true);
        for (row, cell) in column.cells().enumerate() {
            if index_of_cell.contains_key(cell) {
                continue;
            }
            index_of_cell.insert(cell, cells.len());
            cells.push((cell, row));
            if is_number(cell) {
                has_numbers = true;
                all_whole = all_whole && integer(cell).is_some();
            } else if !is_missing(cell) {
                has_names = true;
            }
        }
        Self { options, cells, index_of_cell, all_numbers: has_numbers && !has_names, all_whole }
    }

    /// The classes that occur, sorted: by value if all are numbers.
    pub fn classes(&self) -> Result<Vec<String>, LabelError> {
        // The first label of each class, and which of those each lookalike key belongs to.
        let mut firsts: Vec<&str> = Vec::new();
        let mut first_of_key: HashMap<Cow<'_, str>, usize> = HashMap::default();
        for &(cell, row) in &self.cells {
            let label = self.label(cell).map_err(|cause| LabelError { row, cause })?;
            let key = self.lookalike_key(label);
            let Some(&first) = first_of_key.get(&*key) else {
                first_of_key.insert(key, firsts.len());
                firsts.push(label);
                continue;
            };
            if self.class_key(firsts[first]) != self.class_key(label) {
                return Err(LabelError { row, cause: too_alike(label, firsts[first]) });
            }
        }
        drop(first_of_key);

        let mut classes: Vec<String> = firsts.iter().map(|label| self.class_name(label).into()).collect();
        let by_value = classes.iter().all(|class| is_number(class));
        sorting::sort_by(&mut classes, |a, b| match by_value {
            true => value(a).partial_cmp(&value(b)).expect("the values are finite").then_with(|| a.cmp(b)),
            false => a.cmp(b),
        });
        Ok(classes)
    }

    /// For each different cell, in the order of [`index_of`](Self::index_of), its class's index in `classes`.
    pub fn class_ids(&self, classes: &[String]) -> Result<Vec<usize>, LabelError> {
        let classes: Vec<_> = classes.iter().map(|class| normalized(class)).collect();
        let mut id_of_name: HashMap<&str, usize> = HashMap::default();
        let mut id_of_key: HashMap<Cow<'_, str>, usize> = HashMap::default();
        for (id, class) in classes.iter().enumerate() {
            id_of_name.insert(class, id);
            id_of_key.insert(self.class_key(class), id);
        }

        let mut ids = Vec::with_capacity(self.cells.len());
        for &(cell, row) in &self.cells {
            if let Some(&id) = id_of_name.get(cell).filter(|_| !cell.is_empty()) {
                ids.push(id);
                continue;
            }
            let label = normalized(self.label(cell).map_err(|cause| LabelError { row, cause })?);
            let Some(&id) = id_of_key.get(&*self.class_key(&label)) else {
                return Err(LabelError { row, cause: format!("{} is not among the classes", Quoted(&label)) });
            };
            ids.push(id);
        }
        Ok(ids)
    }

    /// Which of the column's different cells this one is.
    pub fn index_of(&self, cell: &str) -> usize {
        self.index_of_cell[cell]
    }

    /// The cell, or what fills it in if it is missing.
    fn label(&self, cell: &'a str) -> Result<&'a str, String> {
        if self.all_numbers && !cell.is_empty() && is_missing(cell) {
            let gap = || format!("{} stands for a missing label; fill it in, or set `fill_text`", Quoted(cell));
            return self.options.fill_text.as_deref().ok_or_else(gap);
        }
        self.options.text_of(cell)
    }

    /// What the class of a label is called: the label itself, except that `1.0` among whole numbers is `1`.
    fn class_name<'l>(&self, label: &'l str) -> Cow<'l, str> {
        let may_be_a_float = self.all_whole && self.options.match_spelling != Some(true);
        if may_be_a_float
            && label.contains(['.', ','])
            && let Some(integer) = integer(label)
        {
            return integer.to_string().into();
        }
        label.into()
    }

    /// Labels with the same key are one class. It ignores only what the user has said does not count.
    fn class_key<'l>(&self, label: &'l str) -> Cow<'l, str> {
        let Csv { match_spelling, match_case, .. } = *self.options;
        self.key(label, Ignored { spelling: match_spelling == Some(false), case: match_case == Some(false) })
    }

    /// Labels with the same key may be meant as one class. It ignores all that the user has not said counts.
    fn lookalike_key<'l>(&self, label: &'l str) -> Cow<'l, str> {
        let Csv { match_spelling, match_case, .. } = *self.options;
        self.key(label, Ignored { spelling: match_spelling != Some(true), case: match_case != Some(true) })
    }

    fn key<'l>(&self, label: &'l str, ignored: Ignored) -> Cow<'l, str> {
        let name = self.class_name(label);
        if !ignored.spelling && !ignored.case {
            return name;
        }
        let plain = if ignored.spelling { plainly_typed(&name, self.all_numbers) } else { name.to_string() };
        let key = if ignored.case { plain.to_lowercase() } else { plain };
        // Most labels are their own key, and then no copy is kept.
        if key == name { name } else { key.into() }
    }
}

/// The error for two labels that may or may not be meant as one.
fn too_alike(label: &str, earlier: &str) -> String {
    let (how, option) = match earlier.to_lowercase() == label.to_lowercase() {
        true => ("letter case", "match_case"),
        false => ("how it is typed", "match_spelling"),
    };
    format!("{} differs from {} only in {how}; mend it, or set `{option}`", Quoted(label), Quoted(earlier))
}

/// Undoes what differs from one typist to the next: full-width letters (by Unicode's NFKC), curly punctuation,
/// invisible characters, runs of spaces, a full stop at the end, and the zeros round a number.
fn plainly_typed(label: &str, among_numbers: bool) -> String {
    let plain = |c| match c {
        '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}' | '\u{feff}' => None,
        '‘' | '’' => Some('\''),
        '“' | '”' => Some('"'),
        '‐' | '–' | '—' | '\u{2212}' => Some('-'),
        _ => Some(c),
    };
    let label: String = label.nfkc().filter_map(plain).collect();
    let label = single_spaced(&label);
    let label = label.strip_suffix('.').filter(|word| word.ends_with(char::is_alphanumeric)).unwrap_or(&label);
    // A code of many digits is not taken for a number, nor is one such as `1E3` among names.
    let is_short = label.bytes().filter(u8::is_ascii_digit).count() <= EXACT_DIGITS;
    let is_code = !is_short || (label.contains(['e', 'E']) && !among_numbers);
    match value(label) {
        // Adding zero turns -0 into 0.
        Some(value) if !is_code => (value + 0.0).to_string(),
        _ => label.to_owned(),
    }
}

fn value(label: &str) -> Option<f64> {
    DecimalMark::BOTH.iter().find_map(|mark| mark.parse(label))
}

/// The integer that a label is, whichever decimal mark its file uses.
fn integer(label: &str) -> Option<i64> {
    DecimalMark::BOTH.iter().find_map(|mark| mark.parse_integer(label)).filter(|_| ambiguous_mark(label).is_none())
}

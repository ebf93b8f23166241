//! The columns of a table as numbers, labels or text.

use std::fmt;
use std::path::{Path, PathBuf};

use super::ambiguous_marks::AmbiguousMarks;
use super::grid::{Grid, Quoted};
use super::labels::{LabelError, Spellings};
use super::number_reader::NumberReader;
use super::numbers::{certain_mark, is_amount, is_missing};
use super::{Csv, DecimalMark};
use crate::data::unicode::{normalized, single_spaced};
use crate::{Error, Result, Tensor};

/// The cells of a file, from [`Csv::read`], without the spaces around them. Accents are composed (Unicode's NFC), and
/// no-break spaces become plain ones.
///
/// Columns are found by name, in any letter case. Only the columns that are asked for are checked, and an error names
/// the file, the line and the column.
pub struct Table {
    path: PathBuf,
    grid: Grid,
    marks: AmbiguousMarks,
    options: Csv,
}

/// A column of labels as class numbers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Labels {
    /// For each row, the index of its label in `classes`, as `i64`.
    pub ids: Tensor,
    /// The labels' text.
    pub classes: Vec<String>,
}

impl Table {
    pub(super) fn new(path: &Path, grid: Grid, options: Csv) -> Self {
        Self { path: path.into(), marks: AmbiguousMarks::new(&grid), grid, options }
    }

    fn number_reader(&self, column: usize, mark: DecimalMark) -> NumberReader<'_> {
        NumberReader::new(&self.grid, &self.marks, &self.options, column, mark)
    }

    /// How many rows of data there are. There is at least one.
    pub fn rows(&self) -> usize {
        self.grid.rows
    }

    /// The names of the columns, as the header spells them. A first column without a name is left out.
    pub fn columns(&self) -> Vec<&str> {
        self.grid.columns.iter().map(|column| column.name.as_str()).collect()
    }

    /// Whether most of the cells that are filled hold numbers or amounts such as `$5`. So a slip in one cell, or a
    /// currency in each, is an error of [`numbers`](Self::numbers), and does not make the column one of labels.
    ///
    /// # Errors
    /// If there is no such column.
    pub fn is_numeric(&self, column: &str) -> Result<bool> {
        let (mut filled, mut amounts) = (0, 0);
        for cell in self.cells(self.find(column)?).filter(|cell| !is_missing(cell)) {
            filled += 1;
            amounts += usize::from(is_amount(cell));
        }
        Ok(2 * amounts > filled)
    }

    /// These columns as `f32`, of shape `[rows, columns]`.
    ///
    /// # Errors
    /// If a column is missing, or a cell is no number, could be two different numbers, or is empty without a
    /// [`fill`](Csv::fill).
    pub fn numbers(&self, columns: &[impl AsRef<str>]) -> Result<Tensor> {
        self.numbers_of(&columns.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    }

    fn numbers_of(&self, names: &[&str]) -> Result<Tensor> {
        let mut columns = Vec::new();
        for name in names {
            columns.push(self.find(name)?);
        }
        let mark = self.shown_mark(&columns);
        let mut readers = Vec::new();
        for &column in &columns {
            readers.push((self.number_reader(column, mark), self.cells(column)));
        }
        Tensor::from_fill([self.rows(), columns.len()], |values: &mut [f32]| {
            for (row, values) in values.chunks_mut(columns.len().max(1)).enumerate() {
                for (value, (reader, cells)) in values.iter_mut().zip(&mut readers) {
                    let cell = cells.next().expect("every column has a cell in every row");
                    *value = reader.float(cell).map_err(|cause| self.cell_error(row, reader.column, &cause))?;
                }
            }
            Ok(())
        })
    }

    /// A column of whole numbers, such as ids, as a vector of `i64`. As `f32`, those above 2²⁴ would be rounded.
    ///
    /// # Errors
    /// If the column is missing, or a cell is not exactly an integer, as `12`, `12.0` and `1.2e1` are. Thousands and
    /// missing numbers are treated as by [`numbers`](Self::numbers).
    pub fn integers(&self, column: &str) -> Result<Tensor> {
        let column = self.find(column)?;
        let mut reader = self.number_reader(column, self.shown_mark(&[column]));
        Tensor::from_fill(self.rows(), |values: &mut [i64]| {
            for (row, (value, cell)) in values.iter_mut().zip(self.cells(column)).enumerate() {
                *value = reader.integer(cell).map_err(|cause| self.cell_error(row, column, &cause))?;
            }
            Ok(())
        })
    }

    /// A column of labels. The classes are the labels that occur, sorted: by value if all are numbers. Among whole
    /// numbers, `1.0` is the class `1`.
    ///
    /// # Errors
    /// If the column is missing, a label is missing without a [`fill_text`](Csv::fill_text), or two labels differ only
    /// in letter case without [`match_case`](Csv::match_case) or only in how they are typed without
    /// [`match_spelling`](Csv::match_spelling).
    pub fn labels(&self, column: &str) -> Result<Labels> {
        let column = self.find(column)?;
        let spellings = Spellings::new(&self.grid.columns[column], &self.options);
        let classes = spellings.classes().map_err(|LabelError { row, cause }| self.cell_error(row, column, &cause))?;
        self.labels_of(column, &spellings, classes)
    }

    /// A column of labels with given classes, such as those of the file that a model was trained on.
    ///
    /// # Errors
    /// As for [`labels`](Self::labels), and if a label is not among `classes`.
    pub fn labels_among(&self, column: &str, classes: &[impl AsRef<str>]) -> Result<Labels> {
        let column = self.find(column)?;
        let classes = classes.iter().map(|class| class.as_ref().to_owned()).collect();
        self.labels_of(column, &Spellings::new(&self.grid.columns[column], &self.options), classes)
    }

    /// A column of free text, such as sentences for a tokenizer.
    ///
    /// # Errors
    /// If the column is missing, or a cell is empty without a [`fill_text`](Csv::fill_text).
    pub fn text(&self, column: &str) -> Result<Vec<&str>> {
        let (column, mut texts) = (self.find(column)?, Vec::with_capacity(self.rows()));
        for (row, cell) in self.cells(column).enumerate() {
            texts.push(self.options.text_of(cell).map_err(|cause| self.cell_error(row, column, &cause))?);
        }
        Ok(texts)
    }

    fn labels_of(&self, column: usize, spellings: &Spellings<'_>, classes: Vec<String>) -> Result<Labels> {
        let class_ids =
            spellings.class_ids(&classes).map_err(|LabelError { row, cause }| self.cell_error(row, column, &cause))?;
        let ids = Tensor::from_fill(self.rows(), |ids: &mut [i64]| {
            for (id, cell) in ids.iter_mut().zip(self.cells(column)) {
                *id = class_ids[spellings.index_of(cell)] as i64;
            }
            Ok(())
        })?;
        Ok(Labels { ids, classes })
    }

    /// The decimal mark of the cells that leave no doubt. Columns that are read together must agree on it.
    fn shown_mark(&self, columns: &[usize]) -> DecimalMark {
        let shown = || columns.iter().find_map(|&column| self.cells(column).find_map(certain_mark));
        self.options.decimal_mark.or_else(shown).unwrap_or(DecimalMark::Point)
    }

    fn cells(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        self.grid.columns[column].cells()
    }

    /// The index of a column among those that have names. A name that is spelt exactly goes before one that differs in
    /// letter case or spaces.
    fn find(&self, name: &str) -> Result<usize> {
        let plain = |name: &str| single_spaced(&normalized(name)).to_lowercase();
        let mut found = self.columns_where(&|own| own == name);
        if found.is_empty() {
            found = self.columns_where(&|own| plain(own) == plain(name));
        }
        let cause = match found[..] {
            [column] => return Ok(column),
            [a, b, ..] => {
                let number = |column: usize| self.grid.columns[column].position + 1;
                format!("columns {} and {} are both named {name:?}; rename one", number(a), number(b))
            }
            [] => format!(
                "there is no column {name:?} among {}; if that line is not the header, set `header_line`, \
                 `column_names` or `delimiter`",
                self.listed_names()
            ),
        };
        Err(Error::file(&self.path, format!("line {}: {cause}", self.grid.header_line)))
    }

    fn columns_where(&self, name_matches: &dyn Fn(&str) -> bool) -> Vec<usize> {
        (0..self.grid.columns.len()).filter(|&column| name_matches(&self.grid.columns[column].name)).collect()
    }

    /// The names of the first columns, for a message.
    fn listed_names(&self) -> String {
        const MOST_LISTED: usize = 40;
        let mut names = Vec::new();
        for column in &self.grid.columns {
            if names.len() == MOST_LISTED {
                names.push("…".to_owned());
                break;
            }
            names.push(Quoted(&column.name).to_string());
        }
        names.join(", ")
    }

    fn cell_error(&self, row: usize, column: usize, cause: &str) -> Error {
        Error::file(&self.path, self.grid.locate(row, &self.grid.columns[column], cause))
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("columns", &self.columns()).field("rows", &self.rows()).finish_non_exhaustive()
    }
}

//! The columns of a table as numbers, labels or text.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use super::grid::{Grid, Quoted};
use super::labels::Spellings;
use super::marks::Marks;
use super::number_reader::NumberReader;
use super::numbers::{evidence, is_amount, is_missing};
use super::{Csv, DecimalMark};
use crate::data::unicode::normalized;
use crate::{Error, Result, Tensor};

/// The cells of a file, from [`Csv::read`], without the spaces around them. Accents are composed (Unicode's NFC), and
/// no-break spaces become plain ones.
///
/// Columns are found by name, in any letter case. Only the columns that are asked for are checked, and an error names
/// the file, the line and the column.
pub struct Table {
    path: PathBuf,
    pub(super) grid: Grid,
    pub(super) marks: Marks,
    pub(super) options: Csv,
}

/// A column of labels as class numbers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Labels {
    /// For each row, the place of its label in `classes`, as `i64`.
    pub ids: Tensor,
    /// The labels' text.
    pub classes: Vec<String>,
}

impl Table {
    pub(super) fn new(path: &Path, grid: Grid, options: Csv) -> Self {
        Self { path: path.into(), marks: Marks::new(&grid), grid, options }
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
        let filled = self.cells(self.find(column)?).filter(|cell| !is_missing(cell));
        Ok(2 * filled.clone().filter(|cell| is_amount(cell)).count() > filled.count())
    }

    /// These columns as `f32`, of shape `[rows, columns]`.
    ///
    /// # Errors
    /// If a column is missing, or a cell is no number, could be two different numbers, or is empty without a
    /// [`fill`](Csv::fill).
    pub fn numbers(&self, columns: &[impl AsRef<str>]) -> Result<Tensor> {
        let columns: Vec<_> = columns.iter().map(|name| self.find(name.as_ref())).collect::<Result<_>>()?;
        let mark = self.shown_mark(&columns);
        let mut readers: Vec<_> =
            columns.iter().map(|&column| (NumberReader::new(self, column, mark), self.cells(column))).collect();
        Tensor::from_fill([self.rows(), columns.len()], |values: &mut [f32]| {
            for (row, values) in values.chunks_mut(columns.len().max(1)).enumerate() {
                for (value, (reader, cells)) in values.iter_mut().zip(&mut readers) {
                    let cell = cells.next().expect("every column has a cell in every row");
                    *value = reader.float(cell).map_err(|cause| self.fault(row, reader.column, cause))?;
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
        let mut reader = NumberReader::new(self, column, self.shown_mark(&[column]));
        Tensor::from_fill(self.rows(), |values: &mut [i64]| {
            for (row, (value, cell)) in values.iter_mut().zip(self.cells(column)).enumerate() {
                *value = reader.integer(cell).map_err(|cause| self.fault(row, column, cause))?;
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
        let spellings = Spellings::new(self.cells(column), &self.options);
        let classes = spellings.classes().map_err(|(row, cause)| self.fault(row, column, cause))?;
        self.number_labels(column, &spellings, classes)
    }

    /// A column of labels with given classes, such as those of the file that a model was trained on.
    ///
    /// # Errors
    /// As for [`labels`](Self::labels), and if a label is not among `classes`.
    pub fn labels_among(&self, column: &str, classes: &[impl AsRef<str>]) -> Result<Labels> {
        let column = self.find(column)?;
        let classes = classes.iter().map(|class| class.as_ref().to_owned()).collect();
        self.number_labels(column, &Spellings::new(self.cells(column), &self.options), classes)
    }

    /// A column of free text, such as sentences for a tokenizer.
    ///
    /// # Errors
    /// If the column is missing, or a cell is empty without a [`fill_text`](Csv::fill_text).
    pub fn text(&self, column: &str) -> Result<Vec<&str>> {
        let (column, mut texts) = (self.find(column)?, Vec::with_capacity(self.rows()));
        for (row, cell) in self.cells(column).enumerate() {
            texts.push(self.options.text_of(cell).map_err(|cause| self.fault(row, column, cause))?);
        }
        Ok(texts)
    }

    fn number_labels(&self, column: usize, spellings: &Spellings<'_>, classes: Vec<String>) -> Result<Labels> {
        let id_of = spellings.ids(&classes).map_err(|(row, cause)| self.fault(row, column, cause))?;
        let ids = Tensor::from_fill(self.rows(), |ids: &mut [i64]| {
            ids.iter_mut().zip(self.cells(column)).for_each(|(id, cell)| *id = id_of[cell]);
            Ok(())
        })?;
        Ok(Labels { ids, classes })
    }

    /// The decimal mark of the cells that leave no doubt. Columns that are read together must agree on it.
    fn shown_mark(&self, columns: &[usize]) -> DecimalMark {
        let shown = || columns.iter().find_map(|&column| self.cells(column).find_map(evidence));
        self.options.decimal_mark.or_else(shown).unwrap_or(DecimalMark::Point)
    }

    fn cells(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        self.grid.columns[column].cells()
    }

    /// The place of a column among those that have names.
    fn find(&self, name: &str) -> Result<usize> {
        let plain = |name: &str| normalized(name).split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let columns = &self.grid.columns;
        let mut found: Vec<_> = (0..columns.len()).filter(|&column| columns[column].name == name).collect();
        if found.is_empty() {
            found.extend((0..columns.len()).filter(|&column| plain(&columns[column].name) == plain(name)));
        }
        let (line, shown) = (self.grid.header_line, 40);
        let cause = match found[..] {
            [column] => return Ok(column),
            [a, b, ..] => {
                let [a, b] = [a, b].map(|column| columns[column].position + 1);
                format!("line {line}: columns {a} and {b} are both named {name:?}; rename one")
            }
            [] => {
                let names: Vec<_> =
                    self.columns().into_iter().take(shown).map(|name| Quoted(name).to_string()).collect();
                let (names, more) = (names.join(", "), if self.grid.columns.len() > shown { ", …" } else { "" });
                format!(
                    "line {line}: there is no column {name:?} among {names}{more}; if that line is not the header, set \
                     `header_line`, `column_names` or `delimiter`"
                )
            }
        };
        Err(Error::file(&self.path, cause))
    }

    fn fault(&self, row: usize, column: usize, cause: impl Display) -> Error {
        Error::file(&self.path, self.grid.locate(row, &self.grid.columns[column], cause))
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("columns", &self.columns()).field("rows", &self.rows()).finish_non_exhaustive()
    }
}

//! The values of metrics, on the host.

use std::fmt;

/// Named numbers in the order in which they were set, and perhaps a confusion matrix.
///
/// ```
/// let mut scores = sintered::train::Scores::new();
/// scores.set("loss", 0.25);
/// scores.set("lr", 3e-5);
/// assert_eq!(scores.to_string(), "loss 0.2500  lr 3.000e-5");
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    values: Vec<(String, f64)>,
    pub(super) confusion: Option<ConfusionMatrix>,
}

impl Scores {
    /// Has none.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a score, or replaces the one of that name.
    pub fn set(&mut self, name: impl Into<String>, value: f64) {
        let name = name.into();
        match self.values.iter_mut().find(|(own, _)| *own == name) {
            Some((_, old)) => *old = value,
            None => self.values.push((name, value)),
        }
    }

    /// The score of this name.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find_map(|(own, value)| (own == name).then_some(value))
    }

    /// The names and values.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, f64)> {
        self.values.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// The matrix of a [`Confusion`](super::Confusion) metric, if there was one.
    pub fn confusion(&self) -> Option<&ConfusionMatrix> {
        self.confusion.as_ref()
    }

    /// Takes in `other`, with `prefix` before each name. Its matrix replaces this one's.
    pub fn merge(&mut self, prefix: &str, other: Self) {
        other.values.into_iter().for_each(|(name, value)| self.set(format!("{prefix}{name}"), value));
        self.confusion = other.confusion.or(self.confusion.take());
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, value)) in self.iter().enumerate() {
            write!(f, "{}{name} {}", if index == 0 { "" } else { "  " }, four_digits(value))?;
        }
        Ok(())
    }
}

/// A value to about four digits.
pub(super) fn four_digits(value: f64) -> String {
    if value == 0.0 || (0.01..1e5).contains(&value.abs()) { format!("{value:.4}") } else { format!("{value:.3e}") }
}

/// How many items of each class were taken for each class.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfusionMatrix {
    pub(super) labels: Vec<String>,
    /// A row for each true class.
    pub(super) counts: Vec<u64>,
}

impl ConfusionMatrix {
    /// The name of each class.
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    /// How many items of class `actual` were taken for `predicted`.
    ///
    /// # Panics
    /// This and the other methods panic on a class that there is not.
    #[track_caller]
    pub fn count(&self, actual: usize, predicted: usize) -> u64 {
        let classes = self.labels.len();
        assert!(actual.max(predicted) < classes, "there is no class {} of {classes}", actual.max(predicted));
        self.counts[actual * classes + predicted]
    }

    /// The share of the items taken for `class` that are of it, or 0 if there are none.
    #[track_caller]
    pub fn precision(&self, class: usize) -> f64 {
        self.count(class, class) as f64 / self.predicted(class).max(1) as f64
    }

    /// The share of the items of `class` that were taken for it, or 0 if there are none.
    #[track_caller]
    pub fn recall(&self, class: usize) -> f64 {
        self.count(class, class) as f64 / self.actual(class).max(1) as f64
    }

    /// The harmonic mean of precision and recall.
    #[track_caller]
    pub fn f1(&self, class: usize) -> f64 {
        2.0 * self.count(class, class) as f64 / (self.actual(class) + self.predicted(class)).max(1) as f64
    }

    pub(super) fn actual(&self, class: usize) -> u64 {
        (0..self.labels.len()).map(|other| self.count(class, other)).sum()
    }

    pub(super) fn predicted(&self, class: usize) -> u64 {
        (0..self.labels.len()).map(|other| self.count(other, class)).sum()
    }
}

//! Metrics of classifiers.

use super::{ConfusionMatrix, Metric, Scores};
use crate::{CrossEntropyLoss, DType, Reduction, Tensor};

/// The most classes of a [`Confusion`]. Its matrix is added to at every step, and drawn in the report.
const MAX_CLASSES: usize = 2000;

/// A batch's items in one form, whatever the shapes of the outputs and the targets.
struct Items {
    /// `[items, classes]`.
    logits: Tensor,
    /// Each item's true class, with 0 for one that is left out.
    classes: Tensor,
    /// Whether each item counts, which one with a negative target does not.
    counted: Tensor,
}

fn items(metric: &str, outputs: &Tensor, targets: &Tensor) -> Items {
    let count = targets.numel();
    let (logits, classes) = if outputs.numel() == count {
        let logit = outputs.flatten();
        let classes = if targets.dtype().is_float() { targets.gt(0.5) } else { targets.clone() };
        (Tensor::stack(&[logit.zeros_like(), logit], 1), classes)
    } else {
        let fits = targets.dtype().is_integer()
            && outputs.shape().split_last().is_some_and(|(_, rest)| rest == targets.shape());
        assert!(
            fits,
            "{metric}: {outputs:?} are not logits, with the classes last, for the integer targets {targets:?}"
        );
        (outputs.reshape((count, outputs.size(-1))), targets.clone())
    };
    let classes = classes.cast(DType::I64).flatten();
    Items { logits, classes: classes.maximum(0), counted: classes.ge(0) }
}

fn count(flags: &Tensor) -> Tensor {
    flags.cast(DType::F32).sum()
}

/// The share of the items whose class has the highest output.
///
/// Here and in the other metrics of classes, outputs are `[.., classes]` and targets `[..]` integers, and an item with
/// a negative target is left out. One output for each target is a binary logit, which means class 1 if it is above 0;
/// its target may be a float, which means class 1 if it is above 0.5.
#[derive(Clone, Copy, Debug)]
pub struct Accuracy {
    top: usize,
}

impl Accuracy {
    /// Scores `accuracy`. Among equal outputs the first counts as the highest.
    pub fn new() -> Self {
        Self { top: 1 }
    }

    /// Counts an item as right if its class is among the `k` highest, and scores `top5_accuracy` or the like.
    ///
    /// # Panics
    /// If `k` is 0.
    #[track_caller]
    pub fn top(k: usize) -> Self {
        assert!(k > 0, "Accuracy::top: k must be at least 1");
        Self { top: k }
    }
}

impl Default for Accuracy {
    fn default() -> Self {
        Self::new()
    }
}

impl Metric for Accuracy {
    fn sum_count(&self) -> usize {
        2
    }

    fn sums(&self, outputs: &Tensor, targets: &Tensor) -> Tensor {
        let Items { logits, classes, counted } = items("Accuracy", outputs, targets);
        let right = if self.top == 1 {
            logits.argmax(1).eq(&classes)
        } else {
            logits.topk(self.top.min(logits.size(1)), 1).1.eq(classes.unsqueeze(1)).any_axis(1)
        };
        Tensor::stack(&[count(&right.logical_and(&counted)), count(&counted)], 0)
    }

    fn score(&self, sums: &[f64], scores: &mut Scores) {
        let name = if self.top == 1 { "accuracy".to_owned() } else { format!("top{}_accuracy", self.top) };
        scores.set(name, sums[0] / sums[1]);
    }
}

/// `e` to the mean cross-entropy of all tokens, as `perplexity`. It takes what [`Accuracy`] does.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Perplexity;

impl Perplexity {
    /// Any smoothing or weighting in the training loss has no part in it.
    pub fn new() -> Self {
        Self
    }
}

impl Metric for Perplexity {
    fn sum_count(&self) -> usize {
        2
    }

    fn sums(&self, outputs: &Tensor, targets: &Tensor) -> Tensor {
        let Items { logits, classes, counted } = items("Perplexity", outputs, targets);
        let losses = CrossEntropyLoss::new().reduction(Reduction::None).forward(&logits, &classes).cast(DType::F32);
        Tensor::stack(&[counted.where_cond(losses, 0.0).sum(), count(&counted)], 0)
    }

    fn score(&self, sums: &[f64], scores: &mut Scores) {
        scores.set("perplexity", (sums[0] / sums[1]).exp());
    }
}

/// The [`ConfusionMatrix`], and `precision`, `recall` and `f1`. It takes what [`Accuracy`] does.
///
/// Each score is the plain mean over the classes that occur as a target or a prediction, as scikit-learn's `macro`
/// average. The matrix has those of single classes.
#[derive(Clone, Debug)]
pub struct Confusion {
    labels: Vec<String>,
}

impl Confusion {
    /// For classes of these names, such as `0..10`.
    ///
    /// # Panics
    /// Unless there are 2 to 2000.
    #[track_caller]
    pub fn new(labels: impl IntoIterator<Item = impl ToString>) -> Self {
        let labels: Vec<_> = labels.into_iter().take(MAX_CLASSES + 1).map(|label| label.to_string()).collect();
        assert!((2..=MAX_CLASSES).contains(&labels.len()), "Confusion: there must be 2 to {MAX_CLASSES} classes");
        Self { labels }
    }
}

impl Metric for Confusion {
    fn sum_count(&self) -> usize {
        self.labels.len().pow(2)
    }

    fn sums(&self, outputs: &Tensor, targets: &Tensor) -> Tensor {
        let Items { logits, classes, counted } = items("Confusion", outputs, targets);
        let size = self.labels.len();
        assert!(logits.size(1) == size, "Confusion: there are {size} labels, but {} classes", logits.size(1));
        let (cells, ones) = (classes * size as i64 + logits.argmax(1), counted.cast(DType::F32));
        ones.new_zeros([size * size]).index_add(0, &cells, &ones)
    }

    fn score(&self, sums: &[f64], scores: &mut Scores) {
        let matrix =
            ConfusionMatrix { labels: self.labels.clone(), counts: sums.iter().map(|&sum| sum as u64).collect() };
        let seen: Vec<_> =
            (0..self.labels.len()).filter(|&class| matrix.actual(class) + matrix.predicted(class) > 0).collect();
        let mean = |of: fn(&ConfusionMatrix, usize) -> f64| {
            seen.iter().map(|&class| of(&matrix, class)).sum::<f64>() / seen.len() as f64
        };
        scores.set("precision", mean(ConfusionMatrix::precision));
        scores.set("recall", mean(ConfusionMatrix::recall));
        scores.set("f1", mean(ConfusionMatrix::f1));
        scores.confusion = Some(matrix);
    }
}

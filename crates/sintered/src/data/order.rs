//! Which items an epoch has, how they are cut into batches, and how a batch is shared out.

use std::ops::Range;

use sintered_core::internal::require;

use crate::{Generator, Result};

/// Cuts an epoch into batches in a way of your own, for [`DataLoader::order`](super::DataLoader::order). Any closure of
/// the same form is one.
///
/// ```
/// use sintered::prelude::*;
///
/// let data = TensorDataset::new(Tensor::zeros([5]), Tensor::arange(5))?;
/// let even_then_odd = |items: Vec<usize>, _batch_size: usize, _: &Generator| {
///     let (even, odd) = items.into_iter().partition(|item| item % 2 == 0);
///     vec![even, odd]
/// };
/// let loader = DataLoader::new(data, 3).order(even_then_odd);
/// assert_eq!(loader.iter().next().unwrap()?.targets.to_vec::<i64>(), [0, 2, 4]);
/// # Ok::<(), sintered::Error>(())
/// ```
pub trait BatchOrder: Send + Sync {
    /// The indices of each batch, given those of the epoch after any shuffling or weighted drawing.
    ///
    /// The result must depend on the arguments alone, or a resumed run would differ. Batches may have any size. The
    /// loader leaves out empty ones and, with `drop_last`, all that are smaller than `batch_size`.
    fn batches(&self, items: Vec<usize>, batch_size: usize, generator: &Generator) -> Vec<Vec<usize>>;
}

impl<F: Fn(Vec<usize>, usize, &Generator) -> Vec<Vec<usize>> + Send + Sync> BatchOrder for F {
    fn batches(&self, items: Vec<usize>, batch_size: usize, generator: &Generator) -> Vec<Vec<usize>> {
        self(items, batch_size, generator)
    }
}

/// The running sum of the items' weights.
pub(super) struct Weights(Vec<f64>);

impl Weights {
    pub fn new(weights: impl IntoIterator<Item = f64>, items: usize) -> Result<Self> {
        const OP: &str = "DataLoader::weighted";
        let (mut sums, mut total) = (Vec::with_capacity(items), 0.0);
        for (item, weight) in weights.into_iter().enumerate() {
            require!(item < items, OP, "there are more weights than the {items} items");
            require!(weight >= 0.0 && weight.is_finite(), OP, "weight {item} is {weight}, not finite and at least 0");
            total += weight;
            sums.push(total);
        }
        require!(sums.len() == items, OP, "there are {} weights for {items} items", sums.len());
        require!(total.is_normal(), OP, "the weights add up to {total}, so nothing can be drawn");
        Ok(Self(sums))
    }

    pub fn draw(&self, count: usize, generator: &Generator) -> Vec<usize> {
        let total = self.0[self.0.len() - 1];
        let draw = |_| {
            let point = (generator.uniform() * total).min(total.next_down());
            self.0.partition_point(|&sum| sum <= point)
        };
        (0..count).map(draw).collect()
    }
}

/// The items of an epoch in their order, and where each batch lies in it.
pub(super) struct Cuts {
    /// `None` if each item is at its own place.
    items: Option<Vec<usize>>,
    bounds: Bounds,
}

enum Bounds {
    Even {
        size: usize,
        end: usize,
    },
    /// The start of each batch, and the end of the last.
    Listed(Vec<usize>),
}

impl Cuts {
    pub fn even(items: Option<Vec<usize>>, count: usize, size: usize, drop_last: bool) -> Self {
        Self { items, bounds: Bounds::Even { size, end: if drop_last { count - count % size } else { count } } }
    }

    /// Those of `batches` that have at least `least` of the `count` items.
    pub fn listed(batches: Vec<Vec<usize>>, count: usize, least: usize) -> Self {
        let (mut items, mut bounds) = (Vec::new(), vec![0]);
        for batch in batches.into_iter().filter(|batch| batch.len() >= least) {
            items.extend(batch);
            bounds.push(items.len());
        }
        if let Some(item) = items.iter().find(|&&item| item >= count) {
            panic!("DataLoader: the batch order gave item {item}, but there are {count}");
        }
        Self { items: Some(items), bounds: Bounds::Listed(bounds) }
    }

    pub fn len(&self) -> usize {
        match &self.bounds {
            Bounds::Even { size, end } => end.div_ceil(*size),
            Bounds::Listed(bounds) => bounds.len() - 1,
        }
    }

    pub fn places(&self, batch: usize) -> Range<usize> {
        match self.bounds {
            Bounds::Even { size, end } => batch * size..end.min((batch * size).saturating_add(size)),
            Bounds::Listed(ref bounds) => bounds[batch]..bounds[batch + 1],
        }
    }

    pub fn item(&self, place: usize) -> usize {
        self.items.as_ref().map_or(place, |items| items[place])
    }
}

/// Part `index` of `whole`, cut into `count` parts whose lengths differ by at most one. The longer ones come first.
pub(super) fn share(whole: Range<usize>, index: usize, count: usize) -> Range<usize> {
    let start = |index: usize| whole.start + whole.len() / count * index + index.min(whole.len() % count);
    start(index)..start(index + 1)
}

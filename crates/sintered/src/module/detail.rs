//! What a walk over state can see besides state. Checkpoints use it to tell one run from another.

use std::collections::BTreeMap;
use std::fmt::Debug;

use crate::container::Flat;

/// Something that is not saved, but says what the saved state means.
#[derive(Clone, Copy)]
pub(crate) enum Detail<'a> {
    /// A plain number, `bool` or set of options, such as a dropout's probability.
    Setting(&'a dyn Debug),
    /// Which of the library's layers this is, by its public name.
    Kind(&'static str),
    /// Which variant a derived enum holds, of `all` that it has.
    Variant { held: &'static str, all: &'static [&'static str] },
    /// A loader's data. The order of the items matters unless they are only scored.
    Data { source: &'a dyn BatchSource, order_matters: bool },
    /// The buffers under this name are sums of scores, which need not be finite.
    Scores,
}

/// The data behind a loader, read apart from the loader's seed, shard and position.
pub(crate) trait BatchSource {
    /// How many items there are, if that is known ahead.
    fn items(&self) -> Option<usize>;

    /// The batch size to take a sample with.
    fn sample_batch_size(&self) -> usize;

    /// Whether batches cost no more than a copy, so that a sample may be large.
    fn is_in_memory(&self) -> bool;

    /// Batches in a fixed order and with fixed randomness, from number `first` on. One that fails is `None`.
    fn sample(&self, batch_size: usize, first: usize) -> Box<dyn Iterator<Item = Option<Flat>> + '_>;

    /// The loader's settings that decide which items share a batch, by name.
    fn order(&self) -> BTreeMap<String, String>;
}

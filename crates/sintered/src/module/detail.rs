//! What a visitor can see besides state: the settings by which a checkpoint tells one training run from another.

use std::any::Any;
use std::fmt::Debug;

/// A fact that is not state, but that decides what the saved state means.
#[derive(Clone, Copy)]
pub(crate) enum Detail<'a> {
    /// A plain number, `bool` or set of options, such as a dropout's probability.
    Setting(&'a dyn Debug),
    /// Which of the library's layers this is, by its public name.
    Kind(&'static str),
    /// Which variant a derived enum holds, of `all` that it has.
    Variant { held: &'static str, all: &'static [&'static str] },
    /// The data that a loader reads. Its type is defined in a higher module, so the reader has to downcast it.
    Data(&'a dyn Any),
    /// The buffers under this name accumulate metrics, and so are allowed to be NaN or infinite.
    Scores,
}

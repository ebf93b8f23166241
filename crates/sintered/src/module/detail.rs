//! What a walk over state can see besides state. Checkpoints use it to tell one run from another.

use std::any::Any;
use std::fmt::Debug;

/// Something that is not saved, but says what the saved state means.
#[derive(Clone, Copy)]
pub(crate) enum Detail<'a> {
    /// A plain number, `bool` or set of options, such as a dropout's probability.
    Setting(&'a dyn Debug),
    /// Which of the library's layers this is, by its public name.
    Kind(&'static str),
    /// Which variant a derived enum holds, of `all` that it has.
    Variant { held: &'static str, all: &'static [&'static str] },
    /// The data that a loader reads. Its type belongs to a module above this one, so whoever wants it downcasts.
    Data(&'a dyn Any),
    /// The buffers under this name are sums of scores, which need not be finite.
    Scores,
}

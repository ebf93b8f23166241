//! Separate holders of state, gathered under names.

use std::fmt;

use crate::Stateful;
use crate::module::Visitor;

/// Borrows the parts of a run and names each, so that they are saved as one [`Stateful`] value.
///
/// ```
/// use sintered::prelude::*;
///
/// let (model, blend) = (Linear::new(2, 1), Hyper::new(0.5));
/// let state = RunState::new().with("model", &model).with("blend", &blend);
/// assert!(state.state_dict().keys().eq(["blend", "model.bias", "model.weight"]));
/// ```
#[derive(Clone, Default)]
pub struct RunState<'a>(Vec<(String, &'a dyn Stateful)>);

impl<'a> RunState<'a> {
    /// Has no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a part: a model, an optimiser, a schedule, a loader, a generator or state of your own.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, part: &'a dyn Stateful) -> Self {
        self.0.push((name.into(), part));
        self
    }

    /// Each part with its name.
    pub(super) fn parts(&self) -> impl Iterator<Item = (&str, &'a dyn Stateful)> {
        self.0.iter().map(|(name, part)| (name.as_str(), *part))
    }
}

impl Stateful for RunState<'_> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        self.0.iter().for_each(|(name, part)| visitor.child(name, *part));
    }
}

impl fmt::Debug for RunState<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

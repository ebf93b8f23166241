//! Where a model came from and what it is for, which an adapter's files must say of the model under it.

use sintered::module::{Copier, Entry, Visitor};
use sintered::prelude::*;

/// A field of a pretrained model that holds no state, and that a walk over the model finds.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    /// The folder or the name, as it was given.
    pub name: String,
    pub revision: Option<String>,
    pub task: Task,
    /// The modules whose weights are not in the source, such as a new head.
    pub new_modules: Vec<&'static str>,
    /// Whether files hold the matrix of this name transposed.
    pub is_transposed: fn(&str) -> bool,
    /// What files call each module that has parameters, if they have other names for them.
    pub file_name: Option<fn(&str) -> String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    LanguageModel,
    Features,
    TextClassification,
    ImageClassification,
}

impl Origin {
    /// That of `model` itself. A user's module has none, even if a part of it has.
    pub fn of(model: &impl Module) -> Option<Self> {
        let mut origin = None;
        Visitor::walk(model, |name, entry| {
            if let ("", Entry::Layer(part)) = (name, entry) {
                origin = origin.take().or_else(|| part.downcast_ref().cloned());
            }
        });
        origin
    }
}

impl Stateful for Origin {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        visitor.meet(Entry::Layer(self));
    }

    fn copy_state(&self, _: &mut Copier) -> Self {
        self.clone()
    }
}

//! Where a model came from and what it is for. An adapter's files have to record that about their base model.

use sintered::module::{Copier, Entry, Visitor};
use sintered::prelude::*;

/// A field of each pretrained model. It holds no state, but a visitor can find it, so LoRA works with any `Module`.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    /// The folder or the name, as it was given.
    pub name: String,
    pub revision: Option<String>,
    pub task: ModelTask,
    /// The modules whose weights are not in the source, such as a new head.
    pub new_modules: Vec<&'static str>,
    /// Whether files hold the matrix of this name transposed.
    pub is_transposed: fn(&str) -> bool,
    /// Translates a module's name to the one that files use, if they use other names.
    pub file_name: Option<fn(&str) -> String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ModelTask {
    LanguageModel,
    Features,
    TextClassification,
    ImageClassification,
}

impl Origin {
    /// The origin of `model` itself. A user's own module has none, even if a part of it has one.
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

//! Loading weights into a model: matching the file's names to the model's, and saying why if they do not fit.

use super::{Weights, fastnn_names};
use crate::io::stored_tensor::NamingScheme;
use crate::io::version;
use crate::module::{LeftOut, LoadOptions, SavedState, ShapesByName};
use crate::{Error, Result, Stateful};

/// The metadata key that marks a checkpoint of a whole training run.
const CHECKPOINT_KEY: &str = "sintered_checkpoint";
/// How many of the things that were passed over an error mentions.
const MAX_PASSED_OVER_HINTS: usize = 3;

impl Weights {
    /// Loads everything into `state`, by the rules of [`load`](crate::load).
    ///
    /// # Errors
    /// As for `load`. After an error `state` is as it was.
    #[track_caller]
    pub fn load_into(&self, state: &(impl Stateful + ?Sized)) -> Result<()> {
        self.load(&SavedState::of(state), false).map(drop)
    }

    /// Loads the tensors that fit `state`, leaves the rest of it as it is, and says what was left out.
    ///
    /// # Errors
    /// If a tensor cannot be read, or nothing at all fits. After an error `state` is as it was.
    #[track_caller]
    pub fn load_partly_into(&self, state: &(impl Stateful + ?Sized)) -> Result<LeftOut> {
        self.load(&SavedState::of(state), true)
    }

    fn load(&self, state: &SavedState, partial: bool) -> Result<LeftOut> {
        version::check(&self.metadata).map_err(|cause| Error::file(&self.path, cause))?;
        let wanted = state.shapes();
        let adapted = match &self.naming {
            NamingScheme::Plain => self,
            NamingScheme::Nested(inner_dicts) => &self.clone().within_matching_dict(&wanted, inner_dicts),
            NamingScheme::Fastnn => &fastnn_names::adapt(self.clone(), &wanted),
        };
        adapted.check_builder_errors()?;
        let refuse = |misfits: String| Error::file(&self.path, adapted.with_hints(misfits, &wanted));
        state.load(&adapted.tensors, LoadOptions { partial, keep_dtype: self.keep_dtype }, refuse)
    }

    /// Whether some name in `wanted` is here with `prefix` before it.
    fn has_any_of(&self, wanted: &ShapesByName<'_>, prefix: &str) -> bool {
        wanted.keys().any(|name| self.shape(&format!("{prefix}{name}")).is_some())
    }

    /// Narrows a PyTorch training checkpoint to the one inner dict that has the model's names.
    fn within_matching_dict(mut self, wanted: &ShapesByName<'_>, inner_dicts: &[String]) -> Self {
        if self.has_any_of(wanted, "") {
            return self;
        }
        let mut matching = Vec::new();
        for dict in inner_dicts {
            let prefix = format!("{dict}.");
            if self.has_any_of(wanted, &prefix) {
                matching.push(prefix);
            }
        }
        match &matching[..] {
            [] => self,
            [only] => self.within(only),
            several => {
                let ambiguity = format!("each of {several:?} has the model's names; choose with `Weights::within`");
                self.builder_errors.push(ambiguity);
                self
            }
        }
    }

    /// The message for tensors that do not fit, which `misfits` lists, with the likely causes.
    fn with_hints(&self, misfits: String, wanted: &ShapesByName<'_>) -> String {
        let mut message = misfits;
        if let Some(prefix) = self.unwanted_prefix(wanted) {
            if self.metadata.contains_key(CHECKPOINT_KEY) {
                return "it is a whole run; load a part with `Checkpoint::read(..)?.load(\"model\", ..)`".to_owned();
            }
            message += &format!("\nthe file's names start with {prefix:?}; `Weights::within` takes that off");
        }
        for name in self.passed_over_suspects(wanted) {
            message += &format!("\n{}", self.why_absent(name));
        }
        message
    }

    /// The prefix that keeps all the file's names from matching, if one does. Wrappers such as PyTorch's `DataParallel`
    /// add one. It is looked for before the model's longest name, which is the least likely to match by chance.
    fn unwanted_prefix(&self, wanted: &ShapesByName<'_>) -> Option<&str> {
        if self.has_any_of(wanted, "") {
            return None;
        }
        let longest = *wanted.keys().max_by_key(|name| name.len())?;
        for name in self.names() {
            if let Some(prefix) = name.strip_suffix(longest)
                && prefix.ends_with('.')
            {
                return Some(prefix);
            }
        }
        None
    }

    /// A few of the things that were passed over, since what the model lacks may be one of those or inside one. Those
    /// that end in one of the model's names come first.
    fn passed_over_suspects(&self, wanted: &ShapesByName<'_>) -> Vec<&str> {
        let (mut suspects, mut others) = (Vec::new(), Vec::new());
        for name in self.passed_over.keys() {
            let is_wanted = wanted.keys().any(|&wanted| name.ends_with(wanted));
            if is_wanted { suspects.push(name.as_str()) } else { others.push(name.as_str()) }
        }
        suspects.append(&mut others);
        suspects.truncate(MAX_PASSED_OVER_HINTS);
        suspects
    }
}

//! The walk over named state, which builds dotted names as it descends.

use std::any::Any;
use std::fmt::{self, Display, Write};

use super::{Detail, Stateful};
use crate::{Buffer, Generator, Hyper, Mode, Param};

/// One piece of state, met on a [walk](Visitor::walk).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Entry<'a> {
    /// A trainable tensor.
    Param(&'a Param),
    /// A tensor that is not trained.
    Buffer(&'a Buffer),
    /// A number that can change.
    Hyper(&'a Hyper),
    /// A stream of random numbers.
    Generator(&'a Generator),
    /// A layer's choice between training and evaluation.
    Mode(&'a Mode),
    /// A layer that can be changed in place, met before its parts. A [`Linear`](crate::nn::Linear) is one.
    Layer(&'a dyn Any),
}

/// A walk in progress over something [`Stateful`].
pub struct Visitor<'a> {
    name: String,
    action: &'a mut dyn FnMut(&str, Entry<'_>),
    on_detail: &'a mut dyn FnMut(&str, Detail<'_>),
}

impl Visitor<'_> {
    /// Calls `action` with the dotted name of every piece of state in `root`. What is shared is met once for each name.
    pub fn walk<T: Stateful + ?Sized>(root: &T, mut action: impl FnMut(&str, Entry<'_>)) {
        root.visit_state(&mut Visitor { name: String::new(), action: &mut action, on_detail: &mut |_, _| {} });
    }

    /// As [`walk`](Self::walk), for the details in `root` and not its state.
    pub(crate) fn details(root: &dyn Stateful, mut action: impl FnMut(&str, Detail<'_>)) {
        root.visit_state(&mut Visitor { name: String::new(), action: &mut |_, _| {}, on_detail: &mut action });
    }

    /// Walks `part` under `name`. An empty name adds nothing to the names inside.
    pub fn child<T: Stateful + ?Sized>(&mut self, name: impl Display, part: &T) {
        let parent = self.descend(&name);
        part.visit_state(self);
        self.name.truncate(parent);
    }

    /// Adds to the name, and gives the length that it had.
    fn descend(&mut self, name: &dyn Display) -> usize {
        let parent = self.name.len();
        if parent > 0 {
            self.name.push('.');
        }
        let start = self.name.len();
        write!(self.name, "{name}").expect("a name can be formatted");
        if self.name.len() == start {
            self.name.truncate(parent);
        }
        parent
    }

    #[doc(hidden)]
    pub fn meet(&mut self, entry: Entry<'_>) {
        (self.action)(&self.name, entry);
    }

    #[doc(hidden)]
    pub fn show_variant(&mut self, held: &'static str, all: &'static [&'static str]) {
        self.show(Detail::Variant { held, all });
    }

    pub(crate) fn show_kind(&mut self, kind: &'static str) {
        self.show(Detail::Kind(kind));
    }

    pub(crate) fn show(&mut self, detail: Detail<'_>) {
        (self.on_detail)(&self.name, detail);
    }
}

impl fmt::Debug for Visitor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Visitor").field("name", &self.name).finish_non_exhaustive()
    }
}

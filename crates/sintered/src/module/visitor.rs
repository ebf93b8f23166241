//! The visitor that walks over a module's state, and builds each dotted name as it descends.

use std::any::Any;
use std::fmt::{self, Display, Write};

use super::{Detail, Stateful};
use crate::{Buffer, Generator, Hyper, Mode, Param};

/// One piece of state that a [walk](Visitor::walk) has found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Entry<'a> {
    /// A trainable tensor.
    Param(&'a Param),
    /// A tensor that is not trained.
    Buffer(&'a Buffer),
    /// A hyperparameter that can change, such as a learning rate.
    Hyper(&'a Hyper),
    /// A random number generator.
    Generator(&'a Generator),
    /// Whether a layer is in training or evaluation mode.
    Mode(&'a Mode),
    /// A layer that can be changed in place, such as a `Linear`. It is visited before its parts.
    Layer(&'a dyn Any),
}

/// A walk in progress over something [`Stateful`].
pub struct Visitor<'a> {
    name: String,
    action: &'a mut dyn FnMut(&str, Entry<'_>),
    on_detail: &'a mut dyn FnMut(&str, Detail<'_>),
}

/// The [`Stateful::visit_state`] of some value. A function that takes one is compiled once, and not for each type of
/// module.
pub(super) type VisitFn<'a> = &'a dyn Fn(&mut Visitor<'_>);

pub(super) fn visit_fn<T: Stateful + ?Sized>(root: &T) -> impl Fn(&mut Visitor<'_>) {
    |visitor| root.visit_state(visitor)
}

/// As [`Visitor::walk`].
pub(super) fn walk(root: VisitFn<'_>, action: &mut dyn FnMut(&str, Entry<'_>)) {
    root(&mut Visitor { name: String::new(), action, on_detail: &mut |_, _| {} });
}

impl Visitor<'_> {
    /// Calls `action` with every piece of state in `root`, and its dotted name. Shared state, such as a tied weight, is
    /// visited once for each of its names.
    pub fn walk<T: Stateful + ?Sized>(root: &T, mut action: impl FnMut(&str, Entry<'_>)) {
        walk(&visit_fn(root), &mut action);
    }

    /// As [`walk`](Self::walk), but it visits each [`Detail`] in `root` instead of its state.
    pub(crate) fn details(root: &dyn Stateful, mut action: impl FnMut(&str, Detail<'_>)) {
        root.visit_state(&mut Visitor { name: String::new(), action: &mut |_, _| {}, on_detail: &mut action });
    }

    /// Visits `part` under `name`. An empty name adds nothing to the names of the state inside.
    pub fn child<T: Stateful + ?Sized>(&mut self, name: impl Display, part: &T) {
        let parent = self.descend(&name);
        part.visit_state(self);
        self.ascend(parent);
    }

    /// Appends `name` to the current name, and returns the length that that had before.
    #[inline(never)]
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

    /// Goes back to the name that was current before a [`descend`](Self::descend).
    #[inline(never)]
    fn ascend(&mut self, parent: usize) {
        self.name.truncate(parent);
    }

    /// Reports `entry` under the current name.
    #[doc(hidden)]
    #[inline(never)]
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

    #[inline(never)]
    pub(crate) fn show(&mut self, detail: Detail<'_>) {
        (self.on_detail)(&self.name, detail);
    }
}

impl fmt::Debug for Visitor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Visitor").field("name", &self.name).finish_non_exhaustive()
    }
}

//! Finds the line of the caller's program that each op belongs to.
//!
//! Every op that can panic already knows its caller's line, but only at its end, in `or_panic`. That calls
//! [`note_line`], which gives the line to all the kernels that ran, and all the values that were traced, since the last
//! such call. In a backward pass, [`note_derivative_of`] does the same with the line of the forward op.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::LazyLock;

use crate::context::{ThreadContext, set_during};
use crate::trace;

/// A [`LineHistory`] forgets what is older than this many lines.
const MAX_HISTORY: usize = 1 << 20;

pub(crate) type Line = &'static Location<'static>;

/// The part of a kernel's time that belongs to one line.
#[derive(Clone, Copy)]
pub(crate) struct LineShare {
    pub line: Line,
    pub fraction: f64,
}

impl LineShare {
    /// Columns do not count.
    pub fn is_on(&self, line: Line) -> bool {
        self.line.line() == line.line() && self.line.file() == line.file()
    }
}

/// The lines that made the recent nodes of the autograd graph.
pub(crate) struct LineHistory {
    /// Nodes with lower ids are older than the history.
    first_id: u64,
    /// Each line made the nodes below this id that no earlier one did.
    ends: VecDeque<(u64, Line)>,
}

impl LineHistory {
    pub fn new() -> Self {
        Self { first_id: trace::next_id(), ends: VecDeque::new() }
    }

    pub fn push(&mut self, line: Line) {
        self.ends.pop_back_if(|(_, last)| std::ptr::eq(*last, line));
        self.ends.push_back((trace::next_id(), line));
        if self.ends.len() > MAX_HISTORY
            && let Some((end, _)) = self.ends.pop_front()
        {
            self.first_id = end;
        }
    }

    fn line_of(&self, node: u64) -> Option<Line> {
        let (_, line) = self.ends.get(self.ends.partition_point(|&(end, _)| end < node))?;
        (node > self.first_id).then_some(line)
    }
}

/// Gives the ops since the last noted line to `line`, unless that is inside a larger op, whose own line will follow.
#[inline(never)]
pub(crate) fn note_line(line: Line) {
    note(|_| Some(line).filter(|line| !is_inside_an_op(line)));
}

/// Gives all the ops of `f` to the caller's line. A function needs this where it applies ops in a closure, which does
/// not know that line.
#[track_caller]
pub fn as_one_op(f: &dyn Fn()) {
    ThreadContext::with(|context| set_during(&context.is_inside_op, true, f));
    note_line(Location::caller());
}

/// Gives the ops since the last noted line to the line that made this node of the autograd graph.
pub(crate) fn note_derivative_of(node: u64) {
    note(|history| history.line_of(node));
}

#[inline]
fn note(find_line: impl Fn(&LineHistory) -> Option<Line>) {
    ThreadContext::with(|context| {
        context.trace.unless_borrowed(|trace| find_line(&trace.line_history).map(|line| trace.end_line(line)));
        context.profiler.unless_borrowed(|profiler| find_line(&profiler.history).map(|line| profiler.end_line(line)));
    });
}

/// Whether the line is within [`as_one_op`], in this crate, in the crate of the built-in layers, or in the standard
/// library, as when an op is passed to `Iterator::map`.
fn is_inside_an_op(line: Line) -> bool {
    // The two crates lie side by side, in a repository and in cargo's registry.
    static SOURCES: LazyLock<[String; 3]> = LazyLock::new(|| {
        let this_crate = &file!()[..file!().len() - "profile/lines.rs".len()];
        let layers = this_crate.rsplit_once("-core").map_or(this_crate.into(), |(name, rest)| format!("{name}{rest}"));
        [this_crate.into(), layers, "/rustc/".into()]
    });
    let is_in_scope = ThreadContext::with(|context| context.is_inside_op.get());
    is_in_scope || SOURCES.iter().any(|source| line.file().starts_with(source))
}

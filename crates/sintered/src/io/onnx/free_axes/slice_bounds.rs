//! Finding constant bounds for a slice whose start and end differ between traces.
//!
//! ONNX's `Slice` follows Python's rules: a negative bound counts from the end, and both are clamped to the axis. So
//! `..8` and `-3..` need no arithmetic on sizes, although the traces show them as `0..min(size, 8)` and
//! `size - 3..size`.

use crate::io::onnx::graph::{OnnxGraph, SliceParameters};

/// A start and an end by Python's rules.
#[derive(Clone, Copy)]
pub(super) struct SliceBounds {
    pub start: i64,
    pub end: i64,
}

/// What one trace's slice takes: `len` entries from `start`, `step` apart, of an axis of `axis_size`.
pub(super) struct TracedSlice {
    start: i64,
    len: i64,
    step: i64,
    pub axis_size: i64,
}

impl TracedSlice {
    /// That of the `Slice` node at `index`. `None` if the shape of what it slices is not known.
    pub fn of(graph: &OnnxGraph, index: usize) -> Option<Self> {
        let node = &graph.nodes[index];
        let SliceParameters { start, end, axis, step } = SliceParameters::of(node);
        let axis_size = graph.shape_of(&node.inputs[0])?[axis] as i64;
        Some(Self { start: start as i64, len: ((end - start) / step) as i64, step: step as i64, axis_size })
    }

    /// Just beyond the last entry.
    fn end(&self) -> i64 {
        self.start + (self.len - 1) * self.step + 1
    }

    fn is_given_by(&self, bounds: SliceBounds) -> bool {
        let resolve = |bound: i64| (if bound < 0 { bound + self.axis_size } else { bound }).clamp(0, self.axis_size);
        let (start, end) = (resolve(bounds.start), resolve(bounds.end));
        let len = ((end - start).max(0) + self.step - 1) / self.step;
        len == self.len && (len == 0 || start == self.start)
    }
}

/// One pair of bounds that gives all of `slices`, if there is one.
pub(super) fn constant_bounds(slices: &[TracedSlice]) -> Option<SliceBounds> {
    // Each bound may count from the front or from the back. In some traces a short axis clamps it, or a step rounds it,
    // so each guess is the extreme over all traces. The guesses are checked afterwards.
    let mut from_front = SliceBounds { start: i64::MIN, end: i64::MIN };
    let mut from_back = SliceBounds { start: i64::MAX, end: i64::MIN };
    let mut takes_anything = false;
    for slice in slices {
        if slice.len > 0 {
            takes_anything = true;
            from_front.start = from_front.start.max(slice.start);
            from_front.end = from_front.end.max(slice.end());
            from_back.start = from_back.start.min(slice.start - slice.axis_size);
            from_back.end = from_back.end.max(slice.end() - slice.axis_size);
        }
    }
    if !takes_anything {
        return None;
    }
    // No negative number stands for the very end.
    if from_back.end == 0 {
        from_back.end = i64::MAX;
    }
    for &start in &[from_front.start, from_back.start] {
        for &end in &[from_back.end, from_front.end] {
            let bounds = SliceBounds { start, end };
            if slices.iter().all(|slice| slice.is_given_by(bounds)) {
                return Some(bounds);
            }
        }
    }
    None
}

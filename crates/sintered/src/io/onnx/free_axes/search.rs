//! Choosing the points at which the function is traced, and finding the range of sizes that it takes.

use super::axis::SizeRange;
use super::merge::MergedGraph;
use super::traces::TraceSet;
use crate::Result;
use crate::io::onnx::panics::{OnPanic, catch_silently};

/// A sweep tries every size from 1 up, until its traces have `DENSE_SWEEP_NODES` nodes in all. The last of those sizes
/// is kept within `DENSE_SWEEP_END`.
const DENSE_SWEEP_NODES: usize = 16_384;
const DENSE_SWEEP_END: SizeRange = SizeRange { least: 64, most: 1024 };
/// A size that is long beside most examples, yet whose powers leave a tensor within the limit on elements.
const LONG_SIZE: usize = 1025;

/// Traces every combination of each axis's first two sizes, from which `size_expr` interpolates a polynomial, and then
/// each axis's third size. Bit `i` of a combination's index chooses the size of axis `i`.
pub(super) fn trace_first_sizes(traces: &mut TraceSet<'_>) -> Result<()> {
    let axes = traces.axes;
    let mut point = vec![0; axes.len()];
    for combination in 0..1usize << axes.len() {
        for (index, axis) in axes.iter().enumerate() {
            point[index] = axis.first_sizes[combination >> index & 1];
        }
        traces.add(point.clone(), OnPanic::Propagate)?;
    }
    // `point` now has the second size of every axis.
    for (index, axis) in axes.iter().enumerate() {
        let mut with_third_size = point.clone();
        with_third_size[index] = axis.first_sizes[2];
        traces.add(with_third_size, OnPanic::Propagate)?;
    }
    Ok(())
}

/// For each axis, the wanted sizes other than 0 between which the function does not always panic.
pub(super) fn find_ranges(traces: &mut TraceSet<'_>) -> Result<Vec<SizeRange>> {
    let mut ranges = Vec::new();
    for axis in 0..traces.axes.len() {
        ranges.push(sweep(traces, axis)?);
    }
    // An end that moves with the other axes is no limit of this one, as when there may be no more queries than keys.
    for (axis, range) in ranges.iter_mut().enumerate() {
        let wanted = traces.axes[axis].wanted.without_zero();
        if is_taken_with_other_sizes(traces, axis, range.least - 1)? {
            range.least = wanted.least;
        }
        if is_taken_with_other_sizes(traces, axis, range.most + 1)? {
            range.most = wanted.most;
        }
    }
    Ok(ranges)
}

/// Moves one axis through its wanted sizes while the others are held. Gives the range that the function takes.
fn sweep(traces: &mut TraceSet<'_>, axis: usize) -> Result<SizeRange> {
    let free = &traces.axes[axis];
    let nodes_per_trace = traces.graphs[0].nodes.len().max(1);
    let sizes = free.sweep_sizes(DENSE_SWEEP_END.clamp(DENSE_SWEEP_NODES / nodes_per_trace));
    let (mut least_taken, mut most_taken) = (free.first_sizes[0], free.first_sizes[0]);
    for &size in &sizes {
        if traces.try_size(axis, size)? {
            least_taken = least_taken.min(size);
            most_taken = most_taken.max(size);
        }
    }

    // If the function has refused a size at least a step beyond those, its limit lies in between. The range then stops
    // just short of the first whole step that it refuses.
    let step = free.step();
    let mut range = free.wanted.without_zero();
    if let Some(&refused) = sizes.iter().rfind(|&&size| size + step <= least_taken) {
        range.least = bisect(traces, axis, least_taken, refused)? + 1 - step;
    }
    if let Some(&refused) = sizes.iter().find(|&&size| size >= most_taken + step) {
        range.most = bisect(traces, axis, most_taken, refused)? + step - 1;
    }
    Ok(range)
}

/// The last size that the function takes, in whole steps from one that it takes towards one that it refuses.
fn bisect(traces: &mut TraceSet<'_>, axis: usize, mut taken: usize, mut refused: usize) -> Result<usize> {
    let step = traces.axes[axis].step();
    while taken.abs_diff(refused) > step {
        let half_way = (taken.abs_diff(refused) / step / 2).max(1) * step;
        let middle = if refused > taken { taken + half_way } else { taken - half_way };
        if traces.try_size(axis, middle)? { taken = middle } else { refused = middle }
    }
    Ok(taken)
}

/// Whether the function takes `size` on one axis when the others are short, as long, twice as long, or long.
fn is_taken_with_other_sizes(traces: &mut TraceSet<'_>, axis: usize, size: usize) -> Result<bool> {
    let axes = traces.axes;
    if !axes[axis].wanted.without_zero().contains(size) {
        return Ok(false);
    }
    let mut is_taken = false;
    for &other_size in &[1, size, 2 * size, LONG_SIZE] {
        let mut point = Vec::new();
        for other in axes {
            point.push(other.round_up_to_step(other.wanted.clamp(other_size)));
        }
        point[axis] = size;
        is_taken |= traces.try_point(point)?;
    }
    Ok(is_taken)
}

/// Looks for what depends on several axes at once. It moves all axes together, and then each pair through its shortest,
/// long and longest sizes.
pub(super) fn move_axes_together(traces: &mut TraceSet<'_>, ranges: &[SizeRange]) -> Result<()> {
    let axes = traces.axes;
    // The point at which every axis is as near to `size` as its range and its step allow.
    let all_near = |size: usize| {
        let mut point = Vec::new();
        for (index, axis) in axes.iter().enumerate() {
            let rounded = axis.round_up_to_step(ranges[index].clamp(size));
            point.push(if rounded > ranges[index].most { rounded - axis.step() } else { rounded });
        }
        point
    };
    for size in 1..8 {
        traces.try_point(all_near(size))?;
    }
    for exponent in 3..usize::BITS {
        traces.try_point(all_near(1 << exponent))?;
    }

    let levels = [all_near(1), all_near(LONG_SIZE), all_near(usize::MAX)];
    let sizes_for_the_rest = [traces.points[0].clone(), all_near(1)];
    for a in 0..axes.len() {
        for b in 0..a {
            for rest in &sizes_for_the_rest {
                trace_pair(traces, [a, b], &levels, rest)?;
            }
        }
    }
    Ok(())
}

/// Traces every combination of the sizes that two axes have in `levels`. The other axes have their sizes in `rest`.
fn trace_pair(traces: &mut TraceSet<'_>, [a, b]: [usize; 2], levels: &[Vec<usize>], rest: &[usize]) -> Result<()> {
    for level_of_a in levels {
        for level_of_b in levels {
            let mut point = rest.to_vec();
            point[a] = level_of_a[a];
            point[b] = level_of_b[b];
            traces.try_point(point)?;
        }
    }
    Ok(())
}

/// Traces each size at which a formula bends, and its neighbours, and says whether that added a trace. A sweep's sizes
/// are far apart, so it cannot tell `min(size, 512)` from a cap of 512 that is applied only above 600.
pub(super) fn trace_around_breakpoints(
    traces: &mut TraceSet<'_>,
    breakpoints: &[usize],
    ranges: &[SizeRange],
) -> Result<bool> {
    let count_before = traces.graphs.len();
    for &breakpoint in breakpoints {
        for &size in &[breakpoint.saturating_sub(1), breakpoint, breakpoint.saturating_add(1)] {
            for (axis, range) in ranges.iter().enumerate() {
                if range.contains(size) {
                    traces.try_size(axis, size)?;
                }
            }
        }
    }
    Ok(traces.graphs.len() > count_before)
}

/// A graph that is right for axes of size 0 too, if there is one. Then 0 is added to their `ranges`.
///
/// Few programs need empty axes, so an error or a panic here is no reason to refuse the export.
pub(super) fn merge_with_empty_axes(traces: &mut TraceSet<'_>, ranges: &mut [SizeRange]) -> Option<MergedGraph> {
    let count_before = traces.graphs.len();
    let mut all_empty = traces.points[0].clone();
    let mut empty_axes = Vec::new();
    for (axis, range) in ranges.iter().enumerate() {
        let may_be_empty = traces.axes[axis].wanted.least == 0 && range.least == 1;
        if may_be_empty && matches!(catch_silently(|| traces.try_size(axis, 0)), Some(Ok(true))) {
            empty_axes.push(axis);
            all_empty[axis] = 0;
        }
    }
    if empty_axes.is_empty() {
        return None;
    }
    let merged = catch_silently(|| {
        traces.try_point(all_empty)?;
        traces.merge()
    });
    let Some(Ok(merged)) = merged else {
        traces.truncate(count_before);
        return None;
    };
    for &axis in &empty_axes {
        ranges[axis].least = 0;
    }
    Some(merged)
}

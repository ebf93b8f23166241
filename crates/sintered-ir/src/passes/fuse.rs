//! Merges maps with the maps that feed them, through any views that strides can express, so that a chain of pointwise
//! ops and the reductions that end it make one pass over memory.
//!
//! A value of a narrow dtype is still rounded where it used to be stored.

use super::pointwise::{Assembly, Pointwise};
use super::workbench::Workbench;
use crate::graph::{Graph, Node, Operand};

/// Bounds on a merged map. They keep each merge cheap, and a kernel's working set within the first-level cache.
const MAX_INSTRS: usize = 80;
const MAX_OPERANDS: usize = 24;
/// Recomputing a value takes less time than reading it from beyond the cache, up to this many instructions.
const MAX_RECOMPUTED: usize = 8;

/// An operand of this many bytes is worth reading once for two maps.
const BEYOND_CACHE: usize = 1 << 20;

pub(super) fn fuse_maps(graph: Graph) -> Graph {
    Workbench::rebuild(graph, |bench, node| {
        let Some(mut map) = Pointwise::of(&node) else { return bench.put(node, None) };
        let mut home = None;
        loop {
            if let Some(simpler) = map.inputs.iter().find_map(|input| recompute(bench, &map, input)) {
                map = simpler;
            } else if let Some((slot, merged)) = map.inputs.iter().find_map(|input| absorb(bench, &map, input)) {
                let pinned = merged.outputs.iter().any(|(output, _)| {
                    bench.writer(output.value).is_some_and(|(at, node)| at == slot && bench.is_read(node))
                });
                bench.remove(slot);
                map = merged;
                // Others already read it, so it must stay in this slot; a further merge could bring in a later input.
                if pinned {
                    return bench.put(map.into_node(), Some(slot));
                }
                home = home.max(Some(slot));
            } else if let Some((slot, merged)) = map.inputs.iter().find_map(|input| take_along(bench, &map, input)) {
                bench.remove(slot);
                map = merged;
            } else {
                return bench.put(map.into_node(), home);
            }
        }
    })
}

/// The map that writes `input`, over the same shape as `map`, and `map` itself, either of them reshaped to suit.
fn pair(writer: &Node, map: &Pointwise, input: &Operand) -> Option<(Pointwise, Pointwise)> {
    let producer = Pointwise::of(writer)?;
    let (written, _) =
        producer.outputs.iter().find(|(output, reduction)| output.value == input.value && reduction.is_none())?;
    let (written, read) = (&written.spec.layout, &input.spec.layout);
    match map.aligned(read, written) {
        Some(map) => Some((producer, map)),
        None => Some((producer.aligned(written, read)?, map.clone())),
    }
}

fn is_affordable(map: &Pointwise) -> bool {
    map.expr.instrs().len() <= MAX_INSTRS && map.inputs.len() + map.outputs.len() <= MAX_OPERANDS
}

/// Computes `map` after `producer`, taking from it the operands that it stores. Keeps the outputs of it that `keep`
/// picks.
fn chain(producer: &Pointwise, map: &Pointwise, keep: impl Fn(&Operand) -> bool) -> Pointwise {
    let mut assembly = Assembly::default();
    let produced = assembly.compute(producer, |_| None);
    let stored = |input: &Operand| {
        producer.outputs.iter().position(|(output, reduction)| output == input && reduction.is_none())
    };
    let results = assembly.compute(map, |input| stored(input).map(|output| produced[output]));
    let kept = produced.into_iter().zip(&producer.outputs).filter(|(_, (output, _))| keep(output));
    kept.chain(results.into_iter().zip(&map.outputs)).for_each(|(var, output)| assembly.write(var, output));
    assembly.finish()
}

/// `map` merged with the map that writes `input`, and the slot of that one, which the result replaces.
fn absorb(bench: &Workbench, map: &Pointwise, input: &Operand) -> Option<(usize, Pointwise)> {
    let (slot, writer) = bench.writer(input.value)?;
    if bench.is_read(writer) && bench.latest(&map.inputs) != Some(slot) {
        return None;
    }
    let (producer, map) = pair(writer, map, input)?;
    let merged = chain(&producer, &map, |output| bench.is_needed(output.value));
    // What is left was read in some other way than element for element.
    let complete = merged.inputs.iter().all(|input| writer.outputs.iter().all(|output| output.value != input.value));
    let alike = producer.is_wide() == map.is_wide() || input.spec.numel() == 1;
    (complete && alike && is_affordable(&merged)).then_some((slot, merged))
}

/// `map` together with an earlier one that only reduces the same large `input`, and the slot of that one, which must not
/// have been read yet. One pass over the input then serves both.
fn take_along(bench: &Workbench, map: &Pointwise, input: &Operand) -> Option<(usize, Pointwise)> {
    let (slot, reader) = bench.reader(input.value).filter(|_| input.spec.bytes() >= BEYOND_CACHE)?;
    let sibling = Pointwise::of(reader).filter(|sibling| sibling.only_reduces() && !bench.is_read(reader))?;
    let seen = sibling.inputs.iter().find(|own| own.value == input.value && own.offset == input.offset)?;
    let sibling = sibling.aligned(&seen.spec, &input.spec)?;
    let merged = chain(&sibling, map, |_| true);
    let apart = map.inputs.iter().all(|input| reader.outputs.iter().all(|output| output.value != input.value));
    (apart && !sibling.is_wide() && !map.is_wide() && is_affordable(&merged)).then_some((slot, merged))
}

/// `map` computing `input` for itself, if that is a constant, or takes a few instructions on what it reads anyway. The
/// backward pass of a normalised activation then needs no stored copy of it.
fn recompute(bench: &Workbench, map: &Pointwise, input: &Operand) -> Option<Pointwise> {
    let (_, writer) = bench.writer(input.value)?;
    if writer.inputs.is_empty() {
        let mut constant = Pointwise::of(writer)?.retain(|value| value == input.value);
        let [(output, None)] = &mut constant.outputs[..] else { return None };
        *output = input.clone();
        return Some(chain(&constant, map, |_| false));
    }
    let large = |operand: &&Operand| operand.spec.span() * 4 > input.spec.span();
    // A last reduction of a value may as well read what that was made from, if that has to be kept anyway.
    let swaps = map.only_reduces() && !bench.is_awaited(input.value) && input.spec.bytes() >= BEYOND_CACHE;
    let shared = |operand: &Operand| {
        map.inputs.iter().any(|own| own.value == operand.value) || (swaps && bench.is_awaited(operand.value))
    };
    if input.spec.numel() == 1 || !bench.is_read(writer) || !writer.inputs.iter().filter(large).any(shared) {
        return None;
    }
    let (producer, map) = pair(writer, map, input)?;
    let (original, producer) = (&producer, producer.retain(|value| value == input.value));
    // A maximum or a sum that was saved from the original must still fit the copy, to the last bit.
    let rounds_alike = original.fusable_products(input.value) == producer.fusable_products(input.value);
    let cheap = producer.expr.work() <= MAX_RECOMPUTED && !producer.is_wide();
    let merged = chain(&producer, &map, |_| false);
    let reads = |map: &Pointwise| map.inputs.iter().filter(large).count();
    let reads_less = reads(&merged) < reads(&map) + usize::from(swaps);
    (cheap && rounds_alike && reads_less && is_affordable(&merged)).then_some(merged)
}

//! Chooses the sizes at which the function is traced, and gathers the traces.
//!
//! A few traces near the example's size give first guesses at the formulas. Then each axis is swept from 1 to millions,
//! with the others held, and then the axes are moved together. A threshold anywhere in the range has traces on both of
//! its sides. Sizes rise, and each trace is compared with the first at once, so a loop on a size is refused before it
//! is long. A size at which the function panics has no right answer, and is passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use sintered_core::internal::require;

use super::align::{Mismatch, align, equal};
use super::fit::gcd;
use super::graph::{Facts, Graph, Wire};
use super::merge::{Merged, check_sizes, merge};
use super::{OP, REMEDY, quiet};
use crate::{Error, Result};

/// Every size up to some size in this range is traced: as far as gives `DENSE_NODES` nodes in all.
const DENSE: RangeInclusive<usize> = 64..=1024;
const DENSE_NODES: usize = 16_384;
/// Below this size, three more are traced between each power of two and the next.
const FINE: usize = 8192;
/// A size that is long beside most examples, yet whose powers leave a tensor within the limit on elements.
const LONG: usize = 1025;
/// How many more ops than at first a trace may have, needed or not, before it counts as a loop on a size.
const MOST_EXTRA_OPS: usize = 512;

/// An axis whose size is chosen when the model runs.
pub(super) struct Free {
    pub name: String,
    /// The input and the axis at which it first appears.
    pub input: usize,
    pub axis: usize,
    pub example: usize,
    /// The sizes that are traced first. The function must take them.
    pub trials: [usize; 3],
    /// The sizes for which the model is to be right.
    pub range: RangeInclusive<usize>,
}

impl Free {
    /// Trials for an axis whose example has `size`. They are below it if there is room, since a model may have no
    /// positions beyond.
    pub fn near(size: usize) -> [usize; 3] {
        if size < 6 { [2, 3, 5] } else { [size - 2, size - 1, size - (size / 3).max(4)] }
    }

    pub fn describe(free: &[Self], point: &[usize]) -> String {
        let sizes = free.iter().zip(point).map(|(free, size)| format!("{} = {size}", free.name));
        format!("({})", sizes.collect::<Vec<_>>().join(", "))
    }

    /// The distance between the sizes that the function is expected to take, such as the width of a patch.
    fn step(&self) -> usize {
        let [a, b, c] = self.trials;
        gcd(a.abs_diff(b) as i128, a.abs_diff(c) as i128) as usize
    }

    /// The first size from `size` on that is a whole number of steps from the trials.
    fn in_step(&self, size: usize) -> usize {
        let step = self.step();
        size + (self.trials[0] % step + step - size % step) % step
    }

    /// The sizes of a sweep: all small ones, and then those that programs tend to name, with their neighbours.
    fn ladder(&self, dense: usize) -> BTreeSet<usize> {
        let (least, most) = ((*self.range.start()).max(1), *self.range.end());
        let powers = |base: usize| std::iter::successors(Some(1usize), move |power| power.checked_mul(base));
        let binary = powers(2).take_while(|&power| power <= most).flat_map(|power| {
            let quarters = if power < FINE { 1..4 } else { 0..0 };
            [power - 1, power, power + 1].into_iter().chain(quarters.map(move |count| power + power / 4 * count))
        });
        let decimal = powers(10).take_while(|&power| power <= most).flat_map(|power| {
            let digits = if power < 1000 { 9 } else { 1 };
            (1..=digits).map(move |digit| digit * power)
        });
        let named = [least, least + 1, self.example, self.example + 1, most];
        let sizes = (1..=dense).chain(binary).chain(decimal).chain(named);
        sizes.flat_map(|size| [size, self.in_step(size)]).filter(|size| (least..=most).contains(size)).collect()
    }
}

/// Whether a panic of the function is the caller's to see, or only means that it does not take these sizes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnPanic {
    Propagate,
    Skip,
}

/// Traces the function with these sizes of the free axes. `None` if it does not take them.
pub(super) type Tracer<'a> = &'a dyn Fn(&[usize], Facts, OnPanic) -> Result<Option<Graph>>;

/// The model, with the traces that it was made from.
pub(super) struct Model {
    pub graph: Graph,
    pub traces: Vec<Graph>,
    pub points: Vec<Vec<usize>>,
}

/// One graph that is right at every size that was traced, and fails outside the range of those.
pub(super) fn model(tracer: Tracer<'_>, free: &[Free]) -> Result<Model> {
    let mut prober = Prober {
        tracer,
        free,
        traces: Vec::new(),
        points: Vec::new(),
        taken: BTreeMap::new(),
        facts: Facts::default(),
    };
    prober.trials()?;
    let mut ranges: Vec<_> = (0..free.len()).map(|axis| prober.sweep(axis)).collect::<Result<_>>()?;
    for axis in 0..free.len() {
        ranges[axis] = prober.limits(axis, &ranges)?;
    }
    prober.together(&ranges)?;

    // A cap of 512 that is applied only above 600 looks like a plain cap from afar.
    let mut merged = prober.merged()?;
    let count = prober.traces.len();
    for size in merged.corners.iter().flat_map(|&corner| [corner.saturating_sub(1), corner, corner.saturating_add(1)]) {
        for axis in (0..free.len()).filter(|&axis| ranges[axis].contains(&size)) {
            prober.visit(prober.moved(axis, size))?;
        }
    }
    if prober.traces.len() > count {
        merged = prober.merged()?;
    }
    if let Some(with_empty) = prober.with_empty_axes(&mut ranges) {
        merged = with_empty;
    }

    let has_skipped = prober.taken.values().any(|taken| !taken);
    let still_works = !has_skipped || tracer(&prober.points[0], Facts::default(), OnPanic::Skip)?.is_some();
    require!(
        still_works,
        OP,
        "the function panicked at a size that it does not take, and no longer takes any, as when a lock is poisoned; \
         give the sizes that it takes with `sizes`"
    );
    check_sizes(&mut merged.graph, free, &ranges);
    Ok(Model { graph: merged.graph, traces: prober.traces, points: prober.points })
}

struct Prober<'a> {
    tracer: Tracer<'a>,
    free: &'a [Free],
    traces: Vec<Graph>,
    /// For each trace, the size of each free axis.
    points: Vec<Vec<usize>>,
    /// The points that have been tried, and whether the function took them.
    taken: BTreeMap<Vec<usize>, bool>,
    facts: Facts,
}

impl Prober<'_> {
    /// Traces every combination of the first two trials, which settle a polynomial, and then each third one.
    fn trials(&mut self) -> Result<()> {
        let (free, count) = (self.free, self.free.len());
        let point = |choice: &dyn Fn(usize) -> usize| (0..count).map(|axis| free[axis].trials[choice(axis)]).collect();
        let corners = (0..1usize << count).map(|corner| point(&|axis| corner >> axis & 1));
        let thirds = (0..count).map(|third| point(&|axis| if axis == third { 2 } else { 1 }));
        corners.chain(thirds).try_for_each(|point| self.add(point, OnPanic::Propagate).map(drop))
    }

    /// The first point, with one axis changed.
    fn moved(&self, axis: usize, size: usize) -> Vec<usize> {
        let mut point = self.points[0].clone();
        point[axis] = size;
        point
    }

    /// Moves one axis through its range. Gives the sizes between which the function does not always panic.
    fn sweep(&mut self, axis: usize) -> Result<RangeInclusive<usize>> {
        let free = &self.free[axis];
        let dense = (DENSE_NODES / self.traces[0].nodes.len().max(1)).clamp(*DENSE.start(), *DENSE.end());
        let (ladder, step) = (free.ladder(dense), free.step());
        let (mut least, mut most) = (free.trials[0], free.trials[0]);
        for &size in &ladder {
            if self.visit(self.moved(axis, size))? {
                (least, most) = (least.min(size), most.max(size));
            }
        }
        let least = match ladder.iter().rfind(|&&size| size + step <= least) {
            Some(&refused) => self.bisect(axis, least, refused)? + 1 - step,
            None => (*free.range.start()).max(1),
        };
        let most = match ladder.iter().find(|&&size| size >= most + step) {
            Some(&refused) => self.bisect(axis, most, refused)? + step - 1,
            None => *free.range.end(),
        };
        Ok(least..=most)
    }

    /// The last size that the function takes, in whole steps from one that it takes towards one that it does not.
    fn bisect(&mut self, axis: usize, mut taken: usize, mut refused: usize) -> Result<usize> {
        let step = self.free[axis].step();
        while taken.abs_diff(refused) > step {
            let distance = (taken.abs_diff(refused) / step / 2).max(1) * step;
            let middle = if refused > taken { taken + distance } else { taken - distance };
            if self.visit(self.moved(axis, middle))? { taken = middle } else { refused = middle }
        }
        Ok(taken)
    }

    /// The range that the sweep of an axis found, except for an end that moves with the other axes, as when there may
    /// be no more queries than keys.
    fn limits(&mut self, axis: usize, swept: &[RangeInclusive<usize>]) -> Result<RangeInclusive<usize>> {
        let free = self.free;
        let (wanted, found) = ((*free[axis].range.start()).max(1)..=*free[axis].range.end(), &swept[axis]);
        let mut is_ever_taken = |size: usize| {
            let mut taken = false;
            for others in [1, size, 2 * size, LONG].into_iter().filter(|_| wanted.contains(&size)) {
                let within = |free: &Free| free.in_step(others.clamp(*free.range.start(), *free.range.end()));
                let mut point: Vec<_> = free.iter().map(within).collect();
                point[axis] = size;
                taken |= self.visit(point)?;
            }
            Ok::<_, Error>(taken)
        };
        let least = if is_ever_taken(found.start() - 1)? { wanted.start() } else { found.start() };
        let most = if is_ever_taken(found.end() + 1)? { wanted.end() } else { found.end() };
        Ok(*least..=*most)
    }

    /// Moves all axes at once, and then each pair through its short, long and longest sizes.
    fn together(&mut self, ranges: &[RangeInclusive<usize>]) -> Result<()> {
        let (free, count) = (self.free, self.free.len());
        let nearest = |axis: usize, size: usize| {
            let (least, most) = (*ranges[axis].start(), *ranges[axis].end());
            let size = free[axis].in_step(size.clamp(least, most));
            if size > most { size - free[axis].step() } else { size }
        };
        let all_at = |size: usize| (0..count).map(|axis| nearest(axis, size)).collect::<Vec<_>>();
        for size in (1..8).chain((3..usize::BITS).map(|bit| 1 << bit)) {
            self.visit(all_at(size))?;
        }
        let levels = [1, LONG, usize::MAX];
        for (a, b) in (0..count).flat_map(|a| (0..a).map(move |b| (a, b))) {
            for rest in [self.points[0].clone(), all_at(1)] {
                for (first, second) in levels.into_iter().flat_map(|first| levels.map(|second| (first, second))) {
                    let mut point = rest.clone();
                    (point[a], point[b]) = (nearest(a, first), nearest(b, second));
                    self.visit(point)?;
                }
            }
        }
        Ok(())
    }

    /// A graph that is right for empty axes too, if there is one. Few programs need those, so they are no reason to
    /// refuse the export: if they differ, they stay outside `ranges`.
    fn with_empty_axes(&mut self, ranges: &mut [RangeInclusive<usize>]) -> Option<Merged> {
        let count = self.traces.len();
        let may_be_empty = |&axis: &usize| *self.free[axis].range.start() == 0 && *ranges[axis].start() == 1;
        let mut axes: Vec<_> = (0..ranges.len()).filter(may_be_empty).collect();
        axes.retain(|&axis| matches!(quiet::attempt(|| self.visit(self.moved(axis, 0))), Some(Ok(true))));
        let mut all_empty = self.points[0].clone();
        axes.iter().for_each(|&axis| all_empty[axis] = 0);
        let merge_all = || self.visit(all_empty).and_then(|_| self.merged()).ok();
        let merged = if axes.is_empty() { None } else { quiet::attempt(merge_all).flatten() };
        if merged.is_some() {
            axes.iter().for_each(|&axis| ranges[axis] = 0..=*ranges[axis].end());
        } else {
            self.traces.truncate(count);
            self.points.truncate(count);
        }
        merged
    }

    /// Whether the function takes these sizes. If so, its trace is kept.
    fn visit(&mut self, point: Vec<usize>) -> Result<bool> {
        let is_wanted = self.free.iter().zip(&point).all(|(free, size)| free.range.contains(size));
        if is_wanted { self.add(point, OnPanic::Skip) } else { Ok(false) }
    }

    fn add(&mut self, point: Vec<usize>, on_panic: OnPanic) -> Result<bool> {
        if let Some(&taken) = self.taken.get(&point) {
            return Ok(taken);
        }
        let Some(mut trace) = (self.tracer)(&point, self.facts.rewound(), on_panic)? else {
            self.taken.insert(point, false);
            return Ok(false);
        };
        // If this trace rules out a special form that the earlier ones took, they are made again without it.
        let retrace = |point: &Vec<usize>| {
            let graph = (self.tracer)(point, trace.facts.rewound(), OnPanic::Propagate)?;
            graph.ok_or_else(|| Error::invalid(OP, "the function does not do the same each time that it is called"))
        };
        let has_new_facts = trace.facts != self.facts;
        let new_first = self.points.first().filter(|_| has_new_facts).map(retrace).transpose()?;
        if let Some(first) = new_first.as_ref().or(self.traces.first()) {
            self.compare(first, &trace, &point)?;
        }
        if has_new_facts {
            self.traces = self.points.iter().map(retrace).collect::<Result<_>>()?;
            self.facts = trace.facts.clone();
        }
        self.traces.first().into_iter().for_each(|first| share_constants(first, &mut trace));
        self.traces.push(trace);
        self.points.push(point.clone());
        self.taken.insert(point, true);
        Ok(true)
    }

    /// Refuses a trace, made at `point`, that does not line up with the first.
    fn compare(&self, first: &Graph, trace: &Graph, point: &[usize]) -> Result<()> {
        let is_looping = trace.traced_ops > first.traced_ops + MOST_EXTRA_OPS;
        let aligned = if is_looping { Err(Mismatch::Ops("its start")) } else { align(&[first, trace]) };
        let [before, after] = [&self.points[0][..], point].map(|point| Free::describe(self.free, point));
        aligned.map(drop).map_err(|mismatch| refusal(mismatch, &format!(" from {before} to {after}")))
    }

    fn merged(&self) -> Result<Merged> {
        let aligned = align(&self.traces.iter().collect::<Vec<_>>()).map_err(|mismatch| refusal(mismatch, ""))?;
        merge(&aligned, &self.points, self.free)
    }
}

fn refusal(mismatch: Mismatch, change: &str) -> Error {
    let cause = match mismatch {
        Mismatch::Ops(origin) => format!(
            "the function runs other ops when a free axis changes{change}, at `{origin}`; a loop or a branch on a size \
             cannot be exported, so"
        ),
        Mismatch::HostTensor(origin) => format!(
            "`{origin}` reads a tensor that is computed on the host and differs when a free axis changes{change}; \
             compute it with tensor ops such as `Tensor::arange`, or"
        ),
    };
    Error::invalid(OP, format_args!("{cause} {REMEDY}"))
}

/// A function may build a large constant on every call. Then hundreds of traces hold just the first one's.
fn share_constants(first: &Graph, trace: &mut Graph) {
    let originals = first.nodes.iter().flat_map(|node| &node.inputs).filter(|wire| matches!(wire, Wire::Tensor(..)));
    let copies =
        trace.nodes.iter_mut().flat_map(|node| &mut node.inputs).filter(|wire| matches!(wire, Wire::Tensor(..)));
    for (original, copy) in originals.zip(copies) {
        if matches!((original, &*copy), (Wire::Tensor(a, None), Wire::Tensor(b, None)) if equal(a, b)) {
            *copy = original.clone();
        }
    }
}

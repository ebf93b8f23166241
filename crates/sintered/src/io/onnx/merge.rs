//! One graph for all sizes, from aligned graphs of the traces. Each integer in which they differ is replaced by nodes
//! that compute it from the shapes at run time.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use foldhash::HashMap;
use sintered_ir::Number;

use super::fit::{self, Formula, Series};
use super::graph::{Attribute, Graph, Node, Port, Wire};
use super::probe::Free;
use super::{OP, REMEDY, scalar};
use crate::{DType, Error, Result};

pub(super) struct Merged {
    pub graph: Graph,
    /// The sizes at which some integer stops following a size, such as the end of a slice.
    pub corners: BTreeSet<usize>,
}

/// `points` has the size of each free axis in each of `graphs`.
pub(super) fn merge(graphs: &[Graph], points: &[Vec<usize>], free: &[Free]) -> Result<Merged> {
    let series = |axis: usize| points.iter().map(|point| point[axis] as i64).collect();
    let mut merger = Merger {
        graphs,
        free,
        out: Graph::default(),
        moved: Vec::new(),
        sizes: (0..free.len()).map(series).collect(),
        sources: free.iter().map(|free| (Wire::Input(free.input), free.axis)).collect(),
        computed: HashMap::default(),
        corners: BTreeSet::new(),
    };
    for index in 0..graphs[0].nodes.len() {
        let moved = merger.node(index)?;
        merger.moved.push(moved);
    }
    for (index, (_, dtype, shape)) in graphs[0].outputs.iter().enumerate() {
        merger.out.origin = "the result";
        let wire = merger.wire(&graphs.iter().map(|graph| &graph.outputs[index].0).collect::<Vec<_>>())?;
        merger.out.outputs.push((wire, *dtype, shape.clone()));
    }
    Ok(Merged { graph: merger.out, corners: merger.corners })
}

/// Gives each output a port of its own. The model fails there if a free axis has a size outside its one of `ranges`.
pub(super) fn check_sizes(graph: &mut Graph, free: &[Free], ranges: &[RangeInclusive<usize>]) {
    graph.origin = "output";
    let mut zero = None;
    for (free, range) in free.iter().zip(ranges) {
        let (least, most) = (*range.start(), *range.end());
        let (size, bounds) =
            (graph.sizes_of(&Wire::Input(free.input), [free.axis]), [least, most].map(|x| Wire::sizes([x])));
        let operands = [&size, &bounds[0], &bounds[1]].map(|wire| (wire, DType::I64));
        let outside = scalar::written_out(graph, &operands, |x| x[0].lt(x[1]) | x[0].gt(x[2]));
        let checked =
            graph.zeros_unless(&outside, format!("the axis {} must have a size from {least} to {most}", free.name));
        zero = Some(zero.map_or_else(|| checked.clone(), |earlier| graph.op("Add", &[&earlier, &checked])));
    }
    for output in 0..graph.outputs.len() {
        let y = graph.outputs[output].0.clone();
        graph.outputs[output].0 = match &zero {
            None => graph.op("Identity", &[&y]),
            Some(zero) => {
                let shape = graph.op("Shape", &[&y]);
                let shape = graph.op("Add", &[&shape, zero]);
                graph.with("Reshape", &[&y, &shape], vec![ALLOW_ZERO])
            }
        };
    }
}

/// Otherwise a size of 0 in a reshape means "as it was".
const ALLOW_ZERO: (&str, Attribute) = ("allowzero", Attribute::Int(1));

struct Merger<'a> {
    graphs: &'a [Graph],
    free: &'a [Free],
    out: Graph,
    /// Where each node of the traces went.
    moved: Vec<usize>,
    /// The sizes that can be read so far: those of the free axes, and then of the axes of computed values.
    sizes: Vec<Series>,
    /// For each of those, a value and its axis that has it.
    sources: Vec<(Wire, usize)>,
    /// Vectors of one integer that have been computed.
    computed: HashMap<Series, Wire>,
    corners: BTreeSet<usize>,
}

impl Merger<'_> {
    fn node(&mut self, index: usize) -> Result<usize> {
        let nodes: Vec<&Node> = self.graphs.iter().map(|graph| &graph.nodes[index]).collect();
        let (op, mut merged) = (nodes[0].op, nodes[0].on(Vec::new()));
        let bounds = if op == "Slice" { self.constant_bounds(&nodes) } else { None };
        self.out.origin = merged.origin;
        for input in 0..nodes[0].inputs.len() {
            let wires: Vec<_> = nodes.iter().map(|node| &node.inputs[input]).collect();
            merged.inputs.push(match (op, input, bounds) {
                ("Slice", 1 | 2, Some(bounds)) => Wire::Sizes(vec![bounds[input - 1]]),
                ("Reshape", 1, _) => {
                    let has_zero = wires.iter().any(|shape| shape.as_sizes().contains(&0));
                    merged.attributes.extend(has_zero.then_some(ALLOW_ZERO));
                    self.vector(&wires, !has_zero)?
                }
                _ => self.wire(&wires)?,
            });
        }
        for (output, wire) in self.out.add(merged).into_iter().enumerate() {
            self.learn_sizes(&wire, Port { node: index, output });
        }
        Ok(self.out.nodes.len() - 1)
    }

    fn learn_sizes(&mut self, wire: &Wire, port: Port) {
        let shapes = self.graphs.iter().map(|graph| graph.shapes.get(&port));
        let Some(shapes) = shapes.collect::<Option<Vec<_>>>() else { return };
        for axis in 0..shapes.iter().map(|shape| shape.len()).min().unwrap_or(0) {
            let values: Series = shapes.iter().map(|shape| shape[axis] as i64).collect();
            if !is_constant(&values) && !self.sizes.contains(&values) {
                self.sizes.push(values);
                self.sources.push((wire.clone(), axis));
            }
        }
    }

    /// One start and one end that give every trace's slice by Python's rules, which ONNX shares: a negative bound
    /// counts from the end, and both are clamped to the axis.
    fn constant_bounds(&mut self, slices: &[&Node]) -> Option<[i64; 2]> {
        let parameters = |(node, graph): (&&Node, &Graph)| {
            let [start, end, axis, step] = [1, 2, 3, 4].map(|input| node.inputs[input].as_sizes()[0]);
            Some(Cut {
                start,
                len: (end - start) / step,
                step,
                size: graph.shape_of(&node.inputs[0])?[axis as usize] as i64,
            })
        };
        let cuts: Vec<Cut> = slices.iter().zip(self.graphs).map(parameters).collect::<Option<_>>()?;
        let taken = || cuts.iter().filter(|cut| cut.len > 0);
        let starts = [taken().map(|cut| cut.start).max()?, taken().map(|cut| cut.start - cut.size).min()?];
        let from_the_end = taken().map(|cut| cut.end() - cut.size).max()?;
        let ends = [if from_the_end == 0 { i64::MAX } else { from_the_end }, taken().map(Cut::end).max()?];
        let mut guesses = starts.into_iter().flat_map(|start| ends.map(|end| [start, end]));
        let bounds = guesses.find(|&bounds| cuts.iter().all(|cut| cut.is_given_by(bounds)))?;
        if cuts.iter().any(|cut| cut.size != cuts[0].size) {
            self.corners.extend(bounds.map(|bound| bound.unsigned_abs() as usize));
        }
        Some(bounds)
    }

    fn wire(&mut self, wires: &[&Wire]) -> Result<Wire> {
        match wires[0] {
            Wire::Port(port) => Ok(Wire::Port(Port { node: self.moved[port.node], ..*port })),
            Wire::Sizes(_) => self.vector(wires, false),
            Wire::Number(_) => {
                let number = |wire: &&Wire| if let Wire::Number(number) = wire { Some(*number) } else { None };
                self.number(&wires.iter().filter_map(number).collect::<Vec<_>>())
            }
            same => Ok(same.clone()),
        }
    }

    fn number(&mut self, numbers: &[Number]) -> Result<Wire> {
        if is_constant(numbers) {
            return Ok(Wire::Number(numbers[0]));
        }
        let dtype = numbers[0].kind().dtype();
        // A large count has been rounded if it has passed through an `f32`.
        let gives = |trace: usize, value: i64| {
            let exact = Number::I64(value);
            exact.cast(dtype) == numbers[trace]
                || (dtype.is_float() && exact.cast(DType::F32).cast(dtype) == numbers[trace])
        };
        let values: Series = numbers.iter().map(|number| number.to_i64()).collect();
        let formula = self.fit(&values, gives).ok_or_else(|| self.unfit(numbers))?;
        let size = self.compute(&formula);
        let scalar = self.out.reshape(&size, &[]);
        Ok(self.out.cast(&scalar, DType::I64, dtype))
    }

    /// In the shape of a reshape, one size may be left open.
    fn vector(&mut self, vectors: &[&Wire], mut may_leave_open: bool) -> Result<Wire> {
        let mut parts = Vec::new();
        for index in 0..vectors[0].as_sizes().len() {
            let values: Series = vectors.iter().map(|vector| vector.as_sizes()[index]).collect();
            let open = || std::mem::take(&mut may_leave_open).then(|| Wire::Sizes(vec![-1]));
            match (self.size(&values).or_else(open).ok_or_else(|| self.unfit(&values))?, parts.last_mut()) {
                (Wire::Sizes(size), Some(Wire::Sizes(sizes))) => sizes.extend(size),
                (size, _) => parts.push(size),
            }
        }
        Ok(if parts.len() > 1 { self.out.concat(parts, 0) } else { parts.pop().unwrap_or(Wire::Sizes(Vec::new())) })
    }

    /// A vector of the one integer that has these values in the traces.
    fn size(&mut self, values: &[i64]) -> Option<Wire> {
        if is_constant(values) {
            return Some(Wire::Sizes(vec![values[0]]));
        }
        if let Some(known) = self.computed.get(values) {
            return Some(known.clone());
        }
        let formula = self.fit(values, |trace, value| value == values[trace])?;
        Some(self.compute(&formula))
    }

    /// A formula near `values` whose value in each trace passes `gives`.
    fn fit(&mut self, values: &[i64], gives: impl Fn(usize, i64) -> bool) -> Option<Formula> {
        let holds_in =
            |formula: &Formula, trace| formula.eval(&self.sizes, trace).is_some_and(|value| gives(trace, value));
        let holds = |formula: &Formula| (0..values.len()).all(|trace| holds_in(formula, trace));
        let formula = fit::guesses(values, &self.sizes, self.free.len()).find(holds)?;
        self.corners.extend(formula.corners(&self.sizes).into_iter().filter_map(|size| usize::try_from(size).ok()));
        Some(formula)
    }

    fn compute(&mut self, formula: &Formula) -> Wire {
        let values: Series = (0..self.graphs.len()).filter_map(|trace| formula.eval(&self.sizes, trace)).collect();
        let wire = match (formula, self.computed.get(&values)) {
            (Formula::Constant(value), _) => return Wire::Sizes(vec![*value]),
            (_, Some(known)) => return known.clone(),
            (Formula::Size(size), _) => self.out.sizes_of(&self.sources[*size].0, [self.sources[*size].1]),
            (Formula::Binary(function, a, b), _) => {
                let [a, b] = [a, b].map(|operand| self.compute(operand));
                scalar::binary(&mut self.out, *function, &a, &b, DType::I64)
            }
        };
        self.computed.entry(values).or_insert(wire).clone()
    }

    /// The error for a number without a formula. It shows the first few different values, and where they are met.
    fn unfit<T: PartialEq + std::fmt::Display>(&self, values: &[T]) -> Error {
        let is_new = |&trace: &usize| !values[..trace].contains(&values[trace]);
        let describe = |trace: usize| {
            let point: Vec<_> = self.sizes[..self.free.len()].iter().map(|sizes| sizes[trace] as usize).collect();
            format!("{} at {}", values[trace], Free::describe(self.free, &point))
        };
        let examples: Vec<_> = (0..values.len()).filter(is_new).take(4).map(describe).collect();
        Error::invalid(
            OP,
            format_args!(
                "`{}` uses a number that is not of the form a·size + b, even if clamped or rounded: it is {}; {REMEDY}",
                self.out.origin,
                examples.join(", ")
            ),
        )
    }
}

/// `len` entries from `start`, `step` apart, of an axis of `size`.
struct Cut {
    start: i64,
    len: i64,
    step: i64,
    size: i64,
}

impl Cut {
    /// Just beyond the last entry.
    fn end(&self) -> i64 {
        self.start + (self.len - 1) * self.step + 1
    }

    fn is_given_by(&self, bounds: [i64; 2]) -> bool {
        let [start, end] = bounds.map(|bound| (if bound < 0 { bound + self.size } else { bound }).clamp(0, self.size));
        let len = ((end - start).max(0) + self.step - 1) / self.step;
        len == self.len && (len == 0 || start == self.start)
    }
}

fn is_constant<T: PartialEq>(values: &[T]) -> bool {
    values.iter().all(|value| *value == values[0])
}

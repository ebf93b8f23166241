//! Merging aligned graphs into one for all sizes. Each integer in which they differ is replaced by nodes that compute
//! it from the shapes at run time.

use foldhash::HashMap;
use sintered_ir::Number;

use super::align::{THE_RESULT, output_values};
use super::axis::{FreeAxis, describe_point, sort_and_dedup};
use super::size_expr::{self, PerTrace, SizeExpr};
use super::slice_bounds::{self, SliceBounds, TracedSlice};
use crate::io::onnx::error::{OP, REMEDY};
use crate::io::onnx::graph::{ALLOW_ZERO, GraphOutput, OnnxGraph, OnnxValue, SliceParameters};
use crate::io::onnx::scalar;
use crate::{DType, Error, Result};

/// How many values an error shows of a number that has no formula.
const MAX_SHOWN_VALUES: usize = 4;

pub(super) struct MergedGraph {
    pub graph: OnnxGraph,
    /// The sizes at which some integer starts or stops following a size, such as 512 for `min(size, 512)`, in rising
    /// order.
    pub breakpoints: Vec<usize>,
}

/// `graphs` must be aligned. `points` has the size of each free axis in each of them.
pub(super) fn merge(graphs: &[OnnxGraph], points: &[Vec<usize>], axes: &[FreeAxis]) -> Result<MergedGraph> {
    let graphs: Vec<_> = graphs.iter().collect();
    let mut merger = Merger::new(&graphs, points, axes);
    for index in 0..graphs[0].nodes.len() {
        merger.merge_node(index)?;
    }
    merger.merged.source_op = THE_RESULT;
    for (index, output) in graphs[0].outputs.iter().enumerate() {
        let value = merger.merge_values(&output_values(&graphs, index))?;
        merger.merged.outputs.push(GraphOutput { value, ..output.clone() });
    }
    sort_and_dedup(&mut merger.breakpoints);
    Ok(MergedGraph { graph: merger.merged, breakpoints: merger.breakpoints })
}

struct Merger<'a> {
    graphs: &'a [&'a OnnxGraph],
    points: &'a [Vec<usize>],
    axes: &'a [FreeAxis],
    merged: OnnxGraph,
    /// For each node of the aligned graphs so far, its position in `merged`.
    new_positions: Vec<usize>,
    /// The sizes that formulas may use: those of the free axes, and then those that vary in the values computed so far.
    known_sizes: Vec<PerTrace>,
    /// For each of those, a value of `merged` and the axis of it that has the size.
    size_sources: Vec<(OnnxValue, usize)>,
    /// The integers that `merged` computes already, each as a vector of one element.
    computed_ints: HashMap<PerTrace, OnnxValue>,
    breakpoints: Vec<usize>,
}

impl<'a> Merger<'a> {
    fn new(graphs: &'a [&'a OnnxGraph], points: &'a [Vec<usize>], axes: &'a [FreeAxis]) -> Self {
        let (mut known_sizes, mut size_sources) = (Vec::new(), Vec::new());
        for (index, axis) in axes.iter().enumerate() {
            let mut sizes = PerTrace::new();
            for point in points {
                sizes.push(point[index] as i64);
            }
            known_sizes.push(sizes);
            size_sources.push((OnnxValue::Input(axis.input), axis.axis_of_input));
        }
        Self {
            graphs,
            points,
            axes,
            merged: OnnxGraph::default(),
            new_positions: Vec::new(),
            known_sizes,
            size_sources,
            computed_ints: HashMap::default(),
            breakpoints: Vec::new(),
        }
    }

    /// Adds the node that every graph has at `index`, after any nodes that compute its integers.
    fn merge_node(&mut self, index: usize) -> Result<()> {
        let template = &self.graphs[0].nodes[index];
        let mut node = template.with_inputs(Vec::new());
        let slice_bounds = if node.op == "Slice" { self.constant_slice_bounds(index) } else { None };
        self.merged.source_op = node.source_op;
        for input in 0..template.inputs.len() {
            let mut values = Vec::new();
            for graph in self.graphs {
                values.push(&graph.nodes[index].inputs[input]);
            }
            let value = match (slice_bounds, input) {
                (Some(bounds), SliceParameters::START_INPUT) => OnnxValue::Ints(vec![bounds.start]),
                (Some(bounds), SliceParameters::END_INPUT) => OnnxValue::Ints(vec![bounds.end]),
                (_, 1) if node.op == "Reshape" => {
                    // A runtime can infer one size of a reshape from the others, but not if one of those is 0.
                    let has_empty_axis = values.iter().any(|shape| shape.as_ints().contains(&0));
                    if has_empty_axis {
                        node.attributes.push(ALLOW_ZERO);
                    }
                    self.merge_vectors(&values, !has_empty_axis)?
                }
                _ => self.merge_values(&values)?,
            };
            node.inputs.push(value);
        }
        self.new_positions.push(self.merged.add_node(node));
        for output in 0..template.output_shapes.len() {
            self.learn_sizes(index, output);
        }
        Ok(())
    }

    /// Makes the sizes of a node's output known to later formulas, if they vary in a new way.
    fn learn_sizes(&mut self, node: usize, output: usize) {
        let mut shapes: Vec<&[usize]> = Vec::new();
        let mut least_rank = usize::MAX;
        for graph in self.graphs {
            let Some(shape) = &graph.nodes[node].output_shapes[output] else { return };
            least_rank = least_rank.min(shape.len());
            shapes.push(shape);
        }
        for axis in 0..least_rank {
            let mut sizes = PerTrace::new();
            for shape in &shapes {
                sizes.push(shape[axis] as i64);
            }
            if !is_constant(&sizes) && !self.known_sizes.contains(&sizes) {
                self.known_sizes.push(sizes);
                self.size_sources.push((OnnxValue::output_of(self.new_positions[node], output), axis));
            }
        }
    }

    fn constant_slice_bounds(&mut self, index: usize) -> Option<SliceBounds> {
        let mut slices = Vec::new();
        for graph in self.graphs {
            slices.push(TracedSlice::of(graph, index)?);
        }
        let bounds = slice_bounds::constant_bounds(&slices)?;
        let does_axis_vary = slices.iter().any(|slice| slice.axis_size != slices[0].axis_size);
        if does_axis_vary {
            self.breakpoints.push(bounds.start.unsigned_abs() as usize);
            self.breakpoints.push(bounds.end.unsigned_abs() as usize);
        }
        Some(bounds)
    }

    /// The value of the merged graph that is each of `values` in its trace.
    fn merge_values(&mut self, values: &[&OnnxValue]) -> Result<OnnxValue> {
        match values[0] {
            OnnxValue::Computed(output) => Ok(OnnxValue::output_of(self.new_positions[output.node], output.index)),
            OnnxValue::Ints(_) => self.merge_vectors(values, false),
            OnnxValue::Scalar(_) => self.merge_scalars(values),
            same_in_all => Ok(same_in_all.clone()),
        }
    }

    /// A scalar that differs between traces must be an integer, as when a sum is divided by a length.
    fn merge_scalars(&mut self, scalars: &[&OnnxValue]) -> Result<OnnxValue> {
        let (mut numbers, mut ints) = (Vec::new(), PerTrace::new());
        for scalar in scalars {
            let OnnxValue::Scalar(number) = scalar else { unreachable!("aligned values are of one kind") };
            numbers.push(*number);
            ints.push(number.to_i64());
        }
        if is_constant(&numbers) {
            return Ok(OnnxValue::Scalar(numbers[0]));
        }
        let dtype = numbers[0].kind().dtype();
        let matches_trace = |trace: usize, int: i64| {
            let exact = Number::I64(int);
            // A large count has been rounded if it has passed through an `f32`.
            let matches_rounded = || dtype.is_float() && exact.cast(DType::F32).cast(dtype) == numbers[trace];
            exact.cast(dtype) == numbers[trace] || matches_rounded()
        };
        let formula = self.find_formula(&ints, &matches_trace).ok_or_else(|| self.no_formula_error(&numbers))?;
        let vector = self.emit_formula(&formula);
        let scalar = self.merged.reshape(&vector, &[]);
        Ok(self.merged.cast(&scalar, DType::I64, dtype))
    }

    /// Merges vectors of integers element by element. With `may_infer_one`, one element that has no formula becomes -1.
    fn merge_vectors(&mut self, vectors: &[&OnnxValue], mut may_infer_one: bool) -> Result<OnnxValue> {
        let mut parts = Vec::new();
        for position in 0..vectors[0].as_ints().len() {
            let mut ints = PerTrace::new();
            for vector in vectors {
                ints.push(vector.as_ints()[position]);
            }
            let element = match self.merge_ints(&ints) {
                Some(element) => element,
                None if may_infer_one => {
                    may_infer_one = false;
                    OnnxValue::Ints(vec![-1])
                }
                None => {
                    return Err(self.no_formula_error(&ints.iter().map(|&int| Number::I64(int)).collect::<Vec<_>>()));
                }
            };
            // Constants in a row make one part.
            match (parts.last_mut(), element) {
                (Some(OnnxValue::Ints(earlier)), OnnxValue::Ints(constant)) => earlier.push(constant[0]),
                (_, element) => parts.push(element),
            }
        }
        Ok(match &parts[..] {
            [] => OnnxValue::Ints(Vec::new()),
            [only] => only.clone(),
            _ => self.merged.concat(parts, 0),
        })
    }

    /// A vector of one element, which is each of `ints` in its trace. `None` if they have no formula.
    fn merge_ints(&mut self, ints: &PerTrace) -> Option<OnnxValue> {
        if is_constant(ints) {
            return Some(OnnxValue::Ints(vec![ints[0]]));
        }
        if let Some(computed) = self.computed_ints.get(ints) {
            return Some(computed.clone());
        }
        let formula = self.find_formula(ints, &|trace, int| int == ints[trace])?;
        Some(self.emit_formula(&formula))
    }

    fn find_formula(&mut self, ints: &[i64], matches_trace: &dyn Fn(usize, i64) -> bool) -> Option<SizeExpr> {
        let formula = size_expr::find(ints, &self.known_sizes, self.axes.len(), matches_trace)?;
        self.breakpoints.append(&mut formula.breakpoints());
        Some(formula)
    }

    /// Adds the nodes that compute `formula`, as a vector of one element. Parts that are computed already are used
    /// again.
    fn emit_formula(&mut self, formula: &SizeExpr) -> OnnxValue {
        let mut ints = PerTrace::new();
        for trace in 0..self.graphs.len() {
            ints.push(formula.eval(&self.known_sizes, trace).expect("a formula that was found overflows in no trace"));
        }
        let value = match (formula, self.computed_ints.get(&ints)) {
            (SizeExpr::Constant(int), _) => return OnnxValue::Ints(vec![*int]),
            (_, Some(computed)) => return computed.clone(),
            (SizeExpr::Size(index), None) => {
                let (source, axis) = &self.size_sources[*index];
                self.merged.sizes_of(source, &[*axis])
            }
            (SizeExpr::Binary(function, a, b), None) => {
                let (a, b) = (self.emit_formula(a), self.emit_formula(b));
                scalar::binary(&mut self.merged, *function, &a, &b, DType::I64)
            }
        };
        self.computed_ints.entry(ints).or_insert(value).clone()
    }

    /// The error shows the first few different values of the number, and the points at which it has them.
    fn no_formula_error(&self, numbers: &[Number]) -> Error {
        let (mut shown, mut examples) = (Vec::new(), Vec::new());
        for (trace, &number) in numbers.iter().enumerate() {
            if shown.len() < MAX_SHOWN_VALUES && !shown.contains(&number) {
                shown.push(number);
                examples.push(format!("{number} at {}", describe_point(self.axes, &self.points[trace])));
            }
        }
        Error::invalid(
            OP,
            format_args!(
                "`{}` uses a number that is not of the form a·size + b, even if clamped or rounded: it is {}; {REMEDY}",
                self.merged.source_op,
                examples.join(", ")
            ),
        )
    }
}

fn is_constant<T: PartialEq>(values: &[T]) -> bool {
    values.iter().all(|value| *value == values[0])
}

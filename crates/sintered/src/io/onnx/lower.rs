//! From one trace to ONNX nodes: the walk, and the ops that only move elements.
//!
//! ONNX has no strides, so a copy that only changes a layout vanishes. Every value is held in the dtype of its kind
//! (`f32`, `f64`, `i64` or `bool`), because runtimes lack most kernels for the others. A narrower one is rounded to
//! its own dtype and widened again.

use sintered_core::internal::{ExportedGraph, ExportedInput, InOp, export_graph, require};
use sintered_ir::graph::{Node, Operand};
use sintered_ir::op::{ArgReduce, ArgSort, Combine, Op, Pad, Scan, View};
use sintered_ir::{Dims, Kind, Spec};

use super::graph::{Attribute, Graph, Wire};
use super::{OP, heavy, map, quiet, reduce, scalar};
use crate::{DType, Device, Error, Result, Tensor};

/// A value of the trace. Broadcasting is put off, since most ONNX ops do it themselves.
#[derive(Clone)]
pub(super) struct Value {
    pub wire: Wire,
    /// The shape on the wire, which broadcasts to `shape`.
    pub held: Dims,
    pub shape: Dims,
    pub dtype: DType,
}

pub(super) fn wide(dtype: DType) -> DType {
    Kind::of(dtype).dtype()
}

impl Value {
    pub fn new(wire: Wire, shape: &[usize], dtype: DType) -> Self {
        Self { wire, held: shape.into(), shape: shape.into(), dtype: wide(dtype) }
    }

    /// An input or a constant, which has its own dtype in the file.
    pub fn leaf(graph: &mut Graph, wire: &Wire, spec: &Spec) -> Self {
        let wire = graph.cast(wire, spec.dtype, wide(spec.dtype));
        graph.note_shape(&wire, spec.shape());
        Self::new(wire, spec.shape(), spec.dtype)
    }

    /// A wire that has the whole shape.
    pub fn whole(&self, graph: &mut Graph) -> Wire {
        if self.held == self.shape {
            return self.wire.clone();
        }
        graph.note_shape(&self.wire, &self.held);
        let whole = graph.op("Expand", &[&self.wire, &Wire::sizes(self.shape.iter().copied())]);
        graph.note_shape(&whole, &self.shape);
        whole
    }

    /// The sizes on the wire, with a 1 for each leading axis that it lacks.
    pub fn held_axes(&self) -> Dims {
        std::iter::repeat_n(1, self.shape.len() - self.held.len()).chain(self.held.iter().copied()).collect()
    }
}

/// Traces `f` on placeholders like `arguments`, which stand for `values`, and adds its ops to `graph`.
pub(super) fn function(
    graph: &mut Graph,
    arguments: &[Spec],
    devices: &[Device],
    values: &[Value],
    mut f: impl FnMut(Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<Vec<(Value, DType)>> {
    let trace = export_graph(OP, arguments, devices, &mut f)?;
    graph.traced_ops += trace.graph.nodes.len();
    let results: Vec<_> = trace.graph.outputs.iter().map(|output| output.operand.clone()).collect();
    require!(
        !trace.changes_state,
        OP,
        "the function changes a parameter or a buffer, such as a cache, and ONNX has no state"
    );

    let mut walk = Walk { trace: &trace, values: trace.graph.table(None), needed: trace.graph.table(false) };
    walk.mark(&results);
    walk.leaves(graph, values);
    for node in &trace.graph.nodes {
        if node.outputs.iter().any(|output| walk.needs(output)) {
            walk.lower(graph, node)?;
        }
    }
    Ok(results.iter().map(|result| (walk.read(result), result.spec.dtype)).collect())
}

pub(super) struct Walk<'a> {
    pub trace: &'a ExportedGraph,
    values: Vec<Option<Value>>,
    needed: Vec<bool>,
}

impl Walk<'_> {
    pub fn needs(&self, operand: &Operand) -> bool {
        self.needed[operand.value.index()]
    }

    /// In a trace an operand is its whole value, or a constant that is broadcast.
    pub fn read(&self, operand: &Operand) -> Value {
        let value = self.values[operand.value.index()].clone().expect("a value is written before it is read");
        Value { shape: operand.spec.shape().into(), ..value }
    }

    /// Checks of values are left out with everything else that no result depends on.
    fn mark(&mut self, results: &[Operand]) {
        results.iter().for_each(|result| self.needed[result.value.index()] = true);
        for node in self.trace.graph.nodes.iter().rev() {
            if node.outputs.iter().any(|output| self.needs(output)) {
                node.inputs.iter().for_each(|input| self.needed[input.value.index()] = true);
            }
        }
    }

    fn leaves(&mut self, graph: &mut Graph, arguments: &[Value]) {
        for (input, origin) in self.trace.graph.inputs.iter().zip(&self.trace.inputs) {
            let mut constant = |x: Tensor, state| Value::leaf(graph, &Wire::Tensor(x.clone(), state), x.spec());
            self.values[input.index()] = Some(match origin {
                ExportedInput::Argument(index) => arguments[*index].clone(),
                ExportedInput::State { id, value } => constant(value.clone(), Some(*id)),
                ExportedInput::Constant(x) => constant(unexpanded(x), None),
                // Only a random op reads a key, and that is refused by name.
                ExportedInput::RandomKey => Value::new(Wire::Absent, self.trace.graph[*input].shape(), DType::I64),
            });
        }
    }

    fn lower(&mut self, graph: &mut Graph, node: &Node) -> Result<()> {
        graph.origin = node.op.name();
        let inputs: Vec<_> = node.inputs.iter().map(|input| self.read(input)).collect();
        let outputs = match &node.op {
            Op::View(View::Expand(_)) | Op::Barrier(_) => inputs,
            Op::Map(op) => map::lower(graph, op, &inputs, &op.domain(&node.input_specs()).in_op(OP)?),
            _ => match self.own_form(graph, node, &inputs) {
                Some(values) => values,
                None => self.decompose(graph, node, &inputs)?,
            },
        };
        for (value, output) in outputs.into_iter().zip(&node.outputs) {
            graph.note_shape(&value.wire, &value.held);
            self.values[output.value.index()] = Some(value);
        }
        Ok(())
    }

    /// The results of an op that ONNX has too.
    fn own_form(&self, graph: &mut Graph, node: &Node, inputs: &[Value]) -> Option<Vec<Value>> {
        let wires = light(graph, node, inputs).map(|y| vec![y]).or_else(|| heavy::lower(graph, self, node, inputs))?;
        let only_moves = matches!(node.op, Op::View(_) | Op::Concat(_) | Op::Pad(_) | Op::Gather(_));
        let value = |(wire, output): (Wire, &Operand)| {
            let dtype = output.spec.dtype;
            let wire = if only_moves { wire } else { scalar::convert(graph, &wire, wide(dtype), dtype) };
            Value::new(wire, output.spec.shape(), dtype)
        };
        Some(wires.into_iter().zip(&node.outputs).map(value).collect())
    }

    /// An op that ONNX lacks goes as the lighter ops that it is made of.
    fn decompose(&self, graph: &mut Graph, node: &Node, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut is_out_of_reach = false;
        let parts = |inputs: Vec<Tensor>| {
            let inputs: Vec<_> = inputs.iter().collect();
            let parts = match &node.op {
                Op::Attention(op) if op.dropout.is_none() && !self.needs(&node.outputs[1]) => {
                    let y = quiet::attempt(|| heavy::attention(op, &inputs).ok()).flatten();
                    is_out_of_reach = y.is_none();
                    let refusal = "the scores of an attention are empty, or more than a tensor can hold";
                    return y.map(|y| vec![y]).ok_or_else(|| Error::invalid(OP, refusal));
                }
                op => sintered_core::internal::decompose(op, &inputs),
            };
            let refuse = |_| Error::invalid(OP, format_args!("the op `{}` has no ONNX form", node.op.name()));
            parts.map(|parts| parts.into_vec()).map_err(refuse)
        };
        let results = function(graph, &node.input_specs(), &vec![self.trace.device; inputs.len()], inputs, parts);
        graph.is_out_of_reach |= is_out_of_reach;
        Ok(results?.into_iter().map(|(value, _)| value).collect())
    }
}

/// `x` without its repeats, whose number may depend on a free axis.
fn unexpanded(x: &Tensor) -> Tensor {
    let repeated = x.spec().axes().enumerate().filter(|&(_, (len, stride))| len > 1 && stride == 0);
    repeated.fold(x.clone(), |x, (axis, _)| x.narrow(axis, 0, 1))
}

/// The ops that move, index or count elements.
fn light(graph: &mut Graph, node: &Node, inputs: &[Value]) -> Option<Wire> {
    let axis_is = |axis: usize| ("axis", Attribute::int(axis));
    let index = |value: usize| Wire::number(value as f64, DType::I64);
    let whole = |graph: &mut Graph, input: usize| inputs[input].whole(graph);
    // Runtimes do not order `bool`s.
    let ordered = |graph: &mut Graph| {
        let x = whole(graph, 0);
        if inputs[0].dtype == DType::Bool { graph.cast(&x, DType::Bool, DType::I64) } else { x }
    };
    Some(match &node.op {
        Op::View(view) => {
            let x = whole(graph, 0);
            match *view {
                View::Permute(ref axes) if axes.is_sorted() => x,
                View::Permute(ref axes) => graph.permute(&x, axes),
                View::Slice { axis, start, len, step } => graph.slice(&x, axis, [start, start + len * step, step]),
                _ => graph.reshape(&x, node.outputs[0].spec.shape()),
            }
        }
        Op::Concat(op) => {
            let parts = (0..inputs.len()).map(|input| whole(graph, input)).collect();
            graph.concat(parts, op.axis)
        }
        Op::Pad(Pad { shape, starts, steps, value }) if steps.iter().all(|&step| step == 1) => {
            let after = (0..shape.len()).map(|axis| shape[axis] - starts[axis] - inputs[0].shape[axis]);
            let (x, fill) = (whole(graph, 0), Wire::Number(value.cast(node.outputs[0].spec.dtype)));
            graph.op("Pad", &[&x, &Wire::sizes(starts.iter().copied().chain(after)), &fill])
        }
        Op::Gather(op) => {
            let (x, held, count) = (whole(graph, 0), inputs[1].held_axes(), inputs[1].shape[op.axis]);
            let is_list = held.iter().enumerate().all(|(axis, &size)| size == if axis == op.axis { count } else { 1 });
            let takes_slices = graph.facts.always(is_list);
            let ids = if takes_slices { graph.reshape(&inputs[1].wire, &[count]) } else { whole(graph, 1) };
            let ids = scalar::unwrapped_index(graph, &ids);
            graph.with(if takes_slices { "Gather" } else { "GatherElements" }, &[&x, &ids], vec![axis_is(op.axis)])
        }
        Op::Scatter(op) => {
            let [x, ids, values] = [0, 1, 2].map(|input| whole(graph, input));
            let ids = scalar::unwrapped_index(graph, &ids);
            let reduction = ("reduction", Attribute::Text(if op.combine == Combine::Add { "add" } else { "none" }));
            graph.with("ScatterElements", &[&x, &ids, &values], vec![axis_is(op.axis), reduction])
        }
        Op::Iota(op) => graph.op("Range", &[&index(0), &index(op.len), &index(1)]),
        &Op::ArgReduce(ArgReduce { axis, largest }) => {
            let x = ordered(graph);
            reduce::index_of_extreme(graph, &x, inputs[0].dtype, axis, largest)
        }
        &Op::ArgSort(ArgSort { descending, keep }) => {
            let inputs = vec![ordered(graph), Wire::sizes([keep])];
            graph.push("TopK", inputs, vec![("largest", Attribute::int(descending))], 2).swap_remove(1)
        }
        &Op::Scan(Scan { axis, reverse }) => reduce::running_sum(graph, &inputs[0], axis, reverse),
        _ => return None,
    })
}

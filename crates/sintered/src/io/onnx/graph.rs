//! A list of ONNX nodes with their constants in place, as one trace gives it.

use foldhash::HashMap;
use sintered_ir::{Dims, Number};

use crate::{DType, Tensor};

/// One output of one node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Port {
    pub node: usize,
    pub output: usize,
}

/// What a node reads.
#[derive(Clone)]
pub(super) enum Wire {
    Input(usize),
    Port(Port),
    /// A weight or some other constant, with the id of the state that it is the value of.
    Tensor(Tensor, Option<u64>),
    /// A vector of `i64`.
    Sizes(Vec<i64>),
    /// A tensor of rank 0.
    Number(Number),
    /// An optional input that is left out.
    Absent,
}

#[derive(Clone, PartialEq)]
pub(super) enum Attribute {
    Float(f32),
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
    Texts(Vec<&'static str>),
}

pub(super) type Attributes = Vec<(&'static str, Attribute)>;

pub(super) struct Node {
    pub op: &'static str,
    pub inputs: Vec<Wire>,
    pub attributes: Attributes,
    pub outputs: usize,
    /// The op of ours that it comes from, for errors.
    pub origin: &'static str,
    /// For a node that checks something, its name, which a runtime shows when it fails.
    pub message: Option<String>,
}

#[derive(Default)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    /// The shapes of the inputs.
    pub inputs: Vec<Dims>,
    /// The shapes of the ports that hold a value of the trace.
    pub shapes: HashMap<Port, Dims>,
    /// Each with the dtype and shape that it has in the file.
    pub outputs: Vec<(Wire, DType, Dims)>,
    /// The origin of the nodes that are added next.
    pub origin: &'static str,
    /// The number of ops that the function ran, whether or not a result needs them.
    pub traced_ops: usize,
    pub facts: Facts,
    /// Whether the function takes these sizes, but the parts of one of its ops do not.
    pub is_out_of_reach: bool,
}

/// What the choices between two ONNX forms rest on, in the order in which they are made. Every trace must make the same
/// choice, so the special form is taken only while its fact has had one value in all of them.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Facts {
    /// `None` for a fact that has changed, or has ruled out the special form.
    values: Vec<Option<usize>>,
    next: usize,
}

impl Facts {
    /// The same facts, for the start of another trace.
    pub fn rewound(&self) -> Self {
        Self { values: self.values.clone(), next: 0 }
    }

    /// Whether `value` is present, and was the same at this point of every earlier trace.
    pub fn steady(&mut self, value: Option<usize>) -> bool {
        if self.next == self.values.len() {
            self.values.push(value);
        }
        let known = &mut self.values[self.next];
        self.next += 1;
        *known = known.filter(|&known| Some(known) == value);
        known.is_some()
    }

    /// Whether `holds`, as it did at this point of every earlier trace.
    pub fn always(&mut self, holds: bool) -> bool {
        self.steady(holds.then_some(0))
    }
}

impl Wire {
    pub fn sizes(sizes: impl IntoIterator<Item = usize>) -> Self {
        Self::Sizes(sizes.into_iter().map(|size| size as i64).collect())
    }

    pub fn port(&self) -> Option<Port> {
        if let Self::Port(port) = *self { Some(port) } else { None }
    }

    /// The integers, if this is a constant vector of them.
    pub fn as_sizes(&self) -> &[i64] {
        if let Self::Sizes(sizes) = self { sizes } else { &[] }
    }

    /// A number that can stand beside values of `dtype`.
    pub fn number(value: f64, dtype: DType) -> Self {
        Self::Number(Number::F64(value).cast(dtype))
    }
}

impl Node {
    /// The same op on other inputs.
    pub fn on(&self, inputs: Vec<Wire>) -> Self {
        Self { inputs, attributes: self.attributes.clone(), message: self.message.clone(), ..*self }
    }
}

impl Attribute {
    pub fn int(value: impl Into<usize>) -> Self {
        Self::Int(value.into() as i64)
    }

    pub fn ints(values: impl IntoIterator<Item = usize>) -> Self {
        Self::Ints(values.into_iter().map(|value| value as i64).collect())
    }
}

/// ONNX's number for a dtype.
pub(super) fn type_code(dtype: DType) -> i64 {
    match dtype {
        DType::F32 => 1,
        DType::U8 => 2,
        DType::I32 => 6,
        DType::I64 => 7,
        DType::Bool => 9,
        DType::F16 => 10,
        DType::F64 => 11,
        DType::BF16 => 16,
        _ => unreachable!("{dtype} has no ONNX type"),
    }
}

impl Graph {
    pub fn push(&mut self, op: &'static str, inputs: Vec<Wire>, attributes: Attributes, outputs: usize) -> Vec<Wire> {
        self.add(Node { op, inputs, attributes, outputs, origin: self.origin, message: None })
    }

    /// Adds a node, and gives its outputs.
    pub fn add(&mut self, node: Node) -> Vec<Wire> {
        let outputs = node.outputs;
        self.nodes.push(node);
        (0..outputs).map(|output| Wire::Port(Port { node: self.nodes.len() - 1, output })).collect()
    }

    /// Adds a node with one output.
    pub fn with(&mut self, op: &'static str, inputs: &[&Wire], attributes: Attributes) -> Wire {
        self.push(op, inputs.iter().copied().cloned().collect(), attributes, 1).swap_remove(0)
    }

    /// Adds a node with one output and no attributes.
    pub fn op(&mut self, op: &'static str, inputs: &[&Wire]) -> Wire {
        self.with(op, inputs, Vec::new())
    }

    pub fn cast(&mut self, x: &Wire, from: DType, to: DType) -> Wire {
        if from == to { x.clone() } else { self.with("Cast", &[x], vec![("to", Attribute::Int(type_code(to)))]) }
    }

    pub fn reshape(&mut self, x: &Wire, shape: &[usize]) -> Wire {
        self.op("Reshape", &[x, &Wire::sizes(shape.iter().copied())])
    }

    pub fn note_shape(&mut self, x: &Wire, shape: &[usize]) {
        self.shapes.extend(x.port().map(|port| (port, shape.into())));
    }

    pub fn shape_of<'a>(&'a self, x: &'a Wire) -> Option<&'a [usize]> {
        match x {
            Wire::Input(input) => Some(&self.inputs[*input]),
            Wire::Port(port) => self.shapes.get(port).map(|shape| &shape[..]),
            Wire::Tensor(x, _) => Some(x.shape()),
            Wire::Number(_) => Some(&[]),
            Wire::Sizes(_) | Wire::Absent => None,
        }
    }

    /// The sizes of some axes of `x`, read when the model runs.
    pub fn sizes_of(&mut self, x: &Wire, axes: impl IntoIterator<Item = usize>) -> Wire {
        let shape = self.op("Shape", &[x]);
        self.op("Gather", &[&shape, &Wire::sizes(axes)])
    }

    /// Zeros in the shape of the `bool`s `wrong`, unless one of those is true: then the model fails with `message`.
    /// ONNX has no assertion, so this is an index out of range.
    pub fn zeros_unless(&mut self, wrong: &Wire, message: String) -> Wire {
        let index = self.cast(wrong, DType::Bool, DType::I64);
        let zeros = self.op("Gather", &[&Wire::sizes([0]), &index]);
        self.nodes.last_mut().expect("a node has just been added").message = Some(message);
        zeros
    }

    pub fn permute(&mut self, x: &Wire, axes: &[usize]) -> Wire {
        self.with("Transpose", &[x], vec![("perm", Attribute::ints(axes.iter().copied()))])
    }

    pub fn concat(&mut self, parts: Vec<Wire>, axis: usize) -> Wire {
        self.push("Concat", parts, vec![("axis", Attribute::int(axis))], 1).swap_remove(0)
    }

    /// The entries from `start` up to `end` of an axis.
    pub fn slice(&mut self, x: &Wire, axis: usize, [start, end, step]: [usize; 3]) -> Wire {
        let [starts, ends, axes, steps] = [start, end, axis, step].map(|size| Wire::sizes([size]));
        self.op("Slice", &[x, &starts, &ends, &axes, &steps])
    }
}

//! The bytes of an ONNX file: the dozen Protocol Buffers messages of `onnx.proto` that a model needs.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use super::graph::{Attribute, Graph, Node, Port, Wire, type_code};
use crate::io::encoding::{byte_len, encode};
use crate::{DType, Tensor};

const IR_VERSION: i64 = 8;
const OPSET: i64 = 18;

/// An input or an output of the model.
pub(super) struct Signature {
    pub name: String,
    pub dtype: DType,
    pub axes: Vec<Axis>,
}

pub(super) enum Axis {
    Fixed(usize),
    Named(String),
}

/// A message, with the values of its tensors left where they are until it is written.
#[derive(Default)]
pub(super) struct Message {
    /// Each run of bytes is followed by a tensor's values.
    done: Vec<(Vec<u8>, Tensor)>,
    bytes: Vec<u8>,
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.push(value as u8);
        self
    }

    fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).raw(&value.to_le_bytes())
    }

    fn sized(self, field: u64, len: usize) -> Self {
        self.varint(field << 3 | 2).varint(len as u64)
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend(bytes);
        self
    }

    fn text(self, field: u64, text: &str) -> Self {
        self.sized(field, text.len()).raw(text.as_bytes())
    }

    fn then(mut self, tensor: Tensor) -> Self {
        self.done.push((std::mem::take(&mut self.bytes), tensor));
        self
    }

    fn child(self, field: u64, child: Self) -> Self {
        let start = self.sized(field, child.len());
        child.done.into_iter().fold(start, |all, (bytes, tensor)| all.raw(&bytes).then(tensor)).raw(&child.bytes)
    }

    fn children(self, field: u64, children: impl IntoIterator<Item = Self>) -> Self {
        children.into_iter().fold(self, |all, child| all.child(field, child))
    }

    pub fn len(&self) -> usize {
        self.done.iter().map(|(bytes, tensor)| bytes.len() + byte_len(tensor)).sum::<usize>() + self.bytes.len()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.done.iter().try_for_each(|(bytes, tensor)| out.write_all(bytes).and_then(|()| encode(tensor, out)))?;
        out.write_all(&self.bytes)
    }
}

fn message() -> Message {
    Message::default()
}

/// A `ModelProto`. Each output of `graph` must be a port of its own.
pub(super) fn model(
    graph: &Graph,
    inputs: &[Signature],
    outputs: &[Signature],
    weights: &HashMap<u64, String>,
) -> Message {
    let taken = inputs.iter().chain(outputs).map(|signature| signature.name.clone()).collect();
    let mut names =
        Names { inputs, weights, taken, ports: HashMap::new(), constants: HashMap::new(), tensors: Vec::new() };
    for ((wire, ..), output) in graph.outputs.iter().zip(outputs) {
        if let Wire::Port(port) = wire {
            names.ports.insert(*port, output.name.clone());
        }
    }
    let nodes: Vec<_> = graph.nodes.iter().enumerate().map(|(index, node)| names.node(index, node)).collect();
    let graph = message().children(1, nodes).text(2, "main").children(5, names.tensors);
    let graph = graph.children(11, inputs.iter().map(value_info)).children(12, outputs.iter().map(value_info));
    let header = message().int(1, IR_VERSION).text(2, "sintered").text(3, env!("CARGO_PKG_VERSION"));
    header.child(7, graph).child(8, message().text(1, "").int(2, OPSET))
}

fn value_info(signature: &Signature) -> Message {
    let axes = signature.axes.iter().map(|axis| match axis {
        Axis::Fixed(size) => message().int(1, *size as i64),
        Axis::Named(name) => message().text(2, name),
    });
    let tensor = message().int(1, type_code(signature.dtype)).child(2, message().children(1, axes));
    message().text(1, &signature.name).child(2, message().child(1, tensor))
}

fn attribute((name, value): &(&str, Attribute)) -> Message {
    let named = message().text(1, name);
    match value {
        Attribute::Float(value) => named.float(2, *value).int(20, 1),
        Attribute::Int(value) => named.int(3, *value).int(20, 2),
        Attribute::Text(value) => named.text(4, value).int(20, 3),
        Attribute::Ints(values) => values.iter().fold(named, |all, &value| all.int(8, value)).int(20, 7),
        Attribute::Texts(values) => values.iter().fold(named, |all, value| all.text(9, value)).int(20, 8),
    }
}

/// What makes two constants one.
#[derive(PartialEq, Eq, Hash)]
enum Constant {
    At(usize),
    Sizes(Vec<i64>),
    Number(sintered_ir::Number),
}

/// Gives each wire a name of its own, and gathers the constants.
struct Names<'a> {
    inputs: &'a [Signature],
    weights: &'a HashMap<u64, String>,
    taken: HashSet<String>,
    ports: HashMap<Port, String>,
    constants: HashMap<Constant, String>,
    tensors: Vec<Message>,
}

impl Names<'_> {
    fn node(&mut self, index: usize, node: &Node) -> Message {
        let mut proto = node.inputs.iter().fold(message(), |all, input| all.text(1, &self.of(input)));
        for port in (0..node.outputs).map(|output| Port { node: index, output }) {
            let name = self.ports.get(&port).cloned().unwrap_or_else(|| self.fresh(format!("{}_{index}", node.op)));
            proto = proto.text(2, &name);
            self.ports.insert(port, name);
        }
        let name = node
            .message
            .as_ref()
            .map_or_else(|| format!("{}_{index}", node.origin), |text| format!("{text} ({index})"));
        proto.text(3, &name).text(4, node.op).children(5, node.attributes.iter().map(attribute))
    }

    fn of(&mut self, wire: &Wire) -> String {
        let (key, tensor, state) = match wire {
            Wire::Absent => return String::new(),
            Wire::Input(input) => return self.inputs[*input].name.clone(),
            Wire::Port(port) => return self.ports[port].clone(),
            Wire::Tensor(tensor, state) => (Constant::At(tensor.address()), tensor.clone(), *state),
            Wire::Sizes(sizes) => (Constant::Sizes(sizes.clone()), Tensor::from_slice(sizes, sizes.len()), None),
            Wire::Number(number) => (Constant::Number(*number), Tensor::from_number(*number), None),
        };
        if let Some(name) = self.constants.get(&key) {
            return name.clone();
        }
        let given = state.and_then(|state| self.weights.get(&state)).filter(|name| !name.is_empty()).cloned();
        let kind = if state.is_some() { "weight" } else { "constant" };
        let name = self.fresh(given.unwrap_or_else(|| format!("{kind}_{}", self.tensors.len())));
        let sizes = tensor.shape().iter().fold(message(), |all, &size| all.int(1, size as i64));
        self.tensors
            .push(sizes.int(2, type_code(tensor.dtype())).text(8, &name).sized(9, byte_len(&tensor)).then(tensor));
        self.constants.entry(key).or_insert(name).clone()
    }

    fn fresh(&mut self, mut name: String) -> String {
        while !self.taken.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}

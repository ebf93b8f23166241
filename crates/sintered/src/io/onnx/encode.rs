//! The bytes of an ONNX file: the few Protocol Buffers messages of `onnx.proto` that a model needs.

use std::io::{self, Write};

use foldhash::{HashMap, HashSet};
use sintered_ir::Number;

use super::graph::{Attribute, NamedAttribute, NodeOutput, OnnxGraph, OnnxNode, OnnxValue, type_code};
use super::signature::{Dimension, TensorSignature};
use crate::Tensor;
use crate::io::encoding::{byte_len, encode};
use crate::io::protobuf::ProtoWriter;

const IR_VERSION: i64 = 8;
const OPSET_VERSION: i64 = 18;

/// The numbers that `onnx.proto` gives the fields. Each name starts with that of the message.
mod field {
    pub const MODEL_IR_VERSION: u32 = 1;
    pub const MODEL_PRODUCER_NAME: u32 = 2;
    pub const MODEL_PRODUCER_VERSION: u32 = 3;
    pub const MODEL_GRAPH: u32 = 7;
    pub const MODEL_OPSET_IMPORT: u32 = 8;

    pub const OPSET_DOMAIN: u32 = 1;
    pub const OPSET_VERSION: u32 = 2;

    pub const GRAPH_NODE: u32 = 1;
    pub const GRAPH_NAME: u32 = 2;
    pub const GRAPH_INITIALIZER: u32 = 5;
    pub const GRAPH_INPUT: u32 = 11;
    pub const GRAPH_OUTPUT: u32 = 12;

    pub const NODE_INPUT: u32 = 1;
    pub const NODE_OUTPUT: u32 = 2;
    pub const NODE_NAME: u32 = 3;
    pub const NODE_OP_TYPE: u32 = 4;
    pub const NODE_ATTRIBUTE: u32 = 5;

    pub const ATTRIBUTE_NAME: u32 = 1;
    pub const ATTRIBUTE_FLOAT: u32 = 2;
    pub const ATTRIBUTE_INT: u32 = 3;
    pub const ATTRIBUTE_STRING: u32 = 4;
    pub const ATTRIBUTE_INTS: u32 = 8;
    pub const ATTRIBUTE_STRINGS: u32 = 9;
    pub const ATTRIBUTE_TYPE: u32 = 20;

    pub const TENSOR_DIMS: u32 = 1;
    pub const TENSOR_DATA_TYPE: u32 = 2;
    pub const TENSOR_NAME: u32 = 8;
    pub const TENSOR_RAW_DATA: u32 = 9;

    pub const VALUE_INFO_NAME: u32 = 1;
    pub const VALUE_INFO_TYPE: u32 = 2;
    pub const TYPE_TENSOR_TYPE: u32 = 1;
    pub const TENSOR_TYPE_ELEM_TYPE: u32 = 1;
    pub const TENSOR_TYPE_SHAPE: u32 = 2;
    pub const SHAPE_DIM: u32 = 1;
    pub const DIMENSION_VALUE: u32 = 1;
    pub const DIMENSION_PARAM: u32 = 2;
}

/// A `ModelProto`, whose constants stay in their tensors until it is written.
pub(super) struct EncodedModel {
    /// The model's first fields, up to the length of its graph.
    opening: ProtoWriter,
    nodes: ProtoWriter,
    initializers: Vec<OnnxInitializer>,
    /// The graph's inputs and outputs, and then the rest of the model.
    closing: ProtoWriter,
}

/// A constant of the graph.
struct OnnxInitializer {
    /// All the bytes of its field that come before the values.
    header: ProtoWriter,
    values: Tensor,
}

impl EncodedModel {
    /// Each output of `graph` must come from a node of its own. `weight_names` has names by the id of their state.
    pub fn new(
        graph: &OnnxGraph,
        inputs: &[TensorSignature],
        outputs: &[TensorSignature],
        weight_names: &HashMap<u64, String>,
    ) -> Self {
        let mut encoder = NodeEncoder::new(graph, inputs, outputs, weight_names);
        let mut nodes = ProtoWriter::default();
        for (index, node) in graph.nodes.iter().enumerate() {
            nodes.message(field::GRAPH_NODE, &encoder.node(index, node));
        }
        nodes.string(field::GRAPH_NAME, "main");

        let mut closing = ProtoWriter::default();
        for input in inputs {
            closing.message(field::GRAPH_INPUT, &value_info(input));
        }
        for output in outputs {
            closing.message(field::GRAPH_OUTPUT, &value_info(output));
        }
        let mut model = Self { opening: ProtoWriter::default(), nodes, initializers: encoder.initializers, closing };

        // So far it holds just the fields of the graph. The model's own fields go round those.
        let graph_len = model.len();
        model.opening.int(field::MODEL_IR_VERSION, IR_VERSION);
        model.opening.string(field::MODEL_PRODUCER_NAME, "sintered");
        model.opening.string(field::MODEL_PRODUCER_VERSION, env!("CARGO_PKG_VERSION"));
        model.opening.start_field(field::MODEL_GRAPH, graph_len);
        let mut opset = ProtoWriter::default();
        opset.string(field::OPSET_DOMAIN, "").int(field::OPSET_VERSION, OPSET_VERSION);
        model.closing.message(field::MODEL_OPSET_IMPORT, &opset);
        model
    }

    /// The bytes that [`write`](Self::write) writes.
    pub fn len(&self) -> usize {
        let mut len = self.opening.len() + self.nodes.len() + self.closing.len();
        for initializer in &self.initializers {
            len += initializer.header.len() + byte_len(&initializer.values);
        }
        len
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.opening.bytes())?;
        out.write_all(self.nodes.bytes())?;
        for initializer in &self.initializers {
            out.write_all(initializer.header.bytes())?;
            encode(&initializer.values, out)?;
        }
        out.write_all(self.closing.bytes())
    }
}

impl OnnxInitializer {
    fn new(name: &str, values: Tensor) -> Self {
        let mut tensor = ProtoWriter::default();
        for &size in values.shape() {
            tensor.int(field::TENSOR_DIMS, size as i64);
        }
        tensor.int(field::TENSOR_DATA_TYPE, type_code(values.dtype())).string(field::TENSOR_NAME, name);
        tensor.start_field(field::TENSOR_RAW_DATA, byte_len(&values));

        let mut header = ProtoWriter::default();
        header.start_field(field::GRAPH_INITIALIZER, tensor.len() + byte_len(&values)).raw(tensor.bytes());
        Self { header, values }
    }
}

fn value_info(signature: &TensorSignature) -> ProtoWriter {
    let mut shape = ProtoWriter::default();
    for dimension in &signature.shape {
        let mut proto = ProtoWriter::default();
        match dimension {
            Dimension::Fixed(size) => proto.int(field::DIMENSION_VALUE, *size as i64),
            Dimension::Named(name) => proto.string(field::DIMENSION_PARAM, name),
        };
        shape.message(field::SHAPE_DIM, &proto);
    }
    let mut tensor_type = ProtoWriter::default();
    tensor_type.int(field::TENSOR_TYPE_ELEM_TYPE, type_code(signature.dtype)).message(field::TENSOR_TYPE_SHAPE, &shape);
    let mut value_type = ProtoWriter::default();
    value_type.message(field::TYPE_TENSOR_TYPE, &tensor_type);
    let mut info = ProtoWriter::default();
    info.string(field::VALUE_INFO_NAME, &signature.name).message(field::VALUE_INFO_TYPE, &value_type);
    info
}

fn attribute((name, value): &NamedAttribute) -> ProtoWriter {
    let mut proto = ProtoWriter::default();
    proto.string(field::ATTRIBUTE_NAME, name);
    // Each arm gives ONNX's number for its type of attribute.
    let attribute_type = match value {
        Attribute::Float(value) => {
            proto.float(field::ATTRIBUTE_FLOAT, *value);
            1
        }
        Attribute::Int(value) => {
            proto.int(field::ATTRIBUTE_INT, *value);
            2
        }
        Attribute::Text(value) => {
            proto.string(field::ATTRIBUTE_STRING, value);
            3
        }
        Attribute::Ints(values) => {
            for &value in values {
                proto.int(field::ATTRIBUTE_INTS, value);
            }
            7
        }
        Attribute::Texts(values) => {
            for value in values {
                proto.string(field::ATTRIBUTE_STRINGS, value);
            }
            8
        }
    };
    proto.int(field::ATTRIBUTE_TYPE, attribute_type);
    proto
}

/// Constants with equal keys share one initializer.
#[derive(PartialEq, Eq, Hash)]
enum ConstantKey {
    TensorAddress(usize),
    Ints(Vec<i64>),
    Scalar(Number),
}

/// Encodes nodes in their order. On the way it gives each value a name of its own, and gathers the initializers.
struct NodeEncoder<'a> {
    inputs: &'a [TensorSignature],
    weight_names: &'a HashMap<u64, String>,
    used_names: HashSet<String>,
    /// For each output of each node, its name, which is empty until it has been given one.
    output_names: Vec<Vec<String>>,
    constant_names: HashMap<ConstantKey, String>,
    initializers: Vec<OnnxInitializer>,
}

impl<'a> NodeEncoder<'a> {
    fn new(
        graph: &OnnxGraph,
        inputs: &'a [TensorSignature],
        outputs: &[TensorSignature],
        weight_names: &'a HashMap<u64, String>,
    ) -> Self {
        let mut used_names = HashSet::default();
        for input in inputs {
            used_names.insert(input.name.clone());
        }
        let mut output_names = Vec::new();
        for node in &graph.nodes {
            output_names.push(vec![String::new(); node.output_shapes.len()]);
        }
        for (position, output) in outputs.iter().enumerate() {
            used_names.insert(output.name.clone());
            if let Some(NodeOutput { node, index }) = graph.outputs[position].value.producer() {
                output_names[node][index] = output.name.clone();
            }
        }
        let (constant_names, initializers) = (HashMap::default(), Vec::new());
        Self { inputs, weight_names, used_names, output_names, constant_names, initializers }
    }

    fn node(&mut self, index: usize, node: &OnnxNode) -> ProtoWriter {
        let mut proto = ProtoWriter::default();
        for input in &node.inputs {
            proto.string(field::NODE_INPUT, &self.name_of(input));
        }
        for output in 0..node.output_shapes.len() {
            if self.output_names[index][output].is_empty() {
                self.output_names[index][output] = self.unused_name(format!("{}_{index}", node.op));
            }
            proto.string(field::NODE_OUTPUT, &self.output_names[index][output]);
        }
        let name = match &node.failure_message {
            Some(message) => format!("{message} ({index})"),
            None => format!("{}_{index}", node.source_op),
        };
        proto.string(field::NODE_NAME, &name).string(field::NODE_OP_TYPE, node.op);
        for named in &node.attributes {
            proto.message(field::NODE_ATTRIBUTE, &attribute(named));
        }
        proto
    }

    fn name_of(&mut self, value: &OnnxValue) -> String {
        match value {
            OnnxValue::Absent => String::new(),
            OnnxValue::Input(input) => self.inputs[*input].name.clone(),
            OnnxValue::Computed(output) => self.output_names[output.node][output.index].clone(),
            OnnxValue::Tensor { tensor, state_id } => {
                self.constant_name(ConstantKey::TensorAddress(tensor.address()), tensor.clone(), *state_id)
            }
            OnnxValue::Ints(ints) => {
                self.constant_name(ConstantKey::Ints(ints.clone()), Tensor::from_slice(ints, ints.len()), None)
            }
            OnnxValue::Scalar(number) => {
                self.constant_name(ConstantKey::Scalar(*number), Tensor::from_number(*number), None)
            }
        }
    }

    /// The name of a constant's initializer, which is added if this is its first use.
    fn constant_name(&mut self, key: ConstantKey, values: Tensor, state_id: Option<u64>) -> String {
        if let Some(name) = self.constant_names.get(&key) {
            return name.clone();
        }
        let wanted = match state_id.map(|id| self.weight_names.get(&id)) {
            Some(Some(given)) if !given.is_empty() => given.clone(),
            Some(_) => format!("weight_{}", self.initializers.len()),
            None => format!("constant_{}", self.initializers.len()),
        };
        let name = self.unused_name(wanted);
        self.initializers.push(OnnxInitializer::new(&name, values));
        self.constant_names.insert(key, name.clone());
        name
    }

    /// Claims `name`, with underscores added until no other value has it.
    fn unused_name(&mut self, mut name: String) -> String {
        while !self.used_names.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}

//! The graph that a trace records and that passes rewrite: a list of nodes in dependency order.
//!
//! A *value* is a block of memory. A *node* is one op, which reads and writes values through *operands*: views with
//! their own shape, strides and offset. The graph is in static single assignment form, so each value is written by one
//! node, its *producer*, and is never changed. The nodes that read it are its *consumers*.
//!
//! A graph prints with one node on each line. This one reads its input transposed:
//!
//! ```text
//! %0: f32[2, 3] = input
//! %1: f32[3, 2] = map(%0 as f32[3, 2] by [1, 3]) { t0 = exp(in0); -> t0 }
//! return %1
//! ```

mod print;
mod verify;

use std::hash::{Hash, Hasher};
use std::ops::{Index, IndexMut};

use crate::op::Op;
use crate::{Layout, Spec};

/// A value of a [`Graph`]. It indexes the graph, and any table from [`Graph::table`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(u32);

impl ValueId {
    /// Its position among the graph's values.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

macro_rules! index_by_value {
    ($table:ty) => {
        impl<T> Index<ValueId> for $table {
            type Output = T;

            fn index(&self, value: ValueId) -> &T {
                &self[value.index()]
            }
        }

        impl<T> IndexMut<ValueId> for $table {
            fn index_mut(&mut self, value: ValueId) -> &mut T {
                &mut self[value.index()]
            }
        }
    };
}

index_by_value!([T]);
index_by_value!(Vec<T>);

/// A view of a value, through which a node reads or writes it.
#[derive(Debug, Eq)]
pub struct Operand {
    /// The value.
    pub value: ValueId,
    /// The view's dtype, which is the value's, and its layout.
    pub spec: Spec,
    /// Elements from the value's first to the view's.
    pub offset: usize,
}

// The methods of a layout are inlined for the sake of eager ops. Passes call them from hundreds of places that are not
// hot, so they go through these methods, which are compiled once. That shortens the build by seconds.
impl Clone for Operand {
    #[inline(never)]
    fn clone(&self) -> Self {
        Self { value: self.value, spec: self.spec.clone(), offset: self.offset }
    }
}

impl PartialEq for Operand {
    #[inline(never)]
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value && self.offset == other.offset && self.spec == other.spec
    }
}

impl Hash for Operand {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.value, &self.spec, self.offset).hash(state);
    }
}

impl Operand {
    /// The number of elements in the view.
    #[inline(never)]
    pub fn numel(&self) -> usize {
        self.spec.numel()
    }

    /// The number of places from the view's first element to its last, both included.
    #[inline(never)]
    pub fn span(&self) -> usize {
        self.spec.span()
    }

    /// The bytes from the view's first element to the end of its last.
    pub fn bytes(&self) -> usize {
        self.span() * self.spec.dtype.size()
    }

    /// Another view from the same first element.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { value: self.value, spec: Spec::new(self.spec.dtype, layout), offset: self.offset }
    }

    /// The transpose, if this is a matrix.
    pub fn transposed(&self) -> Option<Self> {
        Some(self.with_layout(self.spec.permute(&[1, 0]).ok()?))
    }
}

/// One op. Each output is a view that covers its value exactly, except that of a view op, which is another name for
/// part of its input.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// What it reads.
    pub inputs: Vec<Operand>,
    /// What it writes.
    pub outputs: Vec<Operand>,
    /// Whether it may fail. If so it is never dropped, and it runs before any state is overwritten.
    pub can_fail: bool,
}

impl Node {
    /// A node that can fail if its op can.
    pub fn new(op: impl Into<Op>, inputs: Vec<Operand>, outputs: Vec<Operand>) -> Self {
        Self::from_op(op.into(), inputs, outputs)
    }

    fn from_op(op: Op, inputs: Vec<Operand>, outputs: Vec<Operand>) -> Self {
        Self { can_fail: op.can_fail(), op, inputs, outputs }
    }

    /// The specs of the inputs.
    pub fn input_specs(&self) -> Vec<Spec> {
        specs(&self.inputs)
    }

    /// The specs of the outputs.
    pub fn output_specs(&self) -> Vec<Spec> {
        specs(&self.outputs)
    }

    /// The inputs, and then the outputs.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.inputs.iter().chain(&self.outputs)
    }

    /// Whether it writes the value of one of these operands.
    pub fn writes_any(&self, operands: &[Operand]) -> bool {
        operands.iter().any(|operand| self.output_index(operand.value).is_some())
    }

    /// Which of its outputs writes `value`, if one does.
    pub fn output_index(&self, value: ValueId) -> Option<usize> {
        self.outputs.iter().position(|output| output.value == value)
    }

    /// See [`crate::op::Primitive::flops`].
    pub fn flops(&self) -> f64 {
        self.op.flops(&self.input_specs(), &self.output_specs())
    }

    /// Whether this output can take the memory of `value`: the node reads it only as that output is laid out.
    pub fn can_overwrite(&self, value: ValueId, output: usize) -> bool {
        for (index, input) in self.inputs.iter().enumerate() {
            if input.value == value {
                let lies_alike = input.offset == 0 && input.spec == self.outputs[output].spec;
                if !lies_alike || !self.op.may_overwrite(index, output) {
                    return false;
                }
            }
        }
        true
    }

    /// If this is a map, records the shape and order that it runs in, which otherwise follow its inputs. A pass must do
    /// so before it changes their layouts.
    pub(crate) fn fix_map_domain(&mut self) {
        if let Op::Map(map) = &mut self.op {
            map.domain = map.domain(&specs(&self.inputs)).ok();
        }
    }
}

fn specs(operands: &[Operand]) -> Vec<Spec> {
    operands.iter().map(|operand| operand.spec.clone()).collect()
}

/// Sets the entry of each operand's value in a table of flags.
pub(crate) fn mark(flags: &mut [bool], operands: &[Operand]) {
    for operand in operands {
        flags[operand.value] = true;
    }
}

/// Whether the value of some operand has its entry set in a table of flags.
pub(crate) fn any_marked(flags: &[bool], operands: &[Operand]) -> bool {
    operands.iter().any(|operand| flags[operand.value])
}

/// What becomes of an output of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// It goes to new memory.
    Fresh,
    /// It overwrites state that the graph does not read, and that must survive a failure.
    State,
    /// It overwrites the input with this index, which has its spec and must survive a failure.
    Replaces(usize),
}

impl Destination {
    /// Whether the output overwrites state.
    pub fn is_state(self) -> bool {
        self != Self::Fresh
    }
}

/// A result of a graph.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its elements. In a plan this covers a value that is no other output.
    pub operand: Operand,
    /// Where they go.
    pub destination: Destination,
}

/// A directed acyclic graph of ops.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// The spec of each value, as it was first made. Values that no node writes any more stay in the list.
    pub values: Vec<Spec>,
    /// The values that come from outside.
    pub inputs: Vec<ValueId>,
    /// Each reads only inputs and what earlier ones write.
    pub nodes: Vec<Node>,
    /// What is kept.
    pub outputs: Vec<Output>,
}

impl Index<ValueId> for Graph {
    type Output = Spec;

    fn index(&self, value: ValueId) -> &Spec {
        &self.values[value]
    }
}

impl Graph {
    /// Adds a value that nothing writes yet, and gives the whole of it.
    pub fn new_value(&mut self, spec: Spec) -> Operand {
        self.values.push(spec);
        self.whole(ValueId(self.values.len() as u32 - 1))
    }

    /// Adds an input.
    pub fn add_input(&mut self, spec: Spec) -> Operand {
        let input = self.new_value(spec);
        self.inputs.push(input.value);
        input
    }

    /// Adds a node that writes new values of these specs, and gives them.
    pub fn push(&mut self, op: impl Into<Op>, inputs: Vec<Operand>, outputs: &[Spec]) -> Vec<Operand> {
        self.push_op(op.into(), inputs, outputs)
    }

    fn push_op(&mut self, op: Op, inputs: Vec<Operand>, outputs: &[Spec]) -> Vec<Operand> {
        let mut written = Vec::with_capacity(outputs.len());
        for spec in outputs {
            written.push(self.new_value(spec.clone()));
        }
        self.nodes.push(Node::from_op(op, inputs, written.clone()));
        written
    }

    /// Adds a node that writes one new value, and gives that.
    pub(crate) fn push_single(&mut self, op: Op, inputs: Vec<Operand>, output: &Spec) -> Operand {
        self.push_op(op, inputs, std::slice::from_ref(output)).swap_remove(0)
    }

    /// A value as it was first made.
    #[inline(never)]
    pub fn whole(&self, value: ValueId) -> Operand {
        Operand { value, spec: self[value].clone(), offset: 0 }
    }

    /// The size of a value.
    #[inline(never)]
    pub fn bytes(&self, value: ValueId) -> usize {
        self[value].bytes()
    }

    /// Whether the view has each element of its value exactly once, and no gaps.
    pub fn covers(&self, operand: &Operand) -> bool {
        operand.spec.is_dense() && operand.bytes() == self.bytes(operand.value)
    }

    /// A table with one entry for each value.
    pub fn table<T: Clone>(&self, entry: T) -> Vec<T> {
        vec![entry; self.values.len()]
    }

    /// For each value, the position of the node that writes it.
    pub fn writers(&self) -> Vec<Option<usize>> {
        self.last_positions(|node| &node.outputs)
    }

    /// For each value, the position of the last node that reads it.
    pub fn last_readers(&self) -> Vec<Option<usize>> {
        self.last_positions(|node| &node.inputs)
    }

    fn last_positions(&self, operands: fn(&Node) -> &[Operand]) -> Vec<Option<usize>> {
        let mut positions = self.table(None);
        for (position, node) in self.nodes.iter().enumerate() {
            for operand in operands(node) {
                positions[operand.value] = Some(position);
            }
        }
        positions
    }

    /// For each value, how many operands read it, the graph's outputs among them.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = self.table(0);
        for node in &self.nodes {
            for input in &node.inputs {
                uses[input.value] += 1;
            }
        }
        for output in &self.outputs {
            uses[output.operand.value] += 1;
        }
        uses
    }

    /// For each value, whether it is an output with a destination that `wanted` accepts.
    pub(crate) fn output_flags(&self, wanted: fn(Destination) -> bool) -> Vec<bool> {
        let mut flags = self.table(false);
        for output in &self.outputs {
            flags[output.operand.value] |= wanted(output.destination);
        }
        flags
    }

    /// For each value, whether it is an input whose entry in `by_input` is set. Missing entries count as not set.
    pub(crate) fn input_flags(&self, by_input: &[bool]) -> Vec<bool> {
        let mut flags = self.table(false);
        for (&input, &flag) in self.inputs.iter().zip(by_input) {
            flags[input] = flag;
        }
        flags
    }

    /// Removes the nodes whose entry in `picked` is set, and gives them. Both lists keep their order.
    pub(crate) fn take_nodes(&mut self, picked: &[bool]) -> Vec<Node> {
        let mut taken = Vec::new();
        for (position, node) in std::mem::take(&mut self.nodes).into_iter().enumerate() {
            let list = if picked.get(position) == Some(&true) { &mut taken } else { &mut self.nodes };
            list.push(node);
        }
        taken
    }

    /// Puts the nodes in a new order, which lists each one's present position once.
    pub(crate) fn reorder(&mut self, order: &[usize]) {
        let mut nodes: Vec<Option<Node>> = std::mem::take(&mut self.nodes).into_iter().map(Some).collect();
        for &position in order {
            self.nodes.push(nodes[position].take().expect("each position is listed once"));
        }
    }

    /// Moves the nodes that `early` picks into a graph that runs first. None of those may depend on one of the others.
    ///
    /// The first graph has this one's inputs, and as outputs the values that cross over. The second takes those as
    /// further inputs, and has this one's outputs.
    pub fn split(mut self, early: &[bool]) -> (Self, Self) {
        let nodes = self.take_nodes(early);
        let mut first = Self { values: self.values.clone(), inputs: self.inputs.clone(), nodes, outputs: Vec::new() };
        let uses = self.uses();
        for node in &first.nodes {
            for output in &node.outputs {
                if uses[output.value] > 0 {
                    first.outputs.push(Output { operand: self.whole(output.value), destination: Destination::Fresh });
                    self.inputs.push(output.value);
                }
            }
        }
        (first, self)
    }
}

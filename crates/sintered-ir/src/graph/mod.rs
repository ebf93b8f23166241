//! A computation as a list of nodes in dependency order. Each value is written once, and is never changed.

mod print;
mod verify;

use std::ops::Index;

use crate::op::Op;
use crate::{Layout, Spec};

/// A tensor's worth of memory in a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(u32);

impl ValueId {
    /// Its position among the graph's values.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A view of a value, through which a node reads or writes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The value.
    pub value: ValueId,
    /// The view's dtype, which is the value's, and its layout.
    pub spec: Spec,
    /// Elements from the value's first to the view's.
    pub offset: usize,
}

impl Operand {
    /// Another view from the same first element.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { value: self.value, spec: Spec::new(self.spec.dtype, layout), offset: self.offset }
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
        let op = op.into();
        Self { can_fail: op.can_fail(), op, inputs, outputs }
    }

    /// The specs of the inputs.
    pub fn input_specs(&self) -> Vec<Spec> {
        self.inputs.iter().map(|input| input.spec.clone()).collect()
    }

    /// The specs of the outputs.
    pub fn output_specs(&self) -> Vec<Spec> {
        self.outputs.iter().map(|output| output.spec.clone()).collect()
    }

    /// See [`crate::op::Primitive::flops`].
    pub fn flops(&self) -> f64 {
        self.op.flops(&self.input_specs(), &self.output_specs())
    }

    /// Whether this output can take the memory of `value`: the node reads it only as that output is laid out.
    pub fn can_overwrite(&self, value: ValueId, output: usize) -> bool {
        self.inputs.iter().enumerate().filter(|(_, input)| input.value == value).all(|(index, input)| {
            input.offset == 0 && input.spec == self.outputs[output].spec && self.op.may_overwrite(index, output)
        })
    }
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
        &self.values[value.index()]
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
        let outputs: Vec<Operand> = outputs.iter().map(|spec| self.new_value(spec.clone())).collect();
        self.nodes.push(Node::new(op, inputs, outputs.clone()));
        outputs
    }

    /// A value as it was first made.
    pub fn whole(&self, value: ValueId) -> Operand {
        Operand { value, spec: self[value].clone(), offset: 0 }
    }

    /// Whether the view has each element of its value exactly once, and no gaps.
    pub fn covers(&self, operand: &Operand) -> bool {
        operand.spec.is_dense() && operand.spec.span() == self[operand.value].span()
    }

    /// A table with one entry for each value.
    pub fn table<T: Clone>(&self, entry: T) -> Vec<T> {
        vec![entry; self.values.len()]
    }

    /// For each value, the position of the node that writes it.
    pub fn writers(&self) -> Vec<Option<usize>> {
        let mut writers = self.table(None);
        for (position, node) in self.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| writers[output.value.index()] = Some(position));
        }
        writers
    }

    /// For each value, how many operands read it, the graph's outputs among them.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = self.table(0);
        let read =
            self.nodes.iter().flat_map(|node| &node.inputs).chain(self.outputs.iter().map(|output| &output.operand));
        read.for_each(|operand| uses[operand.value.index()] += 1);
        uses
    }

    /// For each value, the position of the last node that reads it.
    pub fn last_readers(&self) -> Vec<Option<usize>> {
        let mut readers = self.table(None);
        for (position, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|input| readers[input.value.index()] = Some(position));
        }
        readers
    }

    /// Moves the nodes that `early` picks into a graph that runs first. None of those may depend on one of the others.
    ///
    /// The first graph has this one's inputs, and as outputs the values that cross over. The second takes those as
    /// further inputs, and has this one's outputs.
    pub fn split(mut self, early: &[bool]) -> (Self, Self) {
        let mut picks = early.iter();
        let (nodes, rest) = std::mem::take(&mut self.nodes).into_iter().partition(|_| picks.next() == Some(&true));
        let mut first = Self { values: self.values.clone(), inputs: self.inputs.clone(), nodes, outputs: Vec::new() };
        self.nodes = rest;
        let uses = self.uses();
        for output in first.nodes.iter().flat_map(|node| &node.outputs).filter(|output| uses[output.value.index()] > 0)
        {
            first.outputs.push(Output { operand: self.whole(output.value), destination: Destination::Fresh });
            self.inputs.push(output.value);
        }
        (first, self)
    }
}

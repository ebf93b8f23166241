//! Graphs as text, and as Graphviz DOT.

use std::fmt::{self, Write};

use super::{Destination, Graph, Node, Operand, ValueId};
use crate::op::{Map, Op, Primitive, View};

impl Op {
    /// The op's name, with what was fused into it: `matmul+map`, or `tiled(map, max_pool)`.
    pub fn label(&self) -> String {
        match self {
            Self::Fused(fused) => match &fused.epilogue {
                Some(map) => format!("{}+{}", self.name(), map.name()),
                None => self.name().into(),
            },
            Self::FusedSparseGrad(fused) => format!("{}+{}", fused.map.name(), self.name()),
            Self::IndexedMap(op) => {
                let gather = if op.gathered.contains(&true) { "gather+" } else { "" };
                format!("{gather}{}{}", op.map.name(), if op.scatter.is_some() { "+scatter" } else { "" })
            }
            Self::Tiled(tiled) => {
                let mut labels = String::new();
                for node in &tiled.body.graph.nodes {
                    append(&mut labels, ", ", format_args!("{}", node.op.label()));
                }
                format!("tiled({labels})")
            }
            _ => self.name().into(),
        }
    }

    /// What the label and the shapes do not tell, in parts that semicolons separate. It may be empty.
    fn details(&self) -> String {
        let mut text = String::new();
        match self {
            Self::Map(map) => describe_map(&mut text, map),
            Self::IndexedMap(op) => describe_map(&mut text, &op.map),
            Self::Fused(fused) => {
                if fused.packed {
                    text += "packed weights";
                }
                if let Some(map) = &fused.epilogue {
                    describe_map(&mut text, map);
                }
            }
            Self::Tiled(tiled) => text = format!("{} tiles", tiled.tiles),
            Self::View(View::Slice { axis, start, step, .. }) => text = format!("axis {axis} from {start} by {step}"),
            _ => {}
        }
        text
    }
}

fn describe_map(text: &mut String, map: &Map) {
    append(text, "; ", format_args!("{:?}", map.expr));
    for (output, fold) in map.folds.iter().enumerate() {
        if let Some(fold) = fold {
            append(text, "; ", format_args!("{:?} of output {output} over {:?}", fold.reduction, fold.axes));
        }
    }
}

/// Adds an item to a list, after `separator` unless it is the first.
#[inline(never)]
fn append(list: &mut String, separator: &str, item: fmt::Arguments<'_>) {
    if !list.is_empty() {
        *list += separator;
    }
    list.write_fmt(item).expect("writing to a string cannot fail");
}

impl fmt::Display for ValueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.index())
    }
}

impl Graph {
    /// `%3`, followed by the view if it is not the value as first made.
    fn operand_text(&self, operand: &Operand) -> String {
        let Operand { value, spec, offset } = operand;
        match offset {
            0 if *spec == self[*value] => format!("{value}"),
            0 => format!("{value} as {spec}"),
            _ => format!("{value}+{offset} as {spec}"),
        }
    }

    /// Writes one node as a line, and the body of a tiled one below it.
    pub(crate) fn write_node(&self, f: &mut fmt::Formatter<'_>, node: &Node) -> fmt::Result {
        let (mut outputs, mut inputs) = (String::new(), String::new());
        for output in &node.outputs {
            append(&mut outputs, ", ", format_args!("{}: {}", output.value, output.spec));
        }
        for input in &node.inputs {
            append(&mut inputs, ", ", format_args!("{}", self.operand_text(input)));
        }
        write!(f, "{outputs} = {}({inputs})", node.op.label())?;
        let details = node.op.details();
        if !details.is_empty() {
            write!(f, " {{ {details} }}")?;
        }
        f.write_str(if f.alternate() && node.can_fail { " (can fail)\n" } else { "\n" })?;
        if let Op::Tiled(tiled) = &node.op {
            for line in format!("{}", tiled.body).split_terminator('\n') {
                writeln!(f, "      | {line}")?;
            }
        }
        Ok(())
    }

    pub(crate) fn write_inputs(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for &input in &self.inputs {
            writeln!(f, "{input}: {} = input", self[input])?;
        }
        Ok(())
    }

    pub(crate) fn write_outputs(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for output in &self.outputs {
            let operand = self.operand_text(&output.operand);
            match output.destination {
                Destination::Fresh => writeln!(f, "return {operand}")?,
                Destination::State => writeln!(f, "store {operand}")?,
                Destination::Replaces(input) => writeln!(f, "store {operand} over {}", self.inputs[input])?,
            }
        }
        Ok(())
    }

    /// The graph in Graphviz's language.
    pub fn dot(&self) -> String {
        let mut dot = DotWriter { text: "digraph {\n  node [shape=box];".into(), writers: self.writers() };
        for input in &self.inputs {
            dot.vertex(format_args!("input{}", input.index()), &format!("input {input}"), "ellipse", &[]);
        }
        for (position, node) in self.nodes.iter().enumerate() {
            let (mut label, details) = (node.op.label(), node.op.details());
            for part in details.split_terminator(';') {
                append(&mut label, "\n", format_args!("{}", part.trim_ascii_start()));
            }
            dot.vertex(format_args!("node{position}"), &label, "box", &node.inputs);
        }
        for (position, output) in self.outputs.iter().enumerate() {
            let label = if output.destination.is_state() { "store" } else { "return" };
            dot.vertex(format_args!("output{position}"), label, "ellipse", std::slice::from_ref(&output.operand));
        }
        dot.text + "\n}\n"
    }
}

struct DotWriter {
    text: String,
    writers: Vec<Option<usize>>,
}

impl DotWriter {
    /// Adds a vertex, and an edge to it from the source of each input.
    fn vertex(&mut self, name: fmt::Arguments<'_>, label: &str, shape: &str, inputs: &[Operand]) {
        // DOT escapes quotes, backslashes and line breaks as Rust does.
        append(&mut self.text, "\n", format_args!("  {name} [label={label:?}, shape={shape}];"));
        for Operand { value, spec, .. } in inputs {
            let (kind, number) = match self.writers[*value] {
                Some(position) => ("node", position),
                None => ("input", value.index()),
            };
            let edge = format_args!("  {kind}{number} -> {name} [label=\"{value} {}{:?}\"];", spec.dtype, spec.shape());
            append(&mut self.text, "\n", edge);
        }
    }
}

/// The alternate form, `{:#}`, also marks the nodes that can fail.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_inputs(f)?;
        for node in &self.nodes {
            self.write_node(f, node)?;
        }
        self.write_outputs(f)
    }
}

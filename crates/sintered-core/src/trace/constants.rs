//! Inlines captured values into a graph.
//!
//! A trace gives each use of a captured number or tensor its own input, so that its graph and signature do not depend
//! on the values. When a plan is built, the values that do not change between calls are made part of the graph.

use foldhash::HashMap;
use sintered_ir::expr::{Builder, Instr};
use sintered_ir::graph::{Destination, Graph, Operand, ValueId};
use sintered_ir::op::Map;
use sintered_ir::{DType, Layout, Number, Spec};

use super::TraceInput;

/// What takes the place of an input.
#[derive(Clone, Copy)]
enum Substitute {
    Number(Number, DType),
    EarlierInput(ValueId),
}

/// Replaces each constant number by a `Map` without inputs, which fusion later inlines into the expressions that read
/// it. The inputs for all uses of one constant tensor are merged into one. `input_sources` is kept in step with the
/// graph's inputs.
pub(crate) fn inline_constants(graph: &mut Graph, input_sources: &mut Vec<TraceInput>) {
    let mut substitutes = graph.table(None);
    let mut first_uses: HashMap<usize, ValueId> = HashMap::default();
    for (&input, source) in graph.inputs.iter().zip(&*input_sources) {
        let TraceInput::Constant(x) = source else { continue };
        substitutes[input.index()] = match x.as_number() {
            Some(number) => Some(Substitute::Number(number, x.dtype())),
            None => {
                let first = *first_uses.entry(x.address()).or_insert(input);
                (first != input).then_some(Substitute::EarlierInput(first))
            }
        };
    }

    let mut numbers: HashMap<(Number, DType), ValueId> = HashMap::default();
    let mut redirect = |graph: &mut Graph, operand: &mut Operand| match substitutes[operand.value.index()] {
        Some(Substitute::Number(number, dtype)) => {
            operand.value = *numbers.entry((number, dtype)).or_insert_with(|| push_number(graph, number, dtype));
        }
        Some(Substitute::EarlierInput(first)) => operand.value = first,
        None => {}
    };
    for mut node in std::mem::take(&mut graph.nodes) {
        node.inputs.iter_mut().for_each(|input| redirect(graph, input));
        graph.nodes.push(node);
    }
    let mut outputs = std::mem::take(&mut graph.outputs);
    outputs.iter_mut().for_each(|output| redirect(graph, &mut output.operand));

    // Removing inputs renumbers the others, to which in-place outputs refer.
    let stays = |position: &usize| substitutes[graph.inputs[*position].index()].is_none();
    let kept: Vec<usize> = (0..graph.inputs.len()).filter(stays).collect();
    for output in &mut outputs {
        if let Destination::Replaces(input) = &mut output.destination {
            *input = kept.partition_point(|old| old < input);
        }
    }
    graph.outputs = outputs;
    graph.inputs = kept.iter().map(|&position| graph.inputs[position]).collect();
    *input_sources = kept.iter().map(|&position| input_sources[position].clone()).collect();
}

fn push_number(graph: &mut Graph, number: Number, dtype: DType) -> ValueId {
    let mut builder = Builder::default();
    let constant = builder.push(Instr::Const(number));
    let map = Map::new(builder.finish(&[(constant, dtype)]));
    graph.push(map, Vec::new(), &[Spec::new(dtype, Layout::default())])[0].value
}

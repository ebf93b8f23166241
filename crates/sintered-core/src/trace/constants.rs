//! Writes captured values into a graph.
//!
//! A trace gives each use of a captured number or tensor an input of its own, so that its graph does not depend on the
//! values. Those that never change are then made part of the graph.

use foldhash::HashMap;
use sintered_ir::expr::{Builder, Instr};
use sintered_ir::graph::{Destination, Graph, Operand, ValueId};
use sintered_ir::op::Map;
use sintered_ir::{DType, Layout, Number, Spec};

use super::Origin;

/// What takes the place of an input.
#[derive(Clone, Copy)]
enum Substitute {
    Number(Number, DType),
    EarlierInput(ValueId),
}

/// Turns each constant number into a map without inputs, which fusion writes into the expressions that read it, and
/// leaves one input for each constant tensor. `origins` has one entry for each input, before and after.
pub(crate) fn inline_constants(graph: &mut Graph, origins: &mut Vec<Origin>) {
    let mut substitutes = graph.table(None);
    let mut first_uses: HashMap<usize, ValueId> = HashMap::default();
    for (&input, origin) in graph.inputs.iter().zip(&*origins) {
        let Origin::Constant(x) = origin else { continue };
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

    let stays = |position: &usize| substitutes[graph.inputs[*position].index()].is_none();
    let kept: Vec<usize> = (0..graph.inputs.len()).filter(stays).collect();
    for output in &mut outputs {
        if let Destination::Replaces(input) = &mut output.destination {
            *input = kept.partition_point(|old| old < input);
        }
    }
    graph.outputs = outputs;
    graph.inputs = kept.iter().map(|&position| graph.inputs[position]).collect();
    *origins = kept.iter().map(|&position| origins[position].clone()).collect();
}

fn push_number(graph: &mut Graph, number: Number, dtype: DType) -> ValueId {
    let mut builder = Builder::default();
    let constant = builder.push(Instr::Const(number));
    let map = Map::new(builder.finish(&[(constant, dtype)]));
    graph.push(map, Vec::new(), &[Spec::new(dtype, Layout::default())])[0].value
}

//! Results that are views, and stay views as they do eagerly.
//!
//! A plan writes each of its outputs in full to new memory. That would copy a view of an argument, such as `x.t()`, and
//! write out every element of a broadcast, such as the gradient of a mean. So such a view is taken out of the graph,
//! and is made again after each call.

use sintered_ir::Layout;
use sintered_ir::graph::{Destination, Graph, Operand, ValueId};
use sintered_ir::op::Op;

use crate::error::InOp;
use crate::{Result, Tensor};

/// In the order of the results.
#[derive(Default)]
pub(super) struct ResultViews(Vec<ResultView>);

struct ResultView {
    /// Its position among the results, which are the outputs that are not state.
    position: usize,
    /// The input that it is a view of. If there is none, the plan gives the viewed value in the result's place.
    input: Option<usize>,
    layout: Layout,
    offset: usize,
}

impl ResultViews {
    /// Takes the views out of a traced graph's outputs. `may_share` says of an input whether a result may hold its memory.
    pub fn take_from(graph: &mut Graph, may_share: &dyn Fn(usize) -> bool) -> Self {
        let (writers, mut views, mut position) = (graph.writers(), Vec::new(), 0);
        for mut output in std::mem::take(&mut graph.outputs) {
            if output.destination != Destination::Fresh {
                graph.outputs.push(output);
                continue;
            }
            let (viewed, offset) = viewed_value(graph, &writers, &output.operand);
            let is_input = writers[viewed.index()].is_none();
            let input = is_input.then(|| graph.inputs.iter().position(|&input| input == viewed)).flatten();
            let input = input.filter(|&input| may_share(input));
            let is_broadcast = graph[viewed].is_dense() && output.operand.numel() > graph[viewed].numel();
            if input.is_some() || is_broadcast {
                views.push(ResultView { position, input, layout: output.operand.spec.layout.clone(), offset });
                output.operand = graph.whole(viewed);
            }
            if input.is_none() {
                graph.outputs.push(output);
            }
            position += 1;
        }
        Self(views)
    }

    /// Turns what the plan gave for a call on `inputs` into that call's results.
    pub fn restore(&self, inputs: &[Option<Tensor>], results: &mut Vec<Tensor>) -> Result<()> {
        for ResultView { position, input, layout, offset } in &self.0 {
            let view_of = |x: &Tensor| x.with_layout(layout.clone(), *offset).in_op("compile");
            match input {
                Some(input) => results.insert(*position, view_of(inputs[*input].as_ref().expect("it is not state"))?),
                None => results[*position] = view_of(&results[*position])?,
            }
        }
        Ok(())
    }
}

/// The value behind any chain of views that ends in `operand`, and the offset of `operand` in it.
fn viewed_value(graph: &Graph, writers: &[Option<usize>], operand: &Operand) -> (ValueId, usize) {
    let (mut value, mut offset) = (operand.value, operand.offset);
    while let Some(node) = writers[value.index()].map(|writer| &graph.nodes[writer])
        && let (Op::View(view), [input]) = (&node.op, &node.inputs[..])
    {
        let (_, start) = view.of(&input.spec).expect("the view passed its shape rule");
        (value, offset) = (input.value, offset + start + input.offset);
    }
    (value, offset)
}

//! Results that are views, and stay views as they do eagerly.
//!
//! A plan writes each of its outputs in full to new memory. That would copy a view of an argument, such as `x.t()`, and
//! a result that is also saved for the backward pass. It would write out every element of a broadcast, such as the
//! gradient of a mean. So such a view is taken out of the graph, and is made again after each call.

use sintered_ir::Layout;
use sintered_ir::graph::{Destination, Graph, Operand, Output, ValueId};
use sintered_ir::op::Op;

use crate::error::InOp;
use crate::{Result, Tensor};

/// In the order of the results.
#[derive(Default)]
pub(super) struct ResultViews(Vec<ResultView>);

struct ResultView {
    /// Its position among the results, which are the outputs that are not state.
    position: usize,
    source: Source,
    layout: Layout,
    offset: usize,
}

/// Where a call finds the value that a result is a view of.
#[derive(Clone, Copy)]
enum Source {
    Input(usize),
    /// The plan gives it in the place of the result at this position, which is the first view of it.
    Result(usize),
}

impl ResultViews {
    /// Takes the views out of a traced graph's outputs. `may_share` says of an input whether a result may hold its memory.
    pub fn take_from(graph: &mut Graph, may_share: &dyn Fn(usize) -> bool) -> Self {
        let writers = graph.writers();
        let mut sources = graph.table(None);
        for (input, &value) in graph.inputs.iter().enumerate() {
            sources[value] = may_share(input).then_some(Source::Input(input));
        }
        // For each value, how many elements the plan would write for all the views of it.
        let mut written = graph.table(0usize);
        for output in graph.outputs.iter().filter(|output| !output.destination.is_state()) {
            let (viewed, _) = viewed_value(graph, &writers, &output.operand);
            written[viewed] = written[viewed].saturating_add(output.operand.numel());
        }

        let (mut views, mut positions) = (Vec::new(), 0..);
        for output in std::mem::take(&mut graph.outputs) {
            if output.destination.is_state() {
                graph.outputs.push(output);
                continue;
            }
            let position = positions.next().expect("the range has no end");
            let (viewed, offset) = viewed_value(graph, &writers, &output.operand);
            if sources[viewed].is_none() && graph[viewed].is_dense() && written[viewed] > graph[viewed].numel() {
                sources[viewed] = Some(Source::Result(position));
                graph.outputs.push(Output { operand: graph.whole(viewed), destination: Destination::Fresh });
            }
            match sources[viewed] {
                Some(source) => views.push(ResultView { position, source, layout: output.operand.spec.layout, offset }),
                None => graph.outputs.push(output),
            }
        }
        Self(views)
    }

    /// Turns what the plan gave for a call on `inputs` into that call's results.
    pub fn restore(&self, inputs: &[Option<Tensor>], results: &mut Vec<Tensor>) -> Result<()> {
        // Every result first holds the whole of its value, since later ones take that from the first.
        for &ResultView { position, source, .. } in &self.0 {
            match source {
                Source::Input(input) => results.insert(position, inputs[input].clone().expect("it is not state")),
                Source::Result(first) if first < position => results.insert(position, results[first].clone()),
                Source::Result(_) => {}
            }
        }
        for ResultView { position, layout, offset, .. } in &self.0 {
            results[*position] = results[*position].with_layout(layout.clone(), *offset).in_op("compile")?;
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

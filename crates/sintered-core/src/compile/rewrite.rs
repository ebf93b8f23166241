//! A user's graph rewrite: a pattern and its replacement, both written as ordinary tensor functions.
//!
//! Matching has two stages, so that shapes never have to be symbolic. The pattern is traced once on the examples, and
//! that graph finds candidates with the same kinds of op. The pattern is then traced on each candidate's own input
//! shapes, and must give exactly the candidate's nodes.

use std::fmt;
use std::mem::discriminant;
use std::sync::Arc;

use foldhash::HashMap;
use sintered_ir::Spec;
use sintered_ir::graph::{Graph, Node, Operand, ValueId};
use sintered_ir::op::Op;

use crate::error::{InOp, require};
use crate::trace::{self, TraceInput};
use crate::{Device, Result, Tensor, no_grad};

type TensorFunction = Box<dyn Fn(&[Tensor]) -> Tensor + Send + Sync>;

/// Replaces one computation by another wherever a compiled function has it, at any sizes.
///
/// You must make sure that the two are equal. Derivatives are traced before any rewrite, so they remain those of the
/// original.
///
/// ```
/// # use sintered::{Rewrite, prelude::*};
/// // a·c + b·c has two products, and (a + b)·c has one.
/// let m = Tensor::zeros([2, 2]);
/// let factor = Rewrite::new([&m, &m, &m], |[a, b, c]| a.matmul(c) + b.matmul(c), |[a, b, c]| (a + b).matmul(c));
///
/// let f = compile(|[x, y, w]: &[Tensor; 3]| (x.matmul(w) + y.matmul(w)).relu()).rewrite(factor);
/// let inputs = [Tensor::ones([8, 5]), Tensor::ones([8, 5]), Tensor::ones([5, 3])];
/// assert_eq!(f.explain(&inputs)?.kernels(), ["map", "matmul+map"]);
/// # Ok::<(), sintered::Error>(())
/// ```
pub struct Rewrite {
    examples: Vec<Spec>,
    pattern: TensorFunction,
    replacement: TensorFunction,
}

impl Rewrite {
    /// `examples` give the dtypes and ranks of the inputs; their sizes only have to suit `pattern`.
    ///
    /// Both functions may use their inputs and plain numbers, but no other tensors, state or random numbers, and the
    /// pattern must use every input.
    pub fn new<const N: usize>(
        examples: [&Tensor; N],
        pattern: impl Fn(&[Tensor; N]) -> Tensor + Send + Sync + 'static,
        replacement: impl Fn(&[Tensor; N]) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        let array = |inputs: &[Tensor]| std::array::from_fn(|index| inputs[index].clone());
        Self {
            examples: examples.map(|example| example.spec().clone()).into(),
            pattern: Box::new(move |inputs| pattern(&array(inputs))),
            replacement: Box::new(move |inputs| replacement(&array(inputs))),
        }
    }

    /// Rebuilds `graph` node by node, and replaces each match as soon as its last node has been added.
    fn apply(&self, mut graph: Graph) -> Result<Graph> {
        let generic_pattern = self.generic_pattern()?;
        let mut exact_patterns: HashMap<Vec<Spec>, Graph> = HashMap::default();
        // The position of the node that writes each value so far.
        let mut written: HashMap<ValueId, usize> = HashMap::default();
        // The value that takes the place of each match's result. The match's nodes stay, until dead-code elimination.
        let mut replaced: HashMap<ValueId, ValueId> = HashMap::default();
        let redirect = |replaced: &HashMap<ValueId, ValueId>, x: &mut Operand| {
            x.value = *replaced.get(&x.value).unwrap_or(&x.value)
        };
        for mut node in std::mem::take(&mut graph.nodes) {
            node.inputs.iter_mut().for_each(|input| redirect(&replaced, input));
            written.extend(node.outputs.iter().map(|output| (output.value, graph.nodes.len())));
            let roots = node.outputs.clone();
            graph.nodes.push(node);
            for root in roots.iter().filter(|root| root.spec.is_dense()) {
                let Some(inputs) = match_at(&generic_pattern, &graph, &written, root, is_same_kind_of_op) else {
                    continue;
                };
                let specs: Vec<Spec> = inputs.iter().map(|input| input.spec.clone()).collect();
                if !exact_patterns.contains_key(&specs) {
                    exact_patterns.insert(specs.clone(), trace_function(&self.pattern, &specs, None)?);
                }
                if match_at(&exact_patterns[&specs], &graph, &written, root, |a, b| a.op == b.op).is_none() {
                    continue;
                }
                let replacement = trace_function(&self.replacement, &specs, Some(&root.spec))?;
                let first_new = graph.nodes.len();
                replaced.insert(root.value, splice(&mut graph, replacement, &inputs));
                for (position, node) in graph.nodes.iter().enumerate().skip(first_new) {
                    written.extend(node.outputs.iter().map(|output| (output.value, position)));
                }
            }
        }
        graph.outputs.iter_mut().for_each(|output| redirect(&replaced, &mut output.operand));
        Ok(graph)
    }

    /// The pattern as traced on the examples.
    fn generic_pattern(&self) -> Result<Graph> {
        let pattern = trace_function(&self.pattern, &self.examples, None)?;
        let (uses, writers) = (pattern.uses(), pattern.writers());
        let computes_something = writers[pattern.outputs[0].operand.value.index()].is_some();
        let uses_every_input = pattern.inputs.iter().all(|x| uses[x.index()] > 0);
        require!(
            computes_something && uses_every_input,
            "rewrite",
            "the pattern must compute something from every input"
        );
        Ok(pattern)
    }
}

pub(super) fn apply_all(rewrites: &[Arc<Rewrite>], graph: Graph) -> Result<Graph> {
    rewrites.iter().try_fold(graph, |graph, rewrite| rewrite.apply(graph))
}

/// The graph of `f` for inputs of these specs. If `like` is given, the result must have its dtype and shape, and gets
/// its layout.
fn trace_function(f: &TensorFunction, inputs: &[Spec], like: Option<&Spec>) -> Result<Graph> {
    let (mut trace, result) = trace::record(|| {
        let input = |(index, spec)| trace::placeholder(TraceInput::Argument(index), spec, Device::cpu());
        let result = no_grad(|| f(&inputs.iter().enumerate().map(input).collect::<Vec<_>>()));
        let Some(like) = like else { return Ok(result) };
        let fits = (result.dtype(), result.shape()) == (like.dtype, like.shape());
        require!(fits, "rewrite", "the replacement gives {result:?} where the pattern gives {like}");
        result.try_conform(like)
    });
    trace.finish(&[result?]).in_op("rewrite")?;
    require!(
        trace.input_sources.len() == inputs.len(),
        "rewrite",
        "its functions may use only their inputs and plain numbers"
    );
    Ok(trace.graph)
}

/// Whether two nodes could be one op at different sizes.
fn is_same_kind_of_op(a: &Node, b: &Node) -> bool {
    match (&a.op, &b.op) {
        (Op::Map(a), Op::Map(b)) if a.expr.inputs().is_empty() => b.expr.inputs().is_empty(),
        (Op::Map(a), Op::Map(b)) => a.expr == b.expr,
        (Op::View(a), Op::View(b)) => discriminant(a) == discriminant(b),
        (a, b) => discriminant(a) == discriminant(b),
    }
}

/// Matches `pattern` against the nodes of `graph` that compute `root`, comparing nodes with `same`. On success it
/// returns the operand of `graph` that each input of the pattern stands for.
fn match_at(
    pattern: &Graph,
    graph: &Graph,
    written: &HashMap<ValueId, usize>,
    root: &Operand,
    same: fn(&Node, &Node) -> bool,
) -> Option<Vec<Operand>> {
    let writers = pattern.writers();
    let mut bound: Vec<Option<&Operand>> = pattern.table(None);
    let mut pending = vec![(&pattern.outputs[0].operand, root)];
    while let Some((wanted, found)) = pending.pop() {
        let earlier = bound[wanted.value.index()].replace(found);
        if earlier.is_some_and(|earlier| earlier.value == found.value) {
            continue;
        }
        let Some(position) = writers[wanted.value.index()] else {
            // An input of the pattern matches any value, but it must be the same value each time.
            if earlier.is_some() {
                return None;
            }
            continue;
        };
        let (pattern_node, node) = (&pattern.nodes[position], &graph.nodes[*written.get(&found.value)?]);
        let output_index = |node: &Node, x: &Operand| node.outputs.iter().position(|output| output.value == x.value);
        let is_match = same(pattern_node, node)
            && pattern_node.inputs.len() == node.inputs.len()
            && output_index(pattern_node, wanted) == output_index(node, found);
        if !is_match {
            return None;
        }
        pending.extend(pattern_node.inputs.iter().zip(&node.inputs));
    }
    pattern.inputs.iter().map(|input| bound[input.index()].cloned()).collect()
}

/// Appends the nodes of `part` to `graph`, with `inputs` as its inputs, and returns the value of its result.
fn splice(graph: &mut Graph, part: Graph, inputs: &[Operand]) -> ValueId {
    // The value of `graph` that each value of `part` has become.
    let mut values = part.table(None);
    for (old, new) in part.inputs.iter().zip(inputs) {
        values[old.index()] = Some(new.value);
    }
    let translate =
        |values: &[Option<ValueId>], old: ValueId| values[old.index()].expect("a value is written before it is read");
    for node in &part.nodes {
        let mut inputs = node.inputs.clone();
        inputs.iter_mut().for_each(|input| input.value = translate(&values, input.value));
        for (old, new) in node.outputs.iter().zip(graph.push(node.op.clone(), inputs, &node.output_specs())) {
            values[old.value.index()] = Some(new.value);
        }
    }
    translate(&values, part.outputs[0].operand.value)
}

impl fmt::Debug for Rewrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rewrite").field("inputs", &self.examples.len()).finish_non_exhaustive()
    }
}

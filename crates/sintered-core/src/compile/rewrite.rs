//! A user's rewrite: a pattern and its replacement, both ordinary tensor functions.
//!
//! The pattern is traced once on examples, to find places with the same ops. Each such place is confirmed by tracing
//! the pattern again on its own inputs, which must give exactly its nodes. So shapes never have to be symbolic.

use std::fmt;
use std::mem::discriminant;
use std::sync::Arc;

use foldhash::HashMap;
use sintered_ir::Spec;
use sintered_ir::graph::{Graph, Node, Operand, ValueId};
use sintered_ir::op::Op;

use crate::error::{InOp, require};
use crate::trace::{self, Origin};
use crate::{Device, Result, Tensor, no_grad};

type TensorFunction = Box<dyn Fn(&[Tensor]) -> Tensor + Send + Sync>;

/// Replaces one computation by another wherever a compiled function has it, at any sizes.
///
/// You vouch that the two are equal. Gradients are traced first, so they remain those of the original.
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

    fn apply(&self, mut graph: Graph) -> Result<Graph> {
        let shape = trace_function(&self.pattern, &self.examples, None)?;
        let (uses, writers) = (shape.uses(), shape.writers());
        let computes = writers[shape.outputs[0].operand.value.index()].is_some();
        require!(
            computes && shape.inputs.iter().all(|x| uses[x.index()] > 0),
            "rewrite",
            "the pattern must compute something from every input"
        );

        let mut written: HashMap<ValueId, usize> = HashMap::default();
        let mut replaced: HashMap<ValueId, ValueId> = HashMap::default();
        let mut exact: HashMap<Vec<Spec>, Graph> = HashMap::default();
        let redirect = |replaced: &HashMap<ValueId, ValueId>, x: &mut Operand| {
            x.value = *replaced.get(&x.value).unwrap_or(&x.value)
        };
        for mut node in std::mem::take(&mut graph.nodes) {
            node.inputs.iter_mut().for_each(|input| redirect(&replaced, input));
            written.extend(node.outputs.iter().map(|output| (output.value, graph.nodes.len())));
            let roots = node.outputs.clone();
            graph.nodes.push(node);
            for root in roots.iter().filter(|root| root.spec.is_dense()) {
                let Some(inputs) = find(&shape, &graph, &written, root, alike) else { continue };
                let specs: Vec<Spec> = inputs.iter().map(|input| input.spec.clone()).collect();
                if !exact.contains_key(&specs) {
                    exact.insert(specs.clone(), trace_function(&self.pattern, &specs, None)?);
                }
                if find(&exact[&specs], &graph, &written, root, |a, b| a.op == b.op).is_some() {
                    let first = graph.nodes.len();
                    replaced.insert(
                        root.value,
                        splice(&mut graph, trace_function(&self.replacement, &specs, Some(&root.spec))?, &inputs),
                    );
                    let added = graph.nodes.iter().enumerate().skip(first);
                    written
                        .extend(added.flat_map(|(at, node)| node.outputs.iter().map(move |output| (output.value, at))));
                }
            }
        }
        graph.outputs.iter_mut().for_each(|output| redirect(&replaced, &mut output.operand));
        Ok(graph)
    }
}

pub(super) fn apply_all(rewrites: &[Arc<Rewrite>], graph: Graph) -> Result<Graph> {
    rewrites.iter().try_fold(graph, |graph, rewrite| rewrite.apply(graph))
}

/// The graph of `f` for inputs of these specs, with its result laid out as `like`.
fn trace_function(f: &TensorFunction, inputs: &[Spec], like: Option<&Spec>) -> Result<Graph> {
    let (mut trace, result) = trace::record(|| {
        let input = |(index, spec)| trace::placeholder(Origin::Argument(index), spec, Device::cpu());
        let result = no_grad(|| f(&inputs.iter().enumerate().map(input).collect::<Vec<_>>()));
        let Some(like) = like else { return Ok(result) };
        let fits = (result.dtype(), result.shape()) == (like.dtype, like.shape());
        require!(fits, "rewrite", "the replacement gives {result:?} where the pattern gives {like}");
        result.try_conform(like)
    });
    trace.finish(&[result?]).in_op("rewrite")?;
    require!(
        trace.origins.len() == inputs.len(),
        "rewrite",
        "its functions may use only their inputs and plain numbers"
    );
    Ok(trace.graph)
}

/// Whether two nodes could be one op at different sizes.
fn alike(a: &Node, b: &Node) -> bool {
    match (&a.op, &b.op) {
        (Op::Map(a), Op::Map(b)) if a.expr.inputs().is_empty() => b.expr.inputs().is_empty(),
        (Op::Map(a), Op::Map(b)) => a.expr == b.expr,
        (Op::View(a), Op::View(b)) => discriminant(a) == discriminant(b),
        (a, b) => discriminant(a) == discriminant(b),
    }
}

/// What the pattern's inputs stand for, if `root` is computed as its result is.
fn find(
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
        match (bound[wanted.value.index()].replace(found), writers[wanted.value.index()]) {
            (Some(earlier), _) if earlier.value == found.value => {}
            (Some(_), None) => return None,
            (None, None) => {}
            (_, Some(position)) => {
                let (model, node) = (&pattern.nodes[position], &graph.nodes[*written.get(&found.value)?]);
                let output = |node: &Node, x: &Operand| node.outputs.iter().position(|output| output.value == x.value);
                (same(model, node)
                    && model.inputs.len() == node.inputs.len()
                    && output(model, wanted) == output(node, found))
                .then_some(())?;
                pending.extend(model.inputs.iter().zip(&node.inputs));
            }
        }
    }
    pattern.inputs.iter().map(|input| bound[input.index()].cloned()).collect()
}

/// Appends the nodes of `part`, on these inputs, and gives its result.
fn splice(graph: &mut Graph, part: Graph, inputs: &[Operand]) -> ValueId {
    let mut values: HashMap<ValueId, ValueId> =
        part.inputs.iter().copied().zip(inputs.iter().map(|input| input.value)).collect();
    for node in &part.nodes {
        let inputs = node.inputs.iter().map(|input| Operand { value: values[&input.value], ..input.clone() }).collect();
        let outputs = graph.push(node.op.clone(), inputs, &node.output_specs());
        values.extend(node.outputs.iter().zip(outputs).map(|(old, new)| (old.value, new.value)));
    }
    values[&part.outputs[0].operand.value]
}

impl fmt::Debug for Rewrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rewrite").field("inputs", &self.examples.len()).finish_non_exhaustive()
    }
}

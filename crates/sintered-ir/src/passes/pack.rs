//! Packs a weight once for all the products that use it.

use foldhash::HashMap;

use crate::backend::Backend;
use crate::graph::{Graph, Node, Operand};
use crate::op::{Fused, Pack, Packing};

/// How the back end would pack the second factor of this node, if it is a product.
pub(super) fn packing(node: &Node, backend: &dyn Backend) -> Option<Packing> {
    node.op.precision().and_then(|_| backend.packing(&node.op, &node.input_specs(), &node.output_specs()))
}

/// Adds to `graph` the node that packs `weight` for `product`, and gives its result.
pub(super) fn push_pack(graph: &mut Graph, product: &Node, weight: Operand, packing: Packing) -> Operand {
    let pack = Pack { product: product.op.clone().into(), factors: product.input_specs(), packing };
    let packed = crate::Spec::contiguous(crate::DType::F32, &[packing.len]).expect("the back end can hold it");
    graph.push(pack, vec![weight], &[packed]).swap_remove(0)
}

/// The product, reading `packed`.
pub(super) fn with_packed(mut product: Node, packed: Operand) -> Node {
    let fused = Fused { product: product.op.into(), factors: product.inputs.len(), packed: true, epilogue: None };
    product.inputs.push(packed);
    Node::new(fused, product.inputs, product.outputs)
}

/// Packs each second factor that several products share, or that is a `stable` input. Bit-exact.
pub(super) fn pack_weights(mut graph: Graph, backend: &dyn Backend, stable: &[bool]) -> Graph {
    let mut is_stable = graph.table(false);
    graph.inputs.iter().zip(stable).for_each(|(input, &stable)| is_stable[input.index()] = stable);
    let key = |node: &Node| packing(node, backend).map(|packing| (node.inputs[1].clone(), packing));
    let keys: Vec<Option<(Operand, Packing)>> = graph.nodes.iter().map(key).collect();
    let mut users: HashMap<&(Operand, Packing), usize> = HashMap::default();
    keys.iter().flatten().for_each(|key| *users.entry(key).or_default() += 1);

    let mut packed = HashMap::default();
    for (node, key) in std::mem::take(&mut graph.nodes).into_iter().zip(&keys) {
        let node = match key.as_ref().filter(|key| users[key] > 1 || is_stable[key.0.value.index()]) {
            Some(key) => {
                let operand = packed.entry(key).or_insert_with(|| push_pack(&mut graph, &node, key.0.clone(), key.1));
                with_packed(node, operand.clone())
            }
            None => node,
        };
        graph.nodes.push(node);
    }
    graph
}

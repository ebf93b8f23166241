//! Packs a weight once for all the products that use it.
//!
//! A matmul or a convolution copies its second factor into the order that its inner loop reads, which is called packing
//! (Goto and van de Geijn, 2008, "Anatomy of High-Performance Matrix Multiplication"). This pass makes that a node of
//! its own where several products share the factor, or where the factor is a stable input, so that the node can be
//! hoisted out of the call. It is bit-exact.
//!
//! ```text
//! a = matmul(x, w)                p = pack(w)
//! b = matmul(a, w)       =>       a = matmul(x, w, p)
//!                                 b = matmul(a, w, p)
//! ```

use foldhash::HashMap;

use crate::backend::Backend;
use crate::graph::{Graph, Node, Operand};
use crate::op::{Fused, Pack, Packing, ProductInputs};
use crate::{DType, Spec};

/// One way of packing one weight.
struct PackedWeight {
    packing: Packing,
    /// How many products could use it.
    users: usize,
    /// The packed copy, once a node writes it.
    copy: Option<Operand>,
}

pub(super) fn pack_weights(mut graph: Graph, backend: &dyn Backend, stable: &[bool]) -> Graph {
    let is_stable = graph.input_flags(stable);
    let is_product = |node: &&Node| node.op.precision().is_some();
    let mut products: HashMap<&Operand, usize> = HashMap::default();
    for node in graph.nodes.iter().filter(is_product) {
        *products.entry(weight(node)).or_default() += 1;
    }

    let mut weights: Vec<PackedWeight> = Vec::new();
    let mut indices: HashMap<(&Operand, Packing), usize> = HashMap::default();
    // For each node, the entry of `weights` that it could use.
    let mut wanted: Vec<Option<usize>> = vec![None; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate() {
        // The back end plans a product to tell its packing, so it is asked only where that may be used.
        if !is_product(&node) || (products[weight(node)] == 1 && !is_stable[weight(node).value]) {
            continue;
        }
        let Some(packing) = packing_for(node, backend) else { continue };
        let index = *indices.entry((weight(node), packing)).or_insert(weights.len());
        if index == weights.len() {
            weights.push(PackedWeight { packing, users: 0, copy: None });
        }
        weights[index].users += 1;
        wanted[position] = Some(index);
    }

    for (position, mut node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
        if let Some(index) = wanted[position]
            && (weights[index].users > 1 || is_stable[weight(&node).value])
        {
            let PackedWeight { packing, copy, .. } = &mut weights[index];
            let copy = copy.get_or_insert_with(|| push_pack(&mut graph, &node, weight(&node), *packing));
            node = with_packed_weight(node, copy.clone());
        }
        graph.nodes.push(node);
    }
    graph
}

/// The second factor of a product.
pub(super) fn weight(product: &Node) -> &Operand {
    ProductInputs::of(&product.inputs).second
}

/// How the back end would pack the second factor of this node, if it is a matmul or a convolution.
pub(super) fn packing_for(node: &Node, backend: &dyn Backend) -> Option<Packing> {
    node.op.precision().and_then(|_| backend.packing(&node.op, &node.input_specs(), &node.output_specs()))
}

/// Adds to `graph` the node that packs `weight` for `product`, and gives its result.
pub(super) fn push_pack(graph: &mut Graph, product: &Node, weight: &Operand, packing: Packing) -> Operand {
    let pack = Pack { product: product.op.clone().into(), factors: product.input_specs(), packing };
    let packed = Spec::contiguous(DType::F32, &[packing.len]).expect("the back end can hold it");
    graph.push_single(pack.into(), vec![weight.clone()], &packed)
}

/// The same product, reading its weight from `packed`.
pub(super) fn with_packed_weight(mut product: Node, packed: Operand) -> Node {
    let fused = Fused { product: product.op.into(), factors: product.inputs.len(), packed: true, epilogue: None };
    product.inputs.push(packed);
    Node::new(fused, product.inputs, product.outputs)
}

//! Shares kernels among all loaded plans.
//!
//! The layers of a model repeat, and the plans for other lengths or batch sizes have the same updates of weights. So
//! most nodes need a kernel that exists already.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use sintered_ir::graph::{Node, Operand};
use sintered_ir::{Invalid, Spec};

use crate::backend::build;
use crate::kernel::SignedKernel;
use crate::pool;
use crate::simd::Isa;

/// The kernels that some plan may still hold, by [`key`].
static KERNELS: LazyLock<Mutex<HashMap<u64, Weak<SignedKernel>>>> = LazyLock::new(Mutex::default);

/// The kernel for a node, cut for so many threads.
pub(super) fn kernel_for(isa: Isa, node: &Node, threads: usize) -> Result<Arc<SignedKernel>, Invalid> {
    let key = key(isa, node, threads);
    let known = KERNELS.lock().get(&key).and_then(Weak::upgrade);
    if let Some(kernel) = known.filter(|kernel| is_made_for(kernel, node)) {
        return Ok(kernel);
    }
    // The lock is not held meanwhile, since a tiled kernel loads a plan of its own.
    let kernel = pool::with_threads(threads, || build(isa, &node.op, &node.input_specs(), &node.output_specs()))?;
    let kernel = Arc::new(kernel);
    let mut kernels = KERNELS.lock();
    if kernels.len() == kernels.capacity() {
        kernels.retain(|_, kernel| kernel.strong_count() > 0);
        // This much room makes the next sweep wait for as many new kernels as there are old ones.
        let live = kernels.len();
        kernels.reserve(live);
    }
    kernels.insert(key, Arc::downgrade(&kernel));
    Ok(kernel)
}

fn key(isa: Isa, node: &Node, threads: usize) -> u64 {
    let state = &mut foldhash::quality::FixedState::default().build_hasher();
    (std::mem::discriminant(&isa.0), threads, pool::num_threads(), &node.op).hash(state);
    node.operands().for_each(|operand| operand.spec.hash(state));
    state.finish()
}

/// Running a kernel on other specs would be unsound, so equal keys are not taken as proof.
fn is_made_for(kernel: &SignedKernel, node: &Node) -> bool {
    let have = |operands: &[Operand], specs: &[Spec]| operands.iter().map(|operand| &operand.spec).eq(specs);
    let signature = &kernel.signature;
    signature.op == node.op && have(&node.inputs, &signature.inputs) && have(&node.outputs, &signature.outputs)
}

#[cfg(test)]
mod tests {
    use sintered_ir::DType;
    use sintered_ir::graph::Graph;
    use sintered_ir::op::Map;

    use super::*;

    fn copy(len: usize) -> Node {
        let (mut graph, spec) = (Graph::default(), Spec::contiguous(DType::F32, &[len]).unwrap());
        let input = graph.add_input(spec.clone());
        graph.push(Map::copy(&spec), vec![input], &[spec]);
        graph.nodes.remove(0)
    }

    #[test]
    fn equal_nodes_share_a_kernel_for_as_long_as_one_holds_it() {
        let isa = Isa::chosen().unwrap();
        let kernel = kernel_for(isa, &copy(7919), 1).unwrap();
        let is_shared = |len, threads| Arc::ptr_eq(&kernel, &kernel_for(isa, &copy(len), threads).unwrap());
        assert_eq!([is_shared(7919, 1), is_shared(7920, 1), is_shared(7919, 2)], [true, false, false]);
        assert_eq!(Arc::strong_count(&kernel), 1);
    }
}

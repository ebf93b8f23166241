//! Batches the gradients of a bias: the same reduction down each column block of a matrix becomes one down the whole
//! matrix, which map fusion can then merge with the producer of that matrix.
//!
//! ```text
//! s1 = map { sum(g[.., 0..4]) }        =>       s = map { sum(g) }
//! s2 = map { sum(g[.., 4..8]) }                 s1 and s2 are the halves of s
//! ```

use crate::graph::{Graph, Node, Operand};
use crate::op::{Map, Op};
use crate::passes::rewriter::rewrite;
use crate::{AxisSet, Layout, Spec};

/// A reduction that some nodes apply to column blocks of a matrix.
#[derive(PartialEq)]
struct BlockReduction {
    map: Map,
    matrix: Operand,
    /// How many blocks the matrix has.
    blocks: usize,
}

struct Group {
    reduction: BlockReduction,
    /// How many nodes apply it.
    nodes: usize,
    /// Its result for the whole matrix, once a node writes that.
    result: Option<Operand>,
}

pub(super) fn batch_column_reductions(graph: Graph) -> Graph {
    let mut groups: Vec<Group> = Vec::new();
    for node in &graph.nodes {
        let Some(reduction) = BlockReduction::of(&graph, node) else { continue };
        match groups.iter_mut().find(|group| group.reduction == reduction) {
            Some(group) => group.nodes += 1,
            None => groups.push(Group { reduction, nodes: 1, result: None }),
        }
    }
    // If some block is not reduced, reducing the whole would be more work.
    groups.retain(|group| group.nodes == group.reduction.blocks);

    rewrite(graph, &mut |rewriter, node| {
        let reduction = BlockReduction::of(&rewriter.graph, &node);
        let Some(group) = groups.iter_mut().find(|group| Some(&group.reduction) == reduction.as_ref()) else {
            return rewriter.keep(node);
        };
        let result = group.result.get_or_insert_with(|| {
            let BlockReduction { map, matrix, .. } = &group.reduction;
            let row = Spec::contiguous(node.outputs[0].spec.dtype, &[1, matrix.spec.shape()[1]]);
            rewriter.push(map.clone().into(), vec![matrix.clone()], &row.expect("it is smaller than the matrix"))
        });
        rewriter.alias(node.outputs[0].value, result, node.inputs[0].offset);
    })
}

impl BlockReduction {
    /// `None` unless the node only reduces the rows of one of several equal column blocks of a value.
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let (Op::Map(map), [block], [output]) = (&node.op, &node.inputs[..], &node.outputs[..]) else { return None };
        let (&[rows, width], &[row_stride, 1]) = (block.spec.shape(), block.spec.strides()) else { return None };
        let reduces_rows = map.folds[0]?.axes == AxisSet::from_iter([0]) && output.spec.shape() == [1, width];
        let spans_all_rows = graph[block.value].span() == rows * row_stride;
        let is_equal_block =
            row_stride > width && row_stride.is_multiple_of(width) && block.offset.is_multiple_of(width);
        if node.can_fail || !reduces_rows || !output.spec.is_contiguous() || !spans_all_rows || !is_equal_block {
            return None;
        }
        let matrix = Operand { offset: 0, ..block.with_layout(Layout::contiguous(&[rows, row_stride]).ok()?) };
        Some(Self { map: Map { domain: None, ..map.clone() }, matrix, blocks: row_stride / width })
    }
}

//! Recognises the gathers and scatters that move whole rows, and the values that could be made a few rows at a time.

use crate::graph::{Destination, Graph, Node, Operand, ValueId, any_marked};
use crate::op::{Combine, Gather, GatherInputs, Op, RowSource, RowTarget, Scatter, ScatterInputs};
use crate::passes::loop_nest::LoopNest;
use crate::pipeline::FusionCosts;
use crate::{Dims, Layout};

/// The ids of an index that names whole rows, as a vector.
fn row_ids(index: &Operand) -> Option<Operand> {
    let (shape, strides) = (index.spec.shape(), index.spec.strides());
    let names_rows = index.numel() > 0 && strides[1..].iter().all(|&stride| stride == 0);
    names_rows.then(|| Layout::strided(&shape[..1], &strides[..1]).ok().map(|layout| index.with_layout(layout)))?
}

/// A scatter of whole, contiguous rows.
pub(super) struct RowScatter<'a> {
    pub combine: Combine,
    pub target: RowTarget<Operand>,
    pub values: &'a Operand,
}

impl<'a> RowScatter<'a> {
    pub fn of(node: &'a Node) -> Option<Self> {
        let Op::Scatter(Scatter { axis: 0, combine }) = node.op else { return None };
        let ScatterInputs { x, index, values } = ScatterInputs::of(&node.inputs);
        let target = RowTarget { x: x.clone(), ids: row_ids(index)? };
        values.spec.is_contiguous().then_some(Self { combine, target, values })
    }
}

/// For each value, whether it is too large for the cache, and is read only by maps and as the rows of a scatter.
pub(super) fn streamed_values(graph: &Graph, costs: &FusionCosts) -> Vec<bool> {
    let mut streamed: Vec<bool> = graph.values.iter().map(|spec| spec.bytes() >= costs.min_uncached_bytes).collect();
    for output in &graph.outputs {
        streamed[output.operand.value] = false;
    }
    let is_state = graph.output_flags(Destination::is_state);
    for node in &graph.nodes {
        // State is updated in place only by a scatter that reads nothing else of it.
        let may_merge = !any_marked(&is_state, &node.outputs);
        let is_map = matches!(node.op, Op::Map(_)) && !node.can_fail;
        let scattered = RowScatter::of(node).filter(|_| may_merge).map(|_| ScatterInputs::positions().values);
        for (position, input) in node.inputs.iter().enumerate() {
            streamed[input.value] &= is_map || scattered == Some(position);
        }
    }
    streamed
}

/// For each input that is updated in place, the position of the node that does so. Other values last for ever.
fn replacements(graph: &Graph) -> Vec<usize> {
    let (mut positions, writers) = (graph.table(usize::MAX), graph.writers());
    for output in &graph.outputs {
        if let (Destination::Replaces(input), Some(writer)) = (output.destination, writers[output.operand.value]) {
            positions[graph.inputs[input]] = writer;
        }
    }
    positions
}

/// A gather of whole, contiguous rows.
#[derive(Clone)]
struct RowGather {
    table: Operand,
    ids: Operand,
    /// The elements of a row.
    width: usize,
}

/// For each streamed value, the gather of rows that writes it, if one does.
pub(super) struct RowGathers(Vec<Option<RowGather>>);

impl RowGathers {
    pub fn of(graph: &Graph, streamed: &[bool]) -> Self {
        let (mut gathers, last_readers, replaced_at) = (graph.table(None), graph.last_readers(), replacements(graph));
        for node in graph.nodes.iter().filter(|node| node.op == Op::Gather(Gather { axis: 0 })) {
            let (GatherInputs { x, index }, rows) = (GatherInputs::of(&node.inputs), &node.outputs[0]);
            let has_contiguous_rows = x.spec.slice(0, 0, 1, 1).is_ok_and(|(row, _)| row.is_contiguous());
            // If the table had to outlive its own update, that would copy all of it.
            let table_lasts = last_readers[rows.value].is_some_and(|reader| reader <= replaced_at[x.value]);
            if streamed[rows.value] && table_lasts && has_contiguous_rows && rows.spec.is_contiguous() {
                let width = x.numel() / x.spec.shape()[0];
                gathers[rows.value] = row_ids(index).map(|ids| RowGather { table: x.clone(), ids, width });
            }
        }
        Self(gathers)
    }

    fn get(&self, value: ValueId) -> Option<&RowGather> {
        self.0.get(value.index())?.as_ref()
    }

    pub fn writes(&self, value: ValueId) -> bool {
        self.get(value).is_some()
    }

    /// Whether the nest reads gathered rows.
    pub fn feed(&self, nest: &LoopNest) -> bool {
        nest.inputs.iter().any(|input| self.writes(input.value))
    }

    /// The table and the ids that stand for `view`, if that steps through gathered rows along its first axis, or its first
    /// two, and stays within one row along the others.
    pub fn source_of(&self, view: &Operand) -> Option<RowSource<Operand>> {
        let RowGather { table, ids, width } = self.get(view.value)?;
        let (shape, strides) = (view.spec.shape(), view.spec.strides());
        let leading = strides.iter().take(2).take_while(|&&stride| stride > 0 && stride % width == 0).count();
        let row = Layout::strided(&shape[leading..], &strides[leading..]).ok()?;
        let (first_row, first_column) = (view.offset / width, view.offset % width);
        if leading == 0 || first_column + row.span() > *width {
            return None;
        }
        let id_step = ids.spec.strides()[0];
        let id_strides: Dims = strides[..leading].iter().map(|stride| stride / width * id_step).collect();
        let mut ids = ids.with_layout(Layout::strided(&shape[..leading], &id_strides).ok()?);
        ids.offset += first_row * id_step;

        let table_shape = [&table.spec.shape()[..1], row.shape()].concat();
        let table_strides = [&table.spec.strides()[..1], row.strides()].concat();
        let mut values = table.with_layout(Layout::strided(&table_shape, &table_strides).ok()?);
        values.offset += first_column;
        Some(RowSource { values, ids: Some(ids) })
    }
}

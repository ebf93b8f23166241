//! The weight gradient. A register tile is a few input channels of one tap. Its runs are the stretches of the rows of pixels
//! where that tap meets no padding.

use std::array::from_fn;
use std::ops::Range;

use sintered_ir::Fault;
use sintered_ir::op::ConvDirection;
use smallvec::SmallVec;

use super::microkernel::{MAX_ROWS, Run, Tile, multiply, tile_columns, tile_rows};
use crate::conv::addend::Addend;
use crate::conv::geometry::ConvGeometry;
use crate::matmul::pack::pack;
use crate::matmul::split::SplitK;
use crate::matmul::view::{MatrixView, Panels};
use crate::partition::{AxisSplit, even_part, slots_for, subranges};
use crate::product::{Epilogue, Factors, Product};
use crate::scratch::ThreadScratch;
use crate::simd::Isa;

/// The most pixels in a block, whose gradient is packed at once, and the most rows that they may have.
const BLOCK_PIXELS: usize = 256;
const BLOCK_ROWS: usize = 64;
/// The most input channels of a task. It is a multiple of the rows of any tile, and of a cache line.
const TASK_CHANNELS: usize = 96;

pub(crate) struct IndirectWeightGradient {
    isa: Isa,
    g: ConvGeometry,
    /// A block is a piece of the rows of the whole batch's gradient, and one of their columns.
    rows: AxisSplit,
    columns: AxisSplit,
    /// A task has a piece of one group's inputs and of its outputs, and the blocks of one slot of the sum.
    inputs: AxisSplit,
    outputs: AxisSplit,
    slots: usize,
}

struct FilterTask {
    group: usize,
    inputs: Range<usize>,
    outputs: Range<usize>,
    /// The group's part of the task's slot.
    partial: *mut f32,
}

impl IndirectWeightGradient {
    /// The convolution must not be empty, and a group must have the input channels for a tile.
    pub fn new(isa: Isa, g: ConvGeometry) -> Self {
        assert!(g.inputs >= MAX_ROWS);
        let isa = isa.for_rows_of(g.outputs);
        let columns = AxisSplit::by_len(g.x.output, BLOCK_PIXELS, 1);
        let rows = AxisSplit::by_len(g.batch * g.y.output, BLOCK_ROWS.min(BLOCK_PIXELS / columns.piece_len), 1);
        let (inputs, outputs) = (AxisSplit::by_step(g.inputs, TASK_CHANNELS), tile_columns(isa, g.outputs));
        let slots = slots_for(g.work()).div_ceil(g.groups * inputs.count * outputs.count);
        let slots = slots.min(rows.count * columns.count).min(g.affordable_slots());
        Self { isa, g, rows, columns, inputs, outputs, slots }
    }

    /// Adds what one block gives to a task's weights, or with `Addend::Nothing` starts them.
    ///
    /// # Safety
    /// The factors must be whole, and nothing else may use the task's weights.
    unsafe fn add_block(
        &self,
        factors: Factors<'_>,
        task: &FilterTask,
        block: usize,
        addend: Addend,
        panel: &mut [f32],
    ) {
        let (isa, g, &FilterTask { group, ref inputs, ref outputs, partial }) = (self.isa, &self.g, task);
        let (rows, columns) =
            (self.rows.piece(block / self.columns.count), self.columns.piece(block % self.columns.count));
        let (pixels, width) = (rows.len() * columns.len(), outputs.len().next_multiple_of(isa.lanes()));
        let gradient = MatrixView::row_major(factors.first.as_ptr(), g.output_channels());
        let gradient = gradient.at(rows.start * g.x.output + columns.start, group * g.outputs + outputs.start);
        let panel = Panels::row_major(panel[..pixels * width].as_mut_ptr(), width, width);
        // SAFETY: a block is whole rows or a piece of one, so its pixels follow each other. The panel has room for them.
        unsafe { pack(isa, gradient, pixels, outputs.len(), panel) };

        let (images, height) =
            (MatrixView::row_major(factors.second.as_ptr(), g.input_channels()), tile_rows(isa, outputs.len()));
        let mut runs = SmallVec::<[Run; BLOCK_ROWS]>::new();
        for tap in 0..g.taps() {
            let (tap_y, tap_x) = (tap / g.x.taps, tap % g.x.taps);
            let readers = g.x.readers(tap_x, 0..g.x.input);
            let readers = readers.start.max(columns.start)..readers.end.min(columns.end);
            runs.clear();
            for row in rows.clone().filter(|_| !readers.is_empty()) {
                let (image, y) = (row / g.y.output, g.y.source(row % g.y.output, tap_y) as usize);
                if y < g.y.input {
                    let pixel = (image * g.y.input + y) * g.x.input + g.x.source(readers.start, tap_x) as usize;
                    let first = (row - rows.start) * columns.len() + readers.start - columns.start;
                    let left = from_fn(|i| images.at(pixel, group * g.inputs + i).data);
                    runs.push(Run { left, right: panel.data.wrapping_add(first * width), steps: readers.len() });
                }
            }
            for channels in subranges(inputs.clone(), height) {
                // The last tile is moved back to end with the group, and drops the channels that are not its own.
                let left_start = channels.start.min(g.inputs - height);
                let weights = |channel: usize| (tap * g.inputs + channel) * g.output_channels() + outputs.start;
                let targets = from_fn(|i| match channels.contains(&(left_start + i)) {
                    true => partial.wrapping_add(weights(left_start + i)),
                    false => std::ptr::null_mut(),
                });
                let (left_step, columns) = (g.x.stride * g.input_channels(), outputs.len());
                // SAFETY: the runs keep to pixels that exist, the tile to the group's channels, and the targets to the task.
                unsafe {
                    multiply(
                        isa,
                        &Tile { runs: &runs, left_start, left_step, right_step: width, columns, targets, addend },
                    )
                };
            }
        }
    }
}

impl Product for IndirectWeightGradient {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let g = &self.g;
        assert!(
            [factors.first.len(), factors.second.len(), result.len()] == g.lens_in_order(ConvDirection::WeightGradient)
        );
        let sum = SplitK::new(self.slots, [g.taps() * g.inputs, g.output_channels()]);
        let tasks = self.slots * g.groups * self.inputs.count * self.outputs.count;
        let panel_len = BLOCK_PIXELS * self.outputs.piece_len.next_multiple_of(self.isa.lanes());
        sum.run((tasks, g.work()), result, epilogue, &|tasks, partials, feed| {
            let mut panel = ThreadScratch::new::<f32>(panel_len);
            for number in tasks {
                let (outputs, number) = (self.outputs.piece(number % self.outputs.count), number / self.outputs.count);
                let (inputs, number) = (self.inputs.piece(number % self.inputs.count), number / self.inputs.count);
                let (group, slot) = (number % g.groups, number / g.groups);
                let partial = partials.as_ptr().wrapping_add(slot * sum.len() + group * g.outputs);
                let task = FilterTask { group, inputs, outputs, partial };
                for (done, block) in even_part(self.rows.count * self.columns.count, self.slots, slot).enumerate() {
                    let addend = if done == 0 { Addend::Nothing } else { Addend::Earlier };
                    // SAFETY: the lengths were checked, and no two tasks have the same weights of a slot.
                    unsafe { self.add_block(factors, &task, block, addend, panel.slice(panel_len)) };
                }
                for first_row in (0..g.taps()).map(|tap| tap * g.inputs) {
                    let columns = group * g.outputs + task.outputs.start..group * g.outputs + task.outputs.end;
                    feed.push(first_row + task.inputs.start..first_row + task.inputs.end, columns);
                }
            }
        })
    }
}

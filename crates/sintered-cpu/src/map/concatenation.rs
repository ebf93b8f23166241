//! Copies several inputs into separate parts of one output, in one job. This is concatenation.

use std::sync::atomic::AtomicBool;

use sintered_ir::expr::Expr;
use sintered_ir::op::Map;
use sintered_ir::{Fault, Layout, Spec};

use super::call::MapCall;
use super::prepare_alone;
use super::prepared::{Evaluator, PreparedMap};
use super::tiles::TileGrid;
use super::totals::Totals;
use crate::kernel::{Inputs, Kernel, Outputs};
use crate::partition::for_each_range;
use crate::pool::Disjoint;
use crate::simd::Isa;

pub(crate) struct SideBySideCopies {
    parts: Vec<Part>,
    tasks: usize,
    work: f64,
}

struct Part {
    copy: PreparedMap,
    grid: TileGrid,
    input: usize,
    /// Where in the output it starts, in bytes.
    start: usize,
    /// Its tasks follow those of the earlier parts.
    first_task: usize,
}

impl SideBySideCopies {
    /// Each input goes to a layout that starts so many elements into the output.
    ///
    /// # Safety
    /// No two of those places may share an element.
    pub unsafe fn new(isa: Isa, inputs: &[Spec], places: Vec<(Layout, usize)>) -> Self {
        let (mut parts, mut tasks, mut work) = (Vec::new(), 0, 0.0);
        let all_elements: usize = inputs.iter().map(|input| input.numel()).sum();
        for (input, (layout, offset)) in places.into_iter().enumerate().filter(|(_, (layout, _))| layout.numel() > 0) {
            let (dtype, elements) = (inputs[input].dtype, layout.numel() as f64);
            let map = Map::new(Expr::convert(dtype, dtype));
            let domain = layout.packed();
            let mut copy = prepare_alone(isa, &map, &inputs[input..=input], &[Spec::new(dtype, layout)], &domain);
            // Even a single element is copied as a tile, since nothing here is set up for each call.
            copy.evaluator = Evaluator::Copy(0);
            // Each part is cut as finely as the whole is worth.
            let grid = TileGrid::new(&copy, copy.work_per_element() * all_elements as f64 / elements);
            let (first_task, start) = (tasks, offset * dtype.size());
            (tasks, work) = (tasks + grid.tasks(), work + copy.work_per_element() * elements);
            parts.push(Part { copy, grid, input, start, first_task });
        }
        Self { parts, tasks, work }
    }
}

impl Kernel for SideBySideCopies {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let output = outputs.take::<u8>(0);
        for Part { copy, input, start, .. } in &self.parts {
            assert!(copy.specs[0].bytes() <= inputs.get::<u8>(*input).len());
            assert!(start + copy.specs[1].bytes() <= output.len());
        }
        let output = Disjoint::new(output);
        for_each_range(self.tasks, self.work, &|tasks| {
            let first_part = self.parts.partition_point(|part| part.first_task <= tasks.start) - 1;
            for part in self.parts[first_part..].iter().take_while(|part| part.first_task < tasks.end) {
                let [start, end] =
                    [tasks.start, tasks.end].map(|task| task.saturating_sub(part.first_task).min(part.grid.tasks()));
                let starts =
                    [inputs.get::<u8>(part.input).as_ptr().cast_mut(), output.as_ptr().wrapping_add(part.start)];
                let (totals, divided_by_zero) = (&Totals::NONE, &AtomicBool::new(false));
                let call = MapCall { starts: &starts, numbers: &[], splats: &[], totals, divided_by_zero };
                // SAFETY: the lengths were checked, the parts do not overlap, and nor do the tiles of one.
                part.grid.for_each_tile(start..end, |tile| unsafe { part.copy.run_tile(&call, tile) });
            }
        });
        Ok(())
    }
}

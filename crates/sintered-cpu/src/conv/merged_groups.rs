//! Groups too narrow to fill a vector. Several are run as one, with filters that are zero off the diagonal: the wasted
//! multiplies take lanes that would have been idle.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sintered_ir::Fault;
use sintered_ir::op::ConvDirection;

use super::direct::direct;
use super::geometry::ConvGeometry;
use crate::matmul::split::SplitK;
use crate::partition::{chunks_for, tasks_of_chunk};
use crate::pool;
use crate::product::{Epilogue, Factors, Product};
use crate::scratch::Workspace;
use crate::simd::Isa;

pub(super) struct MergedGroups {
    direction: ConvDirection,
    g: ConvGeometry,
    /// How many groups become one.
    factor: usize,
    merged: Box<dyn Product>,
    /// For images that are not finite, which the zeros would spread to other groups.
    separate: Box<dyn Product>,
}

impl MergedGroups {
    /// `None` if the groups are wide enough, or no number of them near a vector divides their count.
    pub fn new(isa: Isa, direction: ConvDirection, g: ConvGeometry) -> Option<Self> {
        let written = if direction == ConvDirection::InputGradient { g.inputs } else { g.outputs };
        let wanted = isa.lanes().max(8) / written;
        if wanted <= 1 || g.work() == 0.0 {
            return None;
        }
        // A number that fills one or two vectors is best, and then the largest below that.
        let divides_groups = |factor: &usize| g.groups.is_multiple_of(*factor);
        let factor = (wanted..2 * wanted + 1).find(divides_groups).or_else(|| (2..wanted).rfind(divides_groups))?;
        let wide =
            ConvGeometry { groups: g.groups / factor, inputs: g.inputs * factor, outputs: g.outputs * factor, ..g };
        Some(Self { direction, g, factor, merged: direct(isa, direction, wide), separate: direct(isa, direction, g) })
    }

    /// Where each run of one group's outputs starts, in the filters and in the merged filters.
    fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let (ConvGeometry { inputs, outputs, groups, .. }, factor) = (self.g, self.factor);
        (0..self.g.taps() * inputs).flat_map(move |row| {
            let first = row / inputs * inputs * factor + row % inputs;
            let start = move |row: usize, group: usize| (row * groups + group) * outputs;
            (0..groups).map(move |group| (start(row, group), start(first + group % factor * inputs, group)))
        })
    }
}

fn all_finite(values: &[f32]) -> bool {
    let (chunks, finite) = (chunks_for(4.0 * values.len() as f64), AtomicBool::new(true));
    pool::run(chunks, |chunk| {
        // Without an early exit, the loop becomes vector code.
        let own = values[tasks_of_chunk(values.len(), chunks, chunk)].iter().fold(true, |all, x| all & x.is_finite());
        finite.fetch_and(own, Relaxed);
    });
    finite.into_inner()
}

impl Product for MergedGroups {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let (factors, run) = (Factors { packed: None, ..factors }, self.g.outputs);
        let mut workspace = Workspace::new::<f32>(self.g.lens()[1] * self.factor)?;
        let wide = workspace.slice::<f32>();
        if self.direction == ConvDirection::WeightGradient {
            self.merged.run(factors, wide, None)?;
            self.runs().for_each(|(to, from)| result[to..][..run].copy_from_slice(&wide[from..][..run]));
            let parts = SplitK { partials: 1, rows: self.g.taps() * self.g.inputs, width: self.g.output_channels() };
            return parts.run(1, result, epilogue, &|_, _, feed| feed.push(0..parts.rows, 0..parts.width));
        }
        if !all_finite(factors.first) {
            return self.separate.run(factors, result, epilogue);
        }
        wide.fill(0.0);
        self.runs().for_each(|(from, to)| wide[to..][..run].copy_from_slice(&factors.second[from..][..run]));
        self.merged.run(Factors { second: wide, ..factors }, result, epilogue)
    }

    fn slots(&self) -> usize {
        self.merged.slots().max(self.separate.slots())
    }
}

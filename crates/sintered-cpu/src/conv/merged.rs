//! Groups too narrow to fill a vector. Several are run as one, with filters that are zero off the diagonal: the wasted
//! multiplies take lanes that would have been idle.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sintered_ir::Fault;

use super::geometry::Geometry;
use super::{Form, direct};
use crate::matmul::split::SplitK;
use crate::partition::{chunks_for, tasks_of_chunk};
use crate::pool;
use crate::product::{Epilogue, Factors, Product};
use crate::scratch::Workspace;
use crate::simd::Isa;

pub(super) struct Merged {
    form: Form,
    g: Geometry,
    /// How many groups become one.
    factor: usize,
    merged: Box<dyn Product>,
    /// For images that are not finite, which the zeros would spread to other groups.
    separate: Box<dyn Product>,
}

impl Merged {
    /// `None` if the groups are wide enough, or no number of them near a vector divides their count.
    pub fn new(isa: Isa, form: Form, g: Geometry) -> Option<Self> {
        let written = if form == Form::InputGradient { g.inputs } else { g.outputs };
        let wanted = isa.lanes().max(8) / written;
        let factor = (wanted..=2 * wanted)
            .chain((0..wanted).rev())
            .find(|&factor| factor > 1 && g.groups.is_multiple_of(factor));
        let factor = factor.filter(|_| wanted > 1 && g.work() > 0.0)?;
        let wide = Geometry { groups: g.groups / factor, inputs: g.inputs * factor, outputs: g.outputs * factor, ..g };
        Some(Self { form, g, factor, merged: direct(isa, form, wide), separate: direct(isa, form, g) })
    }

    /// Where each run of one group's outputs starts, in the filters and in the merged filters.
    fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let (Geometry { inputs, outputs, groups, .. }, factor) = (self.g, self.factor);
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

impl Product for Merged {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let (factors, run) = (Factors { packed: None, ..factors }, self.g.outputs);
        let mut workspace = Workspace::new::<f32>(self.g.lens()[1] * self.factor)?;
        let wide = workspace.slice::<f32>();
        if self.form == Form::WeightGradient {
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

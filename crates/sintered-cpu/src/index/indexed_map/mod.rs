//! A map between gathers and a scatter, run on one tile of its rows at a time.
//!
//! A tile's gathered rows are copied to memory that stays in this core's cache, and the map kernel runs on those copies.
//! Without a scatter, a tile is neighbouring rows, and the map writes the outputs itself. With one, a tile is rows that
//! land in one of the [`Slabs`], and the map's results stay in cache too until they are combined.

mod gathering;
mod scattering;
#[cfg(test)]
mod tests;
mod tiles;

use sintered_ir::Spec;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{IndexedMap, RowSource};

use self::gathering::GatheringMap;
use self::scattering::ScatteringMap;
use self::tiles::{is_copied, row_bytes, row_span};
use super::MAX_ROW_BYTES;
use super::destination::Destination;
use super::slabs::Slabs;
use crate::kernel::{Selection, accept};
use crate::simd::Isa;

const CHECKED: &str = "the op passed its shape rule";

pub(crate) fn select<'a>(isa: Isa, op: &'a IndexedMap, inputs: &'a [Spec], outputs: &'a [Spec]) -> Selection<'a> {
    let named = op.inputs(inputs);
    NoKernel::unless(op.domain().numel() > 0, "a tensor is empty")?;
    NoKernel::unless(row_bytes(op, inputs) <= MAX_ROW_BYTES, "one row would not stay in cache")?;
    let has_compact_rows =
        |source: &RowSource<&Spec>| row_span(source.values) <= source.values.numel() / source.values.shape()[0].max(1);
    let mut copied = named.sources.iter().filter(|source| is_copied(op, source));
    NoKernel::unless(copied.all(has_compact_rows), "the rows of an input have gaps")?;
    let Some(target) = named.target else {
        let has_rows_apart = |output: &Spec| op.rows() == 1 || row_span(output) <= output.strides()[0];
        NoKernel::unless(outputs.iter().all(has_rows_apart), "the rows of an output are interleaved")?;
        return accept(move || Box::new(GatheringMap::new(isa, op, inputs, outputs)));
    };
    Destination::check(isa, op.scatter.expect("it has a target"), target.x)?;
    let most_rows = inputs.iter().map(|input| input.shape()[0]).max().unwrap_or(0);
    NoKernel::unless(most_rows <= Slabs::LIMIT, "there are too many rows to sort")?;
    accept(move || Box::new(ScatteringMap::new(isa, op, inputs)))
}

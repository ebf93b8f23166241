//! The map kernel, which runs every pointwise op, copy and reduction.
//!
//! [`nest`] turns the operands' layouts into loops, whose two innermost make a tile. What is the same at every element
//! is computed once by [`uniform`]. A tile is then copied, or run by a [`program`]: as [`native`] code where that can
//! be, and else on the vector [`machine`]. The [`plain`] evaluator does `f64` and integers. Reductions go to [`fold`].

mod blocks;
mod epilogue;
mod fold;
mod machine;
mod native;
mod nest;
mod opcode;
mod place;
mod plain;
mod program;
mod split;
#[cfg(test)]
mod tests;
mod uniform;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) use epilogue::Epilogue;
use fold::{Folds, Totals};
use native::Native;
use nest::Nest;
use place::Place;
use program::Program;
use sintered_ir::expr::Instr;
use sintered_ir::op::Map;
use sintered_ir::{Fault, Layout, Spec};
use smallvec::SmallVec;
use split::Split;
use uniform::Uniform;

use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::pool;
use crate::simd::Isa;

/// One entry for each input and then each output.
type Places = SmallVec<[Place; 32]>;

/// The kernel for a map. The outputs may have any layouts in which their elements do not overlap.
pub(crate) fn prepare(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec]) -> Box<dyn Kernel> {
    let domain = leading_layout(map, inputs, outputs);
    let mut mapper = Mapper::new(isa, map, inputs, outputs, &domain);
    mapper.nest.choose_rows(inputs.len(), &mapper.folds);
    mapper.make_native();
    let split = Split::new(&mapper.nest, &mapper.folds, mapper.cost());
    Box::new(Standalone { mapper, split })
}

/// The layout whose order the loops follow: that of the first stored output, so that writes are in order.
fn leading_layout(map: &Map, inputs: &[Spec], outputs: &[Spec]) -> Layout {
    match map.folds.iter().position(Option::is_none) {
        Some(stored) => outputs[stored].packed(),
        None => map.domain(inputs).expect("the map passed its shape rule"),
    }
}

struct Standalone {
    mapper: Mapper,
    split: Split,
}

impl Kernel for Standalone {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        self.mapper.run(inputs, outputs, self.split.slots, |run| {
            pool::run(self.split.chunks(), |chunk| {
                // SAFETY: the tiles of all chunks cover the domain once, and those of chunks that share a slot add to
                // different totals.
                self.split
                    .for_each_tile(chunk, |slot, outer, rows, columns| unsafe { run.tile(slot, outer, rows, columns) });
            });
            Ok(())
        })
    }
}

enum Body {
    /// One element, so everything is uniform.
    Single,
    /// The one output is this input, unchanged.
    Copy(usize),
    Vector(Program),
    Native(Program, Native),
    Plain,
}

/// A map made ready for fixed specs, apart from how its tiles are shared out.
struct Mapper {
    isa: Isa,
    map: Map,
    specs: Vec<Spec>,
    /// How much memory each operand spans.
    bytes: Vec<usize>,
    nest: Nest,
    uniform: Uniform,
    folds: Folds,
    body: Body,
}

impl Mapper {
    fn folds_and_nest(map: &Map, inputs: &[Spec], outputs: &[Spec], domain: &Layout) -> (Folds, Nest) {
        let folds = Folds::new(map, inputs.len(), outputs, domain);
        let specs = inputs.iter().chain(outputs).enumerate();
        let nest = Nest::new(domain, specs.map(|(operand, spec)| folds.layout(operand).unwrap_or(spec)));
        (folds, nest)
    }

    fn new(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], domain: &Layout) -> Self {
        let (folds, nest) = Self::folds_and_nest(map, inputs, outputs, domain);
        let specs: Vec<Spec> = inputs.iter().chain(outputs).cloned().collect();
        let uniform = Uniform::new(&map.expr, inputs);
        let body = match (map.expr.instrs(), map.expr.outputs()) {
            _ if domain.numel() == 1 && folds.is_empty() => Body::Single,
            (&[Instr::Input(input)], &[(_, dtype)]) if folds.is_empty() && dtype == inputs[input].dtype => {
                Body::Copy(input)
            }
            _ => Program::compile(map, &specs, &uniform).map_or(Body::Plain, Body::Vector),
        };
        Self {
            isa,
            map: map.clone(),
            bytes: specs.iter().map(Spec::bytes).collect(),
            specs,
            nest,
            uniform,
            folds,
            body,
        }
    }

    /// Changes to machine code if there is any for this map. The nest must stay as it is from now on.
    fn make_native(&mut self) {
        self.body = match std::mem::replace(&mut self.body, Body::Plain) {
            Body::Vector(program) => match Native::new(self.isa, &program, &self.specs, &self.nest, &self.folds) {
                Some(native) => Body::Native(program, native),
                None => Body::Vector(program),
            },
            other => other,
        };
    }

    /// Roughly how many vector instructions an element takes.
    fn cost(&self) -> usize {
        match &self.body {
            Body::Single | Body::Copy(_) => 3,
            Body::Vector(program) | Body::Native(program, _) => program.cost() + 2 * self.folds.len() + 1,
            Body::Plain => 40 * self.map.expr.instrs().len(),
        }
    }

    /// Sets up one call, lets `cover` run every tile once using `slots` sets of totals, and stores the reductions.
    fn run(
        &self,
        inputs: Inputs<'_>,
        outputs: Outputs<'_, '_>,
        slots: usize,
        cover: impl FnOnce(&Run<'_>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let first_output = inputs.0.len();
        let lens = inputs.0.iter().map(|input| if let Input::Bytes(bytes) = input { bytes.len() } else { usize::MAX });
        let lens = lens.chain(outputs.0.iter().map(|output| output.len()));
        assert!(lens.clone().count() == self.bytes.len() && lens.zip(&self.bytes).all(|(len, &bytes)| len >= bytes));

        // The lists here are filled in place, since moving one would copy all of its unused room.
        let mut starts = SmallVec::<[*mut u8; 32]>::new();
        starts.extend(std::iter::repeat_n(std::ptr::null_mut(), first_output));
        starts.extend(outputs.0.iter_mut().map(|output| output.as_mut_ptr()));
        for (index, input) in inputs.0.iter().enumerate() {
            starts[index] = match *input {
                Input::Bytes(bytes) => bytes.as_ptr().cast_mut(),
                Input::Output(output) => starts[first_output + output],
            };
        }
        let element =
            |operand: usize| Place { start: starts[operand], dtype: self.specs[operand].dtype, strides: [0; 2] };

        let mut numbers = uniform::Numbers::new();
        numbers.extend(std::iter::repeat_n(0.0, self.uniform.len()));
        if !self.nest.is_empty() {
            // SAFETY: a uniform input has one element, and nothing has been written yet.
            self.uniform.evaluate(&mut numbers, |input| unsafe { element(input).read() })?;
        }
        if let Body::Single = self.body {
            for (output, &(var, _)) in self.map.expr.outputs().iter().enumerate() {
                // SAFETY: each output has the domain's one element, and we hold its only reference.
                unsafe { element(first_output + output).write(self.uniform.number(&numbers, var)) };
            }
            return Ok(());
        }

        let mut splats = SmallVec::<[f32; 96]>::new();
        if let Body::Vector(program) | Body::Native(program, _) = &self.body {
            splats.extend(program.splats(&numbers));
        }
        let (totals, failed) = (self.folds.begin(slots)?, AtomicBool::new(false));
        let run =
            Run { mapper: self, starts: &starts, numbers: &numbers, splats: &splats, totals: &totals, failed: &failed };
        cover(&run)?;
        if failed.into_inner() {
            return Err(Fault::DivisionByZero);
        }
        self.folds.finish(totals, outputs);
        Ok(())
    }
}

/// One call of a map, shared by the threads that run its tiles.
struct Run<'a> {
    mapper: &'a Mapper,
    /// The first element of each operand.
    starts: &'a [*mut u8],
    numbers: &'a [f64],
    splats: &'a [f32],
    totals: &'a Totals,
    failed: &'a AtomicBool,
}

// SAFETY: the pointers are only used by `tile`, whose callers keep concurrent tiles apart.
unsafe impl Sync for Run<'_> {}

impl Run<'_> {
    /// Runs part of the two innermost loops, at step `outer` of the others.
    ///
    /// # Safety
    /// The tile must lie within the nest. Tiles that run at the same time must not overlap, nor add to the same total
    /// of the same slot.
    unsafe fn tile(&self, slot: usize, outer: usize, rows: Range<usize>, columns: Range<usize>) {
        let Mapper { isa, map, specs, nest, uniform, folds, body, .. } = self.mapper;
        if let Body::Native(_, native) = body {
            // SAFETY: the caller's promise.
            return unsafe { native.tile(self, slot, outer, rows, columns) };
        }
        let mut places = Places::new();
        let steps = nest.rows().strides.iter().zip(&nest.columns().strides);
        places.extend(specs.iter().zip(self.starts).zip(steps).map(|((spec, &start), (&down, &across))| Place {
            start,
            dtype: spec.dtype,
            strides: [down, across],
        }));
        folds.redirect(&mut places, self.totals, slot);
        nest.advance(&mut places, outer, [rows.start, columns.start]);
        let size = [rows.len(), columns.len()];
        // SAFETY: the nest was made from the operands' own layouts, so each place covers `size` elements of its
        // operand.
        unsafe {
            match body {
                Body::Single | Body::Native(..) => unreachable!("these need no places"),
                &Body::Copy(input) => place::copy(*isa, places[input], places[specs.len() - 1], size),
                Body::Vector(program) => blocks::run(*isa, program, folds, self.splats, &places, size),
                Body::Plain => {
                    if plain::run(&map.expr, uniform, self.numbers, folds, &places, size).is_err() {
                        self.failed.store(true, Relaxed);
                    }
                }
            }
        }
    }
}

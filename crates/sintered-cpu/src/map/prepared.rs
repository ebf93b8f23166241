//! A map made ready for fixed specs: which evaluator it gets, how a call is set up, and how one tile is run.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sintered_ir::expr::{Instr, Var};
use sintered_ir::op::Map;
use sintered_ir::{DType, Fault, Kind, Layout, Spec};
use smallvec::SmallVec;

use super::bytecode::Bytecode;
use super::call::{MapCall, MapTile};
use super::copy::copy;
use super::feeder;
use super::jit::JitKernel;
use super::loops::LoopNest;
use super::simplify;
use super::totals::{Reductions, Slots};
use super::typed::{Evaluation, Fusion, Program};
use super::uniform::{self, Uniform};
use super::view::TileView;
use crate::kernel::{Input, Inputs, Outputs};
use crate::simd::Isa;

/// What computes the elements of a tile.
pub(super) enum Evaluator {
    /// One element, so everything is uniform.
    Single,
    /// The one output is this input, unchanged.
    Copy(usize),
    Interpreter(Bytecode),
    Jit(Bytecode, JitKernel),
    Typed(Program),
}

/// A map made ready for fixed specs, apart from how its tiles are shared out.
pub(super) struct PreparedMap {
    isa: Isa,
    map: Map,
    /// The inputs, and then the outputs.
    pub specs: Vec<Spec>,
    /// How much memory each operand spans.
    bytes: Vec<usize>,
    pub loops: LoopNest,
    uniform: Uniform,
    pub reductions: Reductions,
    pub evaluator: Evaluator,
}

/// The first element of each input, and then of each output. Such a list is filled in place, since moving one would
/// copy all of its unused room.
pub(super) type Starts = SmallVec<[*mut u8; 40]>;

/// Fills `starts`, and checks that each operand has the `bytes` that its spec spans.
pub(super) fn locate_operands(inputs: Inputs<'_>, outputs: &mut Outputs<'_, '_>, bytes: &[usize], starts: &mut Starts) {
    let first_output = inputs.0.len();
    assert_eq!(first_output + outputs.0.len(), bytes.len());
    starts.extend(std::iter::repeat_n(std::ptr::null_mut(), first_output));
    for (output, &bytes) in outputs.0.iter_mut().zip(&bytes[first_output..]) {
        assert!(output.len() >= bytes);
        starts.push(output.as_mut_ptr());
    }
    for (index, input) in inputs.0.iter().enumerate() {
        starts[index] = match *input {
            Input::Bytes(input) => input[..bytes[index]].as_ptr().cast_mut(),
            Input::Output(output) => starts[first_output + output],
        };
    }
}

/// Whether a map does more than convert elements and combine `bool`s, which are faster in their own dtypes.
fn computes_in_f32(map: &Map, uniform: &Uniform) -> bool {
    let expr = &map.expr;
    let computes = |(var, instr): (Var, Instr)| {
        let reads_floats = instr.operands().any(|operand| expr.kind(operand) == Kind::F32);
        reads_floats && !matches!(instr, Instr::Cast(..)) && !uniform.contains(var)
    };
    let only_moves_floats =
        expr.inputs().iter().chain(expr.outputs().iter().map(|(_, dtype)| dtype)).all(|&dtype| dtype == DType::F32);
    only_moves_floats || map.folds.iter().any(Option::is_some) || expr.vars().any(computes)
}

/// Whether the map only reduces contiguous `f32` rows of its inputs, each to one total.
fn only_reduces_rows(bytecode: &Bytecode, reductions: &Reductions, views: &[TileView]) -> bool {
    let has_f32_rows = |&input: &usize| views[input].dtype == DType::F32 && views[input].strides[1] == 1;
    bytecode.code.is_empty()
        && bytecode.reduced_cells.iter().all(has_f32_rows)
        && reductions.operands().all(|output| views[output].strides[1] == 0)
}

impl PreparedMap {
    pub fn reductions_and_loops(
        map: &Map,
        inputs: &[Spec],
        outputs: &[Spec],
        domain: &Layout,
    ) -> (Reductions, LoopNest) {
        let reductions = Reductions::new(map, inputs.len(), outputs, domain);
        let specs = inputs.iter().chain(outputs).enumerate();
        let loops = LoopNest::new(domain, specs.map(|(operand, spec)| reductions.layout(operand).unwrap_or(spec)));
        (reductions, loops)
    }

    pub fn new(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], domain: &Layout) -> Self {
        let simplified = simplify::without_idle_selects(map);
        let map = simplified.as_ref().unwrap_or(map);
        let (reductions, loops) = Self::reductions_and_loops(map, inputs, outputs, domain);
        let specs: Vec<Spec> = inputs.iter().chain(outputs).cloned().collect();
        let uniform = Uniform::new(&map.expr, inputs);
        let evaluator = match (map.expr.instrs(), map.expr.outputs()) {
            _ if domain.numel() == 1 && reductions.is_empty() => Evaluator::Single,
            (&[Instr::Input(input)], &[(_, dtype)]) if reductions.is_empty() && dtype == inputs[input].dtype => {
                Evaluator::Copy(input)
            }
            _ => match computes_in_f32(map, &uniform).then(|| Bytecode::compile(map, &specs, &uniform)).flatten() {
                Some(bytecode) => Evaluator::Interpreter(bytecode),
                None => Evaluator::Typed(Program::compile(map, &specs, &uniform)),
            },
        };
        Self {
            isa,
            map: map.clone(),
            bytes: specs.iter().map(Spec::bytes).collect(),
            specs,
            loops,
            uniform,
            reductions,
            evaluator,
        }
    }

    /// Changes to machine code if there is any for this map. The loops must stay as they are from now on.
    pub fn use_jit(&mut self) {
        self.evaluator = match std::mem::replace(&mut self.evaluator, Evaluator::Single) {
            Evaluator::Interpreter(bytecode) => {
                match JitKernel::new(self.isa, &bytecode, &self.specs, &self.loops, &self.reductions) {
                    Some(jit) => Evaluator::Jit(bytecode, jit),
                    None => Evaluator::Interpreter(bytecode),
                }
            }
            Evaluator::Typed(mut program) => {
                let specs = self.specs.split_at(self.map.expr.inputs().len()).into();
                program.fuse_steps(Fusion { isa: self.isa, uniform: &self.uniform, loops: &self.loops, specs });
                Evaluator::Typed(program)
            }
            other => other,
        };
    }

    /// Roughly what an element costs, in multiply-adds of a matmul.
    pub fn work_per_element(&self) -> f64 {
        let elements = self.specs.iter().map(|spec| spec.numel()).max().unwrap_or(0).max(1);
        let bytes: usize = self.specs.iter().map(Spec::distinct_bytes).sum();
        // Each row has a set-up, and an operand that is not contiguous along the rows is moved element by element.
        let columns = self.loops.columns();
        let strided_operands = columns.strides.iter().filter(|&&stride| stride > 1).count();
        let overhead = 100.0 / columns.size.max(1) as f64 + 20.0 * strided_operands as f64;
        1.5 * self.instructions() as f64 + bytes as f64 / elements as f64 + overhead
    }

    /// Roughly how many vector instructions an element takes.
    fn instructions(&self) -> usize {
        match &self.evaluator {
            Evaluator::Single | Evaluator::Copy(_) => 3,
            Evaluator::Interpreter(bytecode) | Evaluator::Jit(bytecode, _) => {
                bytecode.cost() + 2 * self.reductions.len() + 1
            }
            Evaluator::Typed(program) => program.cost + 2 * self.reductions.len() + 1,
        }
    }

    pub fn locate(&self, inputs: Inputs<'_>, outputs: &mut Outputs<'_, '_>, starts: &mut Starts) {
        locate_operands(inputs, outputs, &self.bytes, starts);
    }

    /// Sets up one call, lets `run_tiles` run every tile once using these slots, and stores the reductions.
    ///
    /// # Safety
    /// Each operand must be valid for its spec from its start, and nothing else may use the outputs' elements. An output
    /// may share elements only with an input that has the same spec and start.
    pub unsafe fn run(
        &self,
        starts: &[*mut u8],
        slots: Slots,
        run_tiles: &dyn Fn(&MapCall<'_>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let first_output = self.map.expr.inputs().len();
        let element =
            |operand: usize| TileView { start: starts[operand], dtype: self.specs[operand].dtype, strides: [0; 2] };

        let mut numbers = uniform::Numbers::new();
        numbers.extend(std::iter::repeat_n(0.0, self.uniform.len()));
        if !self.loops.is_empty() {
            // SAFETY: a uniform input has one element, and nothing has been written yet.
            self.uniform.evaluate(&mut numbers, |input| unsafe { element(input).read() })?;
        }
        if let Evaluator::Single = self.evaluator {
            for (output, &(var, _)) in self.map.expr.outputs().iter().enumerate() {
                // SAFETY: each output has the domain's one element, and we hold its only reference.
                unsafe { element(first_output + output).write(self.uniform.number(&numbers, var)) };
            }
            return Ok(());
        }

        let mut splats = SmallVec::<[f32; 96]>::new();
        if let Evaluator::Interpreter(bytecode) | Evaluator::Jit(bytecode, _) = &self.evaluator {
            splats.extend(bytecode.splats(&numbers));
        }
        let totals = self.reductions.begin(slots)?;
        let divided_by_zero = &AtomicBool::new(false);
        run_tiles(&MapCall { starts, numbers: &numbers, splats: &splats, totals: &totals, divided_by_zero })?;
        if divided_by_zero.load(Relaxed) {
            return Err(Fault::DivisionByZero);
        }
        // SAFETY: the caller's promise.
        unsafe { self.reductions.finish(self.isa, totals, starts) };
        Ok(())
    }

    /// # Safety
    /// `call` must be this map's, and the tile lie within its loops. Tiles that run at the same time must not overlap,
    /// nor add to the same total of the same slot.
    pub unsafe fn run_tile(&self, call: &MapCall<'_>, tile: MapTile) {
        let Self { isa, map, specs, loops, uniform, reductions, evaluator, .. } = self;
        if let Evaluator::Jit(_, jit) = evaluator {
            // SAFETY: the caller's promise.
            return unsafe { jit.run_tile(loops, reductions, call, tile) };
        }
        let mut views = SmallVec::<[TileView; 40]>::new();
        let steps = loops.rows().strides.iter().zip(&loops.columns().strides);
        views.extend(specs.iter().zip(call.starts).zip(steps).map(|((spec, &start), (&down, &across))| TileView {
            start,
            dtype: spec.dtype,
            strides: [down, across],
        }));
        reductions.redirect(&mut views, call.totals, tile.slot);
        loops.advance(&mut views, tile.outer, [tile.rows.start, tile.columns.start]);
        let size = [tile.rows.len(), tile.columns.len()];
        // SAFETY: the loops were made from the operands' own layouts, so each view covers `size` elements of its
        // operand.
        unsafe {
            match evaluator {
                Evaluator::Single | Evaluator::Jit(..) => unreachable!("these need no views"),
                &Evaluator::Copy(input) => copy(*isa, views[input], views[specs.len() - 1], size),
                Evaluator::Interpreter(bytecode) if only_reduces_rows(bytecode, reductions, &views) => {
                    for (reducer, &input) in reductions.iter().zip(&bytecode.reduced_cells) {
                        reducer.add_contiguous_rows(*isa, views[input], size, views[reducer.operand]);
                    }
                }
                Evaluator::Interpreter(bytecode) => feeder::run(*isa, bytecode, reductions, call.splats, &views, size),
                Evaluator::Typed(program) => {
                    let inputs = map.expr.inputs().len();
                    let program = program.for_numbers(uniform, call.numbers);
                    let evaluation = Evaluation { isa: *isa, program, reductions, views: &views, inputs };
                    if evaluation.run(uniform, call.numbers, size).is_err() {
                        call.divided_by_zero.store(true, Relaxed);
                    }
                }
            }
        }
    }
}

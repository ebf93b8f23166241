//! Compiles the varying part of any expression to steps on *runs*: short dense arrays, each of one dtype.
//!
//! An expression computes all integers in 64 bits. A step uses `i32` or `u8` instead where that gives the same result, since
//! a vector then holds more elements.

use std::ops::RangeInclusive;

use sintered_ir::expr::{Binary, Expr, Instr, Unary, Var};
use sintered_ir::op::Map;
use sintered_ir::{DType, Kind, Spec};

use super::fusion::FusedSteps;
use crate::map::jit::doubles::Function;
use crate::map::lanewise::{self, Loop};
use crate::map::uniform::Uniform;

/// The buffers of a program should have at most this many bytes in all, which is half of the first-level cache.
const CACHED_BYTES: usize = 24 << 10;
/// The bytes of one buffer. Each step has a set-up, which short runs repeat too often.
const BUFFER_BYTES: RangeInclusive<usize> = 2048..=8192;
/// Between buffers. A load would wait for an earlier store to an address that is a multiple of 4 KB away.
const BUFFER_GAP: usize = 320;

/// The index of a run in [`Program::runs`].
pub(super) type RunId = usize;

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub dtype: DType,
    /// Which buffer holds it, unless it can lie in an operand's own memory.
    pub buffer: usize,
    /// An output that takes it as it is, numbered as an operand.
    pub output: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    Load {
        input: usize,
        to: RunId,
    },
    Apply {
        function: Loop,
        /// What the loop computes, if its arguments are `f64`.
        of_doubles: Option<Function>,
        arguments: [RunId; 4],
        to: RunId,
    },
    /// Runs the entry of [`Program::fused`] with this index.
    Fused(usize),
    /// Fails if any of these `i64`s is 0.
    CheckDivisors(RunId),
    Store {
        from: RunId,
        output: usize,
    },
    /// Adds to the totals of the reduction with this index.
    Reduce {
        from: RunId,
        reduction: usize,
    },
}

/// The steps of one map.
#[derive(Default)]
pub(in crate::map) struct Program {
    pub(super) steps: Vec<Step>,
    pub(super) runs: Vec<Run>,
    /// The runs that repeat a uniform value.
    pub(super) splats: Vec<(Var, RunId)>,
    pub(super) fused: Vec<FusedSteps>,
    /// Whether one routine reads all the inputs, and so may read those that it overwrites where they lie.
    pub(super) is_one_routine: bool,
    pub(super) buffers: usize,
    pub(super) buffer_bytes: usize,
    /// The most elements in a run.
    pub(super) run_len: usize,
    /// Roughly how many vector instructions 16 elements take.
    pub cost: usize,
    /// The program for calls in which a uniform integer does not fit its splat, if that can happen.
    pub(super) wide: Option<Box<Self>>,
}

/// Whether a program may take a uniform `i64`, such as a number given by the user, to fit a narrower dtype.
#[derive(Clone, Copy, PartialEq)]
enum UniformIntegers {
    AssumeSmall,
    AnySize,
}

impl Program {
    pub fn compile(map: &Map, specs: &[Spec], uniform: &Uniform) -> Self {
        let mut program = Self::compile_with(map, specs, uniform, UniformIntegers::AssumeSmall);
        if program.narrow_splats().next().is_some() {
            program.wide = Some(Box::new(Self::compile_with(map, specs, uniform, UniformIntegers::AnySize)));
        }
        program
    }

    /// The program that is right for a call with these uniform values.
    pub fn for_numbers(&self, uniform: &Uniform, numbers: &[f64]) -> &Self {
        let fits = |(var, dtype)| uniform.number(numbers, var).cast(dtype) == uniform.number(numbers, var);
        self.wide.as_deref().filter(|_| !self.narrow_splats().all(fits)).unwrap_or(self)
    }

    fn narrow_splats(&self) -> impl Iterator<Item = (Var, DType)> {
        self.splats.iter().map(|&(var, run)| (var, self.runs[run].dtype)).filter(|&(_, dtype)| is_narrow_integer(dtype))
    }

    fn compile_with(map: &Map, specs: &[Spec], uniform: &Uniform, integers: UniformIntegers) -> Self {
        let (expr, inputs) = (&map.expr, map.expr.inputs().len());
        let lowered = vec![None; expr.instrs().len()];
        let mut lowering = Lowering { map, expr, uniform, integers, lowered, program: Self::default() };

        // An input that an output may overwrite is loaded before anything is stored.
        for (var, instr) in expr.vars() {
            if let Instr::Input(input) = instr
                && !uniform.contains(var)
                && specs[inputs..].contains(&specs[input])
            {
                lowering.run_of(var);
            }
        }
        for (var, instr) in expr.vars() {
            let is_left_to_readers = matches!(instr, Instr::Input(_)) || lowering.absorbed_comparison(var).is_some();
            if !uniform.contains(var) && !is_left_to_readers {
                lowering.lowered[var.index()] = Some(lowering.lower(var, instr));
            }
            lowering.write_outputs_of(var);
        }

        let mut program = lowering.program;
        program.assign_buffers();
        program
    }

    /// Linear scan: a buffer is free again after the last step that reads it. Splats keep theirs.
    pub(super) fn assign_buffers(&mut self) {
        self.buffers = 0;
        let mut last_read = vec![0; self.runs.len()];
        for (at, step) in self.steps.iter().enumerate() {
            step.reads(&self.fused).iter().for_each(|&run| last_read[run] = at);
        }
        for &(_, run) in &self.splats {
            (self.runs[run].buffer, last_read[run]) = (self.buffers, usize::MAX);
            self.buffers += 1;
        }
        let mut free = Vec::new();
        for (at, step) in self.steps.iter().enumerate() {
            for &to in step.writes(&self.fused) {
                self.runs[to].buffer = free.pop().unwrap_or(self.buffers);
                self.buffers = self.buffers.max(self.runs[to].buffer + 1);
            }
            for &run in step.reads(&self.fused) {
                if last_read[run] == at {
                    free.push(self.runs[run].buffer);
                    last_read[run] = usize::MAX;
                }
            }
        }
        let share = (CACHED_BYTES / self.buffers.max(1)).clamp(*BUFFER_BYTES.start(), *BUFFER_BYTES.end());
        self.run_len = (1 << share.ilog2()) / self.runs.iter().map(|run| run.dtype.size()).max().unwrap_or(1);
        self.buffer_bytes = (1 << share.ilog2()) + BUFFER_GAP;
    }
}

impl Step {
    pub fn writes<'a>(&'a self, fused: &'a [FusedSteps]) -> &'a [RunId] {
        match self {
            Self::Load { to, .. } | Self::Apply { to, .. } => std::slice::from_ref(to),
            &Self::Fused(index) => &fused[index].writes,
            Self::CheckDivisors(_) | Self::Store { .. } | Self::Reduce { .. } => &[],
        }
    }

    pub fn reads<'a>(&'a self, fused: &'a [FusedSteps]) -> &'a [RunId] {
        match self {
            Self::Load { .. } => &[],
            &Self::Fused(index) => &fused[index].reads,
            Self::Apply { arguments, .. } => arguments,
            Self::CheckDivisors(from) | Self::Store { from, .. } | Self::Reduce { from, .. } => {
                std::slice::from_ref(from)
            }
        }
    }
}

struct Lowering<'a> {
    map: &'a Map,
    expr: &'a Expr,
    uniform: &'a Uniform,
    integers: UniformIntegers,
    /// The run of each varying value that has one so far.
    lowered: Vec<Option<RunId>>,
    program: Program,
}

/// The dtype in which the values of `dtype` are computed with.
fn working(dtype: DType) -> DType {
    if dtype.is_float() { Kind::of(dtype).dtype() } else { dtype }
}

fn is_narrow_integer(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I32)
}

impl Lowering<'_> {
    fn new_run(&mut self, dtype: DType) -> RunId {
        self.program.runs.push(Run { dtype, buffer: 0, output: None });
        self.program.cost += dtype.size().div_ceil(4);
        self.program.runs.len() - 1
    }

    /// `meaning` is what the loop computes, if machine code may do the same.
    fn apply(&mut self, function: Loop, meaning: Option<Function>, arguments: &[RunId], dtype: DType) -> RunId {
        let of_doubles = meaning.filter(|_| dtype == DType::F64);
        let (arguments, to) = ([0, 1, 2, 3].map(|at| arguments[at.min(arguments.len() - 1)]), self.new_run(dtype));
        self.program.steps.push(Step::Apply { function, of_doubles, arguments, to });
        to
    }

    /// The run of a varying value. An input is loaded when it is first needed.
    fn run_of(&mut self, var: Var) -> RunId {
        if let Some(run) = self.lowered[var.index()] {
            return run;
        }
        let Instr::Input(input) = self.expr.instr(var) else { unreachable!("other values are lowered in order") };
        let dtype = self.expr.inputs()[input];
        let to = self.new_run(dtype);
        self.program.steps.push(Step::Load { input, to });
        let run = self.convert(to, working(dtype));
        *self.lowered[var.index()].insert(run)
    }

    fn run_as(&mut self, var: Var, dtype: DType) -> RunId {
        if !self.uniform.contains(var) {
            let run = self.run_of(var);
            return self.convert(run, dtype);
        }
        let Program { splats, runs, .. } = &self.program;
        if let Some(&(_, run)) = splats.iter().find(|&&(known, run)| known == var && runs[run].dtype == dtype) {
            return run;
        }
        let run = self.new_run(dtype);
        self.program.splats.push((var, run));
        run
    }

    fn convert(&mut self, run: RunId, to: DType) -> RunId {
        let from = self.program.runs[run].dtype;
        if from == to {
            return run;
        }
        if let Some(function) = lanewise::cast(from, to) {
            return self.apply(function, None, &[run], to);
        }
        let has_16_bits = working(from) != from || working(to) != to;
        let between = self.convert(run, if has_16_bits { DType::F32 } else { DType::I64 });
        self.convert(between, to)
    }

    /// A dtype that holds the value exactly.
    fn dtype_of(&self, var: Var) -> DType {
        match (self.lowered[var.index()], self.expr.instr(var)) {
            (Some(run), _) => self.program.runs[run].dtype,
            (None, Instr::Input(input)) => working(self.expr.inputs()[input]),
            (None, Instr::Cast(_, dtype)) => working(dtype),
            (None, _) => self.expr.kind(var).dtype(),
        }
    }

    fn fits(&self, var: Var, dtype: DType) -> bool {
        match self.expr.instr(var) {
            Instr::Const(number) => number.cast(dtype) == number,
            _ if self.uniform.contains(var) && self.integers == UniformIntegers::AssumeSmall => true,
            _ => self.dtype_of(var) == dtype,
        }
    }

    /// Whether nothing sees the value before it is wrapped to `dtype`.
    fn is_only_wrapped(&self, var: Var, dtype: DType) -> bool {
        let wraps = |instr: &Instr| *instr == Instr::Cast(var, dtype) || instr.operands().all(|read| read != var);
        let mut outputs = self.expr.outputs().iter().zip(&self.map.folds);
        self.expr.instrs().iter().all(wraps)
            && outputs.all(|(&(stored, as_dtype), fold)| stored != var || (as_dtype == dtype && fold.is_none()))
    }

    /// The narrowest dtype in which `var` can be computed from these arguments, with the loop that does it.
    fn choose(
        &self,
        var: Var,
        arguments: &[Var],
        can_overflow: bool,
        find: &dyn Fn(DType) -> Option<Loop>,
    ) -> (DType, Loop) {
        let candidates: &[DType] = match self.expr.kind(arguments[0]) {
            Kind::I64 => &[DType::U8, DType::I32, DType::I64],
            Kind::F32 => &[DType::F32, DType::F64],
            Kind::F64 => &[DType::F64],
            Kind::Bool => &[DType::Bool],
        };
        let is_exact = |&&dtype: &&DType| {
            let holds_arguments = || {
                arguments.iter().any(|&argument| self.dtype_of(argument) == dtype)
                    && arguments.iter().all(|&argument| self.fits(argument, dtype))
            };
            !is_narrow_integer(dtype) || (holds_arguments() && (!can_overflow || self.is_only_wrapped(var, dtype)))
        };
        let mut loops = candidates.iter().filter(is_exact).filter_map(|&dtype| Some((dtype, find(dtype)?)));
        loops.next().expect("the widest dtype has every function")
    }

    fn lower(&mut self, var: Var, instr: Instr) -> RunId {
        let (run, is_slow) = match instr {
            Instr::Input(_) | Instr::Const(_) => unreachable!("inputs are loaded and constants are uniform"),
            Instr::Cast(a, DType::I64) if self.expr.kind(a) == Kind::Bool => return self.run_as(a, DType::U8),
            Instr::Cast(a, DType::I64) if self.is_only_wrapped(var, DType::I32) => return self.run_as(a, DType::I32),
            Instr::Cast(a, dtype) => {
                let stored = self.run_as(a, dtype);
                return self.convert(stored, working(dtype));
            }
            Instr::Unary(f, a) if self.changes_nothing(f, a) => return self.run_of(a),
            Instr::Unary(f, a) => {
                let can_overflow = matches!(f, Unary::Neg | Unary::Abs);
                let (dtype, function) = self.choose(var, &[a], can_overflow, &|dtype| lanewise::unary(f, dtype));
                let argument = self.run_as(a, dtype);
                (self.apply(function, Some(Function::Unary(f)), &[argument], dtype), f.integer().is_none())
            }
            Instr::Binary(f, a, b) => {
                let can_overflow = matches!(f, Binary::Add | Binary::Sub | Binary::Mul);
                let (dtype, function) = self.choose(var, &[a, b], can_overflow, &|dtype| lanewise::binary(f, dtype));
                let arguments = [self.run_as(a, dtype), self.run_as(b, dtype)];
                if f.divides() && dtype == DType::I64 {
                    self.program.steps.push(Step::CheckDivisors(arguments[1]));
                }
                let result = if f.compares() { DType::Bool } else { dtype };
                (self.apply(function, Some(Function::Binary(f)), &arguments, result), f.divides() || f == Binary::Pow)
            }
            Instr::Select(condition, yes, no) => {
                if let Some((function, how, [a, b])) = self.absorbed_comparison(condition) {
                    let arguments = [a, b, yes, no].map(|argument| self.run_as(argument, DType::F64));
                    return self.apply(function, Some(Function::SelectWhere(how)), &arguments, DType::F64);
                }
                let (dtype, function) = self.choose(var, &[yes, no], false, &|dtype| Some(lanewise::select(dtype)));
                let arguments = [self.run_as(condition, DType::Bool), self.run_as(yes, dtype), self.run_as(no, dtype)];
                let meaning = self.uniform.contains(condition).then_some(Function::SelectIf);
                (self.apply(function, meaning, &arguments, dtype), false)
            }
        };
        self.program.cost += if is_slow { 40 } else { 2 };
        if self.expr.kind(var) == Kind::F32 { self.convert(run, DType::F32) } else { run }
    }

    /// The loop, the function and the sides of a comparison of `f64`s that only chooses between `f64`s. It gets no run of its own.
    fn absorbed_comparison(&self, var: Var) -> Option<(Loop, Binary, [Var; 2])> {
        let Instr::Binary(f, a, b) = self.expr.instr(var) else { return None };
        let compares_doubles = self.expr.kind(a) == Kind::F64 && !self.uniform.contains(var);
        let function = lanewise::select_where(f).filter(|_| compares_doubles)?;
        let only_chooses = |(reader, instr): (Var, Instr)| {
            let chooses_doubles = matches!(instr, Instr::Select(..)) && self.expr.kind(reader) == Kind::F64;
            chooses_doubles || instr.operands().all(|read| read != var)
        };
        let is_stored = self.expr.outputs().iter().any(|&(stored, _)| stored == var);
        (!is_stored && self.expr.vars().all(only_chooses)).then_some((function, f, [a, b]))
    }

    fn changes_nothing(&self, f: Unary, argument: Var) -> bool {
        match f {
            Unary::Detach => true,
            Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => self.expr.kind(argument) == Kind::I64,
            Unary::Abs | Unary::Relu => self.dtype_of(argument) == DType::U8,
            _ => false,
        }
    }

    /// Stores or reduces the value for each output that takes it.
    fn write_outputs_of(&mut self, var: Var) {
        for (index, &(_, dtype)) in self.expr.outputs().iter().enumerate().filter(|(_, output)| output.0 == var) {
            if self.map.folds[index].is_some() {
                let from = self.run_as(var, self.dtype_of(var));
                let reduction = self.map.folds[..index].iter().flatten().count();
                self.program.steps.push(Step::Reduce { from, reduction });
            } else {
                let (from, output) = (self.run_as(var, dtype), self.expr.inputs().len() + index);
                self.program.runs[from].output.get_or_insert(output);
                self.program.steps.push(Step::Store { from, output });
            }
        }
    }
}

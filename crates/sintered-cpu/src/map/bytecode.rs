//! Compiles the varying part of an `f32` expression to bytecode for the [`super::interpreter`], an accumulator machine.
//!
//! An instruction combines the accumulator with *cells*, which stand for memory. They are numbered: one for each of the
//! map's operands (inputs, then outputs), then *splats* (uniform values, repeated in every lane), then temporaries. A
//! result goes to a cell only if something other than the next instruction reads it, so a chain never leaves the
//! registers:
//!
//! ```text
//! y = relu(a * b + c)        load a; MulAdd b, c
//!                            Relu; store y
//! ```

use sintered_ir::expr::{Binary, Expr, Instr, Unary, Var};
use sintered_ir::op::{Map, Reduction};
use sintered_ir::{DType, Kind, Spec};

use super::interpreter::Instruction;
use super::opcode::Opcode;
use super::uniform::Uniform;
use crate::memory::STREAMED_BYTES;

/// The interpreter's code for one map.
pub(super) struct Bytecode {
    pub code: Vec<Instruction>,
    /// The inputs that the code or a reduction reads.
    pub reads: Vec<usize>,
    /// The outputs that are stored, numbered as operands.
    pub writes: Vec<usize>,
    /// For each reduction, the cell that holds its values. It is the reduction's own if nothing else has them.
    pub reduced_cells: Vec<usize>,
    /// For each splat cell, the position of its value among the uniform ones.
    splats: Vec<(usize, Kind)>,
    pub temporaries: usize,
    /// For each operand, whether it is too large to be in cache.
    pub streamed: Vec<bool>,
}

/// What an operation reads.
#[derive(Clone, Copy, PartialEq)]
enum Argument {
    Cell(usize),
    /// The result of the operation with this index.
    Result(usize),
}

/// An operation's opcode for each place that the accumulator may have among its arguments. `None` only moves a value.
type Opcodes = Option<[Opcode; 3]>;

/// One computation, before it is known which of its arguments the accumulator will hold.
struct Operation {
    opcodes: Opcodes,
    arguments: Vec<Argument>,
    /// The cells of the outputs that take the result.
    outputs: Vec<usize>,
}

impl Bytecode {
    /// `None` if some varying value is neither `f32` nor `bool`, or a reduction has no vector form.
    pub fn compile(map: &Map, specs: &[Spec], uniform: &Uniform) -> Option<Self> {
        let (expr, inputs) = (&map.expr, map.expr.inputs().len());
        let mut lowering = Lowering::new(expr, uniform, specs.len());
        for (var, instr) in expr.vars() {
            if !uniform.contains(var) {
                lowering.lower(var, instr)?;
            }
        }

        let var_of = |output_cell: usize| expr.outputs()[output_cell - inputs].0;
        let mut writes = Vec::new();
        for cell in inputs..specs.len() {
            if map.folds[cell - inputs].is_none() {
                lowering.store(var_of(cell), cell)?;
                writes.push(cell);
            }
        }
        // The caller may give an output the memory of any input with the same spec.
        let may_overwrite =
            |output: usize, input: usize| input < inputs && writes.contains(&output) && specs[input] == specs[output];

        let mut reduced_cells = Vec::new();
        for cell in inputs..specs.len() {
            let Some(fold) = &map.folds[cell - inputs] else { continue };
            let var = var_of(cell);
            if fold.reduction == Reduction::Prod || expr.kind(var) != Kind::F32 {
                return None;
            }
            // A reduction reads its values after the code has run, from any cell that still has them then.
            let is_intact_input = |at: usize| at < inputs && !writes.iter().any(|&output| may_overwrite(output, at));
            let has_the_values = |&output: &usize| var_of(output) == var;
            reduced_cells.push(match lowering.argument(var)? {
                Argument::Cell(input) if is_intact_input(input) => input,
                _ => match writes.iter().copied().find(has_the_values).or((inputs..cell).find(has_the_values)) {
                    Some(other_output) => other_output,
                    None => {
                        lowering.store(var, cell)?;
                        cell
                    }
                },
            });
        }

        let Lowering { operations, splats, .. } = lowering;
        let mut reads = Vec::new();
        for input in 0..inputs {
            let is_argument = operations.iter().any(|operation| operation.arguments.contains(&Argument::Cell(input)));
            if is_argument || reduced_cells.contains(&input) {
                reads.push(input);
            }
        }
        let splat_cells = specs.len()..specs.len() + splats.len();
        let (code, temporaries) = emit(&operations, splat_cells.end, &may_overwrite);
        let code = Instruction::combine(code, splat_cells);
        let streamed = specs.iter().map(|spec| spec.bytes() >= STREAMED_BYTES).collect();
        Some(Self { code, reads, writes, reduced_cells, splats, temporaries, streamed })
    }

    pub fn cost(&self) -> usize {
        self.code.iter().map(|code| code.cost()).sum()
    }

    /// Each uniform value that the code reads, as one lane.
    pub fn splats(&self, numbers: &[f64]) -> impl Iterator<Item = f32> {
        self.splats.iter().map(|&(position, kind)| match kind {
            Kind::Bool => f32::from_bits(u32::from(numbers[position].to_bits() != 0).wrapping_neg()),
            _ => numbers[position] as f32,
        })
    }
}

/// Turns the instructions of an expression into operations. A product that is used once, and a `<=`, are *deferred*:
/// they get no operation until something needs their value, since their user can often absorb them.
///
/// Its methods give `None` if the interpreter cannot run the expression.
struct Lowering<'a> {
    expr: &'a Expr,
    uniform: &'a Uniform,
    /// How many inputs and outputs the map has. The splat cells follow theirs.
    operands: usize,
    /// For each value, how often it is read.
    uses: Vec<usize>,
    /// For each value, where it is. `None` while it is deferred or unused, and for what the interpreter cannot hold.
    lowered: Vec<Option<Argument>>,
    operations: Vec<Operation>,
    splats: Vec<(usize, Kind)>,
}

impl<'a> Lowering<'a> {
    fn new(expr: &'a Expr, uniform: &'a Uniform, operands: usize) -> Self {
        let mut uses = vec![0; expr.instrs().len()];
        for instr in expr.instrs() {
            for var in instr.operands() {
                uses[var.index()] += 1;
            }
        }
        for (var, _) in expr.outputs() {
            uses[var.index()] += 1;
        }
        let lowered = vec![None; uses.len()];
        Self { expr, uniform, operands, uses, lowered, operations: Vec::new(), splats: Vec::new() }
    }

    /// Whether a lane can hold the value.
    fn fits(&self, var: Var) -> bool {
        matches!(self.expr.kind(var), Kind::F32 | Kind::Bool)
    }

    /// The factors of a product that has not been computed yet, and that nothing else reads.
    fn deferred_product(&self, var: Var) -> Option<[Var; 2]> {
        let Instr::Binary(Binary::Mul, a, b) = self.expr.instr(var) else { return None };
        let is_varying_float = !self.uniform.contains(var) && self.expr.kind(var) == Kind::F32;
        let is_deferred = self.lowered[var.index()].is_none() && self.uses[var.index()] == 1;
        (is_varying_float && is_deferred).then_some([a, b])
    }

    /// The two sides, if `var` is `a <= b` for floats.
    fn comparison(&self, var: Var) -> Option<[Var; 2]> {
        let Instr::Binary(Binary::Le, a, b) = self.expr.instr(var) else { return None };
        (self.expr.kind(a) == Kind::F32).then_some([a, b])
    }

    /// Where `var` is. A uniform value gets its splat cell now, and a deferred one its operation.
    fn argument(&mut self, var: Var) -> Option<Argument> {
        if let Some(known) = self.lowered[var.index()] {
            return Some(known);
        }
        let argument = if self.uniform.contains(var) && self.fits(var) {
            let cell = self.operands + self.splats.len();
            self.splats.push((self.uniform.position(var), self.expr.kind(var)));
            Argument::Cell(cell)
        } else if let Some(factors) = self.deferred_product(var) {
            self.binary([Opcode::Mul; 2], factors)?
        } else {
            self.binary([Opcode::Le, Opcode::Ge], self.comparison(var)?)?
        };
        self.lowered[var.index()] = Some(argument);
        Some(argument)
    }

    fn push(&mut self, opcodes: Opcodes, vars: &[Var]) -> Option<Argument> {
        let mut arguments = Vec::new();
        for &var in vars {
            arguments.push(self.argument(var)?);
        }
        self.operations.push(Operation { opcodes, arguments, outputs: Vec::new() });
        Some(Argument::Result(self.operations.len() - 1))
    }

    fn unary(&mut self, opcode: Opcode, var: Var) -> Option<Argument> {
        self.push(Some([opcode; 3]), &[var])
    }

    fn binary(&mut self, [as_first, as_second]: [Opcode; 2], vars: [Var; 2]) -> Option<Argument> {
        self.push(Some([as_first, as_second, as_second]), &vars)
    }

    /// Has `var` written to an output's cell.
    fn store(&mut self, var: Var, cell: usize) -> Option<()> {
        let operation = match self.argument(var)? {
            Argument::Result(operation) => operation,
            Argument::Cell(_) => {
                self.push(None, &[var])?;
                self.operations.len() - 1
            }
        };
        self.operations[operation].outputs.push(cell);
        Some(())
    }

    /// Leaves an instruction for later. Its arguments are settled now, so that a long chain needs no recursion then.
    fn defer(&mut self, a: Var, b: Var) -> Option<()> {
        self.argument(a)?;
        self.argument(b)?;
        Some(())
    }

    fn lower(&mut self, var: Var, instr: Instr) -> Option<()> {
        use Opcode::{AddMul, MulAdd, MulSubFrom, SubMul};
        let result = match instr {
            // A wider input can still be read through a cast to `f32`.
            Instr::Input(_) if !self.fits(var) => return Some(()),
            Instr::Input(index) => Argument::Cell(index),
            _ if !self.fits(var) => return None,
            Instr::Const(_) => unreachable!("constants are uniform"),
            Instr::Cast(a, dtype) => match (self.expr.instr(a), self.expr.kind(a), dtype) {
                (Instr::Input(index), Kind::I64 | Kind::F64, DType::F32) => Argument::Cell(index),
                (_, Kind::Bool, _) => self.unary(Opcode::MaskToFloat, a)?,
                (_, _, DType::Bool) => self.unary(Opcode::FloatToMask, a)?,
                (_, _, DType::F16) => self.unary(Opcode::RoundToF16, a)?,
                _ => self.unary(Opcode::RoundToBf16, a)?,
            },
            Instr::Unary(Unary::Detach, a) => self.push(None, &[a])?,
            Instr::Unary(f, a) => self.unary(Opcode::unary(f), a)?,
            // The cap of a clipped ReLU. It is uniform, so it is never the one in the accumulator.
            Instr::Select(c, cap, x) if self.uniform.contains(cap) && self.comparison(c) == Some([cap, x]) => {
                self.binary([Opcode::Lower; 2], [x, cap])?
            }
            Instr::Select(c, a, b) => {
                self.push(Some([Opcode::Select, Opcode::KeepWhere, Opcode::ReplaceWhere]), &[c, a, b])?
            }
            Instr::Binary(_, a, b) if self.comparison(var).is_some() => return self.defer(a, b),
            Instr::Binary(f, a, b) if self.expr.kind(a) == Kind::Bool => self.binary(Opcode::logical(f), [a, b])?,
            Instr::Binary(Binary::Mul, a, b) if self.uses[var.index()] == 1 => return self.defer(a, b),
            // A deferred product joins its sum in one fused multiply-add.
            Instr::Binary(f, a, b) => match (f, self.deferred_product(a), self.deferred_product(b)) {
                (Binary::Add, _, Some([x, y])) => self.push(Some([MulAdd, MulAdd, AddMul]), &[x, y, a])?,
                (Binary::Add, Some([x, y]), _) => self.push(Some([MulAdd, MulAdd, AddMul]), &[x, y, b])?,
                (Binary::Sub, _, Some([x, y])) => self.push(Some([MulSubFrom, MulSubFrom, SubMul]), &[x, y, a])?,
                _ => self.binary(Opcode::binary(f), [a, b])?,
            },
        };
        self.lowered[var.index()] = Some(result);
        Some(())
    }
}

/// Which argument of operation `at` is in the accumulator, as the result of the operation just before.
fn accumulator_position(operations: &[Operation], at: usize) -> Option<usize> {
    let previous = Argument::Result(at.checked_sub(1)?);
    operations[at].arguments.iter().position(|&argument| argument == previous)
}

/// Turns operations into code, and also gives how many temporary cells that needs, from `first_temporary` on.
///
/// Temporaries are handed out by linear scan (Poletto and Sarkar, 1999, "Linear Scan Register Allocation"): each is
/// free again after the last operation that reads it. There are as many as it takes, so nothing is spilled.
fn emit(
    operations: &[Operation],
    first_temporary: usize,
    may_overwrite: &dyn Fn(usize, usize) -> bool,
) -> (Vec<Instruction>, usize) {
    // The last operation that reads each cell, and the last that needs each result from memory.
    let mut last_read = vec![0; first_temporary];
    let mut last_reload: Vec<Option<usize>> = vec![None; operations.len()];
    for (at, operation) in operations.iter().enumerate() {
        let in_accumulator = accumulator_position(operations, at);
        for (position, &argument) in operation.arguments.iter().enumerate() {
            match argument {
                Argument::Cell(cell) => last_read[cell] = at,
                Argument::Result(source) if in_accumulator != Some(position) => last_reload[source] = Some(at),
                Argument::Result(_) => {}
            }
        }
    }

    let (mut code, mut final_stores) = (Vec::new(), Vec::new());
    // The cell that has each operation's result, and the temporaries that each operation is the last to read.
    let mut result_cells = vec![0; operations.len()];
    let mut freed_by: Vec<Vec<usize>> = vec![Vec::new(); operations.len()];
    let (mut free, mut next_temporary) = (Vec::new(), first_temporary);
    for (at, operation) in operations.iter().enumerate() {
        let mut cells = Vec::new();
        for &argument in &operation.arguments {
            cells.push(match argument {
                Argument::Cell(cell) => cell,
                Argument::Result(source) => result_cells[source],
            });
        }
        let position = accumulator_position(operations, at).unwrap_or_else(|| {
            code.push(Instruction::loading(cells[0]));
            0
        });
        cells.remove(position);
        if let Some(opcodes) = operation.opcodes {
            code.push(Instruction::new(opcodes[position], &cells));
        }
        free.append(&mut freed_by[at]);

        // An output waits for the end of the code while an input that it may overwrite is still to be read.
        let (mut first_stored, mut waiting) = (None, Vec::new());
        for &output in &operation.outputs {
            if (0..output).any(|input| last_read[input] > at && may_overwrite(output, input)) {
                waiting.push(output);
            } else {
                code.push(Instruction::storing(output));
                first_stored.get_or_insert(output);
            }
        }
        if let Some(output) = first_stored {
            result_cells[at] = output;
        } else if last_reload[at].is_some() || !waiting.is_empty() {
            let temporary = free.pop().unwrap_or(next_temporary);
            next_temporary = next_temporary.max(temporary + 1);
            result_cells[at] = temporary;
            code.push(Instruction::storing(temporary));
            if let Some(reader) = last_reload[at]
                && waiting.is_empty()
            {
                freed_by[reader].push(temporary);
            }
        }
        for &output in &waiting {
            final_stores.push(Instruction::loading(result_cells[at]));
            final_stores.push(Instruction::storing(output));
        }
    }
    code.append(&mut final_stores);
    (code, next_temporary - first_temporary)
}

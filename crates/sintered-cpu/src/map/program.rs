//! Translates the varying part of an `f32` expression into code for the [`super::machine`].
//!
//! Each step leaves its result in the accumulator. The result goes to memory only if something other than the next
//! step reads it, so a chain of instructions never leaves the registers.

use sintered_ir::expr::{Binary, Expr, Instr, Unary, Var};
use sintered_ir::op::{Map, Reduction};
use sintered_ir::{DType, Kind, Spec};

use super::machine::Code;
use super::opcode::Opcode;
use super::uniform::Uniform;
use crate::memory::STREAMED;

/// Code whose cells are numbered: one for each of the map's operands, then splats, then temporaries.
pub(super) struct Program {
    pub code: Vec<Code>,
    /// The inputs that the code or a reduction reads.
    pub reads: Vec<usize>,
    /// The outputs that are stored.
    pub writes: Vec<usize>,
    /// For each reduction, the cell that holds its values. It is the reduction's own if nothing else has them.
    pub folded: Vec<usize>,
    /// The position of each uniform value that is splatted.
    splats: Vec<(usize, Kind)>,
    pub temporaries: usize,
    /// For each operand, whether it is too large to be in cache.
    pub streamed: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Cell(usize),
    Step(usize),
}

#[derive(Clone, Copy)]
enum Action {
    Move,
    Unary(Opcode),
    /// The opcodes for when the accumulator holds each operand in turn.
    Any([Opcode; 3]),
}

struct Step {
    action: Action,
    operands: Vec<Value>,
    /// The cells of the outputs that take the result.
    sinks: Vec<usize>,
}

impl Program {
    /// `None` if some varying value is neither `f32` nor `bool`.
    pub fn compile(map: &Map, specs: &[Spec], uniform: &Uniform) -> Option<Self> {
        let expr = &map.expr;
        let first_output = expr.inputs().len();
        let mut lowering = Lowering::new(expr, uniform, specs.len());
        for (var, instr) in expr.vars().filter(|&(var, _)| !uniform.contains(var)) {
            lowering.values[var.index()] = lowering.lower(var, instr)?;
        }

        let stored = |output: &usize| map.folds[output - first_output].is_none();
        let writes: Vec<usize> = (first_output..specs.len()).filter(stored).collect();
        let overwritable =
            |input: usize, output: usize| input < first_output && stored(&output) && specs[input] == specs[output];
        let mut folded = Vec::new();
        let outputs = || expr.outputs().iter().zip(&map.folds).zip(first_output..);
        for ((&(var, _), _), cell) in outputs().filter(|((_, fold), _)| fold.is_none()) {
            lowering.sink(var, cell)?;
        }
        for ((&(var, _), fold), cell) in outputs() {
            let Some(fold) = fold else { continue };
            if fold.reduction == Reduction::Prod || expr.kind(var) != Kind::F32 {
                return None;
            }
            let alike = || outputs().filter(|&((&(other, _), _), _)| other == var);
            let earlier = alike().find(|((_, fold), _)| fold.is_none()).or_else(|| alike().find(|&(_, at)| at < cell));
            folded.push(match (lowering.value(var)?, earlier) {
                (Value::Cell(input), _)
                    if input < first_output && !writes.iter().any(|&out| overwritable(input, out)) =>
                {
                    input
                }
                (_, Some((_, other))) => other,
                _ => lowering.sink(var, cell).map(|()| cell)?,
            });
        }

        let Lowering { steps, splats, .. } = lowering;
        let read = |input: &usize| {
            folded.contains(input) || steps.iter().any(|step| step.operands.contains(&Value::Cell(*input)))
        };
        let reads = (0..first_output).filter(read).collect();
        let (code, temporaries) = emit(&steps, specs.len() + splats.len(), overwritable);
        let code = Code::combine(code, specs.len()..specs.len() + splats.len());
        Some(Self {
            code,
            reads,
            writes,
            folded,
            splats,
            temporaries,
            streamed: specs.iter().map(|spec| spec.bytes() >= STREAMED).collect(),
        })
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

struct Lowering<'a> {
    expr: &'a Expr,
    uniform: &'a Uniform,
    operands: usize,
    uses: Vec<usize>,
    /// `None` for what the machine cannot hold, for a product that waits to be fused with a sum, and for a comparison
    /// that nothing has needed yet.
    values: Vec<Option<Value>>,
    steps: Vec<Step>,
    splats: Vec<(usize, Kind)>,
}

impl<'a> Lowering<'a> {
    fn new(expr: &'a Expr, uniform: &'a Uniform, operands: usize) -> Self {
        let mut uses = vec![0; expr.instrs().len()];
        let read = expr.instrs().iter().flat_map(|instr| instr.operands());
        read.chain(expr.outputs().iter().map(|&(var, _)| var)).for_each(|var| uses[var.index()] += 1);
        Self { expr, uniform, operands, values: vec![None; uses.len()], uses, steps: Vec::new(), splats: Vec::new() }
    }

    fn fits(&self, var: Var) -> bool {
        matches!(self.expr.kind(var), Kind::F32 | Kind::Bool)
    }

    /// The factors of a product that has not been computed yet, and that nothing else reads.
    fn pending_product(&self, var: Var) -> Option<[Var; 2]> {
        let pending =
            self.values[var.index()].is_none() && !self.uniform.contains(var) && self.expr.kind(var) == Kind::F32;
        match self.expr.instr(var) {
            Instr::Binary(Binary::Mul, a, b) if pending && self.uses[var.index()] == 1 => Some([a, b]),
            _ => None,
        }
    }

    /// The two sides, if `var` is `a <= b` for floats.
    fn comparison(&self, var: Var) -> Option<[Var; 2]> {
        let Instr::Binary(Binary::Le, a, b) = self.expr.instr(var) else { return None };
        (self.expr.kind(a) == Kind::F32).then_some([a, b])
    }

    fn value(&mut self, var: Var) -> Option<Value> {
        if self.uniform.contains(var) && self.values[var.index()].is_none() && self.fits(var) {
            self.values[var.index()] = Some(Value::Cell(self.operands + self.splats.len()));
            self.splats.push((self.uniform.position(var), self.expr.kind(var)));
        } else if let Some(factors) = self.pending_product(var) {
            self.values[var.index()] = self.push(Action::Any([Opcode::Mul; 3]), &factors);
        } else if let (None, Some(compared)) = (self.values[var.index()], self.comparison(var)) {
            self.values[var.index()] = self.push(Action::Any([Opcode::Le, Opcode::Ge, Opcode::Ge]), &compared);
        }
        self.values[var.index()]
    }

    fn push(&mut self, action: Action, operands: &[Var]) -> Option<Value> {
        let operands = operands.iter().map(|&var| self.value(var)).collect::<Option<_>>()?;
        self.steps.push(Step { action, operands, sinks: Vec::new() });
        Some(Value::Step(self.steps.len() - 1))
    }

    fn sink(&mut self, var: Var, cell: usize) -> Option<()> {
        let value = self.value(var)?;
        let Value::Step(step) = (if let Value::Cell(_) = value { self.push(Action::Move, &[var])? } else { value })
        else {
            return None;
        };
        self.steps[step].sinks.push(cell);
        Some(())
    }

    /// The outer `None` means that the machine cannot run the instruction.
    fn lower(&mut self, var: Var, instr: Instr) -> Option<Option<Value>> {
        use Opcode as Op;
        let value = match instr {
            Instr::Input(index) => return Some(self.fits(var).then_some(Value::Cell(index))),
            _ if !self.fits(var) => return None,
            Instr::Const(_) => unreachable!("constants are uniform"),
            Instr::Cast(a, dtype) => match (self.expr.instr(a), self.expr.kind(a), dtype) {
                (Instr::Input(index), Kind::I64 | Kind::F64, DType::F32) => Some(Value::Cell(index)),
                (_, Kind::Bool, _) => self.push(Action::Unary(Op::MaskToFloat), &[a]),
                (_, _, DType::Bool) => self.push(Action::Unary(Op::FloatToMask), &[a]),
                (_, _, DType::F16) => self.push(Action::Unary(Op::RoundToF16), &[a]),
                _ => self.push(Action::Unary(Op::RoundToBf16), &[a]),
            },
            Instr::Unary(Unary::Detach, a) => self.push(Action::Move, &[a]),
            Instr::Unary(f, a) => self.push(Action::Unary(Op::unary(f)), &[a]),
            // The cap of a clipped ReLU. It is uniform, so it is never the one in the accumulator.
            Instr::Select(c, bound, x) if self.uniform.contains(bound) && self.comparison(c) == Some([bound, x]) => {
                self.push(Action::Any([Op::Lower; 3]), &[x, bound])
            }
            Instr::Binary(_, a, b) if self.comparison(var).is_some() => {
                return self.value(a).and(self.value(b)).map(|_| None);
            }
            Instr::Select(c, a, b) => self.push(Action::Any([Op::Select, Op::KeepWhere, Op::ReplaceWhere]), &[c, a, b]),
            Instr::Binary(f, a, b) if self.expr.kind(a) == Kind::Bool => {
                let [first, second] = Op::logical(f);
                self.push(Action::Any([first, second, second]), &[a, b])
            }
            Instr::Binary(Binary::Mul, a, b) if self.uses[var.index()] == 1 => {
                // Its factors are settled now, so that a long chain of products needs no recursion later.
                return self.value(a).and(self.value(b)).map(|_| None);
            }
            Instr::Binary(f, a, b) => match (f, self.pending_product(a), self.pending_product(b)) {
                (Binary::Add, _, Some([x, y])) => {
                    self.push(Action::Any([Op::MulAdd, Op::MulAdd, Op::AddMul]), &[x, y, a])
                }
                (Binary::Add, Some([x, y]), _) => {
                    self.push(Action::Any([Op::MulAdd, Op::MulAdd, Op::AddMul]), &[x, y, b])
                }
                (Binary::Sub, _, Some([x, y])) => {
                    self.push(Action::Any([Op::MulSubFrom, Op::MulSubFrom, Op::SubMul]), &[x, y, a])
                }
                _ => {
                    let [first, second] = Op::binary(f);
                    self.push(Action::Any([first, second, second]), &[a, b])
                }
            },
        };
        value.map(Some)
    }
}

/// Turns steps into code, with temporaries numbered from `first_temporary`. Also gives how many those are.
fn emit(steps: &[Step], first_temporary: usize, overwritable: impl Fn(usize, usize) -> bool) -> (Vec<Code>, usize) {
    let mut last_read = vec![0; first_temporary];
    // For each step, the last one that needs its result from memory.
    let mut needed_until: Vec<Option<usize>> = vec![None; steps.len()];
    let in_accumulator =
        |at: usize| steps[at].operands.iter().position(|&value| at > 0 && value == Value::Step(at - 1));
    for (at, step) in steps.iter().enumerate() {
        for (position, &value) in step.operands.iter().enumerate() {
            match value {
                Value::Cell(cell) => last_read[cell] = at,
                Value::Step(source) if in_accumulator(at) != Some(position) => needed_until[source] = Some(at),
                Value::Step(_) => {}
            }
        }
    }

    let (mut code, mut homes) = (Vec::new(), vec![0; steps.len()]);
    let (mut free, mut temporaries) = (Vec::new(), 0);
    let mut late_stores = Vec::new();
    let mut expiring: Vec<Vec<usize>> = vec![Vec::new(); steps.len()];
    for (at, step) in steps.iter().enumerate() {
        let cell = |value: &Value| match *value {
            Value::Cell(cell) => cell,
            Value::Step(source) => homes[source],
        };
        let mut cells: Vec<usize> = step.operands.iter().map(cell).collect();
        let position = in_accumulator(at).unwrap_or_else(|| {
            code.push(Code::loading(cells[0]));
            0
        });
        cells.remove(position);
        match step.action {
            Action::Move => {}
            Action::Unary(opcode) => code.push(Code::new(opcode, &[])),
            Action::Any(opcodes) => code.push(Code::new(opcodes[position], &cells)),
        }
        free.append(&mut expiring[at]);

        // An output waits for the end while an input that it may overwrite is still to be read.
        let is_safe = |&sink: &usize| (0..sink).all(|input| last_read[input] <= at || !overwritable(input, sink));
        let (now, later): (Vec<usize>, Vec<usize>) = step.sinks.iter().partition(|sink| is_safe(sink));
        code.extend(now.iter().map(|&sink| Code::storing(sink)));
        if let Some(&sink) = now.first() {
            homes[at] = sink;
        } else if needed_until[at].is_some() || !later.is_empty() {
            homes[at] = free.pop().unwrap_or_else(|| {
                temporaries += 1;
                first_temporary + temporaries - 1
            });
            code.push(Code::storing(homes[at]));
            needed_until[at].iter().filter(|_| later.is_empty()).for_each(|&until| expiring[until].push(homes[at]));
        }
        late_stores.extend(later.iter().flat_map(|&sink| [Code::loading(homes[at]), Code::storing(sink)]));
    }
    code.extend(late_stores);
    (code, temporaries)
}

//! Prints a scalar expression as CUDA C. Constants become arguments, so that a new size or rate compiles nothing.
//!
//! The text defines what `map.cu` and `fold.cu` call:
//!
//! - `Invariants` and `find_invariants`: the values that are the same at every point, which are computed once.
//! - `visit`: loads a quad of each input, computes the rest, and stores or accumulates a quad of each output.
//! - With reductions, `Accumulators`, and `finish`, which stores their results.

use std::fmt::Write;

use sintered_ir::expr::{Binary, Expr, Instr, Unary, Var};
use sintered_ir::op::Reduction;
use sintered_ir::{DType, Kind, Number};

use crate::recipe::Array;

/// How an output of the expression is reduced.
#[derive(Clone, Copy, PartialEq)]
pub enum Accumulator {
    Reduce(Reduction),
    /// The position of the largest, or else of the smallest.
    Search {
        largest: bool,
    },
}

/// An output that a kernel writes.
#[derive(Clone)]
pub struct KernelOutput {
    pub var: Var,
    pub array: Array,
    /// `None` if it is stored as it is.
    pub accumulator: Option<Accumulator>,
}

/// The positions of the input and of the output, if any, that go through the kernel's callback.
#[derive(Clone, Copy)]
pub struct CallbackOperands {
    pub input: Option<usize>,
    pub output: Option<usize>,
}

/// The printed part of a kernel, and what its parameters must hold. Its arrays are `strided` and then the outputs.
#[derive(Default)]
pub struct GeneratedCode {
    pub text: String,
    /// The inputs that vary from point to point.
    pub strided: Vec<usize>,
    /// The inputs that are one element.
    pub scalars: Vec<usize>,
    pub constants: Vec<u64>,
    /// Whether the invariants include a slow function.
    pub slow_invariants: bool,
    pub can_fail: bool,
}

fn unary(function: Unary, kind: Kind, x: &str) -> String {
    let name = match function {
        Unary::Neg if kind == Kind::I64 => return format!("0 - (u64){x}"),
        Unary::Neg => return format!("-{x}"),
        Unary::Abs if kind == Kind::I64 => return format!("{x} < 0 ? 0 - (u64){x} : {x}"),
        Unary::Sign => return format!("({x} > 0) - ({x} < 0)"),
        Unary::Relu => return format!("{x} < 0 ? 0 : {x}"),
        Unary::Sigmoid => return format!("1 / (1 + exp(-{x}))"),
        Unary::Detach => return x.into(),
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc if kind == Kind::I64 => return x.into(),
        Unary::Abs => "fabs",
        Unary::Round => "rint",
        Unary::Floor | Unary::Ceil | Unary::Trunc | Unary::Sqrt | Unary::Erf => function.name(),
        Unary::Exp | Unary::Expm1 | Unary::Log | Unary::Log1p | Unary::Sin | Unary::Cos | Unary::Tanh => {
            function.name()
        }
    };
    format!("{name}({x})")
}

fn binary(function: Binary, kind: Kind, a: &str, b: &str) -> String {
    let operator = |symbol: &str| format!("{a} {symbol} {b}");
    let wrapping =
        |symbol: &str| if kind == Kind::I64 { format!("(u64){a} {symbol} (u64){b}") } else { operator(symbol) };
    let call = |name: &str| format!("{name}({a}, {b})");
    let dividing = |name: &str| if kind == Kind::I64 { format!("{name}(params.errors, {a}, {b})") } else { call(name) };
    match function {
        Binary::Add | Binary::Max if kind == Kind::Bool => operator("||"),
        Binary::Mul | Binary::Min if kind == Kind::Bool => operator("&&"),
        Binary::Add => wrapping("+"),
        Binary::Sub => wrapping("-"),
        Binary::Mul => wrapping("*"),
        Binary::Div if kind.is_float() => operator("/"),
        Binary::Div => dividing("quotient"),
        Binary::DivFloor => dividing("floor_quotient"),
        Binary::Rem => dividing("floor_remainder"),
        Binary::Pow => call(if kind == Kind::I64 { "integer_power" } else { "power" }),
        Binary::Max => call("larger"),
        Binary::Min => call("smaller"),
        Binary::Lt => operator("<"),
        Binary::Le => operator("<="),
        Binary::Eq => operator("=="),
        Binary::Ne => operator("!="),
    }
}

/// The type in `accumulators.cuh`. A `bool` is reduced as the integer 0 or 1.
fn accumulator_type(accumulator: Accumulator, kind: Kind) -> String {
    let term = if kind == Kind::Bool { DType::I64 } else { kind.dtype() };
    match accumulator {
        Accumulator::Reduce(Reduction::Sum) => format!("Sum<{term}>"),
        Accumulator::Reduce(Reduction::Mean) => format!("Mean<{term}>"),
        Accumulator::Reduce(Reduction::Variance) => format!("Variance<{term}>"),
        Accumulator::Reduce(Reduction::Prod) => {
            format!("Prod<{term}, {}>", if kind.is_float() { "f64" } else { "u64" })
        }
        Accumulator::Reduce(extreme @ (Reduction::Max | Reduction::Min)) => {
            format!("Extreme<{term}, {}>", extreme == Reduction::Max)
        }
        Accumulator::Search { largest } => format!("Search<{term}, {largest}>"),
    }
}

fn bits(number: Number) -> u64 {
    let mut bytes = [0; 8];
    number.write(number.kind().dtype(), &mut bytes);
    u64::from_ne_bytes(bytes)
}

/// Prints what `outputs` need of `expr`. `is_scalar` tells the inputs that are the same at every point.
pub fn generate(
    expr: &Expr,
    is_scalar: &dyn Fn(usize) -> bool,
    outputs: &[KernelOutput],
    callback: CallbackOperands,
) -> GeneratedCode {
    let count = expr.instrs().len();
    let mut is_needed = vec![false; count];
    for output in outputs {
        is_needed[output.var.index()] = true;
    }
    for (var, instr) in expr.vars().rev() {
        for operand in instr.operands() {
            is_needed[operand.index()] |= is_needed[var.index()];
        }
    }

    let mut printer = Printer {
        expr,
        is_scalar,
        callback,
        names: vec![String::new(); count],
        varies: vec![false; count],
        sections: Sections::default(),
        code: GeneratedCode::default(),
    };
    for (number, (var, instr)) in expr.vars().filter(|(var, _)| is_needed[var.index()]).enumerate() {
        printer.define(number, var, instr);
    }
    for (index, output) in outputs.iter().enumerate() {
        printer.write_output(index, output);
    }
    GeneratedCode { text: printer.sections.join(), ..printer.code }
}

/// The lines of the source that have been printed so far, by where they will go.
#[derive(Default)]
struct Sections {
    invariant_fields: String,
    find_invariants: String,
    /// The three parts of `visit`: before, within and after its loop over the lanes of a quad.
    loads: String,
    body: String,
    stores: String,
    /// The fields of `Accumulators`, and the bodies of its two methods.
    accumulator_fields: String,
    clear: String,
    merge: String,
    finish: String,
}

impl Sections {
    fn join(&self) -> String {
        let Self { invariant_fields, find_invariants, loads, body, stores, accumulator_fields, clear, merge, finish } =
            self;
        let mut text = format!(
            "struct Invariants {{{invariant_fields} }};\n\
             INLINE Invariants find_invariants(const Params& params) {{\n    \
                 Invariants invariants = {{}};\n{find_invariants}    return invariants;\n}}\n"
        );
        let mut parameters = "const Params& params, const Invariants& invariants, const Index* at, int n".to_owned();
        if !accumulator_fields.is_empty() {
            _ = writeln!(text, "struct Accumulators {{\n{accumulator_fields}    INLINE void clear() {{{clear} }}");
            _ = writeln!(text, "    INLINE void merge(const Accumulators& other) {{{merge} }}\n}};");
            text += "INLINE void finish(const Params& params, const Index* at, int n, const Accumulators* totals) {\n";
            _ = writeln!(text, "{finish}}}");
            parameters += ", Accumulators* totals, Index first, Index gap";
        }
        _ = writeln!(text, "INLINE void visit({parameters}) {{");
        _ = writeln!(text, "{loads}#pragma unroll\n    for (int j = 0; j < 4; j++) {{\n{body}    }}\n{stores}}}");
        text
    }
}

struct Printer<'a> {
    expr: &'a Expr,
    is_scalar: &'a dyn Fn(usize) -> bool,
    callback: CallbackOperands,
    /// For each variable that has been defined, its name in C, and whether it differs from point to point.
    names: Vec<String>,
    varies: Vec<bool>,
    sections: Sections,
    code: GeneratedCode,
}

impl Printer<'_> {
    /// Prints the definition of a variable, in `visit` if it varies and otherwise among the invariants.
    fn define(&mut self, number: usize, var: Var, instr: Instr) {
        let (kind, value) = (self.expr.kind(var), self.value(var, instr));
        let varies = match instr {
            Instr::Input(input) => !(self.is_scalar)(input),
            _ => instr.operands().any(|operand| self.varies[operand.index()]),
        };
        let divides = matches!(instr, Instr::Binary(function, ..) if function.divides());
        self.code.can_fail |= divides && kind == Kind::I64;
        self.varies[var.index()] = varies;
        self.names[var.index()] = if varies {
            _ = writeln!(self.sections.body, "        const {} v{number} = {value};", kind.dtype());
            format!("v{number}")
        } else {
            self.code.slow_invariants |= match instr {
                Instr::Unary(function, _) => kind == Kind::F64 && function.integer().is_none(),
                Instr::Binary(function, ..) => function == Binary::Pow,
                _ => false,
            };
            _ = write!(self.sections.invariant_fields, " {} v{number};", kind.dtype());
            _ = writeln!(self.sections.find_invariants, "    invariants.v{number} = {value};");
            format!("invariants.v{number}")
        };
    }

    /// The C expression of an instruction. An input or a constant is given its place among the parameters.
    fn value(&mut self, var: Var, instr: Instr) -> String {
        let (expr, code) = (self.expr, &mut self.code);
        let name = |var: Var| self.names[var.index()].as_str();
        match instr {
            Instr::Input(input) if (self.is_scalar)(input) => {
                code.scalars.push(input);
                format!("widen(read<{}>(params.scalars[{}]))", expr.inputs()[input], code.scalars.len() - 1)
            }
            Instr::Input(input) => {
                let (array, dtype) = (code.strided.len(), expr.inputs()[input]);
                code.strided.push(input);
                let load = if self.callback.input == Some(input) {
                    format!("params.callback.load(at[{array}])")
                } else {
                    format!("params.arrays[{array}].load<{dtype}>(at[{array}], n)")
                };
                _ = writeln!(self.sections.loads, "    const auto x{array} = {load};");
                format!("widen(x{array}.v[j])")
            }
            Instr::Const(Number::Bool(truth)) => truth.to_string(),
            Instr::Const(constant) => {
                code.constants.push(bits(constant));
                format!("from_bits<{}>(params.constants[{}])", expr.kind(var).dtype(), code.constants.len() - 1)
            }
            Instr::Unary(function, x) => unary(function, expr.kind(var), name(x)),
            Instr::Binary(function, a, b) => binary(function, expr.kind(a), name(a), name(b)),
            Instr::Select(condition, a, b) => format!("{} ? {} : {}", name(condition), name(a), name(b)),
            Instr::Cast(x, dtype) => format!("widen(narrow<{dtype}>({}))", name(x)),
        }
    }

    /// Prints the store of an output, and its accumulator if it has one. All variables must have been defined.
    fn write_output(&mut self, index: usize, output: &KernelOutput) {
        let (array, dtype) = (self.code.strided.len() + index, output.array.dtype);
        let (value, out) = (&self.names[output.var.index()], &mut self.sections);
        let store = if self.callback.output == Some(index) {
            format!("params.callback.store(at[{array}], params.arrays[{array}].gap, n, y{index});")
        } else {
            format!("params.arrays[{array}].store(at[{array}], n, y{index});")
        };
        let Some(accumulator) = output.accumulator else {
            _ = writeln!(out.loads, "    Quad<{dtype}> y{index};");
            _ = writeln!(out.body, "        y{index}.v[j] = narrow<{dtype}>({value});");
            _ = writeln!(out.stores, "    {store}");
            return;
        };
        _ = writeln!(
            out.accumulator_fields,
            "    {} t{index};",
            accumulator_type(accumulator, self.expr.kind(output.var))
        );
        _ = write!(out.clear, " t{index}.clear();");
        _ = write!(out.merge, " t{index}.merge(other.t{index});");
        _ = writeln!(out.body, "        if (j < n) totals[j].t{index}.add({value}, first + j * gap);");
        let lanes = [0, 1, 2, 3].map(|j| format!("narrow<{dtype}>(totals[{j}].t{index}.result(params.terms))"));
        _ = writeln!(out.finish, "    const Quad<{dtype}> y{index} = {{{{{}}}}};\n    {store}", lanes.join(", "));
    }
}

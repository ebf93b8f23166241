//! A map in the form in which it can be reshaped and merged: every operand spread over one shape.

use crate::expr::{Binary, Builder, Expr, Instr, Var};
use crate::graph::{Node, Operand, ValueId};
use crate::op::{Fold, Map, Op, Reduction};
use crate::{AxisSet, DType, Dims, Kind, Layout};

/// An output, and the reduction that ends it. A reduced one has stride 0 on the axes that it reduces.
type Sink = (Operand, Option<Reduction>);

#[derive(Clone)]
pub(super) struct Pointwise {
    pub expr: Expr,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Sink>,
}

/// Puts a map together from the expressions of others, with one input for each distinct operand.
#[derive(Default)]
pub(super) struct Assembly {
    pub builder: Builder,
    inputs: Vec<(Operand, Var)>,
    outputs: Vec<((Var, DType), Sink)>,
}

impl Assembly {
    pub fn read(&mut self, operand: &Operand) -> Var {
        if let Some(&(_, var)) = self.inputs.iter().find(|(known, _)| known == operand) {
            return var;
        }
        self.inputs.push((operand.clone(), self.builder.input(operand.spec.dtype)));
        self.inputs[self.inputs.len() - 1].1
    }

    /// Adds the instructions of `map`, and gives each output as it would be read back from memory. `known` supplies the
    /// operands that need not be read.
    pub fn compute(&mut self, map: &Pointwise, known: impl Fn(&Operand) -> Option<Var>) -> Vec<Var> {
        let inputs: Vec<Var> =
            map.inputs.iter().map(|input| known(input).unwrap_or_else(|| self.read(input))).collect();
        let vars = self.builder.splice(&map.expr, |_, input| inputs[input]);
        let outputs = map.expr.outputs().iter().zip(&map.outputs);
        let stored = |(&(var, dtype), (_, reduction)): (&(Var, DType), &Sink)| match reduction {
            None => self.builder.push(Instr::Cast(vars[var.index()], dtype)),
            Some(_) => vars[var.index()],
        };
        outputs.map(stored).collect()
    }

    pub fn write(&mut self, var: Var, output: &Sink) {
        self.outputs.push(((var, output.0.spec.dtype), output.clone()));
    }

    pub fn finish(self) -> Pointwise {
        let (vars, outputs): (Vec<_>, Vec<_>) = self.outputs.into_iter().unzip();
        let (expr, kept) = self.builder.finish_pruned(&vars);
        Pointwise { expr, inputs: kept.iter().map(|&input| self.inputs[input].0.clone()).collect(), outputs }
    }
}

impl Pointwise {
    /// `None` unless the node is a map over at least one element that cannot fail.
    pub fn of(node: &Node) -> Option<Self> {
        let Op::Map(map) = &node.op else { return None };
        let domain = map.domain(&node.input_specs()).ok().filter(|domain| domain.numel() > 0 && !node.can_fail)?;
        let spread = |operand: &Operand| Some(operand.with_layout(operand.spec.expand(domain.shape()).ok()?));
        let output =
            |(output, fold): (&Operand, &Option<Fold>)| Some((spread(output)?, fold.map(|fold| fold.reduction)));
        Some(Self {
            expr: map.expr.clone(),
            inputs: node.inputs.iter().map(spread).collect::<Option<_>>()?,
            outputs: node.outputs.iter().zip(&map.folds).map(output).collect::<Option<_>>()?,
        })
    }

    pub fn shape(&self) -> &[usize] {
        self.outputs[0].0.spec.shape()
    }

    pub fn only_reduces(&self) -> bool {
        self.outputs.iter().all(|(_, reduction)| reduction.is_some())
    }

    /// The map and its outputs, for inputs that stay spread.
    pub fn to_map(&self) -> (Map, Vec<Operand>) {
        let shape = self.shape();
        let stored = self.outputs.iter().find(|(_, reduction)| reduction.is_none()).map(|(output, _)| output);
        let leader = stored
            .or_else(|| self.inputs.iter().rev().max_by_key(|input| input.spec.span()))
            .unwrap_or(&self.outputs[0].0);
        let collapse = |(output, reduction): &Sink| {
            let Some(reduction) = *reduction else { return (None, output.clone()) };
            let axes: AxisSet =
                (0..shape.len()).filter(|&axis| shape[axis] > 1 && output.spec.strides()[axis] == 0).collect();
            let layout =
                Layout::strided(&axes.collapse(shape), output.spec.strides()).expect("it is smaller than before");
            (Some(Fold { reduction, axes }), output.with_layout(layout))
        };
        let (folds, outputs) = self.outputs.iter().map(collapse).unzip();
        (Map { expr: self.expr.clone(), folds, domain: Some(leader.spec.packed()) }, outputs)
    }

    pub fn into_node(self) -> Node {
        let (map, outputs) = self.to_map();
        Node::new(map, self.inputs, outputs)
    }

    /// Only the outputs that `wanted` picks, and the inputs that those need.
    pub fn retain(&self, wanted: impl Fn(ValueId) -> bool) -> Self {
        let mut assembly = Assembly::default();
        for (var, output) in assembly.compute(self, |_| None).into_iter().zip(&self.outputs) {
            if wanted(output.0.value) {
                assembly.write(var, output);
            }
        }
        assembly.finish()
    }

    /// How many of the products behind an output are read by one sum alone, so that a kernel may round the two once.
    pub fn fusable_products(&self, output: ValueId) -> usize {
        let (expr, len) = (&self.expr, self.expr.instrs().len());
        let (mut uses, mut is_behind) = (vec![0; len], vec![false; len]);
        expr.instrs().iter().flat_map(|instr| instr.operands()).for_each(|var| uses[var.index()] += 1);
        for (&(var, _), (written, _)) in expr.outputs().iter().zip(&self.outputs) {
            uses[var.index()] += 1;
            is_behind[var.index()] |= written.value == output;
        }
        let is_lone_product =
            |var: &Var| uses[var.index()] == 1 && matches!(expr.instr(*var), Instr::Binary(Binary::Mul, ..));
        let mut count = 0;
        for (var, instr) in expr.vars().rev() {
            if is_behind[var.index()] {
                instr.operands().for_each(|operand| is_behind[operand.index()] = true);
                let is_sum = matches!(instr, Instr::Binary(Binary::Add | Binary::Sub, ..));
                count += if is_sum { instr.operands().filter(is_lone_product).count() } else { 0 };
            }
        }
        count
    }

    /// The same map over another shape, such that what it saw as the dense layout `own` it now sees as `other`. `None`
    /// if the strides of some operand cannot express that.
    pub fn aligned(&self, own: &Layout, other: &Layout) -> Option<Self> {
        if own == other {
            return Some(self.clone());
        }
        if !own.is_dense() || !other.is_dense() || own.numel() != other.numel() {
            return None;
        }
        let (from, to) = (own.order(), other.order());
        let nested: Dims = to.iter().map(|&axis| other.shape()[axis]).collect();
        let back = crate::inverse(&to);
        let align =
            |x: &Operand| Some(x.with_layout(x.spec.permute(&from).ok()?.reshape(&nested).ok()??.permute(&back).ok()?));
        Some(Self {
            expr: self.expr.clone(),
            inputs: self.inputs.iter().map(align).collect::<Option<_>>()?,
            outputs: self
                .outputs
                .iter()
                .map(|(output, reduction)| Some((align(output)?, *reduction)))
                .collect::<Option<_>>()?,
        })
    }

    /// Whether it computes in `f64` or integers at each element. Such a map is far slower than one in `f32`, so merging
    /// the two sorts would slow the faster down.
    pub fn is_wide(&self) -> bool {
        let mut varies: Vec<bool> = Vec::new();
        let wide = |var: Var| matches!(self.expr.kind(var), Kind::F64 | Kind::I64);
        let computes_wide = self.expr.vars().any(|(var, instr)| {
            varies.push(match instr {
                Instr::Input(input) => !self.inputs[input].spec.is_uniform(),
                _ => instr.operands().any(|operand| varies[operand.index()]),
            });
            let only_loads = matches!(instr, Instr::Input(_) | Instr::Cast(_, DType::F32));
            varies[var.index()] && !only_loads && (wide(var) || instr.operands().any(wide))
        });
        let mut outputs = self.expr.outputs().iter().zip(&self.outputs);
        computes_wide
            || outputs.any(|(&(var, _), (_, reduction))| match reduction {
                Some(reduction) => *reduction == Reduction::Prod || self.expr.kind(var) != Kind::F32,
                None => wide(var),
            })
    }
}

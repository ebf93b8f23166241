//! A map seen as a nest of loops, the form in which maps are reshaped and merged.
//!
//! A map has one loop for each axis of its shape, and the body of the innermost loop is its expression. In a
//! [`LoopNest`], every operand has that same shape. Broadcasting and reducing are then only strides of 0:
//!
//! ```text
//! for i in 0..4, j in 0..3:           x      shape [4, 3], strides [3, 1]
//!     sums[i] += x[i, j] * w[j]       w      shape [4, 3], strides [0, 1]     broadcast along i
//!                                     sums   shape [4, 3], strides [1, 0]     reduced along j
//! ```
//!
//! So if an output of one nest *equals* an input of another, as operands, both touch the same element in the same
//! iteration. The two bodies can then run in one nest, and pass that element in a register.

use crate::expr::{Binary, Builder, Expr, Instr, Var};
use crate::graph::{Node, Operand, ValueId};
use crate::op::{Fold, Map, Op, Reduction};
use crate::{AxisSet, DType, Dims, Kind, Layout};

/// A map in which every operand has the shape of the loops.
#[derive(Clone)]
pub(super) struct LoopNest {
    pub expr: Expr,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<LoopOutput>,
}

/// Where one result of the expression goes.
#[derive(Clone)]
pub(super) struct LoopOutput {
    pub operand: Operand,
    /// How the results are combined along the axes of stride 0. `None` if each is stored in an element of its own.
    pub reduction: Option<Reduction>,
}

impl LoopOutput {
    /// Whether each iteration writes an element of its own, and nothing is reduced.
    pub fn is_elementwise(&self) -> bool {
        self.reduction.is_none()
    }
}

impl LoopNest {
    /// `None` unless the node is a map over at least one element that cannot fail.
    pub fn of(node: &Node) -> Option<Self> {
        let Op::Map(map) = &node.op else { return None };
        let domain = map.domain(&node.input_specs()).ok()?;
        if node.can_fail || domain.numel() == 0 {
            return None;
        }
        let mut nest = Self { expr: map.expr.clone(), inputs: node.inputs.clone(), outputs: Vec::new() };
        for (index, output) in node.outputs.iter().enumerate() {
            let reduction = map.folds[index].map(|fold| fold.reduction);
            nest.outputs.push(LoopOutput { operand: output.clone(), reduction });
        }
        nest.with_layouts(&|layout| layout.expand(domain.shape()).ok())
    }

    /// The same nest with a new layout for each operand, if `change` gives one for all.
    fn with_layouts(mut self, change: &dyn Fn(&Layout) -> Option<Layout>) -> Option<Self> {
        for input in &mut self.inputs {
            input.spec.layout = change(&input.spec)?;
        }
        for output in &mut self.outputs {
            output.operand.spec.layout = change(&output.operand.spec)?;
        }
        Some(self)
    }

    pub fn into_node(self) -> Node {
        let (map, outputs) = self.to_map();
        Node::new(map, self.inputs, outputs)
    }

    /// The map that does the same to [`LoopNest::inputs`], and its outputs, which have size 1 on their reduced axes.
    pub fn to_map(&self) -> (Map, Vec<Operand>) {
        let mut map = Map { domain: Some(self.leading_operand().spec.packed()), ..Map::new(self.expr.clone()) };
        let mut outputs = Vec::with_capacity(self.outputs.len());
        for (index, LoopOutput { operand, reduction }) in self.outputs.iter().enumerate() {
            let Some(reduction) = *reduction else {
                outputs.push(operand.clone());
                continue;
            };
            let (shape, strides) = (operand.spec.shape(), operand.spec.strides());
            let axes: AxisSet = (0..shape.len()).filter(|&axis| shape[axis] > 1 && strides[axis] == 0).collect();
            let layout = Layout::strided(&axes.collapse(shape), strides).expect("it is smaller than before");
            map.folds[index] = Some(Fold { reduction, axes });
            outputs.push(operand.with_layout(layout));
        }
        (map, outputs)
    }

    /// The operand whose order in memory the loops should follow: the first stored output, or else the largest input.
    fn leading_operand(&self) -> &Operand {
        if let Some(stored) = self.outputs.iter().find(|output| output.is_elementwise()) {
            return &stored.operand;
        }
        let mut largest = self.inputs.first().unwrap_or(&self.outputs[0].operand);
        for input in &self.inputs {
            if input.span() > largest.span() {
                largest = input;
            }
        }
        largest
    }

    /// Whether every output is reduced.
    pub fn only_reduces(&self) -> bool {
        !self.outputs.iter().any(LoopOutput::is_elementwise)
    }

    /// The first input that is a view of `value`.
    pub fn input_of(&self, value: ValueId) -> Option<&Operand> {
        self.inputs.iter().find(|input| input.value == value)
    }

    /// The nest with only the outputs that `wanted` picks, and the instructions and inputs that those need.
    pub fn with_only_outputs(&self, wanted: &dyn Fn(ValueId) -> bool) -> Self {
        let mut builder = LoopBuilder::default();
        let results = builder.append(self);
        builder.write_some(&results, self, wanted);
        builder.finish()
    }

    /// One nest that runs this body and then that of `next`, whose loops must have the same shape.
    ///
    /// An input of `next` that equals a stored output of this nest is no longer read from memory. The result has the
    /// outputs of this nest that `keep` picks, and all those of `next`.
    pub fn followed_by(&self, next: &Self, keep: &dyn Fn(ValueId) -> bool) -> Self {
        let mut builder = LoopBuilder::default();
        let own_results = builder.append(self);
        for (index, output) in self.outputs.iter().enumerate() {
            if output.is_elementwise() {
                builder.known.push((output.operand.clone(), own_results[index]));
            }
        }
        let next_results = builder.append(next);
        builder.write_some(&own_results, self, keep);
        builder.write_some(&next_results, next, &|_| true);
        builder.finish()
    }

    /// The same computation with its loops permuted, split and merged, such that an operand with the layout `from` gets
    /// the layout `to`. Both must be dense views of the same elements, unless they are equal.
    ///
    /// `None` if strides cannot express that for some other operand. A bias `[3]` that is broadcast over `[4, 3]`, for
    /// instance, cannot be walked by a single loop of 12.
    pub fn reshaped(&self, from: &Layout, to: &Layout) -> Option<Self> {
        if from == to {
            return Some(self.clone());
        }
        if !from.is_dense() || !to.is_dense() || from.numel() != to.numel() {
            return None;
        }
        // With their axes in memory order, the two layouts differ only by a reshape.
        let (from_order, to_order) = (from.order(), to.order());
        let to_shape_in_order = Dims::from_slice(to.permute(&to_order).ok()?.shape());
        let undo_to_order = crate::inverse(&to_order);
        self.clone().with_layouts(&|layout| {
            let in_order = layout.permute(&from_order).ok()?;
            let reshaped = in_order.reshape(&to_shape_in_order).ok()??;
            reshaped.permute(&undo_to_order).ok()
        })
    }

    /// How many multiplications behind `output` feed nothing but one addition or subtraction. A kernel may contract
    /// each such pair into a fused multiply-add, which rounds once, so this count affects the last bit of the output.
    pub fn multiply_add_count(&self, output: ValueId) -> usize {
        let expr = &self.expr;
        let (mut uses, mut feeds_output) = (vec![0usize; expr.instrs().len()], vec![false; expr.instrs().len()]);
        for instr in expr.instrs() {
            for operand in instr.operands() {
                uses[operand.index()] += 1;
            }
        }
        for (index, (var, _)) in expr.outputs().iter().enumerate() {
            uses[var.index()] += 1;
            feeds_output[var.index()] |= self.outputs[index].operand.value == output;
        }
        let mut count = 0;
        for (var, instr) in expr.vars().rev() {
            if !feeds_output[var.index()] {
                continue;
            }
            let is_sum = matches!(instr, Instr::Binary(Binary::Add | Binary::Sub, ..));
            for operand in instr.operands() {
                feeds_output[operand.index()] = true;
                let is_product = matches!(expr.instr(operand), Instr::Binary(Binary::Mul, ..));
                count += usize::from(is_sum && is_product && uses[operand.index()] == 1);
            }
        }
        count
    }

    /// Whether each iteration needs arithmetic in `f64` or `i64`. Kernels are tuned for `f32` and far slower at those,
    /// so a nest that needs them would slow down any `f32` work that is merged with it.
    pub fn needs_64_bits(&self) -> bool {
        let expr = &self.expr;
        let is_64_bits = |var: Var| matches!(expr.kind(var), Kind::F64 | Kind::I64);
        // What is the same in every iteration is computed once, so its width does not matter.
        let mut varies = vec![false; expr.instrs().len()];
        for (var, instr) in expr.vars() {
            let mut touches_64_bits = is_64_bits(var);
            if let Instr::Input(input) = instr {
                varies[var.index()] = self.inputs[input].span() > 1;
            }
            for operand in instr.operands() {
                varies[var.index()] |= varies[operand.index()];
                touches_64_bits |= is_64_bits(operand);
            }
            let only_loads = matches!(instr, Instr::Input(_) | Instr::Cast(_, DType::F32));
            if varies[var.index()] && touches_64_bits && !only_loads {
                return true;
            }
        }
        self.outputs.iter().enumerate().any(|(index, output)| {
            let (var, _) = expr.outputs()[index];
            match output.reduction {
                None => is_64_bits(var),
                // Products are accumulated in `f64`, and counts in `i64`.
                Some(Reduction::Prod) => true,
                Some(_) => expr.kind(var) != Kind::F32,
            }
        })
    }
}

/// Puts a nest together from the bodies of others of its shape. Equal inputs and equal instructions are shared.
#[derive(Default)]
pub(super) struct LoopBuilder {
    expr: Builder,
    inputs: Vec<Operand>,
    /// The operands whose elements the body already has: its inputs, and what it forwards from one nest to the next.
    known: Vec<(Operand, Var)>,
    outputs: Vec<LoopOutput>,
    results: Vec<(Var, DType)>,
}

impl LoopBuilder {
    /// The element of `operand` in the current iteration. The operand becomes an input unless it is known.
    pub fn read(&mut self, operand: &Operand) -> Var {
        if let Some(&(_, var)) = self.known.iter().rfind(|(known, _)| known == operand) {
            return var;
        }
        let var = self.expr.input(operand.spec.dtype);
        self.inputs.push(operand.clone());
        self.known.push((operand.clone(), var));
        var
    }

    /// Adds the body of `nest`, and gives the result for each of its outputs. It does not write them.
    pub fn append(&mut self, nest: &LoopNest) -> Vec<Var> {
        let mut inputs = Vec::with_capacity(nest.inputs.len());
        for input in &nest.inputs {
            inputs.push(self.read(input));
        }
        let vars = self.expr.splice(&nest.expr, &inputs);
        let mut results = Vec::with_capacity(nest.outputs.len());
        for (index, &(var, dtype)) in nest.expr.outputs().iter().enumerate() {
            let result = vars[var.index()];
            // Storing a 16-bit float rounds it, and a reader must see that whether or not it goes through memory.
            let is_elementwise = nest.outputs[index].is_elementwise();
            results.push(if is_elementwise { self.expr.push(Instr::Cast(result, dtype)) } else { result });
        }
        results
    }

    /// Adds an output.
    pub fn write(&mut self, result: Var, output: LoopOutput) {
        self.results.push((result, output.operand.spec.dtype));
        self.outputs.push(output);
    }

    /// Adds the outputs of `nest` that `wanted` picks, given what [`LoopBuilder::append`] gave for it.
    fn write_some(&mut self, results: &[Var], nest: &LoopNest, wanted: &dyn Fn(ValueId) -> bool) {
        for (index, output) in nest.outputs.iter().enumerate() {
            if wanted(output.operand.value) {
                self.write(results[index], output.clone());
            }
        }
    }

    /// The nest, without the instructions and inputs that no output needs.
    pub fn finish(self) -> LoopNest {
        let (expr, kept) = self.expr.finish_pruned(&self.results);
        let mut inputs = Vec::with_capacity(kept.len());
        for input in kept {
            inputs.push(self.inputs[input].clone());
        }
        LoopNest { expr, inputs, outputs: self.outputs }
    }
}

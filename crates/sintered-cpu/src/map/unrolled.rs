//! Reductions over a few values, written out as pointwise maps:
//!
//! ```text
//! y = sum(x * w) over an axis of 3      =>      y = x[0] * w[0] + x[1] * w[1] + x[2] * w[2]
//! ```
//!
//! Each `x[i]` is a view of its own. So the vectors run along the axes that are kept, wherever the reduced ones lie, and
//! no totals are cleared, merged and stored.

use sintered_ir::expr::{Binary, Builder, Instr, Var};
use sintered_ir::op::{Fold, Map, Reduction};
use sintered_ir::{AxisSet, DType, Fault, Layout, Number, Spec};

use super::MapKernel;
use super::prepared::{Starts, locate_operands};
use crate::kernel::{Inputs, Kernel, Outputs};
use crate::simd::Isa;

/// The most values for each result, and the most views and instructions that writing them out may make.
const MAX_COUNT: usize = 16;
const MAX_VIEWS: usize = 32;
const MAX_INSTRUCTIONS: usize = 256;
/// This many neighbouring `f32`s are reduced faster as a vector, than as views that are each gathered.
const LEAST_VECTOR: usize = 8;
/// With fewer results, setting up the views takes longer than the totals would.
const LEAST_RESULTS: usize = 128;

pub(super) struct UnrolledReduction {
    kernel: MapKernel,
    /// How much memory each of the original operands spans.
    bytes: Vec<usize>,
    /// For each operand of the kernel, the original one that it is a view of, and its offset in bytes.
    views: Vec<(usize, usize)>,
}

/// The operands of the pointwise map, as they are gathered.
#[derive(Default)]
struct Views {
    specs: Vec<Spec>,
    sources: Vec<(usize, usize)>,
}

impl Views {
    /// Adds the elements of an operand that belong to step `index` along the reduced axes.
    fn push(&mut self, operand: usize, spec: &Spec, shape: &[usize], axes: AxisSet, mut index: usize) {
        const CHECKED: &str = "the map passed its shape rule";
        let (mut layout, mut offset) = (spec.expand(shape).expect(CHECKED), 0);
        for axis in axes.iter() {
            let (slice, start) = layout.slice(axis, index % shape[axis], 1, 1).expect(CHECKED);
            (layout, offset, index) = (slice, offset + start, index / shape[axis]);
        }
        self.specs.push(Spec::new(spec.dtype, layout));
        self.sources.push((operand, offset * spec.dtype.size()));
    }
}

impl UnrolledReduction {
    /// `None` unless all the map's reductions are over the same few values.
    pub fn new(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], domain: &Layout) -> Option<Self> {
        let (shape, axes) = (domain.shape(), map.folds.iter().flatten().next()?.axes);
        let count = axes.count(shape);
        if !(1..=MAX_COUNT).contains(&count) || map.folds.iter().flatten().any(|fold| fold.axes != axes) {
            return None;
        }
        let innermost = domain.order().into_iter().rfind(|&axis| shape[axis] > 1);
        let fills_vectors = innermost.is_some_and(|axis| axes.contains(axis) && shape[axis] >= LEAST_VECTOR);
        let is_f32_sum = |(fold, output): (&Option<Fold>, &Spec)| {
            output.dtype == DType::F32
                && fold.is_none_or(|fold| matches!(fold.reduction, Reduction::Sum | Reduction::Mean))
        };
        if fills_vectors && map.folds.iter().zip(outputs).all(is_f32_sum) {
            return None;
        }
        let varying = inputs.iter().filter(|input| !input.is_uniform()).count();
        let stored = map.folds.iter().filter(|fold| fold.is_none()).count();
        let is_short = count * (varying + stored) <= MAX_VIEWS && count * map.expr.instrs().len() <= MAX_INSTRUCTIONS;
        if !is_short || domain.numel() < LEAST_RESULTS * count {
            return None;
        }

        // An input that is the same at each step is still read anew. If the steps shared a product of such inputs, it
        // would not join a fused multiply-add, and they would round differently from other maps with this expression.
        let (mut builder, mut views) = (Builder::default(), Views::default());
        let (mut arguments, mut steps) = (Vec::new(), Vec::new());
        for index in 0..count {
            for (input, spec) in inputs.iter().enumerate().filter(|(_, spec)| index == 0 || !spec.is_uniform()) {
                views.push(input, spec, shape, axes, index);
                let var = builder.input(spec.dtype);
                if index == 0 { arguments.push(var) } else { arguments[input] = var }
            }
            steps.push(builder.splice(&map.expr, &arguments));
        }

        let (first_output, mut results) = (views.specs.len(), Vec::new());
        for (output, &(var, dtype)) in map.expr.outputs().iter().enumerate() {
            let terms: Vec<Var> = steps.iter().map(|vars| vars[var.index()]).collect();
            let values = match map.folds[output] {
                Some(fold) => vec![reduce(&mut builder, fold.reduction, &terms)],
                None => terms,
            };
            for (index, value) in values.into_iter().enumerate() {
                views.push(inputs.len() + output, &outputs[output], shape, axes, index);
                results.push((value, dtype));
            }
        }
        let pointwise = Map::new(builder.finish(&results));
        let (view_inputs, view_outputs) = views.specs.split_at(first_output);
        let kept = Layout::ordered(&axes.collapse(shape), &domain.order()).ok()?;
        Some(Self {
            kernel: MapKernel::new(isa, &pointwise, view_inputs, view_outputs, &kept),
            bytes: inputs.iter().chain(outputs).map(Spec::bytes).collect(),
            views: views.sources,
        })
    }
}

fn reduce(builder: &mut Builder, reduction: Reduction, terms: &[Var]) -> Var {
    let fold = |builder: &mut Builder, f: Binary, terms: &[Var]| {
        terms[1..].iter().fold(terms[0], |total, &term| builder.push(Instr::Binary(f, total, term)))
    };
    let constant = |builder: &mut Builder, x: usize| {
        builder.push(Instr::Const(Number::I64(x as i64).cast(builder.kind(terms[0]).dtype())))
    };
    // Starting from +0 makes a sum of negative zeros +0, as it is in the totals.
    let sum = |builder: &mut Builder, terms: &[Var]| {
        let (total, zero) = (fold(builder, Binary::Add, terms), constant(builder, 0));
        builder.push(Instr::Binary(Binary::Add, total, zero))
    };
    let mean = |builder: &mut Builder, terms: &[Var]| {
        let (total, count) = (sum(builder, terms), constant(builder, terms.len()));
        builder.push(Instr::Binary(Binary::Div, total, count))
    };
    let less = |builder: &mut Builder, terms: &[Var], shift: Var| -> Vec<Var> {
        terms.iter().map(|&term| builder.push(Instr::Binary(Binary::Sub, term, shift))).collect()
    };
    match reduction {
        Reduction::Sum => sum(builder, terms),
        Reduction::Mean => mean(builder, terms),
        Reduction::Prod => fold(builder, Binary::Mul, terms),
        Reduction::Max => fold(builder, Binary::Max, terms),
        Reduction::Min => fold(builder, Binary::Min, terms),
        // Distances from the first value are small, so a large mean costs no accuracy.
        Reduction::Variance => {
            let shifted = less(builder, terms, terms[0]);
            let centre = mean(builder, &shifted);
            let distances = less(builder, &shifted, centre);
            let squares: Vec<Var> = distances.iter().map(|&x| builder.push(Instr::Binary(Binary::Mul, x, x))).collect();
            mean(builder, &squares)
        }
    }
}

impl Kernel for UnrolledReduction {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (mut originals, mut starts) = (Starts::new(), Starts::new());
        locate_operands(inputs, &mut outputs, &self.bytes, &mut originals);
        starts.extend(self.views.iter().map(|&(operand, offset)| originals[operand].wrapping_add(offset)));
        // SAFETY: each view lies within its operand, and the views of an output share no element.
        unsafe { self.kernel.run_at(&starts) }
    }
}

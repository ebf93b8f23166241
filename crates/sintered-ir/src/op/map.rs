//! The map: a scalar expression over broadcast inputs, each output stored or reduced.

use smallvec::SmallVec;

use super::{Cut, Join, Primitive, check_float, mixed_dtypes};
use crate::expr::Expr;
use crate::{AxisSet, DType, Dims, Invalid, Layout, Spec, broadcast_shapes, ensure};

/// How the values along some axes become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Their sum, accumulated so that its error does not grow with their number.
    Sum,
    /// Their mean.
    Mean,
    /// The mean of their squared distances from their mean, accurate however large that mean is.
    Variance,
    /// Their product.
    Prod,
    /// The largest; NaN wins.
    Max,
    /// The smallest; NaN wins.
    Min,
}

/// A reduction that ends one output of a map. The reduced axes stay, with size 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fold {
    /// What is computed.
    pub reduction: Reduction,
    /// Over which axes of the map's shape.
    pub axes: AxisSet,
}

/// Evaluates an expression at each point of a shape, to which all inputs are broadcast.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Map {
    /// What is computed at each point.
    pub expr: Expr,
    /// For each output, the reduction that ends it, if any.
    pub folds: SmallVec<[Option<Fold>; 2]>,
    /// The shape, and the memory order of the outputs. By default both follow the inputs.
    pub domain: Option<Layout>,
}

impl Map {
    /// Stores every output, in the shape and order of the inputs.
    pub fn new(expr: Expr) -> Self {
        Self { folds: SmallVec::from_elem(None, expr.outputs().len()), expr, domain: None }
    }

    /// Copies its one input to an output with the dtype, shape and memory order of `like`.
    pub fn copy(like: &Spec) -> Self {
        Self { domain: Some(like.packed()), ..Self::new(Expr::convert(like.dtype, like.dtype)) }
    }

    /// The shape that the map runs over, laid out as its stored outputs are.
    ///
    /// Unless it is given, the order is that of the input with most distinct elements, or of the first of several such.
    /// So channels-last images stay channels-last.
    pub fn domain(&self, inputs: &[Spec]) -> Result<Layout, Invalid> {
        if let Some(domain) = &self.domain {
            for input in inputs {
                input.expand(domain.shape())?;
            }
            return Ok(domain.packed());
        }
        let Some(mut leader) = inputs.first() else { return Ok(Layout::default()) };
        let mut shape = Dims::new();
        for input in inputs {
            shape = broadcast_shapes(&shape, input.shape())?;
            if distinct_elements(input) > distinct_elements(leader) {
                leader = input;
            }
        }
        Ok(leader.expand(&shape)?.packed())
    }

    /// The axis along which a map with this domain is cut into tiles: the outermost that is longer than 1.
    pub(crate) fn cut_axis(domain: &Layout) -> Option<usize> {
        domain.order().iter().copied().find(|&axis| domain.shape()[axis] > 1)
    }
}

/// The number of elements, not counting the repeats that broadcasting makes.
#[inline(never)]
fn distinct_elements(layout: &Layout) -> usize {
    layout.axes().filter(|&(_, stride)| stride != 0).map(|(size, _)| size).product()
}

impl Fold {
    /// The layout of the result, for a map with this domain and a result of this dtype.
    fn output_layout(self, domain: &Layout, dtype: DType) -> Result<Layout, Invalid> {
        let (Self { reduction, axes }, shape) = (self, domain.shape());
        ensure!(axes.iter().all(|axis| axis < shape.len()), "axes {axes:?} are out of range for shape {shape:?}");
        match reduction {
            Reduction::Mean | Reduction::Variance => {
                check_float(dtype)?;
            }
            Reduction::Max | Reduction::Min => {
                ensure!(axes.count(shape) > 0, "axes {axes:?} of shape {shape:?} hold no elements to choose from");
            }
            Reduction::Sum | Reduction::Prod => {}
        }
        Layout::ordered(&axes.collapse(shape), &domain.order())
    }
}

impl Primitive for Map {
    fn name(&self) -> &'static str {
        if self.folds.iter().any(Option::is_some) { "reduce" } else { "map" }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let (expected, results) = (self.expr.inputs(), self.expr.outputs());
        ensure!(inputs.len() == expected.len(), "expected {} inputs, not {}", expected.len(), inputs.len());
        ensure!(self.folds.len() == results.len(), "{} outputs cannot have {} folds", results.len(), self.folds.len());
        for (index, input) in inputs.iter().enumerate() {
            if input.dtype != expected[index] {
                return Err(mixed_dtypes(expected[index], input.dtype));
            }
        }
        let domain = self.domain(inputs)?;
        let mut outputs = Vec::with_capacity(results.len());
        for (index, &(_, dtype)) in results.iter().enumerate() {
            let layout = match self.folds[index] {
                Some(fold) => fold.output_layout(&domain, dtype)?,
                None => domain.clone(),
            };
            outputs.push(Spec::new(dtype, layout));
        }
        Ok(outputs)
    }

    fn writes_any_layout(&self, _output: usize) -> bool {
        true
    }

    fn may_overwrite(&self, _input: usize, output: usize) -> bool {
        self.folds.get(output) == Some(&None)
    }

    fn cuts(&self, inputs: &[Spec]) -> Vec<Cut> {
        let Ok(domain) = self.domain(inputs) else { return Vec::new() };
        let Some(axis) = Self::cut_axis(&domain) else { return Vec::new() };
        let mut cut = Cut { inputs: Vec::new(), outputs: Vec::new() };
        for input in inputs {
            // Broadcasting lines axes up from the last. The tiles share an input that is broadcast along the cut.
            let own_axis = (axis + input.rank()).checked_sub(domain.rank());
            cut.inputs.push(own_axis.filter(|&own_axis| input.shape()[own_axis] > 1));
        }
        for fold in &self.folds {
            cut.outputs.push(match fold.filter(|fold| fold.axes.contains(axis)) {
                None => Join::Along(axis),
                // The variances of the tiles cannot be combined without their means.
                Some(Fold { reduction: Reduction::Variance, .. }) => return Vec::new(),
                Some(fold) => Join::Reduce(fold.reduction),
            });
        }
        vec![cut]
    }

    fn can_fail(&self) -> bool {
        self.expr.can_fail()
    }
}

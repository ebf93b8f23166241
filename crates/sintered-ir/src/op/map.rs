//! The map: a scalar expression over broadcast inputs, each output stored or reduced.

use smallvec::SmallVec;

use super::{Cut, Join, Primitive, mixed_dtypes};
use crate::expr::Expr;
use crate::{AxisSet, Dims, Invalid, Layout, Spec, broadcast_shapes, ensure};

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
        Self { folds: expr.outputs().iter().map(|_| None).collect(), expr, domain: None }
    }

    /// The shape that the map runs over, laid out as its stored outputs are.
    ///
    /// Unless it is given, the order is that of the first among the inputs that reach most memory. So channels-last
    /// images stay channels-last.
    pub fn domain(&self, inputs: &[Spec]) -> Result<Layout, Invalid> {
        if let Some(domain) = &self.domain {
            inputs.iter().try_for_each(|input| input.expand(domain.shape()).map(drop))?;
            return Ok(domain.packed());
        }
        let shape = inputs.iter().try_fold(Dims::new(), |shape, input| broadcast_shapes(&shape, input.shape()))?;
        let distinct =
            |input: &&Spec| input.axes().filter(|&(_, stride)| stride != 0).map(|(n, _)| n).product::<usize>();
        match inputs.iter().rev().max_by_key(distinct) {
            Some(leader) => Ok(leader.expand(&shape)?.packed()),
            None => Layout::contiguous(&shape),
        }
    }
}

impl Primitive for Map {
    fn name(&self) -> &'static str {
        if self.folds.iter().any(Option::is_some) { "reduce" } else { "map" }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let (expected, outputs) = (self.expr.inputs(), self.expr.outputs());
        ensure!(inputs.len() == expected.len(), "expected {} inputs, not {}", expected.len(), inputs.len());
        ensure!(self.folds.len() == outputs.len(), "{} outputs cannot have {} folds", outputs.len(), self.folds.len());
        if let Some((input, &dtype)) = inputs.iter().zip(expected).find(|(input, dtype)| input.dtype != **dtype) {
            return Err(mixed_dtypes(dtype, input.dtype));
        }
        let domain = self.domain(inputs)?;
        let shape = domain.shape();
        let output = |(&(_, dtype), fold): (&(_, crate::DType), &Option<Fold>)| {
            let Some(Fold { reduction, axes }) = *fold else { return Ok(Spec::new(dtype, domain.clone())) };
            ensure!(axes.iter().all(|axis| axis < shape.len()), "axes {axes:?} are out of range for shape {shape:?}");
            match reduction {
                Reduction::Mean | Reduction::Variance => {
                    ensure!(dtype.is_float(), "needs a float tensor, not {dtype}; convert it with `cast`");
                }
                Reduction::Max | Reduction::Min => {
                    ensure!(axes.count(shape) > 0, "axes {axes:?} of shape {shape:?} hold no elements to choose from");
                }
                Reduction::Sum | Reduction::Prod => {}
            }
            Ok(Spec::new(dtype, Layout::ordered(&axes.collapse(shape), &domain.order())?))
        };
        outputs.iter().zip(&self.folds).map(output).collect()
    }

    fn writes_any_layout(&self, _output: usize) -> bool {
        true
    }

    fn may_overwrite(&self, _input: usize, output: usize) -> bool {
        self.folds.get(output) == Some(&None)
    }

    /// Along the outermost axis. The pieces of a variance cannot be joined without their means, so it is never cut.
    fn cuts(&self, inputs: &[Spec]) -> Vec<Cut> {
        let cut = || {
            let domain = self.domain(inputs).ok()?;
            let axis = domain.order().into_iter().find(|&axis| domain.shape()[axis] > 1)?;
            let own =
                |input: &Spec| (axis + input.rank()).checked_sub(domain.rank()).filter(|&own| input.shape()[own] > 1);
            let join = |fold: &Option<Fold>| match fold.filter(|fold| fold.axes.contains(axis)) {
                Some(fold) => (fold.reduction != Reduction::Variance).then_some(Join::Reduce(fold.reduction)),
                None => Some(Join::Along(axis)),
            };
            Some(Cut {
                inputs: inputs.iter().map(own).collect(),
                outputs: self.folds.iter().map(join).collect::<Option<_>>()?,
            })
        };
        cut().into_iter().collect()
    }

    fn can_fail(&self) -> bool {
        self.expr.can_fail()
    }
}

//! The distances between two sets of points. No form of it holds all the differences at once.

use sintered_ir::op::{Distances, DistancesGrad, DistancesGradInputs, Fold, Reduction};
use sintered_ir::{AxisSet, broadcast_shapes};
use smallvec::smallvec;

use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply_named, try_apply};
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::{Result, Tensor, Term, trace};

const OP: &str = "cdist";
/// A decomposition takes about this many differences at a time.
const TILE: usize = 1 << 22;

impl Tensor {
    /// The `p`-norm distance from each row of `[.., m, width]` to each of `[.., n, width]`, as `[.., m, n]`.
    ///
    /// It subtracts the coordinates themselves, so the distances of near points are accurate. It does not store the
    /// differences, in the backward pass either.
    #[track_caller]
    pub fn cdist(&self, other: &Self, p: f64) -> Self {
        self.try_cdist(other, p).in_op(OP).or_panic()
    }

    fn try_cdist(&self, other: &Self, p: f64) -> Result<Self> {
        let (a, b) = (self.shape(), other.shape());
        let fits = a.len() >= 2 && b.len() >= 2 && a.last() == b.last();
        require!(fits, OP, "needs two sets of rows of one width, not shapes {a:?} and {b:?}");
        require!(p >= 0.0, OP, "the order p must be at least 0, not {p}");
        // Points without coordinates are at distance 0 in every norm.
        let p = if a.last() == Some(&0) { 2.0 } else { p };
        let batch = broadcast_shapes(&a[..a.len() - 2], &b[..b.len() - 2]).in_op(OP)?;
        let sets = |x: &Self| {
            let matrix = &x.shape()[x.rank() - 2..];
            x.broadcast_to(&[&batch, matrix].concat()).try_reshape([batch.iter().product(), matrix[0], matrix[1]])
        };
        let (a, b) = (sets(self)?, sets(other)?);
        let distances =
            |a: &Self, b: &Self| Ok::<_, crate::Error>(try_apply(OP, Distances::new(p), &[a, b])?.swap_remove(0));
        // The kernel's vectors run along the second set, so a small one goes first.
        let is_swapped = b.size(1) < a.size(1).min(32) && !trace::is_verbatim();
        let result = if is_swapped { distances(&b, &a)?.t() } else { distances(&a, &b)? };
        result.try_reshape([&batch[..], &[a.size(1), b.size(1)]].concat())
    }
}

/// Joins what `compute` gives for runs of the points of `b`, along `axis`. It gets the start and length of each.
fn in_tiles(a: &Tensor, b: &Tensor, axis: usize, compute: &dyn Fn(usize, usize) -> Result<Tensor>) -> Result<Outputs> {
    let (count, run) = (b.size(1), (TILE / a.numel().max(1)).max(1));
    if count <= run || trace::is_verbatim() {
        return Ok(smallvec![compute(0, count)?]);
    }
    let tiles: Result<Vec<_>> = (0..count).step_by(run).map(|start| compute(start, run.min(count - start))).collect();
    Ok(smallvec![Tensor::try_cat(&tiles?, axis)?])
}

impl Rules for Distances {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        Some(Saves::NOTHING.input(0).input(1).output(0))
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let (a, b, gradient, distances) = (step.input(0), step.input(1), step.g(), step.output(0));
        let of_second = |a, b, gradient: &Tensor, distances: &Tensor| {
            let inputs = DistancesGradInputs { a, b, gradient, distances };
            apply_named("backward", DistancesGrad { distances: self.clone() }, inputs)
        };
        smallvec![
            step.wanted[0].then(|| of_second(b, a, &gradient.t(), &distances.t())),
            step.wanted[1].then(|| of_second(a, b, gradient, distances)),
        ]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (a, b) = (inputs[0], inputs[1]);
        in_tiles(a, b, 2, &|start, len| {
            let differences = a.unsqueeze(2).try_sub(b.narrow(1, start, len).unsqueeze(1))?;
            Ok(differences.lengths(&[3], self.p())?.squeeze(3))
        })
    }
}

/// `term(difference, distance)` where neither is 0, and 0 elsewhere, with no infinite slope there either.
fn unless_zero<'a>(
    difference: Term<'a>,
    distance: Term<'a>,
    term: impl Fn(Term<'a>, Term<'a>) -> Term<'a>,
) -> Term<'a> {
    let is_zero = difference.eq(0.0) | distance.eq(0.0);
    is_zero.select(0.0, term(is_zero.select(1.0, difference), is_zero.select(1.0, distance)))
}

impl Rules for DistancesGrad {
    /// The slope of a distance along a difference `d` is `sign(d) · (|d| / distance)^(p - 1)`.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let DistancesGradInputs { a, b, gradient, distances } = DistancesGradInputs::of(inputs.iter().copied());
        let p = self.distances.p();
        let term = match p {
            0.0 => return Ok(smallvec![b.zeros_like()]),
            1.0 => formula!(OP, |a, b, g, _distance, _p| g * (b - a).sign()),
            2.0 => formula!(OP, |a, b, g, distance, _p| {
                let is_zero = distance.eq(0.0);
                (b - a) * is_zero.select(0.0, g / is_zero.select(1.0, distance))
            }),
            f64::INFINITY => {
                formula!(OP, |a, b, g, distance, _p| (b - a).abs().eq(distance).select(g * (b - a).sign(), 0.0))
            }
            _ => formula!(OP, |a, b, g, distance, p| {
                unless_zero(b - a, distance, |d, distance| g * d.sign() * (d.abs() / distance).pow(p - 1.0))
            }),
        };
        let over_first_set = Fold { reduction: Reduction::Sum, axes: AxisSet::from_iter([1]) };
        in_tiles(a, b, 1, &|start, len| {
            let [gradient, distances] = [gradient, distances].map(|x| x.narrow(2, start, len).unsqueeze(3));
            let (a, b) = (a.unsqueeze(2), b.narrow(1, start, len).unsqueeze(1));
            Ok(term.try_fold(&[&a, &b, &gradient, &distances, &p], &[Some(over_first_set)])?[0].squeeze(1))
        })
    }
}

//! The derivative of a map: another map, found symbolically, whose outputs are summed over broadcast axes.

use sintered_ir::Layout;
use sintered_ir::expr::{Adjoint, AdjointInput, Gradient};
use sintered_ir::op::{Fold, Map, Reduction};
use smallvec::SmallVec;

use super::reduce::{broadcast_axes, spread};
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, try_apply_reusing};
use crate::error::{InOp, OrPanic};
use crate::{Device, Tensor};

fn bit_mask(bits: impl DoubleEndedIterator<Item = bool>) -> u64 {
    bits.rfold(0, |mask, bit| mask << 1 | u64::from(bit))
}

/// The derivative of the `used` outputs. The others take no part, since a zero gradient times their slope can be NaN.
fn adjoint(map: &Map, used: u64, wanted: &[bool]) -> std::sync::Arc<Adjoint> {
    map.expr.adjoint(used, bit_mask(wanted.iter().copied()), bit_mask(map.folds.iter().map(Option::is_none)))
}

/// The results of a formula that has `N` of them, so that each can be given a name.
pub(super) fn into_array<const N: usize>(results: impl IntoIterator<Item = Tensor>) -> [Tensor; N] {
    let mut results = results.into_iter();
    std::array::from_fn(|_| results.next().expect("the formula has that many results"))
}

impl Rules for Map {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        let all = bit_mask(self.folds.iter().map(|_| true));
        let mut saves = adjoint(self, all, wanted).inputs.iter().fold(Saves::NOTHING, |saves, need| match *need {
            AdjointInput::Input(index) => saves.input(index),
            AdjointInput::Output(index) => saves.output(index),
            AdjointInput::Cotangent(_) => saves,
        });
        for (index, fold) in self.folds.iter().enumerate() {
            if fold.is_some_and(|fold| !matches!(fold.reduction, Reduction::Sum | Reduction::Mean)) {
                saves = saves.input(0).output(index);
            }
        }
        Some(saves)
    }

    fn vjp(&self, mut step: BackwardStep<'_>) -> Gradients {
        let adjoint = adjoint(self, bit_mask(step.cotangents.iter().map(Option::is_some)), step.wanted);
        let domain = match self.folds.iter().position(Option::is_none) {
            Some(stored) => step.output_specs[stored].layout.clone(),
            None => self.domain(step.input_specs).in_op("backward").or_panic(),
        };
        let cotangents = unfolded_cotangents(self, &mut step, &domain);

        let passed_on = |(gradient, input): (&Gradient, &sintered_ir::Spec)| match *gradient {
            Gradient::Cotangent(output) => Some(cotangents[output].broadcast_to(domain.shape()).sum_to(input.shape())),
            Gradient::Zero | Gradient::Computed(_) => None,
        };
        let mut gradients: Gradients = adjoint.gradients.iter().zip(step.input_specs).map(passed_on).collect();
        if adjoint.expr.outputs().is_empty() {
            return gradients;
        }

        let mut operands: SmallVec<[Tensor; 8]> = (adjoint.inputs.iter())
            .map(|need| match *need {
                AdjointInput::Input(index) => step.input(index).clone(),
                AdjointInput::Output(index) => step.output(index).clone(),
                AdjointInput::Cotangent(index) => cotangents[index].clone(),
            })
            .collect();
        drop(cotangents);
        let computed = || {
            let index = |(input, gradient): (usize, &Gradient)| match *gradient {
                Gradient::Computed(output) => Some((input, output)),
                Gradient::Zero | Gradient::Cotangent(_) => None,
            };
            adjoint.gradients.iter().enumerate().filter_map(index)
        };
        let mut map = Map::new(adjoint.expr.clone());
        for (input, output) in computed() {
            let axes = broadcast_axes(step.input_specs[input].shape(), domain.shape());
            map.folds[output] = (!axes.is_empty()).then_some(Fold { reduction: Reduction::Sum, axes });
        }
        // Where one tensor is all that is read, following its order in memory saves a transposition.
        let mut varying = operands.iter().filter(|operand| operand.numel() > 1);
        let domain = match (varying.next(), varying.next()) {
            (Some(only), None) if only.shape() == domain.shape() && only.spec().is_dense() => only.spec().packed(),
            _ => domain,
        };
        let results = try_apply_reusing("backward", Map { domain: Some(domain), ..map }, &mut operands).or_panic();
        for (input, output) in computed() {
            gradients[input] = Some(results[output].reshape(step.input_specs[input].shape()));
        }
        gradients
    }
}

/// For each output, the gradient of its value before any fold, in a shape that broadcasts to the domain.
fn unfolded_cotangents(map: &Map, step: &mut BackwardStep<'_>, domain: &Layout) -> Outputs {
    let cotangents = std::mem::take(&mut step.cotangents);
    let device = cotangents.iter().flatten().next().map_or(Device::cpu(), Tensor::device);
    let unfold = |(output, g): (usize, Option<Tensor>)| match (g, map.folds[output]) {
        (None, _) => Tensor::zero(&step.output_specs[output], device),
        (Some(g), None | Some(Fold { reduction: Reduction::Sum, .. })) => g,
        (Some(g), Some(Fold { reduction: Reduction::Mean, axes })) => g / axes.count(domain.shape()),
        // Other folds are only ever applied to a plain input, perhaps widened.
        (Some(g), Some(fold)) => spread(fold, &step.input(0).cast(g.dtype()), step.output(output), &g),
    };
    cotangents.into_iter().enumerate().map(unfold).collect()
}

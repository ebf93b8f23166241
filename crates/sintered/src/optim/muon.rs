//! Muon.

use sintered_core::internal::{formula, widened};

use super::builders::{group_builders, settings};
use super::{Optimizer, ParamGroups, at_least_one};
use crate::module::Parameters;
use crate::{Precision, Stateful, Tensor, with_precision};

/// Momentum whose singular values are all brought near 1 before each step, as `torch.optim.Muon`. Weight decay is
/// decoupled.
///
/// It is for the matrices of hidden layers: give biases, norms and embeddings to [`AdamW`](super::AdamW). A weight of
/// higher rank counts as a matrix with a row for each output. Its settings are `weight_decay`, `momentum` and `eps`,
/// and its state is `momentum_buffer`.
///
/// ```
/// use sintered::prelude::*;
///
/// let model = Sequential::new().then(Linear::new(4, 8)).then(Relu).then(Linear::new(8, 2));
/// let (matrices, others) = model.parameters().partition(|_, param| param.shape().len() > 1);
/// let (muon, adamw) = (Muon::new(matrices, 0.02), AdamW::new(others, 1e-3));
///
/// model.forward(&Tensor::randn([16, 4])).square().mean().backward();
/// muon.step();
/// adamw.step();
/// ```
#[derive(Debug, Stateful)]
pub struct Muon {
    #[module(flatten)]
    groups: ParamGroups,
    nesterov: bool,
    ns_steps: usize,
    match_adamw: bool,
}

impl Muon {
    /// With Nesterov momentum of 0.95, five Newton–Schulz steps, an `eps` of 1e-7 and a weight decay of 0.1.
    ///
    /// # Panics
    /// If there are no parameters, or one has fewer than two axes. This and the builder methods panic on a number that
    /// is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = ParamGroups::new(matrices(params.into()), lr).with_state("momentum_buffer");
        Self { groups, nesterov: true, ns_steps: 5, match_adamw: false }.weight_decay(0.1).momentum(0.95).eps(1e-7)
    }

    group_builders!(matrices);
    settings! {
        /// The share of its momentum that the group keeps at each step, from 0 to 1.
        momentum: fraction,
        /// The least norm by which the group divides its momentum.
        eps: non_negative,
    }

    /// Whether momentum is Nesterov's, in every group.
    #[must_use]
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// How many Newton–Schulz steps, each of three matrix products, every group takes; at least 1.
    #[must_use]
    #[track_caller]
    pub fn ns_steps(self, steps: usize) -> Self {
        Self { ns_steps: at_least_one("ns_steps", steps), ..self }
    }

    /// Scales steps by `0.2·√max(rows, columns)`, so that rates tuned for AdamW carry over. By default the factor is
    /// `√max(1, rows / columns)`.
    #[must_use]
    pub fn match_rms_adamw(self, match_adamw: bool) -> Self {
        Self { match_adamw, ..self }
    }
}

impl Optimizer for Muon {
    fn groups(&self) -> &ParamGroups {
        &self.groups
    }

    fn reads_only_state(&self) -> bool {
        true
    }

    fn step(&self) {
        for group in self.groups.iter() {
            let [decay, momentum, eps] =
                ["weight_decay", "momentum", "eps"].map(|name| group.setting(name).expect("`new` adds the settings"));
            for (slot, grad) in group.slots.due() {
                slot.count();
                let (buffer, grad) = (&slot.state[0].1, grad.cast(widened(grad.dtype())));
                formula!("muon", |m, g, momentum| m + (1.0 - momentum) * (g - m)).update(&[buffer], &[&grad, momentum]);
                let direction = if self.nesterov { grad.lerp(buffer.tensor(), momentum) } else { buffer.tensor() };

                let matrix = direction.flatten_from(1);
                let unit = &matrix / matrix.square().sum().sqrt().clamp_min(eps);
                let direction = with_precision(Precision::F32, || orthogonalize(&unit, self.ns_steps));
                let direction = direction.reshape(grad.shape());
                let [rows, columns] = [0, 1].map(|axis| matrix.shape()[axis] as f64);
                let gain = if self.match_adamw { 0.04 * rows.max(columns) } else { (rows / columns).max(1.0) }.sqrt();
                let descend = formula!("muon", |p, direction, lr, scale, decay, gain| {
                    (1.0 - lr * scale * decay) * p - lr * scale * gain * direction
                });
                slot.update(|weight| {
                    descend.update(&[weight], &[&direction, self.groups.lr(), group.lr_scale(), decay, &gain]);
                    group.clip(weight);
                });
            }
        }
    }
}

/// Applies an odd quintic to the singular values, which must be at most 1, `steps` times. Its coefficients trade
/// convergence for a steep start, so the values end between about 0.7 and 1.2.
fn orthogonalize(x: &Tensor, steps: usize) -> Tensor {
    // The Gram matrix of the shorter side is the cheaper one.
    if x.size(0) > x.size(1) {
        return orthogonalize(&x.t(), steps).t();
    }
    (0..steps).fold(x.clone(), |x, _| {
        let gram = x.matmul(&x.t());
        let higher = formula!("muon", |gram, squared| 2.0315 * squared - 4.775 * gram);
        let higher = higher.apply(&[&gram, &gram.matmul(&gram)]).matmul(&x);
        formula!("muon", |x, higher| 3.4445 * x + higher).apply(&[&x, &higher])
    })
}

#[track_caller]
fn matrices(params: Parameters) -> Parameters {
    if let Some((name, param)) = params.iter().find(|(_, param)| param.shape().len() < 2) {
        panic!("Muon: `{name}` has shape {:?}, which is no matrix; give it to another optimiser", param.shape());
    }
    params
}

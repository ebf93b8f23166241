//! The Muon optimiser.

use sintered_core::internal::{formula, widened};

use super::builders::{group_builders, settings};
use super::{Optimizer, ParamGroups, at_least_one};
use crate::module::Parameters;
use crate::{Precision, Stateful, Tensor, with_precision};

/// Muon, like `torch.optim.Muon`. It orthogonalises the momentum before each step, which brings all its singular
/// values close to 1. Weight decay is decoupled.
///
/// It is meant for the matrices of hidden layers, so give biases, norms and embeddings to [`AdamW`](super::AdamW). A
/// weight of higher rank is treated as a matrix with a row for each output.
///
/// Its settings are `weight_decay`, `momentum` and `eps`. Its state is `momentum_buffer`. See Jordan et al., "Muon: An
/// optimizer for hidden layers in neural networks" (2024).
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
    /// An optimiser with Nesterov momentum of 0.95, five Newton–Schulz steps, an `eps` of 1e-7 and a weight decay of
    /// 0.1.
    ///
    /// # Panics
    /// If there are no parameters, or one has fewer than two axes. This and the builder methods panic on a number that
    /// is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let groups = ParamGroups::new(require_matrices(params.into()), lr).with_state("momentum_buffer");
        Self { groups, nesterov: true, ns_steps: 5, match_adamw: false }.weight_decay(0.1).momentum(0.95).eps(1e-7)
    }

    group_builders!(require_matrices);
    settings! {
        /// The decay rate of the momentum, from 0 to 1, for the latest group.
        momentum: fraction,
        /// The smallest norm by which the momentum is divided, for the latest group.
        eps: non_negative,
    }

    /// Whether every group uses Nesterov momentum.
    #[must_use]
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// The number of Newton–Schulz iterations, for every group. It must be at least 1, and each costs three matrix
    /// products.
    #[must_use]
    #[track_caller]
    pub fn ns_steps(self, steps: usize) -> Self {
        Self { ns_steps: at_least_one("ns_steps", steps), ..self }
    }

    /// Scales steps by `0.2·√max(rows, columns)`, so that rates tuned for AdamW carry over. By default the factor is
    /// `√max(1, rows / columns)`.
    /// See Liu et al., "Muon is Scalable for LLM Training" (2025).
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
            for (state, grad) in group.states.with_gradients() {
                state.count_step();
                let (buffer, grad) = (state.first_buffer(), grad.cast(widened(grad.dtype())));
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
                state.update_weight(|weight| {
                    descend.update(&[weight], &[&direction, self.groups.lr(), group.lr_scale(), decay, &gain]);
                    group.clip(weight);
                });
            }
        }
    }
}

/// The Newton–Schulz iteration, which applies an odd polynomial of degree 5 to the singular values `steps` times. They
/// must start at 1 or less.
///
/// The coefficients are chosen to raise small values quickly rather than to converge, so the values end between about
/// 0.7 and 1.2.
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
fn require_matrices(params: Parameters) -> Parameters {
    if let Some((name, param)) = params.iter().find(|(_, param)| param.shape().len() < 2) {
        panic!("Muon: `{name}` has shape {:?}, which is no matrix; give it to another optimiser", param.shape());
    }
    params
}

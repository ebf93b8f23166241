//! Llama's rotary positions, with the ways in which its configs stretch them.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use sintered::prelude::*;
use sintered::{GradContext, Result, custom_grad};

use crate::config::{COUNT, Config};
use crate::keys;

/// The angle by which each pair of features turns from one position to the next.
pub(super) fn rates(config: &Config, head_width: usize, max_len: usize) -> Result<Vec<f32>> {
    // `transformers` 5 keeps the base with the scaling, under a new name.
    let has_old_name = config.section("rope_scaling")?.keys().next().is_some();
    let scaling = config.section(if has_old_name { "rope_scaling" } else { "rope_parameters" })?;
    scaling.check(&keys::ROPE)?;
    [config, &scaling].iter().try_for_each(|part| part.only("partial_rotary_factor", 1))?;
    let base: f64 = scaling.within("rope_theta", config.within("rope_theta", 1e4, 1.0..=1e12)?, 1.0..=1e12)?;
    // Rounded as PyTorch rounds them, since a late position multiplies any difference.
    let plain =
        (0..head_width).step_by(2).map(|feature| (base as f32).powf(feature as f32 / head_width as f32).recip());

    let key = if scaling.value("rope_type").is_some() { "rope_type" } else { "type" };
    // Dynamic scaling begins only beyond the context.
    let kinds = [
        ("default", Scaling::None),
        ("dynamic", Scaling::None),
        ("linear", Scaling::Linear),
        ("llama3", Scaling::ByWavelength),
    ];
    let factor = || scaling.within("factor", 0.0, 1e-3..=1e6);
    Ok(match scaling.choice(key, Some("default"), &kinds)? {
        Scaling::None => plain.collect(),
        Scaling::Linear => factor().map(|factor| plain.map(|rate| rate / factor as f32).collect())?,
        Scaling::ByWavelength => {
            let key = "original_max_position_embeddings";
            let holder = if config.value(key).is_some() { config } else { &scaling };
            let (factor, context) = (factor()?, holder.within(key, max_len, COUNT)?);
            let few: f64 = scaling.within("low_freq_factor", 0.0, 1e-3..=1e6)?;
            let many = scaling.within("high_freq_factor", 0.0, few..=1e6)?;
            // A pair that made few turns over the original context slows by the factor. One that made many does not.
            let stretch = |rate: f32| {
                let turns = context as f64 * f64::from(rate) / TAU;
                let kept = if turns > many { 1.0 } else { ((turns - few) / (many - few)).max(0.0) };
                (f64::from(rate) * (kept + (1.0 - kept) / factor)) as f32
            };
            plain.map(stretch).collect()
        }
    })
}

#[derive(Clone)]
enum Scaling {
    None,
    Linear,
    ByWavelength,
}

/// The rotations at the positions of one pass, which all layers share.
///
/// They are the two columns of `[[cos, -sin], [sin, cos]]` and then those of its inverse, each
/// `[batch, length, 1, 2, pairs]`.
pub(super) struct Rotations([Tensor; 4]);

impl Rotations {
    pub fn new(rates: &[f32], positions: &Tensor, dtype: DType) -> Self {
        let rates = Tensor::from_slice(rates, rates.len()).to(positions.device());
        let angles = positions.cast(DType::F32).unsqueeze(2).unsqueeze(3) * rates;
        let (cos, sin, minus_sin) = (&angles.cos(), &angles.sin(), &-angles.sin());
        let columns = [[cos, sin], [minus_sin, cos], [cos, minus_sin], [sin, cos]];
        Self(columns.map(|column| Tensor::stack(&column, 3).cast(dtype)))
    }

    /// Turns each head of `[batch, length, features]`. The gradient is turned back, so each direction is one pass.
    pub fn apply(&self, x: &Tensor) -> Tensor {
        let [first, second, first_back, second_back] = &self.0;
        let back = |pass: &GradContext<'_>| vec![Some(turn(pass.grad(0), pass.input(1), pass.input(2))), None, None];
        custom_grad("rotary", &[x, first_back, second_back], |x| vec![turn(&x[0], first, second)], back).remove(0)
    }
}

/// In each head, feature `i` pairs with `i + pairs`.
fn turn(x: &Tensor, first: &Tensor, second: &Tensor) -> Tensor {
    static TURN: LazyLock<Formula> = LazyLock::new(|| Formula::new("rotary", |[a, b, p, q]| [a * p + b * q]));
    let pairs = first.size(4);
    let halves = x.unflatten(2, [x.size(2) / (2 * pairs), 2, pairs]).split(1, 3);
    TURN.apply(&[&halves[0], &halves[1], first, second]).flatten_from(2)
}

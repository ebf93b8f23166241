//! Llama's rotary position embedding (RoPE), and the kinds of RoPE scaling that extend its context.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use sintered::prelude::*;
use sintered::{GradContext, Result, custom_grad};

use crate::config::{COUNT, Config};
use crate::keys;

/// The angle by which each pair of features is rotated from one position to the next. It is `inv_freq` in
/// `transformers`.
pub(super) fn inverse_frequencies(config: &Config, head_width: usize, max_len: usize) -> Result<Vec<f32>> {
    // `transformers` 5 keeps the base with the scaling, under a new name.
    let has_old_name = config.section("rope_scaling")?.keys().next().is_some();
    let scaling = config.section(if has_old_name { "rope_scaling" } else { "rope_parameters" })?;
    scaling.check_keys(&keys::ROPE)?;
    [config, &scaling].iter().try_for_each(|part| part.allow_only("partial_rotary_factor", 1))?;
    let base: f64 = scaling.in_range("rope_theta", config.in_range("rope_theta", 1e4, 1.0..=1e12)?, 1.0..=1e12)?;
    // These are rounded exactly as in PyTorch, since a large position would magnify any difference.
    let plain =
        (0..head_width).step_by(2).map(|feature| (base as f32).powf(feature as f32 / head_width as f32).recip());

    let key = if scaling.value("rope_type").is_some() { "rope_type" } else { "type" };
    // Dynamic scaling changes nothing within the model's context length, beyond which this crate never goes.
    let kinds = [
        ("default", RopeScaling::None),
        ("dynamic", RopeScaling::None),
        ("linear", RopeScaling::Linear),
        ("llama3", RopeScaling::Llama3),
    ];
    let factor = || scaling.in_range("factor", 0.0, 1e-3..=1e6);
    Ok(match scaling.choice(key, Some("default"), &kinds)? {
        RopeScaling::None => plain.collect(),
        RopeScaling::Linear => factor().map(|factor| plain.map(|frequency| frequency / factor as f32).collect())?,
        RopeScaling::Llama3 => {
            let key = "original_max_position_embeddings";
            let holder = if config.value(key).is_some() { config } else { &scaling };
            let (factor, context) = (factor()?, holder.in_range(key, max_len, COUNT)?);
            let low_turns: f64 = scaling.in_range("low_freq_factor", 0.0, 1e-3..=1e6)?;
            let high_turns = scaling.in_range("high_freq_factor", 0.0, low_turns..=1e6)?;
            // A pair that made few full turns over the original context is slowed by `factor`. One that made many is
            // not, and those in between are interpolated.
            let stretch = |frequency: f32| {
                let turns = context as f64 * f64::from(frequency) / TAU;
                let unscaled_fraction =
                    if turns > high_turns { 1.0 } else { ((turns - low_turns) / (high_turns - low_turns)).max(0.0) };
                (f64::from(frequency) * (unscaled_fraction + (1.0 - unscaled_fraction) / factor)) as f32
            };
            plain.map(stretch).collect()
        }
    })
}

#[derive(Clone)]
enum RopeScaling {
    None,
    /// From Chen et al., "Extending Context Window of Large Language Models via Positional Interpolation" (2023).
    Linear,
    Llama3,
}

/// The rotations at the positions of one pass, which all layers share.
///
/// They are the two columns of `[[cos, -sin], [sin, cos]]` and then those of its inverse, each
/// `[batch, length, 1, 2, pairs]`.
pub(super) struct RotaryTables([Tensor; 4]);

impl RotaryTables {
    pub fn new(inverse_frequencies: &[f32], positions: &Tensor, dtype: DType) -> Self {
        let inverse_frequencies =
            Tensor::from_slice(inverse_frequencies, inverse_frequencies.len()).to(positions.device());
        let angles = positions.cast(DType::F32).unsqueeze(2).unsqueeze(3) * inverse_frequencies;
        let (cos, sin, minus_sin) = (&angles.cos(), &angles.sin(), &-angles.sin());
        let columns = [[cos, sin], [minus_sin, cos], [cos, minus_sin], [sin, cos]];
        Self(columns.map(|column| Tensor::stack(&column, 3).cast(dtype)))
    }

    /// Rotates each head of `[batch, length, features]`. Its derivative is the inverse rotation, which makes the
    /// backward pass one kernel too.
    pub fn apply(&self, x: &Tensor) -> Tensor {
        let [first, second, first_back, second_back] = &self.0;
        let back = |pass: &GradContext<'_>| vec![Some(rotate(pass.grad(0), pass.input(1), pass.input(2))), None, None];
        custom_grad("rotary", &[x, first_back, second_back], |x| vec![rotate(&x[0], first, second)], back).remove(0)
    }
}

/// In each head, feature `i` pairs with `i + pairs`.
fn rotate(x: &Tensor, first: &Tensor, second: &Tensor) -> Tensor {
    static ROTATE: LazyLock<Formula> = LazyLock::new(|| Formula::new("rotary", |[a, b, p, q]| [a * p + b * q]));
    let pairs = first.size(4);
    let halves = x.unflatten(2, [x.size(2) / (2 * pairs), 2, pairs]).split(1, 3);
    ROTATE.apply(&[&halves[0], &halves[1], first, second]).flatten_from(2)
}

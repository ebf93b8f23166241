//! Seeded choices that are the same on every platform.

use sintered::Generator;

/// One of the many unrelated generators of a seed. It is far cheaper to draw from than a [`Generator`].
pub(crate) fn fast_generator(seed: u64, number: u64) -> fastrand::Rng {
    fastrand::Rng::with_seed(Generator::new(seed).substream(number).next_u64())
}

/// Sintered's shuffle, with draws from `random`. They have 64 bits whatever the platform, so all give the same order.
pub(crate) fn shuffle<T>(random: &mut fastrand::Rng, items: &mut [T]) {
    Generator::shuffle_with(items, |last| random.u64(..=last as u64) as usize);
}

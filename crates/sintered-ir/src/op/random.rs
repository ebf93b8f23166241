//! Ops whose elements depend only on their position: counting, and counter-based random numbers.

use super::{Primitive, exactly};
use crate::{DType, Invalid, Layout, Spec, ensure};

/// The `i64` vector `0, 1, .., len - 1`. It has no input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Iota {
    /// The number of elements.
    pub len: usize,
}

impl Primitive for Iota {
    fn name(&self) -> &'static str {
        "iota"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [] = exactly(inputs)?;
        Ok(vec![Spec::contiguous(DType::I64, &[self.len])?])
    }
}

/// How the four 32-bit words of a Philox block become elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Distribution {
    /// Four `f32` in `[0, 1)`: the top 24 bits of each word, over 2²⁴.
    Uniform,
    /// Four standard normal `f32`, by the Box–Muller transform of each pair of words `a, b`: with `u` and `v` as
    /// `Uniform` makes them, `√(-2 log(1 - u))` times `cos 2πv` and then `sin 2πv`.
    Normal,
    /// Two `i64` with all bits random: each pair of words, the low one first.
    Bits,
}

impl Distribution {
    /// How many elements one block gives.
    pub fn per_block(self) -> usize {
        if self == Self::Bits { 2 } else { 4 }
    }
}

/// A contiguous tensor of random numbers from Philox 4x32-10.
///
/// The one input is `[seed, counter]` as `i64`. Element `i` comes from the block whose key is the seed and whose low 64
/// counter bits are `counter + skip + i / per_block`, wrapping; the high 64 are zero. So no element depends on how the
/// work is split, or on the device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Random {
    /// What is drawn.
    pub distribution: Distribution,
    /// The shape of the result.
    pub shape: crate::Dims,
    /// Blocks to pass over, so that the draws of one trace share one input.
    pub skip: u64,
}

impl Random {
    /// How many blocks the op uses.
    pub fn blocks(&self) -> u64 {
        let count = self.shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        count.div_ceil(self.distribution.per_block()) as u64
    }
}

impl Primitive for Random {
    fn name(&self) -> &'static str {
        "random"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [key] = exactly(inputs)?;
        ensure!(*key == Spec::contiguous(DType::I64, &[2])?, "the key must be i64[2], not {key}");
        let dtype = if self.distribution == Distribution::Bits { DType::I64 } else { DType::F32 };
        Ok(vec![Spec::new(dtype, Layout::contiguous(&self.shape)?)])
    }
}

/// One block of Philox 4x32-10, for this key and 128-bit counter (low half first).
#[inline(always)]
pub fn philox(key: u64, counter: [u64; 2]) -> [u32; 4] {
    let mut key = [key as u32, (key >> 32) as u32];
    let mut words = [counter[0] as u32, (counter[0] >> 32) as u32, counter[1] as u32, (counter[1] >> 32) as u32];
    for _ in 0..10 {
        let (a, b) = (u64::from(words[0]) * 0xD251_1F53, u64::from(words[2]) * 0xCD9E_8D57);
        words = [(b >> 32) as u32 ^ words[1] ^ key[0], b as u32, (a >> 32) as u32 ^ words[3] ^ key[1], a as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    words
}

#[cfg(test)]
mod tests {
    /// The known answers published with Random123.
    #[test]
    fn philox_gives_the_published_blocks() {
        assert_eq!(super::philox(0, [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(super::philox(u64::MAX, [u64::MAX; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }
}

//! Lists the positions of a mask's true elements. Each thread counts those of a part, and then writes them after those
//! of the parts before.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::Nonzero;
use sintered_ir::{Fault, Spec};

use super::set_bits;
use crate::kernel::{Inputs, Kernel, Outputs, Selection, accept};
use crate::partition::{AxisSplit, for_each_range, for_each_slice, tasks_to_fill_threads};
use crate::pool::Disjoint;

/// What reading an element and writing an index cost, in multiply-adds.
const ELEMENT_COST: f64 = 6.0;
const INDEX_COST: f64 = 100.0;
const MAX_PARTS: usize = 64;

struct NonzeroKernel {
    /// Each axis but the first, from the last: its size, and `⌈2⁶⁴ / size⌉`. Multiplying by that divides a 32-bit number
    /// exactly (Lemire, Kaser and Kurz, 2019, "Faster Remainder by Direct Computation").
    divisors: Vec<(u64, u128)>,
    fill: i64,
}

pub(crate) fn select<'a>(op: &'a Nonzero, mask: &'a Spec) -> Selection<'a> {
    NoKernel::unless(u32::try_from(mask.numel()).is_ok(), "the CPU kernel takes fewer than 2³² elements")?;
    accept(move || {
        let divisor = |&size: &usize| (size as u64, (1u128 << 64).div_ceil(size.max(1) as u128));
        Box::new(NonzeroKernel { divisors: mask.shape().iter().skip(1).rev().map(divisor).collect(), fill: op.fill })
    })
}

/// A bit for each of up to 64 bytes that are 0 or 1.
#[inline(always)]
fn as_bits(bytes: &[u8]) -> u64 {
    /// Multiplying by this moves the lowest bit of each byte into the highest byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let (words, rest) = bytes.as_chunks::<8>();
    let rest = rest.iter().rfold(0, |bits, &byte| bits << 1 | u64::from(byte));
    words.iter().rfold(rest, |bits, &word| bits << 8 | u64::from_le_bytes(word).wrapping_mul(GATHER) >> 56)
}

impl NonzeroKernel {
    /// Writes the positions of as many as fit. `mask` starts at the element `first`.
    fn write(&self, mask: &[u8], first: usize, out: &mut [i64]) {
        let mut positions = out.chunks_exact_mut(self.divisors.len() + 1);
        for (start, group) in (first..).step_by(64).zip(mask.chunks(64)) {
            for (at, position) in set_bits(as_bits(group)).zip(&mut positions) {
                let mut rest = (start + at) as u64;
                for (index, &(size, reciprocal)) in position.iter_mut().rev().zip(&self.divisors) {
                    let quotient = ((u128::from(rest) * reciprocal) >> 64) as u64;
                    (*index, rest) = ((rest - quotient * size) as i64, quotient);
                }
                position[0] = rest as i64;
            }
        }
    }
}

impl Kernel for NonzeroKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (mask, out) = (inputs.get::<u8>(0), outputs.take::<i64>(0));
        let work = ELEMENT_COST * mask.len() as f64 + INDEX_COST * out.len() as f64;
        let parts = AxisSplit::by_count(mask.len(), tasks_to_fill_threads(work).min(MAX_PARTS), 64);
        // Where each part's positions start in `out`, and where the last one's end.
        let mut bounds = [0; MAX_PARTS + 1];
        for_each_slice(&mut bounds[1..=parts.count], 1, work, &|first, counts| {
            for (part, count) in (first..).zip(counts) {
                *count = sintered_ir::op::count_true(&mask[parts.piece(part)]);
            }
        });
        for part in 1..=parts.count {
            bounds[part] = out.len().min(bounds[part - 1] + bounds[part] * (self.divisors.len() + 1));
        }
        let (found, padding) = out.split_at_mut(bounds[parts.count]);
        padding.fill(self.fill);
        let found = Disjoint::new(found);
        for_each_range(parts.count, work, &|indices| {
            for part in indices {
                // SAFETY: the bounds never fall, so the parts' ranges do not overlap.
                let out = unsafe { found.slice(bounds[part]..bounds[part + 1]) };
                self.write(&mask[parts.piece(part)], parts.piece(part).start, out);
            }
        });
        Ok(())
    }
}

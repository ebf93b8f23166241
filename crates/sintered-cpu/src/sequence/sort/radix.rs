//! A stable sort of keys, by a least-significant-digit radix sort (Knuth, "The Art of Computer Programming", section 5.2.5).
//!
//! Each key is packed into one word, above its position. Only the bits in which the keys can differ are sorted, so
//! small integers and 16-bit floats take one or two passes. Of a 64-bit key only the highest bits are packed, and the
//! few keys that agree in those are put in order afterwards.

use std::ops::Range;

use crate::partition::{AxisSplit, for_each_slice, tasks_to_fill_threads};
use crate::pool::Disjoint;
use crate::scratch::ThreadScratch;
use crate::sequence::keys::{Key, extremes};
use crate::sequence::vectorised;
use crate::simd::Isa;

/// The most bits of a key that are packed.
const PACKED_BITS: u32 = 32;
/// The counters of a digit of this many bits fit in the first-level cache.
const MAX_DIGIT_BITS: u32 = 11;
/// With fewer keys than this for each pass, the standard library's quicksort is faster.
const MIN_KEYS_PER_PASS: usize = 64;

/// The positions of the keys in rising order. `buffer` has two words for each, and `work` decides whether threads help.
pub(super) fn stable_order<'a, K: Key>(isa: Isa, keys: &[K], buffer: &'a mut [u64], work: f64) -> &'a mut [u64] {
    let len = keys.len();
    let (mut words, mut spare) = buffer[..2 * len].split_at_mut(len);
    let range = vectorised!(isa, extremes(keys));
    let least: i64 = range.start.into();
    let (key_bits, position_bits) = (bits_in(least.abs_diff(range.end.into())), bits_in(len as u64));
    let packed_bits = key_bits.min(PACKED_BITS).min(u64::BITS - position_bits);
    for_each_slice(words, 1, work, &|first, words| {
        vectorised!(isa, pack(&keys[first..], first, least, key_bits - packed_bits, position_bits, words));
    });

    let passes = packed_bits.div_ceil((position_bits - 1).clamp(8, MAX_DIGIT_BITS));
    if len < MIN_KEYS_PER_PASS * passes as usize {
        words.sort_unstable();
    } else {
        let bit = |pass: u32| position_bits + packed_bits * pass / passes;
        for pass in 0..passes {
            distribute(words, spare, bit(pass)..bit(pass + 1), work);
            (words, spare) = (spare, words);
        }
    }

    let position = |word: u64| word & ((1 << position_bits) - 1);
    if packed_bits < key_bits {
        for tied in words.chunk_by_mut(|a, b| (a ^ b) >> position_bits == 0).filter(|tied| tied.len() > 1) {
            tied.sort_unstable_by_key(|&word| (keys[position(word) as usize], word));
        }
    }
    for_each_slice(words, 1, work, &|_, words| words.iter_mut().for_each(|word| *word = position(*word)));
    words
}

fn bits_in(number: u64) -> u32 {
    u64::BITS - number.leading_zeros()
}

#[inline(always)]
fn pack<K: Key>(keys: &[K], first: usize, least: i64, dropped_bits: u32, position_bits: u32, words: &mut [u64]) {
    for (at, (word, &key)) in words.iter_mut().zip(keys).enumerate() {
        let above_least = key.into().wrapping_sub(least).cast_unsigned();
        *word = above_least >> dropped_bits << position_bits | (first + at) as u64;
    }
}

/// One pass: a counting sort of `from` into `to` by these bits. Each thread counts a part and then moves it.
fn distribute(from: &[u64], to: &mut [u64], bits: Range<u32>, work: f64) {
    let (parts, values) = (AxisSplit::by_count(from.len(), tasks_to_fill_threads(work), 1), 1usize << bits.len());
    let (shift, mask) = (bits.start, values - 1);
    let mut counters = ThreadScratch::new::<usize>(parts.count * values);
    let counters = counters.slice::<usize>(parts.count * values);
    for_each_slice(counters, values, work, &|first, counters| {
        let (shift, mask) = (shift, mask);
        for (part, counts) in (first..).zip(counters.chunks_mut(values)) {
            counts.fill(0);
            from[parts.piece(part)].iter().for_each(|word| counts[(word >> shift) as usize & mask] += 1);
        }
    });

    // Each count becomes the place at which its words start.
    let mut next = 0;
    let mut start_here = |counter: &mut usize| next += std::mem::replace(counter, next);
    if parts.count == 1 {
        counters.iter_mut().for_each(start_here);
    } else {
        (0..values).for_each(|value| counters[value..].iter_mut().step_by(values).for_each(&mut start_here));
    }

    assert!(to.len() == from.len());
    let to = Disjoint::new(to);
    for_each_slice(counters, values, work, &|first, counters| {
        let (to, shift, mask) = (to.as_ptr(), shift, mask);
        for (part, places) in (first..).zip(counters.chunks_mut(values)) {
            for &word in &from[parts.piece(part)] {
                let place = &mut places[(word >> shift) as usize & mask];
                // SAFETY: the counts of these very words divide `to` into a range for each digit of each part.
                unsafe { to.add(*place).write(word) };
                *place += 1;
            }
        }
    });
}

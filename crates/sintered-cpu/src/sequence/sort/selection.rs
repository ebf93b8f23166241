//! Finds keys of given ranks without sorting their row.

use super::Ranks;
use crate::sequence::keys::{GROUP, Key, extremes, least, passing, position_of};
use crate::sequence::{set_bits, vectorised};
use crate::simd::{Isa, MAX_LANES};

/// Moves some keys to the front, in order, among which are the least `keep`, and counts them. Their positions, from
/// `first` on, go into `positions`.
///
/// The row is dealt into `2 · keep` groups. At least `keep` keys are no greater than the median of the groups' minima,
/// and in a random or a sorted row few more than that are.
pub(super) fn keep_least<K: Key>(isa: Isa, keys: &mut [K], keep: usize, first: usize, positions: &mut [i64]) -> usize {
    let groups = (2 * keep).next_multiple_of(MAX_LANES).max(GROUP).min(keys.len());
    let minima = &mut bytemuck::cast_slice_mut::<i64, K>(positions)[..groups];
    vectorised!(isa, find_minima(keys, minima));
    let bound = if keep <= groups { *minima.select_nth_unstable(keep - 1).1 } else { K::MAX };
    vectorised!(isa, keep_up_to(keys, bound, keep, first, positions))
}

#[inline(always)]
fn find_minima<K: Key>(keys: &[K], minima: &mut [K]) {
    minima.fill(K::MAX);
    for round in keys.chunks(minima.len()) {
        minima.iter_mut().zip(round).for_each(|(minimum, &key)| *minimum = key.min(*minimum));
    }
}

/// Once `keep` keys are kept, a later one that equals the bound can no longer be among the least.
#[inline(always)]
fn keep_up_to<K: Key>(keys: &mut [K], bound: K, keep: usize, first: usize, positions: &mut [i64]) -> usize {
    let mut kept = 0;
    for start in (0..keys.len()).step_by(GROUP) {
        let group = &keys[start..keys.len().min(start + GROUP)];
        let passed = if kept < keep { passing(group, |key| key <= bound) } else { passing(group, |key| key < bound) };
        for at in set_bits(passed) {
            (keys[kept], positions[kept]) = (keys[start + at], (first + start + at) as i64);
            kept += 1;
        }
    }
    kept
}

/// The positions of the wanted ranks. Quickselect on a copy finds each key, and a search finds where it was.
pub(super) fn order_statistics<K: Key>(isa: Isa, keys: &[K], ranks: &Ranks, copy: &mut [K], out: &mut [i64]) {
    if ranks.nan_wins && vectorised!(isa, extremes(keys)).end == K::MAX {
        return out.fill(keys.iter().rposition(|&key| key == K::MAX).unwrap_or(0) as i64);
    }
    copy.copy_from_slice(keys);
    let (_, &mut mut wanted, _) = copy.select_nth_unstable(ranks.wanted.start);
    for (rank, out) in ranks.wanted.clone().zip(out) {
        if rank > ranks.wanted.start {
            let rest = &mut copy[rank..];
            wanted = vectorised!(isa, least(rest));
            rest.swap(0, position_of(rest, wanted, 0));
        }
        *out = vectorised!(isa, {
            let equal_before = copy[..rank].iter().filter(|&&key| key == wanted).count();
            position_of(keys, wanted, equal_before) as i64
        });
    }
}

//! Sorts short rows by comparison counting (Knuth, "The Art of Computer Programming", section 5.2): an element's rank is
//! the number of those that come before it. Each lane of a vector has a row of its own, so nothing branches.

use super::Ranks;
use crate::scratch::ThreadScratch;
use crate::sequence::keys::{Key, KeyReader};
use crate::sequence::vectorised;
use crate::simd::Isa;

/// The rows that are ranked together.
pub(super) const ROWS: usize = 16;
/// No longer row is ranked this way.
const MAX_LEN: usize = 128;

/// Counting costs each element a comparison for each other one. On Zen 5, a sort costs it about as much as 8 vector
/// comparisons, and a filter 4.
pub(super) fn is_faster<K>(isa: Isa, rows: usize, len: usize, is_filtered: bool) -> bool {
    let vectors = (ROWS * size_of::<K>()).div_ceil(isa.lanes() * size_of::<f32>());
    len <= MAX_LEN && len * vectors <= rows.min(ROWS) * if is_filtered { 4 } else { 8 }
}

/// Fills `out` for the rows of `x` from `first_row` on.
pub(super) fn rank_rows<K: Key>(reader: &KeyReader<K>, x: &[u8], first_row: usize, ranks: &Ranks, out: &mut [i64]) {
    let (len, keep) = (ranks.len, ranks.wanted.len());
    let mut scratch = ThreadScratch::new::<[K; ROWS]>(3 * len);
    let (keys, rest) = scratch.slice::<[K; ROWS]>(3 * len).split_at_mut(len);
    let (keys, (columns, counts)) = (keys.as_flattened_mut(), rest.split_at_mut(len));
    for (block, out) in out.chunks_mut(ROWS * keep).enumerate() {
        let keys = &mut keys[..out.len() / keep * len];
        reader.read(x, (first_row + block * ROWS) * len, 1, keys);
        for (row, lane) in keys.chunks_exact(len).zip(0..ROWS) {
            columns.iter_mut().zip(row).for_each(|(column, &key)| column[lane] = key);
        }
        vectorised!(reader.isa, count_earlier(columns, counts));

        let mut order = [0u8; MAX_LEN];
        for (out, lane) in out.chunks_exact_mut(keep).zip(0..ROWS) {
            for (position, count) in counts.iter().enumerate() {
                order[count[lane].into() as usize % MAX_LEN] = position as u8;
            }
            let last = order[len - 1];
            if ranks.nan_wins && columns[usize::from(last)][lane] == K::MAX {
                order.fill(last);
            }
            out.iter_mut().zip(&order[ranks.wanted.start..]).for_each(|(out, &position)| *out = position.into());
        }
    }
}

/// For each key, how many of its lane are less, or are equal and come earlier.
#[inline(always)]
fn count_earlier<K: Key>(columns: &[[K; ROWS]], counts: &mut [[K; ROWS]]) {
    for (position, (&own, count)) in columns.iter().zip(counts).enumerate() {
        let mut sum = [K::from(0); ROWS];
        for other in &columns[..position] {
            // Hiding the address keeps the compiler from vectorising across the columns, with gathers.
            let other = std::hint::black_box(other);
            (0..ROWS).for_each(|lane| sum[lane] = sum[lane].plus(other[lane] <= own[lane]));
        }
        for other in &columns[position + 1..] {
            let other = std::hint::black_box(other);
            (0..ROWS).for_each(|lane| sum[lane] = sum[lane].plus(other[lane] < own[lane]));
        }
        *count = sum;
    }
}

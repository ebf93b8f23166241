//! Sorts that are compiled only once. The standard library compiles a whole sort for each place that calls it, which
//! would be a tenth of this crate's build.

use std::cmp::Ordering;
use std::collections::BTreeMap;

/// Collects `entries` into a map. `BTreeMap`'s own `collect` sorts them first, and so is not used.
pub fn by_name<K: Ord, V>(entries: impl IntoIterator<Item = (K, V)>) -> BTreeMap<K, V> {
    let mut map = BTreeMap::new();
    map.extend(entries);
    map
}

/// A stable sort, like [`slice::sort_by`], for where speed matters little.
pub fn sort_by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let mut destinations = sorted_positions(items.len(), &|a, b| compare(&items[a], &items[b]));
    for at in 0..items.len() {
        while destinations[at] != at {
            let to = destinations[at];
            items.swap(at, to);
            destinations.swap(at, to);
        }
    }
}

/// As [`slice::sort_by_key`].
pub fn sort_by_key<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    sort_by(items, |a, b| key(a).cmp(&key(b)));
}

/// Sorts pairs of a key and a position, without allocating. Pairs with equal keys are ordered by position.
pub(crate) fn sort_keyed(pairs: &mut [(u64, usize)]) {
    pairs.sort_unstable();
}

/// The position that each of `len` items has after a stable sort.
fn sorted_positions(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> sintered_ir::Dims {
    let mut order: Vec<usize> = (0..len).collect();
    order.sort_unstable_by(|&a, &b| compare(a, b).then(a.cmp(&b)));
    sintered_ir::inverse(&order)
}

#[cfg(test)]
mod tests {
    #[test]
    fn sorting_is_stable_like_the_standard_one() {
        let mut rng = fastrand::Rng::with_seed(0);
        for len in 0..60 {
            let mut ours: Vec<_> = (0..len).map(|at| (rng.u8(..9), at)).collect();
            let mut standard = ours.clone();
            super::sort_by_key(&mut ours, |item| item.0);
            standard.sort_by_key(|item| item.0);
            assert_eq!(ours, standard);
        }
    }
}

//! Reduces an array to one `f64` in independent chains, which the compiler makes vectors of. The order of the terms
//! depends only on their number.

/// From this length on, there are enough chains to fill a few vectors.
const LONG_ROW: usize = 128;

/// Combines the `term` of each value.
#[inline(always)]
pub(crate) fn fold<T: Copy>(
    values: &[T],
    identity: f64,
    term: impl Fn(T) -> f64,
    combine: impl Fn(f64, f64) -> f64,
) -> f64 {
    if values.len() < LONG_ROW {
        fold_in_chains::<T, 4>(values, identity, term, combine)
    } else {
        fold_in_chains::<T, 32>(values, identity, term, combine)
    }
}

#[inline(always)]
fn fold_in_chains<T: Copy, const N: usize>(
    values: &[T],
    identity: f64,
    term: impl Fn(T) -> f64,
    combine: impl Fn(f64, f64) -> f64,
) -> f64 {
    let (groups, rest) = values.as_chunks::<N>();
    let mut chains = [identity; N];
    for group in groups {
        for chain in 0..N {
            chains[chain] = combine(chains[chain], term(group[chain]));
        }
    }
    // Seeing how the chains end, the compiler would give the loop above vectors of only four.
    let chains = if N > 4 { std::hint::black_box(chains) } else { chains };
    let mut four = [identity; 4];
    for group in chains.as_chunks::<4>().0 {
        for chain in 0..4 {
            four[chain] = combine(four[chain], group[chain]);
        }
    }
    let of_rest = rest.iter().fold(identity, |total, &x| combine(total, term(x)));
    combine(combine(combine(four[0], four[2]), combine(four[1], four[3])), of_rest)
}

/// The largest value that is not NaN.
#[inline(always)]
pub(crate) fn largest_number<T: Copy + Into<f64>>(values: &[T]) -> f64 {
    fold(values, f64::NEG_INFINITY, T::into, |a, b| if b > a { b } else { a })
}

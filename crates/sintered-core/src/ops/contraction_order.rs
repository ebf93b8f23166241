//! Chooses the order in which `einsum` multiplies its operands, by the number of multiply-adds.
//!
//! With a few operands it tries every order. With more, it is greedy until few are left, as in Smith and Gray (2018),
//! "opt_einsum: A Python package for optimizing contraction order for einsum-like expressions".

/// A bit for each label.
pub(super) type Labels = u128;

/// With five operands there are 180 orders.
const EXHAUSTIVE: usize = 5;

/// The labels that the result has, and the size of each label.
pub(super) struct Contraction<'a> {
    pub result: Labels,
    pub sizes: &'a [f64],
}

/// Every pair of positions below `count`, starting with `(0, 1)`.
fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (1..count).flat_map(|second| (0..second).map(move |first| (first, second)))
}

impl Contraction<'_> {
    /// The positions of the two factors to multiply next, of which there must be two at least. Their product takes the
    /// place of the first. Among equals, the leftmost pair wins.
    pub fn next_pair(&self, factors: &[Labels]) -> (usize, usize) {
        let cost = |pair: (usize, usize)| {
            if factors.len() <= EXHAUSTIVE {
                return self.cost_from(factors, pair);
            }
            // How much the product adds to the memory in use.
            self.size(self.multiplied(factors, pair).1[pair.0])
                - self.size(factors[pair.0])
                - self.size(factors[pair.1])
        };
        let cheapest = pairs(factors.len()).map(|pair| (cost(pair), pair)).min_by(|a, b| a.0.total_cmp(&b.0));
        cheapest.map_or((0, 1), |(_, pair)| pair)
    }

    fn size(&self, labels: Labels) -> f64 {
        self.sizes.iter().enumerate().filter(|(label, _)| labels >> label & 1 == 1).map(|(_, size)| size).product()
    }

    /// The multiply-adds of this pair, and the factors that are left.
    fn multiplied(&self, factors: &[Labels], (first, second): (usize, usize)) -> (f64, Vec<Labels>) {
        let mut rest = factors.to_vec();
        let (b, a) = (rest.remove(second), std::mem::take(&mut rest[first]));
        let needed = rest.iter().fold(self.result, |needed, labels| needed | labels);
        rest[first] = (a | b) & needed;
        // A label that only one of them has, and nothing needs, is summed beforehand.
        (self.size(rest[first] | a & b), rest)
    }

    /// The least cost of the orders that start with this pair.
    fn cost_from(&self, factors: &[Labels], pair: (usize, usize)) -> f64 {
        let (cost, rest) = self.multiplied(factors, pair);
        cost + pairs(rest.len()).map(|next| self.cost_from(&rest, next)).reduce(f64::min).unwrap_or(0.0)
    }
}

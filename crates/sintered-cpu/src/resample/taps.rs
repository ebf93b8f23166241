//! One axis of a resampling as a sparse matrix, in compressed rows: for each entry of the result, the entries of the
//! input that make it.

use sintered_ir::op::{ResampledAxis, Tap};

pub(super) struct Taps {
    /// Where each entry's taps start, and where the last one's end.
    starts: Vec<usize>,
    taps: Vec<Tap>,
    /// The size of the axis in the input.
    pub sources: usize,
}

impl Taps {
    pub fn of(axis: &ResampledAxis, transposed: bool) -> Self {
        let forward = Self::from_fn(axis.old, axis.new, &|at, taps| taps.extend(axis.taps(at)));
        if transposed { forward.transposed() } else { forward }
    }

    /// Places `old` entries at `start` among `new`. The others have no taps.
    pub fn embedding(old: usize, start: usize, new: usize) -> Self {
        let tap = |at: usize| (start..start + old).contains(&at).then(|| Tap { source: at - start, weight: 1.0 });
        Self::from_fn(old, new, &|at, taps| taps.extend(tap(at)))
    }

    fn from_fn(sources: usize, len: usize, push_taps: &dyn Fn(usize, &mut Vec<Tap>)) -> Self {
        let (mut starts, mut taps) = (vec![0], Vec::with_capacity(len));
        for at in 0..len {
            push_taps(at, &mut taps);
            starts.push(taps.len());
        }
        Self { starts, taps, sources }
    }

    /// By a counting sort, so each entry's taps stay in order.
    fn transposed(&self) -> Self {
        let mut starts = vec![0; self.sources + 1];
        self.taps.iter().for_each(|tap| starts[tap.source + 1] += 1);
        crate::sparse::counts_to_starts(&mut starts);
        let mut taps = self.taps.clone();
        for at in 0..self.len() {
            for &Tap { source, weight } in self.at(at) {
                taps[starts[source + 1]] = Tap { source: at, weight };
                starts[source + 1] += 1;
            }
        }
        Self { starts, taps, sources: self.len() }
    }

    /// The same map on single elements, where each entry is a block of `block` of them.
    pub fn for_each_element(&self, block: usize) -> Self {
        Self::from_fn(self.sources * block, self.len() * block, &|at, taps| {
            taps.extend(self.at(at / block).iter().map(|tap| Tap { source: tap.source * block + at % block, ..*tap }));
        })
    }

    /// The size of the axis in the result.
    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// How many taps an entry has on average.
    pub fn mean_count(&self) -> f64 {
        self.taps.len() as f64 / self.len() as f64
    }

    #[inline(always)]
    pub fn at(&self, entry: usize) -> &[Tap] {
        &self.taps[self.starts[entry]..self.starts[entry + 1]]
    }
}

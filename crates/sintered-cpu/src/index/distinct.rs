//! Finds the distinct ids of a list without sorting: each sets its bit in a bitmap, and its rank among the set bits is
//! its slot.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{DistinctIds, DistinctIdsOutputs};
use sintered_ir::{Fault, Spec};

use crate::kernel::{Inputs, Kernel, Outputs, Selection, accept};
use crate::scratch::Workspace;

const WORD_BITS: usize = u64::BITS as usize;
/// Sorting an id takes about as long as clearing and counting this many words of the bitmap.
const MAX_WORDS_PER_ID: usize = 32;
/// And the kernels that the sort needs take as long to start as this many.
const MAX_SPARE_WORDS: usize = 4096;

struct Bitmap {
    limit: usize,
}

pub(crate) fn select<'a>(op: &'a DistinctIds, ids: &Spec) -> Selection<'a> {
    let most_words = ids.numel().saturating_mul(MAX_WORDS_PER_ID).saturating_add(MAX_SPARE_WORDS);
    NoKernel::unless(op.limit / WORD_BITS <= most_words, "so few ids of so many are quicker to sort")?;
    accept(|| Box::new(Bitmap { limit: op.limit }))
}

impl Kernel for Bitmap {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let (ids, DistinctIdsOutputs { distinct, slots }) = (inputs.get::<i64>(0), DistinctIdsOutputs::of(outputs));
        let (distinct, slots) = (distinct.take::<i64>(), slots.take::<i64>());
        // As unsigned, a negative id is too large.
        let place =
            |id: i64| ((id as u64) < self.limit as u64).then_some((id as usize / WORD_BITS, id as usize % WORD_BITS));

        // Beside each word of the bitmap is the number of bits that are set before it.
        let mut words = Workspace::new::<[u64; 2]>(self.limit.div_ceil(WORD_BITS))?;
        let words = words.slice::<[u64; 2]>();
        words.fill([0; 2]);
        ids.iter().filter_map(|&id| place(id)).for_each(|(word, bit)| words[word][0] |= 1 << bit);
        let mut count = 0;
        for (word, [bits, earlier]) in words.iter_mut().enumerate() {
            let mut rest = *bits;
            *earlier = count as u64;
            while rest != 0 {
                distinct[count] = (word * WORD_BITS) as i64 + i64::from(rest.trailing_zeros());
                (count, rest) = (count + 1, rest & (rest - 1));
            }
        }
        distinct[count..].fill(-1);
        for (slot, &id) in slots.iter_mut().zip(ids) {
            *slot = place(id).map_or(-1, |(word, bit)| {
                let [bits, earlier] = words[word];
                earlier as i64 + i64::from((bits & ((1 << bit) - 1)).count_ones())
            });
        }
        Ok(())
    }
}

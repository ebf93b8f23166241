//! Runs the chunks of a product on the thread pool, and adds up partial results where the summed axis was cut
//! (split-K).
//!
//! Tasks that have different rows or columns write different elements, and need nothing more. Tasks that have different
//! pieces of `k` would add to the same elements, in whatever order their threads came. So each piece of `k` gets a
//! partial result of its own, and a second job adds those in a fixed order:
//!
//! ```text
//! k in one piece:     chunks ──> result ──> epilogue
//!
//! k in three pieces:  chunks ──> partial 0 ─┐
//!                            ──> partial 1 ─┼─ added in order ──> result ──> epilogue
//!                            ──> partial 2 ─┘
//! ```

use sintered_ir::Fault;

use super::epilogue_feed::{ELEMENTS_PER_CALL, EpilogueFeed};
use crate::partition::{chunks_for, subranges, tasks_of_chunk};
use crate::pool::{self, Disjoint};
use crate::product::Epilogue;
use crate::scratch::Workspace;

/// What adding one element of a partial result costs, in multiply-adds.
const ADDITION_COST: f64 = 8.0;

/// The work of one chunk. It is given the chunk's number, the partial results one after another, and the feed for the
/// rectangles that it finishes.
type FillChunk<'a> = &'a (dyn Fn(usize, &Disjoint<'_, f32>, &mut EpilogueFeed<'_>) + Sync);

/// A row-major result of `rows` by `width` elements, which is the sum of `partials` partial results of that size. If
/// there is just one, it is the result itself, and nothing is copied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SplitK {
    pub partials: usize,
    pub rows: usize,
    pub width: usize,
}

impl SplitK {
    /// The elements of the result, and of each partial one.
    pub fn len(self) -> usize {
        self.rows * self.width
    }

    /// How many slots the epilogue needs (see [`crate::product::FinishedBlock::slot`]): one for each chunk of the job
    /// that finishes the result. That is the `chunks` that multiply or, with several partial results, those that add.
    pub fn slots(self, chunks: usize) -> usize {
        if self.partials == 1 { chunks } else { self.adding_chunks() }
    }

    fn adding_chunks(self) -> usize {
        chunks_for(ADDITION_COST * (self.partials * self.len()) as f64).min(self.rows)
    }

    /// Calls `fill` for each of `chunks`, which must between them write every element of every partial result.
    pub fn run(
        self,
        chunks: usize,
        result: &mut [f32],
        epilogue: Option<Epilogue<'_>>,
        fill: FillChunk<'_>,
    ) -> Result<(), Fault> {
        assert_eq!(result.len(), self.len());
        if self.partials == 1 {
            self.run_job(chunks, result, epilogue, fill);
            return Ok(());
        }
        let mut workspace = Workspace::new::<f32>(self.partials * self.len())?;
        let partials = workspace.slice::<f32>();
        // The epilogue must see only whole sums, so it waits for the second job.
        self.run_job(chunks, partials, None, fill);
        self.add_partials(partials, result, epilogue);
        Ok(())
    }

    fn run_job(self, chunks: usize, to: &mut [f32], epilogue: Option<Epilogue<'_>>, fill: FillChunk<'_>) {
        let to = Disjoint::new(to);
        pool::run(chunks, |chunk| {
            let mut feed = EpilogueFeed::new(epilogue, chunk, &to, self.width);
            fill(chunk, &to, &mut feed);
            feed.flush();
        });
    }

    /// Each chunk has its own rows, and adds a few at a time so that the epilogue finds them in cache.
    fn add_partials(self, partials: &[f32], result: &mut [f32], epilogue: Option<Epilogue<'_>>) {
        let chunks = self.adding_chunks();
        let rows_at_a_time = ELEMENTS_PER_CALL.div_ceil(self.width);
        self.run_job(chunks, result, epilogue, &|chunk, result, feed| {
            for rows in subranges(tasks_of_chunk(self.rows, chunks, chunk), rows_at_a_time) {
                let elements = rows.start * self.width..rows.end * self.width;
                // SAFETY: the chunks have different rows.
                let sums = unsafe { result.slice(elements.clone()) };
                sums.copy_from_slice(&partials[elements.clone()]);
                for partial in partials.chunks_exact(self.len()).skip(1) {
                    sums.iter_mut().zip(&partial[elements.clone()]).for_each(|(sum, term)| *sum += term);
                }
                feed.push(rows, 0..self.width);
            }
        });
    }
}

//! Walks the elements of a gather or a scatter, with any strides, and shares them among the threads by cutting one axis.
//!
//! Where the index is the same along a contiguous innermost axis, whole rows are moved. Otherwise each element follows
//! its own index. Either way, those that land on one place do so in their logical order.

use smallvec::SmallVec;

use super::combiner::{Arrays, BATCH, BLOCK, Combiner, IndexedLoop, Offsets, Plane};
use super::row_cost;
use crate::partition::{chunks_for, for_each_range, subranges, tasks_to_fill_threads};

/// What it costs to move one element by an index of its own, in multiply-adds.
const INDEXED_ELEMENT_COST: f64 = 60.0;
/// An innermost loop with fewer steps changes places with the next, for so many steps of that at a time.
const SHORT_LOOP: usize = 8;
const SWAPPED_STEPS: usize = 128;
const SINGLE: IndexedLoop = IndexedLoop { size: 1, steps: Offsets { to: 0, from: 0 }, index_step: 0 };

type Loops = SmallVec<[IndexedLoop; 8]>;

pub(super) struct Transfer {
    /// Outermost first. There are two at least.
    loops: Loops,
    /// How far an index of 1 moves an element.
    strides: Offsets,
    /// The loop that the threads share, and how many of its steps are one task.
    cut: (usize, usize),
    work: f64,
}

impl Transfer {
    /// From loops listed outermost first. Neighbours that all three arrays cross evenly become one.
    pub fn new(axes: impl Iterator<Item = IndexedLoop>, strides: Offsets, element_bytes: usize) -> Self {
        let mut loops = Loops::new();
        for inner in axes.filter(|axis| axis.size != 1) {
            let whole = (Offsets::default().moved(inner.steps, inner.size), inner.index_step * inner.size);
            match loops.last_mut() {
                Some(outer) if (outer.steps, outer.index_step) == whole => {
                    *outer = IndexedLoop { size: outer.size * inner.size, ..inner };
                }
                _ => loops.push(inner),
            }
        }
        while loops.len() < 2 {
            loops.insert(0, SINGLE);
        }
        let elements = loops.iter().map(|axis| axis.size as f64).product::<f64>();
        let mut transfer = Self { loops, strides, cut: (0, 1), work: INDEXED_ELEMENT_COST * elements };
        if let Some(len) = transfer.row_len() {
            transfer.work = elements / len.max(1) as f64 * row_cost(len * element_bytes);
        }
        transfer.cut = transfer.choose_cut();
        transfer
    }

    /// The length of the rows, if whole ones are moved.
    fn row_len(&self) -> Option<usize> {
        let line = self.loops[self.loops.len() - 1];
        (line.index_step == 0 && line.steps == Offsets { to: 1, from: 1 }).then_some(line.size)
    }

    /// If this is just a list of rows: the loop over them, and their length. Single elements count as rows.
    pub fn as_row_list(&self) -> Option<(IndexedLoop, usize)> {
        match (&self.loops[..], self.row_len()) {
            (&[rows, _], Some(len)) => Some((rows, len)),
            (&[outer, elements], None) if outer.size == 1 => Some((elements, 1)),
            _ => None,
        }
    }

    /// The outermost loop that has a task for each chunk, or else the one with most tasks. Along a loop that does not
    /// step through the result, any two elements may land on one place, so that is a single task.
    fn choose_cut(&self) -> (usize, usize) {
        let (wanted, threads) = (chunks_for(self.work), tasks_to_fill_threads(self.work));
        let is_inside_collisions =
            |position: usize| self.loops[..position].iter().any(|axis| axis.size > 1 && axis.steps.to == 0);
        let task_len = |position: usize| match self.loops[position] {
            IndexedLoop { size, steps: Offsets { to: 0, .. }, .. } => size.max(1),
            // No two threads write one cache line. Inside the indexed axis, each task also reads the index again.
            IndexedLoop { size, steps, .. } => {
                let least = if is_inside_collisions(position) { size.div_ceil(threads) } else { 1 };
                least.max(1).next_multiple_of(BLOCK.div_ceil(steps.to))
            }
        };
        let tasks = |position: usize| self.loops[position].size.div_ceil(task_len(position)).min(wanted);
        let best = (0..self.loops.len()).rev().max_by_key(|&position| tasks(position)).unwrap_or(0);
        (best, task_len(best))
    }

    /// # Safety
    /// The arrays must have the combiner's dtypes and hold every place that the loops and the indices lead to. Nothing
    /// else may use the one that is written, whose layout must have no overlaps.
    pub unsafe fn run(&self, combiner: &Combiner, arrays: Arrays, index: &[i64]) {
        if self.loops.iter().any(|axis| axis.size == 0) {
            return;
        }
        let (position, task_len) = self.cut;
        let (cut, arrays) = (self.loops[position], &arrays);
        for_each_range(cut.size.div_ceil(task_len), self.work, &|tasks| {
            let (first, mut loops) = (tasks.start * task_len, Loops::from_slice(&self.loops));
            loops[position].size = cut.size.min(tasks.end * task_len) - first;
            let row_len = self.row_len().map(|_| loops[loops.len() - 1].size);
            let mut walk =
                Walk { combiner, arrays: *arrays, index, strides: self.strides, row_len, pending: SmallVec::new() };
            // SAFETY: the caller's promise, and the tasks write different steps of the loop that is cut.
            unsafe {
                walk.visit(&loops, Offsets::default().moved(cut.steps, first), first * cut.index_step);
                walk.flush();
            }
        });
    }
}

/// One chunk's way through its loops.
struct Walk<'a> {
    combiner: &'a Combiner,
    arrays: Arrays,
    index: &'a [i64],
    strides: Offsets,
    row_len: Option<usize>,
    /// Rows that are listed, but not moved yet.
    pending: SmallVec<[Offsets; BATCH]>,
}

impl Walk<'_> {
    unsafe fn visit(&mut self, loops: &[IndexedLoop], start: Offsets, first_index: usize) {
        let outer = loops[0];
        // SAFETY: the caller's promise.
        unsafe {
            match loops[1..] {
                [_] if self.row_len.is_some() => self.list_rows(outer, start, first_index),
                [inner] if inner.size >= SHORT_LOOP => self.plane([outer, inner], start, first_index),
                // Elements that land on one place differ in only one of the two loops, so a swap keeps their order.
                [inner] => subranges(0..outer.size, SWAPPED_STEPS).for_each(|steps| {
                    let (loops, first) = ([inner, IndexedLoop { size: steps.len(), ..outer }], steps.start);
                    self.plane(loops, start.moved(outer.steps, first), first_index + first * outer.index_step);
                }),
                _ => (0..outer.size).for_each(|at| {
                    self.visit(&loops[1..], start.moved(outer.steps, at), first_index + at * outer.index_step);
                }),
            }
        }
    }

    unsafe fn plane(&self, loops: [IndexedLoop; 2], start: Offsets, first_index: usize) {
        let plane = Plane { loops, start, index: self.index[first_index..].as_ptr(), strides: self.strides };
        // SAFETY: the caller's promise.
        unsafe { self.combiner.plane(self.arrays, &plane) }
    }

    unsafe fn list_rows(&mut self, rows: IndexedLoop, start: Offsets, first_index: usize) {
        let (index, strides, mut next) = (&self.index[first_index..], self.strides, 0);
        let row = |at: usize| start.moved(rows.steps, at).moved(strides, index[at * rows.index_step] as usize);
        while next < rows.size {
            let end = rows.size.min(next + BATCH - self.pending.len());
            self.pending.extend((next..end).map(row));
            next = end;
            if self.pending.len() == BATCH {
                // SAFETY: the caller's promise.
                unsafe { self.flush() };
            }
        }
    }

    unsafe fn flush(&mut self) {
        if let Some(len) = self.row_len {
            // SAFETY: the caller's promise.
            unsafe { self.combiner.rows(self.arrays, &self.pending, len) };
            self.pending.clear();
        }
    }
}

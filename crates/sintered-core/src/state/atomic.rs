//! Reading or writing several cells atomically, so that no other thread sees some of them changed and others not.
//!
//! To avoid deadlock, cells are always locked in the order of their ids, here and in a compiled call. Inside a trace no
//! lock is needed, since the trace has its own copy of the state.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{CellGuard, StateCell};
use crate::{Result, Tensor, sorting, trace};

/// The value of each of some cells. Only a gradient's cell can be empty.
pub(crate) type CellValues = SmallVec<[Option<Tensor>; 8]>;

/// Locks distinct cells in the order of their ids, and returns their guards in the order of `cells`.
fn lock_all(cells: &[&Arc<StateCell>], to_write: bool) -> impl Iterator<Item = CellGuard> + use<> {
    trace::note_state_access();
    let mut order: SmallVec<[(u64, usize); 8]> = cells.iter().map(|cell| cell.id()).zip(0..).collect();
    order.sort_unstable();
    let mut locks: SmallVec<[Option<CellGuard>; 8]> = cells.iter().map(|_| None).collect();
    order.iter().for_each(|&(_, index)| locks[index] = Some(cells[index].lock(to_write)));
    locks.into_iter().flatten()
}

/// Returns the values of `cells`, and the result of `meanwhile`, which runs while they are all locked. `meanwhile` must
/// not access any cell.
pub fn read_atomically<R>(cells: &[&Arc<StateCell>], meanwhile: impl FnOnce() -> R) -> (CellValues, R) {
    if trace::is_open() {
        return (cells.iter().map(|cell| cell.read()).collect(), meanwhile());
    }
    // Each cell is locked only once. A second read lock would queue behind a writer that waits for the first, and
    // deadlock.
    let mut distinct: SmallVec<[&Arc<StateCell>; 8]> = cells.into();
    sorting::sort_by_key(&mut distinct, |cell| cell.id());
    distinct.dedup_by_key(|cell| cell.id());
    distinct.iter().for_each(|cell| cell.initialize());
    let locks: SmallVec<[CellGuard; 8]> = lock_all(&distinct, false).collect();
    let content =
        |cell: &&Arc<StateCell>| locks[distinct.partition_point(|other| other.id() < cell.id())].value().cloned();
    (cells.iter().map(content).collect(), meanwhile())
}

/// Stores a value in each of `cells`, which must be distinct. Each value must be detached and dense in memory.
pub fn write_atomically(cells: &[&Arc<StateCell>], contents: impl IntoIterator<Item = Option<Tensor>>) {
    if trace::is_open() {
        return cells.iter().zip(contents).for_each(|(cell, content)| cell.write(content));
    }
    lock_all(cells, true).zip(contents).for_each(|(mut guard, content)| guard.set(content));
}

/// Lets `change` replace the values of `cells`, with no other write in between. If it fails, nothing changes.
///
/// The cells must be distinct and never lazy, and `change` must not access any cell.
pub(crate) fn update_atomically(
    cells: &[&Arc<StateCell>],
    change: impl FnOnce(&mut CellValues) -> Result<()>,
) -> Result<()> {
    if trace::is_open() {
        let (mut contents, ()) = read_atomically(cells, || ());
        return change(&mut contents).map(|()| write_atomically(cells, contents));
    }
    let locks: SmallVec<[CellGuard; 8]> = lock_all(cells, true).collect();
    let mut contents = locks.iter().map(|guard| guard.value().cloned()).collect();
    change(&mut contents)?;
    locks.into_iter().zip(contents).for_each(|(mut guard, content)| guard.set(content));
    Ok(())
}

//! Reading or changing several cells as one step for any other thread.
//!
//! The cells are locked in the order of their ids, as a compiled call locks its own, so no two threads wait for each
//! other. A trace has its own copy of the state, and needs no locks.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Cell, Held};
use crate::{Result, Tensor, sorting, trace};

/// What some cells hold. Only that of a gradient can be `None`.
pub(crate) type Contents = SmallVec<[Option<Tensor>; 8]>;

/// The locks of distinct cells, in the order in which those are given.
fn lock_all(cells: &[&Arc<Cell>], to_write: bool) -> impl Iterator<Item = Held> + use<> {
    trace::note_state_access();
    let mut order: SmallVec<[(u64, usize); 8]> = cells.iter().map(|cell| cell.id()).zip(0..).collect();
    order.sort_unstable();
    let mut locks: SmallVec<[Option<Held>; 8]> = cells.iter().map(|_| None).collect();
    order.iter().for_each(|&(_, index)| locks[index] = Some(cells[index].hold(to_write)));
    locks.into_iter().flatten()
}

/// What cells hold at one moment, and what `meanwhile` gives at that moment. It must not use any cell.
pub fn read_together<R>(cells: &[&Arc<Cell>], meanwhile: impl FnOnce() -> R) -> (Contents, R) {
    if trace::is_open() {
        return (cells.iter().map(|cell| cell.read()).collect(), meanwhile());
    }
    // A second lock on one cell would wait behind any writer that waits for the first.
    let mut distinct: SmallVec<[&Arc<Cell>; 8]> = cells.into();
    sorting::sort_by_key(&mut distinct, |cell| cell.id());
    distinct.dedup_by_key(|cell| cell.id());
    distinct.iter().for_each(|cell| cell.compute_lazy());
    let locks: SmallVec<[Held; 8]> = lock_all(&distinct, false).collect();
    let content = |cell: &&Arc<Cell>| locks[distinct.partition_point(|other| other.id() < cell.id())].value().cloned();
    (cells.iter().map(content).collect(), meanwhile())
}

/// Gives distinct cells new contents at one moment. Each must be untracked and without gaps.
pub fn write_together(cells: &[&Arc<Cell>], contents: impl IntoIterator<Item = Option<Tensor>>) {
    if trace::is_open() {
        return cells.iter().zip(contents).for_each(|(cell, content)| cell.write(content));
    }
    lock_all(cells, true).zip(contents).for_each(|(mut held, content)| held.set(content));
}

/// Lets `change` replace the contents of distinct cells that are never lazy, with no other change in between. It must
/// not use any cell. If it fails, nothing changes.
pub(crate) fn change_together(cells: &[&Arc<Cell>], change: impl FnOnce(&mut Contents) -> Result<()>) -> Result<()> {
    if trace::is_open() {
        let (mut contents, ()) = read_together(cells, || ());
        return change(&mut contents).map(|()| write_together(cells, contents));
    }
    let locks: SmallVec<[Held; 8]> = lock_all(cells, true).collect();
    let mut contents = locks.iter().map(|held| held.value().cloned()).collect();
    change(&mut contents)?;
    locks.into_iter().zip(contents).for_each(|(mut held, content)| held.set(content));
    Ok(())
}

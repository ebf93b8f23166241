//! Reading or writing several cells atomically, so that no other thread sees some of them changed and others not.
//!
//! Inside a trace no lock is needed, since the trace has its own copy of the state.

use std::sync::Arc;

use smallvec::SmallVec;

use super::lock_order::{LockOrder, lock_order};
use super::{CellGuard, StateCell};
use crate::{Result, Tensor, trace};

/// The value of each of some cells. Only a gradient's cell can be empty.
pub(crate) type CellValues = SmallVec<[Option<Tensor>; 8]>;

/// Locks cells in the order of their ids, and returns their guards in the order of `cells`.
///
/// If a cell is there more than once, only its first position has a guard. A second read lock would queue behind a
/// writer that waits for the first, and deadlock.
fn lock_all(cells: &[&Arc<StateCell>], order: &LockOrder, to_write: bool) -> SmallVec<[Option<CellGuard>; 8]> {
    trace::note_state_access();
    let mut guards = SmallVec::new();
    guards.resize_with(cells.len(), || None);
    let mut previous_id = None;
    for &(id, position) in order {
        if previous_id.replace(id) != Some(id) {
            guards[position] = Some(cells[position].lock(to_write));
        }
    }
    guards
}

fn order_of(cells: &[&Arc<StateCell>]) -> LockOrder {
    lock_order(&mut cells.iter().map(|cell| cell.id()))
}

/// Returns the values of `cells`, and calls `meanwhile` while they are all locked. It must not access any cell.
pub fn read_atomically(cells: &[&Arc<StateCell>], meanwhile: &mut dyn FnMut()) -> CellValues {
    let mut values = CellValues::new();
    if trace::is_open() {
        cells.iter().for_each(|cell| values.push(cell.read()));
        meanwhile();
        return values;
    }
    cells.iter().for_each(|cell| cell.initialize());
    let order = order_of(cells);
    let guards = lock_all(cells, &order, false);
    for cell in cells {
        let (_, first_position) = order[order.partition_point(|&(id, _)| id < cell.id())];
        values.push(guards[first_position].as_ref().and_then(CellGuard::value).cloned());
    }
    meanwhile();
    values
}

/// Moves one of `values` into each of `cells`, which must be distinct. Each value must be detached and dense in memory.
pub fn write_atomically(cells: &[&Arc<StateCell>], values: &mut [Option<Tensor>]) {
    if trace::is_open() {
        cells.iter().zip(values).for_each(|(cell, value)| cell.write(value.take()));
    } else {
        store(&mut lock_all(cells, &order_of(cells), true), values);
    }
}

fn store(guards: &mut [Option<CellGuard>], values: &mut [Option<Tensor>]) {
    for (guard, value) in guards.iter_mut().zip(values) {
        guard.as_mut().expect("cells that are written are distinct").set(value.take());
    }
}

/// Lets `change` replace the values of `cells`, with no other write in between. If it fails, nothing changes.
///
/// The cells must be distinct and never lazy, and `change` must not access any cell.
pub(crate) fn update_atomically(
    cells: &[&Arc<StateCell>],
    change: impl FnOnce(&mut CellValues) -> Result<()>,
) -> Result<()> {
    if trace::is_open() {
        let mut values = read_atomically(cells, &mut || ());
        return change(&mut values).map(|()| write_atomically(cells, &mut values));
    }
    let mut guards = lock_all(cells, &order_of(cells), true);
    let mut values = CellValues::new();
    for guard in &guards {
        values.push(guard.as_ref().and_then(CellGuard::value).cloned());
    }
    change(&mut values)?;
    store(&mut guards, &mut values);
    Ok(())
}

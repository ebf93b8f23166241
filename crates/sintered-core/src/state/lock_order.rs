//! To avoid deadlock, whatever uses several cells at once locks them in the order of their ids.

use smallvec::SmallVec;

use crate::sorting;

/// The id of each of some cells, with its position among them.
pub(super) type LockOrder = SmallVec<[(u64, usize); 8]>;

/// The order in which to lock the cells with these ids.
pub(super) fn lock_order(ids: &mut dyn Iterator<Item = u64>) -> LockOrder {
    let mut order = LockOrder::new();
    for (position, id) in ids.enumerate() {
        order.push((id, position));
    }
    sorting::sort_keyed(&mut order);
    order
}

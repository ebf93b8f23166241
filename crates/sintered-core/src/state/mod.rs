//! State: the only mutable things in the library. Tensors never change.
//!
//! A [`Param`], a [`Buffer`] and a [`Hyper`] are each a cheap handle to a shared [`StateCell`], which holds one tensor
//! at a time. A [`Mode`] is a handle to a shared [`GuardedFlag`]. So modules and optimisers can take `&self`. Every
//! read and write of a cell or a flag is reported to the open trace, which is how `compile` finds the state that a
//! function uses.

mod atomic;
mod buffer;
mod cell;
mod condition;
mod entries;
mod hyper;
mod lock_order;
mod master;
mod mode;
mod param;
mod row_update;
mod sparse_grad;

pub(crate) use atomic::update_atomically;
pub use atomic::{read_atomically, write_atomically};
pub use buffer::{Buffer, Saving};
pub use cell::StateCell;
pub(crate) use cell::{CellGuard, StateValues, update};
pub(crate) use condition::with_update_condition;
pub use condition::{update_condition, update_only_if, without_update_condition};
pub use hyper::Hyper;
pub use master::{MasterWeight, widened};
pub use mode::{GuardedFlag, Mode};
pub use param::Param;
pub use sparse_grad::SparseGrad;
pub(crate) use sparse_grad::SparseGradCells;

mod sealed {
    pub trait State {
        fn cell(&self) -> &std::sync::Arc<super::StateCell>;
    }
}

/// What a [`Formula`](crate::Formula) can update in place: a [`Param`] or a [`Buffer`].
pub trait State: sealed::State {}

impl<T: State + ?Sized> State for &T {}
impl<T: State + ?Sized> sealed::State for &T {
    fn cell(&self) -> &std::sync::Arc<StateCell> {
        (**self).cell()
    }
}

/// Implements what `Param` and `Buffer` have in common. Each must keep its [`StateCell`] in the field `.0.value`.
macro_rules! tensor_state {
    ($state:ident) => {
        impl $crate::State for $state {}
        impl $crate::state::sealed::State for $state {
            fn cell(&self) -> &std::sync::Arc<$crate::state::StateCell> {
                &self.0.value
            }
        }

        impl $state {
            /// The shape. Asking for it does not initialise a lazy value.
            pub fn shape(&self) -> Vec<usize> {
                self.0.value.describe().0.shape().to_vec()
            }

            /// The type of the elements.
            pub fn dtype(&self) -> $crate::DType {
                self.0.value.inspect(|spec, _| spec.dtype)
            }

            /// Where the elements are.
            pub fn device(&self) -> $crate::Device {
                self.0.value.inspect(|_, device| device)
            }

            /// A number that all clones of this handle share, and no other state has.
            pub fn id(&self) -> u64 {
                self.0.value.id()
            }
        }

        impl std::fmt::Debug for $state {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({}{:?}, {})", stringify!($state), self.dtype(), self.shape(), self.device())
            }
        }
    };
}

use tensor_state;

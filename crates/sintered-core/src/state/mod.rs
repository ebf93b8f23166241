//! The only mutable things: parameters, buffers, varying numbers and modes. Each is a cheap handle to a shared [`Cell`]
//! or flag, so that whatever holds state can take `&self`.

mod buffer;
mod cell;
mod entries;
mod gate;
mod hyper;
mod master;
mod mode;
mod param;
mod rows;
mod together;

pub use buffer::Buffer;
pub use buffer::Saving;
pub use cell::Cell;
pub(crate) use cell::{Held, Values, update};
pub use gate::gate;
pub use gate::gated;
pub use gate::ungated;
pub(crate) use gate::with_gate;
pub use hyper::Hyper;
pub use master::Master;
pub use master::widened;
pub use mode::Flag;
pub use mode::Mode;
pub use param::Param;
pub(crate) use rows::RowGrad;
pub use rows::Rows;
pub(crate) use together::change_together;
pub use together::read_together;
pub use together::write_together;

mod sealed {
    pub trait State {
        fn cell(&self) -> &std::sync::Arc<super::Cell>;
    }
}

/// What a [`Formula`](crate::Formula) can update in place: a [`Param`] or a [`Buffer`].
pub trait State: sealed::State {}

impl<T: State + ?Sized> State for &T {}
impl<T: State + ?Sized> sealed::State for &T {
    fn cell(&self) -> &std::sync::Arc<Cell> {
        (**self).cell()
    }
}

/// Gives a type whose `value` field is a [`Cell`] what parameters and buffers have in common.
macro_rules! tensor_state {
    ($state:ident) => {
        impl $crate::State for $state {}
        impl $crate::state::sealed::State for $state {
            fn cell(&self) -> &std::sync::Arc<$crate::state::Cell> {
                &self.0.value
            }
        }

        impl $state {
            /// The shape. Asking does not compute a lazy value.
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

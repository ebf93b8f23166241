//! What convolution and pooling share: sizes given for two axes, the layout of images, and windows cut out by index.

use sintered_ir::Layout;

use crate::error::require;
use crate::{Result, Tensor};

mod sealed {
    pub trait PerAxis<const N: usize>: Copy {
        fn sizes(self) -> [usize; N];
    }

    pub trait Pair: PerAxis<2> {
        fn pair(self) -> [usize; 2] {
            self.sizes()
        }
    }
}

/// A size for each of `N` spatial axes: an array, a tuple, or one plain number for all.
pub trait PerAxis<const N: usize>: sealed::PerAxis<N> {}

/// A size for the height and one for the width: `[3, 5]`, `(3, 5)`, or a plain `3` for both.
pub trait Pair: PerAxis<2> + sealed::Pair {}

impl<S: PerAxis<2>> Pair for S {}
impl<S: PerAxis<2>> sealed::Pair for S {}

macro_rules! per_axis {
    ($([$($generics:tt)*] $sizes:ty, $count:tt: |$this:ident| $array:expr;)*) => {$(
        impl<$($generics)*> PerAxis<$count> for $sizes {}
        impl<$($generics)*> sealed::PerAxis<$count> for $sizes {
            fn sizes(self) -> [usize; $count] {
                let $this = self;
                $array
            }
        }
    )*};
}

per_axis! {
    [const N: usize] usize, N: |all| [all; N];
    [const N: usize] [usize; N], N: |sizes| sizes;
    [] (usize, usize), 2: |sizes| sizes.into();
    [] (usize, usize, usize), 3: |sizes| sizes.into();
}

impl Tensor {
    /// Applies `f` to this sample or batch of samples, as a batch. A sample has channels and from 1 to 3 more `axes`.
    pub(super) fn on_batch(&self, axes: usize, f: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        let (names, shape) = (["length", "height, width", "depth, height, width"][axes - 1], self.shape());
        let fits = (axes + 1..=axes + 2).contains(&shape.len());
        require!(fits, "batch", "expected shape [batch, channels, {names}] or [channels, {names}], not {shape:?}");
        if shape.len() == axes + 2 { f(self) } else { Ok(f(&self.unsqueeze(0))?.squeeze(0)) }
    }

    /// A batch of images in the memory order that their primitives take.
    pub(super) fn channels_last(&self) -> Result<Self> {
        self.try_ordered(&Layout::CHANNELS_LAST)
    }
}

/// The height and width of a batch of images, or of filters.
pub(super) fn extent(shape: &[usize]) -> [usize; 2] {
    [shape[2], shape[3]]
}

/// Windows along one axis, all with the same number of taps. Decompositions are written with these.
pub(super) struct Taps {
    /// The element that each tap reads, window by window.
    pub places: Vec<usize>,
    /// The number of windows, and of taps in each.
    pub shape: [usize; 2],
}

impl Taps {
    pub fn new(shape @ [windows, taps]: [usize; 2], place: impl Fn(usize, usize) -> usize) -> Self {
        Self { places: (0..windows * taps).map(|at| place(at / taps, at % taps)).collect(), shape }
    }

    /// Replaces `axis` by two: the windows, and their taps.
    pub fn unfold(&self, x: &Tensor, axis: usize) -> Result<Tensor> {
        x.try_index_select(axis, &self.places)?
            .try_reshape([&x.shape()[..axis], &self.shape, &x.shape()[axis + 1..]].concat())
    }

    /// The reverse of [`Taps::unfold`], for an axis of `len` elements. Each gets the sum of the taps that read it.
    pub fn fold(&self, windows: &Tensor, axis: usize, len: usize) -> Result<Tensor> {
        let with_size = |size: usize| [&windows.shape()[..axis], &[size], &windows.shape()[axis + 2..]].concat();
        let zeros = windows.new_zeros(()).broadcast_to(&with_size(len));
        zeros.try_index_add(axis, &self.places, &windows.try_reshape(with_size(self.places.len()))?)
    }
}

//! What convolution and pooling share: sizes given for two axes, the layout of images, and windows cut out by index.

use sintered_ir::Layout;

use crate::error::require;
use crate::{Result, Tensor};

mod sealed {
    pub trait Pair: Copy {
        fn pair(self) -> [usize; 2];
    }
}

/// A size for the height and one for the width: `[3, 5]`, `(3, 5)`, or a plain `3` for both.
pub trait Pair: sealed::Pair {}

macro_rules! pairs {
    ($($pair:ty: |$this:ident| $sizes:expr;)*) => {$(
        impl Pair for $pair {}
        impl sealed::Pair for $pair {
            fn pair(self) -> [usize; 2] {
                let $this = self;
                $sizes
            }
        }
    )*};
}

pairs! {
    usize: |both| [both; 2];
    (usize, usize): |sizes| sizes.into();
    [usize; 2]: |sizes| sizes;
}

impl Tensor {
    /// Applies `f` to this image or batch of images, as a batch.
    pub(super) fn on_images(&self, op: &str, f: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        let expected = "[batch, channels, height, width] or [channels, height, width]";
        require!(matches!(self.rank(), 3 | 4), op, "expected shape {expected}, not {:?}", self.shape());
        if self.rank() == 4 { f(self) } else { Ok(f(&self.unsqueeze(0))?.squeeze(0)) }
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

//! Symbolic pointers, and tensors that lie at them.

use std::ops::Deref;

use sintered_ir::{Layout, Spec};

/// The bytes that one vector instruction moves, and so the alignment that kernels care about.
pub const VECTOR_BYTES: usize = 16;

/// Why a shape that was derived from checked ones cannot be refused.
pub const CHECKED: &str = "the op passed its shape rule";

/// What a [`Ptr`] points into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Null,
    /// For an eager op, its inputs and then its outputs. For a plan, its buffers.
    Buffer(usize),
    /// See [`Recipe::scratch_bytes`](super::Recipe::scratch_bytes).
    Scratch,
    /// See [`Recipe::counters`](super::Recipe::counters).
    Counters,
}

/// An address that is known only at launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ptr {
    pub base: Base,
    /// In bytes.
    pub offset: usize,
    /// Whether the base is known to be a multiple of [`VECTOR_BYTES`].
    pub aligned: bool,
}

impl Ptr {
    pub const NULL: Self = Self::start(Base::Null);

    pub const fn start(base: Base) -> Self {
        Self { base, offset: 0, aligned: true }
    }

    /// This many bytes further on.
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// Whether the address is sure to be a multiple of `bytes`, which is at most [`VECTOR_BYTES`].
    pub fn is_aligned(self, bytes: usize) -> bool {
        self.aligned && self.offset.is_multiple_of(bytes)
    }
}

/// A tensor on the device. It dereferences to its spec.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// Its first element.
    pub ptr: Ptr,
    pub spec: Spec,
}

impl Deref for Array {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        &self.spec
    }
}

impl Array {
    /// The address of an operand that an op need not have, which is null if it is absent.
    pub fn ptr_or_null(array: Option<&Self>) -> Ptr {
        array.map_or(Ptr::NULL, |array| array.ptr)
    }

    /// The same memory under another layout, from `offset` elements after the first.
    pub fn view(&self, layout: Layout, offset: usize) -> Self {
        Self { ptr: self.ptr.plus(offset * self.dtype.size()), spec: Spec::new(self.dtype, layout) }
    }

    /// `len` elements of `axis`, from `start`.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        let (layout, offset) = self.layout.slice(axis, start, len, 1).expect(CHECKED);
        self.view(layout, offset)
    }

    pub fn permuted(&self, axes: &[usize]) -> Self {
        self.view(self.layout.permute(axes).expect(CHECKED), 0)
    }

    /// With the last two axes swapped.
    pub fn transposed(&self) -> Self {
        let rank = self.rank();
        self.permuted(&(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>())
    }

    /// The same elements in another shape, or `None` if strides cannot express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        Some(self.view(self.layout.reshape(shape).expect(CHECKED)?, 0))
    }
}

//! The Rust types that tensors are made from and read into.

use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};

use crate::DType;

mod sealed {
    pub trait Element: super::NoUninit + super::CheckedBitPattern {}

    pub trait Nested {
        type Element: super::Element;
        fn push_shape(shape: &mut Vec<usize>);
        fn push_elements(&self, elements: &mut Vec<Self::Element>);
    }
}

/// The Rust type of one [`DType`]: `f32`, `f64`, [`bf16`], [`f16`](struct@f16), `i64`, `i32`, `u8` or `bool`.
pub trait Element: sealed::Element + Copy + Default + Send + Sync + 'static {
    /// That dtype.
    const DTYPE: DType;
}

/// An [`Element`], or arrays of them nested to any depth.
#[diagnostic::on_unimplemented(
    note = "for a `Vec` or a slice, use `Tensor::from_vec(elements, shape)` or `from_slice`"
)]
pub trait Nested: sealed::Nested {}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Element for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f64 => F64, bf16 => BF16, f16 => F16, i64 => I64, i32 => I32, u8 => U8, bool => Bool);

impl<T: Element> Nested for T {}
impl<T: Element> sealed::Nested for T {
    type Element = T;

    fn push_shape(_: &mut Vec<usize>) {}

    fn push_elements(&self, elements: &mut Vec<T>) {
        elements.push(*self);
    }
}

impl<T: Nested, const N: usize> Nested for [T; N] {}
impl<T: Nested, const N: usize> sealed::Nested for [T; N] {
    type Element = T::Element;

    fn push_shape(shape: &mut Vec<usize>) {
        shape.push(N);
        T::push_shape(shape);
    }

    fn push_elements(&self, elements: &mut Vec<T::Element>) {
        self.iter().for_each(|inner| inner.push_elements(elements));
    }
}

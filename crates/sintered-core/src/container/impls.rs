//! [`Tensors`] for tensors, whole numbers and the standard containers.

use super::{Flat, FlatReader, Tensors};
use crate::Tensor;

impl Tensors for Tensor {
    fn flatten(&self, flat: &mut Flat) {
        flat.tensors.push(self.clone());
    }

    fn rebuild(reader: &mut FlatReader<'_>) -> Self {
        reader.tensor()
    }

    fn for_each_tensor(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
        f(self);
    }
}

macro_rules! words {
    ($($ty:ty => $read:expr),*) => {$(
        impl Tensors for $ty {
            fn flatten(&self, flat: &mut Flat) {
                flat.words.push(*self as u64);
            }

            fn rebuild(reader: &mut FlatReader<'_>) -> Self {
                $read(reader.word())
            }

            fn for_each_tensor(&mut self, _: &mut dyn FnMut(&mut Tensor)) {}
        }
    )*};
    ($($ty:ty),*) => { words!($($ty => |word| word as $ty),*); };
}

words!(bool => |word| word != 0);
words!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

impl Tensors for () {
    fn flatten(&self, _: &mut Flat) {}

    fn rebuild(_: &mut FlatReader<'_>) {}

    fn for_each_tensor(&mut self, _: &mut dyn FnMut(&mut Tensor)) {}
}

impl<T: Tensors> Tensors for Box<T> {
    fn flatten(&self, flat: &mut Flat) {
        T::flatten(self, flat);
    }

    fn rebuild(reader: &mut FlatReader<'_>) -> Self {
        Self::new(T::rebuild(reader))
    }

    fn for_each_tensor(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
        T::for_each_tensor(self, f);
    }
}

/// Implements [`Tensors`] for containers of items of one type. `$collect` builds one from its length and a function
/// that reads the next item.
macro_rules! sequences {
    ($([$($generics:tt)*] $ty:ty => |$len:pat_param, $next:ident| $collect:expr;)*) => {$(
        impl<T: Tensors, $($generics)*> Tensors for $ty {
            fn flatten(&self, flat: &mut Flat) {
                self.iter().len().flatten(flat);
                self.iter().for_each(|part| part.flatten(flat));
            }

            fn rebuild(reader: &mut FlatReader<'_>) -> Self {
                let $len = usize::rebuild(reader);
                let $next = |_: usize| T::rebuild(reader);
                $collect
            }

            fn for_each_tensor(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
                self.iter_mut().for_each(|part| part.for_each_tensor(f));
            }
        }
    )*};
}

sequences! {
    [] Vec<T> => |len, next| (0..len).map(next).collect();
    [] Option<T> => |len, next| (0..len).next().map(next);
    [const N: usize] [T; N] => |_, next| std::array::from_fn(next);
}

macro_rules! tuples {
    ($(($($index:tt $part:ident),*))*) => {$(
        impl<$($part: Tensors),*> Tensors for ($($part,)*) {
            fn flatten(&self, flat: &mut Flat) {
                $(self.$index.flatten(flat);)*
            }

            fn rebuild(reader: &mut FlatReader<'_>) -> Self {
                ($($part::rebuild(reader),)*)
            }

            fn for_each_tensor(&mut self, f: &mut dyn FnMut(&mut Tensor)) {
                $(self.$index.for_each_tensor(f);)*
            }
        }
    )*};
}

super::for_tuples!(tuples);

//! [`Stateful`] and [`Module`] for state handles, plain values, containers and pointers.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Copier, Detail, Entry, Module, Stateful, Visitor};
use crate::{BagMode, Interpolation, PadMode};
use crate::{BatchNormOptions, Buffer, ConvOptions, DType, Device, Formula, Generator, Hyper, Mode, Param, Window};

/// For each kind of state, with the method of [`Copier`] that copies it.
macro_rules! handles {
    ($($handle:ident $copy:ident),*) => {$(
        impl Stateful for $handle {
            #[inline]
            fn visit_state(&self, visitor: &mut Visitor<'_>) {
                visitor.meet(Entry::$handle(self));
            }

            #[inline]
            fn copy_state(&self, copier: &mut Copier) -> Self {
                copier.$copy(self)
            }
        }
    )*};
}

handles!(Param param, Buffer buffer, Hyper hyper, Generator generator, Mode mode);

/// For values that hold no state and that a checkpoint need not know of.
macro_rules! stateless {
    ($([$($generics:tt)*] $ty:ty),*) => {$(
        impl<$($generics)*> Stateful for $ty {
            fn visit_state(&self, _: &mut Visitor<'_>) {}

            fn copy_state(&self, _: &mut Copier) -> Self {
                Clone::clone(self)
            }
        }
    )*};
    ($($ty:ty),*) => { stateless!($([] $ty),*); };
}

/// For values that hold no state, but decide what a layer or an optimiser does. Checkpoints store their `Debug` text,
/// so that text must never change.
macro_rules! settings {
    ($([$($generics:tt)*] $ty:ty),*) => {$(
        impl<$($generics)*> Stateful for $ty {
            #[inline]
            fn visit_state(&self, visitor: &mut Visitor<'_>) {
                visitor.show(Detail::Setting(self));
            }

            #[inline]
            fn copy_state(&self, _: &mut Copier) -> Self {
                *self
            }
        }
    )*};
    ($($ty:ty),*) => { settings!($([] $ty),*); };
}

stateless!([T: Send + Sync + ?Sized] PhantomData<T>);
stateless!(char, (), String, DType, Device);
settings!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64, bool, BatchNormOptions);
settings!(BagMode, Interpolation, PadMode);
settings!([const N: usize] ConvOptions<N>, [const N: usize] Window<N>);

impl Stateful for Formula {
    fn visit_state(&self, _: &mut Visitor<'_>) {}
}

impl Stateful for str {
    fn visit_state(&self, _: &mut Visitor<'_>) {}
}

impl<T: Stateful> Stateful for [T] {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        for (index, part) in self.iter().enumerate() {
            visitor.child(index, part);
        }
    }
}

impl<T: Stateful> Stateful for Vec<T> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        self.as_slice().visit_state(visitor);
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        self.iter().map(|part| part.copy_state(copier)).collect()
    }
}

impl<T: Stateful, const N: usize> Stateful for [T; N] {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        self.as_slice().visit_state(visitor);
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        self.each_ref().map(|part| part.copy_state(copier))
    }
}

impl<T: Stateful> Stateful for Option<T> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        if let Some(part) = self {
            part.visit_state(visitor);
        }
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        self.as_ref().map(|part| part.copy_state(copier))
    }
}

impl<K: Display + Ord + Clone + Send + Sync, T: Stateful> Stateful for BTreeMap<K, T> {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        for (key, part) in self {
            visitor.child(key, part);
        }
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        self.iter().map(|(key, part)| (key.clone(), part.copy_state(copier))).collect()
    }
}

impl<T: Stateful + ?Sized> Stateful for &T {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        T::visit_state(self, visitor);
    }

    fn copy_state(&self, _: &mut Copier) -> Self {
        Visitor::walk(self, |_, _| panic!("deep_copy: a borrowed `{}` cannot be copied", std::any::type_name::<T>()));
        self
    }
}

macro_rules! pointers {
    ($($pointer:ident),*) => {$(
        impl<T: Stateful> Stateful for $pointer<T> {
            fn visit_state(&self, visitor: &mut Visitor<'_>) {
                T::visit_state(self, visitor);
            }

            fn copy_state(&self, copier: &mut Copier) -> Self {
                Self::new(T::copy_state(self, copier))
            }
        }

        impl<T: Module> Module for $pointer<T> {}
    )*};
}

pointers!(Box, Arc);

macro_rules! tuples {
    ($(($($index:tt $part:ident),*))*) => {$(
        impl<$($part: Stateful),*> Stateful for ($($part,)*) {
            fn visit_state(&self, visitor: &mut Visitor<'_>) {
                $(visitor.child($index, &self.$index);)*
            }

            fn copy_state(&self, copier: &mut Copier) -> Self {
                ($(self.$index.copy_state(copier),)*)
            }
        }

        impl<$($part: Module),*> Module for ($($part,)*) {}
    )*};
}

sintered_core::internal::for_tuples!(tuples);

impl<T: Module> Module for [T] {}
impl<T: Module> Module for Vec<T> {}
impl<T: Module, const N: usize> Module for [T; N] {}
impl<T: Module> Module for Option<T> {}
impl<K: Display + Ord + Clone + Send + Sync, T: Module> Module for BTreeMap<K, T> {}
impl<T: Module + ?Sized> Module for &T {}

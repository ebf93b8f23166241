//! For the derive macros only: copies a `#[module(skip)]` field if it is `Clone`, without requiring that it is.
//!
//! This is *autoref specialisation*. For `(&Skipped(field)).duplicate(name)`, method lookup tries [`Cloned`] first. It
//! finds [`Refused`], which needs one more borrow, only if the field's type is not `Clone`.

#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub struct Skipped<'a, T>(pub &'a T);

pub trait Cloned<T> {
    fn duplicate(&self, name: &str) -> T;
}

impl<T: Clone> Cloned<T> for Skipped<'_, T> {
    fn duplicate(&self, _: &str) -> T {
        self.0.clone()
    }
}

pub trait Refused<T> {
    fn duplicate(&self, name: &str) -> T;
}

impl<T> Refused<T> for &Skipped<'_, T> {
    #[track_caller]
    fn duplicate(&self, name: &str) -> T {
        panic!("deep_copy: the skipped field `{name}: {}` is not `Clone`", std::any::type_name::<T>())
    }
}

//! Names for the inputs and outputs of the heavy ops.
//!
//! Graphs and back ends hold an op's operands as a flat list. The order of that list is written down once, as a struct
//! such as [`NormInputs`](super::NormInputs), which is generic over what stands for an operand: a spec in the shape
//! rule, a tensor in the derivative and the decomposition, memory in a kernel, or just a position.
//!
//! ```
//! # use sintered_ir::op::{NormInputs, Operands};
//! let inputs = NormInputs::of(["activations", "gain", "offset"]);
//! assert_eq!(inputs.weight, "gain");
//! assert!(inputs.in_order().eq(["activations", "gain", "offset"]));
//! assert_eq!(NormInputs::positions().bias, 2);
//! ```

use std::ops::RangeInclusive;

use smallvec::SmallVec;

use crate::{Invalid, Spec, ensure};

/// A flat list of operands, on the stack unless they are unusually many.
pub type OperandList<T> = SmallVec<[T; 12]>;

/// A struct that names the inputs or the outputs of an op.
pub trait Operands<T>: Sized {
    /// Adds the operands to the end of `list`, in order. Optional ones that are absent are left out.
    fn append_to(self, list: &mut OperandList<T>);

    /// The flat list.
    fn in_order(self) -> smallvec::IntoIter<[T; 12]> {
        let mut list = OperandList::new();
        self.append_to(&mut list);
        list.into_iter()
    }
}

/// Moves those of `operands` that are present to the end of `list`.
#[inline(never)]
pub(super) fn append<T>(list: &mut OperandList<T>, operands: &mut [Option<T>]) {
    for operand in operands.iter_mut().filter_map(Option::take) {
        list.push(operand);
    }
}

/// The next item of a list that has passed its op's shape rule.
#[inline]
pub(super) fn next<T>(items: &mut impl Iterator<Item = T>) -> T {
    items.next().expect("the shape rule has counted the operands")
}

/// Checks how many inputs there are.
pub(super) fn check_count(inputs: &[Spec], expected: RangeInclusive<usize>) -> Result<(), Invalid> {
    let (fewest, most, got) = (*expected.start(), *expected.end(), inputs.len());
    ensure!(fewest < most || got == most, "expected {most} inputs, not {got}");
    ensure!(expected.contains(&got), "expected {fewest} or {most} inputs, not {got}");
    Ok(())
}

/// Declares a struct of operands that an op always has, followed by any that may be missing from the end of the list.
///
/// Where the op's own settings decide which operands there are, as in attention, the op has a method that names them.
macro_rules! operands {
    (
        $(#[$doc:meta])*
        pub struct $name:ident {
            $($(#[$field_doc:meta])* $field:ident,)+
        }
        $(optional {
            $($(#[$optional_doc:meta])* $optional:ident,)+
        })?
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name<T> {
            $($(#[$field_doc])* pub $field: T,)+
            $($($(#[$optional_doc])* pub $optional: Option<T>,)+)?
        }

        impl<T> $name<T> {
            /// Names the first items of a list. Panics if there are too few, which the op's shape rule rules out.
            #[inline]
            pub fn of(items: impl IntoIterator<Item = T>) -> Self {
                let items = &mut items.into_iter();
                Self { $($field: $crate::op::operands::next(items),)+ $($($optional: items.next(),)+)? }
            }
        }

        impl $name<usize> {
            /// Where each operand is in the list.
            #[inline]
            pub fn positions() -> Self {
                Self::of(0..)
            }
        }

        impl<'a> $name<&'a $crate::Spec> {
            /// Names a list of specs that has not been checked yet.
            pub fn checked(specs: &'a [$crate::Spec]) -> Result<Self, $crate::Invalid> {
                let required = [$(stringify!($field)),+].len();
                let optional = <[&str]>::len(&[$($(stringify!($optional)),+)?]);
                $crate::op::operands::check_count(specs, required..=required + optional).map(|()| Self::of(specs))
            }
        }

        impl<T> $crate::op::Operands<T> for $name<T> {
            fn append_to(self, list: &mut $crate::op::OperandList<T>) {
                $crate::op::operands::append(list, &mut [$(Some(self.$field),)+ $($(self.$optional,)+)?]);
            }
        }
    };
}

pub(super) use operands;

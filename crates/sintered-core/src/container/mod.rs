//! The [`Tensors`] trait: values that are made of tensors, such as batches, and how they are flattened into a list of
//! tensors and rebuilt. JAX calls such values pytrees.

mod impls;

use std::slice;

use crate::{Device, Result, Tensor};

/// Anything made of tensors: a tensor, `()`, a tuple, an array, a `Vec`, an `Option`, or a type that derives it.
///
/// Integers and `bool`s may be part of one. Floats may not: a number that varies belongs in a tensor or a
/// [`Hyper`](crate::Hyper). Anything else is marked `#[tensors(skip)]`.
///
/// ```
/// use sintered::prelude::*;
///
/// #[derive(Tensors)]
/// struct Sentences {
///     tokens: Tensor,
///     mask: Option<Tensor>,
///     #[tensors(skip)]
///     text: Vec<String>,
/// }
///
/// let mut batch = Sentences { tokens: Tensor::zeros([2, 5]), mask: None, text: vec![] };
/// batch.for_each_tensor(&mut |tensor| *tensor = tensor.narrow(0, 0, 1));
/// assert_eq!(batch.tokens.shape(), [1, 5]);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not made of tensors",
    note = "derive `Tensors` for it, or mark the field `#[tensors(skip)]`",
    note = "a float that varies belongs in a tensor or a `Hyper`"
)]
pub trait Tensors: Sized {
    /// Appends every part to `flat`, by its own `flatten`.
    fn flatten(&self, flat: &mut Flat);

    /// Reads back the parts that [`flatten`](Self::flatten) wrote, in the same order.
    fn rebuild(reader: &mut FlatReader<'_>) -> Self;

    /// Lets `f` replace every tensor. All else stays as it is, skipped fields too.
    fn for_each_tensor(&mut self, f: &mut dyn FnMut(&mut Tensor));

    /// This value with every tensor on `device`.
    ///
    /// # Errors
    /// If the device has no room.
    fn into_device(mut self, device: Device) -> Result<Self> {
        let mut outcome = Ok(());
        self.for_each_tensor(&mut |tensor| {
            if outcome.is_ok() {
                outcome = tensor.try_to(device).map(|moved| *tensor = moved);
            }
        });
        outcome.map(|()| self)
    }
}

/// A flattened [`Tensors`] value: its tensors in order, and the structure that is needed to rebuild it.
#[derive(Clone, Debug, Default)]
pub struct Flat {
    #[doc(hidden)]
    pub tensors: Vec<Tensor>,
    /// Its lengths, enum tags, integers and `bool`s. Two values of one type have the same structure if these are equal.
    #[doc(hidden)]
    pub words: Vec<u64>,
}

impl Flat {
    /// Empties it and keeps its memory, for another value.
    pub fn clear(&mut self) {
        self.tensors.clear();
        self.words.clear();
    }

    /// A reader at its start.
    pub fn reader(&self) -> FlatReader<'_> {
        FlatReader { tensors: self.tensors.iter(), words: self.words.iter() }
    }
}

/// A position in a [`Flat`], for [`Tensors::rebuild`].
#[derive(Clone, Debug)]
pub struct FlatReader<'a> {
    pub(crate) tensors: slice::Iter<'a, Tensor>,
    pub(crate) words: slice::Iter<'a, u64>,
}

impl FlatReader<'_> {
    fn tensor(&mut self) -> Tensor {
        self.tensors.next().expect("rebuild: more tensors are read than `flatten` wrote").clone()
    }

    fn word(&mut self) -> u64 {
        *self.words.next().expect("rebuild: more values are read than `flatten` wrote")
    }
}

/// Calls a macro with the fields and type parameters of every tuple that the library walks.
#[doc(hidden)]
#[macro_export]
macro_rules! __for_tuples {
    ($each:ident) => {
        $each! {
            (0 A)
            (0 A, 1 B)
            (0 A, 1 B, 2 C)
            (0 A, 1 B, 2 C, 3 D)
            (0 A, 1 B, 2 C, 3 D, 4 E)
            (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
            (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G)
            (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H)
        }
    };
}

pub(crate) use __for_tuples as for_tuples;

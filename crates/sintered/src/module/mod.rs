//! The [`Module`] and [`Stateful`] traits, for networks and anything else that holds named state.
//!
//! A type implements one method, which shows its parts to a [`Visitor`]. Listing parameters, saving, loading, moving
//! and copying are all written in terms of that.

mod copy;
mod detail;
mod handle;
mod impls;
mod load;
mod parameters;
#[doc(hidden)]
pub mod skipped;
mod state_dict;
mod summary;
mod visitor;

use std::collections::{BTreeMap, HashSet};

pub use self::copy::Copier;
pub(crate) use self::detail::Detail;
use self::handle::StateHandle;
pub use self::load::LeftOut;
pub(crate) use self::load::{LoadOptions, TensorSource};
pub use self::parameters::Parameters;
pub(crate) use self::state_dict::{SavedState, ShapesByName};
pub use self::summary::Summary;
pub use self::visitor::{Entry, Visitor};
use self::visitor::{VisitFn, visit_fn, walk};
use crate::{Buffer, DType, Device, Error, Param, Result, Tensor};

/// Anything that keeps its state in [`Param`]s, [`Buffer`]s and [`Hyper`](crate::Hyper)s, and names them.
///
/// Modules, optimisers and schedules are all `Stateful`, and so are tuples and collections of them, so `save` accepts
/// any mix of them. Numbers, strings and options are `Stateful` too, and hold no state.
///
/// Derive it with `#[derive(Module)]` for a network, and with `#[derive(Stateful)]` for anything else.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not name its state",
    note = "derive `Module` or `Stateful` for it, or mark the field `#[module(skip)]` if it holds none",
    note = "hold a tensor in a `Buffer`, or in a `Param` to train it"
)]
pub trait Stateful: Send + Sync {
    /// Shows every part to `visitor` with [`Visitor::child`], in the same order each time.
    fn visit_state(&self, visitor: &mut Visitor<'_>);

    /// Builds a copy from the `copy_state` of every part. It serves [`Module::deep_copy`].
    ///
    /// # Panics
    /// Unless it is derived or overridden.
    fn copy_state(&self, copier: &mut Copier) -> Self
    where
        Self: Sized,
    {
        let _ = copier;
        panic!("deep_copy: `{}` does not implement `Stateful::copy_state`", std::any::type_name::<Self>())
    }

    /// The current value of everything that is saved, by name. A tied parameter appears under each of its names.
    ///
    /// If another thread is running compiled steps, this is the state between two of them.
    ///
    /// # Panics
    /// If two different things have one name.
    #[track_caller]
    fn state_dict(&self) -> BTreeMap<String, Tensor> {
        SavedState::of(self).values()
    }

    /// Loads the values of a [`state_dict`](Self::state_dict), by the same rules as `load` has for a file.
    ///
    /// # Errors
    /// If any tensor is missing, is extra or has the wrong shape. The error lists them all, and nothing has changed.
    #[track_caller]
    fn load_state_dict(&self, values: BTreeMap<String, Tensor>) -> Result<()> {
        SavedState::of(self).restore(values).map_err(load_error)
    }
}

/// A network, or a part of one.
///
/// ```
/// use sintered::prelude::*;
///
/// #[derive(Module)]
/// struct Net {
///     layers: Vec<Linear>,
///     #[module(rename = "head")]
///     output: Linear,
/// }
///
/// let net = Net { layers: vec![Linear::new(4, 8)], output: Linear::new(8, 2) };
/// let names: Vec<_> = net.named_parameters().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["layers.0.weight", "layers.0.bias", "head.weight", "head.bias"]);
/// ```
///
/// The derive walks `Vec`, `Option`, `Box`, `Arc`, arrays, tuples, enums and `BTreeMap`, and joins names with dots as
/// PyTorch does. An enum's variant and the only field of a tuple struct add nothing to a name.
///
/// | On a field | Effect |
/// |---|---|
/// | `#[module(skip)]` | Not walked. [`deep_copy`](Self::deep_copy) clones it. |
/// | `#[module(rename = "name")]` | Walked under another name. |
/// | `#[module(flatten)]` | Its parts are named as if they were this module's own. |
///
/// A bare tensor is refused, since it would be neither saved nor moved. Hold it in a [`Buffer`].
///
/// ```compile_fail
/// # use sintered::prelude::*;
/// #[derive(Module)]
/// struct Masked {
///     mask: Tensor,
/// }
/// ```
pub trait Module: Stateful {
    /// Every parameter once, frozen ones too. A tied parameter has the first of its names.
    fn parameters(&self) -> Parameters {
        Parameters::of(self)
    }

    /// The [`parameters`](Self::parameters) as pairs of a name and a parameter.
    fn named_parameters(&self) -> Vec<(String, Param)> {
        self.parameters().into_iter().collect()
    }

    /// Every buffer once, saved or not, with the first of its names.
    fn named_buffers(&self) -> Vec<(String, Buffer)> {
        named_buffers(&visit_fn(self))
    }

    /// Puts every layer in training mode, which is how layers start.
    fn train(&self) {
        set_training(&visit_fn(self), true);
    }

    /// Puts every layer in evaluation mode: dropout is off, and batch norm uses its running statistics.
    ///
    /// Gradients are still recorded; [`no_grad`](crate::no_grad) stops that. [`evaluating`](crate::evaluating) gives
    /// this mode to one closure only.
    fn eval(&self) {
        set_training(&visit_fn(self), false);
    }

    /// Clears the gradient of every parameter.
    fn zero_grad(&self) {
        for_each_param(&visit_fn(self), Param::zero_grad);
    }

    /// Freezes every parameter, so that it gets no gradient. It is like PyTorch's `requires_grad_(False)`.
    fn freeze(&self) {
        for_each_param(&visit_fn(self), Param::freeze);
    }

    /// Undoes [`freeze`](Self::freeze).
    fn unfreeze(&self) {
        for_each_param(&visit_fn(self), Param::unfreeze);
    }

    /// Moves every parameter and buffer to `device`.
    ///
    /// # Errors
    /// If the device is out of memory. Whatever had been moved by then is moved back.
    #[track_caller]
    fn to_device(&self, device: Device) -> Result<()> {
        move_to_device(&visit_fn(self), device)
    }

    /// Converts every floating-point parameter and buffer to `dtype`. Counters and masks stay as they are.
    ///
    /// # Panics
    /// If `dtype` is not a floating-point type.
    #[track_caller]
    fn cast(&self, dtype: DType) {
        cast(&visit_fn(self), dtype);
    }

    /// A printable table of the parameters and buffers, with totals.
    fn summary(&self) -> Summary {
        Summary::new(&self.named_parameters(), &self.named_buffers())
    }

    /// A copy that shares no state with this module. What is tied here is tied within the copy.
    ///
    /// # Panics
    /// If a skipped field is not `Clone`, or a part is held by reference.
    #[must_use]
    fn deep_copy(&self) -> Self
    where
        Self: Sized,
    {
        self.copy_state(&mut Copier::of(&visit_fn(self)))
    }

    /// Copies the values of the parameters and buffers of `source` into this module, as for a target network.
    ///
    /// # Panics
    /// If the two differ in names, shapes or dtypes. Nothing has changed then.
    #[track_caller]
    fn copy_from(&self, source: &Self)
    where
        Self: Sized,
    {
        copy::copy_from(&visit_fn(self), &visit_fn(source));
    }

    /// Updates an exponential moving average (Polyak averaging): `self += weight * (source - self)` for every
    /// floating-point parameter and buffer. Other buffers are copied.
    ///
    /// `weight` is a number or a [`Hyper`](crate::Hyper). A `bf16` or `f16` tensor keeps an unsaved `f32` copy, so that
    /// small updates are not rounded away.
    ///
    /// # Panics
    /// If the two differ in names, shapes or dtypes. Nothing has changed then.
    #[track_caller]
    fn lerp_from(&self, source: &Self, weight: impl crate::Operand)
    where
        Self: Sized,
    {
        copy::lerp_from(&visit_fn(self), &visit_fn(source), &weight);
    }
}

// The bodies of the traits' methods are below, where they are compiled once and not for each type of module.

fn load_error(problems: String) -> Error {
    Error::invalid("load_state_dict", problems)
}

fn named_buffers(module: VisitFn<'_>) -> Vec<(String, Buffer)> {
    let (mut seen, mut buffers) = (HashSet::new(), Vec::new());
    walk(module, &mut |name, entry| match entry {
        Entry::Buffer(buffer) if seen.insert(buffer.id()) => buffers.push((name.to_owned(), buffer.clone())),
        _ => {}
    });
    buffers
}

fn set_training(module: VisitFn<'_>, training: bool) {
    walk(module, &mut |_, entry| {
        if let Entry::Mode(mode) = entry {
            mode.set_training(training);
        }
    });
}

#[track_caller]
fn move_to_device(module: VisitFn<'_>, device: Device) -> Result<()> {
    let state = StateHandle::all(module);
    let old_devices: Vec<Device> = state.iter().map(|(_, handle)| handle.device()).collect();
    let moved = state.iter().try_for_each(|(_, handle)| handle.to_device(device));
    if moved.is_err() {
        for ((_, handle), old_device) in state.iter().zip(old_devices) {
            handle.to_device(old_device)?;
        }
    }
    moved
}

#[track_caller]
fn cast(module: VisitFn<'_>, dtype: DType) {
    assert!(dtype.is_float(), "cast: a module's weights must be floating-point, not {dtype}");
    walk(module, &mut |_, entry| match entry {
        Entry::Param(param) => param.cast(dtype),
        Entry::Buffer(buffer) => buffer.cast(dtype),
        _ => {}
    });
}

fn for_each_param(module: VisitFn<'_>, action: fn(&Param)) {
    walk(module, &mut |_, entry| {
        if let Entry::Param(param) = entry {
            action(param);
        }
    });
}

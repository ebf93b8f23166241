//! Networks and other holders of named state: the [`Module`] and [`Stateful`] traits, and the one walk behind them.

mod copy;
mod detail;
mod held;
mod impls;
mod parameters;
#[doc(hidden)]
pub mod skipped;
mod state_dict;
mod summary;
mod visitor;

use std::collections::{BTreeMap, HashSet};

pub use self::copy::Copier;
pub(crate) use self::detail::Detail;
use self::held::Held;
pub use self::parameters::Parameters;
pub use self::state_dict::LeftOut;
pub(crate) use self::state_dict::{Incoming, Policy, SavedState, Shapes};
pub use self::summary::Summary;
pub use self::visitor::{Entry, Visitor};
use crate::{Buffer, DType, Device, Param, Result, Tensor};

/// Anything that keeps its state in [`Param`]s, [`Buffer`]s and [`Hyper`](crate::Hyper)s, and names them.
///
/// Modules, optimisers and schedules are all `Stateful`, and so are tuples and collections of them, so
/// [`save`](crate::save) takes any mix. Numbers, strings and options count as holding nothing.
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

    /// The present value of everything that is saved, by name. A tied parameter appears under each of its names.
    /// While another thread takes compiled steps, it is the state between two of them.
    ///
    /// # Panics
    /// If two different things have one name.
    #[track_caller]
    fn state_dict(&self) -> BTreeMap<String, Tensor> {
        SavedState::of(self).values()
    }

    /// Takes the values of a [`state_dict`](Self::state_dict), by the rules of [`load`](crate::load).
    ///
    /// # Errors
    /// Lists every missing, extra and misshapen tensor, and changes nothing.
    #[track_caller]
    fn load_state_dict(&self, values: BTreeMap<String, Tensor>) -> Result<()> {
        SavedState::of(self).restore(values).map_err(|faults| crate::Error::invalid("load_state_dict", faults))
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
        let (mut seen, mut buffers) = (HashSet::new(), Vec::new());
        Visitor::walk(self, |name, entry| match entry {
            Entry::Buffer(buffer) if seen.insert(buffer.id()) => buffers.push((name.to_owned(), buffer.clone())),
            _ => {}
        });
        buffers
    }

    /// Puts every layer in training mode, which is how layers start.
    fn train(&self) {
        set_training(self, true);
    }

    /// Puts every layer in evaluation mode: dropout is off, and batch norm uses its running statistics.
    ///
    /// Gradients are still recorded; [`no_grad`](crate::no_grad) stops that. [`evaluating`](crate::evaluating) gives
    /// this mode to one closure only.
    fn eval(&self) {
        set_training(self, false);
    }

    /// Forgets the gradient of every parameter.
    fn zero_grad(&self) {
        for_each_param(self, Param::zero_grad);
    }

    /// Stops gradients for every parameter.
    fn freeze(&self) {
        for_each_param(self, Param::freeze);
    }

    /// Undoes [`freeze`](Self::freeze).
    fn unfreeze(&self) {
        for_each_param(self, Param::unfreeze);
    }

    /// Moves every parameter and buffer to `device`.
    ///
    /// # Errors
    /// If the device has no room. What had been moved by then goes back.
    #[track_caller]
    fn to_device(&self, device: Device) -> Result<()> {
        let all = Held::all(self);
        let homes: Vec<_> = all.iter().map(|(_, held)| held.device()).collect();
        let moved = all.iter().try_for_each(|(_, held)| held.to_device(device));
        if moved.is_err() {
            all.iter().zip(homes).try_for_each(|((_, held), home)| held.to_device(home))?;
        }
        moved
    }

    /// Converts every floating-point parameter and buffer to `dtype`. Counters and masks stay as they are.
    ///
    /// # Panics
    /// If `dtype` is not a floating-point type.
    #[track_caller]
    fn cast(&self, dtype: DType) {
        assert!(dtype.is_float(), "cast: a module's weights must be floating-point, not {dtype}");
        Visitor::walk(self, |_, entry| match entry {
            Entry::Param(param) => param.cast(dtype),
            Entry::Buffer(buffer) => buffer.cast(dtype),
            _ => {}
        });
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
        self.copy_state(&mut Copier::of(self))
    }

    /// Takes the values of the parameters and buffers of `source`, as a target network does.
    ///
    /// # Panics
    /// If the two differ in names, shapes or dtypes. Nothing has changed then.
    #[track_caller]
    fn copy_from(&self, source: &Self)
    where
        Self: Sized,
    {
        copy::copy_from(self, source);
    }

    /// Moves every floating-point parameter and buffer the share `weight` of the way to that of `source`, and copies
    /// the others. `weight` is a number or a [`Hyper`](crate::Hyper). A `bf16` or `f16` tensor keeps an unsaved `f32`
    /// copy, in which small moves add up.
    ///
    /// # Panics
    /// If the two differ in names, shapes or dtypes. Nothing has changed then.
    #[track_caller]
    fn lerp_from(&self, source: &Self, weight: impl crate::Operand)
    where
        Self: Sized,
    {
        copy::lerp_from(self, source, &weight);
    }
}

fn set_training(module: &(impl Stateful + ?Sized), training: bool) {
    Visitor::walk(module, |_, entry| {
        if let Entry::Mode(mode) = entry {
            mode.set_training(training);
        }
    });
}

fn for_each_param(module: &(impl Stateful + ?Sized), action: impl Fn(&Param)) {
    Visitor::walk(module, |_, entry| {
        if let Entry::Param(param) = entry {
            action(param);
        }
    });
}

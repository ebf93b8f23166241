//! Parameters, buffers and hyper-parameters seen alike, as named values.

use std::sync::Arc;

use sintered_core::internal::{Saving, StateCell, read_atomically, write_atomically};
use sintered_ir::Spec;

use super::{Entry, Stateful, Visitor};
use crate::{Buffer, DType, Device, Generator, Hyper, Param, Result, State, Tensor, no_grad};

/// A piece of state that has a value. That of a `Hyper` is an `f64` of rank 0, and that of a `Generator` two `i64`.
pub(super) enum Held {
    Param(Param),
    Buffer(Buffer),
    Hyper(Hyper),
    Generator(Generator),
}

impl Held {
    /// Everything in `root` that has a value, once for each of its names.
    pub fn all(root: &(impl Stateful + ?Sized)) -> Vec<(String, Self)> {
        let mut all = Vec::new();
        Visitor::walk(root, |name, entry| {
            let held = match entry {
                Entry::Param(param) => Self::Param(param.clone()),
                Entry::Buffer(buffer) => Self::Buffer(buffer.clone()),
                Entry::Hyper(hyper) => Self::Hyper(hyper.clone()),
                Entry::Generator(generator) => Self::Generator(generator.clone()),
                Entry::Mode(_) | Entry::Layer(_) => return,
            };
            all.push((name.to_owned(), held));
        });
        all
    }

    pub fn id(&self) -> u64 {
        match self {
            Self::Param(param) => param.id(),
            Self::Buffer(buffer) => buffer.id(),
            Self::Hyper(hyper) => hyper.id(),
            Self::Generator(generator) => generator.id(),
        }
    }

    /// The dtype and the shape, which are known without drawing a lazy value.
    pub fn form(&self) -> (DType, Vec<usize>) {
        match self {
            Self::Param(param) => (param.dtype(), param.shape()),
            Self::Buffer(buffer) => (buffer.dtype(), buffer.shape()),
            Self::Hyper(_) => (DType::F64, Vec::new()),
            Self::Generator(_) => (DType::I64, vec![2]),
        }
    }

    pub fn saving(&self) -> Saving {
        if let Self::Buffer(buffer) = self { buffer.saving() } else { Saving::Plain }
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Param(param) => param.device(),
            Self::Buffer(buffer) => buffer.device(),
            Self::Hyper(_) | Self::Generator(_) => Device::cpu(),
        }
    }

    pub fn to_device(&self, device: Device) -> Result<()> {
        match self {
            Self::Param(param) => param.to_device(device),
            Self::Buffer(buffer) => buffer.to_device(device),
            Self::Hyper(_) | Self::Generator(_) => Ok(()),
        }
    }

    fn cell(&self) -> Option<&Arc<StateCell>> {
        match self {
            Self::Param(param) => Some((param as &dyn State).cell()),
            Self::Buffer(buffer) => Some((buffer as &dyn State).cell()),
            Self::Hyper(hyper) => Some(hyper.cell()),
            Self::Generator(_) => None,
        }
    }

    /// The value of each, all at one moment: between two compiled steps, if another thread is taking any.
    pub fn get_all(all: &[&Self]) -> Vec<Tensor> {
        let cells: Vec<_> = all.iter().filter_map(|held| held.cell()).collect();
        let generators = || all.iter().filter(|held| held.cell().is_none()).map(|held| held.get()).collect::<Vec<_>>();
        let (values, positions) = read_atomically(&cells, generators);
        let (mut values, mut positions) = (values.into_iter().flatten(), positions.into_iter());
        all.iter().filter_map(|held| if held.cell().is_some() { values.next() } else { positions.next() }).collect()
    }

    pub fn get(&self) -> Tensor {
        match self {
            Self::Param(param) => no_grad(|| param.tensor()),
            Self::Buffer(buffer) => buffer.tensor(),
            Self::Hyper(hyper) => Tensor::new(hyper.get()),
            Self::Generator(generator) => Tensor::new(generator.position().map(u64::cast_signed)),
        }
    }

    /// A value of the same shape as `dtype`, with this state's layout and on its device. Nothing changes yet.
    pub fn fit(&self, value: &Tensor, dtype: DType) -> Result<Tensor> {
        let state: &dyn State = match self {
            Self::Param(param) => param,
            Self::Buffer(buffer) => buffer,
            Self::Hyper(_) | Self::Generator(_) => return Ok(value.cast(dtype)),
        };
        let (spec, device) = state.cell().describe();
        let layout = if spec.shape() == value.shape() { spec.layout } else { value.spec().packed() };
        value.detach().try_conform(&Spec::new(dtype, layout))?.try_to(device)
    }

    /// Gives each the value that [`Held::fit`] gave, and its dtype. The parameters and buffers change at one moment.
    pub fn take_all(values: Vec<(&Self, Tensor)>) {
        let (mut cells, mut contents) = (Vec::new(), Vec::new());
        for (held, value) in values {
            let content = match held {
                Self::Param(param) => {
                    if param.dtype() != value.dtype() {
                        param.cast(value.dtype());
                    }
                    param.replacement(&value)
                }
                Self::Buffer(buffer) => buffer.replacement(&value),
                Self::Hyper(_) | Self::Generator(_) => {
                    held.set(&value);
                    continue;
                }
            };
            cells.extend(held.cell());
            contents.push(Some(content));
        }
        write_atomically(&cells, contents);
    }

    /// Takes a value of the same shape, in the dtype and on the device that it has now.
    pub fn set(&self, value: &Tensor) {
        match self {
            Self::Param(param) => param.set(value.cast(param.dtype()).to(param.device())),
            Self::Buffer(buffer) => buffer.set(value.cast(buffer.dtype()).to(buffer.device())),
            Self::Hyper(hyper) => hyper.set(value.item()),
            Self::Generator(generator) => {
                let words = value.to_vec::<i64>();
                generator.set_position([words[0], words[1]].map(i64::cast_unsigned));
            }
        }
    }
}

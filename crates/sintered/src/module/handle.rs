//! [`StateHandle`], which lets saving, loading and copying treat every kind of state alike.

use std::sync::Arc;

use sintered_core::internal::{Saving, StateCell, read_atomically, write_atomically};
use sintered_ir::Spec;

use super::Entry;
use super::visitor::{VisitFn, walk};
use crate::{Buffer, DType, Device, Generator, Hyper, Param, Result, State, Tensor, no_grad};

/// A handle to anything whose value can be saved as a tensor. The value of a `Hyper` is an `f64` of rank 0, and that of
/// a `Generator` is two `i64`: its seed and its counter.
pub(super) enum StateHandle {
    Param(Param),
    Buffer(Buffer),
    Hyper(Hyper),
    Generator(Generator),
}

impl StateHandle {
    /// Everything in `root` that has a value, once for each of its names.
    pub fn all(root: VisitFn<'_>) -> Vec<(String, Self)> {
        let mut all = Vec::new();
        walk(root, &mut |name, entry| {
            let handle = match entry {
                Entry::Param(param) => Self::Param(param.clone()),
                Entry::Buffer(buffer) => Self::Buffer(buffer.clone()),
                Entry::Hyper(hyper) => Self::Hyper(hyper.clone()),
                Entry::Generator(generator) => Self::Generator(generator.clone()),
                Entry::Mode(_) | Entry::Layer(_) => return,
            };
            all.push((name.to_owned(), handle));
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

    pub fn dtype(&self) -> DType {
        match self {
            Self::Param(param) => param.dtype(),
            Self::Buffer(buffer) => buffer.dtype(),
            Self::Hyper(_) => DType::F64,
            Self::Generator(_) => DType::I64,
        }
    }

    /// Asking for the shape does not initialise a lazy value.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Param(param) => param.shape(),
            Self::Buffer(buffer) => buffer.shape(),
            Self::Hyper(_) => Vec::new(),
            Self::Generator(_) => vec![2],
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

    /// Reads all the values atomically. If another thread is running compiled steps, they are those between two steps.
    pub fn get_all(handles: &[&Self]) -> Vec<Tensor> {
        let cells: Vec<_> = handles.iter().filter_map(|handle| handle.cell()).collect();
        // A generator has no cell, so it is read while the cells are locked.
        let mut generators = Vec::new();
        let mut read_generators = || {
            for handle in handles.iter().filter(|handle| handle.cell().is_none()) {
                generators.push(handle.get());
            }
        };
        let mut cell_values = read_atomically(&cells, &mut read_generators).into_iter();
        let mut generators = generators.into_iter();
        let next = |handle: &&Self| if handle.cell().is_some() { cell_values.next()? } else { generators.next() };
        handles.iter().filter_map(next).collect()
    }

    pub fn get(&self) -> Tensor {
        match self {
            Self::Param(param) => no_grad(|| param.tensor()),
            Self::Buffer(buffer) => buffer.tensor(),
            Self::Hyper(hyper) => Tensor::new(hyper.get()),
            Self::Generator(generator) => Tensor::new(generator.position().map(u64::cast_signed)),
        }
    }

    /// Converts `value` to `dtype`, and to this state's layout and device, ready for [`StateHandle::set_all`].
    pub fn prepare(&self, value: &Tensor, dtype: DType) -> Result<Tensor> {
        let state: &dyn State = match self {
            Self::Param(param) => param,
            Self::Buffer(buffer) => buffer,
            Self::Hyper(_) | Self::Generator(_) => return Ok(value.cast(dtype)),
        };
        let (spec, device) = state.cell().describe();
        let layout = if spec.shape() == value.shape() { spec.layout } else { value.spec().packed() };
        value.detach().try_conform(&Spec::new(dtype, layout))?.try_to(device)
    }

    /// Stores values from [`StateHandle::prepare`], whose dtypes the state takes on. The parameters and buffers change
    /// atomically.
    pub fn set_all(values: Vec<(&Self, Tensor)>) {
        let (mut cells, mut contents) = (Vec::new(), Vec::new());
        for (handle, value) in values {
            let content = match handle {
                Self::Param(param) => {
                    if param.dtype() != value.dtype() {
                        param.cast(value.dtype());
                    }
                    param.replacement(&value)
                }
                Self::Buffer(buffer) => buffer.replacement(&value),
                Self::Hyper(_) | Self::Generator(_) => {
                    handle.set(&value);
                    continue;
                }
            };
            cells.extend(handle.cell());
            contents.push(Some(content));
        }
        write_atomically(&cells, &mut contents);
    }

    /// Stores a value of the same shape. The state keeps its dtype and its device.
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

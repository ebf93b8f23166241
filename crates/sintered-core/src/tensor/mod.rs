//! The [`Tensor`] type: a dtype and layout over shared memory, and its place in the autograd graph. Its ops are in
//! [`crate::ops`].

mod arguments;
mod create;
mod element;
mod print;
mod read;

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock, Weak};

pub use arguments::Argument;
pub use arguments::existing_axis;
pub use arguments::sizes;
pub use arguments::{Axes, Integer, Keep, Operand, Scalar, Shape};
pub(crate) use arguments::{axis_among, axis_index, axis_set, sealed};
pub use create::Steps;
pub use element::{Element, Nested};
use sintered_ir::backend::{InputLocation, Memory};
use sintered_ir::{Fault, Invalid, Layout, Spec};

use crate::autograd::Edge;
use crate::error::{InOp, OrPanic};
use crate::trace::{self, Symbol};
use crate::{DType, Device};

/// An immutable array of numbers with up to 32 axes.
///
/// Cloning is cheap and shares the elements, as do views such as [`reshape`](Self::reshape) and
/// [`narrow`](Self::narrow). Arithmetic broadcasts as in NumPy. Operands must share a dtype and a device, but a Rust
/// number takes the dtype of the tensor beside it.
///
/// ```
/// # use sintered::prelude::*;
/// let x = Tensor::arange(6.0).reshape((2, -1));
/// let y = (2.0 * &x - x.mean_axis(Keep(-1))).relu();
/// assert_eq!(y.to_vec::<f32>(), [0.0, 1.0, 3.0, 2.0, 4.0, 6.0]);
/// ```
#[derive(Clone)]
pub struct Tensor {
    value: Arc<Value>,
    origin: Option<Edge>,
}

struct Value {
    spec: Spec,
    /// The hash of `spec`, which every op on this tensor needs.
    fingerprint: u64,
    device: Device,
    data: Data,
}

enum Data {
    /// With the number of elements before the first.
    Memory(Arc<dyn Memory>, usize),
    /// With the value that it is given if it outlives its trace, and that can be known.
    Placeholder(Symbol, OnceLock<Arc<Value>>),
}

/// Keeps a tensor's [address](Tensor::address) from being used again, without keeping its memory.
pub(crate) struct Identity(Weak<Value>);

impl Identity {
    /// The tensor, untracked, if anybody still holds it.
    pub fn tensor(&self) -> Option<Tensor> {
        Some(Tensor { value: self.0.upgrade()?, origin: None })
    }
}

fn fingerprint(spec: &Spec) -> u64 {
    foldhash::fast::FixedState::default().hash_one(spec)
}

impl Tensor {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.value.spec.shape()
    }

    /// The size of one axis. A negative axis counts from the end.
    #[track_caller]
    pub fn size(&self, axis: impl Integer) -> usize {
        self.shape()[existing_axis("size", axis, self.shape()).or_panic()]
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.value.spec.rank()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.value.spec.numel()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.value.spec.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.value.device
    }

    /// Whether the elements lie in row-major order, without gaps. No result depends on this.
    pub fn is_contiguous(&self) -> bool {
        self.value.spec.is_contiguous()
    }

    /// Whether a backward pass can go through this tensor.
    pub fn requires_grad(&self) -> bool {
        self.origin.is_some()
    }

    /// The same elements, through which no gradient flows.
    pub fn detach(&self) -> Self {
        self.with_origin(None)
    }

    /// As [`detach`](Self::detach), without another handle.
    pub(crate) fn into_detached(self) -> Self {
        Self { value: self.value, origin: None }
    }

    #[doc(hidden)]
    pub fn spec(&self) -> &Spec {
        &self.value.spec
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        self.value.fingerprint
    }

    pub(crate) fn origin(&self) -> Option<&Edge> {
        self.origin.as_ref()
    }

    pub(crate) fn with_origin(&self, origin: Option<Edge>) -> Self {
        Self { value: self.value.clone(), origin }
    }

    pub(crate) fn set_origin(&mut self, origin: Edge) {
        self.origin = Some(origin);
    }

    /// The same for all clones of a tensor, tracked or not, and different from that of any other that is alive.
    #[doc(hidden)]
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.value).addr()
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity(Arc::downgrade(&self.value))
    }

    fn assemble(spec: Spec, device: Device, data: Data) -> Self {
        let fingerprint = fingerprint(&spec);
        Self { value: Arc::new(Value { spec, fingerprint, device, data }), origin: None }
    }

    /// A tensor with arbitrary elements, to be written through [`Tensor::memory_mut`].
    pub(crate) fn allocate(spec: Spec, device: Device) -> Result<Self, Fault> {
        let memory = device.backend().allocate(spec.bytes())?;
        Ok(Self::assemble(spec, device, Data::Memory(memory, 0)))
    }

    /// Makes this a contiguous CPU tensor of `shape`, and gives its elements, which are arbitrary. Its memory is kept if
    /// that is large enough and nobody else can see it.
    pub(crate) fn recycle<T: Element + bytemuck::Pod>(&mut self, shape: &[usize]) -> crate::Result<&mut [T]> {
        let spec = Spec::contiguous(T::DTYPE, shape).in_op("tensor")?;
        let bytes = spec.bytes();
        self.origin = None;
        let fits = self.device().is_cpu() && self.memory_mut().is_some_and(|memory| memory.size() >= bytes);
        match Arc::get_mut(&mut self.value).filter(|_| fits) {
            Some(value) => (value.fingerprint, value.spec) = (fingerprint(&spec), spec),
            None => *self = Self::allocate(spec, Device::cpu()).in_op("tensor")?,
        }
        let memory = self.memory_mut().and_then(|memory| memory.host_mut()).expect("this CPU memory is ours to write");
        Ok(if bytes == 0 { &mut [] } else { bytemuck::cast_slice_mut(&mut memory[..bytes]) })
    }

    /// An untracked tensor on `device` with the same elements in the same layout. It is copied only if it is elsewhere.
    pub(crate) fn transfer(&self, device: Device) -> Result<Self, Fault> {
        if device == self.device() {
            return Ok(self.detach());
        }
        let ((memory, offset), bytes) = (self.memory()?, self.spec().bytes());
        let memory = device.fetch(self.device(), memory, if bytes == 0 { 0 } else { offset }, bytes)?;
        Ok(Self::assemble(self.spec().clone(), device, Data::Memory(memory, 0)))
    }

    pub(crate) fn placeholder(spec: Spec, device: Device, symbol: Symbol) -> Self {
        Self::assemble(spec, device, Data::Placeholder(symbol, OnceLock::new()))
    }

    /// Turns this placeholder, and all its clones, into the tensor `value`, which has the same spec and device.
    pub(crate) fn fill_in(&self, value: &Self) {
        assert!(self.spec() == value.spec() && self.device() == value.device(), "{value:?} is not like {self:?}");
        if let Data::Placeholder(_, filled) = &self.value.data {
            filled.get_or_init(|| value.value.clone());
        }
    }

    /// What this tensor stands for in a trace, if it is a placeholder.
    pub(crate) fn symbol(&self) -> Option<Symbol> {
        match &self.value.data {
            Data::Placeholder(symbol, filled) if filled.get().is_none() => Some(*symbol),
            _ => None,
        }
    }

    fn shared_memory(&self) -> Result<(&Arc<dyn Memory>, usize), Invalid> {
        match &self.value.data {
            Data::Memory(memory, offset) => Ok((memory, *offset)),
            Data::Placeholder(symbol, filled) => match filled.get().map(|value| &value.data) {
                Some(Data::Memory(memory, offset)) => Ok((memory, *offset)),
                _ => Err(trace::no_elements(*symbol)),
            },
        }
    }

    /// An untracked view of the same memory, starting `offset` elements after this tensor's first.
    #[doc(hidden)]
    pub fn with_layout(&self, layout: Layout, offset: usize) -> Result<Self, Invalid> {
        let (memory, start) = self.shared_memory()?;
        Ok(Self::assemble(Spec::new(self.dtype(), layout), self.device(), Data::Memory(memory.clone(), start + offset)))
    }

    /// The memory, and the bytes in it before the first element.
    pub(crate) fn memory(&self) -> Result<(&dyn Memory, usize), Invalid> {
        self.shared_memory().map(|(memory, offset)| (&**memory, offset * self.dtype().size()))
    }

    pub(crate) fn location(&self) -> Result<InputLocation<'_>, Invalid> {
        self.memory().map(|(memory, offset)| InputLocation::Memory(memory, offset))
    }

    /// The memory, if this tensor starts it and nobody else can see it.
    pub(crate) fn memory_mut(&mut self) -> Option<&mut dyn Memory> {
        match &mut Arc::get_mut(&mut self.value)?.data {
            Data::Memory(memory, 0) => Arc::get_mut(memory),
            _ => None,
        }
    }
}

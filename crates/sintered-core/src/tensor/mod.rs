//! The [`Tensor`] type: a dtype and layout over shared memory, and its place in the autograd graph. Its ops are in
//! [`crate::ops`].

mod arguments;
mod create;
mod element;
mod print;
mod read;

use std::fmt;
use std::hash::BuildHasher;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock, Weak};

pub use arguments::{Argument, Axes, Integer, Keep, Operand, Scalar, Shape, existing_axis, sizes};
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
    inner: Arc<TensorInner>,
    grad_edge: GradEdge,
}

/// The output of the autograd node that computed a tensor, like PyTorch's `grad_fn`. `None` if it requires no gradient.
///
/// It is dropped out of line, since a copy of that code wherever a tensor is dropped would lengthen every build.
#[derive(Clone)]
struct GradEdge(ManuallyDrop<Option<Edge>>);

impl GradEdge {
    fn new(edge: Option<Edge>) -> Self {
        Self(ManuallyDrop::new(edge))
    }
}

impl Drop for GradEdge {
    #[inline(never)]
    fn drop(&mut self) {
        *self.0 = None;
    }
}

struct TensorInner {
    spec: Spec,
    /// The hash of `spec`, which every op on this tensor needs.
    fingerprint: u64,
    device: Device,
    storage: Storage,
}

enum Storage {
    /// Real memory, and the offset of the tensor's first element in it, counted in elements.
    Memory(Arc<dyn Memory>, usize),
    /// A value in a trace, which has no memory. If the tensor outlives its trace and its elements can be computed, the
    /// cell is filled with them.
    Placeholder(Symbol, OnceLock<Arc<TensorInner>>),
}

/// Everything about a tensor but its elements: the dtype, the layout and the device.
#[derive(Clone, PartialEq, Hash)]
pub(crate) struct TensorMeta {
    pub spec: Spec,
    pub device: Device,
}

impl TensorMeta {
    pub fn of(x: &Tensor) -> Self {
        Self { spec: x.spec().clone(), device: x.device() }
    }

    pub fn matches(&self, x: &Tensor) -> bool {
        self.spec == *x.spec() && self.device == x.device()
    }
}

impl fmt::Display for TensorMeta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.spec, self.device)
    }
}

/// A weak handle to a tensor. It does not keep the elements alive, but no other tensor can take its
/// [address](Tensor::address).
pub(crate) struct WeakTensor(Weak<TensorInner>);

impl WeakTensor {
    /// The tensor, detached, if anybody still holds it.
    pub fn tensor(&self) -> Option<Tensor> {
        Some(Tensor { inner: self.0.upgrade()?, grad_edge: GradEdge::new(None) })
    }
}

fn fingerprint(spec: &Spec) -> u64 {
    foldhash::fast::FixedState::default().hash_one(spec)
}

impl Tensor {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.inner.spec.shape()
    }

    /// The size of one axis. A negative axis counts from the end.
    #[track_caller]
    pub fn size(&self, axis: impl Integer) -> usize {
        self.shape()[existing_axis("size", axis, self.shape()).or_panic()]
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.inner.spec.rank()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.inner.spec.numel()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.inner.spec.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.inner.device
    }

    /// Whether the elements lie in row-major order, without gaps. No result depends on this.
    pub fn is_contiguous(&self) -> bool {
        self.inner.spec.is_contiguous()
    }

    /// Whether a backward pass can go through this tensor.
    pub fn requires_grad(&self) -> bool {
        self.grad_edge.0.is_some()
    }

    /// The same elements, through which no gradient flows.
    pub fn detach(&self) -> Self {
        self.with_grad_edge(None)
    }

    /// As [`detach`](Self::detach), but without cloning the handle, so that the memory can still be reused in place.
    pub(crate) fn into_detached(self) -> Self {
        Self { inner: self.inner, grad_edge: GradEdge::new(None) }
    }

    #[doc(hidden)]
    pub fn spec(&self) -> &Spec {
        &self.inner.spec
    }

    /// Whether the two have the same dtype, shape and device. Their strides may differ.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.dtype() == other.dtype() && self.shape() == other.shape() && self.device() == other.device()
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        self.inner.fingerprint
    }

    pub(crate) fn grad_edge(&self) -> Option<&Edge> {
        self.grad_edge.0.as_ref()
    }

    pub(crate) fn with_grad_edge(&self, grad_edge: Option<Edge>) -> Self {
        Self { inner: self.inner.clone(), grad_edge: GradEdge::new(grad_edge) }
    }

    pub(crate) fn set_grad_edge(&mut self, grad_edge: Edge) {
        *self.grad_edge.0 = Some(grad_edge);
    }

    /// A number that identifies the tensor. Its clones and detached copies share it, and no other live tensor has it.
    #[doc(hidden)]
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.inner).addr()
    }

    pub(crate) fn downgrade(&self) -> WeakTensor {
        WeakTensor(Arc::downgrade(&self.inner))
    }

    fn assemble(spec: Spec, device: Device, storage: Storage) -> Self {
        let fingerprint = fingerprint(&spec);
        Self { inner: Arc::new(TensorInner { spec, fingerprint, device, storage }), grad_edge: GradEdge::new(None) }
    }

    /// An uninitialised tensor, to be written through [`Tensor::memory_mut`].
    pub(crate) fn allocate(spec: Spec, device: Device) -> Result<Self, Fault> {
        let memory = device.backend().allocate(spec.bytes())?;
        Ok(Self::assemble(spec, device, Storage::Memory(memory, 0)))
    }

    /// Turns this into an uninitialised, contiguous CPU tensor of `shape`, and returns its elements for writing. The
    /// old memory is reused if it is large enough and not shared.
    pub(crate) fn recycle<T: Element + bytemuck::Pod>(&mut self, shape: &[usize]) -> crate::Result<&mut [T]> {
        let spec = Spec::contiguous(T::DTYPE, shape).in_op("tensor")?;
        let bytes = spec.bytes();
        *self.grad_edge.0 = None;
        let fits = self.device().is_cpu() && self.memory_mut().is_some_and(|memory| memory.size() >= bytes);
        match Arc::get_mut(&mut self.inner).filter(|_| fits) {
            Some(value) => (value.fingerprint, value.spec) = (fingerprint(&spec), spec),
            None => *self = Self::allocate(spec, Device::cpu()).in_op("tensor")?,
        }
        let memory = self.memory_mut().and_then(|memory| memory.host_mut()).expect("this CPU memory is ours to write");
        Ok(if bytes == 0 { &mut [] } else { bytemuck::cast_slice_mut(&mut memory[..bytes]) })
    }

    /// A detached tensor on `device` with the same elements and layout. It is copied only if it is on another device.
    pub(crate) fn transfer(&self, device: Device) -> Result<Self, Fault> {
        if device == self.device() {
            return Ok(self.detach());
        }
        let ((memory, offset), bytes) = (self.memory()?, self.spec().bytes());
        let memory = device.fetch(self.device(), memory, if bytes == 0 { 0 } else { offset }, bytes)?;
        Ok(Self::assemble(self.spec().clone(), device, Storage::Memory(memory, 0)))
    }

    pub(crate) fn placeholder(spec: Spec, device: Device, symbol: Symbol) -> Self {
        Self::assemble(spec, device, Storage::Placeholder(symbol, OnceLock::new()))
    }

    /// Turns this placeholder, and all its clones, into the tensor `value`, which has the same spec and device.
    pub(crate) fn fill_in(&self, value: &Self) {
        assert!(self.spec() == value.spec() && self.device() == value.device(), "{value:?} is not like {self:?}");
        if let Storage::Placeholder(_, filled) = &self.inner.storage {
            filled.get_or_init(|| value.inner.clone());
        }
    }

    /// What this tensor stands for in a trace, if it is a placeholder.
    pub(crate) fn symbol(&self) -> Option<Symbol> {
        match &self.inner.storage {
            Storage::Placeholder(symbol, filled) if filled.get().is_none() => Some(*symbol),
            _ => None,
        }
    }

    fn shared_memory(&self) -> Result<(&Arc<dyn Memory>, usize), Invalid> {
        match &self.inner.storage {
            Storage::Memory(memory, offset) => Ok((memory, *offset)),
            Storage::Placeholder(symbol, filled) => match filled.get().map(|value| &value.storage) {
                Some(Storage::Memory(memory, offset)) => Ok((memory, *offset)),
                _ => Err(trace::no_elements(*symbol)),
            },
        }
    }

    /// A detached view of the same memory, which starts `offset` elements after this tensor's first.
    #[doc(hidden)]
    pub fn with_layout(&self, layout: Layout, offset: usize) -> Result<Self, Invalid> {
        let (memory, start) = self.shared_memory()?;
        Ok(Self::assemble(
            Spec::new(self.dtype(), layout),
            self.device(),
            Storage::Memory(memory.clone(), start + offset),
        ))
    }

    /// The memory, and the offset of the first element in bytes.
    pub(crate) fn memory(&self) -> Result<(&dyn Memory, usize), Invalid> {
        self.shared_memory().map(|(memory, offset)| (&**memory, offset * self.dtype().size()))
    }

    pub(crate) fn location(&self) -> Result<InputLocation<'_>, Invalid> {
        self.memory().map(|(memory, offset)| InputLocation::Memory(memory, offset))
    }

    /// The memory for writing, if nothing else shares it and the tensor starts at its first byte.
    pub(crate) fn memory_mut(&mut self) -> Option<&mut dyn Memory> {
        match &mut Arc::get_mut(&mut self.inner)?.storage {
            Storage::Memory(memory, 0) => Arc::get_mut(memory),
            _ => None,
        }
    }
}

//! Reading a tensor's elements on the host, and moving them between devices.

use std::sync::Arc;

use sintered_ir::{Number, Spec};

use crate::autograd::{BackwardFn, attach_rule, edges};
use crate::error::{InOp, OrPanic, require};
use crate::{Device, Element, Result, Tensor, trace};

impl Tensor {
    /// The value of a tensor with one element.
    #[track_caller]
    pub fn item(&self) -> f64 {
        self.try_item().or_panic()
    }

    /// As [`item`](Self::item), with an error in place of a panic.
    pub fn try_item(&self) -> Result<f64> {
        require!(self.numel() == 1, "item", "needs one element, but the shape is {:?}", self.shape());
        let mut bytes = [0; 8];
        let materialized = trace::materialized(self)?;
        let (memory, offset) = materialized.memory().in_op("item")?;
        materialized.device().backend().download(memory, offset, &mut bytes[..self.dtype().size()]).in_op("item")?;
        Ok(Number::read(self.dtype(), &bytes).to_f64())
    }

    /// The elements in row-major order. `T` must match the dtype.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        self.try_to_vec().or_panic()
    }

    /// As [`to_vec`](Self::to_vec), with an error in place of a panic.
    pub fn try_to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let (have, want) = (self.dtype(), T::DTYPE);
        require!(have == want, "to_vec", "the tensor holds {have}, not {want}; convert it with `cast`");
        let host = self.to_contiguous_host("to_vec")?;
        Ok(host.as_slice().unwrap_or_default().to_vec())
    }

    /// The bytes of the elements, in row-major order and native byte order.
    #[track_caller]
    pub fn to_bytes(&self) -> Vec<u8> {
        self.to_contiguous_host("to_bytes").or_panic().host_bytes().unwrap_or_default().to_vec()
    }

    /// The elements without a copy, if the tensor is contiguous, on the CPU and of this type.
    #[track_caller]
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        self.memory().in_op("as_slice").or_panic();
        self.host_bytes().filter(|_| self.dtype() == T::DTYPE).map(bytemuck::checked::cast_slice)
    }

    /// This tensor on `device`. Gradients flow back across the move.
    #[track_caller]
    pub fn to(&self, device: Device) -> Self {
        self.try_to(device).or_panic()
    }

    /// As [`to`](Self::to), with an error in place of a panic.
    pub fn try_to(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.clone());
        }
        let from = self.device();
        let dense = self.detach().try_conform(&Spec::new(self.dtype(), self.spec().packed())).in_op("to")?;
        // A compiled function does all its work on one device. So in a trace, a move only relabels the tensor's device.
        let recorded = dense.symbol().is_some() || dense.as_number().is_some();
        let moved = match trace::with(|trace| recorded.then(|| trace.moved(&dense, device))).flatten() {
            Some(placeholder) => placeholder.in_op("to")?,
            None => dense.transfer(device).in_op("to")?,
        };
        let back: BackwardFn = Arc::new(move |g, _, _| Ok(vec![Some(g[0].try_to(from)?)]));
        Ok(attach_rule("to", edges(&[self]), None, [moved].into_iter().collect(), back).swap_remove(0))
    }

    pub(crate) fn to_contiguous_host(&self, op: &str) -> Result<Self> {
        let materialized = trace::materialized(self)?;
        materialized.memory().in_op(op)?;
        let spec = Spec::contiguous(self.dtype(), self.shape()).in_op(op)?;
        trace::suspended(|| materialized.detach().try_conform(&spec)?.try_to(Device::cpu())).in_op(op)
    }

    /// The memory from the first element to the last, if it is on the host.
    fn host_span(&self) -> Option<&[u8]> {
        if self.symbol().is_some() {
            return None;
        }
        let (memory, offset) = self.memory().ok()?;
        // An empty view may start beyond the end of its memory.
        let offset = if self.numel() == 0 { 0 } else { offset };
        Some(&memory.host()?[offset..][..self.spec().bytes()])
    }

    pub(crate) fn host_bytes(&self) -> Option<&[u8]> {
        self.host_span().filter(|_| self.is_contiguous())
    }

    /// Whether two tensors of one spec hold the same bits.
    pub(crate) fn has_same_bits(&self, other: &Self) -> Result<bool> {
        let [(ours, our_offset), (theirs, their_offset)] =
            [self.memory().in_op("compile")?, other.memory().in_op("compile")?];
        if std::ptr::addr_eq(ours, theirs) && our_offset == their_offset {
            return Ok(true);
        }
        let [ours, theirs] = [self, other].map(|x| x.transfer(Device::cpu()).in_op("compile"));
        Ok(ours?.host_span() == theirs?.host_span())
    }

    /// The value of a tensor on the host that is a single number, or a single number broadcast to a shape.
    pub(crate) fn as_number(&self) -> Option<Number> {
        self.host_span().filter(|_| self.spec().is_uniform()).map(|bytes| Number::read(self.dtype(), bytes))
    }
}

//! Reading a tensor's elements on the host, and moving them between devices.

use sintered_ir::{Number, Spec};

use crate::error::{InOp, OrPanic, require};
use crate::{Device, Element, Result, Tensor};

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
        self.download("item", &mut bytes[..self.dtype().size()])?;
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
        let host = self.on_host_in_order("to_vec")?;
        Ok(host.as_slice().unwrap_or_default().to_vec())
    }

    /// The bytes of the elements, in row-major order and native byte order.
    #[track_caller]
    pub fn to_bytes(&self) -> Vec<u8> {
        self.on_host_in_order("to_bytes").or_panic().host_bytes().unwrap_or_default().to_vec()
    }

    /// The elements without a copy, if the tensor is contiguous, on the CPU and of this type.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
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
        let mut bytes = vec![0; dense.spec().bytes()];
        dense.download("to", &mut bytes)?;
        let mut moved = Self::allocate(dense.spec().clone(), device).in_op("to")?;
        device.backend().upload(&bytes, moved.memory_mut().expect("new memory is ours to write")).in_op("to")?;
        Ok(crate::autograd::attach_rule("to", &[self], [moved].into_iter().collect(), move |g| {
            vec![Some(g[0].to(from))]
        })
        .swap_remove(0))
    }

    fn on_host_in_order(&self, op: &str) -> Result<Self> {
        let spec = Spec::contiguous(self.dtype(), self.shape()).in_op(op)?;
        self.detach().try_conform(&spec).and_then(|ordered| ordered.try_to(Device::cpu())).in_op(op)
    }

    fn host_bytes(&self) -> Option<&[u8]> {
        let start = if self.numel() == 0 { 0 } else { self.value.offset * self.dtype().size() };
        self.value.memory.host().filter(|_| self.is_contiguous()).map(|bytes| &bytes[start..][..self.spec().bytes()])
    }

    /// Copies memory as it lies, from the first element.
    fn download(&self, op: &str, to: &mut [u8]) -> Result<()> {
        self.device().backend().download(&*self.value.memory, self.value.offset * self.dtype().size(), to).in_op(op)
    }
}

//! Ops with a kernel that the user writes.

mod kernel;

use std::any::TypeId;
use std::sync::Arc;

use sintered_ir::Spec;

pub(crate) use self::kernel::{CustomOpCall, RunningPlan, refuse_deadlock};
use self::kernel::{UserOp, apply};
use crate::{DType, Element, Error, GradContext, Result, Tensor};

/// An op with a kernel of your own, for what tensor ops cannot express or would do slowly. It works eagerly and
/// compiled.
///
/// Its results must depend only on its inputs and its own fields. A guard cannot see whether those fields have changed,
/// so a compiled function that applies an op with fields is traced on every call.
///
/// An elementwise function needs no kernel. Write it in tensor ops or as a [`Formula`](crate::Formula), and it can be
/// fused with the ops around it, which a custom kernel cannot.
///
/// ```
/// use sintered::{CpuInput, CpuOutput, CustomOp, GradContext, Result, TensorType, prelude::*};
///
/// struct Reverse;
///
/// impl CustomOp for Reverse {
///     fn name(&self) -> &'static str {
///         "reverse"
///     }
///
///     fn output_types(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>> {
///         Ok(vec![TensorType::new(DType::F32, inputs[0].shape())])
///     }
///
///     fn run_cpu(&self, inputs: &[CpuInput], outputs: &mut [CpuOutput]) -> Result<()> {
///         let output = outputs[0].data_mut::<f32>()?;
///         output.copy_from_slice(inputs[0].data()?);
///         output.reverse();
///         Ok(())
///     }
///
///     fn backward(&self, context: &GradContext) -> Result<Vec<Option<Tensor>>> {
///         Ok(vec![Reverse.apply(&[context.grad(0)])?.pop()])
///     }
/// }
///
/// let y = Reverse.apply(&[&Tensor::arange(3.0)])?.remove(0);
/// assert_eq!(y.to_vec::<f32>(), [2.0, 1.0, 0.0]);
/// # Ok::<(), sintered::Error>(())
/// ```
pub trait CustomOp: Send + Sync + 'static {
    /// The name that errors, plans and profiles show.
    fn name(&self) -> &'static str;

    /// Checks the inputs, and gives the dtype and shape of each output.
    fn output_types(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>>;

    /// Computes the outputs, which start as zeros. If it fails inside a compiled function, that call changes nothing.
    ///
    /// Pass the value of a [`Param`](crate::Param) or other state as an input. A compiled function has its state locked
    /// while this runs, so it panics if this reads what the function writes, or writes what it uses.
    fn run_cpu(&self, inputs: &[CpuInput<'_>], outputs: &mut [CpuOutput<'_>]) -> Result<()>;

    /// The kernel that computes the outputs on a GPU. By default there is none, and the op is refused there.
    #[cfg(feature = "cuda")]
    fn cuda_kernel(&self, _inputs: &[TensorType]) -> Option<crate::CudaKernel> {
        None
    }

    /// The gradient of each input, as for [`custom_grad`](crate::custom_grad). By default there is none, and a backward
    /// pass that needs one fails.
    fn backward(&self, _context: &GradContext<'_>) -> Result<Vec<Option<Tensor>>> {
        Err(Error::invalid(self.name(), "has no derivative; implement `CustomOp::backward`, or `detach` its inputs"))
    }

    /// Applies the op.
    fn apply(self, inputs: &[&Tensor]) -> Result<Vec<Tensor>>
    where
        Self: Sized,
    {
        apply(UserOp { op: Arc::new(self), type_id: TypeId::of::<Self>(), has_fields: size_of::<Self>() > 0 }, inputs)
    }
}

/// The dtype and shape of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    dtype: DType,
    shape: Vec<usize>,
}

impl TensorType {
    /// Pairs a dtype with a shape.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

/// An input of a [`CustomOp`] on the CPU.
#[derive(Debug)]
pub struct CpuInput<'a>(&'a Spec, &'a [u8]);

/// An output of a [`CustomOp`] on the CPU.
#[derive(Debug)]
pub struct CpuOutput<'a>(&'a Spec, &'a mut [u8]);

fn check_element<T: Element>(spec: &Spec) -> Result<()> {
    if spec.dtype == T::DTYPE {
        Ok(())
    } else {
        Err(Error::other(format!("the tensor holds {}, not {}", spec.dtype, T::DTYPE)))
    }
}

impl CpuInput<'_> {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The elements in row-major order, or an error if they are not `T`.
    pub fn data<T: Element>(&self) -> Result<&[T]> {
        check_element::<T>(self.0).map(|()| bytemuck::checked::try_cast_slice(self.1).unwrap_or_default())
    }
}

impl CpuOutput<'_> {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The elements in row-major order, or an error if they are not `T`.
    pub fn data_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        check_element::<T>(self.0).map(|()| bytemuck::checked::try_cast_slice_mut(self.1).unwrap_or_default())
    }
}

//! Making tensors from host data, constants and ranges. Constructors put them on the CPU.

use std::ops::Range;

use sintered_ir::op::Iota;
use sintered_ir::{Layout, Number, Spec};
use smallvec::smallvec;

use super::sealed::Operand as _;
use super::{Argument, sizes};
use crate::dispatch::apply;
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::{DType, Device, Element, Nested, Result, Scalar, Shape, Tensor};

impl Tensor {
    /// From a number or nested arrays. Untyped literals make `f64` or `i32` data.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([[1.0f32, 2.0, 3.0]]).shape(), [1, 3]);
    /// ```
    #[track_caller]
    pub fn new<N: Nested>(data: N) -> Self {
        let (mut shape, mut elements) = (Vec::new(), Vec::new());
        N::push_shape(&mut shape);
        data.push_elements(&mut elements);
        Self::from_vec(elements, shape)
    }

    /// From elements in row-major order.
    #[track_caller]
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: impl Shape) -> Self {
        Self::try_from_slice(&elements, shape).in_op("from_vec").or_panic()
    }

    /// From a copy of elements in row-major order.
    #[track_caller]
    pub fn from_slice<T: Element>(elements: &[T], shape: impl Shape) -> Self {
        Self::try_from_slice(elements, shape).or_panic()
    }

    /// As [`from_slice`](Self::from_slice), for a shape that comes from outside.
    pub fn try_from_slice<T: Element>(elements: &[T], shape: impl Shape) -> Result<Self> {
        Self::copy_of(bytemuck::cast_slice(elements), T::DTYPE, &shape.list())
    }

    #[inline(never)]
    fn copy_of(elements: &[u8], dtype: DType, shape: &[i64]) -> Result<Self> {
        let spec = new_spec("from_slice", dtype, shape)?;
        let (have, want) = (elements.len() / dtype.size(), spec.numel());
        require!(have == want, "from_slice", "shape {:?} needs {want} elements, but there are {have}", spec.shape());
        Self::on_host(spec, &mut |bytes| {
            bytes.copy_from_slice(elements);
            Ok(())
        })
    }

    /// Lets `fill` write the elements in row-major order, straight into the tensor's memory. They start as zeros.
    pub fn from_fill<T: Element>(shape: impl Shape, fill: impl FnOnce(&mut [T]) -> Result<()>) -> Result<Self> {
        Self::from_fill_bytes(T::DTYPE, shape, |bytes| fill(bytemuck::checked::cast_slice_mut(bytes)))
    }

    /// As [`from_fill`](Self::from_fill), in bytes of native order. For `bool`, any byte but 0 is `true`.
    pub fn from_fill_bytes(
        dtype: DType,
        shape: impl Shape,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let mut fill = Some(fill);
        Self::zeroed_and_filled(dtype, &shape.list(), &mut |bytes| fill.take().map_or(Ok(()), |fill| fill(bytes)))
    }

    #[inline(never)]
    fn zeroed_and_filled(dtype: DType, shape: &[i64], fill: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<Self> {
        Self::on_host(new_spec("from_fill", dtype, shape)?, &mut |bytes| {
            bytes.fill(0);
            fill(bytes)?;
            if dtype == DType::Bool {
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            Ok(())
        })
    }

    fn on_host(spec: Spec, fill: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<Self> {
        let mut tensor = Self::allocate(spec, Device::cpu()).in_op("tensor")?;
        fill(tensor.memory_mut().and_then(|memory| memory.host_mut()).expect("new CPU memory is ours to write"))?;
        Ok(tensor)
    }

    /// A tensor of rank 0 in the dtype of the number's kind.
    #[doc(hidden)]
    pub fn from_number(number: Number) -> Self {
        let dtype = number.kind().dtype();
        let write = &mut |bytes: &mut [u8]| {
            number.write(dtype, bytes);
            Ok(())
        };
        Self::on_host(Spec::new(dtype, Layout::default()), write).or_panic()
    }

    /// `f32` zeros.
    #[track_caller]
    pub fn zeros(shape: impl Shape) -> Self {
        Self::constant("zeros", DType::F32, Device::cpu(), &shape.list(), 0.argument()).or_panic()
    }

    /// `f32` ones.
    #[track_caller]
    pub fn ones(shape: impl Shape) -> Self {
        Self::constant("ones", DType::F32, Device::cpu(), &shape.list(), 1.argument()).or_panic()
    }

    /// One value everywhere: `f32` for a float, `i64` for an integer and `bool` for a `bool`.
    #[track_caller]
    pub fn full(shape: impl Shape, value: impl Scalar) -> Self {
        Self::constant("full", default_dtype(&value.argument()), Device::cpu(), &shape.list(), value.argument())
            .or_panic()
    }

    /// Zeros with this tensor's shape, dtype and device.
    #[track_caller]
    pub fn zeros_like(&self) -> Self {
        self.full_like(0)
    }

    /// Ones with this tensor's shape, dtype and device.
    #[track_caller]
    pub fn ones_like(&self) -> Self {
        self.full_like(1)
    }

    /// One value everywhere, with this tensor's shape, dtype and device.
    #[track_caller]
    pub fn full_like(&self, value: impl Scalar) -> Self {
        Self::filled(&Spec::new(self.dtype(), self.spec().packed()), self.device(), value).in_op("full_like").or_panic()
    }

    /// Zeros with this tensor's dtype and device.
    #[track_caller]
    pub fn new_zeros(&self, shape: impl Shape) -> Self {
        self.new_full(shape, 0)
    }

    /// Ones with this tensor's dtype and device.
    #[track_caller]
    pub fn new_ones(&self, shape: impl Shape) -> Self {
        self.new_full(shape, 1)
    }

    /// One value everywhere, with this tensor's dtype and device.
    #[track_caller]
    pub fn new_full(&self, shape: impl Shape, value: impl Scalar) -> Self {
        Self::constant("new_full", self.dtype(), self.device(), &shape.list(), value.argument()).or_panic()
    }

    fn constant(op: &str, dtype: DType, device: Device, shape: &[i64], value: Argument<'_>) -> Result<Self> {
        Self::filled_with(&new_spec(op, dtype, shape)?, device, value).in_op(op)
    }

    /// One value everywhere in a dense layout.
    pub(crate) fn filled(spec: &Spec, device: Device, value: impl Scalar) -> Result<Self> {
        Self::filled_with(spec, device, value.argument())
    }

    fn filled_with(spec: &Spec, device: Device, value: Argument<'_>) -> Result<Self> {
        value.check_fits("full", spec.dtype)?;
        value.into_tensor().try_to(device)?.try_copy(spec)
    }

    /// Evenly spaced values up to but without the end: `arange(5)`, `arange(2..5)` or `arange((0.0, 1.0, 0.25))`.
    /// Integers give `i64` and floats `f32`.
    #[track_caller]
    pub fn arange(steps: impl Steps) -> Self {
        Self::range(steps.bounds())
    }

    #[track_caller]
    fn range([start, end, step]: [Number; 3]) -> Self {
        let count = match (start, end, step) {
            (Number::I64(start), Number::I64(end), Number::I64(step)) if step != 0 => {
                let distance = (i128::from(end) - i128::from(start)) * i128::from(step.signum());
                (distance >= 0).then(|| distance.unsigned_abs().div_ceil(step.unsigned_abs().into()) as f64)
            }
            _ => {
                let steps = (end.to_f64() - start.to_f64()) / step.to_f64();
                (step.to_f64().is_finite() && steps.is_finite() && steps >= 0.0).then(|| steps.ceil())
            }
        };
        let Some(count) = count else { panic!("arange: steps of {step} do not lead from {start} to {end}") };
        let index = apply("arange", Iota { len: count as usize }, &[]);
        if (start, step) == (Number::I64(0), Number::I64(1)) && !crate::trace::is_verbatim() {
            return index;
        }
        let (start, step) = (Self::from_number(start), Self::from_number(step));
        let value = formula!("arange", |index, start, step| {
            let value = start + index.cast(step.dtype()) * step;
            if step.dtype().is_float() { value.cast(DType::F32) } else { value }
        });
        value.apply(&[&index, &start, &step])
    }

    /// `count` evenly spaced `f32` values from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(start: f64, end: f64, count: usize) -> Self {
        let index = apply("linspace", Iota { len: count }, &[]);
        let value = formula!("linspace", |index, start, end, last| {
            let share = index.cast(DType::F64) / last;
            (start * (1.0 - share) + end * share).cast(DType::F32)
        });
        value.apply(&[&index, &start, &end, &(count.max(2) - 1)])
    }

    /// The `f32` identity matrix.
    #[track_caller]
    pub fn eye(size: usize) -> Self {
        // ONNX cannot spread elements out.
        if crate::trace::is_verbatim() {
            let index = apply("eye", Iota { len: size }, &[]);
            return formula!("eye", |row, column| row.eq(column).cast(DType::F32))
                .apply(&[&index.unsqueeze(1), &index]);
        }
        // In memory the ones lie a row and an element apart.
        let len = Spec::contiguous(DType::F32, &[size, size]).in_op("eye").or_panic().numel();
        let flat = Self::ones(size).try_embed(&[len], smallvec![0], smallvec![size + 1], Number::F32(0.0));
        flat.in_op("eye").or_panic().reshape([size, size])
    }
}

fn new_spec(op: &str, dtype: DType, shape: &[i64]) -> Result<Spec> {
    Spec::contiguous(dtype, &sizes(op, shape)?).in_op(op)
}

fn default_dtype(value: &Argument<'_>) -> DType {
    match value {
        Argument::Number(number) if !number.kind().is_float() => number.kind().dtype(),
        _ => DType::F32,
    }
}

mod sealed {
    use super::Number;

    pub trait Bound: Copy {
        const ZERO: Self;
        const ONE: Self;
        fn number(self) -> Number;
    }

    pub trait Steps {
        /// The start, end and step.
        fn bounds(self) -> [Number; 3];
    }
}

/// What [`Tensor::arange`] takes: an end, a range, or a tuple of start, end and step.
pub trait Steps: sealed::Steps {}

macro_rules! bounds {
    ($($($bound:ty),*: |$value:ident| $number:expr;)*) => {$($(
        impl sealed::Bound for $bound {
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;

            fn number(self) -> Number {
                let $value = self;
                $number
            }
        }
    )*)*};
}

bounds! {
    f64: |x| Number::F64(x);
    f32: |x| Number::F64(x.into());
    usize, i32, i64: |x| Number::I64(super::sealed::Integer::wide(x));
}

impl<B: sealed::Bound> Steps for B {}
impl<B: sealed::Bound> sealed::Steps for B {
    fn bounds(self) -> [Number; 3] {
        (B::ZERO..self).bounds()
    }
}

impl<B: sealed::Bound> Steps for Range<B> {}
impl<B: sealed::Bound> sealed::Steps for Range<B> {
    fn bounds(self) -> [Number; 3] {
        (self.start, self.end, B::ONE).bounds()
    }
}

impl<B: sealed::Bound> Steps for (B, B, B) {}
impl<B: sealed::Bound> sealed::Steps for (B, B, B) {
    fn bounds(self) -> [Number; 3] {
        [self.0, self.1, self.2].map(B::number)
    }
}

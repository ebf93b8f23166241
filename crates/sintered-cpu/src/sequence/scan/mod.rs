//! Running sums and products, and the gradient of a running product. Those of `f32` are kept in `f64`, and each is
//! rounded as it is stored.
//!
//! Each is a [`Recurrence`], which says what one step does. [`lines`] takes the steps along an axis.

mod lines;

use std::marker::PhantomData;

use bytemuck::Pod;
use sintered_ir::op::{ProductScan, ProductScanGrad, ProductScanGradInputs, Scan};
use sintered_ir::{DType, Fault, Spec};

use self::lines::{Lines, Recurrence};
use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::pool::Disjoint;
use crate::simd::Isa;

type ScanFn = fn(&Lines, Inputs<'_>, Outputs<'_, '_>) -> Result<(), Fault>;

struct ScanKernel {
    lines: Lines,
    run: ScanFn,
}

pub(crate) fn select<'a>(isa: Isa, op: &Scan, x: &'a Spec) -> Selection<'a> {
    let run: ScanFn = match x.dtype {
        DType::F32 => running::<f32, Sum>,
        DType::F64 => running::<f64, Sum>,
        DType::I64 => running::<i64, Sum>,
        _ => return Err(OTHER_DTYPE),
    };
    accept_lines(Lines::new(isa, x, op.axis, op.reverse), run)
}

pub(crate) fn select_product<'a>(isa: Isa, op: &ProductScan, x: &'a Spec) -> Selection<'a> {
    let run: ScanFn = match x.dtype {
        DType::F32 => running::<f32, Product>,
        DType::F64 => running::<f64, Product>,
        DType::I64 => running::<i64, Product>,
        _ => return Err(OTHER_DTYPE),
    };
    accept_lines(Lines::new(isa, x, op.axis, false), run)
}

pub(crate) fn select_product_grad<'a>(isa: Isa, op: &ProductScanGrad, x: &'a Spec) -> Selection<'a> {
    let run: ScanFn = match x.dtype {
        DType::F32 => product_gradient::<f32>,
        DType::F64 => product_gradient::<f64>,
        _ => return Err(OTHER_DTYPE),
    };
    accept_lines(Lines::new(isa, x, op.axis, true), run)
}

fn accept_lines<'a>(lines: Lines, run: ScanFn) -> Selection<'a> {
    accept(move || Box::new(ScanKernel { lines, run }))
}

impl Kernel for ScanKernel {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        (self.run)(&self.lines, inputs, outputs)
    }
}

/// An element, and the wider number that it is accumulated in.
trait Element: Pod + Send + Sync {
    type Wide: Pod + Send + Sync + From<Self> + From<i8>;

    fn add(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn mul(a: Self::Wide, b: Self::Wide) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! element {
    ($element:ty, $wide:ty, $add:expr, $mul:expr) => {
        impl Element for $element {
            type Wide = $wide;

            #[inline(always)]
            fn add(a: $wide, b: $wide) -> $wide {
                $add(a, b)
            }

            #[inline(always)]
            fn mul(a: $wide, b: $wide) -> $wide {
                $mul(a, b)
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                wide as Self
            }
        }
    };
}

element!(f32, f64, std::ops::Add::add, std::ops::Mul::mul);
element!(f64, f64, std::ops::Add::add, std::ops::Mul::mul);
element!(i64, i64, i64::wrapping_add, i64::wrapping_mul);

/// What a running result is made with.
trait Operator: Copy + Sync {
    const IS_SUM: bool;
}

#[derive(Clone, Copy)]
struct Sum;
#[derive(Clone, Copy)]
struct Product;

impl Operator for Sum {
    const IS_SUM: bool = true;
}

impl Operator for Product {
    const IS_SUM: bool = false;
}

#[derive(Clone, Copy)]
struct Running<'a, T, O> {
    x: &'a [T],
    operator: PhantomData<O>,
}

fn running<T: Element, O: Operator>(
    lines: &Lines,
    inputs: Inputs<'_>,
    mut outputs: Outputs<'_, '_>,
) -> Result<(), Fault> {
    lines.run(Running::<T, O> { x: inputs.get(0), operator: PhantomData }, &Disjoint::new(outputs.take(0)))
}

impl<T: Element, O: Operator> Recurrence for Running<'_, T, O> {
    type Element = T;
    // The product of a segment could overflow where no running product does.
    const HAS_SEGMENTS: bool = O::IS_SUM;

    #[inline(always)]
    fn len(self) -> usize {
        self.x.len()
    }

    #[inline(always)]
    fn start() -> T::Wide {
        i8::from(!O::IS_SUM).into()
    }

    #[inline(always)]
    unsafe fn step(self, state: &mut T::Wide, at: usize, _: Option<usize>) -> T::Wide {
        // SAFETY: the caller's promise.
        let x = unsafe { *self.x.get_unchecked(at) }.into();
        *state = if O::IS_SUM { T::add(*state, x) } else { T::mul(*state, x) };
        *state
    }
}

/// With `y` the running product of `x`, the gradient of `x[i]` is `y[i - 1] · s[i]`, where
/// `s[i] = g[i] + x[i + 1] · s[i + 1]`. Nothing is divided, so it holds at zeros.
#[derive(Clone, Copy)]
struct ProductGradient<'a, T> {
    gradient: &'a [T],
    x: &'a [T],
    y: &'a [T],
}

fn product_gradient<T: Element>(lines: &Lines, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
    let ProductScanGradInputs { gradient, x, y } = ProductScanGradInputs::of(inputs);
    let recurrence = ProductGradient::<T> { gradient: gradient.get(), x: x.get(), y: y.get() };
    lines.run(recurrence, &Disjoint::new(outputs.take(0)))
}

impl<T: Element> Recurrence for ProductGradient<'_, T> {
    type Element = T;
    const HAS_SEGMENTS: bool = false;

    #[inline(always)]
    fn len(self) -> usize {
        self.gradient.len().min(self.x.len()).min(self.y.len())
    }

    #[inline(always)]
    fn start() -> T::Wide {
        0.into()
    }

    #[inline(always)]
    unsafe fn step(self, state: &mut T::Wide, at: usize, before: Option<usize>) -> T::Wide {
        // SAFETY: the caller's promise.
        let read = |elements: &[T], at: usize| T::Wide::from(unsafe { *elements.get_unchecked(at) });
        let sum = T::add(read(self.gradient, at), *state);
        *state = T::mul(read(self.x, at), sum);
        before.map_or(sum, |before| T::mul(read(self.y, before), sum))
    }
}

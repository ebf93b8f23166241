//! Random tensors, drawn from the thread's [`Generator`].

use sintered_ir::Layout;
use sintered_ir::op::{Distribution, Iota, Random};

use crate::autograd::Rules;
use crate::dispatch::try_apply;
use crate::error::{InOp, OrPanic};
use crate::formula::formula;
use crate::tensor::{Argument, sizes};
use crate::{DType, Device, Generator, Result, Scalar, Shape, Tensor};

impl Rules for Iota {}
impl Rules for Random {}

fn draw(op: &str, distribution: Distribution, shape: &[usize], device: Device) -> Result<Tensor> {
    Layout::contiguous(shape).in_op(op)?;
    let random = Random { distribution, shape: shape.into(), skip: 0 };
    let (generator, blocks) = (Generator::current(), random.blocks());
    let (key, skip) = match crate::trace::with(|trace| trace.reserve(&generator, blocks)).flatten() {
        Some(reserved_on_each_call) => reserved_on_each_call,
        None => (Tensor::try_from_slice(&generator.reserve(blocks).map(u64::cast_signed), 2)?, 0),
    };
    Ok(try_apply(op, Random { skip, ..random }, &[&key.try_to(device)?])?.swap_remove(0))
}

impl Tensor {
    /// `f32` values drawn uniformly from `[0, 1)`.
    #[track_caller]
    pub fn rand(shape: impl Shape) -> Self {
        draw("rand", Distribution::Uniform, &sizes("rand", &shape.list()).or_panic(), Device::cpu()).or_panic()
    }

    /// `f32` values drawn from the standard normal distribution.
    #[track_caller]
    pub fn randn(shape: impl Shape) -> Self {
        draw("randn", Distribution::Normal, &sizes("randn", &shape.list()).or_panic(), Device::cpu()).or_panic()
    }

    /// `f32` values drawn uniformly from between `low` and `high`.
    #[track_caller]
    pub fn uniform(low: f64, high: f64, shape: impl Shape) -> Self {
        assert!(low <= high && (high - low).is_finite(), "uniform: {low} to {high} is not a finite range");
        formula!("uniform", |u, low, high| low + u * (high - low)).apply(&[&Self::rand(shape), &low, &high])
    }

    /// `i64` values drawn uniformly from `low..high`.
    #[track_caller]
    pub fn randint(low: i64, high: i64, shape: impl Shape) -> Self {
        let count = high.checked_sub(low).filter(|&count| count > 0);
        assert!(count.is_some(), "randint: {low}..{high} must hold from 1 to 2^63 - 1 numbers");
        let bits = draw("randint", Distribution::Bits, &sizes("randint", &shape.list()).or_panic(), Device::cpu());
        formula!("randint", |bits, low, high| low + bits.remainder(high - low)).apply(&[&bits.or_panic(), &low, &high])
    }

    /// As [`rand`](Self::rand), with this float tensor's shape, dtype and device.
    #[track_caller]
    pub fn rand_like(&self) -> Self {
        // Rounding to fewer bits could give 1, so the bits that the dtype lacks are dropped first.
        let levels = match self.dtype() {
            DType::BF16 => 1 << 8,
            DType::F16 => 1 << 11,
            _ => 1 << 24,
        };
        let u = self.draw_like("rand_like", Distribution::Uniform);
        formula!("rand_like", |u, levels| (u * levels).floor() / levels).apply(&[&u, &levels]).cast(self.dtype())
    }

    /// As [`randn`](Self::randn), with this float tensor's shape, dtype and device.
    #[track_caller]
    pub fn randn_like(&self) -> Self {
        self.draw_like("randn_like", Distribution::Normal).cast(self.dtype())
    }

    #[track_caller]
    fn draw_like(&self, op: &str, distribution: Distribution) -> Self {
        assert!(self.dtype().is_float(), "{op}: needs a float tensor, not {}", self.dtype());
        draw(op, distribution, self.shape(), self.device()).or_panic()
    }

    /// Zeroes each element with probability `p`, and divides the others by `1 - p`. It does so in any mode.
    #[track_caller]
    pub fn dropout(&self, p: impl Scalar) -> Self {
        if let Argument::Number(p) = p.argument() {
            assert!((0.0..=1.0).contains(&p.to_f64()), "dropout: the probability must be from 0 to 1, not {p}");
            if p.to_f64() == 0.0 {
                return self.clone();
            }
        }
        let kept = self.draw_like("dropout", Distribution::Uniform).ge(&p);
        let scaled = formula!("dropout", |x, kept, p| kept.select(x * p.lt(1.0).select(1.0 / (1.0 - p), 0.0), 0.0));
        scaled.apply(&[self, &kept, &p])
    }
}

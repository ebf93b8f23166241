//! Random tensors, drawn from the thread's [`Generator`].

use sintered_ir::Layout;
use sintered_ir::op::{Distribution, Iota, Random};

use crate::autograd::Rules;
use crate::dispatch::try_apply;
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::tensor::{Argument, sizes};
use crate::{DType, Device, Generator, Integer, Keep, Result, Scalar, Shape, Tensor};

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
    pub fn randint(low: impl Integer, high: impl Integer, shape: impl Shape) -> Self {
        let (low, high) = (low.wide(), high.wide());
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

    /// The numbers `0..count` in a random order, as `i64`.
    #[track_caller]
    pub fn randperm(count: usize) -> Self {
        draw("randperm", Distribution::Bits, &[count], Device::cpu()).or_panic().argsort(0)
    }

    /// 1 with the probability that each element gives, and else 0, in this tensor's dtype. No gradient flows.
    #[track_caller]
    pub fn bernoulli(&self) -> Self {
        let u = self.draw_like("bernoulli", Distribution::Uniform);
        self.check_probabilities("bernoulli").or_panic();
        u.lt(self.detach().cast(DType::F32)).cast(self.dtype())
    }

    /// Draws `count` indices into the last axis, each as likely as its weight: `[.., classes]` gives `[.., count]`.
    ///
    /// Weights must be finite and not negative, but need not add up to 1. One of 0 is never drawn. Without
    /// `replacement` no index comes twice, so each row needs `count` weights above 0.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// assert_eq!(Tensor::new([0.0f32, 3.0, 0.0]).multinomial(2, true).to_vec::<i64>(), [1, 1]);
    /// ```
    #[track_caller]
    pub fn multinomial(&self, count: usize, replacement: bool) -> Self {
        self.try_multinomial(count, replacement).or_panic()
    }

    /// As [`multinomial`](Self::multinomial), for weights that come from outside.
    pub fn try_multinomial(&self, count: usize, replacement: bool) -> Result<Self> {
        const OP: &str = "multinomial";
        let (shape, classes) = (self.shape(), self.shape().last().copied().unwrap_or(0));
        require!(self.dtype().is_float(), OP, "needs a float tensor, not {}; convert it with `cast`", self.dtype());
        require!(count > 0, OP, "the number of draws must be at least 1");
        let needed = if replacement { 1 } else { count };
        require!(needed <= classes, OP, "cannot draw {count} from the {classes} weights in each row of {shape:?}");
        let weights = self.detach().cast(DType::F64);
        let allowed = formula!(OP, |weight| weight.ge(0.0) & weight.lt(f64::INFINITY)).apply(&[&weights]);
        self.check_values(OP, &allowed, "weights must be finite and not negative")?;
        let uniform = |len: usize| {
            let bits = draw(OP, Distribution::Bits, &[&shape[..shape.len() - 1], &[len]].concat(), self.device())?;
            // 52 bits and a half: strictly between 0 and 1.
            let open = formula!(OP, |bits, levels| (bits.remainder(levels).cast(DType::F64) + 0.5) / levels);
            Ok::<_, crate::Error>(open.apply(&[&bits, &(1i64 << 52)]))
        };
        if needed == 1 {
            let edges = weights.cumsum(-1);
            let total = edges.narrow(-1, -1, 1);
            total.check_values(OP, &total.gt(0), "each row's total weight must be above 0")?;
            let points = uniform(count)? * total;
            return Ok(if count == 1 { edges.lt(points).sum_axis(Keep(-1)) } else { edges.searchsorted(&points) });
        }
        // A race of exponential clocks, each as fast as its weight: the order of arrival is the order of the draws.
        let (_, winners) = (&weights / -uniform(classes)?.log()).topk(count, -1);
        let last = weights.gather(-1, &winners.narrow(-1, -1, 1));
        last.check_values(OP, &last.gt(0), "without replacement, each draw needs a weight above 0")?;
        Ok(winners)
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
        if let Argument::Varying(p) = p.argument() {
            p.check_probabilities("dropout").or_panic();
        }
        let kept = self.draw_like("dropout", Distribution::Uniform).ge(&p);
        let scaled = formula!("dropout", |x, kept, p| kept.select(x * p.lt(1.0).select(1.0 / (1.0 - p), 0.0), 0.0));
        scaled.apply(&[self, &kept, &p])
    }
}

//! Averaging gradients over the ranks, bucket by bucket.

use std::fmt;

use sintered_core::internal::{InOp, OrPanic, formula, trace};
use sintered_ir::op::Carrier;
use sintered_ir::{Dims, Spec};

use super::bucket::{Spare, Started};
use super::link::tag;
use super::{Group, Link, carrier};
use crate::module::Parameters;
use crate::{DType, Generator, Operand, Param, Result, Stateful, Tensor, no_grad};

/// Large enough that a bucket's latency is small beside its transfer, and small enough that the last one, which nothing
/// hides, is soon over.
const BUCKET_BYTES: usize = 8 << 20;

/// Keeps the copies of a model on all ranks equal, by averaging their gradients. See the [module](super) for its use.
pub struct DataParallel {
    link: Link,
    carrier: Option<Carrier>,
    /// Last parameter first, which is about the order in which a backward pass finishes them.
    params: Vec<Param>,
    /// How many of those each bucket has.
    buckets: Vec<(usize, Spare)>,
}

impl DataParallel {
    /// Gives `model`, which must be on its device by now, rank 0's weights and buffers. On the other ranks it also
    /// moves this thread's generator to a stream of their own, so that ranks do not draw the same dropout masks.
    ///
    /// # Errors
    /// If the ranks' models differ in names or shapes, or a rank has failed.
    #[track_caller]
    pub fn new(group: &Group, model: &(impl Stateful + ?Sized)) -> Result<Self> {
        group.broadcast(model)?;
        Generator::current().branch(group.rank());
        Self::over(&group.link, Parameters::of(model))
    }

    pub(crate) fn over(link: &Link, params: Parameters) -> Result<Self> {
        let device = params.iter().next().map(|(_, param)| param.device()).unwrap_or_default();
        let carrier = if link.size > 1 { carrier::find(link, device)? } else { None };
        let params = params.into_iter().map(|(_, param)| param).rev().collect();
        Ok(Self { link: link.clone(), carrier, params, buckets: Vec::new() }.bucket_bytes(BUCKET_BYTES))
    }

    /// Closes a bucket once it has this many bytes of `f32` gradients; 8 MiB by default. It must be the same on all
    /// ranks. Buckets depend on nothing else but the list of parameters.
    #[must_use]
    pub fn bucket_bytes(mut self, bytes: usize) -> Self {
        let mut filled = usize::MAX;
        self.buckets.clear();
        for param in &self.params {
            if filled >= bytes {
                self.buckets.push((0, Spare::default()));
                filled = 0;
            }
            filled += size_of::<f32>() * param.shape().iter().product::<usize>();
            self.buckets.last_mut().expect("the first parameter opened a bucket").0 += 1;
        }
        self
    }

    /// Replaces each gradient by its mean over the ranks, in which this rank's counts for `weight`: the number of items
    /// that its loss is the mean of, such as a loader's [`weight`](crate::data::DataLoader::weight). The result is the
    /// gradient of the whole batch, however unevenly that was shared out.
    ///
    /// In a compiled step each bucket is sent as soon as the backward pass has finished it, and if the call fails on
    /// any rank, it fails on all and changes no state. Every rank must have a gradient for the same parameters.
    /// Gradients travel dense, and as `f32` unless one is `f64`.
    ///
    /// # Panics
    /// Outside a compiled function, where [`try_average_gradients`](Self::try_average_gradients) gives an error.
    #[track_caller]
    pub fn average_gradients(&self, weight: impl Operand) {
        self.try_average_gradients(weight).or_panic();
    }

    /// As [`average_gradients`](Self::average_gradients), with an error if another rank has failed or left.
    pub fn try_average_gradients(&self, weight: impl Operand) -> Result<()> {
        if self.link.size == 1 {
            return Ok(());
        }
        let outcome = no_grad(|| self.average(&weight.argument().into_tensor().detach()));
        // A plan gives its own step up.
        outcome.inspect_err(|error| _ = (!trace::is_open()).then(|| self.link.abandon(&error.to_string())))
    }

    fn average(&self, weight: &Tensor) -> Result<()> {
        let weight = weight.cast(DType::F64).try_reshape(()).in_op("average_gradients")?;
        let grads: Vec<_> = self.params.iter().map(Param::grad).collect();
        let Some(first) = grads.iter().flatten().next() else { return Ok(()) };
        let wide = grads.iter().flatten().any(|grad| grad.dtype() == DType::F64);
        let dtype = if wide { DType::F64 } else { DType::F32 };
        let forms: Vec<_> =
            grads.iter().map(|grad| grad.as_ref().map(|grad| (grad.shape(), grad.spec().order()))).collect();
        let carrier = self.carrier.as_ref().filter(|_| !first.device().is_cpu());
        let step = tag((dtype, forms, carrier.is_some()));

        // The weights are summed in the first bucket. A stand-in batch counts for nothing, even if it gave NaN.
        let weigh = formula!("weigh_gradient", |g, weight| weight.eq(0.0).select(0.0, g * weight));
        let mut parts = vec![weigh.apply(&[&first.new_ones([1]).cast(dtype), &weight])];
        let (mut started, mut rest) = (Vec::new(), grads.as_slice());
        for (index, (count, spare)) in self.buckets.iter().enumerate() {
            for grad in rest.split_off(..*count).into_iter().flatten().flatten() {
                parts.push(as_stored(&weigh.apply(&[&grad.cast(dtype), &weight]), grad.spec())?);
            }
            if !parts.is_empty() {
                started.push(Started::new(
                    &self.link,
                    carrier,
                    tag((step, index, count)),
                    spare,
                    &parts,
                    started.last(),
                )?);
                parts.clear();
            }
        }

        let last = &started[started.len() - 1];
        let sums: Vec<_> = started.iter().map(|bucket| bucket.wait(last)).collect::<Result<_>>()?;
        let mut sums = sums.into_iter().flatten();
        let total = sums.next().expect("the weights were summed").cast(DType::F64).reshape(());
        let share = formula!("mean_gradient", |total| total.eq(0.0).select(0.0, 1.0 / total)).apply(&[&total]);
        let present = self.params.iter().zip(&grads).filter_map(|(param, grad)| Some((param, grad.as_ref()?.spec())));
        for ((param, spec), sum) in present.zip(sums) {
            let mean = formula!("mean_gradient", |sum, share| sum * share).apply(&[&as_before(&sum, spec), &share]);
            param.set_grad(mean.cast(spec.dtype));
        }
        Ok(())
    }
}

/// The elements of `x` as a vector, in the order in which a tensor of `spec` stores them. That takes no copy.
fn as_stored(x: &Tensor, spec: &Spec) -> Result<Tensor> {
    x.permute(&spec.order()[..]).flatten().try_conform(&Spec::contiguous(x.dtype(), &[x.numel()]).in_op("flatten")?)
}

/// Undoes [`as_stored`].
fn as_before(vector: &Tensor, spec: &Spec) -> Tensor {
    let order = spec.order();
    let back = sintered_ir::inverse(&order);
    vector.reshape(&order.iter().map(|&axis| spec.shape()[axis]).collect::<Dims>()[..]).permute(&back[..])
}

impl fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Link { rank, size, .. } = &self.link;
        let buckets = self.buckets.len();
        f.debug_struct("DataParallel").field("rank", rank).field("size", size).field("buckets", &buckets).finish()
    }
}

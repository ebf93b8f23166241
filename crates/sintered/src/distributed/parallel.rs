//! Averages gradients over the ranks. They are all-reduced in buckets, so that sending overlaps with the backward pass
//! (Li et al., 2020, "PyTorch Distributed: Experiences on Accelerating Data Parallel Training").

use std::fmt;
use std::ops::Range;

use sintered_core::internal::{InOp, OrPanic, formula, trace};
use sintered_ir::op::Carrier;
use sintered_ir::{Dims, Spec};

use super::bucket::{SpareBuffer, StartedBucket};
use super::communicator::tag;
use super::{Communicator, Group, nccl};
use crate::module::Parameters;
use crate::{DType, Generator, Operand, Param, Result, Stateful, Tensor, no_grad};

/// Large enough that a bucket's latency is small beside its transfer, and small enough that the last one, which nothing
/// hides, is soon over.
const BUCKET_BYTES: usize = 8 << 20;

/// Keeps the copies of a model on all ranks equal, by averaging their gradients. See the [module](super) for its use.
pub struct DataParallel {
    communicator: Communicator,
    /// NCCL's communicator, if gradients can go from GPU to GPU.
    carrier: Option<Carrier>,
    /// Last parameter first, which is about the order in which a backward pass finishes them.
    params: Vec<Param>,
    buckets: Vec<Bucket>,
}

/// Some consecutive parameters, whose gradients are sent together.
struct Bucket {
    params: Range<usize>,
    buffer: SpareBuffer,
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
        Self::over(&group.communicator, Parameters::of(model))
    }

    pub(crate) fn over(communicator: &Communicator, params: Parameters) -> Result<Self> {
        let device = params.iter().next().map(|(_, param)| param.device()).unwrap_or_default();
        let carrier = if communicator.size > 1 { nccl::connect(communicator, device)? } else { None };
        let params = params.into_iter().map(|(_, param)| param).rev().collect();
        Ok(Self { communicator: communicator.clone(), carrier, params, buckets: Vec::new() }.bucket_bytes(BUCKET_BYTES))
    }

    /// Closes a bucket once it has this many bytes of `f32` gradients; 8 MiB by default. It must be the same on all
    /// ranks. Buckets depend on nothing else but the list of parameters.
    #[must_use]
    pub fn bucket_bytes(mut self, bytes: usize) -> Self {
        self.buckets.clear();
        let (mut start, mut filled) = (0, 0);
        for (index, param) in self.params.iter().enumerate() {
            filled += size_of::<f32>() * param.shape().iter().product::<usize>();
            if filled >= bytes || index + 1 == self.params.len() {
                self.buckets.push(Bucket { params: start..index + 1, buffer: SpareBuffer::default() });
                (start, filled) = (index + 1, 0);
            }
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
        if self.communicator.size == 1 {
            return Ok(());
        }
        let outcome = no_grad(|| self.average(&weight.argument().into_tensor().detach()));
        // A compiled step is aborted by its plan, when that runs and fails.
        if let Err(error) = &outcome
            && !trace::is_open()
        {
            self.communicator.abort_step(&error.to_string());
        }
        outcome
    }

    /// Computes `Σ weight·gradient / Σ weight` over the ranks.
    fn average(&self, weight: &Tensor) -> Result<()> {
        let weight = weight.cast(DType::F64).try_reshape(()).in_op("average_gradients")?;
        let grads: Vec<_> = self.params.iter().map(Param::grad).collect();
        let started = self.start_buckets(&grads, &weight)?;
        let Some(last) = started.last() else { return Ok(()) };
        let sums: Vec<_> = started.iter().map(|bucket| bucket.wait(last)).collect::<Result<_>>()?;

        let mut sums = sums.into_iter().flatten();
        let total_weight = sums.next().expect("the first bucket starts with the weight").cast(DType::F64).reshape(());
        let scale = formula!("mean_gradient", |total| total.eq(0.0).select(0.0, 1.0 / total)).apply(&[&total_weight]);
        let with_grads =
            self.params.iter().zip(&grads).filter_map(|(param, grad)| Some((param, grad.as_ref()?.spec())));
        for ((param, spec), sum) in with_grads.zip(sums) {
            let mean = formula!("mean_gradient", |sum, scale| sum * scale).apply(&[&unflatten(&sum, spec), &scale]);
            param.set_grad(mean.cast(spec.dtype));
        }
        Ok(())
    }

    /// Starts the all-reduce of `weight` and of each gradient times `weight`. With no gradient, it starts nothing.
    fn start_buckets(&self, grads: &[Option<Tensor>], weight: &Tensor) -> Result<Vec<StartedBucket>> {
        let Some(first) = grads.iter().flatten().next() else { return Ok(Vec::new()) };
        let has_f64 = grads.iter().flatten().any(|grad| grad.dtype() == DType::F64);
        let dtype = if has_f64 { DType::F64 } else { DType::F32 };
        let carrier = self.carrier.as_ref().filter(|_| !first.device().is_cpu());
        // Ranks whose gradients differ in presence, shape or layout get different tags, and so an error.
        let layouts: Vec<_> =
            grads.iter().map(|grad| grad.as_ref().map(|grad| (grad.shape(), grad.spec().order()))).collect();
        let step_tag = tag((dtype, layouts, carrier.is_some()));

        // A padding batch has a weight of 0, and must count for nothing even if its gradient is NaN.
        let weigh = formula!("weigh_gradient", |g, weight| weight.eq(0.0).select(0.0, g * weight));
        let mut parts = vec![weigh.apply(&[&first.new_ones([1]).cast(dtype), weight])];
        let mut started = Vec::new();
        for bucket in &self.buckets {
            for grad in grads[bucket.params.clone()].iter().flatten() {
                parts.push(flatten_as_stored(&weigh.apply(&[&grad.cast(dtype), weight]), grad.spec())?);
            }
            if !parts.is_empty() {
                let (tag, before) = (tag((step_tag, &bucket.params)), started.last());
                started.push(StartedBucket::new(&self.communicator, carrier, tag, &bucket.buffer, &parts, before)?);
                parts.clear();
            }
        }
        Ok(started)
    }
}

/// The elements of `x` as a vector, in the order in which a tensor of `spec` stores them. That takes no copy.
fn flatten_as_stored(x: &Tensor, spec: &Spec) -> Result<Tensor> {
    x.permute(&spec.order()[..]).flatten().try_conform(&Spec::contiguous(x.dtype(), &[x.numel()]).in_op("flatten")?)
}

/// Undoes [`flatten_as_stored`].
fn unflatten(vector: &Tensor, spec: &Spec) -> Tensor {
    let order = spec.order();
    let back = sintered_ir::inverse(&order);
    vector.reshape(&order.iter().map(|&axis| spec.shape()[axis]).collect::<Dims>()[..]).permute(&back[..])
}

impl fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Communicator { rank, size, .. } = &self.communicator;
        let buckets = self.buckets.len();
        f.debug_struct("DataParallel").field("rank", rank).field("size", size).field("buckets", &buckets).finish()
    }
}

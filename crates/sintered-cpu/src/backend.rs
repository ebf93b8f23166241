//! The [`Backend`] for the host: which kernel serves each op, and the checks made before one runs.

use std::sync::Arc;

use sintered_ir::backend::{self, Backend, Executable, InputLocation, Memory, NoKernel};
use sintered_ir::op::{Op, Packing};
use sintered_ir::pipeline::{Costs, Pass};
use sintered_ir::plan::{Plan, WaveLimits};
use sintered_ir::{DType, Fault, Invalid, Spec, ensure};
use smallvec::SmallVec;

use crate::custom::CustomCall;
use crate::executable::LoadedPlan;
use crate::kernel::{Input, Inputs, Kernel, Outputs, Selection, SignedKernel, accept};
use crate::matmul::grouped::{self, GroupedAxis};
use crate::memory::HostBuffer;
use crate::simd::{FlushDenormals, Isa};
use crate::timeline::Signature;
use crate::{
    attention, conv, fused, index, map, matmul, movement, narrow, norm, pooling, product, random, recurrent, sequence,
    softmax, sparse, tiled,
};

/// The host's processor and memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

/// Chooses the kernel for a checked call, or says why the op is to be decomposed. No other function decides that.
fn select<'a>(isa: Isa, op: &'a Op, inputs: &'a [Spec], outputs: &'a [Spec]) -> Selection<'a> {
    match op {
        Op::Map(op) => accept(move || map::prepare(isa, op, inputs, outputs)),
        Op::Concat(op) => accept(move || movement::concat(isa, op, inputs, outputs)),
        Op::Pad(op) => accept(move || movement::pad(isa, op, inputs, outputs)),
        Op::ArgReduce(op) => index::arg_reduce::select(isa, op, &inputs[0]),
        Op::Gather(op) => accept(move || index::gather::prepare(isa, op, inputs, &outputs[0])),
        Op::IndexedMap(op) => index::indexed_map::select(isa, op, inputs, outputs),
        Op::DistinctIds(op) => index::distinct::select(op, &inputs[0]),
        Op::UpdateRows(op) => index::update_rows::select(isa, op, inputs),
        Op::Triangle(op) => crate::triangle::select(op, &inputs[0], &outputs[0]),
        Op::Resample(op) => crate::resample::select(isa, op, &inputs[0], &outputs[0]),
        Op::Scatter(op) => index::scatter::select(isa, op, inputs, &outputs[0]),
        Op::Scan(op) => sequence::scan::select(isa, op, &inputs[0]),
        Op::ArgSort(op) => sequence::sort::select(isa, op, &inputs[0]),
        Op::ProductScan(op) => sequence::scan::select_product(isa, op, &inputs[0]),
        Op::ProductScanGrad(op) => sequence::scan::select_product_grad(isa, op, &inputs[0]),
        Op::OrderStatistics(op) => sequence::sort::select_statistics(isa, op, &inputs[0]),
        Op::SearchSorted(op) => sequence::search::select(op, inputs),
        Op::Nonzero(op) => sequence::nonzero::select(op, &inputs[0]),
        Op::Distances(op) => crate::distance::select(isa, op, inputs),
        Op::DistancesGrad(op) => crate::distance::select_grad(isa, op, inputs),
        Op::Check(op) => accept(|| sequence::check::prepare(op, inputs)),
        Op::Iota(_) => accept(random::iota),
        Op::Random(op) => accept(move || random::prepare(isa, op)),
        Op::Matmul(op) if outputs[0].dtype != DType::F32 => matmul::select_other_dtype(isa, op, inputs),
        Op::Conv(_) | Op::ConvInputGrad(_) | Op::ConvWeightGrad(_) if outputs[0].dtype == DType::F64 => {
            conv::select_f64(isa, op, inputs, &outputs[0])
        }
        Op::Matmul(_) | Op::Conv(_) | Op::ConvInputGrad(_) | Op::ConvWeightGrad(_) => {
            let plan_product = fused::select_product(isa, op, inputs)?;
            accept(move || product::alone(plan_product(&outputs[0])))
        }
        Op::NarrowMatmul(op) => accept(move || narrow::prepare(isa, op, inputs, outputs)),
        Op::GroupedMatmul(op) => grouped::select(isa, GroupedAxis::Rows, op.precision, inputs),
        Op::GroupedMatmulGrad(op) => grouped::select(isa, GroupedAxis::Depth, op.precision, inputs),
        Op::Recurrent(op) => recurrent::select_forward(isa, op, inputs),
        Op::RecurrentGrad(op) => recurrent::select_backward(isa, op, inputs),
        Op::MaxPool(op) => pooling::select_max(isa, op, &inputs[0], outputs),
        Op::MaxPoolGrad(op) => pooling::select_max_grad(isa, op, inputs, &outputs[0]),
        Op::AvgPool(op) => pooling::select_avg(isa, op, &inputs[0], &outputs[0]),
        Op::AvgPoolGrad(op) => pooling::select_avg_grad(isa, op, &inputs[0], &outputs[0]),
        Op::Softmax(op) => softmax::select_softmax(isa, op, &inputs[0]),
        Op::SoftmaxGrad(op) => softmax::select_softmax_grad(isa, op, inputs),
        Op::CrossEntropy(op) => softmax::select_cross_entropy(isa, op, inputs),
        Op::CrossEntropyGrad(op) => softmax::select_cross_entropy_grad(isa, op, inputs),
        Op::SparseMatmul(op) => sparse::product::select(isa, op, inputs),
        Op::SparseMatmulGrad(op) => sparse::transposed::select(isa, op, inputs),
        Op::SparseDots(op) => sparse::dots::select(isa, op, inputs),
        Op::Norm(op) => norm::select_forward(isa, op, inputs),
        Op::NormGrad(op) => norm::select_backward(isa, op, inputs),
        Op::Attention(op) => attention::select_forward(isa, op, inputs, outputs),
        Op::AttentionGrad(op) => attention::select_backward(isa, op, inputs, outputs),
        Op::Collective(op) => accept(|| Box::new(op.clone())),
        Op::Custom(op) => {
            accept(|| Box::new(CustomCall { op: op.clone(), inputs: inputs.into(), outputs: outputs.into() }))
        }
        Op::Pack(op) => fused::select_pack(isa, op),
        Op::Fused(op) => fused::select(isa, op, inputs, outputs),
        Op::Tiled(op) => tiled::select(isa, op, inputs),
        Op::View(_) | Op::Barrier(_) => Err(NoKernel("it computes nothing")),
        Op::FusedSparseGrad(_) => Err(NoKernel("the CPU does not fuse a map with a sparse gradient")),
    }
}

/// Checks a call and builds its kernel.
pub(crate) fn build(isa: Isa, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<SignedKernel, Invalid> {
    op.check(inputs, outputs)?;
    let signature = Arc::new(Signature { op: op.clone(), inputs: inputs.into(), outputs: outputs.into() });
    match select(isa, op, inputs, outputs) {
        // No kernel then has to plan its loops for an empty result.
        Ok(_) if outputs.iter().all(|output| output.numel() == 0) => {
            Ok(SignedKernel { signature, kernel: Box::new(NothingToWrite) })
        }
        Ok(builder) => Ok(SignedKernel { signature, kernel: builder()? }),
        Err(NoKernel(reason)) => Err(Invalid(format!("no CPU kernel for {}: {reason}", op.label()))),
    }
}

struct NothingToWrite;

impl Kernel for NothingToWrite {
    fn run(&self, _: Inputs<'_>, _: Outputs<'_, '_>) -> Result<(), Fault> {
        Ok(())
    }
}

impl Backend for Cpu {
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>, Fault> {
        Ok(Arc::new(HostBuffer::new(bytes)?))
    }

    fn upload(&self, from: &[u8]) -> Result<Arc<dyn Memory>, Fault> {
        let mut buffer = HostBuffer::new(from.len())?;
        window_mut(&mut buffer, from.len())?.copy_from_slice(from);
        Ok(Arc::new(buffer))
    }

    fn download(&self, from: &dyn Memory, offset: usize, to: &mut [u8]) -> Result<(), Fault> {
        to.copy_from_slice(window(from, offset, to.len())?);
        Ok(())
    }

    fn supports(&self, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<(), NoKernel> {
        // A bad `SINTERED_ISA` is no reason to decompose. `prepare` reports it.
        let Ok(isa) = Isa::chosen() else { return Ok(()) };
        select(isa, op, inputs, outputs).map(|_builder| ())
    }

    fn prepare(&self, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<Box<dyn backend::Kernel>, Fault> {
        Ok(Box::new(CheckedKernel::new(Isa::chosen()?, op, inputs, outputs)?))
    }

    fn packing(&self, product: &Op, inputs: &[Spec], outputs: &[Spec]) -> Option<Packing> {
        product.check(inputs, outputs).ok()?;
        let plan_product = fused::select_product(Isa::chosen().ok()?, product, inputs).ok()?;
        plan_product(&outputs[0]).packing()
    }

    fn passes(&self) -> &'static [Pass] {
        crate::pipeline::PASSES
    }

    fn costs(&self) -> &'static Costs {
        &crate::pipeline::COSTS
    }

    fn wave_limits(&self) -> Option<WaveLimits> {
        crate::executable::wave_limits()
    }

    fn load(&self, plan: &Plan) -> Result<Box<dyn Executable>, Fault> {
        Ok(Box::new(LoadedPlan::new(Isa::chosen()?, plan)?))
    }
}

/// A kernel, with what it takes to hand it only arguments that fit.
pub(crate) struct CheckedKernel {
    input_bytes: Vec<usize>,
    output_bytes: Vec<usize>,
    kernel: SignedKernel,
}

impl CheckedKernel {
    pub fn new(isa: Isa, op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Result<Self, Invalid> {
        let kernel = build(isa, op, inputs, outputs)?;
        let bytes = |specs: &[Spec]| specs.iter().map(Spec::bytes).collect();
        let (input_bytes, output_bytes) = (bytes(inputs), bytes(outputs));
        Ok(Self { input_bytes, output_bytes, kernel })
    }

    fn check_overwrite(&self, input: usize, output: usize) -> Result<(), Invalid> {
        let Signature { op, inputs, outputs } = &*self.kernel.signature;
        let allowed = outputs.get(output) == Some(&inputs[input]) && op.may_overwrite(input, output);
        ensure!(allowed, "output {output} of {} cannot overwrite its input {input}", op.name());
        Ok(())
    }
}

impl backend::Kernel for CheckedKernel {
    fn launch(&self, inputs: &[InputLocation<'_>], outputs: &mut [&mut dyn Memory]) -> Result<(), Fault> {
        let counts = (inputs.len(), outputs.len());
        let has_all = counts == (self.input_bytes.len(), self.output_bytes.len());
        ensure!(has_all, "{} got {counts:?} arguments", self.kernel.signature.op.name());
        let mut reads = SmallVec::<[Input; 12]>::new();
        for (index, (source, &bytes)) in inputs.iter().zip(&self.input_bytes).enumerate() {
            reads.push(match *source {
                InputLocation::Memory(memory, offset) => Input::Bytes(window(memory, offset, bytes)?),
                InputLocation::Output(output) => self.check_overwrite(index, output).map(|()| Input::Output(output))?,
            });
        }
        let mut writes = SmallVec::<[&mut [u8]; 6]>::new();
        for (memory, &bytes) in outputs.iter_mut().zip(&self.output_bytes) {
            writes.push(window_mut(&mut **memory, bytes)?);
        }
        if self.output_bytes.iter().all(|&bytes| bytes == 0) {
            return Ok(());
        }
        let _flush = FlushDenormals::begin();
        self.kernel.run(Inputs(&reads), Outputs(&mut writes))
    }
}

fn window(memory: &dyn Memory, offset: usize, bytes: usize) -> Result<&[u8], Invalid> {
    // An empty view may start past the end of its memory.
    let offset = if bytes == 0 { 0 } else { offset };
    memory.host().and_then(|host| host.get(offset..)?.get(..bytes)).ok_or_else(|| not_host(bytes))
}

fn window_mut(memory: &mut dyn Memory, bytes: usize) -> Result<&mut [u8], Invalid> {
    memory.host_mut().and_then(|host| host.get_mut(..bytes)).ok_or_else(|| not_host(bytes))
}

fn not_host(bytes: usize) -> Invalid {
    Invalid(format!("expected {bytes} bytes of host memory"))
}

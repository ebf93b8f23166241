//! Which kernel serves each op. No other function decides whether an op is supported.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::Op;
use sintered_ir::{Invalid, Spec};

use crate::driver::Hardware;
use crate::recipe::{Array, Recipe, Selection, accept};
use crate::{custom, heavy, light};

/// Chooses the kernel for a checked call, or says why the op is to be decomposed.
pub fn select<'a>(hardware: Hardware, op: &'a Op, inputs: &[Spec], outputs: &[Spec]) -> Selection<'a> {
    use heavy::{attention, conv, narrow, norm, pooling, recurrent, softmax, sparse};
    use light::{generate, index, matmul, movement, sequence};

    // Every heavy kernel has these limits, on top of its own.
    let heavy = |select: &dyn Fn() -> Selection<'a>| heavy::check_specs(inputs, outputs).and_then(|()| select());
    match op {
        Op::Map(op) => accept(|recipe, inputs, outputs| recipe.map(op, inputs, outputs)),
        Op::ArgReduce(op) => accept(|recipe, inputs, outputs| recipe.arg_reduce(op, &inputs[0], &outputs[0])),
        Op::Concat(op) => accept(|recipe, inputs, outputs| movement::concat(recipe, op, inputs, &outputs[0])),
        Op::Pad(op) => accept(|recipe, inputs, outputs| movement::pad(recipe, op, &inputs[0], &outputs[0])),
        Op::Gather(op) => accept(|recipe, inputs, outputs| index::gather(recipe, op, inputs, &outputs[0])),
        Op::Scatter(op) if !op.combine.is_light() => Err(NoKernel("the CUDA kernels only add or replace")),
        Op::Resample(_) | Op::Triangle(_) | Op::UpdateRows(_) | Op::DistinctIds(_) | Op::IndexedMap(_) => {
            Err(NoKernel("only the CPU has this kernel"))
        }
        Op::Scatter(op) => accept(|recipe, inputs, outputs| index::scatter(recipe, op, inputs, &outputs[0])),
        Op::Scan(op) => accept(|recipe, inputs, outputs| sequence::scan(recipe, op, &inputs[0], &outputs[0])),
        Op::ArgSort(op) => {
            accept(|recipe, inputs, outputs| sequence::arg_sort(recipe, op.descending, &inputs[0], &outputs[0]))
        }
        Op::ProductScan(_) | Op::ProductScanGrad(_) => Err(NoKernel("only the CPU has a kernel for running products")),
        Op::OrderStatistics(_) | Op::SearchSorted(_) | Op::Nonzero(_) => Err(NoKernel("only the CPU has this search")),
        Op::Distances(_) | Op::DistancesGrad(_) => Err(NoKernel("only the CPU has a kernel for distances")),
        Op::Check(op) => accept(|recipe, inputs, outputs| sequence::check(recipe, op, inputs, &outputs[0])),
        Op::Iota(_) => accept(|recipe, _, outputs| generate::iota(recipe, &outputs[0])),
        Op::Random(op) => accept(|recipe, inputs, outputs| generate::random(recipe, op, &inputs[0], &outputs[0])),
        Op::Matmul(op) => matmul::select(op, inputs),
        Op::Fused(fused) => match &*fused.product {
            Op::Matmul(product) => matmul::select_fused(fused, product, inputs, outputs),
            Op::SparseMatmul(product) => heavy(&|| sparse::select_fused_matmul(fused, product, inputs, outputs)),
            _ => Err(NoKernel("the CUDA kernels for convolution take no epilogue")),
        },

        Op::Conv(_) | Op::ConvInputGrad(_) | Op::ConvWeightGrad(_) => {
            let (op, direction) = op.as_conv().expect("it is one of the three");
            heavy(&|| conv::select(hardware, op, direction, inputs, &outputs[0]))
        }
        Op::NarrowMatmul(op) => heavy(&|| narrow::select(op, inputs)),
        Op::GroupedMatmul(_) | Op::GroupedMatmulGrad(_) => Err(NoKernel("cuBLAS needs the group sizes on the host")),
        Op::Attention(op) => heavy(&|| attention::select_forward(hardware, op, inputs)),
        Op::AttentionGrad(op) => heavy(&|| attention::select_backward(hardware, op, inputs)),
        Op::Recurrent(op) => heavy(&|| recurrent::select_forward(hardware, op, inputs)),
        Op::RecurrentGrad(op) => heavy(&|| recurrent::select_backward(hardware, &op.layer, inputs)),
        Op::Norm(op) => heavy(&|| norm::select_forward(hardware, op, inputs)),
        Op::NormGrad(op) => heavy(&|| norm::select_backward(hardware, &op.norm, inputs)),
        Op::Softmax(_) | Op::SoftmaxGrad(_) if outputs[0].rank() != 2 => {
            Err(NoKernel("the CUDA kernel takes only rows"))
        }
        Op::Softmax(op) => heavy(&|| softmax::select_softmax(op)),
        Op::SoftmaxGrad(op) => heavy(&|| softmax::select_softmax_grad(&op.softmax)),
        Op::CrossEntropy(op) => heavy(&|| softmax::select_cross_entropy(op)),
        Op::CrossEntropyGrad(op) => heavy(&|| softmax::select_cross_entropy_grad(&op.loss)),
        Op::MaxPool(op) => heavy(&|| pooling::select_max(op, &inputs[0], outputs)),
        Op::MaxPoolGrad(op) => heavy(&|| pooling::select_max_grad(&op.pool, inputs, &outputs[0])),
        Op::AvgPool(op) => heavy(&|| pooling::select_avg(op, &inputs[0], &outputs[0])),
        Op::AvgPoolGrad(op) => heavy(&|| pooling::select_avg_grad(&op.pool, &inputs[0], &outputs[0])),
        Op::SparseMatmul(op) => heavy(&|| sparse::select_matmul(op, inputs)),
        Op::SparseMatmulGrad(op) => heavy(&|| sparse::select_gradient(op, inputs)),
        Op::SparseDots(op) => heavy(&|| sparse::select_dots(op, inputs)),
        Op::FusedSparseGrad(op) => heavy(&|| sparse::select_fused_gradient(op, outputs)),

        Op::Custom(op) => Ok(custom::writer(op)),
        // The host does this itself, so it has no commands.
        Op::Collective(_) => accept(|_, _, _| {}),
        Op::View(_) | Op::Barrier(_) => Err(NoKernel("it computes nothing")),
        Op::Pack(_) | Op::Tiled(_) => Err(NoKernel("only the CPU packs weights and tiles loops")),
    }
}

/// Adds the commands of a checked op to `recipe`. An op whose outputs are all empty has none.
pub fn write_recipe(recipe: &mut Recipe, op: &Op, inputs: &[Array], outputs: &[Array]) -> Result<(), Invalid> {
    if outputs.iter().all(|output| output.numel() == 0) {
        return Ok(());
    }
    #[cfg(test)]
    heavy::tests::apply_test_settings(recipe);
    let specs = |arrays: &[Array]| arrays.iter().map(|array| array.spec.clone()).collect::<Vec<_>>();
    let selection = select(recipe.hardware, op, &specs(inputs), &specs(outputs));
    selection.and_then(|write| write(recipe, inputs, outputs)).map_err(|reason| no_kernel(op, reason))
}

/// The error for an op that must run although it has no kernel.
pub fn no_kernel(op: &Op, NoKernel(reason): NoKernel) -> Invalid {
    let remedy = match op {
        Op::Custom(_) => "implement `CustomOp::cuda_kernel`, or move its inputs to the CPU",
        // A trace decomposes an op for the device that its inputs are on, and only later moves it to the GPU.
        _ => "move its inputs to the GPU before it, not after",
    };
    Invalid(format!("{} has no CUDA kernel here, since {reason}; {remedy}", op.name()))
}

/// Whether the op's kernels read the error flag, and write nothing once it is set.
pub fn reads_error_flag(op: &Op) -> bool {
    matches!(op, Op::Map(_) | Op::Scatter(_) | Op::Concat(_) | Op::Pad(_))
}

#[cfg(test)]
mod tests {
    use sintered_ir::op::{Attention, Matmul, NarrowMatmul, Precision, Softmax};
    use sintered_ir::{DType, Number};

    use super::*;

    const AMPERE: Hardware = Hardware { arch: 80, multiprocessors: 108, shared_bytes: 163 << 10 };
    const TURING: Hardware = Hardware { arch: 75, multiprocessors: 40, shared_bytes: 64 << 10 };

    /// Why there is no kernel, or `None` if there is one. Selecting needs no device.
    fn refusal(hardware: Hardware, op: impl Into<Op>, inputs: &[(DType, &[usize])]) -> Option<&'static str> {
        let op = op.into();
        let inputs: Vec<_> = inputs.iter().map(|&(dtype, shape)| Spec::contiguous(dtype, shape).unwrap()).collect();
        let outputs = op.infer(&inputs).unwrap();
        select(hardware, &op, &inputs, &outputs).err().map(|NoKernel(reason)| reason)
    }

    fn attention(hardware: Hardware, dtype: DType, features: usize) -> Option<&'static str> {
        let precision = Precision::of(dtype);
        let op = Attention {
            scale: Number::F64(1.0),
            causal: None,
            masked: false,
            limited: false,
            dropout: None,
            precision,
        };
        refusal(hardware, op, &[(dtype, &[2, 4, 100, features][..]); 3])
    }

    #[test]
    fn attention_is_refused_for_the_limit_that_it_breaks() {
        assert_eq!(attention(AMPERE, DType::BF16, 256), None);
        assert_eq!(attention(TURING, DType::F32, 64), None);
        assert_eq!(attention(AMPERE, DType::F64, 64), Some("the CUDA kernel does not take f64"));
        assert_eq!(attention(AMPERE, DType::F32, 257), Some("a head has more than 256 features"));
        assert_eq!(attention(TURING, DType::BF16, 64), Some("TF32 and 16-bit factors need compute capability 8.0"));
        assert!(attention(TURING, DType::F32, 256).unwrap().contains("shared memory"));
    }

    #[test]
    fn other_ops_give_their_reasons() {
        assert_eq!(refusal(AMPERE, Softmax { log: false }, &[(DType::F32, &[0, 5])]), Some("a tensor is empty"));
        let narrow = |rows| {
            refusal(AMPERE, NarrowMatmul { transposed: true }, &[(DType::F32, &[rows, 8]), (DType::BF16, &[4, 8])])
        };
        assert_eq!(narrow(16), None);
        assert!(narrow(17).unwrap().contains("more than 16 rows"));
        let mixed = Matmul { precision: Precision { operands: DType::BF16, ..Precision::of(DType::F32) } };
        assert_eq!(refusal(AMPERE, mixed.clone(), &[(DType::BF16, &[3, 3][..]); 2]), None);
        assert!(refusal(AMPERE, mixed, &[(DType::F32, &[3, 3][..]); 2]).unwrap().contains("16 bits"));
    }
}

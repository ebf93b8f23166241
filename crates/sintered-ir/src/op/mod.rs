//! The primitive ops. Each is a type that implements [`Primitive`], and [`Op`] is the closed set of them.
//!
//! Light primitives (views, maps, data movement, random numbers) exist on every back end. Heavy ones also have a
//! decomposition into light ones, which `sintered` runs where a back end has no kernel. A heavy op with several
//! inputs or outputs names them in a struct that implements [`Operands`].

mod attention;
mod collective;
mod custom;
mod distance;
mod factors;
mod fused;
mod grouped;
mod index;
mod indexed_map;
mod map;
mod movement;
mod narrow;
mod operands;
mod pooling;
mod precision;
mod product;
mod random;
mod recurrent;
mod resample;
mod rows;
mod sequence;
mod sparse;
mod tiled;

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};

pub use attention::{
    Attention, AttentionGrad, AttentionGradInputs, AttentionGradOutputs, AttentionInputs, AttentionOutputs, Causal,
};
pub use collective::{Carrier, Collective, Dispatch, Exchange, Phase};
pub use custom::{Barrier, Custom, CustomKernel};
pub use distance::{Distances, DistancesGrad, DistancesGradInputs};
pub use fused::{Fused, FusedSparseGrad, Pack, Packing};
pub use grouped::{GroupedInputs, GroupedMatmul, GroupedMatmulGrad};
pub use index::{
    ArgReduce, Combine, DistinctIds, DistinctIdsOutputs, Gather, GatherInputs, Scatter, ScatterInputs, UpdateRows,
};
pub use indexed_map::{IndexedMap, IndexedMapInputs, RowSource, RowTarget};
pub use map::{Fold, Map, Reduction};
pub use movement::{Concat, Pad, Triangle, View};
pub use narrow::{NarrowMatmul, NarrowMatmulInputs};
pub use operands::{OperandList, Operands};
pub use pooling::{
    AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, MaxPoolGradInputs, MaxPoolOutputs, PoolAxis, WindowSpan,
};
pub use precision::Precision;
pub use product::{Conv, ConvArrays, ConvDirection, ConvInputGrad, ConvWeightGrad, Matmul, ProductInputs};
pub use random::{Distribution, Iota, Random, philox};
pub use recurrent::{
    Recurrent, RecurrentCell, RecurrentGrad, RecurrentGradInputs, RecurrentGradOutputs, RecurrentInputs,
    RecurrentOutputs,
};
pub use resample::{Resample, ResampledAxis, Sampling, Tap};
pub use rows::{
    CrossEntropy, CrossEntropyGrad, CrossEntropyGradInputs, CrossEntropyInputs, CrossEntropyOutputs, Norm, NormGrad,
    NormGradInputs, NormInputs, NormOutputs, Softmax, SoftmaxGrad, SoftmaxGradInputs,
};
pub use sequence::{
    ArgSort, Check, CheckInputs, Nonzero, OrderStatistics, ProductScan, ProductScanGrad, ProductScanGradInputs, Scan,
    SearchSorted, SearchSortedInputs, count_true,
};
pub use sparse::{
    SparseDots, SparseDotsInputs, SparseMatmul, SparseMatmulGrad, SparseMatmulGradInputs, SparseMatmulInputs,
    SparseMatrix, Sparsity, has_contiguous_rows,
};
pub use tiled::Tiled;

use crate::mixed_dtypes;
use crate::{DType, Invalid, Layout, Spec, ensure};

/// The facts about one op that hold on every device.
pub trait Primitive: fmt::Debug {
    /// The name that plans and profiles show.
    fn name(&self) -> &'static str;

    /// Checks the inputs, and gives the dtype and layout of each output.
    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid>;

    /// Whether this output may have any layout in which no elements overlap, not only the inferred one.
    fn writes_any_layout(&self, _output: usize) -> bool {
        false
    }

    /// Whether this output may use the memory of this input, given that both have the same [`Spec`].
    fn may_overwrite(&self, _input: usize, _output: usize) -> bool {
        false
    }

    /// Whether the values of the inputs can make the op fail.
    fn can_fail(&self) -> bool {
        false
    }

    /// The ways in which the op can be run on one tile of its inputs at a time, best first, for the tiling pass.
    fn cuts(&self, _inputs: &[Spec]) -> Vec<Cut> {
        Vec::new()
    }

    /// The position of an optional last input that its one output is added to, and may overwrite.
    fn addend(&self) -> Option<usize> {
        None
    }

    /// The floating-point operations that the plain algorithm takes, if they are what limits its speed.
    fn flops(&self, _inputs: &[Spec], _outputs: &[Spec]) -> f64 {
        0.0
    }
}

/// A way to run an op tile by tile. A matmul, for instance, can be cut along its rows or along its inner axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    /// For each input, the axis that is cut, or `None` if each tile needs all of it.
    pub inputs: Vec<Option<usize>>,
    /// For each output, how the tiles' results make the whole.
    pub outputs: Vec<Join>,
}

/// How the results for the tiles of a [`Cut`] make one output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Join {
    /// They are its parts along this axis.
    Along(usize),
    /// Each has its whole shape, and they are reduced.
    Reduce(Reduction),
}

impl Join {
    /// The axis along which the output is cut, if it is.
    pub fn axis(self) -> Option<usize> {
        if let Self::Along(axis) = self { Some(axis) } else { None }
    }
}

impl Cut {
    /// Cuts the first axis of every input and output.
    fn rows(inputs: usize, outputs: usize) -> Vec<Self> {
        vec![Self { inputs: vec![Some(0); inputs], outputs: vec![Join::Along(0); outputs] }]
    }

    /// Cuts these axes of the two factors of a product. Any bias is shared.
    fn product(inputs: usize, factors: [Option<usize>; 2], join: Join) -> Self {
        let mut axes = factors.to_vec();
        axes.resize(inputs, None);
        Self { inputs: axes, outputs: vec![join] }
    }
}

/// Calls `$then!` with the name of every primitive, so that a table over all of them cannot miss one.
#[macro_export]
macro_rules! with_primitives {
    ($then:ident) => {
        $then! {
            View, Map, ArgReduce, Concat, Pad, Gather, Scatter, Iota, Random,
            Resample, Triangle, DistinctIds, UpdateRows, IndexedMap,
            Attention, AttentionGrad,
            Scan, ArgSort, Check,
            ProductScan, ProductScanGrad, OrderStatistics, SearchSorted, Nonzero, Distances, DistancesGrad,
            Matmul, Conv, ConvInputGrad, ConvWeightGrad,
            NarrowMatmul, GroupedMatmul, GroupedMatmulGrad,
            Recurrent, RecurrentGrad,
            SparseMatmul, SparseMatmulGrad, SparseDots,
            MaxPool, MaxPoolGrad, AvgPool, AvgPoolGrad,
            Softmax, SoftmaxGrad, CrossEntropy, CrossEntropyGrad, Norm, NormGrad,
            Collective,
            Custom, Barrier, Pack, Fused, FusedSparseGrad, Tiled
        }
    };
}

macro_rules! declare_op {
    ($($name:ident),*) => {
        /// Any primitive. It dereferences to its [`Primitive`] facts.
        #[derive(Debug, Eq)]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name)),*
        }

        // The derived forms of these three traits are several kilobytes of code each, and would be compiled again for
        // each module that uses them.
        impl Clone for Op {
            #[inline(never)]
            fn clone(&self) -> Self {
                match self { $(Self::$name(op) => Self::$name(op.clone())),* }
            }
        }

        impl PartialEq for Op {
            #[inline(never)]
            fn eq(&self, other: &Self) -> bool {
                match (self, other) {
                    $((Self::$name(a), Self::$name(b)) => a == b,)*
                    _ => false,
                }
            }
        }

        impl Hash for Op {
            fn hash<H: Hasher>(&self, state: &mut H) {
                #[inline(never)]
                fn digest(op: &Op) -> u64 {
                    let mut hasher = foldhash::quality::FixedState::default().build_hasher();
                    std::mem::discriminant(op).hash(&mut hasher);
                    match op { $(Op::$name(op) => op.hash(&mut hasher)),* }
                    hasher.finish()
                }
                state.write_u64(digest(self));
            }
        }

        impl std::ops::Deref for Op {
            type Target = dyn Primitive;

            fn deref(&self) -> &Self::Target {
                match self { $(Self::$name(op) => op),* }
            }
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })*
    };
}

with_primitives!(declare_op);

impl Op {
    /// Whether this can be the product of a [`Fused`].
    pub fn takes_epilogue(&self) -> bool {
        matches!(self, Self::SparseMatmul(_)) || self.precision().is_some()
    }

    /// Names a call: a product by the shapes of its two factors, and any other op by its largest shape.
    pub fn label_with_shapes(&self, inputs: &[Spec], outputs: &[Spec]) -> String {
        let largest = inputs.iter().chain(outputs).rev().max_by_key(|spec| spec.numel());
        let is_product = self.flops(inputs, outputs) > 0.0;
        let shown =
            if is_product { &inputs[..inputs.len().min(2)] } else { largest.map_or(&[][..], std::slice::from_ref) };
        shown.iter().fold(self.label(), |name, spec| format!("{name} {:?}", spec.shape()))
    }

    /// Checks that the op takes these inputs and can write these outputs.
    pub fn check(&self, inputs: &[Spec], outputs: &[Spec]) -> Result<(), Invalid> {
        let inferred = self.infer(inputs)?;
        let fits = |output: usize| {
            let (want, got) = (&inferred[output], &outputs[output]);
            let differs_only_in_strides = want.dtype == got.dtype && want.shape() == got.shape();
            want == got || (self.writes_any_layout(output) && differs_only_in_strides && got.is_disjoint())
        };
        let all_fit = inferred.len() == outputs.len() && (0..outputs.len()).all(fits);
        ensure!(all_fit, "{} writes {inferred:?}, not {outputs:?}", self.name());
        Ok(())
    }
}

fn exactly<const N: usize>(inputs: &[Spec]) -> Result<&[Spec; N], Invalid> {
    operands::check_count(inputs, N..=N)?;
    Ok(inputs.try_into().expect("they have just been counted"))
}

/// The dtype that all of `specs` have.
fn common_dtype<'a>(specs: impl IntoIterator<Item = &'a Spec>) -> Result<DType, Invalid> {
    // Each caller has another type of list, so the work is in a function that is compiled only once.
    #[inline(never)]
    fn inner(specs: &mut dyn Iterator<Item = &Spec>) -> Result<DType, Invalid> {
        let dtype = specs.next().ok_or_else(|| Invalid("needs at least one tensor".into()))?.dtype;
        for other in specs {
            if other.dtype != dtype {
                return Err(mixed_dtypes(dtype, other.dtype));
            }
        }
        Ok(dtype)
    }
    inner(&mut specs.into_iter())
}

/// The float dtype that all of `specs` have.
fn common_float<'a>(specs: impl IntoIterator<Item = &'a Spec>) -> Result<DType, Invalid> {
    check_float(common_dtype(specs)?)
}

fn check_float(dtype: DType) -> Result<DType, Invalid> {
    ensure!(dtype.is_float(), "needs a float tensor, not {dtype}; convert it with `cast`");
    Ok(dtype)
}

fn check_axis(axis: usize, layout: &Layout) -> Result<(), Invalid> {
    ensure!(axis < layout.rank(), "axis {axis} is out of range for shape {:?}", layout.shape());
    Ok(())
}

/// The sizes of a batch of images, which must be stored channels-last without gaps.
fn images(spec: &Spec) -> Result<[usize; 4], Invalid> {
    let shape = spec.shape();
    ensure!(shape.len() == 4, "expected shape [batch, channels, height, width], not {shape:?}");
    ensure!(spec.is_ordered(&Layout::CHANNELS_LAST), "{spec} is not stored channels-last");
    Ok([shape[0], shape[1], shape[2], shape[3]])
}

fn new_images(dtype: DType, shape: [usize; 4]) -> Result<Spec, Invalid> {
    Ok(Spec::new(dtype, Layout::ordered(&shape, &Layout::CHANNELS_LAST)?))
}

/// The largest size, stride, padding or dilation of a window. It keeps their products far from overflow.
pub const MAX_WINDOW: usize = 1 << 30;

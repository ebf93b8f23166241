//! The products with a sparse matrix, alone and fused with maps. `sparse.cuh` has the structs that are filled here.

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{
    Fused, FusedSparseGrad, Map, SparseDots, SparseDotsInputs, SparseMatmul, SparseMatmulGrad, SparseMatmulGradInputs,
    SparseMatmulInputs, SparseMatrix,
};
use sintered_ir::{DType, Layout, Number, Spec};

use super::common::{check_blocks, source};
use crate::map::Callback;
use crate::recipe::{Args, Array, CHECKED, ErrorFlag, Launch, Ptr, Recipe, Selection, THREADS, VECTOR_BYTES, accept};

/// A strip of a table of at most this size stays in a multiprocessor's first-level cache.
const CACHED_STRIP_BYTES: usize = 128 << 10;
const WARP: usize = 32;

fn row_count(sparse: SparseMatrix<&Array>) -> usize {
    sparse.map(|array| &array.spec).rows()
}

/// The `Sparse` of `sparse.cuh`.
fn sparse_params(sparse: SparseMatrix<&Array>, features: usize) -> Args {
    let SparseMatrix { ids, offsets, values } = sparse;
    let pointers = [Some(ids), offsets, values].map(Array::ptr_or_null);
    let sizes = [row_count(sparse), ids.numel(), ids.shape()[ids.rank() - 1]];
    Args::default().with(pointers).with(sizes).with(features.min(1 << 31) as u32)
}

/// The `Dense` of `sparse.cuh`.
fn dense_params(matrix: &Array) -> Args {
    Args::default().with(matrix.ptr).with(matrix.strides()[0])
}

/// Whether each row of a matrix starts where a vector of four can be loaded.
fn has_aligned_rows(matrix: &Array) -> bool {
    matrix.ptr.is_aligned(VECTOR_BYTES) && matrix.strides()[0].is_multiple_of(4)
}

/// How a grid covers a matrix, in strips of columns: the `Strips` of `sparse.cuh`.
#[derive(Clone, Copy)]
struct Strips {
    width: usize,
    /// The elements that a thread takes of a row.
    vector_width: usize,
    /// The threads that lie across a strip.
    lanes: usize,
    blocks_down: usize,
}

impl Strips {
    /// For `rows` rows of `matrices`, which have one width, with at most `most_lanes` threads across.
    fn new(rows: usize, most_lanes: usize, matrices: &[&Array]) -> Self {
        let width = matrices[0].shape()[1];
        let can_use_vectors = width.is_multiple_of(4) && matrices.iter().all(|matrix| has_aligned_rows(matrix));
        Self::with_vector_width(rows, width, most_lanes, if can_use_vectors { 4 } else { 1 })
    }

    /// The strips that take the most blocks, wherever the matrices lie: those without vector loads.
    fn worst_case(rows: usize, width: usize, most_lanes: usize) -> Self {
        Self::with_vector_width(rows, width, most_lanes, 1)
    }

    fn with_vector_width(rows: usize, width: usize, most_lanes: usize, vector_width: usize) -> Self {
        let lanes = (width / vector_width).next_power_of_two().min(most_lanes);
        Self { width, vector_width, lanes, blocks_down: rows.div_ceil(THREADS / lanes) }
    }

    fn blocks(self) -> usize {
        self.blocks_down * self.width.div_ceil(self.lanes * self.vector_width)
    }

    fn params(self) -> Args {
        Args::default().with(self.width).with([self.vector_width, self.lanes, self.blocks_down].map(|size| size as u32))
    }
}

fn launch(dtype: DType, name: &'static str, blocks: usize) -> Launch {
    Launch::new(source(dtype, &[include_str!("sparse.cuh"), include_str!("sparse.cu")], &[]), name).grid([blocks, 1, 1])
}

fn callback(text: &str, fields: Args, order: Option<Layout>) -> Callback {
    Callback { text: [include_str!("vectors.cuh"), include_str!("sparse.cuh"), text].concat(), fields, order }
}

/// The threads across a strip of a table. Narrow strips read the ids more often, which pays only if the strip of the
/// table then stays in cache.
fn lookup_lanes(table: &Spec) -> usize {
    let stays_in_cache = |lanes: &usize| table.shape()[0] * lanes * 4 * table.dtype.size() <= CACHED_STRIP_BYTES;
    [32, 16, 8].into_iter().find(stays_in_cache).unwrap_or(16)
}

fn check_lookup(SparseMatmulInputs { table, sparse, .. }: SparseMatmulInputs<&Spec>) -> Result<(), NoKernel> {
    check_blocks(Strips::worst_case(sparse.rows(), table.shape()[1], lookup_lanes(table)).blocks())
}

/// The `Lookup` of `sparse.cuh`, and its strips.
fn lookup(recipe: &mut Recipe, inputs: SparseMatmulInputs<&Array>) -> (Args, Strips) {
    let SparseMatmulInputs { table, sparse, bias } = inputs;
    let strips = Strips::new(row_count(sparse), lookup_lanes(table), &[table]);
    let bias = bias.map(|bias| recipe.aligned(bias).ptr);
    let params = Args::default().with(sparse_params(sparse, table.shape()[0])).with(dense_params(table));
    (params.with(bias).with(strips.params()), strips)
}

fn write_matmul(recipe: &mut Recipe, (lookup, strips): (Args, Strips), result: &Array) {
    recipe.launch(launch(result.dtype, "sparse_matmul", strips.blocks()).arg(lookup).arg(result.ptr));
}

pub fn select_matmul<'a>(op: &'a SparseMatmul, inputs: &[Spec]) -> Selection<'a> {
    check_lookup(op.inputs(inputs))?;
    accept(|recipe, inputs, outputs| {
        let lookup = lookup(recipe, op.inputs(inputs));
        write_matmul(recipe, lookup, &outputs[0]);
    })
}

/// The product with its bias and the map that follows, in one kernel.
pub fn select_fused_matmul<'a>(
    op: &'a Fused,
    product: &'a SparseMatmul,
    inputs: &[Spec],
    outputs: &[Spec],
) -> Selection<'a> {
    let map = op.epilogue.as_ref().filter(|_| !op.packed).ok_or(NoKernel("the CUDA kernel takes no packed table"))?;
    NoKernel::unless(outputs[0].dtype == DType::F32, "the fused CUDA kernel takes only f32")?;
    let is_pointwise = map.folds.iter().all(Option::is_none);
    NoKernel::unless(is_pointwise, "a reduction needs whole rows, and would lose more by that than fusing saves")?;
    check_lookup(product.inputs(&inputs[..op.factors]))?;
    accept(move |recipe, inputs, outputs| {
        let (factors, map_inputs) = inputs.split_at(op.factors);
        write_fused_matmul(recipe, product.inputs(factors), map, map_inputs, outputs);
    })
}

/// `map_inputs` are the map's inputs but for its first, which is the product. The first output has the product's shape.
fn write_fused_matmul(
    recipe: &mut Recipe,
    factors: SparseMatmulInputs<&Array>,
    map: &Map,
    map_inputs: &[Array],
    outputs: &[Array],
) {
    let result = &outputs[0];
    let (rows, width) = (result.shape()[0], result.shape()[1]);
    let (lookup, strips) = lookup(recipe, factors);

    // The callback gives whole vectors only, so the map must be able to move vectors of every array along its rows.
    let broadcast = |array: &Array| array.view(array.expand(result.shape()).expect(CHECKED), 0);
    let allows_vectors = |array: Array| array.strides()[1] != 1 || has_aligned_rows(&array);
    let can_fuse = strips.vector_width == 4 && map_inputs.iter().chain(outputs).map(broadcast).all(allows_vectors);
    let widest_strip = (1..=strips.lanes).rev().map(|lanes| 4 * lanes).find(|&strip| width.is_multiple_of(strip));
    let Some(strip) = widest_strip.filter(|_| can_fuse) else {
        // That depends on where the arrays lie, so it is too late to refuse. The two kernels run one after the other.
        write_matmul(recipe, (lookup, strips), result);
        return recipe.map(map, &[std::slice::from_ref(result), map_inputs].concat(), outputs);
    };

    // The map visits all rows of one strip before the next strip, as the product's own kernel does.
    let shape = [rows, width / strip, strip];
    let in_strips = |array: &Array| match array.rank() {
        0 => array.clone(),
        _ => broadcast(array).reshaped(&shape).expect("strides can always split an axis"),
    };
    let product = Array { ptr: Ptr::NULL, ..result.clone() };
    let read: Vec<Array> = [&product].into_iter().chain(map_inputs).map(in_strips).collect();
    let written: Vec<Array> = outputs.iter().map(in_strips).collect();
    let strips_outermost = Layout::ordered(&shape, &[1, 0, 2]).expect(CHECKED);
    let callback = callback(include_str!("lookup_callback.cuh"), lookup, Some(strips_outermost));
    let map = Map { domain: Some(written[0].packed()), ..map.clone() };
    recipe.map_with_callback(Some(&callback), &map, &read, &written);
}

fn check_gradient(gradient: &Spec) -> Result<(), NoKernel> {
    check_blocks(Strips::worst_case(gradient.shape()[0], gradient.shape()[1], WARP).blocks())
}

pub fn select_gradient<'a>(op: &'a SparseMatmulGrad, inputs: &[Spec]) -> Selection<'a> {
    check_gradient(op.inputs(inputs).gradient)?;
    accept(|recipe, inputs, outputs| write_gradient(recipe, op.inputs(inputs), &outputs[0]))
}

fn write_gradient(recipe: &mut Recipe, inputs: SparseMatmulGradInputs<&Array>, result: &Array) {
    let SparseMatmulGradInputs { gradient, sparse, sum } = inputs;
    let features = result.shape()[0];
    let sums = if result.dtype == DType::F32 { result.clone() } else { recipe.scratch(DType::F32, result.shape()) };
    match sum {
        Some(in_place) if in_place.ptr == sums.ptr => {}
        Some(sum) => recipe.copy(sum, &sums),
        None => recipe.fill(&sums, Number::F32(0.0)),
    }
    let strips = Strips::new(row_count(sparse), WARP, &[gradient]);
    let launch = |name, blocks| {
        let launch = launch(gradient.dtype, name, blocks).arg(sparse_params(sparse, features));
        launch.arg(dense_params(gradient)).arg(dense_params(&sums)).arg(strips.params())
    };
    let launch = if recipe.deterministic {
        // The features are shared among `owners` warps for each strip, so that no two add to one element.
        let strip_count = strips.width.div_ceil(WARP * strips.vector_width);
        let owners = (16 * recipe.hardware.multiprocessors / strip_count).clamp(1, features).next_power_of_two();
        launch("ordered_sparse_matmul_grad", (owners * strip_count).div_ceil(THREADS / WARP)).arg(owners as u32)
    } else {
        launch("sparse_matmul_grad", strips.blocks())
    };
    recipe.launch(launch.arg(ErrorFlag));
    if sums != *result {
        recipe.copy(&sums, result);
    }
}

/// A map and the table's gradient in one kernel, unless the sums must be in order.
pub fn select_fused_gradient<'a>(op: &'a FusedSparseGrad, outputs: &[Spec]) -> Selection<'a> {
    let [as_written, as_read] = &*op.gradient;
    NoKernel::unless(outputs[op.output].dtype == DType::F32, "the fused CUDA kernel takes only f32")?;
    check_gradient(as_read)?;
    accept(move |recipe, inputs, outputs| {
        let (map_inputs, sparse) = inputs.split_at(op.map.expr.inputs().len());
        let (sparse, sums) = (op.product.sparsity.matrix(sparse), &outputs[op.output]);
        let mut map_outputs = outputs.to_vec();
        if recipe.deterministic {
            map_outputs[op.output] = recipe.scratch_like(as_written.clone());
            recipe.map(&op.map, map_inputs, &map_outputs);
            let gradient = &map_outputs[op.output].view(as_read.layout.clone(), 0);
            return write_gradient(recipe, SparseMatmulGradInputs { gradient, sparse, sum: None }, sums);
        }
        recipe.fill(sums, Number::F32(0.0));
        let fields =
            Args::default().with(sparse_params(sparse, op.product.features)).with(sums.ptr).with(sums.shape()[1]);
        let callback = callback(include_str!("gradient_callback.cuh"), fields, None);
        map_outputs[op.output] = Array { ptr: Ptr::NULL, spec: as_written.clone() };
        recipe.map_with_callback(Some(&callback), &op.map, map_inputs, &map_outputs);
    })
}

/// The threads across one strip share an entry, and go along the whole of its two rows.
pub fn select_dots<'a>(op: &'a SparseDots, inputs: &[Spec]) -> Selection<'a> {
    let SparseDotsInputs { x, sparse, .. } = op.inputs(inputs);
    check_blocks(Strips::worst_case(sparse.ids.numel(), x.shape()[1], WARP).blocks_down)?;
    accept(|recipe, inputs, outputs| {
        let (SparseDotsInputs { x, table, sparse }, dots) = (op.inputs(inputs), &outputs[0]);
        let strips = Strips::new(dots.numel(), WARP, &[x, table]);
        let launch = launch(x.dtype, "sparse_dots", strips.blocks_down).arg(sparse_params(sparse, table.shape()[0]));
        recipe.launch(launch.arg(dense_params(x)).arg(dense_params(table)).arg(dots.ptr).arg(strips.params()));
    })
}

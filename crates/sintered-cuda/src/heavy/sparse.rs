//! The products with a sparse matrix. `sparse.cuh` has the structs that are filled here.

use sintered_ir::op::{Fused, FusedSparseGrad, Map, Op, SparseMatrix, Sparsity};
use sintered_ir::{DType, Layout, Number};

use super::source;
use crate::map::Port;
use crate::recipe::{Alarm, Args, Array, Launch, Ptr, Recipe, THREADS};

/// A strip of a table of at most this size stays in a multiprocessor's first-level cache.
const NEAR_BYTES: usize = 128 << 10;

/// The `Sparse` of `sparse.cuh`, and its rows.
fn sparse(parts: SparseMatrix<&Array>, features: usize) -> (Args, usize) {
    let ids = parts.ids;
    let rows = parts.offsets.map_or(ids.shape()[0], |offsets| offsets.numel() - 1);
    let pointers = [Some(ids), parts.offsets, parts.values].map(|part| part.map(|part| part.ptr));
    let sizes = [rows, ids.numel(), ids.shape()[ids.rank() - 1]];
    (Args::default().with(pointers).with(sizes).with(features.min(1 << 31) as u32), rows)
}

fn dense(matrix: &Array) -> Args {
    Args::default().with(matrix.ptr).with(matrix.strides()[0])
}

/// The `Strips` of `sparse.cuh`.
#[derive(Clone, Copy)]
struct Strips {
    width: usize,
    run: usize,
    lanes: usize,
    blocks_down: usize,
}

impl Strips {
    /// For `rows` rows of `matrices`, with at most `lanes` threads across.
    fn new(rows: usize, lanes: usize, matrices: &[&Array]) -> Self {
        let width = matrices[0].shape()[1];
        let in_fours = |matrix: &&Array| matrix.ptr.is_aligned(16) && matrix.strides()[0].is_multiple_of(4);
        let run = if width.is_multiple_of(4) && matrices.iter().all(in_fours) { 4 } else { 1 };
        let lanes = (width / run).next_power_of_two().min(lanes);
        Self { width, run, lanes, blocks_down: rows.div_ceil(THREADS / lanes) }
    }

    fn across(self) -> usize {
        self.width.div_ceil(self.lanes * self.run)
    }

    fn grid(self) -> Option<[usize; 3]> {
        Some([self.blocks_down * self.across(), 1, 1]).filter(|&[blocks, ..]| blocks < 1 << 31)
    }

    fn args(self) -> Args {
        Args::default().with(self.width).with([self.run, self.lanes, self.blocks_down].map(|size| size as u32))
    }
}

fn launch(dtype: DType, name: &'static str) -> Launch {
    Launch::new(source(dtype, &[include_str!("sparse.cuh"), include_str!("sparse.cu")], &[]), name)
}

/// The `Lookup` of `sparse.cuh`, and its strips.
fn lookup(recipe: &mut Recipe, sparsity: Sparsity, inputs: &[Array]) -> Option<(Args, Strips)> {
    let (table, parts) = (&inputs[0], sparsity.matrix(&inputs[1..]));
    let (sparse, rows) = sparse(parts, table.shape()[0]);
    // Narrow strips read the ids more often, which pays only if it brings the table nearer.
    let is_near = |lanes: &usize| table.shape()[0] * lanes * 4 * table.dtype.size() <= NEAR_BYTES;
    let strips = Strips::new(rows, [32, 16, 8].into_iter().find(is_near).unwrap_or(16), &[table]);
    let bias = inputs
        .get(2 + usize::from(sparsity.ragged) + usize::from(sparsity.valued))
        .map(|bias| recipe.aligned(bias).ptr);
    Some((Args::default().with(sparse).with(dense(table)).with(bias).with(strips.args()), strips))
}

pub fn matmul(recipe: &mut Recipe, sparsity: Sparsity, inputs: &[Array], result: &Array) -> Option<()> {
    let (lookup, strips) = lookup(recipe, sparsity, inputs)?;
    recipe.launch(launch(result.dtype, "sparse_matmul").grid(strips.grid()?).arg(lookup).arg(result.ptr));
    Some(())
}

fn port(text: &str, fields: Args, order: Option<Layout>) -> Port {
    Port { text: [include_str!("runs.cuh"), include_str!("sparse.cuh"), text].concat(), fields, order }
}

/// The product with its bias and the map that follows, in one kernel. A reduction would need whole rows, and so lose
/// more by giving up the strips than it saves.
pub fn matmul_and_map(recipe: &mut Recipe, op: &Fused, inputs: &[Array], outputs: &[Array]) -> Option<()> {
    let (Op::SparseMatmul(product), Some(map), result) = (&*op.product, &op.epilogue, &outputs[0]) else { return None };
    let (&[rows, width], (factors, others)) = (result.shape(), inputs.split_at(op.factors)) else { return None };
    (result.dtype == DType::F32 && !op.packed && map.folds.iter().all(Option::is_none)).then_some(())?;

    let (lookup, strips) = lookup(recipe, product.0, factors)?;
    let spread = |array: &Array| Some(array.view(array.expand(result.shape()).ok()?, 0));
    let in_quads = |array: &Array| match spread(array).map(|array| [array.strides()[0], array.strides()[1]]) {
        Some([down, across]) => across != 1 || (down.is_multiple_of(4) && array.ptr.is_aligned(16)),
        None => false,
    };
    let strip = (1..=strips.lanes).rev().map(|lanes| 4 * lanes).find(|&strip| width.is_multiple_of(strip));
    let Some(strip) = strip.filter(|_| strips.run == 4 && others.iter().chain(outputs).all(in_quads)) else {
        // Whether there is a kernel must not depend on where the inputs lie.
        matmul(recipe, product.0, factors, result)?;
        recipe.map(map, &[std::slice::from_ref(result), others].concat(), outputs);
        return Some(());
    };
    let shape = [rows, width / strip, strip];
    let in_strips =
        |array: &Array| if array.rank() == 0 { Some(array.clone()) } else { spread(array)?.reshaped(&shape) };
    let product = Array { ptr: Ptr::NULL, ..result.clone() };
    let read: Vec<Array> = [&product].into_iter().chain(others).map(in_strips).collect::<Option<_>>()?;
    let written: Vec<Array> = outputs.iter().map(in_strips).collect::<Option<_>>()?;
    let port = port(include_str!("lookup_port.cuh"), lookup, Layout::ordered(&shape, &[1, 0, 2]).ok());
    recipe.map_through(Some(&port), &Map { domain: Some(written[0].packed()), ..map.clone() }, &read, &written);
    Some(())
}

/// A map and the table's gradient in one kernel, unless the sums must be in order.
pub fn map_and_gradient(recipe: &mut Recipe, op: &FusedSparseGrad, inputs: &[Array], outputs: &[Array]) -> Option<()> {
    let ((own, parts), sums) = (inputs.split_at(op.map.expr.inputs().len()), &outputs[op.output]);
    let ([written, read], mut outputs) = (&*op.gradient, outputs.to_vec());
    (sums.dtype == DType::F32).then_some(())?;
    if recipe.deterministic {
        outputs[op.output] = recipe.scratch_like(written.clone());
        recipe.map(&op.map, own, &outputs);
        let g = outputs[op.output].view(read.layout.clone(), 0);
        return gradient(recipe, op.product.sparsity, &[&[g], parts].concat(), sums);
    }
    recipe.fill(sums, Number::F32(0.0));
    let (sparse, _) = sparse(op.product.sparsity.matrix(parts), op.product.features);
    let port =
        port(include_str!("spread_port.cuh"), Args::default().with(sparse).with(sums.ptr).with(sums.shape()[1]), None);
    outputs[op.output] = Array { ptr: Ptr::NULL, spec: written.clone() };
    recipe.map_through(Some(&port), &op.map, own, &outputs);
    Some(())
}

pub fn gradient(recipe: &mut Recipe, sparsity: Sparsity, inputs: &[Array], result: &Array) -> Option<()> {
    let (g, parts, features) = (&inputs[0], sparsity.matrix(&inputs[1..]), result.shape()[0]);
    let sums = if result.dtype == DType::F32 { result.clone() } else { recipe.scratch(DType::F32, result.shape()) };
    match inputs.get(2 + usize::from(sparsity.ragged) + usize::from(sparsity.valued)) {
        Some(addend) if addend.ptr == sums.ptr => {}
        Some(addend) => recipe.copy(addend, &sums),
        None => recipe.fill(&sums, Number::F32(0.0)),
    }
    let (sparse, rows) = sparse(parts, features);
    let strips = Strips::new(rows, 32, &[g]);
    let name = if recipe.deterministic { "ordered_sparse_matmul_grad" } else { "sparse_matmul_grad" };
    let mut launch = launch(g.dtype, name).arg(sparse).arg(dense(g)).arg(dense(&sums)).arg(strips.args());
    launch = if recipe.deterministic {
        let across = strips.width.div_ceil(32 * strips.run);
        let owners = (16 * recipe.hardware.multiprocessors / across).clamp(1, features).next_power_of_two();
        launch.grid([(owners * across).div_ceil(THREADS / 32), 1, 1]).arg(owners as u32)
    } else {
        launch.grid(strips.grid()?)
    };
    recipe.launch(launch.arg(Alarm));
    if sums != *result {
        recipe.copy(&sums, result);
    }
    Some(())
}

pub fn dots(recipe: &mut Recipe, sparsity: Sparsity, inputs: &[Array], result: &Array) -> Option<()> {
    let (g, table, parts) = (&inputs[0], &inputs[1], sparsity.matrix(&inputs[2..]));
    let strips = Strips::new(result.numel(), 32, &[g, table]);
    (strips.blocks_down < 1 << 31).then_some(())?;
    let launch = launch(g.dtype, "sparse_dots").grid([strips.blocks_down, 1, 1]).arg(sparse(parts, table.shape()[0]).0);
    recipe.launch(launch.arg(dense(g)).arg(dense(table)).arg(result.ptr).arg(strips.args()));
    Some(())
}

//! Gather and scatter. A scatter adds with atomics where it may. Otherwise it sorts its indices, so that one thread
//! does all that falls on an element, in order.

use std::fmt::Display;

use sintered_ir::op::{Combine, Gather, GatherInputs, Scatter, ScatterInputs};
use sintered_ir::{AxisSet, DType, Dims, Layout, Spec};

use super::sequence::arg_sort;
use crate::map::IterationSpace;
use crate::recipe::{Array, CHECKED, ErrorFlag, Launch, Ptr, Recipe};

/// The size and the stride of the axis that the indices refer to.
#[derive(Clone, Copy)]
struct IndexedAxis {
    size: usize,
    stride: usize,
}

impl IndexedAxis {
    fn of(x: &Array, axis: usize) -> Self {
        Self { size: x.shape()[axis], stride: x.strides()[axis] }
    }

    /// The launch of a kernel of `index.cu`, on elements of the C type `element`. It visits `arrays` in the memory
    /// order of `order`. Only that kernel is compiled, which its name in capitals turns on.
    fn launch(self, name: &'static str, element: &dyn Display, arrays: Vec<Array>, order: &Layout) -> Launch {
        let space = IterationSpace::new(arrays, order, AxisSet::default());
        let params = space.params().with(ErrorFlag).with(self.size).with(self.stride);
        let text = format!("typedef {element} T;\n{}", include_str!("index.cu"));
        Launch::new(space.source(&text, &[(&name.to_uppercase(), &1)]), name).threads(space.kept.count()).arg(params)
    }
}

/// `x` in `shape`, but always at the start of `axis`. The kernel adds the offset along that axis itself.
fn at_start_of(x: &Array, axis: usize, shape: &[usize]) -> Array {
    let mut strides = Dims::from_slice(x.strides());
    strides[axis] = 0;
    x.view(Layout::strided(shape, &strides).expect(CHECKED), 0)
}

/// `x` such that it is visited one element at a time, with neighbouring threads on neighbouring elements.
fn without_vector_access(x: Array) -> Array {
    Array { ptr: Ptr { aligned: false, ..x.ptr }, ..x }
}

/// An array without memory. The kernel uses only the offsets that the loops work out for it.
fn offsets_only(layout: Layout) -> Array {
    Array { ptr: Ptr::NULL, spec: Spec::new(DType::I64, layout) }
}

pub fn gather(recipe: &mut Recipe, op: &Gather, inputs: &[Array], y: &Array) {
    // The kernel finds the first bad index by its place in the result, which must therefore be in logical order.
    if !y.is_contiguous() {
        let in_order = recipe.scratch(y.dtype, y.shape());
        gather(recipe, op, inputs, &in_order);
        return recipe.copy(&in_order, y);
    }
    let GatherInputs { x, index } = GatherInputs::of(inputs);
    recipe.may_fail();
    let bits = format!("u{}", 8 * x.dtype.size());
    let arrays = vec![index.clone(), at_start_of(x, op.axis, y.shape()), y.clone()];
    recipe.launch(IndexedAxis::of(x, op.axis).launch("gather", &bits, arrays, y));
}

pub fn scatter(recipe: &mut Recipe, op: &Scatter, inputs: &[Array], y: &Array) {
    let ScatterInputs { x, index, values } = ScatterInputs::of(inputs);
    let (indexed, has_values) = (IndexedAxis::of(y, op.axis), index.numel() > 0);
    // In place, a bad index must leave the result as it was, so all are checked before any is used.
    if recipe.checks_indices && has_values {
        recipe.may_fail();
        let distinct = distinct_indices(index, op.axis);
        let arrays = vec![distinct.clone(), offsets_only(Layout::contiguous(distinct.shape()).expect(CHECKED))];
        recipe.launch(indexed.launch("check_indices", &"i64", arrays, &distinct));
    }
    if x.ptr != y.ptr {
        recipe.copy(x, y);
    }
    if !has_values {
        return;
    }

    let shape = index.shape();
    let target = without_vector_access(at_start_of(y, op.axis, shape));
    let order = Layout::ordered(shape, &y.order()).expect(CHECKED);
    if op.combine == Combine::Add
        && let Some(element) = atomic_type(y.dtype, recipe.deterministic)
    {
        let arrays = vec![index.clone(), values.clone(), target];
        return recipe.launch(indexed.launch("scatter_add", &element, arrays, &order));
    }

    let (lines, sorting) = sort_lines(recipe, &distinct_indices(index, op.axis), op.axis);
    let unit_stride: Dims = (0..index.rank()).map(|axis| usize::from(axis == op.axis)).collect();
    let positions = offsets_only(Layout::strided(shape, &unit_stride).expect(CHECKED));
    let arrays = vec![at_start_of(&lines, op.axis, shape), positions, at_start_of(values, op.axis, shape), target];
    let launch = indexed.launch("scatter_sorted", &y.dtype, arrays, &order).arg(sorting);
    recipe.launch(launch.arg(shape[op.axis]).arg(values.strides()[op.axis]).arg(op.combine == Combine::Add));
}

/// The C type in which `atomicAdd` sums this dtype, if it may. Atomic sums of floats come out in a varying order.
fn atomic_type(dtype: DType, deterministic: bool) -> Option<&'static str> {
    match dtype {
        DType::F32 if !deterministic => Some("f32"),
        DType::F64 if !deterministic => Some("f64"),
        DType::I64 => Some("u64"),
        DType::I32 => Some("u32"),
        _ => None,
    }
}

/// An index that is not empty, with each other axis than `axis` cut to size 1 if it is broadcast along it.
fn distinct_indices(index: &Array, axis: usize) -> Array {
    let broadcast = (0..index.rank()).filter(|&other| other != axis && index.strides()[other] == 0);
    broadcast.fold(index.clone(), |index, other| index.narrow(other, 0, 1))
}

/// Gives the index with its lines along `axis` contiguous, and the positions that sort each line. Lines of one element
/// need none.
fn sort_lines(recipe: &mut Recipe, index: &Array, axis: usize) -> (Array, Option<Ptr>) {
    let axis_last: Dims = (0..index.rank()).filter(|&other| other != axis).chain([axis]).collect();
    let lines = if index.is_ordered(&axis_last) {
        index.clone()
    } else {
        recipe.copy_to_scratch(index, Spec::new(DType::I64, Layout::ordered(index.shape(), &axis_last).expect(CHECKED)))
    };
    let len = index.shape()[axis];
    if len == 1 {
        return (lines, None);
    }
    let sorting = recipe.scratch(DType::I64, &[lines.numel() / len, len]);
    arg_sort(recipe, false, &lines.view(sorting.layout.clone(), 0), &sorting);
    (lines, Some(sorting.ptr))
}

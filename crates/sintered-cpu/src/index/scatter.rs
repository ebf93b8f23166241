//! Writes or adds elements by index.
//!
//! Each chunk owns a slab of the result, cut along its outermost axis in memory, and applies the values that land there
//! in their logical order. So there are no atomics, and the result does not depend on the split.

use std::ops::AddAssign;

use bytemuck::Pod;
use half::{bf16, f16};
use sintered_ir::op::{Combine, Scatter, ScatterInputs};
use sintered_ir::{DType, Fault, Spec};

use super::{Bounds, CHUNK, Walk, copy_line, fetch_later_row};
use crate::kernel::{Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::pool::{for_each_chunk, for_each_chunk_pair};
use crate::scratch::Workspace;
use crate::simd::{Isa, Simd};

/// With more values than this along the axis, `f32` sums are kept in `f64`: a running `f32` sum drifts, then stalls.
const LONG_SUM: usize = 1 << 18;
/// Slabs cut along the indexed axis each read the whole index, so there is one for each this many elements of a row.
const ROW_PER_SLAB: usize = 32;

type Run = fn(&Scattering, Inputs<'_>, Outputs<'_, '_>) -> Result<(), Fault>;

struct Scattering {
    isa: Isa,
    bounds: Bounds,
    /// Over the result in memory order: `x`.
    initial: Walk<1>,
    /// Over the values: the result as if every index were 0, the index and the values.
    walk: Walk<3>,
    /// The result's stride along the indexed axis.
    stride: usize,
    /// Elements of the result in one slab.
    slab: usize,
    /// The points of the walk that land in one slab, or `None` if any may.
    points: Option<usize>,
    run: Run,
}

pub(crate) fn select<'a>(isa: Isa, op: &'a Scatter, inputs: &'a [Spec], out: &'a Spec) -> Selection<'a> {
    let inputs @ ScatterInputs { x, index, .. } = ScatterInputs::of(inputs);
    let run: Run = match (op.combine, x.dtype) {
        (Combine::Replace, dtype) => match dtype.size() {
            1 => |k, i, o| k.combine(i, o, |_, new: u8| new),
            2 => |k, i, o| k.combine(i, o, |_, new: u16| new),
            4 => |k, i, o| k.combine(i, o, |_, new: u32| new),
            _ => |k, i, o| k.combine(i, o, |_, new: u64| new),
        },
        (_, DType::F32) if index.shape()[op.axis] > LONG_SUM => |k, i, o| k.add_wide(i, o, f64::from, |x| x as f32),
        (_, DType::F32) => |k, i, o| k.combine(i, o, |a: f32, b| a + b),
        (_, DType::F64) => |k, i, o| k.combine(i, o, |a: f64, b| a + b),
        (_, DType::BF16) => |k, i, o| k.add_wide(i, o, bf16::to_f64, bf16::from_f64),
        (_, DType::F16) => |k, i, o| k.add_wide(i, o, f16::to_f64, f16::from_f64),
        (_, DType::I64) => |k, i, o| k.combine(i, o, i64::wrapping_add),
        (_, DType::I32) => |k, i, o| k.combine(i, o, i32::wrapping_add),
        (_, DType::U8) => |k, i, o| k.combine(i, o, u8::wrapping_add),
        (_, DType::Bool) => |k, i, o| k.combine(i, o, |a: u8, b| a | b),
        _ => return Err(OTHER_DTYPE),
    };
    accept(move || prepare(isa, op, inputs, out, run))
}

fn prepare(isa: Isa, op: &Scatter, inputs: ScatterInputs<&Spec>, out: &Spec, run: Run) -> Box<dyn Kernel> {
    let ScatterInputs { x, index, values } = inputs;
    let order = out.order();
    let target = |axis: usize| if axis == op.axis { 0 } else { out.strides()[axis] };
    let strides = |axis: usize| [target(axis), index.strides()[axis], values.strides()[axis]];
    let walk = Walk::new(order.iter().map(|&axis| (index.shape()[axis], strides(axis))));

    let outermost = order.iter().copied().find(|&axis| axis == op.axis || out.shape()[axis] != 1).unwrap_or(op.axis);
    let (size, by_index) = (out.shape()[outermost].max(1), outermost == op.axis);
    let most = match (by_index, walk.steps()) {
        (false, _) => size,
        (true, [_, 0, _]) => walk.line_len() / ROW_PER_SLAB,
        (true, _) => 1,
    };
    let thickness = size.div_ceil((walk.len() / CHUNK).min(most).max(1));
    Box::new(Scattering {
        isa,
        bounds: Bounds::new(index, x.shape()[op.axis]),
        initial: Walk::new(order.iter().map(|&axis| (x.shape()[axis], [x.strides()[axis]]))),
        stride: out.strides()[op.axis],
        slab: out.numel() / size * thickness,
        points: (!by_index).then_some(walk.len() / size * thickness),
        walk,
        run,
    })
}

impl Scattering {
    /// The result, holding `x`.
    fn start<'a, T: Pod + Send + Sync>(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, 'a>) -> &'a mut [T] {
        let out = outputs.take::<T>(0);
        if let Some(x) = ScatterInputs::of(inputs).x.unless_overwritten::<T>() {
            let [step] = self.initial.steps();
            for_each_chunk(out, CHUNK, |chunk, out| {
                self.initial.fill(chunk * CHUNK, out, |[from], line| copy_line(line, &x[from..], step));
            });
        }
        out
    }

    /// Calls `visit(to, from, len)` for the values that land in a slab: `len` of them from offset `from` go to offset
    /// `to` of the slab, and both are contiguous. The slab is given by its number and its address.
    #[inline(always)]
    fn runs<T>(&self, (slab, out): (usize, *const T), index: &[i64], mut visit: impl FnMut(usize, usize, usize)) {
        let total = self.walk.len();
        let points = self.points.map_or(0..total, |points| slab * points..total.min((slab + 1) * points));
        let (start, size, stride) = (slab * self.slab, self.slab, self.stride);
        let steps @ [to_step, index_step, from_step] = self.walk.steps();
        self.walk.lines(
            points,
            #[inline(always)]
            |[to, first, from], len| {
                let place = |at: usize| {
                    (to + at * to_step + index[first + at * index_step] as usize * stride).wrapping_sub(start)
                };
                if steps == [1, 0, 1] {
                    fetch_later_row(out.wrapping_add(to).wrapping_sub(start), stride, len, index, first);
                }
                // Slabs are cut along the indexed axis only where a line has one index, so a line lies in one slab.
                if place(0) >= size {
                } else if steps == [1, 0, 1] {
                    visit(place(0), from, len);
                } else {
                    for at in 0..len {
                        visit(place(at), from + at * from_step, 1);
                    }
                }
            },
        );
    }

    fn combine<T: Pod + Send + Sync>(
        &self,
        inputs: Inputs<'_>,
        outputs: Outputs<'_, '_>,
        combine: impl Fn(T, T) -> T + Sync,
    ) -> Result<(), Fault> {
        let ScatterInputs { index, values, .. } = ScatterInputs::of(inputs);
        let (index, values) = (index.get::<i64>(), values.get::<T>());
        for_each_chunk(self.start::<T>(inputs, outputs), self.slab, |slab, out| {
            with_simd!(self.isa, |s| s.enter(
                #[inline(always)]
                || self.runs(
                    (slab, out.as_ptr()),
                    index,
                    #[inline(always)]
                    |to, from, len| {
                        for (old, &new) in out[to..][..len].iter_mut().zip(&values[from..][..len]) {
                            *old = combine(*old, new);
                        }
                    }
                )
            ));
        });
        Ok(())
    }

    /// Adds in a wider type and rounds once. Only the elements that are hit are widened.
    fn add_wide<T: Pod + Send + Sync, W: Pod + Send + AddAssign>(
        &self,
        inputs: Inputs<'_>,
        outputs: Outputs<'_, '_>,
        widen: impl Fn(T) -> W + Sync,
        narrow: impl Fn(W) -> T + Sync,
    ) -> Result<(), Fault> {
        let ScatterInputs { index, values, .. } = ScatterInputs::of(inputs);
        let (index, values) = (index.get::<i64>(), values.get::<T>());
        let mut sums = Workspace::new::<W>(self.initial.len())?;
        let out = self.start::<T>(inputs, outputs);
        for_each_chunk_pair((out, self.slab), (sums.slice::<W>(), self.slab), |slab, out, sums| {
            let slab = (slab, out.as_ptr());
            self.runs(slab, index, |to, _, len| (to..to + len).for_each(|at| sums[at] = widen(out[at])));
            self.runs(slab, index, |to, from, len| (0..len).for_each(|at| sums[to + at] += widen(values[from + at])));
            self.runs(slab, index, |to, _, len| (to..to + len).for_each(|at| out[at] = narrow(sums[at])));
        });
        Ok(())
    }
}

impl Kernel for Scattering {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        self.bounds.check(ScatterInputs::of(inputs).index.get())?;
        (self.run)(self, inputs, outputs)
    }
}

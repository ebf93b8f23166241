//! Flipping, rolling, padding, interpolating and unfolding, and their gradients, in one pass over memory.
//!
//! The result is written a *line* at a time: its innermost resampled axis with whatever lies inside that, or else a run
//! of contiguous elements. Two stages make a line, which is separable filtering:
//!
//! 1. The axes outside it choose a line of the input, or blend a few into scratch memory.
//! 2. The line's own axis is resampled from that.
//!
//! | Module | Owns |
//! |---|---|
//! | [`taps`] | an axis as a sparse matrix, which is transposed for a gradient, so that nothing is scattered |
//! | [`loops`] | the division of the axes into a line and those outside it |
//! | [`line`] | a line's axis, as runs that are copied whole and elements that are listed |
//! | [`copy`], [`blend`] | the kernels |

mod blend;
mod copy;
mod line;
mod loops;
mod taps;
#[cfg(test)]
mod tests;

use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Map, Pad, Resample, ResampledAxis, Sampling};
use sintered_ir::{DType, Fault, Number, Spec};

use self::loops::LineLoops;
use self::taps::Taps;
use crate::kernel::{Input, Inputs, Kernel, OTHER_DTYPE, Outputs, Selection, accept};
use crate::scratch::Workspace;
use crate::simd::Isa;

/// The most terms of one sum. A longer running `f32` sum drifts.
const MAX_TERMS: usize = 1 << 16;

pub(crate) fn select<'a>(isa: Isa, op: &'a Resample, x: &'a Spec, out: &'a Spec) -> Selection<'a> {
    let blend = match x.dtype {
        _ if op.only_copies() => None,
        DType::F32 => Some(blend::prepare::<f32> as fn(_, _) -> _),
        DType::F64 => Some(blend::prepare::<f64> as fn(_, _) -> _),
        _ => return Err(OTHER_DTYPE),
    };
    NoKernel::unless(x.numel() > 0 || out.numel() == 0, "a tensor is empty")?;
    let terms = op.axes.iter().map(most_copies).fold(1, usize::saturating_mul);
    NoKernel::unless(!op.transposed || terms <= MAX_TERMS, "an element has too many copies to sum in its own dtype")?;
    accept(move || {
        let taps = |axis: usize| Some(Taps::of(op.axes.iter().find(|own| own.axis == axis)?, op.transposed));
        let kernel = |loops| match blend {
            Some(blend) => blend(isa, loops),
            None => copy::prepare(isa, loops, x.dtype, Number::I64(0)),
        };
        match LineLoops::new(x, out, &taps) {
            Some(loops) => kernel(loops),
            None => {
                let packed = Spec::new(x.dtype, x.packed());
                let resample = kernel(LineLoops::new(&packed, out, &taps).expect("its lines are contiguous"));
                let pack =
                    crate::map::prepare(isa, &Map::copy(x), std::slice::from_ref(x), std::slice::from_ref(&packed));
                Box::new(AfterPacking { pack, bytes: packed.bytes(), resample })
            }
        }
    })
}

/// About how many new entries one old entry can take part in.
fn most_copies(&ResampledAxis { old, new, sampling, .. }: &ResampledAxis) -> usize {
    match sampling {
        Sampling::Replicate(before) => 1 + new.saturating_sub(old).max(before.max(0) as usize),
        _ => new.div_ceil(old),
    }
}

/// Padding with a constant, unless the input's lines are short or not contiguous, or it spreads them out.
pub(crate) fn pad(isa: Isa, op: &Pad, x: &Spec, out: &Spec) -> Option<Box<dyn Kernel>> {
    // The taps would take more memory than this is worth for an axis that is mostly new, as in the gradient of a slice.
    const MAX_PADDED_LEN: usize = 1 << 14;
    // Starting a shorter line takes longer than writing it twice.
    const MIN_LINE_BYTES: usize = 512;
    let is_padded = |axis: usize| out.shape()[axis] != x.shape()[axis];
    let is_simple = |axis: usize| !is_padded(axis) || (op.steps[axis] == 1 && out.shape()[axis] <= MAX_PADDED_LEN);
    if x.numel() == 0 || !(0..x.rank()).all(is_simple) {
        return None;
    }
    let taps =
        |axis: usize| is_padded(axis).then(|| Taps::embedding(x.shape()[axis], op.starts[axis], out.shape()[axis]));
    let loops = LineLoops::new(x, out, &taps).filter(|loops| loops.line.len * x.dtype.size() >= MIN_LINE_BYTES)?;
    Some(copy::prepare(isa, loops, x.dtype, op.value))
}

/// For an input whose lines are not contiguous.
struct AfterPacking {
    pack: Box<dyn Kernel>,
    bytes: usize,
    resample: Box<dyn Kernel>,
}

impl Kernel for AfterPacking {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let mut packed = Workspace::new::<u8>(self.bytes)?;
        self.pack.run(inputs, Outputs(&mut [packed.slice()]))?;
        self.resample.run(Inputs(&[Input::Bytes(packed.get())]), outputs)
    }
}

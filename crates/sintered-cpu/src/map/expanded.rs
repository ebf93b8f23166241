//! Maps whose innermost loop is short only because a small input is broadcast along it.
//!
//! Subtracting the mean of each group of 4 channels from channels-last images would take rows of 4. So the means are first
//! repeated for each channel, and the rows are then as long as a pixel:
//!
//! ```text
//! x [8, 1024, 32, 4] - mean [8, 1, 32, 1]      =>      x [8, 1024, 128] - repeated [8, 1, 128]
//! ```

use sintered_ir::op::Map;
use sintered_ir::{AxisSet, Dims, Fault, Layout, Spec};
use smallvec::SmallVec;

use super::MapKernel;
use super::prepared::PreparedMap;
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::scratch::Workspace;
use crate::simd::Isa;

/// A repeated input has at most this part of the map's elements.
const LEAST_REUSE: usize = 8;
/// A smaller map takes no longer than a second kernel would.
const LEAST_ELEMENTS: usize = 4096;
/// Rows of this many elements gain too little.
const LONG_ROW: usize = 32;

pub(super) struct WithExpandedInputs {
    expansions: Vec<Expansion>,
    kernel: MapKernel,
}

struct Expansion {
    input: usize,
    bytes: usize,
    copy: MapKernel,
}

impl WithExpandedInputs {
    /// `None` unless repeating some inputs makes short rows longer.
    pub fn new(isa: Isa, map: &Map, inputs: &[Spec], outputs: &[Spec], domain: &Layout) -> Option<Self> {
        let row_len =
            |inputs: &[Spec]| PreparedMap::reductions_and_loops(map, inputs, outputs, domain).1.columns().size;
        let (shape, order) = (domain.shape(), domain.order());
        if domain.numel() < LEAST_ELEMENTS {
            return None;
        }
        let mut longest = row_len(inputs);
        let mut best = None;
        for outermost in (0..order.len()).rev() {
            if longest >= LONG_ROW {
                break;
            }
            let row_axes: AxisSet = order[outermost..].iter().copied().collect();
            let expand = |input: &Spec| expanded(input, shape, &order, row_axes).unwrap_or_else(|| input.clone());
            let candidates: Vec<Spec> = inputs.iter().map(expand).collect();
            if row_len(&candidates) > longest {
                (longest, best) = (row_len(&candidates), Some(candidates));
            }
        }

        let specs = best?;
        let changed = specs.iter().enumerate().filter(|&(input, spec)| *spec != inputs[input]);
        let expansions = changed.map(|(input, spec)| {
            let copy = MapKernel::new(
                isa,
                &Map::copy(spec),
                &[restricted(&inputs[input], shape, spec)],
                &specs[input..=input],
                spec,
            );
            Expansion { input, bytes: spec.bytes(), copy }
        });
        Some(Self { expansions: expansions.collect(), kernel: MapKernel::new(isa, map, &specs, outputs, domain) })
    }
}

/// The spec of an input that is repeated along the axes of a row. `None` if it needs no repeating, or would be large.
fn expanded(input: &Spec, shape: &[usize], order: &[usize], row_axes: AxisSet) -> Option<Spec> {
    let broadcast = input.expand(shape).ok()?;
    let varies = |axis: usize| shape[axis] > 1 && broadcast.strides()[axis] != 0;
    let is_repeated = |axis: usize| shape[axis] > 1 && !varies(axis);
    if !row_axes.iter().any(varies) || !row_axes.iter().any(is_repeated) {
        return None;
    }
    let sizes: Dims =
        (0..shape.len()).map(|axis| if row_axes.contains(axis) || varies(axis) { shape[axis] } else { 1 }).collect();
    let layout = Layout::ordered(&sizes, order).ok()?;
    (layout.numel() * LEAST_REUSE <= broadcast.numel()).then(|| Spec::new(input.dtype, layout))
}

/// An input with the shape of its copy. It is the same all along any axis that the copy lacks.
fn restricted(input: &Spec, shape: &[usize], copy: &Spec) -> Spec {
    let layout = input.expand(shape).and_then(|broadcast| Layout::strided(copy.shape(), broadcast.strides()));
    Spec::new(input.dtype, layout.expect("the map passed its shape rule"))
}

impl Kernel for WithExpandedInputs {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let mut copies = SmallVec::<[Workspace; 8]>::new();
        for Expansion { input, bytes, copy } in &self.expansions {
            let mut memory = Workspace::new::<u8>(*bytes)?;
            copy.run(Inputs(&inputs.0[*input..=*input]), Outputs(&mut [memory.slice()]))?;
            copies.push(memory);
        }
        let mut arguments = SmallVec::<[Input; 32]>::from_slice(inputs.0);
        for (expansion, memory) in self.expansions.iter().zip(&copies) {
            arguments[expansion.input] = Input::Bytes(memory.get());
        }
        self.kernel.run(Inputs(&arguments), outputs)
    }
}

//! The forward pass: the carry is the hidden state, and a tile of its product becomes gates and the next state.

use sintered_ir::op::{RecurrentCell, RecurrentInputs, RecurrentOutputs};
use sintered_ir::{Fault, ensure};

use super::rows::{RawRows, UnitRange, for_each_vector, rows_of};
use super::shape::RecurrentShape;
use super::time_loop::{CellKernel, StepTile, StridedWeight, TimeLoop, each_sequence};
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::matmul::prefetch::PrefetchRegion;
use crate::simd::math::{maximum, sigmoid, tanh};
use crate::simd::{Simd, Vector};

pub(super) struct RecurrentForward {
    layer: RecurrentShape,
    time_loop: TimeLoop,
}

/// The arguments of one call.
struct ForwardArguments<'a> {
    layer: &'a RecurrentShape,
    lengths: Option<&'a [i64]>,
    projected: RawRows,
    bias: &'a [f32],
    hidden: RawRows,
    /// The last state. An LSTM's cell state is updated in place there.
    state: RawRows,
    /// The gates and the history, if they are kept.
    kept: Option<(RawRows, RawRows)>,
}

impl RecurrentForward {
    pub fn new(layer: RecurrentShape) -> Self {
        let sizes = [layer.batch, layer.hidden, layer.cell().gates(), layer.hidden];
        Self { time_loop: TimeLoop::new(&layer, sizes), layer }
    }
}

impl Kernel for RecurrentForward {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let layer @ &RecurrentShape { steps, batch, hidden, .. } = &self.layer;
        let (inputs, outputs) = (RecurrentInputs::of(inputs), RecurrentOutputs::of(outputs));
        let lengths = inputs.lengths.map(Input::get::<i64>);
        for &length in lengths.unwrap_or_default() {
            ensure!(length as u64 <= steps as u64, "the length {length} is out of range for {steps} steps");
        }
        let (first, state) = (inputs.first_state.get::<f32>(), outputs.last_state.take::<f32>());
        state.copy_from_slice(first);
        let width = layer.gate_width();
        let kept = outputs.gates.zip(outputs.history);
        let kept =
            kept.map(|(gates, history)| (RawRows::new(gates.take(), width), RawRows::new(history.take(), hidden)));
        let call = ForwardArguments {
            layer,
            lengths,
            projected: kept.map_or_else(
                || RawRows::reading(inputs.projected.get(), width),
                |(gates, _)| rows_of(inputs.projected, gates),
            ),
            bias: inputs.bias.get(),
            hidden: RawRows::new(outputs.hidden.take(), hidden),
            state: RawRows::new(state, hidden),
            kept,
        };
        let transposed =
            StridedWeight { data: inputs.weight.get(), strides: [layer.weight_strides[1], layer.weight_strides[0]] };
        // SAFETY: every argument spans its spec, which the op's shape rule has checked.
        unsafe { self.time_loop.run(transposed, &first[..batch * hidden], steps, &call) }
    }
}

impl CellKernel for ForwardArguments<'_> {
    fn needs_product(&self, step: usize, sequence: usize) -> bool {
        self.layer.is_live(self.lengths, step, sequence)
    }

    fn memory_to_prefetch(&self, tile: &StepTile) -> [PrefetchRegion; 5] {
        let layer = self.layer;
        let within = |rows: RawRows, parts| tile.within(rows.skip(layer.row(tile.step, 0)), parts);
        let mut ahead = [PrefetchRegion::NOTHING; 5];
        (ahead[0], ahead[1]) = (within(self.projected, layer.cell().gates()), within(self.hidden, 1));
        if let Some((gates, history)) = self.kept {
            for plane in 0..layer.cell().planes() {
                ahead[2 + plane] = within(history.skip(plane * layer.steps * layer.batch), 1);
            }
            if gates != self.projected {
                ahead[4] = within(gates, layer.cell().gates());
            }
        }
        ahead
    }

    unsafe fn finish(&self, tile: &StepTile) {
        // SAFETY: the caller's promise.
        each_sequence!(self.layer.isa, tile, |span, sequence| unsafe { self.forward_step(span, tile, sequence) });
    }
}

impl ForwardArguments<'_> {
    /// One step of one sequence.
    #[inline(always)]
    unsafe fn forward_step<S: Simd>(&self, span: UnitRange<S>, tile: &StepTile, sequence: usize) {
        let layer @ &RecurrentShape { steps, batch, hidden: width, .. } = self.layer;
        let (row, plane) = (layer.row(tile.step, sequence), steps * batch * width);
        let (before, after) = (tile.carries[0].at(sequence), tile.carries[1].at(sequence));
        // SAFETY: these are the tile's units of this sequence's rows.
        unsafe {
            if self.needs_product(tile.step, sequence) {
                self.cell_forward(span, tile, sequence);
                span.copy(after, self.hidden.at(row), 1, 0);
                if let Some((_, history)) = self.kept {
                    span.copy(before, history.at(row), 1, 0);
                }
            } else {
                span.copy(before, after, 1, 0);
                span.clear(self.hidden.at(row), 1, 0);
                if let Some((gates, history)) = self.kept {
                    span.clear(gates.at(row), layer.cell().gates(), width);
                    span.clear(history.at(row), layer.cell().planes(), plane);
                }
            }
            if tile.step + 1 == steps {
                span.copy(after, self.state.at(sequence), 1, 0);
            }
        }
    }

    /// Writes the gates, the next carry and what is particular to the cell.
    #[inline(always)]
    unsafe fn cell_forward<S: Simd>(&self, span: UnitRange<S>, tile: &StepTile, sequence: usize) {
        let (layer, s, width, part) = (self.layer, span.s, self.layer.hidden, tile.part);
        let row = layer.row(tile.step, sequence);
        let (projected, bias, sums) = (self.projected.at(row), self.bias.as_ptr(), tile.sums(sequence));
        let (before, after) = (tile.carries[0].at(sequence), tile.carries[1].at(sequence));
        // What is not kept replaces sums that have been used.
        let (gates, gate, second) = match self.kept {
            Some((gates, history)) => (gates.at(row), width, history.at(layer.steps * layer.batch + row)),
            None => (sums, part, sums),
        };

        // SAFETY: these are the tile's units of this sequence's rows.
        unsafe {
            macro_rules! activate {
                ($index:expr, |$x:ident| $activation:expr) => {{
                    let (projected, bias) = (projected.add($index * width), bias.add($index * width));
                    let (sums, to) = (sums.wrapping_add($index * part), gates.wrapping_add($index * gate));
                    for_each_vector!(span, |u| {
                        let $x = u.get(projected) + (u.get(sums) + u.get(bias));
                        u.set(to, $activation);
                    });
                }};
            }
            let cell = layer.cell();
            let (logistic, hyperbolic): (&[usize], _) = match cell {
                RecurrentCell::Tanh => (&[], Some(0)),
                RecurrentCell::Relu => (&[], None),
                RecurrentCell::Lstm => (&[0, 1, 3], Some(2)),
                RecurrentCell::Gru => (&[0, 1], None),
            };
            for &index in logistic {
                activate!(index, |x| sigmoid(s, x));
            }
            if let Some(index) = hyperbolic {
                activate!(index, |x| tanh(s, x));
            }
            if cell == RecurrentCell::Relu {
                activate!(0, |x| maximum(x, s.zero()));
            }
            match cell {
                RecurrentCell::Tanh | RecurrentCell::Relu => span.copy(gates, after, 1, 0),
                RecurrentCell::Lstm => {
                    let (cell_state, o) = (self.state.at(layer.batch + sequence), gates.wrapping_add(3 * gate));
                    for_each_vector!(span, |u| {
                        let ([i, f, g], old) = (u.gates(gates, gate), u.get(cell_state));
                        u.set(cell_state, f.mul_add(old, i * g));
                        u.set(second, old);
                    });
                    for_each_vector!(span, |u| u.set(after, u.get(o) * tanh(s, u.get(cell_state))));
                }
                RecurrentCell::Gru => {
                    let (projected, bias) = (projected.add(2 * width), bias.add(2 * width));
                    let (sums, candidate) = (sums.wrapping_add(2 * part), gates.wrapping_add(2 * gate));
                    for_each_vector!(span, |u| {
                        let ([r, z], share) = (u.gates(gates, gate), u.get(sums) + u.get(bias));
                        let n = tanh(s, r.mul_add(share, u.get(projected)));
                        u.set(after, z.mul_add(u.get(before) - n, n));
                        u.set(candidate, n);
                        u.set(second, share);
                    });
                }
            }
        }
    }
}

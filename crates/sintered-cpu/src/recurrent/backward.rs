//! The backward pass: the carry is the gradient of a step's hidden product, and a tile of its product with the weight
//! completes the gradient of the hidden state before that step. So the time loop has one step more than the sequences.

use sintered_ir::Fault;
use sintered_ir::op::{RecurrentCell, RecurrentGradInputs, RecurrentGradOutputs};

use super::rows::{RawRows, UnitRange, for_each_vector, rows_of};
use super::shape::RecurrentShape;
use super::time_loop::{CellKernel, StepTile, StridedWeight, TimeLoop, each_sequence};
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::matmul::prefetch::PrefetchRegion;
use crate::simd::math::tanh;
use crate::simd::{Simd, Vector};

pub(super) struct RecurrentBackward {
    layer: RecurrentShape,
    time_loop: TimeLoop,
}

/// The arguments of one call. `d_x` is the gradient of `x`.
struct BackwardArguments<'a> {
    layer: &'a RecurrentShape,
    lengths: Option<&'a [i64]>,
    gates: RawRows,
    history: RawRows,
    d_hidden: RawRows,
    d_projected: RawRows,
    /// Updated in place. It lacks the share that the next product brings.
    d_state: RawRows,
    /// `d_projected` again, but for a GRU.
    d_product: RawRows,
}

impl RecurrentBackward {
    pub fn new(layer: RecurrentShape) -> Self {
        Self { time_loop: TimeLoop::new(&layer, [layer.batch, layer.gate_width(), 1, layer.hidden]), layer }
    }
}

impl Kernel for RecurrentBackward {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let layer @ &RecurrentShape { steps, hidden, .. } = &self.layer;
        let (inputs, outputs) = (RecurrentGradInputs::of(inputs), RecurrentGradOutputs::of(outputs));
        let d_projected = RawRows::new(outputs.d_projected.take(), layer.gate_width());
        let d_state = outputs.d_first_state.take::<f32>();
        d_state.copy_from_slice(inputs.d_last_state.get());
        let call = BackwardArguments {
            layer,
            lengths: inputs.lengths.map(Input::get),
            gates: rows_of(inputs.gates, d_projected),
            history: RawRows::reading(inputs.history.get(), hidden),
            d_hidden: RawRows::reading(inputs.d_hidden.get(), hidden),
            d_projected,
            d_state: RawRows::new(d_state, hidden),
            d_product: outputs.d_product.map_or(d_projected, |output| RawRows::new(output.take(), layer.gate_width())),
        };
        let weight = StridedWeight { data: inputs.weight.get(), strides: layer.weight_strides };
        // SAFETY: every argument spans its spec, which the op's shape rule has checked.
        unsafe { self.time_loop.run(weight, &[], steps + 1, &call) }
    }
}

impl CellKernel for BackwardArguments<'_> {
    /// Whether the time loop's step before this one wrote the sequence's carry.
    #[inline(always)]
    fn needs_product(&self, step: usize, sequence: usize) -> bool {
        step > 0 && self.layer.is_live(self.lengths, self.layer.steps - step, sequence)
    }

    fn memory_to_prefetch(&self, tile: &StepTile) -> [PrefetchRegion; 5] {
        let (layer, gates) = (self.layer, self.layer.cell().gates());
        let mut ahead = [PrefetchRegion::NOTHING; 5];
        let Some(step) = (layer.steps - tile.step).checked_sub(1) else { return ahead };
        let within = |rows: RawRows, parts| tile.within(rows.skip(layer.row(step, 0)), parts);
        (ahead[0], ahead[1]) = (within(self.gates, gates), within(self.d_hidden, 1));
        if layer.cell().planes() > 1 {
            ahead[2] = within(self.history.skip(layer.steps * layer.batch), 1);
        }
        if self.d_projected != self.gates {
            ahead[3] = within(self.d_projected, gates);
        }
        if self.d_product != self.d_projected {
            ahead[4] = within(self.d_product, gates);
        }
        ahead
    }

    unsafe fn finish(&self, tile: &StepTile) {
        // SAFETY: the caller's promise.
        each_sequence!(self.layer.isa, tile, |span, sequence| unsafe { self.backward_step(span, tile, sequence) });
    }
}

impl BackwardArguments<'_> {
    /// Goes back through one step of one sequence.
    #[inline(always)]
    unsafe fn backward_step<S: Simd>(&self, span: UnitRange<S>, tile: &StepTile, sequence: usize) {
        let (layer, gates, width) = (self.layer, self.layer.cell().gates(), self.layer.hidden);
        let (sums, d_state) = (tile.sums(sequence), self.d_state.at(sequence));
        // SAFETY: these are the tile's units of this sequence's rows.
        unsafe {
            if self.needs_product(tile.step, sequence) {
                for_each_vector!(span, |u| u.set(d_state, u.get(d_state) + u.get(sums)));
            }
            let Some(step) = (layer.steps - tile.step).checked_sub(1) else { return };
            let row = layer.row(step, sequence);
            if layer.is_live(self.lengths, step, sequence) {
                let d_hidden = self.d_hidden.at(row);
                for_each_vector!(span, |u| {
                    u.set(sums, u.get(d_state) + u.get(d_hidden));
                    u.set(d_state, span.s.zero());
                });
                self.cell_backward(span, row, sequence, sums, tile.carries[1].at(sequence));
                span.copy(tile.carries[1].at(sequence), self.d_product.at(row), gates, width);
            } else {
                span.clear(self.d_projected.at(row), gates, width);
                span.clear(self.d_product.at(row), gates, width);
            }
        }
    }

    /// From the gradient `dh` of the new hidden state, writes that of the hidden product to `carry`, and what is
    /// particular to the cell.
    #[inline(always)]
    unsafe fn cell_backward<S: Simd>(
        &self,
        span: UnitRange<S>,
        row: usize,
        sequence: usize,
        dh: *const f32,
        carry: *mut f32,
    ) {
        let (layer, s, width, one) = (self.layer, span.s, self.layer.hidden, span.s.splat(1.0));
        let (gates, second) = (self.gates.at(row), self.history.at(layer.steps * layer.batch + row));
        // SAFETY: these are the tile's units of this sequence's rows.
        unsafe {
            match layer.cell() {
                RecurrentCell::Tanh => for_each_vector!(span, |u| {
                    let y = u.get(gates);
                    u.set(carry, u.get(dh) * y.neg_mul_add(y, one));
                }),
                RecurrentCell::Relu => {
                    for_each_vector!(span, |u| u.set(carry, u.get(gates).le(s.zero()).select(s.zero(), u.get(dh))))
                }
                RecurrentCell::Lstm => {
                    let (d_cell, output) = (self.d_state.at(layer.batch + sequence), carry.add(3 * width));
                    // The new cell state is found again, and waits in the place of the output gate's gradient.
                    for_each_vector!(span, |u| {
                        let [i, f, g] = u.gates(gates, width);
                        u.set(output, f.mul_add(u.get(second), i * g));
                    });
                    for_each_vector!(span, |u| {
                        let (squashed, o) = (tanh(s, u.get(output)), u.get(gates.add(3 * width)));
                        let through = u.get(dh) * o;
                        u.set(d_cell, through.mul_add(squashed.neg_mul_add(squashed, one), u.get(d_cell)));
                        u.set(output, squashed * (through * (one - o)));
                    });
                    for_each_vector!(span, |u| {
                        let ([i, f, g], dc) = (u.gates(gates, width), u.get(d_cell));
                        let local = [g * i * (one - i), u.get(second) * f * (one - f), i * g.neg_mul_add(g, one)];
                        u.set(d_cell, dc * f);
                        u.set_gates(carry, width, [dc * local[0], dc * local[1], dc * local[2]]);
                    });
                }
                RecurrentCell::Gru => {
                    let (before, d_before) = (self.history.at(row), self.d_state.at(sequence));
                    let d_projected = self.d_projected.at(row);
                    for_each_vector!(span, |u| {
                        let ([r, z, n], dh) = (u.gates(gates, width), u.get(dh));
                        let dn = dh * (one - z) * n.neg_mul_add(n, one);
                        let (dr, dz) = (dn * u.get(second) * r * (one - r), dh * (u.get(before) - n) * z * (one - z));
                        u.set(d_before, dh * z);
                        u.set(d_projected.add(2 * width), dn);
                        u.set_gates(carry, width, [dr, dz, dn * r]);
                    });
                    span.copy(carry, d_projected, 2, width);
                }
            }
        }
    }
}

//! The backward pass: the relay is the gradient of a step's hidden product, and a patch of its product with the weight
//! completes the gradient of the hidden vector before that step. So the sweep has one step more than the sequences.

use sintered_ir::Fault;
use sintered_ir::op::{RecurrentCell, RecurrentGradInputs, RecurrentGradOutputs};

use super::rows::{Rows, Span, pass};
use super::sweep::{Patch, Steps, Sweep, Weight, each_sequence};
use super::{Layer, rows_of};
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::matmul::prefetch::PrefetchRegion;
use crate::simd::math::tanh;
use crate::simd::{Simd, Vector};

pub(super) struct Backward {
    layer: Layer,
    sweep: Sweep,
}

/// The arguments of one call. `of_x` is the gradient of `x`.
struct Call<'a> {
    layer: &'a Layer,
    lengths: Option<&'a [i64]>,
    gates: Rows,
    history: Rows,
    of_hidden: Rows,
    of_projected: Rows,
    /// Updated in place. It lacks the share that the next product brings.
    of_state: Rows,
    /// `of_projected` again, but for a GRU.
    of_product: Rows,
}

impl Backward {
    pub fn new(layer: Layer) -> Self {
        Self { sweep: Sweep::new(&layer, [layer.batch, layer.gate_width(), 1, layer.hidden]), layer }
    }
}

impl Kernel for Backward {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let layer @ &Layer { steps, hidden, .. } = &self.layer;
        let (inputs, outputs) = (RecurrentGradInputs::of(inputs), RecurrentGradOutputs::of(outputs));
        let of_projected = Rows::new(outputs.d_projected.take(), layer.gate_width());
        let of_state = outputs.d_first_state.take::<f32>();
        of_state.copy_from_slice(inputs.d_last_state.get());
        let call = Call {
            layer,
            lengths: inputs.lengths.map(Input::get),
            gates: rows_of(inputs.gates, of_projected),
            history: Rows::reading(inputs.history.get(), hidden),
            of_hidden: Rows::reading(inputs.d_hidden.get(), hidden),
            of_projected,
            of_state: Rows::new(of_state, hidden),
            of_product: outputs.d_product.map_or(of_projected, |output| Rows::new(output.take(), layer.gate_width())),
        };
        let weight = Weight { data: inputs.weight.get(), strides: layer.weight_strides };
        // SAFETY: every argument spans its spec, which the op's shape rule has checked.
        unsafe { self.sweep.run(weight, &[], steps + 1, &call) }
    }
}

impl Steps for Call<'_> {
    /// Whether the sweep's step before this one wrote the sequence's relay.
    #[inline(always)]
    fn needs(&self, step: usize, sequence: usize) -> bool {
        step > 0 && self.layer.is_live(self.lengths, self.layer.steps - step, sequence)
    }

    fn touches(&self, patch: &Patch) -> [PrefetchRegion; 5] {
        let (layer, gates) = (self.layer, self.layer.cell().gates());
        let mut ahead = [PrefetchRegion::NOTHING; 5];
        let Some(step) = (layer.steps - patch.step).checked_sub(1) else { return ahead };
        let within = |rows: Rows, parts| patch.within(rows.skip(layer.row(step, 0)), parts);
        (ahead[0], ahead[1]) = (within(self.gates, gates), within(self.of_hidden, 1));
        if layer.cell().planes() > 1 {
            ahead[2] = within(self.history.skip(layer.steps * layer.batch), 1);
        }
        if self.of_projected != self.gates {
            ahead[3] = within(self.of_projected, gates);
        }
        if self.of_product != self.of_projected {
            ahead[4] = within(self.of_product, gates);
        }
        ahead
    }

    unsafe fn finish(&self, patch: &Patch) {
        // SAFETY: the caller's promise.
        each_sequence!(self.layer.isa, patch, |span, sequence| unsafe { self.retreat(span, patch, sequence) });
    }
}

impl Call<'_> {
    /// Goes back through one step of one sequence.
    #[inline(always)]
    unsafe fn retreat<S: Simd>(&self, span: Span<S>, patch: &Patch, sequence: usize) {
        let (layer, gates, width) = (self.layer, self.layer.cell().gates(), self.layer.hidden);
        let (sums, of_state) = (patch.sums(sequence), self.of_state.at(sequence));
        // SAFETY: these are the patch's units of this sequence's rows.
        unsafe {
            if self.needs(patch.step, sequence) {
                pass!(span, |u| u.set(of_state, u.get(of_state) + u.get(sums)));
            }
            let Some(step) = (layer.steps - patch.step).checked_sub(1) else { return };
            let row = layer.row(step, sequence);
            if layer.is_live(self.lengths, step, sequence) {
                let of_hidden = self.of_hidden.at(row);
                pass!(span, |u| {
                    u.set(sums, u.get(of_state) + u.get(of_hidden));
                    u.set(of_state, span.s.zero());
                });
                self.undo_cell(span, row, sequence, sums, patch.relays[1].at(sequence));
                span.copy(patch.relays[1].at(sequence), self.of_product.at(row), gates, width);
            } else {
                span.clear(self.of_projected.at(row), gates, width);
                span.clear(self.of_product.at(row), gates, width);
            }
        }
    }

    /// From the gradient `dh` of the new hidden vector, writes that of the hidden product to `relay`, and what is
    /// particular to the cell.
    #[inline(always)]
    unsafe fn undo_cell<S: Simd>(&self, span: Span<S>, row: usize, sequence: usize, dh: *const f32, relay: *mut f32) {
        let (layer, s, width, one) = (self.layer, span.s, self.layer.hidden, span.s.splat(1.0));
        let (gates, second) = (self.gates.at(row), self.history.at(layer.steps * layer.batch + row));
        // SAFETY: these are the patch's units of this sequence's rows.
        unsafe {
            match layer.cell() {
                RecurrentCell::Tanh => pass!(span, |u| {
                    let y = u.get(gates);
                    u.set(relay, u.get(dh) * y.neg_mul_add(y, one));
                }),
                RecurrentCell::Relu => {
                    pass!(span, |u| u.set(relay, u.get(gates).le(s.zero()).select(s.zero(), u.get(dh))))
                }
                RecurrentCell::Lstm => {
                    let (of_memory, output) = (self.of_state.at(layer.batch + sequence), relay.add(3 * width));
                    // The new cell vector is found again, and waits in the place of the output gate's gradient.
                    pass!(span, |u| {
                        let [i, f, g] = u.gates(gates, width);
                        u.set(output, f.mul_add(u.get(second), i * g));
                    });
                    pass!(span, |u| {
                        let (squashed, o) = (tanh(s, u.get(output)), u.get(gates.add(3 * width)));
                        let through = u.get(dh) * o;
                        u.set(of_memory, through.mul_add(squashed.neg_mul_add(squashed, one), u.get(of_memory)));
                        u.set(output, squashed * (through * (one - o)));
                    });
                    pass!(span, |u| {
                        let ([i, f, g], dc) = (u.gates(gates, width), u.get(of_memory));
                        let slopes = [g * i * (one - i), u.get(second) * f * (one - f), i * g.neg_mul_add(g, one)];
                        u.set(of_memory, dc * f);
                        u.set_gates(relay, width, [dc * slopes[0], dc * slopes[1], dc * slopes[2]]);
                    });
                }
                RecurrentCell::Gru => {
                    let (before, of_before) = (self.history.at(row), self.of_state.at(sequence));
                    let of_projected = self.of_projected.at(row);
                    pass!(span, |u| {
                        let ([r, z, n], dh) = (u.gates(gates, width), u.get(dh));
                        let dn = dh * (one - z) * n.neg_mul_add(n, one);
                        let (dr, dz) = (dn * u.get(second) * r * (one - r), dh * (u.get(before) - n) * z * (one - z));
                        u.set(of_before, dh * z);
                        u.set(of_projected.add(2 * width), dn);
                        u.set_gates(relay, width, [dr, dz, dn * r]);
                    });
                    span.copy(relay, of_projected, 2, width);
                }
            }
        }
    }
}

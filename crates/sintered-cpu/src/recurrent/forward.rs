//! The forward pass: the relay is the hidden vector, and a patch of its product becomes gates and the next state.

use sintered_ir::op::{RecurrentCell, RecurrentInputs, RecurrentOutputs};
use sintered_ir::{Fault, ensure};

use super::rows::{Rows, Span, pass};
use super::sweep::{Patch, Steps, Sweep, Weight, each_sequence};
use super::{Layer, rows_of};
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::matmul::prefetch::PrefetchRegion;
use crate::simd::math::{maximum, sigmoid, tanh};
use crate::simd::{Simd, Vector};

pub(super) struct Forward {
    layer: Layer,
    sweep: Sweep,
}

/// The arguments of one call.
struct Call<'a> {
    layer: &'a Layer,
    lengths: Option<&'a [i64]>,
    projected: Rows,
    bias: &'a [f32],
    hidden: Rows,
    /// The last state. An LSTM's cell vector is updated in place there.
    state: Rows,
    /// The gates and the history, if they are kept.
    kept: Option<(Rows, Rows)>,
}

impl Forward {
    pub fn new(layer: Layer) -> Self {
        let sizes = [layer.batch, layer.hidden, layer.cell().gates(), layer.hidden];
        Self { sweep: Sweep::new(&layer, sizes), layer }
    }
}

impl Kernel for Forward {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let layer @ &Layer { steps, batch, hidden, .. } = &self.layer;
        let (inputs, outputs) = (RecurrentInputs::of(inputs), RecurrentOutputs::of(outputs));
        let lengths = inputs.lengths.map(Input::get::<i64>);
        for &length in lengths.unwrap_or_default() {
            ensure!(length as u64 <= steps as u64, "the length {length} is out of range for {steps} steps");
        }
        let (first, state) = (inputs.first_state.get::<f32>(), outputs.last_state.take::<f32>());
        state.copy_from_slice(first);
        let width = layer.gate_width();
        let kept = outputs.gates.zip(outputs.history);
        let kept = kept.map(|(gates, history)| (Rows::new(gates.take(), width), Rows::new(history.take(), hidden)));
        let call = Call {
            layer,
            lengths,
            projected: kept.map_or_else(
                || Rows::reading(inputs.projected.get(), width),
                |(gates, _)| rows_of(inputs.projected, gates),
            ),
            bias: inputs.bias.get(),
            hidden: Rows::new(outputs.hidden.take(), hidden),
            state: Rows::new(state, hidden),
            kept,
        };
        let transposed =
            Weight { data: inputs.weight.get(), strides: [layer.weight_strides[1], layer.weight_strides[0]] };
        // SAFETY: every argument spans its spec, which the op's shape rule has checked.
        unsafe { self.sweep.run(transposed, &first[..batch * hidden], steps, &call) }
    }
}

impl Steps for Call<'_> {
    fn needs(&self, step: usize, sequence: usize) -> bool {
        self.layer.is_live(self.lengths, step, sequence)
    }

    fn touches(&self, patch: &Patch) -> [PrefetchRegion; 5] {
        let layer = self.layer;
        let within = |rows: Rows, parts| patch.within(rows.skip(layer.row(patch.step, 0)), parts);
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

    unsafe fn finish(&self, patch: &Patch) {
        // SAFETY: the caller's promise.
        each_sequence!(self.layer.isa, patch, |span, sequence| unsafe { self.advance(span, patch, sequence) });
    }
}

impl Call<'_> {
    /// One step of one sequence.
    #[inline(always)]
    unsafe fn advance<S: Simd>(&self, span: Span<S>, patch: &Patch, sequence: usize) {
        let layer @ &Layer { steps, batch, hidden: width, .. } = self.layer;
        let (row, plane) = (layer.row(patch.step, sequence), steps * batch * width);
        let (before, after) = (patch.relays[0].at(sequence), patch.relays[1].at(sequence));
        // SAFETY: these are the patch's units of this sequence's rows.
        unsafe {
            if self.needs(patch.step, sequence) {
                self.apply_cell(span, patch, sequence);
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
            if patch.step + 1 == steps {
                span.copy(after, self.state.at(sequence), 1, 0);
            }
        }
    }

    /// Writes the gates, the next relay and what is particular to the cell.
    #[inline(always)]
    unsafe fn apply_cell<S: Simd>(&self, span: Span<S>, patch: &Patch, sequence: usize) {
        let (layer, s, width, part) = (self.layer, span.s, self.layer.hidden, patch.part);
        let row = layer.row(patch.step, sequence);
        let (projected, bias, sums) = (self.projected.at(row), self.bias.as_ptr(), patch.sums(sequence));
        let (before, after) = (patch.relays[0].at(sequence), patch.relays[1].at(sequence));
        // What is not kept replaces sums that have been used.
        let (gates, gate, second) = match self.kept {
            Some((gates, history)) => (gates.at(row), width, history.at(layer.steps * layer.batch + row)),
            None => (sums, part, sums),
        };

        // SAFETY: these are the patch's units of this sequence's rows.
        unsafe {
            macro_rules! activate {
                ($index:expr, |$x:ident| $activation:expr) => {{
                    let (projected, bias) = (projected.add($index * width), bias.add($index * width));
                    let (sums, to) = (sums.wrapping_add($index * part), gates.wrapping_add($index * gate));
                    pass!(span, |u| {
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
                    let (memory, o) = (self.state.at(layer.batch + sequence), gates.wrapping_add(3 * gate));
                    pass!(span, |u| {
                        let ([i, f, g], old) = (u.gates(gates, gate), u.get(memory));
                        u.set(memory, f.mul_add(old, i * g));
                        u.set(second, old);
                    });
                    pass!(span, |u| u.set(after, u.get(o) * tanh(s, u.get(memory))));
                }
                RecurrentCell::Gru => {
                    let (projected, bias) = (projected.add(2 * width), bias.add(2 * width));
                    let (sums, candidate) = (sums.wrapping_add(2 * part), gates.wrapping_add(2 * gate));
                    pass!(span, |u| {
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

//! One direction of one recurrent layer. `Lstm` and its kin are built from it.
//!
//! The gates and the history that the forward op keeps are outputs with gradients like any other. So the backward form,
//! which is a function of them, can be differentiated without running the forward pass again.

use sintered_ir::op::{
    Operands, Recurrent, RecurrentCell, RecurrentGrad, RecurrentGradInputs, RecurrentGradOutputs, RecurrentInputs,
    RecurrentOutputs,
};

use super::map::into_array;
use crate::autograd::{BackwardStep, Gradients, RecordedInput, RecordedOutput, Rules, Saves};
use crate::dispatch::{Outputs, try_apply_named};
use crate::error::OrPanic;
use crate::formula::formula;
use crate::{Precision, Result, Tensor, is_grad_enabled, with_precision};

impl Tensor {
    /// The hidden vectors and the last state of a [`Recurrent`] on this projected input. Errors show `name`.
    #[doc(hidden)]
    pub fn try_recurrent(
        &self,
        name: &str,
        (cell, reverse): (RecurrentCell, bool),
        [weight, bias, state]: [&Self; 3],
        lengths: Option<&Self>,
    ) -> Result<(Self, Self)> {
        let (projected, bias, state) = (self.contiguous(), bias.contiguous(), state.contiguous());
        let inputs = RecurrentInputs { projected: &projected, weight, bias: &bias, first_state: &state, lengths };
        let keep = is_grad_enabled() && inputs.in_order().any(Tensor::requires_grad);
        let precision = Precision::current().formats(self.dtype());
        let outputs =
            RecurrentOutputs::of(try_apply_named(name, Recurrent { cell, reverse, keep, precision }, inputs)?);
        Ok((outputs.hidden, outputs.last_state))
    }
}

/// The `N` gates that lie side by side in each row.
fn split<const N: usize>(gates: &Tensor) -> [Tensor; N] {
    let width = gates.size(1) / N;
    std::array::from_fn(|gate| gates.narrow(1, gate * width, width))
}

fn unstack(x: &Tensor) -> Vec<Tensor> {
    (0..x.size(0)).map(|index| x.select(0, index)).collect()
}

/// Which sequences have a step, if not all do.
struct ActiveRows(Option<Tensor>);

impl ActiveRows {
    fn at(time: usize, lengths: Option<&Tensor>) -> Self {
        Self(lengths.map(|lengths| lengths.gt(time).unsqueeze(1)))
    }

    fn or_zero(&self, x: &Tensor) -> Tensor {
        self.0.as_ref().map_or_else(|| x.clone(), |active| active.where_cond(x, 0))
    }

    /// Replaces the rows of `state` that have this step.
    fn update(&self, state: &mut [Tensor], new: Vec<Tensor>) {
        for (old, new) in state.iter_mut().zip(new) {
            *old = self.0.as_ref().map_or_else(|| new.clone(), |active| active.where_cond(&new, &*old));
        }
    }
}

/// Stacks what the steps gave along the time axis, from the order in which they ran.
fn stack_in_time(mut steps: Vec<Tensor>, reverse: bool, axis: usize) -> Result<Tensor> {
    if reverse {
        steps.reverse();
    }
    Tensor::try_stack(&steps, axis)
}

/// What one step of a cell gives, each as a list of `[batch, hidden]` matrices.
struct CellOutputs {
    /// The hidden vector comes first.
    state: Vec<Tensor>,
    gates: Vec<Tensor>,
    history: Vec<Tensor>,
}

/// One step, from the projected input `x` and the product of the hidden vector with its weight.
///
/// The LSTM is that of Hochreiter and Schmidhuber (1997, "Long Short-Term Memory") with a forget gate. The GRU is that
/// of Cho and others (2014), with the reset gate applied after the hidden product, as PyTorch does.
fn cell_forward(cell: RecurrentCell, x: &Tensor, product: &Tensor, state: &[Tensor]) -> CellOutputs {
    match cell {
        RecurrentCell::Tanh | RecurrentCell::Relu => {
            let y = if cell == RecurrentCell::Tanh { (x + product).tanh() } else { (x + product).relu() };
            CellOutputs { state: vec![y.clone()], gates: vec![y], history: state.to_vec() }
        }
        RecurrentCell::Lstm => {
            let [i, f, g, o] = split(&(x + product));
            let step = formula!("lstm", |i, f, g, o, old| => {
                let [i, f, g, o] = [i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()];
                let new = f * old + i * g;
                [o * new.tanh(), new, i, f, g, o]
            });
            let [h, c, i, f, g, o] = into_array(step.apply_all(&[&i, &f, &g, &o, &state[1]]));
            CellOutputs { state: vec![h, c], gates: vec![i, f, g, o], history: state.to_vec() }
        }
        RecurrentCell::Gru => {
            let ([xr, xz, xn], [hr, hz, hn]) = (split(x), split(product));
            let step = formula!("gru", |xr, xz, xn, hr, hz, hn, old| => {
                let [r, z] = [(xr + hr).sigmoid(), (xz + hz).sigmoid()];
                let n = (xn + r * hn).tanh();
                [n + z * (old - n), r, z, n]
            });
            let [h, r, z, n] = into_array(step.apply_all(&[&xr, &xz, &xn, &hr, &hz, &hn, &state[0]]));
            CellOutputs { state: vec![h], gates: vec![r, z, n], history: vec![state[0].clone(), hn] }
        }
    }
}

/// The gates and the history that the forward op keeps, or their gradients.
struct Kept {
    gates: Tensor,
    history: Tensor,
}

impl Kept {
    /// One step's part of them.
    fn at(gates: &Tensor, history: &Tensor, time: usize) -> Self {
        Self { gates: gates.select(0, time), history: history.select(1, time) }
    }
}

/// The gradients that one step of a cell passes back, each as a list of `[batch, hidden]` matrices.
struct CellGradients {
    d_projected: Vec<Tensor>,
    /// That of the hidden product, where it differs from `d_projected`.
    d_product: Option<Vec<Tensor>>,
    /// What reaches the state before the step, other than through the hidden product.
    d_state: Vec<Tensor>,
}

/// The derivative of [`cell_forward`], from what one step kept, the gradients of that, and those of its new state.
fn cell_backward(cell: RecurrentCell, kept: &Kept, d_kept: &Kept, d_state: &[Tensor]) -> CellGradients {
    let (history, d_history, dh) = (unstack(&kept.history), unstack(&d_kept.history), &d_state[0]);
    match cell {
        RecurrentCell::Tanh | RecurrentCell::Relu => {
            let step = match cell {
                RecurrentCell::Tanh => formula!("rnn", |y, dy, dh| (dy + dh) * (1.0 - y * y)),
                _ => formula!("rnn", |y, dy, dh| y.le(0.0).select(0.0, dy + dh)),
            };
            let dx = step.apply(&[&kept.gates, &d_kept.gates, dh]);
            CellGradients { d_projected: vec![dx], d_product: None, d_state: d_history }
        }
        RecurrentCell::Lstm => {
            let ([i, f, g, o], [di, df, dg, dout]) = (split(&kept.gates), split(&d_kept.gates));
            let (old, dold, dc) = (&history[1], &d_history[1], &d_state[1]);
            let step = formula!("lstm", |i, f, g, o, di, df, dg, dout, old, dold, dh, dc| => {
                let squashed = (f * old + i * g).tanh();
                let dc = dc + dh * o * (1.0 - squashed * squashed);
                [
                    (di + dc * g) * i * (1.0 - i),
                    (df + dc * old) * f * (1.0 - f),
                    (dg + dc * i) * (1.0 - g * g),
                    (dout + dh * squashed) * o * (1.0 - o),
                    dold + dc * f,
                ]
            });
            let [di, df, dg, dout, dc] =
                into_array(step.apply_all(&[&i, &f, &g, &o, &di, &df, &dg, &dout, old, dold, dh, dc]));
            let d_state = vec![d_history[0].clone(), dc];
            CellGradients { d_projected: vec![di, df, dg, dout], d_product: None, d_state }
        }
        RecurrentCell::Gru => {
            let ([r, z, n], [dr, dz, dn]) = (split(&kept.gates), split(&d_kept.gates));
            let ([old, hn], [dold, dhn]) = (into_array(history), into_array(d_history));
            let step = formula!("gru", |r, z, n, dr, dz, dn, old, hn, dold, dhn, dh| => {
                let dn = (dn + dh * (1.0 - z)) * (1.0 - n * n);
                let [dr, dz] = [(dr + dn * hn) * r * (1.0 - r), (dz + dh * (old - n)) * z * (1.0 - z)];
                [dr, dz, dn, dhn + dn * r, dold + dh * z]
            });
            let [dr, dz, dn, dhn, dold] =
                into_array(step.apply_all(&[&r, &z, &n, &dr, &dz, &dn, &old, &hn, &dold, &dhn, dh]));
            let d_projected = vec![dr.clone(), dz.clone(), dn];
            CellGradients { d_projected, d_product: Some(vec![dr, dz, dhn]), d_state: vec![dold] }
        }
    }
}

impl Rules for Recurrent {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        let lengths = RecurrentInputs::of(wanted).lengths.map(|_| true);
        let inputs = RecurrentInputs { projected: false, weight: true, bias: false, first_state: false, lengths };
        let outputs = RecurrentOutputs { hidden: false, last_state: false, gates: Some(true), history: Some(true) };
        self.keep.then(|| Saves::inputs(inputs).and_outputs(outputs))
    }

    /// With `p` the gradient of the hidden products: `∂weight = pᵀ · previous` and `∂bias = Σ p`, over all steps.
    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let RecurrentInputs { weight, bias, lengths, .. } = RecurrentInputs::of(step.inputs());
        let RecurrentOutputs { hidden, last_state, gates, history } = RecurrentOutputs::of(step.outputs());
        let (gates, history) = gates.zip(history).expect("`saves` refuses a layer that keeps nothing");
        let gradient_of = |output: RecordedOutput<'_>| {
            output.gradient.cloned().unwrap_or_else(|| Tensor::zero(output.spec, gates.tensor().device()))
        };
        let inputs = RecurrentGradInputs {
            gates: gates.tensor(),
            weight: weight.tensor(),
            history: history.tensor(),
            d_hidden: &gradient_of(hidden).contiguous(),
            d_last_state: &gradient_of(last_state).contiguous(),
            lengths: lengths.map(RecordedInput::tensor),
        };
        let mode = Precision::giving(self.precision);
        // What is kept has a gradient only in a second derivative, and the backward op has no input for that.
        let gradients = if gates.gradient.is_none() && history.gradient.is_none() {
            try_apply_named("backward", RecurrentGrad { layer: self.clone() }, inputs).map(RecurrentGradOutputs::of)
        } else {
            with_precision(mode, || backward_through_time(self, inputs, [gates, history].map(gradient_of)))
        };
        let RecurrentGradOutputs { d_projected, d_first_state, d_product } = gradients.or_panic();

        let d_product = d_product.as_ref().unwrap_or(&d_projected).flatten_axes(0, 1);
        let d_weight = || d_product.t().matmul(&history.tensor().select(0, 0).flatten_axes(0, 1));
        let gradients = RecurrentInputs {
            projected: Some(d_projected),
            weight: weight.gradient(|| with_precision(mode, d_weight)),
            bias: bias.gradient(|| d_product.sum_axis(0)),
            first_state: Some(d_first_state),
            lengths: None,
        };
        gradients.in_order().collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let RecurrentInputs { projected, weight, bias, first_state, lengths } =
            RecurrentInputs::of(inputs.iter().copied());
        let steps = projected.size(0);
        // Looking each length up in `0..=steps` checks it.
        let checked = |lengths: &Tensor| Tensor::arange(steps + 1).try_to(lengths.device())?.try_gather(0, lengths);
        let lengths = lengths.map(checked).transpose()?;
        let mut state = unstack(first_state);
        let (mut hidden, mut gates, mut history) = (Vec::new(), Vec::new(), Vec::new());
        for time in (0..steps).map(|step| self.time(step, steps)) {
            let active = ActiveRows::at(time, lengths.as_ref());
            let product = state[0].linear(weight, Some(bias));
            let step = cell_forward(self.cell, &projected.select(0, time), &product, &state);
            hidden.push(active.or_zero(&step.state[0]));
            if self.keep {
                gates.push(active.or_zero(&Tensor::try_cat(&step.gates, 1)?));
                history.push(active.or_zero(&Tensor::try_stack(&step.history, 0)?));
            }
            active.update(&mut state, step.state);
        }
        let outputs = RecurrentOutputs {
            hidden: stack_in_time(hidden, self.reverse, 0)?,
            last_state: Tensor::try_stack(&state, 0)?,
            gates: self.keep.then(|| stack_in_time(gates, self.reverse, 0)).transpose()?,
            history: self.keep.then(|| stack_in_time(history, self.reverse, 1)).transpose()?,
        };
        Ok(outputs.in_order().collect())
    }
}

/// [`RecurrentGrad`] from light ops, with gradients for the kept gates and history too.
fn backward_through_time(
    layer: &Recurrent,
    inputs: RecurrentGradInputs<&Tensor>,
    [d_gates, d_history]: [Tensor; 2],
) -> Result<RecurrentGradOutputs<Tensor>> {
    let RecurrentGradInputs { gates, weight, history, d_hidden, d_last_state, lengths } = inputs;
    let steps = gates.size(0);
    let mut d_state = unstack(d_last_state);
    let (mut all_d_projected, mut all_d_products) = (Vec::new(), Vec::new());
    for time in (0..steps).rev().map(|step| layer.time(step, steps)) {
        let active = ActiveRows::at(time, lengths);
        let join_gates = |gates: Vec<Tensor>| Tensor::try_cat(&gates, 1).map(|joined| active.or_zero(&joined));
        let mut d_new_state = d_state.clone();
        d_new_state[0] = &d_new_state[0] + d_hidden.select(0, time);
        let (kept, d_kept) = (Kept::at(gates, history, time), Kept::at(&d_gates, &d_history, time));
        let mut step = cell_backward(layer.cell, &kept, &d_kept, &d_new_state);

        let d_projected = join_gates(step.d_projected)?;
        let d_product = step.d_product.map(join_gates).transpose()?;
        step.d_state[0] = &step.d_state[0] + d_product.as_ref().unwrap_or(&d_projected).matmul(weight);
        active.update(&mut d_state, step.d_state);
        all_d_projected.push(d_projected);
        all_d_products.extend(d_product);
    }
    let stack = |steps| stack_in_time(steps, !layer.reverse, 0);
    Ok(RecurrentGradOutputs {
        d_projected: stack(all_d_projected)?,
        d_first_state: Tensor::try_stack(&d_state, 0)?,
        d_product: (!all_d_products.is_empty()).then(|| stack(all_d_products)).transpose()?,
    })
}

impl Rules for RecurrentGrad {
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let inputs = RecurrentGradInputs::of(inputs.iter().copied());
        let zeros = [inputs.gates, inputs.history].map(|kept| Tensor::zero(kept.spec(), kept.device()));
        Ok(backward_through_time(&self.layer, inputs, zeros)?.in_order().collect())
    }
}

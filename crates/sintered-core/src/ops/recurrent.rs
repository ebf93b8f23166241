//! One direction of one recurrent layer. `Lstm` and its kin are built from it.
//!
//! The gates and the history that the forward op keeps are outputs with gradients like any other. So the backward form,
//! which is a function of them, can be differentiated without running the forward pass again.

use sintered_ir::op::{Recurrent, RecurrentCell, RecurrentGrad};
use smallvec::smallvec;

use crate::autograd::{Gradients, Rules, Saves, Step};
use crate::dispatch::{Outputs, try_apply};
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
        let inputs: Vec<_> = [&projected, weight, &bias, &state].into_iter().chain(lengths).collect();
        let keep = is_grad_enabled() && inputs.iter().any(|input| input.requires_grad());
        let precision = Precision::current().formats(self.dtype());
        let outputs = try_apply(name, Recurrent { cell, reverse, keep, precision }, &inputs)?;
        Ok((outputs[0].clone(), outputs[1].clone()))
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
struct Live(Option<Tensor>);

impl Live {
    fn at(time: usize, lengths: Option<&Tensor>) -> Self {
        Self(lengths.map(|lengths| lengths.gt(time).unsqueeze(1)))
    }

    fn or_zero(&self, x: &Tensor) -> Tensor {
        self.0.as_ref().map_or_else(|| x.clone(), |live| live.where_cond(x, 0))
    }

    /// Replaces the rows of `state` that have this step.
    fn update(&self, state: &mut [Tensor], new: Vec<Tensor>) {
        for (old, new) in state.iter_mut().zip(new) {
            *old = self.0.as_ref().map_or_else(|| new.clone(), |live| live.where_cond(&new, &*old));
        }
    }
}

/// Stacks what the steps gave along the time axis, from the order in which they ran.
fn in_time(mut steps: Vec<Tensor>, reverse: bool, axis: usize) -> Result<Tensor> {
    if reverse {
        steps.reverse();
    }
    Tensor::try_stack(&steps, axis)
}

/// One step, from the projected input and the hidden product: the next state, the gates and the history.
fn advance(cell: RecurrentCell, x: &Tensor, product: &Tensor, state: &[Tensor]) -> [Vec<Tensor>; 3] {
    match cell {
        RecurrentCell::Tanh | RecurrentCell::Relu => {
            let y = if cell == RecurrentCell::Tanh { (x + product).tanh() } else { (x + product).relu() };
            [vec![y.clone()], vec![y], state.to_vec()]
        }
        RecurrentCell::Lstm => {
            let [i, f, g, o] = split(&(x + product));
            let step = formula!("lstm", |i, f, g, o, old| => {
                let [i, f, g, o] = [i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()];
                let new = f * old + i * g;
                [o * new.tanh(), new, i, f, g, o]
            });
            let mut next = step.apply_all(&[&i, &f, &g, &o, &state[1]]);
            let gates = next.split_off(2);
            [next, gates, state.to_vec()]
        }
        RecurrentCell::Gru => {
            let ([xr, xz, xn], [hr, hz, share]) = (split(x), split(product));
            let step = formula!("gru", |xr, xz, xn, hr, hz, share, old| => {
                let [r, z] = [(xr + hr).sigmoid(), (xz + hz).sigmoid()];
                let n = (xn + r * share).tanh();
                [n + z * (old - n), r, z, n]
            });
            let mut next = step.apply_all(&[&xr, &xz, &xn, &hr, &hz, &share, &state[0]]);
            let gates = next.split_off(1);
            [next, gates, vec![state[0].clone(), share]]
        }
    }
}

/// The reverse of [`advance`]. `kept` is the step's gates and history, `of_kept` their gradients and `of_state` that of
/// the next state. Gives the gradients of the projected input and the hidden product, and what reaches the old state
/// other than through that product.
fn retreat(cell: RecurrentCell, kept: &[Tensor; 2], of_kept: &[Tensor; 2], of_state: &[Tensor]) -> [Vec<Tensor>; 3] {
    let ([gates, history], [of_gates, of_history], dh) = (kept, of_kept, &of_state[0]);
    let (history, of_history) = (unstack(history), unstack(of_history));
    match cell {
        RecurrentCell::Tanh | RecurrentCell::Relu => {
            let slope = match cell {
                RecurrentCell::Tanh => formula!("rnn", |y, dy, dh| (dy + dh) * (1.0 - y * y)),
                _ => formula!("rnn", |y, dy, dh| y.le(0.0).select(0.0, dy + dh)),
            };
            let slope = slope.apply(&[gates, of_gates, dh]);
            [vec![slope.clone()], vec![slope], of_history]
        }
        RecurrentCell::Lstm => {
            let ([i, f, g, o], [di, df, dg, dout]) = (split(gates), split(of_gates));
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
            let mut slopes =
                step.apply_all(&[&i, &f, &g, &o, &di, &df, &dg, &dout, &history[1], &of_history[1], dh, &of_state[1]]);
            let of_cell = slopes.remove(4);
            [slopes.clone(), slopes, vec![of_history[0].clone(), of_cell]]
        }
        RecurrentCell::Gru => {
            let ([r, z, n], [dr, dz, dn]) = (split(gates), split(of_gates));
            let step = formula!("gru", |r, z, n, dr, dz, dn, old, share, dold, dshare, dh| => {
                let dn = (dn + dh * (1.0 - z)) * (1.0 - n * n);
                let [dr, dz] = [(dr + dn * share) * r * (1.0 - r), (dz + dh * (old - n)) * z * (1.0 - z)];
                [dr, dz, dn, dshare + dn * r, dold + dh * z]
            });
            let slopes = step.apply_all(&[
                &r,
                &z,
                &n,
                &dr,
                &dz,
                &dn,
                &history[0],
                &history[1],
                &of_history[0],
                &of_history[1],
                dh,
            ]);
            [&[0, 1, 2][..], &[0, 1, 3], &[4]].map(|chosen| chosen.iter().map(|&at| slopes[at].clone()).collect())
        }
    }
}

impl Rules for Recurrent {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        self.keep.then(|| Saves::NOTHING.input(1).input_if(wanted.len() > 4, 4).output(2).output(3))
    }

    /// With `p` the gradient of the hidden products: `∂weight = pᵀ · previous` and `∂bias = Σ p`, over all steps.
    fn vjp(&self, step: Step<'_>) -> Gradients {
        let (gates, history) = (step.output(2), step.output(3));
        let cotangent = |index: usize| {
            step.cotangents[index].clone().unwrap_or_else(|| Tensor::zero(&step.output_specs[index], gates.device()))
        };
        let (of_hidden, of_last) = (cotangent(0).contiguous(), cotangent(1).contiguous());
        let mut inputs = vec![gates, step.input(1), history, &of_hidden, &of_last];
        inputs.extend((step.wanted.len() > 4).then(|| step.input(4)));
        let mode = Precision::giving(self.precision);
        let gradients = if step.cotangents[2..].iter().all(Option::is_none) {
            try_apply("backward", RecurrentGrad { layer: self.clone() }, &inputs)
        } else {
            with_precision(mode, || sweep_back(self, &inputs, [cotangent(2), cotangent(3)]))
        };
        let gradients = gradients.or_panic();
        let of_product = gradients.get(2).unwrap_or(&gradients[0]).flatten_axes(0, 1);
        smallvec![
            Some(gradients[0].clone()),
            step.wanted[1]
                .then(|| with_precision(mode, || of_product.t().matmul(&history.select(0, 0).flatten_axes(0, 1)))),
            step.wanted[2].then(|| of_product.sum_axis(0)),
            Some(gradients[1].clone()),
        ]
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (projected, weight, bias, steps) = (inputs[0], inputs[1], inputs[2], inputs[0].size(0));
        // Looking each length up in `0..=steps` checks it.
        let checked = |lengths: &&Tensor| Tensor::arange(steps + 1).try_to(lengths.device())?.try_gather(0, lengths);
        let lengths = inputs.get(4).map(checked).transpose()?;
        let mut state = unstack(inputs[3]);
        let (mut hidden, mut gates, mut history) = (Vec::new(), Vec::new(), Vec::new());
        for time in (0..steps).map(|step| self.time(step, steps)) {
            let live = Live::at(time, lengths.as_ref());
            let product = state[0].linear(weight, Some(bias));
            let [next, activated, planes] = advance(self.cell, &projected.select(0, time), &product, &state);
            hidden.push(live.or_zero(&next[0]));
            if self.keep {
                gates.push(live.or_zero(&Tensor::try_cat(&activated, 1)?));
                history.push(live.or_zero(&Tensor::try_stack(&planes, 0)?));
            }
            live.update(&mut state, next);
        }
        let mut outputs: Outputs = smallvec![in_time(hidden, self.reverse, 0)?, Tensor::try_stack(&state, 0)?];
        if self.keep {
            outputs.extend([in_time(gates, self.reverse, 0)?, in_time(history, self.reverse, 1)?]);
        }
        Ok(outputs)
    }
}

/// [`RecurrentGrad`] from light ops, with gradients for the kept gates and history too.
fn sweep_back(layer: &Recurrent, inputs: &[&Tensor], of_kept: [Tensor; 2]) -> Result<Outputs> {
    let (weight, of_hidden, steps) = (inputs[1], inputs[3], inputs[0].size(0));
    let mut of_state = unstack(inputs[4]);
    let (mut of_projected, mut of_products) = (Vec::new(), Vec::new());
    for time in (0..steps).rev().map(|step| layer.time(step, steps)) {
        let live = Live::at(time, inputs.get(5).copied());
        let now = |[gates, history]: [&Tensor; 2]| [gates.select(0, time), history.select(1, time)];
        let mut of_next = of_state.clone();
        of_next[0] = &of_next[0] + of_hidden.select(0, time);
        let [projected, product, mut of_old] =
            retreat(layer.cell, &now([inputs[0], inputs[2]]), &now(of_kept.each_ref()), &of_next);
        of_projected.push(live.or_zero(&Tensor::try_cat(&projected, 1)?));
        if layer.cell == RecurrentCell::Gru {
            of_products.push(live.or_zero(&Tensor::try_cat(&product, 1)?));
        }
        let of_product = of_products.last().unwrap_or(&of_projected[of_projected.len() - 1]);
        of_old[0] = &of_old[0] + of_product.matmul(weight);
        live.update(&mut of_state, of_old);
    }
    let mut outputs: Outputs = smallvec![in_time(of_projected, !layer.reverse, 0)?, Tensor::try_stack(&of_state, 0)?];
    if layer.cell == RecurrentCell::Gru {
        outputs.push(in_time(of_products, !layer.reverse, 0)?);
    }
    Ok(outputs)
}

impl Rules for RecurrentGrad {
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        sweep_back(&self.layer, inputs, [inputs[0], inputs[2]].map(|kept| Tensor::zero(kept.spec(), kept.device())))
    }
}

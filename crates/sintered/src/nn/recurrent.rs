//! The recurrent layers [`Rnn`], [`Lstm`] and [`Gru`], and the stack of layers and directions that they share.

use sintered_core::internal::{InOp, OrPanic, require};
use sintered_ir::op::RecurrentCell;

use super::weights::WeightRng;
use super::{Dropout, Layer};
use crate::module::{Copier, Visitor};
use crate::{DType, Module, Param, Result, Stateful, Tensor};

/// What the builder methods set.
#[derive(Clone, Debug)]
struct RecurrentSettings {
    name: &'static str,
    cell: RecurrentCell,
    inputs: usize,
    hidden: usize,
    layers: usize,
    directions: usize,
    has_bias: bool,
    batch_first: bool,
    rng: WeightRng,
}

#[derive(Debug)]
struct RecurrentStack {
    settings: RecurrentSettings,
    /// For each direction of each layer, the parameters that [`PARAM_NAMES`] lists. Without biases, there are only two.
    params: Vec<Vec<Param>>,
    dropout: Dropout,
}

const PARAM_NAMES: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

impl Stateful for RecurrentStack {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        let directions = self.settings.directions;
        for (index, params) in self.params.iter().enumerate() {
            let (layer, suffix) = (index / directions, ["", "_reverse"][index % directions]);
            for (name, param) in PARAM_NAMES.iter().zip(params) {
                visitor.child(format_args!("{name}_l{layer}{suffix}"), param);
            }
        }
        visitor.child("dropout", &self.dropout);
        visitor.child("batch_first", &self.settings.batch_first);
        visitor.child("relu", &matches!(self.settings.cell, RecurrentCell::Relu));
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        let (params, dropout) = (self.params.copy_state(copier), self.dropout.copy_state(copier));
        Self { settings: self.settings.clone(), params, dropout }
    }
}

impl RecurrentStack {
    #[track_caller]
    fn new(name: &'static str, cell: RecurrentCell, inputs: usize, hidden: usize) -> Self {
        assert!(hidden > 0, "{name}: the hidden size must be at least 1");
        assert!(inputs > 0, "{name}: the input size must be at least 1");
        let (layers, directions, rng) = (1, 1, WeightRng::reserve());
        let settings = RecurrentSettings {
            name,
            cell,
            inputs,
            hidden,
            layers,
            directions,
            has_bias: true,
            batch_first: false,
            rng,
        };
        Self { settings, params: Vec::new(), dropout: Dropout::new(0.0) }.with_new_weights(|_| {})
    }

    /// Changes settings that decide which parameters there are, and makes all the parameters again.
    #[track_caller]
    fn with_new_weights(mut self, change: impl FnOnce(&mut RecurrentSettings)) -> Self {
        change(&mut self.settings);
        let RecurrentSettings { cell, inputs, hidden, layers, directions, has_bias, ref rng, .. } = self.settings;
        let rows = hidden.saturating_mul(cell.gates());
        self.params.clear();
        for index in 0..layers * directions {
            let width = if index < directions { inputs } else { directions * hidden };
            let shapes: [&[usize]; 4] = [&[rows, width], &[rows, hidden], &[rows], &[rows]];
            let mut params = Vec::new();
            for (shape, number) in shapes.into_iter().take(if has_bias { 4 } else { 2 }).zip(4 * index as u64..) {
                params.push(rng.uniform(number, shape, hidden));
            }
            self.params.push(params);
        }
        self
    }

    /// The output and the last state, for sequences in the user's order of axes. An empty `initial` means a state of
    /// zeros.
    fn forward(&self, x: &Tensor, initial: &[Tensor], lengths: Option<&Tensor>) -> Result<(Tensor, Vec<Tensor>)> {
        let RecurrentSettings { name, inputs, batch_first, .. } = self.settings;
        let axes = if batch_first { "batch, steps" } else { "steps, batch" };
        require!(
            matches!(x.rank(), 2 | 3) && x.size(-1) == inputs,
            name,
            "expected shape [{axes}, {inputs}] or [steps, {inputs}], not {:?}",
            x.shape()
        );
        let batched = x.rank() == 3;
        let swap_axes = |x: &Tensor| if batched && batch_first { x.transpose(0, 1) } else { x.clone() };
        self.run(&swap_axes(x), initial, lengths).map(|(y, last)| (swap_axes(&y), last))
    }

    fn step(&self, x: &Tensor, initial: &[Tensor]) -> Result<(Tensor, Vec<Tensor>)> {
        let RecurrentSettings { name, inputs, directions, .. } = self.settings;
        require!(directions == 1, name, "a bidirectional layer needs whole sequences, so it has no single step");
        let fits = matches!(x.rank(), 1 | 2) && x.size(-1) == inputs;
        require!(fits, name, "a step takes shape [batch, {inputs}] or [{inputs}], not {:?}", x.shape());
        self.run(&x.unsqueeze(0), initial, None).map(|(y, last)| (y.squeeze(0), last))
    }

    /// As [`RecurrentStack::forward`], for `[steps, batch, inputs]` or `[steps, inputs]`. It checks the other
    /// arguments.
    fn run(&self, x: &Tensor, initial: &[Tensor], lengths: Option<&Tensor>) -> Result<(Tensor, Vec<Tensor>)> {
        let RecurrentSettings { name, hidden, .. } = self.settings;
        let batch = &x.shape()[1..x.rank() - 1];
        require!(x.size(0) > 0, name, "the sequences have no steps");
        let shape = [&[self.params.len()], batch, &[hidden]].concat();
        for state in initial {
            require!(state.shape() == shape, name, "the state must have shape {shape:?}, not {:?}", state.shape());
        }
        if let Some(lengths) = lengths {
            let fits = lengths.shape() == batch && !lengths.dtype().is_float() && lengths.dtype() != DType::Bool;
            require!(fits, name, "the lengths must be integers of shape {batch:?}, not {lengths:?}");
        }
        let lengths = lengths.map(|lengths| lengths.cast(DType::I64).flatten().contiguous().try_to(x.device()));
        let lengths = lengths.transpose()?;
        if !batch.is_empty() {
            return self.run_layers(x, initial, lengths.as_ref()).in_op(name);
        }
        let initial: Vec<_> = initial.iter().map(|state| state.unsqueeze(1)).collect();
        let (y, last) = self.run_layers(&x.unsqueeze(1), &initial, lengths.as_ref()).in_op(name)?;
        Ok((y.squeeze(1), last.iter().map(|state| state.squeeze(1)).collect()))
    }

    /// Runs each layer in turn, on checked arguments with a batch axis.
    fn run_layers(&self, x: &Tensor, initial: &[Tensor], lengths: Option<&Tensor>) -> Result<(Tensor, Vec<Tensor>)> {
        let RecurrentSettings { cell, hidden, layers, directions, .. } = self.settings;
        let initial = match initial {
            [] => x.new_zeros([self.params.len(), cell.states(), x.size(1), hidden]),
            _ => Tensor::try_stack(initial, 1)?,
        };
        // A NaN in the padding would otherwise reach the gradient of the input weights.
        let mut x = match lengths {
            Some(lengths) => {
                let times = Tensor::arange(x.size(0)).try_to(x.device())?.unsqueeze(1);
                times.lt(lengths).unsqueeze(2).where_cond(x, 0).contiguous()
            }
            None => x.contiguous(),
        };
        let mut last = Vec::new();
        for layer in 0..layers {
            let input = if layer == 0 { x } else { self.dropout.forward(&x) };
            let mut outputs = Vec::new();
            for index in layer * directions..(layer + 1) * directions {
                let (y, state) = self.run_direction(index, &input, &initial.select(0, index), lengths)?;
                outputs.push(y);
                last.push(state);
            }
            x = Tensor::try_cat(&outputs, 2)?;
        }
        let last = Tensor::try_stack(&last, 1)?;
        Ok((x, (0..cell.states()).map(|part| last.select(0, part)).collect()))
    }

    /// Runs one direction of one layer. `index` is its position in `params`.
    fn run_direction(
        &self,
        index: usize,
        x: &Tensor,
        initial: &Tensor,
        lengths: Option<&Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let RecurrentSettings { name, cell, directions, .. } = self.settings;
        let params: Vec<_> = self.params[index].iter().map(Param::tensor).collect();
        let (input_bias, hidden_bias) = match &params[2..] {
            [input, hidden] if cell == RecurrentCell::Gru => (Some(input), hidden.clone()),
            // The other cells use only the sum of the two biases, so one reduction finds the gradient of both.
            [input, hidden] => (None, input.try_add(hidden)?),
            _ => (None, params[1].new_zeros([params[1].size(0)])),
        };
        // The inputs of all steps are projected at once, in one matrix product.
        let projected = x.try_linear(&params[0], input_bias)?;
        projected.try_recurrent(name, (cell, index % directions == 1), [&params[1], &hidden_bias, initial], lengths)
    }
}

/// The hidden state in the form that users see: `h`, or `(h, c)` for an LSTM.
trait RecurrentState {
    fn parts(&self) -> Vec<Tensor>;
    fn from_parts(parts: &[Tensor]) -> Self;
}

impl RecurrentState for Tensor {
    fn parts(&self) -> Vec<Tensor> {
        vec![self.clone()]
    }

    fn from_parts(parts: &[Tensor]) -> Self {
        parts[0].clone()
    }
}

impl RecurrentState for (Tensor, Tensor) {
    fn parts(&self) -> Vec<Tensor> {
        vec![self.0.clone(), self.1.clone()]
    }

    fn from_parts(parts: &[Tensor]) -> Self {
        (parts[0].clone(), parts[1].clone())
    }
}

macro_rules! recurrent_layer {
    ($(#[$doc:meta])* $name:ident, $cell:ident, $state:ty) => {
        $(#[$doc])*
        ///
        /// The parameters of layer `k` are `weight_ih_l{k}`, `weight_hh_l{k}`, `bias_ih_l{k}` and `bias_hh_l{k}`, with
        /// `_reverse` added for the second direction. All start uniform within `±1/√hidden`.
        #[derive(Debug, Module)]
        pub struct $name(RecurrentStack);

        impl $name {
            /// One layer in one direction, with biases, that takes `[steps, batch, inputs]`.
            ///
            /// # Panics
            /// If `hidden` is 0.
            #[track_caller]
            #[inline]
            pub fn new(inputs: usize, hidden: usize) -> Self {
                Self(RecurrentStack::new(stringify!($name), RecurrentCell::$cell, inputs, hidden))
            }

            /// Stacks this many layers, each reading the output of the one below. This initialises the weights again.
            ///
            /// # Panics
            /// If `layers` is 0.
            #[must_use]
            #[track_caller]
            #[inline]
            pub fn layers(self, layers: usize) -> Self {
                assert!(layers > 0, concat!(stringify!($name), ": the number of layers must be at least 1"));
                Self(self.0.with_new_weights(|settings| settings.layers = layers))
            }

            /// Whether each layer also reads the sequences backwards, with weights of its own. Its output is then the
            /// two directions side by side. This initialises the weights again.
            #[must_use]
            #[inline]
            pub fn bidirectional(self, bidirectional: bool) -> Self {
                Self(self.0.with_new_weights(|settings| settings.directions = 1 + usize::from(bidirectional)))
            }

            /// Leaves the biases out.
            #[must_use]
            #[inline]
            pub fn without_bias(mut self) -> Self {
                self.0.settings.has_bias = false;
                self.0.params.iter_mut().for_each(|params| params.truncate(2));
                self
            }

            /// Whether the input and the output are `[batch, steps, ..]`. The state's shape stays as it is.
            #[must_use]
            #[inline]
            pub fn batch_first(mut self, batch_first: bool) -> Self {
                self.0.settings.batch_first = batch_first;
                self
            }

            /// In training mode, applies dropout with probability `p` to the output of each layer but the last.
            ///
            /// # Panics
            /// If `p` is not between 0 and 1.
            #[must_use]
            #[track_caller]
            #[inline]
            pub fn dropout(self, p: f64) -> Self {
                Self(RecurrentStack { dropout: Dropout::new(p), ..self.0 })
            }

            /// The top layer's output at each step, and the last state, starting from a state of zeros.
            ///
            /// `[steps, batch, inputs]` gives `[steps, batch, directions · hidden]`, and each tensor of the state is
            /// `[layers · directions, batch, hidden]`. For one sequence alone, the batch axis may be left out of all.
            #[track_caller]
            #[inline]
            pub fn forward(&self, x: &Tensor) -> (Tensor, $state) {
                self.forward_with(x, None, None)
            }

            /// As [`forward`](Self::forward), from a given state or for sequences of different lengths.
            ///
            /// `lengths` holds an integer from 0 to `steps` for each sequence, in any order. It does the job of
            /// PyTorch's `pack_padded_sequence`: the padding beyond a length is ignored and gives an output of zeros,
            /// and the backward direction starts at the sequence's own end.
            #[track_caller]
            #[inline]
            pub fn forward_with(
                &self,
                x: &Tensor,
                state: Option<&$state>,
                lengths: Option<&Tensor>,
            ) -> (Tensor, $state) {
                let (y, last) = self.0.forward(x, &state.map(RecurrentState::parts).unwrap_or_default(), lengths).or_panic();
                (y, RecurrentState::from_parts(&last))
            }

            /// One step through all layers: `[batch, inputs]` gives `[batch, hidden]` and the next state.
            ///
            /// # Panics
            /// If the layer is bidirectional.
            #[track_caller]
            #[inline]
            pub fn step(&self, x: &Tensor, state: Option<&$state>) -> (Tensor, $state) {
                let (y, next) = self.0.step(x, &state.map(RecurrentState::parts).unwrap_or_default()).or_panic();
                (y, RecurrentState::from_parts(&next))
            }
        }
    };
}

recurrent_layer! {
    /// An Elman network: `h' = tanh(W_ih·x + b_ih + W_hh·h + b_hh)`. Its state is `h`.
    ///
    /// See Elman, "Finding Structure in Time" (1990).
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let (y, h) = Rnn::new(3, 8).relu().forward(&Tensor::ones([5, 2, 3]));
    /// assert_eq!((y.shape(), h.shape()), (&[5, 2, 8][..], &[1, 2, 8][..]));
    /// ```
    Rnn, Tanh, Tensor
}

impl Rnn {
    /// Uses ReLU in place of `tanh`.
    #[must_use]
    pub fn relu(mut self) -> Self {
        self.0.settings.cell = RecurrentCell::Relu;
        self
    }
}

recurrent_layer! {
    /// A long short-term memory. Its state is `(h, c)`, and the rows of its weights are the gates `i, f, g, o`.
    ///
    /// See Hochreiter and Schmidhuber, "Long Short-Term Memory" (1997), and for the forget gate Gers, Schmidhuber and
    /// Cummins, "Learning to Forget: Continual Prediction with LSTM" (2000).
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let lstm = Lstm::new(3, 8).layers(2).bidirectional(true).batch_first(true);
    /// let (y, (h, _c)) = lstm.forward_with(&Tensor::ones([2, 5, 3]), None, Some(&Tensor::new([5, 3])));
    /// assert_eq!((y.shape(), h.shape()), (&[2, 5, 16][..], &[4, 2, 8][..]));
    /// ```
    Lstm, Lstm, (Tensor, Tensor)
}

recurrent_layer! {
    /// A gated recurrent unit. Its state is `h`, and the rows of its weights are the gates `r, z, n`. As in PyTorch,
    /// `r` scales the hidden product, bias included.
    ///
    /// See Cho et al., "Learning Phrase Representations using RNN Encoder-Decoder for Statistical Machine Translation"
    /// (2014).
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let gru = Gru::new(3, 8);
    /// let (_, state) = gru.forward(&Tensor::ones([5, 2, 3]));
    /// let (y, _) = gru.step(&Tensor::ones([2, 3]), Some(&state));
    /// assert_eq!(y.shape(), [2, 8]);
    /// ```
    Gru, Gru, Tensor
}

//! The sparse mixture-of-experts layer.

use crate::nn::weights::WeightRng;
use crate::nn::{Layer, Linear};
use crate::{Module, Param, Tensor};

/// A sparse mixture of experts, which takes the place of a transformer's feed-forward block. It maps `[.., width]` to
/// `[.., width]`.
///
/// A router scores the experts for each token, and the token runs only its `top_k` best. Their outputs are summed,
/// weighted by the softmax of those scores. Each expert is a gated network (SwiGLU) without biases,
/// `down(silu(gate(x)) · up(x))`. This is the layer of Jiang et al., "Mixtral of Experts" (2024).
///
/// No token is dropped and no shape depends on the routing, so one compiled plan serves every batch of a shape.
///
/// | Parameter | Shape |
/// |---|---|
/// | `gate.weight`, the router | `[experts, width]` |
/// | `experts.gate_up_proj` | `[experts, 2 · hidden, width]`, with the gate's rows first |
/// | `experts.down_proj` | `[experts, width, hidden]` |
///
/// Each matrix starts as a [`Linear`]'s weight does.
///
/// ```
/// use sintered::prelude::*;
///
/// let layer = MixtureOfExperts::new(16, 32, 8, 2);
/// let (y, balance) = layer.forward_with_balance_loss(&Tensor::randn([4, 10, 16]));
/// (y.square().mean() + 0.01 * balance).backward();
/// assert_eq!(y.shape(), [4, 10, 16]);
/// ```
#[derive(Debug, Module)]
pub struct MixtureOfExperts {
    #[module(rename = "gate")]
    router: Linear,
    experts: Experts,
    top_k: usize,
}

#[derive(Debug, Module)]
struct Experts {
    gate_up_proj: Param,
    down_proj: Param,
}

impl Experts {
    /// Runs rows that are sorted by their experts, `counts[e]` of them for expert `e`.
    fn forward(&self, rows: &Tensor, counts: &Tensor) -> Tensor {
        let gate_and_up = rows.grouped_matmul(&self.gate_up_proj.tensor().t(), counts).chunk(2, -1);
        (gate_and_up[0].silu() * &gate_and_up[1]).grouped_matmul(&self.down_proj.tensor().t(), counts)
    }
}

/// The experts that the router chose for a batch of tokens.
struct Routing {
    /// The router's scores, `[tokens, experts]`.
    logits: Tensor,
    /// Each token's experts and their weights, `[tokens, top_k]`.
    chosen: Tensor,
    weights: Tensor,
    /// How many tokens chose each expert.
    counts: Tensor,
}

impl MixtureOfExperts {
    /// A layer of `experts` networks with `hidden` units each, of which a token runs `top_k`.
    ///
    /// # Panics
    /// Unless `top_k` is from 1 to `experts`, and `hidden` is at least 1.
    #[track_caller]
    pub fn new(width: usize, hidden: usize, experts: usize, top_k: usize) -> Self {
        assert!((1..=experts).contains(&top_k), "MixtureOfExperts: cannot choose {top_k} of {experts} experts");
        assert!(hidden > 0, "MixtureOfExperts: an expert needs at least one hidden unit");
        let (router, rng) = (Linear::new(width, experts).without_bias(), WeightRng::reserve());
        let gate_up_proj = rng.uniform(0, &[experts, 2 * hidden, width], width);
        let down_proj = rng.uniform(1, &[experts, width, hidden], hidden);
        Self { router, experts: Experts { gate_up_proj, down_proj }, top_k }
    }

    /// The layer that scores the experts.
    pub fn router(&self) -> &Linear {
        &self.router
    }

    /// The output, and the load-balancing loss of Fedus et al., "Switch Transformers" (2021). Add a small multiple of
    /// that to the training loss, such as 0.01, or the router may come to use only a few experts.
    ///
    /// The loss is `experts · Σ f·p`, where `f` is the share of the tokens that chose an expert and `p` is its mean
    /// probability under the softmax of all the scores. It is `top_k` when the load is even.
    #[track_caller]
    pub fn forward_with_balance_loss(&self, x: &Tensor) -> (Tensor, Tensor) {
        let (y, Routing { logits, counts, .. }) = self.route_and_run(x);
        let shares = counts.cast(logits.dtype()) / logits.size(0);
        (y, (shares * logits.softmax(-1).mean_axis(0)).sum() * counts.numel())
    }

    fn route(&self, tokens: &Tensor) -> Routing {
        let logits = self.router.forward(tokens);
        let (scores, chosen) = logits.topk(self.top_k, -1);
        let ones = chosen.new_ones(()).expand([chosen.numel()]);
        let counts = chosen.new_zeros([logits.size(1)]).index_add(0, &chosen.flatten(), &ones);
        Routing { weights: scores.softmax(-1), logits, chosen, counts }
    }

    #[track_caller]
    fn route_and_run(&self, x: &Tensor) -> (Tensor, Routing) {
        let (shape, width) = (x.shape(), self.router.weight().shape()[1]);
        assert!(shape.last() == Some(&width), "MixtureOfExperts: the input must be [.., {width}], not {shape:?}");
        let tokens = x.reshape([shape[..shape.len() - 1].iter().product(), width]);
        let routing = self.route(&tokens);

        // There is a row for each choice of each token. Sorted by expert, the rows form one group for each.
        let choice_of_row = routing.chosen.flatten().argsort(0);
        let token_of_row = choice_of_row.div_floor(self.top_k);
        let outputs = self.experts.forward(&tokens.index_select(0, &token_of_row), &routing.counts);
        let weights = routing.weights.flatten().index_select(0, &choice_of_row).unsqueeze(1);
        let y = tokens.zeros_like().index_add(0, &token_of_row, &(outputs * weights));
        (y.reshape(shape), routing)
    }
}

impl Layer for MixtureOfExperts {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        self.route_and_run(x).0
    }
}

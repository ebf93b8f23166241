//! The `gnn` workloads: message passing over a list of edges, to classify the nodes of one graph.

use sintered::ScatterReduce;
use sintered::prelude::*;

use super::{Pair, Workload};

const CLASSES: usize = 16;
const HEADS: usize = 4;

/// How a node combines the messages that it gets.
#[derive(Clone, Copy)]
pub enum Aggregation {
    Mean,
    Max,
    Attention,
}

struct Graph {
    nodes: usize,
    sources: Tensor,
    targets: Tensor,
}

impl Graph {
    fn sum_by_target(&self, messages: &Tensor) -> Tensor {
        let shape = [&[self.nodes], &messages.shape()[1..]].concat();
        messages.new_zeros(&shape[..]).index_add(0, &self.targets, messages)
    }

    /// A node that gets no message has zeros.
    fn max_by_target(&self, messages: &Tensor) -> Tensor {
        let index = self.targets.unsqueeze(1).expand(messages.shape());
        let zeros = messages.new_zeros([self.nodes, messages.size(1)]);
        zeros.scatter_reduce(0, &index, messages, ScatterReduce::Max, false)
    }

    fn mean_by_target(&self, messages: &Tensor) -> Tensor {
        let degrees = self.sum_by_target(&messages.new_ones([messages.size(0)]));
        self.sum_by_target(messages) / degrees.clamp_min(1.0).unsqueeze(1)
    }
}

/// A layer of GraphSAGE (Hamilton et al., 2017).
#[derive(Module)]
struct Sage {
    neighbours: Linear,
    root: Linear,
    #[module(skip)]
    aggregate: fn(&Graph, &Tensor) -> Tensor,
}

impl Sage {
    fn new(width: usize, aggregate: fn(&Graph, &Tensor) -> Tensor) -> Self {
        Self { neighbours: Linear::new(width, width), root: Linear::new(width, width).without_bias(), aggregate }
    }

    fn forward(&self, x: &Tensor, graph: &Graph) -> Tensor {
        let gathered = (self.aggregate)(graph, &x.index_select(0, &graph.sources));
        self.neighbours.forward(&gathered) + self.root.forward(x)
    }
}

/// A layer of a graph attention network (Veličković et al., 2018).
#[derive(Module)]
struct GraphAttention {
    linear: Linear,
    source_weight: Param,
    target_weight: Param,
    bias: Param,
}

impl GraphAttention {
    fn new(width: usize) -> Self {
        let weight = || Param::new(Tensor::randn([HEADS, width / HEADS]) * 0.3);
        let (linear, bias) = (Linear::new(width, width).without_bias(), Param::new(Tensor::zeros([width])));
        Self { linear, source_weight: weight(), target_weight: weight(), bias }
    }

    fn forward(&self, x: &Tensor, graph: &Graph) -> Tensor {
        let Graph { sources, targets, .. } = graph;
        let h = self.linear.forward(x).unflatten(1, (HEADS, -1));
        let from_source = (&h * self.source_weight.tensor()).sum_axis(-1).index_select(0, sources);
        let from_target = (&h * self.target_weight.tensor()).sum_axis(-1).index_select(0, targets);
        let scores = (from_source + from_target).leaky_relu(0.2);
        // The softmax over the edges into each node.
        let weights = (&scores - graph.max_by_target(&scores.detach()).index_select(0, targets)).exp();
        let weights = &weights / graph.sum_by_target(&weights).index_select(0, targets);
        let messages = h.index_select(0, sources) * weights.unsqueeze(-1);
        graph.sum_by_target(&messages).flatten_from(1) + self.bias.tensor()
    }
}

#[derive(Module)]
enum GraphLayer {
    Sage(Sage),
    Attention(GraphAttention),
}

#[derive(Module)]
pub struct Gnn {
    stem: Linear,
    layers: Vec<GraphLayer>,
    head: Linear,
}

impl Gnn {
    pub fn new(aggregation: Aggregation, width: usize, layers: usize) -> Self {
        let layer = |_| match aggregation {
            Aggregation::Mean => GraphLayer::Sage(Sage::new(width, Graph::mean_by_target)),
            Aggregation::Max => GraphLayer::Sage(Sage::new(width, Graph::max_by_target)),
            Aggregation::Attention => GraphLayer::Attention(GraphAttention::new(width)),
        };
        let layers = (0..layers).map(layer).collect();
        Self { stem: Linear::new(width, width), layers, head: Linear::new(width, CLASSES) }
    }
}

impl Workload<Pair> for Gnn {
    fn loss(&self, batch: &Batch<Pair>) -> Tensor {
        let [features, edges] = &batch.inputs;
        let graph = Graph { nodes: features.size(0), sources: edges.select(0, 0), targets: edges.select(0, 1) };
        let mut x = self.stem.forward(features).relu();
        for layer in &self.layers {
            x = match layer {
                GraphLayer::Sage(layer) => layer.forward(&x, &graph).relu(),
                GraphLayer::Attention(layer) => layer.forward(&x, &graph).relu(),
            };
        }
        cross_entropy(&self.head.forward(&x), &batch.targets)
    }
}

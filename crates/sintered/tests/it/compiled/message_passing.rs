//! Gathers and scatters that fuse with the maps between them give what eager code gives, and store nothing for each edge.

use sintered::ScatterReduce;
use sintered::prelude::*;

use crate::checks::{assert_close, assert_refused, seeded, values};

const NODES: usize = 50;
const EDGES: usize = 4500;
const WIDTH: usize = 64;

/// The features of the nodes, four weights for each edge, and the two ends of each edge.
type Graph = (Tensor, Tensor, Tensor);
type Messages = fn(&Tensor, &Tensor, &Tensor, &Tensor) -> Tensor;

fn graph(dtype: DType) -> Graph {
    let mut rng = fastrand::Rng::with_seed(0);
    // The last node has no edges.
    let edges = Tensor::from_vec((0..2 * EDGES).map(|_| rng.i64(0..NODES as i64 - 1)).collect(), [2, EDGES]);
    (seeded(&[NODES, WIDTH], 1).cast(dtype), seeded(&[EDGES, 4], 2).cast(dtype), edges)
}

fn aggregate(messages: &Tensor, targets: &Tensor, reduce: ScatterReduce) -> Tensor {
    let (index, zeros) = (targets.unsqueeze(1).expand(messages.shape()), messages.new_zeros([NODES, messages.size(1)]));
    zeros.scatter_reduce(0, &index, messages, reduce, false)
}

#[test]
fn both_passes_match_eager_code_and_store_nothing_for_each_edge() {
    let all: [Messages; 5] = [
        |x, _, sources, _| x.index_select(0, sources),
        |x, w, sources, _| x.index_select(0, sources) * w.narrow(1, 2, 1) + 1.0,
        |x, w, sources, _| (x.unflatten(1, (4, -1)).index_select(0, sources) * w.unsqueeze(-1)).flatten_from(1),
        |x, _, sources, targets| (x.index_select(0, sources) - x.index_select(0, targets)).relu(),
        |x, _, sources, targets| {
            let (from, to) = (x.index_select(0, sources), x.index_select(0, targets));
            (&from * to).mean_axis(Keep(1)).sigmoid() * from
        },
    ];
    for (number, messages) in all.into_iter().enumerate() {
        for reduce in [ScatterReduce::Sum, ScatterReduce::Mean, ScatterReduce::Max, ScatterReduce::Min] {
            let step = |(x, w, edges): &Graph| {
                let (x, w, [sources, targets]) = (x.with_grad(), w.with_grad(), [0, 1].map(|end| edges.select(0, end)));
                let y = aggregate(&messages(&x, &w, &sources, &targets), &targets, reduce);
                let mut results = grad(&(y.sin().sum() + w.sum()), &[&x, &w]);
                results.push(y.detach());
                results
            };
            for (dtype, tolerance) in [(DType::F32, 2e-3), (DType::F64, 1e-10)] {
                let (graph, compiled, case) = (graph(dtype), compile(step), (number, reduce, dtype));
                for (got, want) in compiled.call(&graph).iter().zip(step(&graph)) {
                    assert_close(got, &values(&want), tolerance, case);
                }
                let plan = compiled.explain(&graph).unwrap();
                assert!(plan.arena_bytes() < EDGES * WIDTH * dtype.size() / 2, "{case:?}: {plan}");
            }
        }
    }
}

#[test]
fn parts_of_gathered_rows_and_bags_of_them_are_read_from_the_table() {
    let step = |(x, _, edges): &Graph| {
        let (rows, bags) = (x.index_select(0, &edges.select(0, 0)), edges.reshape((-1, 9)));
        let halves = (rows.narrow(1, 0, WIDTH / 2) * rows.narrow(1, WIDTH / 2, WIDTH / 2)).sum_axis(1);
        let neighbours = (rows.narrow(0, 1, EDGES - 1) - rows.narrow(0, 0, EDGES - 1)).max_axis(1);
        vec![
            halves,
            neighbours,
            x.embedding(&bags, None).sum_axis(1),
            x.embedding_bag(&bags, BagMode::Max, None, Some(3)),
        ]
    };
    let (graph, compiled) = (graph(DType::F32), compile(step));
    for (number, (got, want)) in compiled.call(&graph).iter().zip(step(&graph)).enumerate() {
        assert_close(got, &values(&want), 1e-5, number);
    }
    let plan = compiled.explain(&graph).unwrap();
    assert!(plan.kernels().iter().filter(|kernel| *kernel == "gather+reduce").count() >= 4, "{plan}");
}

#[test]
fn an_edge_out_of_range_is_named_and_changes_no_state() {
    let (x, weights, edges) = graph(DType::F32);
    let table = Param::new(x.clone());
    let layer = Embedding::new(NODES, WIDTH).with_weight(table.clone());
    let opt = Sgd::new(layer.parameters(), 0.1);
    let step = compile(|edges: &Tensor| {
        let messages = layer.forward(&edges.select(0, 0)) * weights.narrow(1, 0, 1);
        opt.zero_grad();
        x.index_add(0, &edges.select(0, 1), &messages).square().sum().backward();
        opt.step();
    });
    for (end, op) in [(0, "index_select"), (1, "scatter")] {
        let bad = edges.index_put(&[Tensor::new([end]), Tensor::new([777i64])], &Tensor::new([50i64]), false);
        assert_refused(&[op, "index 50 is out of range for size 50"], || step.call(&bad));
        assert_eq!(values(&table.tensor()), values(&x));
    }
}

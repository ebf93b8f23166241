//! The optimisation passes, and the driver that runs them.
//!
//! A pass is a function from a graph to an equivalent one, and takes time about linear in the graph. None changes a
//! result, except that fusing may round a product and a sum once where they were rounded twice, and may group the terms
//! of a sum differently. Each pass says which of these it can do, or that it is bit-exact.
//!
//! The back end chooses the passes and gives their costs. [`Pass`] lists them all, with the reasons for their order.
//! Each has a module here, which opens with a small graph before and after. Four more modules are their tools:
//!
//! | Module | Gives |
//! |---|---|
//! | `rewriter` | A walk that keeps, replaces or drops each node. |
//! | `fuser` | A walk that can also merge a node with an earlier one. |
//! | `loop_nest` | Maps in a form that can be reshaped and merged. |
//! | `target` | The back end, and the user's switches. |

mod bounds_checks;
mod collectives;
mod common_subexpressions;
mod concats;
mod dead_code;
mod epilogues;
mod fuser;
mod gather_fusion;
mod hoisting;
mod loop_nest;
mod map_fusion;
mod packing;
mod rematerialisation;
mod rewriter;
mod sparse_batching;
mod sparse_gradients;
mod state_writes;
mod target;
mod tiling;
mod transposed_copies;
mod vector_products;
mod views;

pub use dead_code::drop_unused_inputs;

use self::target::Target;
use crate::Invalid;
use crate::backend::Backend;
use crate::graph::Graph;
use crate::pipeline::{Pass, Switches};

/// What the passes make of a traced graph.
pub struct Optimised {
    /// What needs to run only when a stable input has changed. It may be empty.
    pub hoisted: Graph,
    /// What runs on every call. Its inputs are the traced graph's, and then the outputs of `hoisted`.
    pub main: Graph,
}

/// Runs the back end's passes on a traced graph. `stable` says which of its inputs rarely change, such as the weights
/// in inference.
///
/// It fails if the environment asks to dump a pass, or to switch one off, and that cannot be done.
pub fn optimise(graph: Graph, backend: &dyn Backend, stable: &[bool]) -> Result<Optimised, Invalid> {
    let switches = Switches::from_environment()?;
    let target = Target::new(backend, switches);
    let mut graphs = Optimised { hoisted: Graph::default(), main: graph };
    for &pass in backend.passes() {
        let before = switches.is_dumped(pass).then(|| format!("{:#}", graphs.main));
        if !switches.is_disabled(pass) {
            graphs.run(pass, &target, stable);
        }
        if let Some(before) = before {
            dump(pass, switches, &before, &graphs.main);
        }
        if cfg!(debug_assertions)
            && let Err(why) = graphs.main.verify()
        {
            panic!("{} broke the graph: {why}\n{}", pass.name(), graphs.main);
        }
    }
    Ok(graphs)
}

impl Optimised {
    fn run(&mut self, pass: Pass, target: &Target<'_>, stable: &[bool]) {
        let (graph, costs) = (std::mem::take(&mut self.main), target.costs);
        self.main = match pass {
            Pass::FoldViews => views::fold_views(graph),
            Pass::EliminateCommonSubexpressions => common_subexpressions::eliminate_common_subexpressions(graph),
            Pass::BatchSparseProducts => sparse_batching::batch_sparse_products(graph),
            Pass::SimplifyConcats => concats::simplify_concats(graph),
            Pass::EliminateBoundsChecks => bounds_checks::eliminate_bounds_checks(graph),
            Pass::EliminateDeadCode => dead_code::eliminate_dead_code(graph),
            Pass::FoldTransposedCopies => transposed_copies::fold_transposed_copies(graph),
            Pass::LowerVectorProducts => vector_products::lower_vector_products(graph, costs),
            Pass::HoistScalars => hoisting::hoist_scalars(graph),
            Pass::GuardStateWrites => state_writes::guard_state_writes(graph, target.backend),
            Pass::FuseMaps => map_fusion::fuse_maps(graph, &costs.fusion),
            Pass::FuseGathers => gather_fusion::fuse_gathers(graph, target),
            Pass::Rematerialise => rematerialisation::rematerialise(graph, costs),
            Pass::TileLoops => tiling::tile_loops(graph, target),
            Pass::PackWeights => packing::pack_weights(graph, target.backend, stable),
            Pass::FuseEpilogues => epilogues::fuse_epilogues(graph, target),
            Pass::FuseSparseGradients => sparse_gradients::fuse_sparse_gradients(graph, target),
            Pass::RemoveBarriers => views::remove_barriers(graph),
            Pass::CheckBeforeCollectives => collectives::check_before_collectives(graph),
            Pass::OverlapCollectives => collectives::overlap_collectives(graph),
            Pass::HoistConstants => {
                let (hoisted, main) = hoisting::hoist_constants(graph, stable, costs);
                self.hoisted = hoisted;
                main
            }
        };
    }
}

/// Shows on standard error what a pass did. It prints once, so that the dumps of two threads do not mix.
fn dump(pass: Pass, switches: &Switches, before: &str, after: &Graph) {
    let (name, after) = (pass.name(), format!("{after:#}"));
    if switches.is_disabled(pass) {
        eprintln!("== {name}: switched off ==");
    } else if after == before {
        eprintln!("== {name}: no change ==");
    } else {
        eprint!("== {name}: before ==\n{before}== {name}: after ==\n{after}");
    }
}

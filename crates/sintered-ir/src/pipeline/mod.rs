//! What decides how a graph is optimised: the names of the passes, the costs that a back end gives them, and the
//! switches that a user can set.
//!
//! This module holds only descriptions. A back end chooses its passes and fills in its [`Costs`], and
//! [`crate::passes`] runs them.

mod costs;
mod switches;

pub use costs::{Costs, FusionCosts, RematerialisationCosts, TileFootprint, TileRequest, TilingCosts};
pub(crate) use switches::Switches;

/// Declares [`Pass`] with its list and its names, so that neither can miss a pass.
macro_rules! declare_passes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A pass over a graph. They are declared in the order in which they first run, and each says why it runs
        /// there. A back end lists those that help on its device, in [`crate::backend::Backend::passes`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Pass { $($(#[$doc])* $variant),* }

        impl Pass {
            /// Every pass.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name by which a user dumps the pass or switches it off. Its function has the same name.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }
    };
}

declare_passes! {
    /// Turns views into strides. It runs first, so that no other pass has to look through a view.
    FoldViews = "fold_views",
    /// Computes equal nodes once. It runs early, because later passes count the uses of each value, and again after
    /// sparse products are batched, because the forward and the backward pass then interleave the same indices.
    EliminateCommonSubexpressions = "eliminate_common_subexpressions",
    /// Runs the sparse products that share a table as one. It looks for plain sums and reductions, so it must run
    /// before maps are fused.
    BatchSparseProducts = "batch_sparse_products",
    /// Removes concatenations that need not copy. It follows the batching of sparse products, which creates them.
    SimplifyConcats = "simplify_concats",
    /// Marks the gathers and scatters whose indices are known to be in range. It runs before dead code elimination,
    /// which must keep any node that can fail.
    EliminateBoundsChecks = "eliminate_bounds_checks",
    /// Drops what nothing uses. Other passes leave the nodes that they replace to this one, so it runs again before
    /// each pass that counts uses or memory, and once near the end.
    EliminateDeadCode = "eliminate_dead_code",
    /// Has a matmul write its result transposed, in place of a copy. It runs before maps are fused, while the copy
    /// is still a node of its own.
    FoldTransposedCopies = "fold_transposed_copies",
    /// Turns matmuls with a vector into maps. It runs before maps are fused, which is its whole purpose.
    LowerVectorProducts = "lower_vector_products",
    /// Moves arithmetic on single numbers to the front. It runs before maps are fused, because a map can move up to
    /// its producer only if its other inputs exist by then.
    HoistScalars = "hoist_scalars",
    /// Writes state through a copy where a failure cannot stop the op that computes it. It runs before maps are
    /// fused, so that the copy can merge with a map, and again after the last fusion, which can make such an op
    /// write state.
    GuardStateWrites = "guard_state_writes",
    /// Merges maps with each other. Every later pass sees the fused maps, and so the true traffic to memory.
    FuseMaps = "fuse_maps",
    /// Merges gathers and scatters of rows with the maps between them. It follows map fusion, since each takes only one
    /// map, and precedes the passes that would spend effort on the values that it removes.
    FuseGathers = "fuse_gathers",
    /// Drops activations after the forward pass and computes them again. It follows map fusion and common
    /// subexpression elimination, which would undo it, and precedes the passes that hide a map inside another op.
    Rematerialise = "rematerialise",
    /// Runs chains of ops one tile of the batch at a time. It runs before weights are packed and epilogues are fused,
    /// because both depend on shapes. It applies those two passes to the body of each loop itself.
    TileLoops = "tile_loops",
    /// Packs a weight once for all its uses. It looks for plain products, so it runs before epilogues are fused.
    PackWeights = "pack_weights",
    /// Runs a map inside the product that feeds it. It runs late, because a product takes only one map, which should
    /// be as large as map fusion can make it.
    FuseEpilogues = "fuse_epilogues",
    /// Runs a map inside the sparse gradient that it feeds. It takes the maps that did not become epilogues.
    FuseSparseGradients = "fuse_sparse_gradients",
    /// Removes the barriers that keep a `checkpoint` from being merged with its first computation. It follows the
    /// last pass that merges nodes.
    RemoveBarriers = "remove_barriers",
    /// Makes the last all-reduce wait for every node that can fail. The edges that it adds would hinder fusion, so it
    /// follows all of that.
    CheckBeforeCollectives = "check_before_collectives",
    /// Starts each all-reduce as early as it can. It is the last pass to reorder nodes, so that its order stays.
    OverlapCollectives = "overlap_collectives",
    /// Splits off what depends only on constants and unchanged weights. It must be last, because it leaves two graphs,
    /// and because packed weights are most of what it finds.
    HoistConstants = "hoist_constants",
}

impl Pass {
    /// Why a plan needs this pass to be right. `None` if it changes only speed and memory, and so can be switched off.
    pub fn why_required(self) -> Option<&'static str> {
        match self {
            Self::FoldViews => Some("no device has a kernel for a view"),
            Self::RemoveBarriers => Some("no device has a kernel for a barrier"),
            Self::GuardStateWrites => Some("a failed call could change state"),
            Self::CheckBeforeCollectives => Some("one rank could update its weights while another fails"),
            _ => None,
        }
    }
}

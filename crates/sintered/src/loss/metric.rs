//! Metric-learning losses, which pull related embeddings together and push others apart. An embedding is the last axis.

use sintered_core::internal::{at_least, formula, require};

use super::builder::{OP, loss, require_floats};
use crate::{CrossEntropyLoss, Result, Tensor};

/// Tensors may broadcast, but only at equal rank, so that no axis is matched with another by accident.
fn same_rank(tensors: &[&Tensor]) -> Result<()> {
    let shapes = || tensors.iter().map(|x| x.shape()).collect::<Vec<_>>();
    require!(tensors.iter().all(|x| x.rank() == tensors[0].rank()), OP, "the ranks of {:?} differ", shapes());
    Ok(())
}

/// The labels of pairs of embeddings, in their dtype.
fn labels(a: &Tensor, b: &Tensor, labels: &Tensor) -> Result<Tensor> {
    same_rank(&[a, b])?;
    require_floats(&[a, b])?;
    require!(labels.rank() + 1 == a.rank(), OP, "{labels:?} is not a label for each pair of shape {:?}", a.shape());
    Ok(labels.cast(a.dtype()))
}

fn distance(a: &Tensor, b: &Tensor, p: f64, eps: f64) -> Result<Tensor> {
    Ok(a.try_sub(b)?.try_add(eps)?.lengths(&[-1], p)?.squeeze(-1).cast(a.dtype()))
}

loss! {
    /// `max(0, margin - target · (a - b))`: a target of 1 asks for `a` to be the larger, and -1 for `b`.
    fn margin_ranking_loss(a, b, target);
    struct MarginRankingLoss {
        /// By how much it should be larger.
        margin: f64 = 0.0 where margin.is_finite(), "finite";
    }
}

impl MarginRankingLoss {
    fn compute(&self, a: &Tensor, b: &Tensor, target: &Tensor) -> Result<Tensor> {
        same_rank(&[a, b, target])?;
        let hinge = formula!(OP, |a, b, target, margin| at_least(margin - target * (a - b), 0.0));
        self.reduction.reduce_formula(hinge, &[a, b, &target.cast(a.dtype())], &[&self.margin])
    }
}

loss! {
    /// `1 - cos(a, b)` where the target is 1, and `max(0, cos(a, b) - margin)` where it is -1.
    fn cosine_embedding_loss(a, b, target);
    struct CosineEmbeddingLoss {
        /// The cosine up to which unrelated pairs cost nothing.
        margin: f64 = 0.0 where margin.is_finite(), "finite";
    }
}

impl CosineEmbeddingLoss {
    fn compute(&self, a: &Tensor, b: &Tensor, target: &Tensor) -> Result<Tensor> {
        let target = labels(a, b, target)?;
        let hinge = formula!(OP, |ab, aa, bb, target, margin| {
            let cosine = ab / ((aa + 1e-12).sqrt() * (bb + 1e-12).sqrt());
            target.eq(1.0).select(1.0 - cosine, target.eq(-1.0).select(at_least(cosine - margin, 0.0), 0.0))
        });
        let [ab, aa, bb] = [a.try_mul(b)?, a.square(), b.square()].map(|products| products.sum_axis(-1));
        self.reduction.reduce_formula(hinge, &[&ab, &aa, &bb, &target], &[&self.margin])
    }
}

loss! {
    /// `max(0, margin + d(anchor, positive) - d(anchor, negative))`, where `d` is the distance.
    ///
    /// See Balntas et al., "Learning local feature descriptors with triplets and shallow convolutional neural networks"
    /// (2016).
    fn triplet_margin_loss(anchor, positive, negative);
    struct TripletMarginLoss {
        /// How much farther the negative should be.
        margin: f64 = 1.0 where margin > 0.0, "above 0";
        /// The order of the norm that measures distances.
        p: f64 = 2.0 where !p.is_nan(), "a number";
        /// What is added to each difference.
        eps: f64 = 1e-6 where eps.is_finite(), "finite";
        /// Whether the negative's distance from the positive counts instead, where that is the smaller.
        swap: bool = false;
    }
}

impl TripletMarginLoss {
    fn compute(&self, anchor: &Tensor, positive: &Tensor, negative: &Tensor) -> Result<Tensor> {
        same_rank(&[anchor, positive, negative])?;
        require_floats(&[anchor, positive, negative])?;
        let between = |a, b| distance(a, b, self.p, self.eps);
        let (near, mut far) = (between(anchor, positive)?, between(anchor, negative)?);
        if self.swap {
            far = far.minimum(between(positive, negative)?);
        }
        let hinge = formula!(OP, |near, far, margin| at_least(margin + near - far, 0.0));
        self.reduction.reduce_formula(hinge, &[&near, &far], &[&self.margin])
    }
}

loss! {
    /// `d² / 2` where `similar` is 1 or true, and `max(0, margin - d)² / 2` where it is 0. `d` is the Euclidean
    /// distance.
    ///
    /// See Hadsell, Chopra and LeCun, "Dimensionality Reduction by Learning an Invariant Mapping" (2006).
    fn contrastive_loss(a, b, similar);
    struct ContrastiveLoss {
        /// The distance from which unrelated pairs cost nothing.
        margin: f64 = 1.0 where margin > 0.0, "above 0";
    }
}

impl ContrastiveLoss {
    fn compute(&self, a: &Tensor, b: &Tensor, similar: &Tensor) -> Result<Tensor> {
        let similar = labels(a, b, similar)?;
        similar.check_values(OP, &similar.ge(0).logical_and(similar.le(1)), "labels must be from 0 to 1")?;
        let pair_loss = formula!(OP, |d, similar, margin| {
            let shortfall = (margin - d).relu();
            (similar * d * d + (1.0 - similar) * shortfall * shortfall) * 0.5
        });
        self.reduction.reduce_formula(pair_loss, &[&distance(a, b, 2.0, 0.0)?, &similar], &[&self.margin])
    }
}

loss! {
    /// The cross-entropy of picking key `i` for query `i` by cosine similarity, with the other keys as negatives.
    ///
    /// Both are `[count, width]`. Keys beyond the number of queries are further negatives.
    ///
    /// See van den Oord, Li and Vinyals, "Representation Learning with Contrastive Predictive Coding" (2018).
    fn info_nce_loss(queries, keys);
    struct InfoNceLoss {
        /// What the similarities are divided by.
        temperature: f64 = 0.07 where temperature > 0.0, "above 0";
    }
}

impl InfoNceLoss {
    fn compute(&self, queries: &Tensor, keys: &Tensor) -> Result<Tensor> {
        require_floats(&[queries, keys])?;
        let (q, k) = (queries.shape(), keys.shape());
        let fits = q.len() == 2 && k.len() == 2 && q[0] <= k[0] && q[1] == k[1];
        require!(fits, OP, "keys of shape {k:?} do not hold a match for each query of shape {q:?}");
        let logits = (queries.normalize(1) / self.temperature).try_matmul(&keys.normalize(1).t())?;
        let matches = Tensor::arange(q[0]).try_to(queries.device())?;
        CrossEntropyLoss::new().reduction(self.reduction).try_forward(&logits, &matches)
    }
}

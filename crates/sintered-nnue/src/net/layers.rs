//! The first layer, with its factoriser, and the dense layers after it.

use sintered::prelude::*;

use crate::PositionBatch;

/// Normal, with a deviation of `√(2 / inputs)` (He, Zhang, Ren and Sun, 2015, "Delving deep into rectifiers").
fn weights(inputs: usize, shape: [usize; 2]) -> Param {
    Init::normal(0.0, (2.0 / inputs.max(1) as f64).sqrt()).param(shape)
}

fn zeros<const N: usize>(shape: [usize; N]) -> Param {
    Init::constant(0.0).param(shape)
}

/// A [`Linear`] that starts as bullet's layers do: with normal weights of deviation `√(2 / inputs)`, and a bias of
/// zeros.
pub fn dense(inputs: usize, outputs: usize) -> Linear {
    Linear::new(inputs, outputs).with_weight(weights(inputs, [outputs, inputs])).with_bias(zeros([outputs]))
}

/// The layer from sparse features to an accumulator. It starts as [`dense`] does.
///
/// A *factoriser* is a smaller table whose rows are shared by related features, such as one piece on one square under
/// every king bucket. It lets rare features learn from common ones. It starts at zero, and is
/// [folded in](crate::export::Saved::fold_factoriser) on export, so it costs an engine nothing.
#[derive(Debug, Module)]
pub struct FeatureLayer {
    #[module(flatten)]
    linear: SparseLinear,
    factoriser: Option<Param>,
    /// The factoriser's row for each feature, or one past the last for none. Without it, the rows repeat.
    factors: Option<Buffer>,
}

impl FeatureLayer {
    /// Without a factoriser.
    pub fn new(features: usize, outputs: usize) -> Self {
        let linear = SparseLinear::new(features, outputs).with_bias(zeros([outputs]));
        Self { linear, factoriser: None, factors: None }.initialised_for(features)
    }

    /// Draws the weights as if the layer had this many inputs. With 32, the most that are active in chess, the
    /// accumulators start large enough for a pairwise product.
    #[must_use]
    pub fn initialised_for(self, inputs: usize) -> Self {
        let weight = weights(inputs, self.shape());
        Self { linear: self.linear.with_weight(weight), ..self }
    }

    /// Adds a factoriser of `shared` rows, of which feature `f` uses row `f % shared`. For king buckets it is 768.
    ///
    /// # Panics
    /// Unless `shared` divides the number of features.
    #[must_use]
    #[track_caller]
    pub fn factorised(self, shared: usize) -> Self {
        let [features, outputs] = self.shape();
        assert!(shared > 0 && features % shared == 0, "factorised: {shared} rows do not repeat to make {features}");
        Self { factoriser: Some(zeros([shared, outputs])), factors: None, ..self }
    }

    /// Adds a factoriser of `shared` rows, of which feature `f` uses `row(f)`, if that is `Some`.
    ///
    /// # Panics
    /// If a row is not below `shared`.
    #[must_use]
    #[track_caller]
    pub fn factorised_by(self, shared: usize, row: impl FnMut(usize) -> Option<usize>) -> Self {
        let [features, outputs] = self.shape();
        let rows: Vec<_> = (0..features).map(row).collect();
        if let Some((feature, Some(row))) = rows.iter().enumerate().find(|(_, row)| **row >= Some(shared)) {
            panic!("factorised_by: feature {feature} has row {row}, but the factoriser has {shared}");
        }
        let factors = Tensor::from_vec(rows.iter().map(|row| row.unwrap_or(shared) as i64).collect(), features);
        Self { factoriser: Some(zeros([shared, outputs])), factors: Some(Buffer::unsaved(factors)), ..self }
    }

    /// The accumulator of each row, `[rows, outputs]`.
    #[track_caller]
    pub fn forward(&self, features: &SparseTensor) -> Tensor {
        let [accumulators] = self.accumulate([features]);
        accumulators
    }

    /// The mover's activated accumulator and then the opponent's, joined in one row. `activation` is given both, as
    /// `[rows, 2, outputs]`.
    #[track_caller]
    pub fn forward_both(&self, batch: &PositionBatch, activation: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        // Joined first, the two compile to one lookup and one activation, with no copy between them.
        let joined = Tensor::cat(&self.accumulate([&batch.mover, &batch.opponent]), 1);
        activation(&joined.reshape([joined.size(0), 2, joined.size(1) / 2])).flatten_from(1)
    }

    #[track_caller]
    fn accumulate<const N: usize>(&self, views: [&SparseTensor; N]) -> [Tensor; N] {
        let Some(factoriser) = &self.factoriser else { return views.map(|view| self.linear.forward(view)) };
        let factors = self.factors.as_ref().map(Buffer::tensor);
        let table = with_factoriser(&self.linear.weight().tensor(), &factoriser.tensor(), factors.as_ref());
        let bias = self.linear.bias().expect("the layer is made with a bias").tensor();
        views.map(|view| view.matmul(&table) + &bias)
    }

    fn shape(&self) -> [usize; 2] {
        let shape = self.linear.weight().shape();
        [shape[0], shape[1]]
    }
}

/// The table with each feature's row of the factoriser added.
pub(crate) fn with_factoriser(table: &Tensor, factoriser: &Tensor, factors: Option<&Tensor>) -> Tensor {
    let (shared, width) = (factoriser.size(0), factoriser.size(1));
    match factors {
        None => (table.reshape((-1, shared, width)) + factoriser).reshape(table.shape()),
        Some(rows) => table + Tensor::cat(&[factoriser, &factoriser.new_zeros([1, width])], 0).index_select(0, rows),
    }
}

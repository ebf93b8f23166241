//! The `nnue` workload: two sparse views through one shared layer.

use sintered::prelude::*;

use super::Workload;

/// The features of each position as its mover sees them, and as the opponent does.
pub type Views = [SparseTensor; 2];

#[derive(Module)]
pub struct Nnue {
    table: Param,
    bias: Param,
    out: Linear,
    /// It shares the table and the bias, which the case file names as above.
    #[module(skip)]
    lookup: SparseLinear,
}

impl Nnue {
    pub fn new(features: usize, hidden: usize) -> Self {
        let lookup = SparseLinear::new(features, hidden);
        let (table, bias) = (lookup.weight().clone(), lookup.bias().expect("a new layer has a bias").clone());
        Self { table, bias, out: Linear::new(2 * hidden, 1), lookup }
    }
}

impl Workload<Views> for Nnue {
    fn loss(&self, batch: &Batch<Views>) -> Tensor {
        let [us, them] = batch.inputs.each_ref().map(|view| self.lookup.forward(view));
        let hidden = Tensor::cat(&[&us, &them], 1).squared_clipped_relu();
        mse_loss(&self.out.forward(&hidden).sigmoid(), &batch.targets)
    }
}

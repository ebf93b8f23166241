//! Ops that only the passes make: packed weights, and products that are fused with a map.

use super::{Map, Op, Primitive, SparseMatmulGrad, exactly};
use crate::{DType, Invalid, Spec, ensure};

/// The form in which a back end's kernel wants the second factor of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// Its length as `f32` elements.
    pub len: usize,
    /// Identifies the arrangement. Two products with equal packings can share one packed copy of a factor.
    pub format: u64,
}

/// Rearranges the second factor of a product, its one input, for the back end's kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pack {
    /// The product.
    pub product: Box<Op>,
    /// The product's inputs.
    pub factors: Vec<Spec>,
    /// What the back end said that it makes.
    pub packing: Packing,
}

impl Primitive for Pack {
    fn name(&self) -> &'static str {
        "pack"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [second] = exactly(inputs)?;
        self.product.infer(&self.factors)?;
        ensure!(self.factors.get(1) == Some(second), "{second} is not the second factor of the product");
        Ok(vec![Spec::contiguous(DType::F32, &[self.packing.len])?])
    }
}

/// A matmul, convolution or sparse product that has a packed second factor, an epilogue, or both. An epilogue is a map
/// that runs on each block of the product while that is in cache.
///
/// The inputs are, in order:
///
/// 1. those of the product;
/// 2. the packed second factor, if there is one;
/// 3. those of the epilogue, except its first, which is the product's result.
///
/// The outputs are the epilogue's, if there is one. The kernel accumulates the product in the first, so that must have
/// the product's dtype and layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fused {
    /// The product.
    pub product: Box<Op>,
    /// How many inputs it has.
    pub factors: usize,
    /// Whether the result of a [`Pack`] follows them.
    pub packed: bool,
    /// The map that follows, over the shape of the result.
    pub epilogue: Option<Map>,
}

impl Fused {
    /// How many inputs come before the epilogue's.
    pub fn leading_inputs(&self) -> usize {
        self.factors + usize::from(self.packed)
    }

    /// The specs of the epilogue's inputs, the product's result first.
    pub fn epilogue_inputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        ensure!(self.product.takes_epilogue(), "{} is not a product", self.product.name());
        ensure!(inputs.len() >= self.leading_inputs(), "expected at least {} inputs", self.leading_inputs());
        let mut specs = self.product.infer(&inputs[..self.factors])?;
        specs.extend_from_slice(&inputs[self.leading_inputs()..]);
        Ok(specs)
    }
}

impl Primitive for Fused {
    fn name(&self) -> &'static str {
        self.product.name()
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let specs = self.epilogue_inputs(inputs)?;
        let Some(map) = &self.epilogue else { return exactly::<1>(&specs).map(|result| result.to_vec()) };
        let outputs = map.infer(&specs)?;
        let accumulates = map.folds.first() == Some(&None) && outputs[0] == specs[0];
        ensure!(accumulates, "the epilogue's first output must be like the product's result");
        Ok(outputs)
    }

    fn writes_any_layout(&self, output: usize) -> bool {
        output > 0
    }

    fn may_overwrite(&self, input: usize, output: usize) -> bool {
        let pointwise = input >= self.leading_inputs() && output > 0;
        pointwise && self.epilogue.as_ref().is_some_and(|map| map.may_overwrite(input, output))
    }

    fn can_fail(&self) -> bool {
        self.epilogue.as_ref().is_some_and(Map::can_fail)
    }

    fn flops(&self, inputs: &[Spec], outputs: &[Spec]) -> f64 {
        self.product.flops(&inputs[..self.factors], &outputs[..1])
    }
}

/// A [`SparseMatmulGrad`], together with the map that computes its input `gradient`, which is therefore never stored.
///
/// The inputs are the map's, and then the tensors of the sparse matrix. The outputs are the map's, with the gradient of
/// the table in the place of `gradient`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FusedSparseGrad {
    /// What computes `gradient`.
    pub map: Map,
    /// Which of its outputs that is.
    pub output: usize,
    /// The memory that `gradient` would have: first as the map writes it, and then as the product reads it.
    pub gradient: Box<[Spec; 2]>,
    /// The product, without a sum to add to.
    pub product: SparseMatmulGrad,
}

impl Primitive for FusedSparseGrad {
    fn name(&self) -> &'static str {
        self.product.name()
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let (map_inputs, sparse) = inputs.split_at(self.map.expr.inputs().len().min(inputs.len()));
        let mut outputs = self.map.infer(map_inputs)?;
        let [written, read] = &*self.gradient;
        ensure!(!self.map.can_fail(), "the map must not be able to fail");
        ensure!(self.map.folds.get(self.output) == Some(&None), "the map does not store output {}", self.output);
        let stored = &outputs[self.output];
        let is_written = stored.dtype == written.dtype && stored.shape() == written.shape() && written.is_dense();
        let is_read_whole = read.dtype == written.dtype && read.numel() == written.numel() && read.is_contiguous();
        ensure!(is_written && is_read_whole, "the map does not make the gradient {read}");

        let mut product_inputs = vec![read.clone()];
        product_inputs.extend_from_slice(sparse);
        ensure!(
            product_inputs.len() == self.product.sum_position(),
            "the sparse matrix has the wrong number of tensors"
        );
        outputs[self.output] = self.product.infer(&product_inputs)?.swap_remove(0);
        Ok(outputs)
    }

    fn writes_any_layout(&self, output: usize) -> bool {
        output != self.output
    }
}

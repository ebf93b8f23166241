//! The fully connected layer.

use std::sync::{Arc, OnceLock};

use sintered_core::internal::{InOp, OrPanic};

use super::adapter::AdapterSlot;
use super::weights::{WeightRng, with_shape_checked};
use super::{Layer, QuantizedWeight};
use crate::module::{Copier, Entry, Visitor};
use crate::{Module, Param, Stateful, Tensor};

/// A fully connected (dense) layer, `x·weightᵀ + bias`. It maps `[.., inputs]` to `[.., outputs]`.
///
/// `weight` is `[outputs, inputs]` and `bias` is `[outputs]`. Both start uniform within `±1/√inputs`.
///
/// ```
/// use sintered::prelude::*;
///
/// let first = Linear::new(4, 4);
/// let tied = Linear::new(4, 4).without_bias().with_weight(first.weight().clone());
/// assert_eq!(tied.forward(&Tensor::ones([2, 3, 4])).shape(), [2, 3, 4]);
/// assert_eq!((first, tied).parameters().len(), 2);
/// ```
#[derive(Debug)]
pub struct Linear {
    weight: ReplaceableParam,
    /// If this is set, `forward` uses it, and `weight` is only a lazy `f32` copy for users to read.
    quantized: Option<QuantizedWeight>,
    bias: Option<Param>,
    adapter: AdapterSlot,
}

/// A parameter that can be replaced through `&self`. It is a linked list, since references to the earlier parameters
/// may still be alive.
#[derive(Debug)]
struct ReplaceableParam {
    param: Param,
    successor: OnceLock<Box<Self>>,
}

impl ReplaceableParam {
    fn new(param: Param) -> Self {
        Self { param, successor: OnceLock::new() }
    }

    fn latest(&self) -> &Self {
        self.successor.get().map_or(self, |next| next.latest())
    }
}

impl Linear {
    /// A layer with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Self {
        let rng = WeightRng::reserve();
        Self {
            weight: ReplaceableParam::new(rng.uniform(0, &[outputs, inputs], inputs)),
            quantized: None,
            bias: Some(rng.uniform(1, &[outputs], inputs)),
            adapter: AdapterSlot::new(None),
        }
    }

    /// Leaves the bias out.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Uses `weight`, which may be shared with another layer.
    ///
    /// # Panics
    /// If its shape is not `[outputs, inputs]`.
    #[must_use]
    #[track_caller]
    pub fn with_weight(self, weight: Param) -> Self {
        let weight = with_shape_checked("Linear::with_weight", weight, &self.weight().shape());
        Self { weight: ReplaceableParam::new(weight), quantized: None, ..self }
    }

    /// Unties the weight of a layer that is already part of a model. It uses `weight` from now on, and compiled
    /// functions trace again.
    #[doc(hidden)]
    #[track_caller]
    pub fn untie_weight(&self, weight: Param) {
        let mut next =
            Box::new(ReplaceableParam::new(with_shape_checked("untie_weight", weight, &self.weight().shape())));
        // Replacing the adapter, even by itself, fails the guards of the plans that hold the earlier weight.
        self.adapter.replace("untie_weight", self.adapter());
        // This fails only if another thread has appended a parameter meanwhile.
        while let Err(rejected) = self.weight.latest().successor.set(next) {
            next = rejected;
        }
    }

    /// Uses the quantised `weight`, which is not trained and may be shared with another layer. Inputs must then be
    /// `f32`.
    ///
    /// # Panics
    /// If its shape is not `[outputs, inputs]`.
    #[must_use]
    #[track_caller]
    pub fn with_quantized_weight(self, weight: QuantizedWeight) -> Self {
        let view =
            with_shape_checked("Linear::with_quantized_weight", dequantized_copy(&weight), &self.weight().shape());
        Self { weight: ReplaceableParam::new(view), quantized: Some(weight), ..self }
    }

    /// Uses `bias`, which may be shared with another layer.
    ///
    /// # Panics
    /// If its shape is not `[outputs]`.
    #[must_use]
    #[track_caller]
    pub fn with_bias(self, bias: Param) -> Self {
        Self { bias: Some(with_shape_checked("Linear::with_bias", bias, &self.weight().shape()[..1])), ..self }
    }

    /// The weight, `[outputs, inputs]`. If that is quantized, this is a frozen `f32` copy, made when it is first read,
    /// which `forward` does not use.
    pub fn weight(&self) -> &Param {
        &self.weight.latest().param
    }

    /// The weight, if it is quantized.
    pub fn quantized_weight(&self) -> Option<&QuantizedWeight> {
        self.quantized.as_ref()
    }

    /// The bias, `[outputs]`, if there is one.
    pub fn bias(&self) -> Option<&Param> {
        self.bias.as_ref()
    }

    /// Splits the outputs into `blocks` equal blocks, and computes for each row only the block that its entry of
    /// `buckets` names. `[rows, inputs]` gives `[rows, outputs / blocks]`.
    ///
    /// The result equals [`Tensor::select_block`] of the whole output. NNUE's output buckets work this way.
    ///
    /// # Panics
    /// If a bucket is not in `0..blocks`.
    #[track_caller]
    pub fn forward_block(&self, x: &Tensor, buckets: &Tensor, blocks: usize) -> Tensor {
        let bias = self.bias.as_ref().map(Param::tensor);
        let y = x.try_block_linear(&self.weight().tensor(), bias.as_ref(), buckets, blocks);
        let y = y.in_op("forward_block").or_panic();
        match self.adapter() {
            Some(adapter) => y + adapter.forward(x).select_block(buckets, blocks),
            None => y,
        }
    }

    /// Attaches an adapter: from now on, the layer's output is its own plus that of `adapter` for the same input.
    ///
    /// It replaces any earlier adapter. Its state is named `adapter.…`, and compiled functions trace again. The example
    /// makes the adapters of Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models" (2021).
    ///
    /// ```
    /// use sintered::prelude::*;
    ///
    /// let model = Sequential::new().then(Linear::new(64, 32)).then(Relu).then(Linear::new(32, 10));
    /// model.freeze();
    /// Linear::for_each_in(&model, |_name, layer| {
    ///     let (outputs, inputs) = (layer.weight().shape()[0], layer.weight().shape()[1]);
    ///     let up = Linear::new(2, outputs).without_bias().with_weight(Init::constant(0.0).param([outputs, 2]));
    ///     layer.set_adapter(Sequential::new().then(Linear::new(inputs, 2).without_bias()).then(up));
    /// });
    /// assert_eq!(model.parameters().filter(|_, param| !param.is_frozen()).numel(), 276);
    /// ```
    #[track_caller]
    pub fn set_adapter(&self, adapter: impl Layer) {
        self.adapter.replace("set_adapter", Some(Arc::new(adapter)));
    }

    /// Removes the adapter, and returns it if there was one.
    #[track_caller]
    pub fn take_adapter(&self) -> Option<Arc<dyn Layer>> {
        self.adapter.replace("take_adapter", None)
    }

    /// The adapter, if there is one.
    pub fn adapter(&self) -> Option<Arc<dyn Layer>> {
        self.adapter.get()
    }

    /// Calls `action` with every `Linear` in `model` and its name, however deeply nested or private it is. Layers
    /// inside adapters are left out. A shared layer is visited once for each of its names.
    pub fn for_each_in(model: &(impl Stateful + ?Sized), mut action: impl FnMut(&str, &Self)) {
        // A layer is visited just before its adapter, so only the latest layer's adapter has to be skipped.
        let mut adapter_prefix: Option<String> = None;
        Visitor::walk(model, |name, entry| {
            let Entry::Layer(layer) = entry else { return };
            let Some(linear) = layer.downcast_ref() else { return };
            let is_in_adapter = adapter_prefix.as_ref().is_some_and(|prefix| name.starts_with(prefix));
            if !is_in_adapter {
                adapter_prefix = Some(if name.is_empty() { "adapter".to_owned() } else { format!("{name}.adapter") });
                action(name, linear);
            }
        });
    }
}

fn dequantized_copy(weight: &QuantizedWeight) -> Param {
    let source = weight.clone();
    let copy = Param::lazy(weight.shape(), move || source.dequantize());
    copy.freeze();
    copy
}

impl Layer for Linear {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let bias = self.bias.as_ref().map(Param::tensor);
        let y = match &self.quantized {
            Some(weight) => weight.linear(x, bias.as_ref()),
            None => x.linear(&self.weight().tensor(), bias.as_ref()),
        };
        match self.adapter() {
            Some(adapter) => y + adapter.forward(x),
            None => y,
        }
    }
}

impl Module for Linear {}

impl Stateful for Linear {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        visitor.meet(Entry::Layer(self));
        match &self.quantized {
            Some(weight) => visitor.child("weight", weight),
            None => visitor.child("weight", self.weight()),
        }
        visitor.child("bias", &self.bias);
        visitor.child("adapter", &self.adapter);
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        let quantized = self.quantized.copy_state(copier);
        let weight = ReplaceableParam::new(
            quantized.as_ref().map_or_else(|| self.weight().copy_state(copier), dequantized_copy),
        );
        Self { weight, quantized, bias: self.bias.copy_state(copier), adapter: self.adapter.copy_state(copier) }
    }
}

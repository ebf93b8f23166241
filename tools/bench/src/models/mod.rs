//! The twins of the models in `peers/models`, written as a user would write them.

mod basic;
mod dlrm;
mod gnn;
mod mobilenet;
mod moe;
mod nnue;
mod pinn;
mod transformers;
mod unet;

use serde_json::Value;
use sintered::prelude::*;

use self::basic::{CharLstm, Cnn, Dense, ResNet};
use self::dlrm::Dlrm;
use self::gnn::{Aggregation, Gnn};
use self::mobilenet::MobileNet;
use self::moe::Moe;
pub use self::nnue::{Nnue, Views};
use self::pinn::Pinn;
use self::transformers::{Gpt, Text, Vit};
use self::unet::UNet;
use crate::Result;

/// A model with its loss.
pub trait Workload<I = Tensor>: Module {
    fn loss(&self, batch: &Batch<I>) -> Tensor;
}

pub type Pair = [Tensor; 2];

/// A model with any sort of input.
pub enum Model {
    Dense(Box<dyn Workload>),
    /// With the name that a case gives to its second input.
    Pair(Box<dyn Workload<Pair>>, &'static str),
    Sparse(Box<dyn Workload<Views>>),
}

/// A JSON object of a workload's sizes.
pub struct Sizes(pub Value);

impl Sizes {
    pub fn get(&self, key: &str) -> Result<usize> {
        Ok(self.0[key].as_u64().ok_or_else(|| format!("it lacks the size `{key}`"))? as usize)
    }
}

pub fn build(name: &str, sizes: &Sizes) -> Result<Model> {
    fn dense(model: impl Workload + 'static) -> Model {
        Model::Dense(Box::new(model))
    }
    fn pair(second: &'static str, model: impl Workload<Pair> + 'static) -> Model {
        Model::Pair(Box::new(model), second)
    }
    let size = |key: &str| sizes.get(key);
    let gnn = |aggregation| Result::Ok(pair("edges", Gnn::new(aggregation, size("width")?, size("layers")?)));
    Ok(match name {
        "tiny" => dense(Dense::tiny(size("inputs")?, size("hidden")?, size("outputs")?)),
        "mlp" => dense(Dense::mlp(size("inputs")?, size("hidden")?, size("outputs")?)),
        "cnn" => dense(Cnn::new(size("side")?, size("width")?, size("hidden")?)),
        "resnet" => dense(ResNet::new(size("width")?)),
        "gpt" => dense(Gpt::new(size("vocab")?, size("context")?, size("width")?, size("heads")?, size("layers")?)),
        "lstm" => dense(CharLstm::new(size("vocab")?, size("width")?, size("hidden")?, size("layers")?)),
        "nnue" => Model::Sparse(Box::new(Nnue::new(size("features")?, size("hidden")?))),
        "unet" => pair("t", UNet::new(size("width")?)),
        "mobilenet" => dense(MobileNet::new(size("classes")?)),
        "vit" => dense(Vit::new(size("side")?, size("patch")?, size("width")?, size("heads")?, size("layers")?)),
        "moe" => dense(Moe::new(sizes)?),
        "gnn-mean" => gnn(Aggregation::Mean)?,
        "gnn-max" => gnn(Aggregation::Max)?,
        "gnn-attention" => gnn(Aggregation::Attention)?,
        "dlrm" => pair("ids", Dlrm::new(size("tables")?, size("rows")?, size("width")?, size("hidden")?)),
        "pinn" | "pinn-f64" => pair("boundary", Pinn::new(size("hidden")?, size("layers")?)),
        "text" => dense(Text::new(size("vocab")?, size("longest")?, size("width")?, size("heads")?, size("layers")?)),
        _ => return Err(format!("the workload `{name}` is not one of those in peers/workloads.py").into()),
    })
}

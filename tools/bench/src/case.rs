//! Case files: a workload's name, sizes and optimiser as metadata, its weights as `param.*` and its batch as `input.*`.
//! Any further batches are `input1.*`, `input2.*` and so on.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use sintered::io::TensorFile;
use sintered::module::Parameters;
use sintered::prelude::*;

use crate::Result;
use crate::models::{self, Model, Pair, Sizes, Views, Workload};

/// A workload that is ready to train.
pub struct Case<I> {
    pub model: Box<dyn Workload<I>>,
    pub optimizer: Box<dyn Optimizer>,
    /// There is at least one. Steps take them in turn.
    pub batches: Vec<Batch<I>>,
}

/// A case with any sort of input.
pub enum AnyCase {
    Dense(Case<Tensor>),
    Pair(Case<Pair>),
    Sparse(Case<Views>),
}

/// Gives a tensor of one batch by its name.
type Input<'a> = &'a dyn Fn(&str) -> Result<Tensor>;

impl AnyCase {
    pub fn read(path: &Path) -> Result<Self> {
        let TensorFile { tensors, metadata, .. } = TensorFile::read(path)?;
        Self::new(&tensors, &metadata).map_err(|cause| format!("{}: {cause}", path.display()).into())
    }

    fn new(tensors: &BTreeMap<String, Tensor>, metadata: &BTreeMap<String, String>) -> Result<Self> {
        let text = |key: &str| metadata.get(key).ok_or_else(|| format!("it is not a case: its metadata lacks `{key}`"));
        let (name, sizes) = (text("workload")?, Sizes(serde_json::from_str(text("sizes")?)?));
        let spec = serde_json::from_str(text("optimizer")?)?;
        match models::build(name, &sizes)? {
            Model::Dense(model) => Case::new(model, tensors, &spec, |input| input("x")).map(Self::Dense),
            Model::Pair(model, second) => {
                Case::new(model, tensors, &spec, |input| Ok([input("x")?, input(second)?])).map(Self::Pair)
            }
            Model::Sparse(model) => {
                let features = sizes.get("features")?;
                let view = |ids: Tensor| SparseTensor::from_padded(ids.try_to_vec::<i32>()?, ids.size(-1), features);
                let views = |input: Input<'_>| Ok([view(input("us")?)?, view(input("them")?)?]);
                Case::new(model, tensors, &spec, views).map(Self::Sparse)
            }
        }
    }
}

impl<I: Tensors> Case<I> {
    fn new(
        model: Box<dyn Workload<I>>,
        tensors: &BTreeMap<String, Tensor>,
        spec: &Value,
        read_inputs: impl Fn(Input<'_>) -> Result<I>,
    ) -> Result<Self> {
        let read_batch = |prefix: String| -> Result<Batch<I>> {
            let input = |name: &str| {
                let name = format!("{prefix}.{name}");
                tensors.get(&name).cloned().ok_or_else(|| format!("it lacks the tensor `{name}`").into())
            };
            Ok(Batch { inputs: read_inputs(&input)?, targets: input("y")? })
        };
        let numbered = (1..).map(|index| format!("input{index}"));
        let further = numbered.take_while(|prefix| tensors.contains_key(&format!("{prefix}.y")));
        let batches = ["input".to_owned()].into_iter().chain(further).map(read_batch).collect::<Result<Vec<_>>>()?;

        if batches[0].targets.dtype() == DType::F64 {
            model.cast(DType::F64);
        }
        let weight = |(name, value): (&String, &Tensor)| Some((name.strip_prefix("param.")?.to_owned(), value.clone()));
        model.load_state_dict(tensors.iter().filter_map(weight).collect())?;
        Ok(Self { optimizer: optimizer(model.parameters(), spec)?, model, batches })
    }

    pub fn into_device(self, device: Device) -> Result<Self> {
        self.model.to_device(device)?;
        let batches = self.batches.into_iter().map(|batch| batch.into_device(device));
        Ok(Self { batches: batches.collect::<sintered::Result<_>>()?, ..self })
    }

    /// Trains on one batch, and gives its loss.
    pub fn step(&self, batch: &Batch<I>, precision: Precision) -> Tensor {
        let loss = with_precision(precision, || self.model.loss(batch));
        self.optimizer.zero_grad();
        loss.backward();
        self.optimizer.step();
        loss
    }
}

fn optimizer(params: Parameters, spec: &Value) -> Result<Box<dyn Optimizer>> {
    let lr = spec["lr"].as_f64().ok_or("its optimiser lacks `lr`")?;
    let setting = |key: &str, default: f64| spec[key].as_f64().unwrap_or(default);
    let decay = |default| setting("weight_decay", default);
    Ok(match spec["name"].as_str() {
        Some("SGD") => Box::new(Sgd::new(params, lr).momentum(setting("momentum", 0.0)).weight_decay(decay(0.0))),
        Some("Adam") => Box::new(Adam::new(params, lr).weight_decay(decay(0.0))),
        Some("AdamW") => Box::new(AdamW::new(params, lr).weight_decay(decay(0.01))),
        _ => return Err(format!("the optimiser {} is not one of SGD, Adam and AdamW", spec["name"]).into()),
    })
}

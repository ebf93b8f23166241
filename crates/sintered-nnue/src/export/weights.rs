//! A module's parameters under bullet's names, and in bullet's order of elements.

use std::collections::{BTreeMap, HashSet};

use sintered::prelude::*;
use sintered::{Error, Result};

use crate::error::ensure;
use crate::net::with_factoriser;

/// A parameter under bullet's name, and how to get between its form and bullet's.
pub(crate) struct BulletParam {
    /// Such as `l1w`.
    pub name: String,
    /// Such as `l1.weight`.
    pub path: String,
    pub param: Param,
    transposed: bool,
}

/// The parameters, in the order of their names.
pub(crate) fn bullet_params(module: &(impl Module + ?Sized)) -> Vec<BulletParam> {
    let mut transposed = HashSet::new();
    Linear::for_each_in(module, |_, layer| _ = transposed.insert(layer.weight().id()));
    let describe = |(path, param): (String, Param)| {
        let (layer, part) = path.rsplit_once('.').unwrap_or(("", &path));
        let short = matches!(part, "weight" | "bias" | "factoriser").then(|| format!("{layer}{}", &part[..1]));
        BulletParam {
            name: short.unwrap_or_else(|| path.clone()),
            transposed: transposed.contains(&param.id()),
            path,
            param,
        }
    };
    let mut all: Vec<_> = module.parameters().into_iter().map(describe).collect();
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
}

impl BulletParam {
    pub fn len(&self) -> usize {
        self.param.shape().iter().product()
    }

    /// The parameter, or a moment of it, as bullet has it.
    pub fn to_bullet_form(&self, value: &Tensor) -> Tensor {
        let value = value.detach().to(Device::cpu()).cast(DType::F32);
        if self.transposed { value.t() } else { value }
    }

    /// The inverse: a tensor for the parameter, from as many values in bullet's order.
    pub fn to_own_form(&self, values: &[f32]) -> Result<Tensor> {
        let shape = self.param.shape();
        let value = match self.transposed {
            true => Tensor::try_from_slice(values, [shape[1], shape[0]])?.t(),
            false => Tensor::try_from_slice(values, &shape[..])?,
        };
        value.cast(self.param.dtype()).try_to(self.param.device())
    }
}

/// A network's weights at one moment, as `f32` on the CPU, by [bullet's names](super).
#[derive(Clone, Debug)]
pub struct Weights {
    tensors: BTreeMap<String, Tensor>,
    /// For a factoriser whose rows do not simply repeat, the row of each feature.
    factors: BTreeMap<String, Tensor>,
}

impl Weights {
    /// The present weights of a module.
    pub fn of(module: &(impl Module + ?Sized)) -> Self {
        let tensors = bullet_params(module)
            .into_iter()
            .map(|named| (named.name.clone(), named.to_bullet_form(&named.param.tensor())));
        let mut factors = BTreeMap::new();
        for (path, buffer) in module.named_buffers() {
            if let Some(layer) = path.strip_suffix("factors") {
                factors.insert(format!("{}f", layer.trim_end_matches('.')), buffer.tensor().to(Device::cpu()));
            }
        }
        Self { tensors: tensors.collect(), factors }
    }

    /// The tensor of this name.
    ///
    /// # Errors
    /// If there is none. The error lists those that there are.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| unknown_tensor(name, self.names()))
    }

    /// The names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The name of the factoriser that goes with this weight, if it has one.
    pub(super) fn factoriser_of(&self, name: &str) -> Option<String> {
        Some(format!("{}f", name.strip_suffix('w')?)).filter(|factoriser| self.tensors.contains_key(factoriser))
    }

    /// `value`, which stands for the weight `name`, with that weight's factoriser added.
    pub(super) fn folded(&self, name: &str, value: &Tensor) -> Result<Tensor> {
        let factoriser = self.factoriser_of(name).ok_or_else(|| Error::other("it has no factoriser to fold in"))?;
        ensure!(value.shape() == self.get(name)?.shape(), "fold its factoriser in before changing its shape");
        Ok(with_factoriser(value, self.get(&factoriser)?, self.factors.get(&factoriser)))
    }
}

pub(crate) fn unknown_tensor<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    Error::other(format!("the network has no tensor `{name}`; it has {}", known.collect::<Vec<_>>().join(", ")))
}

//! The family of chess networks that the command trains, and that the reference inference knows.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use sintered::Result;
use sintered::module::{Copier, Entry, Visitor};
use sintered::prelude::*;

use super::{FeatureLayer, Network, dense};
use crate::chess::{KingBuckets, MaterialBuckets};
use crate::error::ensure;
use crate::{Encoder, PositionBatch, Target};

const MAX_WIDTH: usize = 16_384;
const MAX_LAYERS: usize = 8;
const MAX_WEIGHTS: usize = 1 << 30;

/// What is applied to the accumulators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Activation {
    /// `clamp(x, 0, 1)`. Later layers use it too.
    Crelu,
    /// `clamp(x, 0, 1)²`. Later layers use it too.
    Screlu,
    /// The two halves of `clamp(x, 0, 1)` multiplied. Later layers use `Screlu`.
    Pairwise,
}

/// The shape of a [`ChessNetwork`]. The default is `(768 -> 128)x2 -> 1`. In TOML, its fields are the keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Architecture {
    /// The width of an accumulator, up to 16,384.
    pub hidden: usize,
    /// What is applied to it.
    #[serde(deserialize_with = "crate::any_case")]
    pub activation: Activation,
    /// 2 for the mover's accumulator and the opponent's, or 1 for the mover's alone.
    pub perspectives: usize,
    /// The table of [`KingBuckets`]: 32 entries if mirrored, and otherwise 64. Empty for one bucket.
    pub king_buckets: Vec<usize>,
    /// Whether a side whose king is on files e to h sees the board mirrored.
    pub mirrored: bool,
    /// Whether the king buckets share a factoriser.
    pub factoriser: bool,
    /// How many [`MaterialBuckets`] choose among copies of the later layers.
    pub output_buckets: usize,
    /// The widths of the layers between the accumulators and the output; up to 8.
    pub layers: Vec<usize>,
    /// The centipawns that one unit of the output stands for.
    pub scale: u16,
    /// Draws the first layer [as if it had this many inputs](FeatureLayer::initialised_for). By default that is the
    /// number of features or, with the pairwise activation, 32.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init_inputs: Option<usize>,
}

impl Default for Architecture {
    fn default() -> Self {
        Self {
            hidden: 128,
            activation: Activation::Screlu,
            perspectives: 2,
            king_buckets: Vec::new(),
            mirrored: false,
            factoriser: false,
            output_buckets: 1,
            layers: Vec::new(),
            scale: 400,
            init_inputs: None,
        }
    }
}

impl Architecture {
    /// Says what is wrong with it, if anything.
    pub fn check(&self) -> Result<()> {
        let Self { hidden, perspectives, layers, .. } = self;
        for width in [hidden].into_iter().chain(layers) {
            ensure!(
                (1..=MAX_WIDTH).contains(width),
                "`hidden` and `layers` must be from 1 to {MAX_WIDTH}, not {width}"
            );
        }
        ensure!(
            layers.len() <= MAX_LAYERS,
            "`layers` has {} entries, but at most {MAX_LAYERS} are allowed",
            layers.len()
        );
        ensure!(matches!(perspectives, 1 | 2), "`perspectives` must be 1 or 2, not {perspectives}");
        let can_be_paired = self.activation != Activation::Pairwise || hidden.is_multiple_of(2);
        ensure!(can_be_paired, "the pairwise activation needs an even `hidden`, not {hidden}");
        ensure!(self.scale > 0 && self.init_inputs != Some(0), "`scale` and `init_inputs` must be above 0");
        MaterialBuckets::new(self.output_buckets)?;
        let buckets = self.inputs()?.count();
        ensure!(buckets > 1 || !self.factoriser, "a factoriser needs at least two `king_buckets` to share it");
        let later = self.dense_shapes().map(|[inputs, outputs]| inputs as u64 * (outputs * self.output_buckets) as u64);
        let weights = (768 * buckets * hidden) as u64 + later.sum::<u64>();
        ensure!(
            weights <= MAX_WEIGHTS as u64,
            "the network would have {weights} weights, above the limit of {MAX_WEIGHTS}"
        );
        Ok(())
    }

    /// Says where it differs from the architecture that some weights were `trained` as. Another activation or table of
    /// buckets would fit their shapes, and would give nonsense. `init_inputs` does not count.
    pub fn check_trained_as(&self, trained: &Self) -> Result<()> {
        let [was, is] = [trained, self].map(|network| serde_json::json!(Self { init_inputs: None, ..network.clone() }));
        let shown = |value: &serde_json::Value| value.to_string().replace('"', "");
        let changed = was.as_object().into_iter().flatten().filter(|&(key, was)| *was != is[key]);
        let describe = |(key, was)| format!("network.{key} = {}, but the config has {}", shown(was), shown(&is[key]));
        let differences: Vec<_> = changed.map(describe).collect();
        ensure!(differences.is_empty(), "it was trained with {}", differences.join("; and with "));
        Ok(())
    }

    /// As [`check_trained_as`](Self::check_trained_as), but `scale` may differ, as it can between stages of training.
    pub fn check_can_load(&self, trained: &Self) -> Result<()> {
        self.check_trained_as(&Self { scale: self.scale, ..trained.clone() })
    }

    /// That of `module`, if it is a [`ChessNetwork`].
    pub(crate) fn of(module: &(impl Module + ?Sized)) -> Option<Self> {
        let mut found = None;
        Visitor::walk(module, |name, entry| {
            if let ("", Entry::Layer(layer)) = (name, entry) {
                found = found.take().or_else(|| layer.downcast_ref().cloned());
            }
        });
        found
    }

    /// Its features. It fails if the table of king buckets is wrong.
    pub fn inputs(&self) -> Result<KingBuckets> {
        let one = vec![0; if self.mirrored { 32 } else { 64 }];
        let table = if self.king_buckets.is_empty() { &one } else { &self.king_buckets };
        if self.mirrored { KingBuckets::mirrored(table) } else { KingBuckets::new(table) }
    }

    /// What makes its batches. It fails if the buckets are wrong.
    pub fn encoder(&self) -> Result<Encoder<KingBuckets>> {
        let encoder = Encoder::new(self.inputs()?).target(Target::Sigmoid { scale: self.scale.into() });
        Ok(if self.output_buckets == 1 { encoder } else { encoder.buckets(MaterialBuckets::new(self.output_buckets)?) })
    }

    /// A network with weights drawn from this thread's generator. It fails as [`check`](Self::check) does.
    pub fn build(&self) -> Result<ChessNetwork> {
        self.check()?;
        let features = 768 * self.inputs()?.count();
        let inputs = self.init_inputs.unwrap_or(if self.activation == Activation::Pairwise { 32 } else { features });
        let l0 = FeatureLayer::new(features, self.hidden).initialised_for(inputs);
        let layer = |(i, [inputs, outputs]): (usize, [usize; 2])| {
            (format!("l{i}"), dense(inputs, outputs * self.output_buckets))
        };
        Ok(ChessNetwork {
            l0: if self.factoriser { l0.factorised(768) } else { l0 },
            later: (1..).zip(self.dense_shapes()).map(layer).collect(),
            architecture: VisibleArchitecture(self.clone()),
        })
    }

    /// The inputs and the outputs of one bucket of `l1`, `l2` and so on.
    pub(crate) fn dense_shapes(&self) -> impl Iterator<Item = [usize; 2]> {
        let joined =
            self.perspectives * if self.activation == Activation::Pairwise { self.hidden / 2 } else { self.hidden };
        let inputs = [joined].into_iter().chain(self.layers.iter().copied());
        inputs.zip(self.layers.iter().copied().chain([1])).map(Into::into)
    }
}

/// As in `(768x4hm -> 256)x2 -> (16 -> 1)x8`, where `hm` marks mirroring.
impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let times = |count: usize| if count > 1 { format!("x{count}") } else { String::new() };
        let buckets = times(self.king_buckets.iter().max().map_or(1, |last| last.saturating_add(1)));
        let first = format!("768{buckets}{} -> {}", if self.mirrored { "hm" } else { "" }, self.hidden);
        let later = self.layers.iter().map(|width| format!("{width} -> ")).collect::<String>() + "1";
        let repeated = |part: String, count: usize| {
            let needs_brackets = count > 1 && part.len() > 1;
            if needs_brackets { format!("({part}){}", times(count)) } else { part + &times(count) }
        };
        write!(f, "{} -> {}", repeated(first, self.perspectives), repeated(later, self.output_buckets))
    }
}

/// The network that an [`Architecture`] builds. Its layers are `l0`, `l1` and so on.
#[derive(Debug, Module)]
pub struct ChessNetwork {
    l0: FeatureLayer,
    #[module(flatten)]
    later: BTreeMap<String, Linear>,
    #[module(flatten)]
    architecture: VisibleArchitecture,
}

/// Shows a network's architecture to whatever walks over its state. That is how code that takes any module finds it.
#[derive(Debug)]
struct VisibleArchitecture(Architecture);

impl Stateful for VisibleArchitecture {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        visitor.meet(Entry::Layer(&self.0));
    }

    fn copy_state(&self, _: &mut Copier) -> Self {
        Self(self.0.clone())
    }
}

impl Network for ChessNetwork {
    fn forward(&self, batch: &PositionBatch) -> Tensor {
        let Architecture { activation, perspectives, output_buckets, .. } = self.architecture.0;
        let activate_later =
            if activation == Activation::Crelu { Tensor::clipped_relu } else { Tensor::squared_clipped_relu };
        let activate_accumulators = |x: &Tensor| match activation {
            Activation::Pairwise => x.clipped_relu().pairwise_product(),
            Activation::Crelu | Activation::Screlu => activate_later(x),
        };
        let mut x = match perspectives {
            2 => self.l0.forward_both(batch, activate_accumulators),
            _ => activate_accumulators(&self.l0.forward(&batch.mover)),
        };
        for (i, layer) in self.later.values().enumerate() {
            let input = if i == 0 { x } else { activate_later(&x) };
            x = match output_buckets {
                1 => layer.forward(&input),
                _ => layer.forward_block(&input, &batch.buckets, output_buckets),
            };
        }
        x
    }
}

//! A ResNet's architecture and labels, as the config of `timm` or of `transformers` describes them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::Value;
use sintered::Result;

use super::preprocessing::{Preprocessing, read_preprocessor};
use crate::config::{CLASSES, Config, numbered_labels};
use crate::keys;
use crate::source::ModelFiles;

const CHANNELS: RangeInclusive<usize> = 1..=8192;
const BLOCKS: RangeInclusive<usize> = 1..=64;

/// The first WordNet lemma of each class of ImageNet-1k, from the list that `timm` ships under Apache-2.0.
const IMAGENET: &str = include_str!("imagenet.txt");

/// One of `timm`'s architectures.
#[derive(Clone, Copy)]
struct Family {
    /// The number of residual blocks in each stage.
    blocks: [usize; 4],
    /// The width here is that of one group in the first stage. `None` for basic blocks.
    bottleneck: Option<Bottleneck>,
}

const fn basic(blocks: [usize; 4]) -> Family {
    Family { blocks, bottleneck: None }
}

const fn with_bottleneck(blocks: [usize; 4], groups: usize, width: usize) -> Family {
    Family { blocks, bottleneck: Some(Bottleneck { width, groups }) }
}

const FAMILIES: [(&str, Family); 12] = [
    ("resnet18", basic([2, 2, 2, 2])),
    ("resnet34", basic([3, 4, 6, 3])),
    ("resnet26", with_bottleneck([2, 2, 2, 2], 1, 64)),
    ("resnet50", with_bottleneck([3, 4, 6, 3], 1, 64)),
    ("resnet101", with_bottleneck([3, 4, 23, 3], 1, 64)),
    ("resnet152", with_bottleneck([3, 8, 36, 3], 1, 64)),
    ("wide_resnet50_2", with_bottleneck([3, 4, 6, 3], 1, 128)),
    ("wide_resnet101_2", with_bottleneck([3, 4, 23, 3], 1, 128)),
    ("resnext50_32x4d", with_bottleneck([3, 4, 6, 3], 32, 4)),
    ("resnext101_32x4d", with_bottleneck([3, 4, 23, 3], 32, 4)),
    ("resnext101_32x8d", with_bottleneck([3, 4, 23, 3], 32, 8)),
    ("resnext101_64x4d", with_bottleneck([3, 4, 23, 3], 64, 4)),
];

/// The 3×3 convolution in the middle of a bottleneck block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bottleneck {
    pub width: usize,
    pub groups: usize,
}

#[derive(Clone, Debug)]
pub(super) struct ResNetStage {
    pub blocks: usize,
    pub outputs: usize,
    pub bottleneck: Option<Bottleneck>,
}

/// The library whose files a model was loaded from. It is saved for the same library.
#[derive(Clone, Debug)]
pub(super) enum SourceLibrary {
    Timm,
    /// With the file that says how to prepare pictures.
    Transformers(Config),
}

#[derive(Clone, Debug)]
pub(super) struct ResNetConfig {
    pub channels: usize,
    pub stem: usize,
    pub stages: Vec<ResNetStage>,
    pub labels: Vec<String>,
    pub preprocessing: Preprocessing,
    pub library: SourceLibrary,
    config: Config,
}

/// A number for each of the four stages.
fn per_stage(config: &Config, key: &str, default: [usize; 4], range: RangeInclusive<usize>) -> Result<[usize; 4]> {
    let values = config.get(key)?.unwrap_or(default);
    if values.iter().all(|value| range.contains(value)) {
        return Ok(values);
    }
    Err(config.error(key, format!("but each must be from {} to {}", range.start(), range.end())))
}

/// Older versions of `timm` saved the keys of `pretrained_cfg` at the top. This moves them into that section.
fn with_pretrained_cfg(config: Config) -> Config {
    const OUTER: [&str; 6] = ["architecture", "dtype", "global_pool", "model_args", "num_features", "torch_dtype"];
    if config.value("pretrained_cfg").is_some() {
        return config;
    }
    let labels = config.value("labels").or(config.value("label_names"));
    let pretrained_cfg = config.clone().with("label_names", labels).without("labels");
    let pretrained_cfg = pretrained_cfg.retain(|key| !OUTER.contains(&key));
    config.retain(|key| OUTER.contains(&key)).with("pretrained_cfg", pretrained_cfg)
}

/// The names of a `timm` model's classes, which are a list or a map from their numbers.
fn timm_labels(config: &Config, pretrained_cfg: &Config, classes: usize) -> Result<Vec<String>> {
    let holder = if config.value("label_names").is_some() { config } else { pretrained_cfg };
    let labels: Vec<String> = match holder.value("label_names") {
        Some(Value::Object(_)) => {
            let named: BTreeMap<usize, String> = holder.get("label_names")?.unwrap_or_default();
            let name = |(class, numbered)| named.get(&class).cloned().unwrap_or(numbered);
            numbered_labels(classes).into_iter().enumerate().map(name).collect()
        }
        Some(_) => holder.get("label_names")?.unwrap_or_default(),
        None if classes == 1000 => IMAGENET.lines().map(Into::into).collect(),
        None => numbered_labels(classes),
    };
    if labels.len() != classes {
        return Err(holder.error("label_names", format!("but there are {classes} classes")));
    }
    Ok(labels)
}

impl ResNetConfig {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let config = files.config("config.json")?;
        let is_of_transformers = config.value("model_type").is_some_and(|kind| kind == "resnet");
        if config.value("architecture").is_some() && !is_of_transformers {
            Self::of_timm(with_pretrained_cfg(config))
        } else {
            Self::of_transformers(config, files)
        }
    }

    fn of_timm(config: Config) -> Result<Self> {
        let Family { blocks, bottleneck } = config.choice("architecture", None, &FAMILIES)?;

        let (args, pretrained_cfg) = (config.section("model_args")?, config.section("pretrained_cfg")?);
        [&config, &args].iter().try_for_each(|part| part.allow_only("global_pool", "avg"))?;
        config.check_keys(&keys::TIMM)?;
        args.check_keys(&keys::TIMM_ARGS)?;
        pretrained_cfg.check_keys(&keys::TIMM_PRETRAINED)?;
        pretrained_cfg.allow_only("label_offset", 0)?;
        let blocks = per_stage(&args, "layers", blocks, BLOCKS)?;
        let least = bottleneck.map_or(1, |Bottleneck { width, .. }| 64usize.div_ceil(width));
        let planes = per_stage(&args, "channels", [64, 128, 256, 512], least..=CHANNELS.end() / 8)?;
        let stage = |at: usize| ResNetStage {
            blocks: blocks[at],
            outputs: planes[at] * if bottleneck.is_some() { 4 } else { 1 },
            bottleneck: bottleneck
                .map(|Bottleneck { width, groups }| Bottleneck { width: planes[at] * width / 64 * groups, groups }),
        };

        let classes = config.in_range(
            "num_classes",
            pretrained_cfg.in_range("num_classes", 1000, 0..=*CLASSES.end())?,
            CLASSES,
        )?;
        if args.in_range("num_classes", classes, CLASSES)? != classes {
            return Err(args.error("num_classes", format!("but the weights are for {classes} classes")));
        }
        let (labels, preprocessing) =
            (timm_labels(&config, &pretrained_cfg, classes)?, Preprocessing::of_timm(&pretrained_cfg)?);
        let [channels, _, _] = pretrained_cfg.get("input_size")?.unwrap_or([3usize; 3]);
        let channels = args.in_range("in_chans", channels, CHANNELS)?;
        let stages = (0..4).map(stage).collect();
        Ok(Self { channels, stem: 64, stages, labels, preprocessing, library: SourceLibrary::Timm, config })
    }

    fn of_transformers(config: Config, files: &ModelFiles) -> Result<Self> {
        config.check_model_type("resnet")?;
        config.allow_only("hidden_act", "relu")?;
        config.check_keys(&keys::RESNET)?;
        let has_bottleneck =
            config.choice("layer_type", Some("bottleneck"), &[("basic", false), ("bottleneck", true)])?;
        let blocks = per_stage(&config, "depths", [3, 4, 6, 3], BLOCKS)?;
        let outputs = per_stage(&config, "hidden_sizes", [256, 512, 1024, 2048], 4..=*CHANNELS.end())?;
        let stage = |(blocks, outputs)| ResNetStage {
            blocks,
            outputs,
            bottleneck: has_bottleneck.then_some(Bottleneck { width: outputs / 4, groups: 1 }),
        };
        let preprocessor = read_preprocessor(files, &config)?;
        Ok(Self {
            channels: config.in_range("num_channels", 3, CHANNELS)?,
            stem: config.in_range("embedding_size", 64, CHANNELS)?,
            stages: blocks.into_iter().zip(outputs).map(stage).collect(),
            labels: config.labels()?,
            preprocessing: Preprocessing::of_transformers(&preprocessor)?,
            library: SourceLibrary::Transformers(preprocessor),
            config,
        })
    }

    /// The config that it was read from, with the current labels.
    pub fn to_save(&self) -> Config {
        let config = self.config.clone();
        match self.library {
            SourceLibrary::Timm => {
                let mut args = config.value("model_args").cloned();
                if let Some(count) = args.as_mut().and_then(|args| args.get_mut("num_classes")) {
                    *count = self.labels.len().into();
                }
                config.with("model_args", args).with("num_classes", self.labels.len()).with("label_names", &self.labels)
            }
            SourceLibrary::Transformers(_) => {
                config.with("architectures", ["ResNetForImageClassification"]).with_labels(&self.labels)
            }
        }
    }

    /// Takes the labels of a new head, and forgets what the config says about the earlier one.
    pub fn relabel(&mut self, labels: Vec<String>) {
        self.labels = labels;
        let mut pretrained_cfg = self.config.value("pretrained_cfg").cloned();
        if let Some(Value::Object(pretrained_cfg)) = &mut pretrained_cfg {
            pretrained_cfg.retain(|key, _| !["label_descriptions", "label_names"].contains(&key.as_str()));
        }
        let config = self.config.clone().with("pretrained_cfg", pretrained_cfg);
        self.config = config.without("label_descriptions").without("problem_type");
    }
}

impl SourceLibrary {
    /// What the files call one of the model's tensors.
    pub fn file_name(&self, name: &str) -> String {
        match (self, name.rsplit_once('.')) {
            (Self::Transformers(_), Some((layer, tensor))) => format!("{}.{tensor}", name_in_transformers(layer)),
            _ => name.into(),
        }
    }
}

/// What `transformers` calls a convolution, a norm or the head.
pub(super) fn name_in_transformers(layer: &str) -> String {
    let unit = |kind: &str| if kind == "0" || kind.starts_with("conv") { "convolution" } else { "normalization" };
    // `layer2` and `bn2` count from 1.
    let index = |part: &str| part.as_bytes()[part.len() - 1] - b'1';
    let block = |stage, block| format!("resnet.encoder.stages.{}.layers.{block}", index(stage));
    match layer.split('.').collect::<Vec<_>>()[..] {
        ["fc"] => "classifier.1".into(),
        [kind] => format!("resnet.embedder.embedder.{}", unit(kind)),
        [stage, at, kind] => format!("{}.layer.{}.{}", block(stage, at), index(kind), unit(kind)),
        [stage, at, _, kind] => format!("{}.shortcut.{}", block(stage, at), unit(kind)),
        _ => layer.into(),
    }
}

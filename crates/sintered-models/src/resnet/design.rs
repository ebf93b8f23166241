//! What a ResNet's files say about its shape and its classes, in the terms of `timm` or of `transformers`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::Value;
use sintered::Result;

use super::preprocessing::{Preprocessing, read_preprocessor};
use crate::config::{CLASSES, Config, numbered_labels};
use crate::keys;
use crate::source::Files;

const CHANNELS: RangeInclusive<usize> = 1..=8192;
const BLOCKS: RangeInclusive<usize> = 1..=64;

/// The first WordNet lemma of each class of ImageNet-1k, from the list that `timm` ships under Apache-2.0.
const IMAGENET: &str = include_str!("imagenet.txt");

/// The blocks of each stage and, for bottlenecks, their groups and the width of one in the first stage.
type Family = ([usize; 4], Option<(usize, usize)>);

const FAMILIES: [(&str, Family); 12] = [
    ("resnet18", ([2, 2, 2, 2], None)),
    ("resnet34", ([3, 4, 6, 3], None)),
    ("resnet26", ([2, 2, 2, 2], Some((1, 64)))),
    ("resnet50", ([3, 4, 6, 3], Some((1, 64)))),
    ("resnet101", ([3, 4, 23, 3], Some((1, 64)))),
    ("resnet152", ([3, 8, 36, 3], Some((1, 64)))),
    ("wide_resnet50_2", ([3, 4, 6, 3], Some((1, 128)))),
    ("wide_resnet101_2", ([3, 4, 23, 3], Some((1, 128)))),
    ("resnext50_32x4d", ([3, 4, 6, 3], Some((32, 4)))),
    ("resnext101_32x4d", ([3, 4, 23, 3], Some((32, 4)))),
    ("resnext101_32x8d", ([3, 4, 23, 3], Some((32, 8)))),
    ("resnext101_64x4d", ([3, 4, 23, 3], Some((64, 4)))),
];

#[derive(Clone, Debug)]
pub(super) struct Stage {
    pub blocks: usize,
    pub outputs: usize,
    /// Its width and groups.
    pub bottleneck: Option<(usize, usize)>,
}

/// Whose files these are. A model is saved as it was loaded.
#[derive(Clone, Debug)]
pub(super) enum Dialect {
    Timm,
    /// With the file that says how to prepare pictures.
    Transformers(Config),
}

#[derive(Clone, Debug)]
pub(super) struct Design {
    pub channels: usize,
    pub stem: usize,
    pub stages: Vec<Stage>,
    pub labels: Vec<String>,
    pub preprocessing: Preprocessing,
    pub dialect: Dialect,
    config: Config,
}

/// A number for each of the four stages.
fn per_stage(config: &Config, key: &str, default: [usize; 4], range: RangeInclusive<usize>) -> Result<[usize; 4]> {
    let values = config.get(key)?.unwrap_or(default);
    if values.iter().all(|value| range.contains(value)) {
        return Ok(values);
    }
    Err(config.fault(key, format!("but each must be from {} to {}", range.start(), range.end())))
}

/// Older versions of `timm` saved the keys of `pretrained_cfg` at the top. This gives such a config today's form.
fn nested(config: Config) -> Config {
    const OUTER: [&str; 6] = ["architecture", "dtype", "global_pool", "model_args", "num_features", "torch_dtype"];
    if config.value("pretrained_cfg").is_some() {
        return config;
    }
    let labels = config.value("labels").or(config.value("label_names"));
    let trained = config.clone().with("label_names", labels).with("labels", ());
    let trained = OUTER.iter().fold(trained, |trained, key| trained.with(key, ()));
    let inner = config.keys().filter(|key| !OUTER.contains(key));
    inner.fold(config.clone(), |outer, key| outer.with(key, ())).with("pretrained_cfg", trained)
}

/// The names of a `timm` model's classes, which are a list or a map from their numbers.
fn timm_labels(config: &Config, trained: &Config, classes: usize) -> Result<Vec<String>> {
    let holder = if config.value("label_names").is_some() { config } else { trained };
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
        return Err(holder.fault("label_names", format!("but there are {classes} classes")));
    }
    Ok(labels)
}

impl Design {
    pub fn read(files: &Files) -> Result<Self> {
        let config = files.config("config.json")?;
        let is_of_transformers = config.value("model_type").is_some_and(|kind| kind == "resnet");
        if config.value("architecture").is_some() && !is_of_transformers {
            Self::of_timm(nested(config))
        } else {
            Self::of_transformers(config, files)
        }
    }

    fn of_timm(config: Config) -> Result<Self> {
        let (blocks, bottleneck) = config.choice("architecture", None, &FAMILIES)?;

        let (args, trained) = (config.section("model_args")?, config.section("pretrained_cfg")?);
        [&config, &args].iter().try_for_each(|part| part.only("global_pool", "avg"))?;
        config.check(&keys::TIMM)?;
        args.check(&keys::TIMM_ARGS)?;
        trained.check(&keys::TIMM_PRETRAINED)?;
        trained.only("label_offset", 0)?;
        let blocks = per_stage(&args, "layers", blocks, BLOCKS)?;
        let least = bottleneck.map_or(1, |(_, width)| 64usize.div_ceil(width));
        let planes = per_stage(&args, "channels", [64, 128, 256, 512], least..=CHANNELS.end() / 8)?;
        let stage = |at: usize| Stage {
            blocks: blocks[at],
            outputs: planes[at] * if bottleneck.is_some() { 4 } else { 1 },
            bottleneck: bottleneck.map(|(groups, width)| (planes[at] * width / 64 * groups, groups)),
        };

        let classes =
            config.within("num_classes", trained.within("num_classes", 1000, 0..=*CLASSES.end())?, CLASSES)?;
        if args.within("num_classes", classes, CLASSES)? != classes {
            return Err(args.fault("num_classes", format!("but the weights are for {classes} classes")));
        }
        let (labels, preprocessing) = (timm_labels(&config, &trained, classes)?, Preprocessing::of_timm(&trained)?);
        let [channels, _, _] = trained.get("input_size")?.unwrap_or([3usize; 3]);
        let channels = args.within("in_chans", channels, CHANNELS)?;
        let stages = (0..4).map(stage).collect();
        Ok(Self { channels, stem: 64, stages, labels, preprocessing, dialect: Dialect::Timm, config })
    }

    fn of_transformers(config: Config, files: &Files) -> Result<Self> {
        config.of_type("resnet")?;
        config.only("hidden_act", "relu")?;
        config.check(&keys::RESNET)?;
        let narrows = config.choice("layer_type", Some("bottleneck"), &[("basic", false), ("bottleneck", true)])?;
        let blocks = per_stage(&config, "depths", [3, 4, 6, 3], BLOCKS)?;
        let outputs = per_stage(&config, "hidden_sizes", [256, 512, 1024, 2048], 4..=*CHANNELS.end())?;
        let stage = |(blocks, outputs)| Stage { blocks, outputs, bottleneck: narrows.then_some((outputs / 4, 1)) };
        let preprocessor = read_preprocessor(files, &config)?;
        Ok(Self {
            channels: config.within("num_channels", 3, CHANNELS)?,
            stem: config.within("embedding_size", 64, CHANNELS)?,
            stages: blocks.into_iter().zip(outputs).map(stage).collect(),
            labels: config.labels()?,
            preprocessing: Preprocessing::of_transformers(&preprocessor)?,
            dialect: Dialect::Transformers(preprocessor),
            config,
        })
    }

    /// The config that it was read from, with the present labels.
    pub fn config(&self) -> Config {
        let config = self.config.clone();
        match self.dialect {
            Dialect::Timm => {
                let mut args = config.value("model_args").cloned();
                args.iter_mut()
                    .filter_map(|args| args.get_mut("num_classes"))
                    .for_each(|count| *count = self.labels.len().into());
                config.with("model_args", args).with("num_classes", self.labels.len()).with("label_names", &self.labels)
            }
            Dialect::Transformers(_) => {
                config.with("architectures", ["ResNetForImageClassification"]).with_labels(&self.labels)
            }
        }
    }

    /// Takes the labels of a new head, and forgets what the config says about the earlier one.
    pub fn relabel(&mut self, labels: Vec<String>) {
        self.labels = labels;
        let mut trained = self.config.value("pretrained_cfg").cloned();
        if let Some(Value::Object(trained)) = &mut trained {
            trained.retain(|key, _| !["label_descriptions", "label_names"].contains(&key.as_str()));
        }
        let config = self.config.clone().with("pretrained_cfg", trained);
        self.config = config.with("label_descriptions", ()).with("problem_type", ());
    }
}

impl Dialect {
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

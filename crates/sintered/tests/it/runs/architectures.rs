//! Models whose parameters have the same shapes, and which a resume must still tell apart.

use std::path::Path;

use sintered::Result;
use sintered::prelude::*;
use sintered::train::Fit;

use super::{assert_says, contents, points};

/// Trains a head, in a model that also holds `part`.
fn fit(folder: &Path, part: impl Stateful) -> Result<Fit> {
    #[derive(Module)]
    struct Model<P> {
        head: Linear,
        part: P,
    }
    let model = Model { head: Linear::new(4, 3), part };
    let opt = Sgd::new(model.head.parameters(), 0.1);
    let forward = |batch: &Batch| Outcome::new(cross_entropy(&model.head.forward(&batch.inputs), &batch.targets));
    Trainer::new(&model, &opt, forward).eager(true).quiet(true).folder(folder).fit(&points(8, 8))
}

#[track_caller]
fn assert_told_apart(first: impl Stateful, second: impl Stateful, message: &str) {
    let folder = tempfile::tempdir().unwrap();
    fit(folder.path(), &first).unwrap();
    let before = contents(&folder);
    assert_says(fit(folder.path(), second), &[message]);
    assert!(contents(&folder) == before);
    fit(folder.path(), first).unwrap();
}

#[test]
fn another_kind_of_layer_is_refused() {
    let (tanh, relu) = (Sequential::new().then(Tanh), Sequential::new().then(Relu));
    assert_told_apart(tanh, relu, "the layer model.part.0 was Tanh, but is now Relu");
    assert_told_apart(MaxPool1d::new(2), AvgPool1d::new(2), "was MaxPool1d, but is now AvgPool1d");
    assert_told_apart(Dropout::new(0.1), Dropout1d::new(0.1), "was Dropout, but is now Dropout1d");
    assert_told_apart(LayerNorm::new(4).without_bias(), RmsNorm::new(4), "was LayerNorm, but is now RmsNorm");
}

#[test]
fn a_layer_with_other_settings_is_refused() {
    let encoder = |heads| TransformerEncoder::new(&TransformerConfig::new(4, heads).feedforward(4), 1);
    assert_told_apart(encoder(2), encoder(4), "self_attn.heads was 2, but is now 4");
    let pad = |mode| Pad::new([1, 1], mode);
    assert_told_apart(pad(PadMode::Constant(0.0)), pad(PadMode::Reflect), "was Constant(0.0), but is now Reflect");
    let smooth = Upsample::by(2).mode(Interpolation::Bilinear { align_corners: false });
    assert_told_apart(Upsample::by(2), smooth, "mode was Nearest");
    assert_told_apart(Gru::new(2, 2), Gru::new(2, 2).batch_first(true), "batch_first was false");
}

#[derive(Module)]
enum Merge {
    Sum,
    Product,
}

#[test]
fn another_variant_of_an_enum_is_refused() {
    #[derive(Module)]
    enum Skip {
        Merged(Merge),
    }
    assert_told_apart(Merge::Sum, Merge::Product, "the variant of model.part was Sum, but is now Product");
    assert_told_apart(Skip::Merged(Merge::Sum), Skip::Merged(Merge::Product), "was Sum, but is now Product");
}

#[test]
fn types_and_variants_may_be_renamed_and_text_may_change() {
    #[derive(Module)]
    struct Block(Merge, Relu, String);
    #[derive(Module)]
    struct Stage(Join, Box<dyn Layer>, String);
    #[derive(Module)]
    enum Join {
        Add,
        Product,
    }
    let stage = |join| Stage(join, Box::new(Relu), "Tuesday".into());
    for (was, is) in [(Merge::Sum, Join::Add), (Merge::Product, Join::Product)] {
        let folder = tempfile::tempdir().unwrap();
        let first = fit(folder.path(), Block(was, Relu, "Monday".into())).unwrap();
        assert_eq!(fit(folder.path(), stage(is)).unwrap().scores(), first.scores());
    }
}

#[test]
fn settings_keep_the_text_that_checkpoints_know_them_by() {
    let options = (ConvOptions::<2>::default(), Window::<2>::new(3), sintered::BatchNormOptions::default());
    let modes = (PadMode::Reflect, PadMode::Constant(0.0), Interpolation::Nearest, BagMode::Mean);
    assert_eq!(
        format!("{options:?}"),
        "(ConvOptions { stride: [1, 1], padding: Some([0, 0]), output_padding: [0, 0], dilation: [1, 1], groups: 1 }, \
         Window { size: [3, 3], stride: [3, 3], padding: [0, 0], dilation: [1, 1], ceil_mode: false, count_include_pad: true }, \
         BatchNormOptions { training: false, momentum: 0.1, eps: 1e-5 })"
    );
    assert_eq!(format!("{modes:?}"), "(Reflect, Constant(0.0), Nearest, Mean)");
}

//! A ResNet prepares pictures as `timm` or `transformers` does from the same files.

use serde_json::{Value, json};
use sintered_models::prelude::*;

use crate::fixtures::*;

const PREPROCESSOR: &str = "preprocessor_config.json";

/// `[3, 8, 11]`. Its shorter side is what a size of 8 resizes it to, and a square leaves 3 columns over.
fn picture() -> Tensor {
    (Tensor::arange(3 * 8 * 11).cast(DType::F32) / 264.0).reshape([3, 8, 11])
}

/// What a model makes of the picture, which it must also make after it has been saved.
fn prepared(folder: tempfile::TempDir) -> sintered::Result<Tensor> {
    let (model, saved) = (ResNet::from_pretrained(&folder)?, tempfile::tempdir().unwrap());
    let prepared = model.transform().apply(&picture())?;
    model.save_pretrained(&saved).unwrap();
    assert_close(&ResNet::from_pretrained(&saved).unwrap().transform().apply(&picture())?, &prepared);
    Ok(prepared)
}

fn by_transformers(changes: Value) -> sintered::Result<Tensor> {
    let plain = json!({ "size": 8, "crop_pct": 1.0, "image_mean": [0, 0, 0], "image_std": [1, 1, 1] });
    let folder = edited("transformers-resnet", PREPROCESSOR, plain);
    edit(&folder, PREPROCESSOR, changes, &[]);
    prepared(folder)
}

#[test]
fn transformers_rounds_the_corner_of_a_crop_down_and_timm_to_even() {
    assert_close(&by_transformers(json!({})).unwrap(), &picture().narrow(2, 1, 8));
    let trained = json!({ "input_size": [3, 8, 8], "crop_pct": 1.0, "mean": [0, 0, 0], "std": [1, 1, 1] });
    let timm = edited("timm-resnet", "config.json", json!({ "pretrained_cfg": trained }));
    assert_close(&prepared(timm).unwrap(), &picture().narrow(2, 2, 8));
}

#[test]
fn each_step_of_a_preprocessor_is_honoured() {
    let square = picture().narrow(2, 1, 8);
    let cases = [
        (json!({ "image_mean": 0.25, "image_std": 2 }), (&square - 0.25) / 2.0),
        (json!({ "do_normalize": false, "image_mean": [1, 1, 1] }), square.clone()),
        (json!({ "do_rescale": false, "image_mean": [9, 9, 9] }), &square * 255.0 - 9.0),
        (json!({ "rescale_factor": 2.0 }), &square * 510.0),
        (json!({ "do_resize": false }), picture()),
        (json!({ "do_resize": null }), picture()),
        (json!({ "do_center_crop": true, "crop_size": 5 }), square.narrow(1, 1, 5).narrow(2, 1, 5)),
        (json!({ "do_center_crop": true, "crop_size": { "height": 8, "width": 2 } }), square.narrow(2, 3, 2)),
    ];
    for (changes, want) in cases {
        assert_close(&by_transformers(changes).unwrap(), &want);
    }
}

#[test]
fn what_a_preprocessor_leaves_unsaid_is_convnexts() {
    let by = |settings| prepared(edited("transformers-resnet", PREPROCESSOR, settings)).unwrap();
    assert_close(&by(json!({ "size": 8, "crop_pct": 1.0 })), &((picture().narrow(2, 1, 8) - 0.5) / 0.5));
    assert_eq!(by(json!({})).shape(), [3, 384, 384]);
}

#[test]
fn the_preprocessor_of_another_family_is_refused() {
    for (key, class) in
        [("image_processor_type", "ViTImageProcessor"), ("feature_extractor_type", "ViTFeatureExtractor")]
    {
        assert_refused(by_transformers(json!({ key: class })), &[PREPROCESSOR, class]);
    }
}

#[test]
fn the_config_of_a_whole_processor_comes_before_the_preprocessors() {
    let folder = edited("transformers-resnet", PREPROCESSOR, json!({ "size": 8 }));
    edit(&folder, "processor_config.json", json!({ "image_processor": { "size": 4 } }), &[]);
    assert_eq!(prepared(folder).unwrap().shape(), [3, 4, 4]);
}

#[test]
fn the_flat_config_of_older_timm_is_read_and_saved_nested() {
    let labels = ["a", "b", "c", "d", "e"];
    let flat =
        json!({ "input_size": [3, 8, 8], "crop_pct": 1.0, "mean": [0, 0, 0], "std": [2, 2, 2], "labels": labels });
    let folder = copy_of("timm-resnet");
    edit(&folder, "config.json", flat, &["pretrained_cfg"]);
    let model = ResNet::from_pretrained(&folder).unwrap();
    assert_close(&model.transform().apply(&picture()).unwrap(), &(picture().narrow(2, 2, 8) / 2.0));
    assert_eq!(model.labels(), labels);
    model.save_pretrained(&folder).unwrap();
    assert_eq!(read_json(folder.path().join("config.json"))["pretrained_cfg"]["std"], json!([2, 2, 2]));
}

#[test]
fn timm_has_its_channels_and_labels_in_several_places() {
    let trained = json!({ "input_size": [1, 8, 8], "num_classes": 2, "label_names": { "1": "dog", "0": "cat" } });
    let folder = tempfile::tempdir().unwrap();
    edit(&folder, "config.json", json!({ "architecture": "resnet18", "pretrained_cfg": trained }), &[]);
    let model = ResNet::from_config(&folder).unwrap();
    assert_eq!(model.parameters().get("conv1.weight").unwrap().shape()[1], 1);
    assert_eq!(model.labels(), ["cat", "dog"]);
}

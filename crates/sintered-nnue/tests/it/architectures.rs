//! Weights are not taken for those of another network that happens to have their shapes.

use std::fs;

use sintered_nnue::Architecture;
use sintered_nnue::export::{IntegerNetwork, Quantisation, SaveList, Saved, Weights, load_weights};
use tempfile::TempDir;

use crate::support::{CONFIG, assert_fails, assert_refused_cleanly, project, read, run};

const SOURCES: [&str; 5] = [
    "checkpoints/net-2",
    "checkpoints/net-2/raw.bin",
    "checkpoints/net-2/optimiser_state",
    "checkpoints/net-2/optimiser_state/weights.bin",
    "checkpoints/net/step-000000080.safetensors",
];

fn trained() -> TempDir {
    let folder = project("");
    run(&folder, "train net.toml");
    folder
}

fn configure(folder: &TempDir, config: String) {
    fs::write(folder.path().join("other.toml"), config).unwrap();
}

#[test]
fn an_export_with_another_architecture_is_refused() {
    let folder = trained();
    let cases = [
        ("network.activation = 'crelu'", "network.activation = screlu, but the config has crelu"),
        ("network.mirrored = true", "network.mirrored = false, but the config has true"),
        ("network.scale = 200", "network.scale = 400, but the config has 200"),
    ];
    for (line, cause) in cases {
        configure(&folder, format!("{CONFIG}{line}"));
        for source in SOURCES {
            assert_refused_cleanly(&folder, &format!("export other.toml --from {source}"), cause);
        }
    }
}

#[test]
fn a_key_that_only_draws_the_first_weights_does_not_hinder_an_export() {
    let folder = project("network.init_inputs = 32");
    run(&folder, "train net.toml");
    configure(&folder, format!("{CONFIG}network.init_inputs = 64"));
    for source in SOURCES {
        run(&folder, &format!("export other.toml --from {source}"));
        assert!(read(&folder, "checkpoints/net-export/raw.bin") == read(&folder, "checkpoints/net-2/raw.bin"));
    }
}

#[test]
fn evaluating_or_training_on_with_another_architecture_is_refused() {
    let (folder, cause) = (trained(), "network.activation = screlu, but the config has crelu");
    for source in SOURCES {
        let config = CONFIG.replace("training = {", &format!("name = 'b'\ntraining = {{ start_from = '{source}',"));
        configure(&folder, config + "network.activation = 'crelu'");
        assert_refused_cleanly(&folder, "train other.toml", cause);
    }
    assert_refused_cleanly(&folder, "eval checkpoints/net-2 startpos --config other.toml", cause);
    configure(&folder, format!("{CONFIG}export.qa = 127"));
    assert_refused_cleanly(&folder, "eval checkpoints/net-2 startpos --config other.toml", "other types or scales");
}

#[test]
fn the_librarys_loaders_refuse_another_architecture_or_save_list() {
    let folder = trained();
    let export = folder.path().join("checkpoints/net-2");
    let crelu: Architecture = toml::from_str("hidden = 8\nactivation = 'crelu'").unwrap();
    let (net, list) = (crelu.build().unwrap(), Quantisation::default().save_list(&crelu));
    let cause = "network.activation = screlu";
    assert_fails(load_weights(&export, &net), cause);
    assert_fails(list.load_raw(export.join("raw.bin"), &net), cause);
    assert_fails(IntegerNetwork::load_as(&export, &list.layout(&Weights::of(&net)).unwrap()), cause);

    let net = toml::from_str::<Architecture>("hidden = 8").unwrap().build().unwrap();
    let reordered = SaveList::new(["l0b", "l0w", "l1w", "l1b"].map(Saved::tensor));
    assert_fails(reordered.load_raw(export.join("raw.bin"), &net), "it holds l0w, l0b, l1w, l1b, in that order");
}

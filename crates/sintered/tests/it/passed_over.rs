//! Files that hold other things beside their tensors, and floats of 8 bits. `fixtures/mixed.py` writes them.

use sintered::io::{TensorFile, Weights};
use sintered::prelude::*;

use crate::checks::values;
use crate::formats::{fixture, zipped};

fn assert_loads_the_layer(name: &str) {
    let layer = Linear::new(2, 1);
    load(&layer, fixture(name)).unwrap();
    assert_eq!(layer.forward(&Tensor::new([10.0f32, 100.0])).item(), 213.0, "{name}");
}

#[test]
fn the_tensors_of_a_checkpoint_load_whatever_objects_lie_beside_them() {
    for name in ["mixed.pt", "mixed-old.pt"] {
        assert_loads_the_layer(name);
        let TensorFile { tensors, metadata, .. } = TensorFile::read(fixture(name)).unwrap();
        let firsts: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), values(tensor)[0])).collect();
        let in_containers = [("by_pair.?0", 6.0), ("by_pair.?1", 7.0), ("history.loss.0", 4.0)];
        assert_eq!(firsts[..3], in_containers);
        assert_eq!(firsts[3..], [("model.bias", 3.0), ("model.weight", 1.0), ("recent.0", 5.0)]);
        assert!(metadata["version"].starts_with("2."));
    }
}

#[test]
fn a_function_that_a_pickle_names_is_not_called() {
    let folder = tempfile::tempdir().unwrap();
    let made = folder.path().join("made").display().to_string();
    let call = [b"cos\nmkdir\nU", &[made.len() as u8][..], made.as_bytes(), b"\x85R"].concat();
    let tensor = b"ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x01tQK\0))tR";
    let pickle = [b"}(U\x04call", &call[..], b"U\x01w", tensor, b"u."].concat();
    let weights = Weights::from_bytes(zipped(&[("a/data.pkl", &pickle), ("a/data/0", &2f32.to_le_bytes())])).unwrap();
    assert_eq!(weights.read("w").unwrap().item(), 2.0);
    assert!(!std::fs::exists(made).unwrap());
}

#[test]
fn the_numbers_of_an_npz_archive_load_whatever_arrays_lie_beside_them() {
    assert_loads_the_layer("mixed.npz");
    assert!(TensorFile::read(fixture("mixed.npz")).unwrap().tensors.keys().eq(["bias", "weight"]));
}

#[test]
fn every_8_bit_float_is_widened_to_pytorchs_value() {
    let bits = |x: &Tensor| values(x).into_iter().map(|x| (!x.is_nan()).then_some(x.to_bits())).collect::<Vec<_>>();
    let [safetensors, pytorch] =
        ["float8.safetensors", "float8.pt"].map(|name| TensorFile::read(fixture(name)).unwrap().tensors);
    assert_eq!(pytorch.len(), 5);
    for (kind, tensor) in &pytorch {
        // These are compared on the host, since the smallest scale is subnormal and a kernel would flush it to zero.
        let expected = safetensors[&format!("{kind}.wide")].to_vec::<sintered::bf16>();
        let expected: Vec<_> = expected.iter().map(|x| (!x.is_nan()).then(|| x.to_f32().to_bits())).collect();
        for tensor in [tensor, &safetensors[kind]] {
            let found: Vec<_> = tensor.to_vec::<f32>().iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect();
            assert_eq!(found, expected, "{kind}");
        }
    }

    let narrow = (Param::new(Tensor::zeros([256]).cast(DType::BF16)),);
    let weights = Weights::open(fixture("float8.safetensors")).unwrap().ignore(|name| name != "e4m3fn");
    weights.rename(|_| "0".into()).load_into(&narrow).unwrap();
    assert_eq!(bits(&narrow.0.tensor()), bits(&safetensors["e4m3fn.wide"]));
}

#[test]
fn asking_for_what_was_passed_over_gives_the_reason() {
    let cases = [
        ("mixed.pt", "args", "`argparse.Namespace`"),
        ("mixed-old.pt", "complex", "`torch.ComplexFloatStorage`"),
        ("mixed.npz", "classes", "not real numbers"),
        ("float8.safetensors", "complex", "C64"),
    ];
    for (file, name, reason) in cases {
        let weights = Weights::open(fixture(file)).unwrap();
        assert!(weights.passed_over()[name].contains(reason), "{:?}", weights.passed_over());
        let needing = std::collections::BTreeMap::from([(name.to_owned(), Param::new(Tensor::zeros([1])))]);
        for error in [weights.read(name).unwrap_err(), weights.load_into(&needing).unwrap_err()] {
            assert!(error.to_string().contains(reason), "{error}");
        }
    }
}

//! What an ONNX export holds, and what it refuses. `tools/interop` checks the numbers against ONNX Runtime.

use std::fs;

use sintered::io::OnnxExport;
use sintered::prelude::*;

/// The fields with this number in a Protocol Buffers message that have a length.
fn fields(mut message: &[u8], wanted: u64) -> Vec<&[u8]> {
    let varint = |bytes: &mut &[u8]| {
        let digits = bytes.split_off(..=bytes.iter().position(|&byte| byte < 0x80).unwrap()).unwrap();
        digits.iter().rev().fold(0, |value, &digit| value << 7 | u64::from(digit & 0x7f))
    };
    let mut found = Vec::new();
    while !message.is_empty() {
        let (key, number) = (varint(&mut message), varint(&mut message));
        if key & 7 == 2 {
            found.extend(message.split_off(..number as usize).filter(|_| key >> 3 == wanted));
        }
    }
    found
}

/// The strings at the end of a path of field numbers.
fn texts(message: &[u8], path: &[u64]) -> Vec<String> {
    let Some((&field, rest)) = path.split_first() else { return vec![String::from_utf8(message.into()).unwrap()] };
    fields(message, field).into_iter().flat_map(|inner| texts(inner, rest)).collect()
}

fn export(export: OnnxExport, f: impl Fn(&Tensor) -> Tensor, shape: &[usize]) -> sintered::Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let written = export.write(f, &Tensor::zeros(shape), folder.path().join("model.onnx"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), usize::from(written.is_ok()));
    written.map(|()| fs::read(folder.path().join("model.onnx")).unwrap())
}

#[test]
fn layers_become_onnxs_own_ops_with_named_weights_and_free_axes() {
    let image = Sequential::new().then(Conv2d::new(1, 4, 3)).then(BatchNorm2d::new(4)).then(MaxPool2d::new(2));
    let (lstm, gru, norm) = (Lstm::new(9, 4).batch_first(true), Gru::new(4, 4).batch_first(true), LayerNorm::new(4));
    let (dropout, head) = (Dropout::new(0.5), Linear::new(4, 2));
    let model = |x: &Tensor| {
        let x = gru.forward(&lstm.forward(&image.forward(x).flatten_from(2)).0).0;
        head.forward(&dropout.forward(&norm.forward(&x))).softmax(-1)
    };
    let options = || OnnxExport::new().output("scores").weight_names(&image);
    let file = export(options(), model, &[1, 1, 8, 8]).unwrap();

    let ops = texts(&file, &[7, 1, 4]);
    for op in ["Conv", "BatchNormalization", "MaxPool", "LSTM", "GRU", "LayerNormalization", "MatMul", "Softmax"] {
        assert_eq!(ops.iter().filter(|found| *found == op).count(), 1, "{op} in {ops:?}");
    }
    assert!(texts(&file, &[7, 5, 8]).contains(&"1.running_var".into()));
    assert_eq!([11, 12].map(|side| texts(&file, &[7, side, 1])), [["input"], ["scores"]]);
    assert_eq!([11, 12].map(|side| texts(&file, &[7, side, 2, 1, 2, 1, 2])), [["batch"], ["batch"]]);
    assert_eq!(export(options(), model, &[1, 1, 8, 8]).unwrap(), file);
}

#[test]
fn what_cannot_be_exported_is_named() {
    let counter = Buffer::new(Tensor::zeros(()));
    let counting = |x: &Tensor| {
        counter.set(x.sum());
        x.clone()
    };
    type Function<'a> = &'a dyn Fn(&Tensor) -> Tensor;
    let cases: [(Function, &str); 5] = [
        (&|x| x + Tensor::rand([3]), "the op `random` has no ONNX form"),
        (&counting, "changes a parameter or a buffer"),
        (&|x| (0..x.size(0)).fold(x.clone(), |x, _| x.exp()), "runs other ops when a free axis changes"),
        (&|x| x * (x.size(0) as f64).sqrt(), "not of the form a·size + b"),
        (&|x| x + Tensor::from_vec(vec![1f32; x.size(0)], (x.size(0), 1)), "computed on the host"),
    ];
    for (f, expected) in cases {
        let message = export(OnnxExport::new(), f, &[4, 3]).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    for (f, _) in &cases[2..] {
        export(OnnxExport::new().input("x", &[]), f, &[4, 3]).unwrap();
    }
}

#[test]
fn settings_that_do_not_fit_the_function_are_refused() {
    let new = OnnxExport::new;
    let cases = [
        (new().input("a", &[]).input("b", &[]), "has 1 input tensors"),
        (new().input("a", &["b", "c"]), "its axes are"),
        (new().output("input"), "a name of its own"),
        (new().trace_at("steps", [2, 3, 4]), "no free axis"),
        (new().trace_at("batch", [1, 2, 3]), "above 1"),
        (new().sizes("steps", 2..), "no free axis"),
        (new().sizes("batch", 7..9), "must hold those"),
    ];
    for (options, expected) in cases {
        let message = export(options, Tensor::relu, &[4]).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

/// An export of `[batch, length]` with both axes free.
fn sequences() -> OnnxExport {
    OnnxExport::new().input("x", &["batch", "length"])
}

fn count(file: &[u8], op: &str) -> usize {
    texts(file, &[7, 1, 4]).iter().filter(|found| *found == op).count()
}

/// The bytes of the constant that is an input of the only node of this op.
fn constant_input<'a>(file: &'a [u8], op: &str, input: usize) -> Option<&'a [u8]> {
    assert_eq!(count(file, op), 1, "nodes of {op}");
    let graph = fields(file, 7)[0];
    let name = fields(fields(graph, 1).into_iter().find(|node| texts(node, &[4]) == [op])?, 1)[input];
    fields(graph, 5).into_iter().find(|tensor| fields(tensor, 8) == [name]).map(|tensor| fields(tensor, 9)[0])
}

#[test]
fn a_slice_that_takes_all_of_the_example_keeps_its_end() {
    let file = export(sequences(), |x| x.slice((.., ..8)).sum_axis(1), &[1, 6]).unwrap();
    assert_eq!(constant_input(&file, "Slice", 2), Some(&8i64.to_le_bytes()[..]));
}

#[test]
fn a_cap_on_a_length_is_found_however_far_beyond_the_example() {
    for cap in [32, 777, 1_234_567] {
        let file = export(sequences(), |x| x.narrow(1, 0, x.size(1).min(cap)), &[1, 16]).unwrap();
        assert_eq!(constant_input(&file, "Slice", 2), Some(&(cap as i64).to_le_bytes()[..]));
    }
}

#[test]
fn a_cast_to_a_narrow_float_and_back_rounds() {
    for dtype in [DType::BF16, DType::F16] {
        let file = export(OnnxExport::new(), |x| x.cast(dtype).cast(DType::F32), &[2]).unwrap();
        let graph = fields(&file, 7)[0];
        let casts = fields(graph, 1).into_iter().filter(|node| texts(node, &[4]) == ["Cast"]);
        // The attribute `to` starts with its name, and then has ONNX's number for the dtype.
        let targets: Vec<u8> = casts.map(|node| fields(node, 5)[0][5]).collect();
        assert_eq!(targets[..2.min(targets.len())], [if dtype == DType::BF16 { 16 } else { 10 }, 1]);
    }
}

#[test]
fn a_branch_on_a_size_is_refused_wherever_it_lies() {
    let branches: [fn(usize, usize) -> bool; 9] = [
        |batch, _| batch == 1,
        |_, length| length == 1,
        |_, length| length == 16,
        |_, length| length == 512,
        |_, length| length > 5_000_000,
        |_, length| length % 50 == 49,
        |batch, length| batch == length,
        |batch, length| batch > 100 && length > 100,
        |batch, length| batch == 1 && length > 100,
    ];
    for (index, taken) in branches.into_iter().enumerate() {
        let other_op = |x: &Tensor| if taken(x.size(0), x.size(1)) { x.exp() } else { x.sin() };
        let other_number = |x: &Tensor| x * if taken(x.size(0), x.size(1)) { 0.5 } else { 0.25 };
        for result in [export(sequences(), other_op, &[4, 16]), export(sequences(), other_number, &[4, 16])] {
            let message = result.expect_err(&format!("branch {index}")).to_string();
            assert!(message.contains("`sizes`") && message.contains("fixed"), "{message}");
        }
    }
}

/// What the model says when a free axis has a size that it does not take.
fn size_checks(file: &[u8]) -> Vec<String> {
    let names = texts(file, &[7, 1, 3]);
    names.iter().filter_map(|name| Some(name.strip_prefix("the axis ")?.split_once(" (")?.0.to_owned())).collect()
}

#[test]
fn a_model_takes_the_sizes_that_its_function_takes() {
    let (positions, conv) = (LearnedPositions::new(1500, 4), Conv1d::new(4, 4, 1111));
    let model = |x: &Tensor| conv.forward(&positions.forward(x).t());
    let options = sequences().trace_at("length", [1200, 1201, 1202]);
    let checks = size_checks(&export(options, model, &[1, 1200, 4]).unwrap());
    assert_eq!(checks, ["batch must have a size from 0 to 16777216", "length must have a size from 1111 to 1500"]);
}

#[test]
fn sizes_keeps_a_model_to_one_side_of_a_branch() {
    let f = |x: &Tensor| if (2..=300).contains(&x.size(1)) { x.sin() } else { x.exp() };
    let file = export(sequences().sizes("length", 2..301), f, &[4, 16]).unwrap();
    assert_eq!((count(&file, "Sin"), count(&file, "Exp")), (1, 0));
    assert_eq!(size_checks(&file)[1], "length must have a size from 2 to 300");

    let message = export(sequences().sizes("length", 2..), f, &[4, 16]).unwrap_err().to_string();
    assert!(message.contains("length = 301"), "{message}");
}

#[test]
fn an_empty_axis_that_is_treated_in_its_own_way_is_left_out() {
    let f = |x: &Tensor| if x.size(0) == 0 { x.clone() } else { x.exp() };
    let file = export(OnnxExport::new(), f, &[4]).unwrap();
    assert_eq!(size_checks(&file), ["batch must have a size from 1 to 16777216"]);
}

#[test]
fn ops_that_change_with_a_size_far_from_the_example_are_refused() {
    type Function = fn(&Tensor) -> Tensor;
    let cases: [(Function, &str); 6] = [
        (Tensor::squeeze_all, "batch = 1,"),
        (|x| x.cumprod(1), "runs other ops"),
        (|x| Tensor::cat(&x.split(4000, 1).iter().map(Tensor::exp).collect::<Vec<_>>(), 1), "length = 4095"),
        (|x| x.narrow(1, 0, if x.size(1) > 5500 { 5200 } else { x.size(1) }), "a·size + b"),
        (|x| x.unbind(1).swap_remove(0), "a loop"),
        (|x| if x.size(1) > 2000 { x + Tensor::rand([1]) } else { x.clone() }, "has no ONNX form"),
    ];
    for (f, expected) in cases {
        let message = export(sequences(), f, &[4, 16]).expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_function_that_a_panic_has_broken_is_refused() {
    let positions = std::sync::Mutex::new(LearnedPositions::new(32, 4));
    let f = |x: &Tensor| positions.lock().unwrap().forward(x);
    export(sequences().sizes("length", ..=32), f, &[1, 16, 4]).unwrap();
    let message = export(sequences(), f, &[1, 16, 4]).unwrap_err().to_string();
    assert!(message.contains("poisoned"), "{message}");
}

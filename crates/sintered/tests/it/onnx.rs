//! What an ONNX export holds, and what it refuses. `tools/interop` checks the numbers against ONNX Runtime.

use std::fs;

use prost::Message;
use sintered::io::OnnxExport;
use sintered::prelude::*;

use self::proto::{GraphProto, ModelProto, NodeProto, ValueInfoProto};

/// The parts of `onnx.proto` that the tests read.
mod proto {
    use prost::Message;

    #[derive(PartialEq, Message)]
    pub struct ModelProto {
        #[prost(message, required, tag = "7")]
        pub graph: GraphProto,
    }

    #[derive(PartialEq, Message)]
    pub struct GraphProto {
        #[prost(message, repeated, tag = "1")]
        pub nodes: Vec<NodeProto>,
        #[prost(message, repeated, tag = "5")]
        pub initializers: Vec<TensorProto>,
        #[prost(message, repeated, tag = "11")]
        pub inputs: Vec<ValueInfoProto>,
        #[prost(message, repeated, tag = "12")]
        pub outputs: Vec<ValueInfoProto>,
    }

    #[derive(PartialEq, Message)]
    pub struct NodeProto {
        #[prost(string, repeated, tag = "1")]
        pub inputs: Vec<String>,
        #[prost(string, tag = "3")]
        pub name: String,
        #[prost(string, tag = "4")]
        pub op_type: String,
        #[prost(message, repeated, tag = "5")]
        pub attributes: Vec<AttributeProto>,
    }

    #[derive(PartialEq, Message)]
    pub struct AttributeProto {
        #[prost(int64, tag = "3")]
        pub int: i64,
    }

    #[derive(PartialEq, Message)]
    pub struct TensorProto {
        #[prost(string, tag = "8")]
        pub name: String,
        #[prost(bytes = "vec", tag = "9")]
        pub raw_data: Vec<u8>,
    }

    #[derive(PartialEq, Message)]
    pub struct ValueInfoProto {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(message, required, tag = "2")]
        pub value_type: TypeProto,
    }

    #[derive(PartialEq, Message)]
    pub struct TypeProto {
        #[prost(message, required, tag = "1")]
        pub tensor: TensorTypeProto,
    }

    #[derive(PartialEq, Message)]
    pub struct TensorTypeProto {
        #[prost(message, required, tag = "2")]
        pub shape: ShapeProto,
    }

    #[derive(PartialEq, Message)]
    pub struct ShapeProto {
        #[prost(message, repeated, tag = "1")]
        pub dimensions: Vec<DimensionProto>,
    }

    #[derive(PartialEq, Message)]
    pub struct DimensionProto {
        #[prost(string, optional, tag = "2")]
        pub name: Option<String>,
    }
}

fn export(export: OnnxExport, f: impl Fn(&Tensor) -> Tensor, shape: &[usize]) -> sintered::Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let written = export.write(f, &Tensor::zeros(shape), folder.path().join("model.onnx"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), usize::from(written.is_ok()));
    written.map(|()| fs::read(folder.path().join("model.onnx")).unwrap())
}

fn graph_in(file: &[u8]) -> GraphProto {
    ModelProto::decode(file).unwrap().graph
}

fn nodes_of(file: &[u8], op: &str) -> Vec<NodeProto> {
    graph_in(file).nodes.into_iter().filter(|node| node.op_type == op).collect()
}

/// The name of each input or output, with the names of its free axes.
fn names_and_free_axes(values: &[ValueInfoProto]) -> Vec<String> {
    let describe = |value: &ValueInfoProto| {
        let dimensions = &value.value_type.tensor.shape.dimensions;
        let free_axes: Vec<_> = dimensions.iter().filter_map(|dimension| dimension.name.as_deref()).collect();
        format!("{}({})", value.name, free_axes.join(", "))
    };
    values.iter().map(describe).collect()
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

    for op in ["Conv", "BatchNormalization", "MaxPool", "LSTM", "GRU", "LayerNormalization", "MatMul", "Softmax"] {
        assert_eq!(nodes_of(&file, op).len(), 1, "nodes of {op}");
    }
    let graph = graph_in(&file);
    assert!(graph.initializers.iter().any(|tensor| tensor.name == "1.running_var"));
    assert_eq!(names_and_free_axes(&graph.inputs), ["input(batch)"]);
    assert_eq!(names_and_free_axes(&graph.outputs), ["scores(batch)"]);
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

/// The bytes of the constant that is the end of the model's only slice.
fn slice_end(file: &[u8]) -> Vec<u8> {
    let [slice] = &nodes_of(file, "Slice")[..] else { panic!("there should be one slice") };
    let constant = graph_in(file).initializers.into_iter().find(|tensor| tensor.name == slice.inputs[2]);
    constant.expect("the end should be a constant").raw_data
}

#[test]
fn a_slice_that_takes_all_of_the_example_keeps_its_end() {
    let file = export(sequences(), |x| x.slice((.., ..8)).sum_axis(1), &[1, 6]).unwrap();
    assert_eq!(slice_end(&file), 8i64.to_le_bytes());
}

#[test]
fn a_cap_on_a_length_is_found_however_far_beyond_the_example() {
    for cap in [32, 777, 1_234_567] {
        let file = export(sequences(), |x| x.narrow(1, 0, x.size(1).min(cap)), &[1, 16]).unwrap();
        assert_eq!(slice_end(&file), (cap as i64).to_le_bytes());
    }
}

#[test]
fn a_cast_to_a_narrow_float_and_back_rounds() {
    for dtype in [DType::BF16, DType::F16] {
        let file = export(OnnxExport::new(), |x| x.cast(dtype).cast(DType::F32), &[2]).unwrap();
        // A cast's one attribute is ONNX's number for the dtype.
        let targets: Vec<_> = nodes_of(&file, "Cast").iter().map(|cast| cast.attributes[0].int).collect();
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
    let message = |node: &NodeProto| Some(node.name.strip_prefix("the axis ")?.split_once(" (")?.0.to_owned());
    graph_in(file).nodes.iter().filter_map(message).collect()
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
    assert_eq!((nodes_of(&file, "Sin").len(), nodes_of(&file, "Exp").len()), (1, 0));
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

//! The derives, and what `Module` and `Tensors` give.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use sintered::container::Flat;
use sintered::prelude::*;

use crate::checks::{assert_near, assert_refused};

fn names(module: &impl Module) -> Vec<String> {
    module.named_parameters().into_iter().map(|(name, _)| name).collect()
}

fn scalar(value: f32) -> Param {
    Param::new(Tensor::new(value))
}

#[derive(Module)]
enum Choice {
    Nothing,
    One(Param),
    Two(Param, Param),
    Named { r#in: Param },
}

#[derive(Module)]
struct Tree<T> {
    leaf: T,
    children: Vec<Tree<T>>,
}

#[derive(Module)]
struct Everything {
    list: Vec<Choice>,
    absent: Option<Param>,
    boxed: Box<Option<Param>>,
    shared: Arc<Param>,
    pairs: [(usize, Param); 1],
    map: BTreeMap<&'static str, Param>,
    #[module(rename = "self")]
    renamed: Param,
    #[module(flatten)]
    tree: Tree<Param>,
    #[module(skip)]
    hidden: Param,
    title: String,
}

fn everything() -> Everything {
    let p = || scalar(1.0);
    Everything {
        list: vec![Choice::Nothing, Choice::One(p()), Choice::Two(p(), p()), Choice::Named { r#in: p() }],
        absent: None,
        boxed: Box::new(Some(p())),
        shared: Arc::new(p()),
        pairs: [(3, p())],
        map: BTreeMap::from([("b", p()), ("a", p())]),
        renamed: p(),
        tree: Tree { leaf: p(), children: vec![Tree { leaf: p(), children: vec![] }] },
        hidden: p(),
        title: "all".into(),
    }
}

#[test]
fn the_derive_names_state_in_every_container_and_copies_it() {
    let expected = "list.1 list.2.0 list.2.1 list.3.in boxed shared pairs.0.1 map.a map.b self leaf children.0.leaf";
    let original = everything();
    let copy = original.deep_copy();
    assert_eq!(names(&original).join(" "), expected);
    assert_eq!(names(&copy).join(" "), expected);
    assert_eq!((&original, &copy).parameters().len(), 24, "the copy shares no parameter");
    assert_eq!((copy.hidden.id(), copy.title.as_str()), (original.hidden.id(), "all"));
}

#[derive(Module)]
struct Tied {
    a: Param,
    b: Param,
}

impl Tied {
    fn new(value: f32) -> Self {
        let w = scalar(value);
        Self { a: w.clone(), b: w }
    }

    fn step(&self) -> f64 {
        (3.0 * self.a.tensor() * self.b.tensor()).backward();
        Sgd::new(self.parameters(), 0.1).step();
        self.a.grad().unwrap().item()
    }
}

#[test]
fn a_tied_weight_is_listed_stepped_and_loaded_once() {
    let model = Tied::new(2.0);
    assert_eq!(names(&model), ["a"]);
    assert_eq!(model.step(), 12.0);
    assert_near(&model.b.tensor(), &[0.8]);

    let folder = tempfile::tempdir().unwrap();
    let (path, fresh) = (folder.path().join("tied.safetensors"), Tied::new(9.0));
    save(&model, &path).unwrap();
    load(&fresh, &path).unwrap();
    fresh.step();
    assert_near(&fresh.a.tensor(), &[0.32]);
    assert_near(&fresh.b.tensor(), &[0.32]);
}

#[test]
fn one_name_loads_a_tied_weight_and_two_values_are_refused() {
    let model = Tied::new(2.0);
    let values = |pairs: &[(&str, f32)]| pairs.iter().map(|&(name, x)| (name.to_owned(), Tensor::new(x))).collect();
    model.load_state_dict(values(&[("b", 5.0)])).unwrap();
    let error = model.load_state_dict(values(&[("a", 6.0), ("b", 7.0)])).unwrap_err();
    assert!(error.to_string().contains(r#""a" and "b" are tied"#), "{error}");
    assert_eq!(model.a.tensor().item(), 5.0);
}

#[test]
fn a_deep_copy_keeps_ties_and_goes_its_own_way() {
    let shared = Arc::new(Linear::new(2, 2));
    let model = Sequential::new().then(shared.clone()).then(Dropout::new(1.0)).then(shared.clone());
    let copy = model.deep_copy();
    assert_eq!(names(&copy), ["0.weight", "0.bias"]);

    copy.eval();
    let x = Tensor::ones([1, 2]);
    let expected = shared.forward(&shared.forward(&x)).to_vec::<f32>();
    shared.bias().unwrap().set(Tensor::zeros([2]));
    assert_eq!(copy.forward(&x).to_vec::<f32>(), expected);
    assert_eq!(model.forward(&x).to_vec::<f32>(), [0.0; 2], "the original still drops everything");
}

#[test]
fn a_skipped_field_need_not_be_clone_until_it_is_copied() {
    #[derive(Debug, Module)]
    struct Counting {
        #[module(skip)]
        calls: Mutex<usize>,
    }
    assert_refused(&["skipped field `calls"], || Counting { calls: Mutex::new(0) }.deep_copy());
}

#[test]
fn a_target_network_blends_floats_once_and_copies_counts() {
    let [target, source] = [2.0, 10.0].map(|value| (Tied::new(value), BatchNorm1d::new(1)));
    source.1.forward(&Tensor::new([[9.0f32], [11.0]]));
    target.lerp_from(&source, Hyper::new(0.25));
    let state = target.state_dict();
    assert_near(&state["0.b"], &[4.0]);
    assert_near(&state["1.running_mean"], &[0.25]);
    assert_eq!(state["1.num_batches_tracked"].item(), 1.0);

    target.copy_from(&source);
    source.0.step();
    assert_eq!(target.0.a.tensor().item(), 10.0);
}

#[test]
fn copying_from_an_unlike_module_changes_nothing() {
    let [target, source] = [2, 3].map(|outputs| vec![Linear::new(2, 2), Linear::new(2, outputs)]);
    let before = target[0].weight().tensor().to_vec::<f32>();
    assert_refused(&["`1.weight`, f32 [3, 2]"], || target.copy_from(&source));
    assert_eq!(target[0].weight().tensor().to_vec::<f32>(), before);
}

#[test]
fn freezing_and_casting_reach_every_layer() {
    let model = (Linear::new(2, 3), BatchNorm1d::new(3));
    model.0.freeze();
    model.cast(DType::F64);
    model.to_device(Device::cpu()).unwrap();
    model.1.forward(&model.0.forward(&Tensor::randn([4, 2]).cast(DType::F64))).sum().backward();
    let with_grad = || model.parameters().filter(|_, param| param.grad().is_some()).numel();
    assert_eq!(with_grad(), 6);
    model.zero_grad();
    assert_eq!(with_grad(), 0);

    let table = "\
0.weight               [3, 2]  f64  6  frozen
0.bias                 [3]     f64  3  frozen
1.weight               [3]     f64  3
1.bias                 [3]     f64  3
1.running_mean         [3]     f64  3  buffer
1.running_var          [3]     f64  3  buffer
1.num_batches_tracked  []      i64  1  buffer
15 parameters, 6 of them trainable";
    assert_eq!(model.summary().to_string(), table);
    model.unfreeze();
    assert!(!model.0.weight().is_frozen());
}

#[derive(Debug, Tensors)]
enum Sample<T> {
    Empty,
    Full {
        parts: Vec<(T, i32)>,
        mask: Option<Tensor>,
        flags: [bool; 2],
        #[tensors(skip)]
        note: String,
    },
}

#[test]
fn containers_are_rebuilt_from_their_flat_form() {
    let parts = vec![(Tensor::ones([1]), -7), (Tensor::ones([2]), 8)];
    let full = || Sample::Full { parts: parts.clone(), mask: None, flags: [true, false], note: String::new() };
    let mut flat = Flat::default();
    for samples in [vec![full(), Sample::Empty, full()], vec![Sample::Empty]] {
        flat.clear();
        Tensors::flatten(&samples, &mut flat);
        assert_eq!(format!("{:?}", Vec::<Sample<Tensor>>::rebuild(&mut flat.reader())), format!("{samples:?}"));
    }
}

#[test]
fn a_skipped_field_survives_a_move_but_not_a_rebuild() {
    let sample =
        Sample::<()>::Full { parts: vec![], mask: Some(Tensor::ones([1])), flags: [true; 2], note: "x".into() };
    let mut flat = Flat::default();
    sample.flatten(&mut flat);
    assert!(matches!(Sample::<()>::rebuild(&mut flat.reader()), Sample::Full { note, .. } if note.is_empty()));
    assert!(matches!(sample.into_device(Device::cpu()), Ok(Sample::Full { note, .. }) if note == "x"));
}

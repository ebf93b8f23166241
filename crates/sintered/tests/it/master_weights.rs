//! Training `bf16` and `f16` weights, whose updates are too small for their own dtype.

use sintered::prelude::*;

use crate::checks::{assert_close, seeded, values};

type Make = fn(&Param) -> Box<dyn Optimizer>;

const NARROW: [DType; 2] = [DType::BF16, DType::F16];

fn ones(dtype: DType) -> Param {
    Param::new(Tensor::ones([2, 3]).cast(dtype))
}

/// `f` as it is, or compiled.
fn stepper<'a>(compiled: bool, f: impl Fn(&Tensor) + Send + Sync + 'a) -> Box<dyn Fn(&Tensor) + 'a> {
    if !compiled {
        return Box::new(f);
    }
    let f = compile(f);
    Box::new(move |x| f.call(x))
}

/// Takes `steps` steps with a gradient of 1.
fn descend(w: &Param, opt: &dyn Optimizer, steps: usize) {
    for _ in 0..steps {
        w.set_grad(w.tensor().detach().ones_like());
        opt.step();
    }
}

#[test]
fn adam_on_an_f16_weight_survives_a_gradient_whose_square_underflows() {
    for compiled in [false, true] {
        let w = ones(DType::F16);
        let opt = Adam::new([&w], 0.01);
        let step = stepper(compiled, |g| {
            w.set_grad(g.clone());
            opt.step();
        });
        [1e-3, 0.0].into_iter().for_each(|g| step(&Tensor::full([2, 3], g).cast(DType::F16)));
        assert_close(&w.tensor(), &[0.9833; 6], 3e-4, compiled);
    }
}

#[test]
fn every_optimiser_takes_a_narrow_weight_where_it_takes_an_f32_one() {
    let optimisers: [Make; 12] = [
        |w| Box::new(Sgd::new([w], 1e-2).weight_decay(0.01)),
        |w| Box::new(Sgd::new([w], 1e-3).momentum(0.9).nesterov(true)),
        |w| Box::new(Adam::new([w], 2e-4).amsgrad(true)),
        |w| Box::new(AdamW::new([w], 2e-4).clip_weights(0.995, 2.0)),
        |w| Box::new(RAdam::new([w], 1e-3)),
        |w| Box::new(Ranger::new([w], 2e-3)),
        |w| Box::new(RmsProp::new([w], 2e-5).centered(true).momentum(0.5)),
        |w| Box::new(Adagrad::new([w], 1e-3)),
        |w| Box::new(Adadelta::new([w], 0.05)),
        |w| Box::new(Lion::new([w], 2e-4)),
        |w| Box::new(Muon::new([w], 3e-4)),
        |w| Box::new(Lookahead::new(Adam::new([w], 4e-4))),
    ];
    for (index, make) in optimisers.into_iter().enumerate() {
        for (dtype, compiled) in [(DType::BF16, false), (DType::BF16, true), (DType::F16, false)] {
            let [narrow, wide] = [dtype, DType::F32].map(|own| {
                let w = ones(own);
                let opt = make(&w);
                let step = stepper(compiled, |g| {
                    w.set_grad(g.clone());
                    opt.step();
                });
                (0..40).for_each(|seed| step(&((seeded(&[2, 3], seed) + 2.0) / 100.0).cast(dtype).cast(own)));
                values(&w.tensor().cast(dtype))
            });
            assert!(narrow == wide && wide != [1.0; 6], "{index}, {dtype}, {compiled}: {narrow:?}, not {wide:?}");
        }
    }
}

#[test]
fn a_bf16_model_fine_tunes_at_a_small_rate_as_an_f32_one_does() {
    for compiled in [false, true] {
        let [narrow, wide] = [DType::BF16, DType::F32].map(|dtype| {
            let weight = Param::new((seeded(&[32, 64], 1) / 10.0).cast(DType::BF16).cast(dtype));
            let model = Linear::new(64, 32).without_bias().with_weight(weight);
            let (x, classes) = (seeded(&[16, 64], 2).cast(DType::F32), Tensor::arange(16));
            let (opt, loss) =
                (AdamW::new(model.parameters(), 2e-5), |x: &_| cross_entropy(&model.forward(x), &classes));
            let step = stepper(compiled, |x| {
                opt.zero_grad();
                loss(x).backward();
                opt.step();
            });
            let before = loss(&x).item();
            (0..100).for_each(|_| step(&x));
            before - loss(&x).item()
        });
        assert!(wide > 0.05 && (narrow / wide - 1.0).abs() < 0.05, "the loss fell by {narrow}, and by {wide} in f32");
    }
}

#[test]
fn rows_of_a_narrow_table_gather_small_updates() {
    for compiled in [false, true] {
        let table = Embedding::new(2, 3).with_weight(ones(DType::BF16)).sparse_grad(true);
        let opt = Adam::new(table.parameters(), 1.0 / 1024.0);
        let step = stepper(compiled, |ids| {
            opt.zero_grad();
            table.forward(ids).sum().backward();
            opt.step();
        });
        (0..32).for_each(|_| step(&Tensor::new([1i64, 1])));
        assert_eq!(values(&table.weight().tensor()), [1.0, 1.0, 1.0, 0.96875, 0.96875, 0.96875]);
    }
}

#[test]
fn a_weight_that_is_set_or_cast_between_steps_wins_over_its_master() {
    for compiled in [false, true] {
        let w = ones(DType::BF16);
        let opt = Sgd::new([&w], 1.0 / 1024.0).momentum(1e-30);
        let step = stepper(compiled, |_| descend(&w, &opt, 1));
        let after_sixteen_steps = || {
            (0..16).for_each(|_| step(&Tensor::zeros(())));
            w.tensor().cast(DType::F32).max().item()
        };
        assert_eq!(after_sixteen_steps(), 1.0 - 1.0 / 64.0);
        w.set(Tensor::full([2, 3], 2.0).cast(DType::BF16));
        assert_eq!(after_sixteen_steps(), 2.0 - 1.0 / 64.0);
        for (dtype, sixty_fourths) in [(DType::F32, 2.0), (DType::F16, 3.0), (DType::F64, 4.0), (DType::BF16, 5.0)] {
            w.cast(dtype);
            assert_eq!(after_sixteen_steps(), 2.0 - sixty_fourths / 64.0, "{dtype}");
        }
    }
}

#[test]
fn a_run_with_narrow_weights_resumes_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let start = |dtype| {
        let w = ones(dtype);
        (w.clone(), Lookahead::new(AdamW::new([&w], 3e-4)))
    };
    let (run, resumed, widened) = (start(DType::BF16), start(DType::BF16), start(DType::F32));
    descend(&run.0, &run.1, 7);
    save(&run, &path).unwrap();
    load(&resumed, &path).unwrap();
    load(&widened, &path).unwrap();
    [&run, &resumed, &widened].into_iter().for_each(|(w, opt)| descend(w, opt, 30));

    let [whole, parts] = [&run, &resumed].map(Stateful::state_dict);
    assert!(whole.keys().eq(parts.keys()) && whole["1.inner.groups.0.state.0.master"].dtype() == DType::F32);
    whole.iter().for_each(|(name, value)| assert_eq!(values(value), values(&parts[name]), "{name}"));
    assert!(widened.state_dict().keys().all(|name| !name.ends_with("master")));
}

#[test]
fn a_checkpoint_with_narrow_moments_and_no_masters_resumes() {
    // Three steps of this optimiser from weights of 1, with gradients of 1.
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/narrow-moments-1.safetensors");
    let w = ones(DType::BF16);
    let run = (w.clone(), Adam::new([&w], 0.125));
    descend(&w, &run.1, 1);
    load(&run, path).unwrap();
    assert_close(&w.tensor(), &[0.625; 6], 4e-3, "as saved");
    run.1.set_lr(1.0 / 1024.0);
    descend(&w, &run.1, 128);
    assert_close(&w.tensor(), &[0.5; 6], 4e-3, "trained on");
    assert_eq!(run.state_dict()["1.groups.0.state.0.step"].item(), 131.0);
}

#[test]
fn an_average_of_narrow_weights_moves_and_survives_being_swapped_in() {
    for (dtype, compiled) in [(DType::BF16, true), (DType::F16, false)] {
        let w = ones(dtype);
        let ema = Ema::new([&w], 0.9998);
        ema.update();
        w.set(w.tensor() * 2.0);
        let update = stepper(compiled, |_| ema.update());
        for _ in 0..300 {
            update(&Tensor::zeros(()));
            ema.averaged(|| ());
        }
        assert_close(&ema.averaged(|| w.tensor()), &[2.0 - 0.9998f64.powi(300); 6], 4e-3, dtype);
        assert_eq!(values(&w.tensor()), [2.0; 6]);
    }
}

#[test]
fn a_narrow_target_network_follows_at_a_small_rate() {
    for (dtype, compiled) in [(DType::BF16, true), (DType::F16, false)] {
        let [target, online] = [1.0, 2.0].map(|value| {
            Linear::new(3, 2).without_bias().with_weight(Param::new(Tensor::full([2, 3], value).cast(dtype)))
        });
        let follow = stepper(compiled, |_| target.lerp_from(&online, 2e-4));
        (0..300).for_each(|_| follow(&Tensor::zeros(())));
        assert_close(&target.weight().tensor(), &[2.0 - 0.9998f64.powi(300); 6], 4e-3, dtype);
    }
}

#[test]
fn many_small_gradients_of_a_narrow_weight_add_up() {
    for (dtype, compiled, by_rows) in
        [(DType::BF16, true, false), (DType::F16, false, false), (DType::BF16, false, true)]
    {
        let table = Embedding::new(2, 3).with_weight(ones(dtype)).sparse_grad(by_rows);
        let add = stepper(compiled, |size| (table.forward(&Tensor::arange(2)) * size.cast(dtype)).sum().backward());
        add(&Tensor::new(4096.0f32));
        (0..64).for_each(|_| add(&Tensor::new(1.0f32)));
        let sum = table.weight().grad().unwrap();
        assert_eq!((sum.dtype(), values(&sum)), (dtype, vec![4160.0; 6]));
    }
}

#[test]
fn gradients_that_are_unscaled_or_clipped_below_the_range_of_f16_still_count() {
    for dtype in NARROW {
        let w = ones(dtype);
        let (opt, scaler) = (Adam::new([&w], 0.25).eps(1e-20), LossScaler::new());
        scaler.scale(&(w.tensor().cast(DType::F32).sum() * 1e-9)).backward();
        scaler.step(&opt);
        assert_close(&w.tensor(), &[0.75; 6], 1e-6, dtype);

        opt.reset();
        w.set_grad(w.tensor().detach());
        clip_grad_norm([&w], 1e-9);
        opt.step();
        assert_close(&w.tensor(), &[0.5; 6], 1e-6, dtype);
    }
}

#[test]
fn a_trainer_resumes_narrow_weights_with_their_masters() {
    let fit = |folder: &std::path::Path, steps| {
        let model = Linear::new(3, 2).without_bias().with_weight(ones(DType::BF16));
        let (opt, ema) = (Adam::new(model.parameters(), 1.0 / 1024.0), Ema::new(model.parameters(), 0.9));
        let loader = DataLoader::new(TensorDataset::new(Tensor::ones([8, 3]), Tensor::ones([8])).unwrap(), 2);
        let trainer = Trainer::new(&model, &opt, |batch: &Batch| model.forward(&batch.inputs).mean());
        trainer
            .accumulate(2)
            .clip_grad_norm(0.5)
            .ema(&ema)
            .steps(steps)
            .folder(folder)
            .quiet(true)
            .fit(&loader)
            .unwrap();
        values(&opt.state_dict()["groups.0.state.weight.master"])
    };
    let [whole, parts] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fit(parts.path(), 3);
    let masters = fit(whole.path(), 7);
    assert_eq!(fit(parts.path(), 7), masters);
    assert!(masters.iter().all(|master| (master - (1.0 - 7.0 / 1024.0)).abs() < 1e-6), "{masters:?}");
}

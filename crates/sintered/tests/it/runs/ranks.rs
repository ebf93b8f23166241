//! Several ranks against one. The claims that hold for any group are shared with the tests of MPI.

use std::path::Path;

use sintered::data::{BatchContext, Shard, Stream, StreamLoader, StreamReader};
use sintered::distributed::{DataParallel, Group};
use sintered::prelude::*;
use sintered::{Error, Result};

use super::loaders::Count;
use super::{Net, assert_near, assert_says, bits, points, when};

/// 33 items in batches of 8 leave one of a single item, which does not go round.
fn trained(group: &Group, device: Device, eager: bool, accumulate: usize) -> Result<Vec<f64>> {
    let net = Net::new(group.rank() as u64, 0.0);
    net.to_device(device)?;
    let opt = Sgd::new(net.parameters(), 0.3).momentum(0.9);
    let [train, held_out] = [33, 17]
        .map(|count| points(count, 8).device(device).seed(group.rank() as u64).shard(group.rank(), group.size()));
    let trainer = net.trainer(&opt).group(group).epochs(3).eager(eager).accumulate(accumulate).clip_grad_norm(0.5);
    let fit = trainer.metric(Confusion::new(0..3)).validation(&held_out).fit(&train)?;
    Ok(net.weights().into_iter().chain(fit.scores().iter().map(|(_, value)| value)).collect())
}

pub(super) fn matches_one_rank(group: &Group, device: Device) -> Result<()> {
    for (eager, accumulate) in [(false, 1), (true, 1), (false, 2)] {
        let own = trained(group, device, eager, accumulate)?;
        let first = Buffer::new(Tensor::from_slice(&own, own.len()));
        group.broadcast(&first)?;
        assert_eq!(own, first.tensor().to_vec::<f64>(), "all ranks have the same bits");
        let alone = Buffer::new(first.tensor());
        if group.rank() == 0 {
            alone.set(Tensor::from_vec(trained(&Group::solo(), device, eager, accumulate)?, own.len()));
        }
        group.broadcast(&alone)?;
        assert_near(&own, &alone.tensor().to_vec::<f64>(), 1e-5);
    }
    Ok(())
}

/// The last rank's lookup fails before the backward pass, and then one after it that no gradient needs.
pub(super) fn fails_together_and_goes_on(group: &Group, device: Device) -> Result<()> {
    let model = (Embedding::new(5, 4), BatchNorm1d::new(4), Linear::new(4, 1));
    model.to_device(device)?;
    let (opt, parallel) = (Adam::new(model.parameters(), 0.1), DataParallel::new(group, &model)?.bucket_bytes(1));
    let step = compile(|(early, late): &(Tensor, Tensor)| {
        opt.zero_grad();
        model.2.forward(&model.1.forward(&model.0.forward(early))).square().mean().backward();
        parallel.average_gradients(1);
        opt.step();
        early.index_select(0, late)
    });
    let good = Tensor::new([0i64, 1]).to(device);
    let bad = if group.rank() + 1 == group.size() { Tensor::new([0i64, 7]).to(device) } else { good.clone() };
    for input in [(bad.clone(), good.clone()), (good.clone(), bad.clone()), (bad.clone(), bad)] {
        let before = bits(&(&model, &opt));
        assert_says(step.try_call(&input), &["index 7 is out of range"]);
        assert!(bits(&(&model, &opt)) == before);
        step.try_call(&(good.clone(), good.clone()))?;
        assert!(bits(&(&model, &opt)) != before);
    }
    Ok(())
}

/// A run with dropout, which calls `after` after each step and stops if that says so.
pub(super) fn resumable(group: &Group, folder: &Path, after: impl Fn(u64) -> bool) -> Result<Vec<f64>> {
    let net = Net::new(0, 0.3);
    let opt = Adam::new(net.parameters(), 0.05);
    (net.trainer(&opt).group(group).epochs(3).folder(folder).checkpoint_every(2))
        .on_step(|status| when(after(status.step()), || status.stop()))
        .fit(&points(33, 8).shard(group.rank(), group.size()))?;
    Ok(net.weights())
}

#[test]
fn two_and_three_ranks_match_one() {
    Group::in_threads(2, |group| matches_one_rank(group, Device::cpu())).unwrap();
    Group::in_threads(3, |group| matches_one_rank(group, Device::cpu())).unwrap();
}

#[test]
fn a_step_that_fails_on_one_rank_changes_nothing_on_any() {
    Group::in_threads(3, |group| fails_together_and_goes_on(group, Device::cpu())).unwrap();
}

#[test]
fn buckets_leave_while_the_backward_pass_runs_and_are_awaited_before_any_update() {
    let plans = Group::in_threads(2, |group| {
        let model: Vec<_> = (0..3).map(|_| Linear::new(16, 16)).collect();
        let (opt, parallel) = (Sgd::new(model.parameters(), 0.1), DataParallel::new(group, &model)?.bucket_bytes(1024));
        let step = compile(|x: &Tensor| {
            model.iter().fold(x.clone(), |x, layer| layer.forward(&x).tanh()).mean().backward();
            parallel.average_gradients(1);
            opt.step();
            opt.zero_grad();
        });
        Ok(step.explain(&Tensor::ones([4, 16]))?.to_string())
    });
    let plan = plans.unwrap().remove(0);
    let kind = |line: &str| {
        [("all_reduce_start", 's'), ("all_reduce_wait", 'w'), ("matmul", 'm')]
            .into_iter()
            .find(|(name, _)| line.contains(name))
    };
    let order: String = plan
        .split("kernels, arena")
        .filter(|part| part.contains("all_reduce"))
        .last()
        .unwrap()
        .lines()
        .filter_map(kind)
        .map(|(_, letter)| letter)
        .collect();
    assert_eq!(order, "mmmmsmmsmmswww", "{plan}");
}

#[test]
fn gradients_of_any_dtype_are_averaged_by_weight_and_frozen_ones_are_left() {
    for dtype in [DType::F64, DType::BF16] {
        let means = Group::in_threads(3, |group| {
            let params = [[2, 3], [0, 1], [1, 1]].map(|shape| Param::new(Tensor::zeros(shape).cast(dtype)));
            let parallel = DataParallel::new(group, &params)?;
            let (weight, grad) = [(1.0, 2.0), (3.0, 6.0), (0.0, f64::NAN)][group.rank()];
            params[..2].iter().for_each(|param| param.set_grad(param.tensor().full_like(grad)));
            parallel.try_average_gradients(weight)?;
            assert!(params[2].grad().is_none());
            Ok(params[0].grad().unwrap().cast(DType::F64).to_vec::<f64>())
        });
        assert_eq!(means.unwrap(), [[5.0; 6]; 3]);
    }
}

#[test]
fn ranks_resume_with_their_own_random_streams() {
    let run = |size, folder: &Path, stop| {
        Group::in_threads(size, |group| resumable(group, folder, |step| step == stop && group.rank() == 1)).unwrap()
    };
    let unbroken = run(3, tempfile::tempdir().unwrap().path(), 0);
    let [same, other] = [3, 4].map(|size| {
        let folder = tempfile::tempdir().unwrap();
        assert_ne!(run(3, folder.path(), 7), unbroken);
        run(size, folder.path(), 0)
    });
    assert_eq!(same, unbroken);
    assert!(other[0] != unbroken[0] && other.iter().all(|weights| *weights == other[0]));

    let draws = Group::in_threads(2, |group| DataParallel::new(group, &()).map(|_| Tensor::rand([1]).item())).unwrap();
    assert_ne!(draws[0], draws[1]);
}

#[test]
fn all_ranks_refuse_another_run_unchanged_and_can_start_a_new_one() {
    let folder = tempfile::tempdir().unwrap();
    Group::in_threads(2, |group| resumable(group, folder.path(), |_| false)).unwrap();
    let other_rate = |group: &Group| {
        let (net, loader) = (Net::new(0, 0.3), points(33, 8).shard(group.rank(), group.size()));
        let (opt, before) = (Adam::new(net.parameters(), 0.5), bits(&net));
        let trainer = || net.trainer(&opt).group(group).epochs(3).folder(folder.path());
        assert_says(trainer().fit(&loader), &["optimizer.lr was 0.05, but is now 0.5"]);
        assert_eq!(bits(&net), before);
        trainer().resume(false).restore_best(true).fit(&loader).map(|_| net.weights())
    };
    let weights = Group::in_threads(3, other_rate).unwrap();
    assert!(weights.iter().all(|own| *own == weights[0]));
    assert!(folder.path().join("earlier-1/checkpoints/step-000000015.safetensors").exists());
}

#[test]
fn a_streamed_epoch_ends_with_the_last_shard_and_resumes() {
    let run = |folder: &Path, stop| {
        let ranks = Group::in_threads(3, |group| {
            manual_seed(0);
            let (model, loader) = (Linear::new(1, 1), StreamLoader::new(Count::default(), 12).shard(group.rank(), 3));
            let opt = Sgd::new(model.parameters(), 0.1);
            let forward = |batch: &Batch| (model.forward(&batch.inputs.unsqueeze(1)) - 1.0).square().mean();
            let fit = (Trainer::new(&model, &opt, forward).group(group).quiet(true).epochs(3).folder(folder))
                .on_step(|status| when(status.step() == stop, || status.stop()))
                .fit(&loader)?;
            Ok((fit.steps(), bits(&model)))
        });
        ranks.unwrap().remove(0)
    };
    let unbroken = run(tempfile::tempdir().unwrap().path(), 0);
    assert_eq!(unbroken.0, 15, "shards of 17, 17 and 16 items have up to 5 batches");
    for stop in [4, 5, 6] {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!((run(folder.path(), stop).0, run(folder.path(), 0)), (stop, unbroken.clone()));
    }
}

/// The first shard holds the numbers 1 and 2, and the second those from 3 to 8.
struct Lopsided;

struct Numbers(std::ops::Range<u64>);

impl Stream for Lopsided {
    type Reader = Numbers;

    fn open(&self, shard: &Shard, position: Option<&[u64]>) -> Result<Numbers> {
        let all = if shard.index() == 0 { 1..3 } else { 3..9 };
        Ok(Numbers(position.map_or(all.start, |position| position[0])..all.end))
    }
}

impl StreamReader for Numbers {
    type Batch = Tensor;

    fn read(&mut self, _: usize, _: &mut BatchContext) -> Result<Option<(Tensor, usize)>> {
        Ok(self.0.next().map(|number| (Tensor::new(number as f32), 1)))
    }

    fn position(&self) -> Vec<u64> {
        vec![self.0.start]
    }
}

#[derive(Module)]
struct Tally {
    weight: Param,
    seen: Buffer,
}

#[test]
fn every_item_of_uneven_shards_is_learned_once() {
    let run = |folder: &Path, eager, stop| {
        let ranks = Group::in_threads(2, |group| {
            let model = Tally { weight: Param::new(Tensor::zeros(())), seen: Buffer::new(Tensor::zeros(())) };
            let Tally { weight, seen } = &model;
            let opt = Sgd::new(model.parameters(), 1.0);
            let forward = |x: &Tensor| {
                seen.set(seen.tensor() + x);
                -weight.tensor() * x
            };
            (Trainer::new(&model, &opt, forward).group(group).quiet(true).eager(eager).epochs(2).folder(folder))
                .on_step(|status| when(status.step() == stop, || status.stop()))
                .fit(&StreamLoader::new(Lopsided, 2).shard(group.rank(), 2))?;
            Ok([weight.tensor().item(), seen.tensor().item()])
        });
        ranks.unwrap().remove(0)
    };
    // Each step adds the mean of its items: (1 + 3) / 2, (2 + 4) / 2, and then 5, 6, 7 and 8 alone.
    let expected = [2.0 * 31.0, 2.0 * 3.0];
    for (eager, stop) in [(true, 0), (false, 0), (false, 2), (false, 4), (true, 6)] {
        let folder = tempfile::tempdir().unwrap();
        run(folder.path(), eager, stop);
        assert_eq!(run(folder.path(), eager, 0), expected, "stopped after step {stop}");
    }
}

#[test]
fn no_rank_waits_for_one_that_has_failed_left_or_strayed() {
    /// What rank 0 is told.
    fn told(rank: impl Fn(&Group) -> Result<()> + Sync) -> Result<()> {
        Group::in_threads(2, |group| Ok(rank(group))).unwrap().remove(0)
    }
    assert_says(told(|group| if group.rank() == 0 { group.barrier() } else { Ok(()) }), &["rank 1 has left"]);
    assert_says(told(|group| group.sum(&mut vec![0.0; 1 + group.rank()])), &["ranks 0 and 1 are out of step"]);
    assert_says(
        told(|group| group.broadcast(&Linear::new(1, 1 + group.rank()))),
        &["rank 1 failed", "has shape [1, 1]"],
    );
    let unused = |group: &Group| {
        let params = [0, 1].map(|_| Param::new(Tensor::zeros([1])));
        params[group.rank()].set_grad(Tensor::ones([1]));
        DataParallel::new(group, &params)?.try_average_gradients(1)
    };
    assert_says(told(unused), &["a gradient for the same ones"]);
    let fit = |group: &Group, shard, fails_at| {
        let net = Net::new(0, 0.0);
        let opt = Sgd::new(net.parameters(), 0.1);
        let fail = |step| if (group.rank(), step) == (1, fails_at) { Err(Error::other("no more")) } else { Ok(()) };
        let outcome =
            net.trainer(&opt).group(group).on_step(|status| fail(status.step())).fit(&points(33, 8).shard(shard, 2));
        group.barrier().unwrap();
        outcome.map(drop)
    };
    assert_says(told(|group| fit(group, group.rank(), 2)), &["rank 1 failed: no more"]);
    assert_says(told(|group| fit(group, 0, 0)), &["rank 1 of 2 has shard 0 of 2"]);

    let panicking = || Group::in_threads(2, |group| if group.rank() == 0 { group.barrier() } else { panic!("torn") });
    assert_eq!(std::panic::catch_unwind(panicking).unwrap_err().downcast_ref(), Some(&"torn"));
}

//! The CSV log, the event file and the report.

use std::fs;

use sintered::prelude::*;
use sintered::train::{Metrics, RunLog, Scores};

use super::{assert_says, listing, logged};

fn scores(values: &[(&str, f64)]) -> Scores {
    let mut scores = Scores::new();
    values.iter().for_each(|&(name, value)| scores.set(name, value));
    scores
}

#[test]
fn a_resumed_log_has_each_score_once() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = RunLog::open(&folder, 0).unwrap();
    (1..=3).for_each(|step| log.record(step, &scores(&[("loss", 0.5)])).unwrap());
    assert!(fs::read_to_string(folder.path().join("report.html")).unwrap().contains("http-equiv=\"refresh\""));
    drop(log);
    let path = folder.path().join("log.csv");
    fs::write(&path, fs::read_to_string(&path).unwrap() + "4,17").unwrap();

    let mut log = RunLog::open(&folder, 2).unwrap();
    log.record(2, &scores(&[("loss", 0.5), ("val_loss", f64::NAN)])).unwrap();
    log.record(3, &scores(&[("loss", 1e-300)])).unwrap();
    log.finish("finished").unwrap();
    assert_eq!(
        logged(&folder),
        [["1", "loss", "0.5"], ["2", "loss", "0.5"], ["2", "val_loss", "NaN"], ["3", "loss", "1e-300"]]
    );
    assert!(matches!(&listing(&folder)[..], [events, _, _] if events.starts_with("events.out.tfevents.")));
    let page = fs::read_to_string(folder.path().join("report.html")).unwrap();
    assert!(!page.contains("refresh") && page.matches("<svg").count() == 1 && page.contains("val_loss NaN"));

    RunLog::open(&folder, 0).unwrap();
    assert!(logged(&folder).is_empty());
}

#[test]
fn any_values_can_be_reported() {
    let folder = tempfile::tempdir().unwrap();
    let edges = [0.0, 1.0, 1.0 + f64::EPSILON, -3e38, 5e-324, f64::MAX, f64::MIN, f64::INFINITY, f64::NAN];
    let mut log = RunLog::open(&folder, 0).unwrap();
    for (pair, values) in edges.into_iter().flat_map(|first| edges.map(|second| [first, second])).enumerate() {
        (1..).zip(values).for_each(|(step, value)| log.record(step, &scores(&[(&pair.to_string(), value)])).unwrap());
    }
    log.finish("finished").unwrap();
    assert_eq!(fs::read_to_string(folder.path().join("report.html")).unwrap().matches("<figure>").count(), 81);
}

#[test]
fn names_stay_text() {
    const MARKUP: &str = "</pre><script>alert(\"&\")</script>";
    let formula = "=SUM(A1,\n\"B\")";
    for classes in [2, 50] {
        let folder = tempfile::tempdir().unwrap();
        let metrics = Metrics::new().with(Confusion::new((0..classes).map(|class| format!("{MARKUP}{class}"))));
        let logits = Tensor::zeros([1, classes]);
        metrics.update(&Outcome::new(logits.mean()).predictions(&logits, &Tensor::new([1i64])), 1);
        let mut all = scores(&[(formula, 1.0), (MARKUP, 2.0)]);
        all.merge("", metrics.scores().unwrap());
        RunLog::open(&folder, 0).unwrap().record(1, &all).unwrap();
        let mut log = RunLog::open(&folder, 1).unwrap().summary(MARKUP);
        log.record(1, &all).unwrap();
        log.finish(MARKUP).unwrap();

        let page = fs::read_to_string(folder.path().join("report.html")).unwrap();
        assert!(!page.contains("<script") && page.contains("&#60;/script&#62;1</t"));
        let rows = logged(&folder);
        assert_eq!((rows.len(), &rows[0][1], &*rows[1][1]), (6, &format!("'{formula}"), MARKUP));
    }
}

#[test]
fn someone_elses_log_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("log.csv"), "date,weight\n").unwrap();
    assert_says(RunLog::open(&folder, 0), &["log.csv lacks the header"]);
    assert_eq!(fs::read_to_string(folder.path().join("log.csv")).unwrap(), "date,weight\n");
}

#[test]
fn the_logged_rate_is_the_one_that_its_step_used() {
    let expected = [(3, 0.3), (4, 0.4), (6, 0.6), (8, 0.8)].map(|(step, lr)| (step.to_string(), lr.to_string()));
    for stop_at in [None, Some(4), Some(5), Some(8)] {
        let folder = tempfile::tempdir().unwrap();
        let run = |stop_at: Option<u64>| {
            manual_seed(0);
            let loader = DataLoader::new(TensorDataset::new(Tensor::ones([8, 2]), Tensor::ones([8, 1])).unwrap(), 2);
            let model = Linear::new(2, 1);
            let opt = Sgd::new(model.parameters(), 1.0);
            let loss = |batch: &Batch| model.forward(&batch.inputs).tanh().square().mean();
            let trainer = Trainer::new(&model, &opt, loss).schedule(|step: usize| (step + 1) as f64 / 10.0);
            let mut trainer = trainer.epochs(2).log_every(3).folder(folder.path()).quiet(true).on_step(|status| {
                if Some(status.step()) == stop_at {
                    status.stop();
                }
                Ok(())
            });
            trainer.fit(&loader).unwrap();
        };
        run(stop_at);
        run(None);
        let rates = logged(&folder).into_iter().filter(|row| row[1] == "lr");
        let rates: Vec<_> = rates.map(|row| (row[0].clone(), row[2].clone())).collect();
        assert_eq!(rates, expected, "stopped at {stop_at:?}");
    }
}

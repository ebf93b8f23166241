//! Runs one entry, eagerly or compiled: once for its results, and then against the clock.

use std::collections::BTreeMap;
use std::fs;
use std::hint::black_box;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sintered::{Backward, Param, SparseTensor, Tensor, compile, no_grad, profile};

use crate::Result;
use crate::args::Args;
use crate::entries::{self, Step};
use crate::files::Stored;

/// Calls are timed in batches at least this long, so that reading the clock costs nothing. `timing.py` does the same.
const BATCH_SECONDS: f64 = 1e-4;
/// The fewest batches that are timed, unless they take longer than `PATIENCE_SECONDS`.
const MIN_BATCHES: usize = 3;
const PATIENCE_SECONDS: f64 = 0.1;

#[derive(Deserialize)]
pub struct Request {
    op: String,
    settings: Map<String, Value>,
    inputs: Vec<Stored>,
    /// A layer's parameters, by name.
    weights: BTreeMap<String, Stored>,
    /// One for each float result. Without any, only the forward pass runs.
    cotangents: Vec<Stored>,
    compiled: bool,
    /// How long to go on timing.
    seconds: f64,
    /// What the paths of the results start with, if they are wanted.
    results: Option<String>,
    profile: bool,
}

#[derive(Serialize)]
pub struct Reply {
    /// The time of one call, in the fastest batch.
    seconds: f64,
    /// How far the first call raised the process's resident memory.
    peak_bytes: u64,
    results: Vec<Stored>,
    profile: Option<String>,
}

/// The dense inputs, the sparse one and the cotangents. All are arguments, so that no plan takes them for constants.
type Inputs = (Vec<Tensor>, Option<SparseTensor>, Vec<Tensor>);

pub fn measure(request: &Request) -> Result<Reply> {
    let (_, build) = entries::all().find(|(name, _)| *name == request.op).ok_or("there is no such entry")?;
    let inputs = read_inputs(request)?;
    let step = build(&Args { tensors: &inputs.0, sparse: inputs.1.as_ref(), settings: &request.settings });
    let params = load_weights(&step, &request.weights)?;

    let eager = |inputs: &Inputs| run(request, &step, &params, inputs);
    let compiled = compile(eager);
    let call = || if request.compiled { compiled.call(&inputs) } else { eager(&inputs) };

    // Writing 5 resets the peak. Where there is no such file, memory is reported as 0.
    let _ = fs::write("/proc/self/clear_refs", "5");
    let resident = peak_resident_bytes();
    let mut outputs = call();
    let peak_bytes = peak_resident_bytes().saturating_sub(resident);

    outputs.extend(step.updated());
    let mut results = Vec::new();
    if let Some(prefix) = &request.results {
        for (position, output) in outputs.iter().enumerate() {
            results.push(Stored::write(output, format!("{prefix}{position}"))?);
        }
    }
    drop(outputs);

    let seconds = fastest(request.seconds, &|| drop(black_box(call())));
    let profile = request.profile.then(|| {
        let plan = request.compiled.then(|| compiled.explain(&inputs).ok()).flatten();
        format!("{}{}", plan.map_or(String::new(), |plan| format!("{plan}\n")), profile(call).1)
    });
    Ok(Reply { seconds, peak_bytes, results, profile })
}

fn read_inputs(request: &Request) -> Result<Inputs> {
    let read = |stored: &[Stored]| stored.iter().map(Stored::read).collect::<Result<Vec<_>>>();
    let tensors = read(&request.inputs)?;
    let args = Args { tensors: &tensors, sparse: None, settings: &request.settings };
    let sparse = request.settings.contains_key("sparse").then(|| entries::sparse_input(&args)).transpose()?;
    Ok((tensors, sparse, read(&request.cotangents)?))
}

/// Gives a layer its twin's weights, and returns its parameters in the order of their names.
fn load_weights(step: &Step, weights: &BTreeMap<String, Stored>) -> Result<Vec<Param>> {
    let Some(layer) = step.layer() else { return Ok(Vec::new()) };
    let mut loaded = Vec::new();
    for (name, weight) in weights {
        loaded.push((name.clone(), weight.read()?));
    }
    if let Some((_, weight)) = loaded.first() {
        layer.cast(weight.dtype());
        let mut state = layer.state_dict();
        state.extend(loaded);
        layer.load_state_dict(state)?;
    }
    let params: BTreeMap<_, _> = layer.named_parameters().into_iter().collect();
    Ok(params.into_values().collect())
}

/// The results, followed by the gradients of the inputs and then of the parameters.
fn run(request: &Request, step: &Step, params: &[Param], (tensors, sparse, cotangents): &Inputs) -> Vec<Tensor> {
    let forward = |tensors| step.run(&Args { tensors, sparse: sparse.as_ref(), settings: &request.settings });
    if cotangents.is_empty() {
        return no_grad(|| forward(tensors));
    }
    let track = |(x, stored): (&Tensor, &Stored)| if stored.gradient { x.with_grad() } else { x.clone() };
    let tracked: Vec<Tensor> = tensors.iter().zip(&request.inputs).map(track).collect();
    let outputs = forward(&tracked);

    let leaves = tracked.iter().filter(|x| x.requires_grad()).cloned();
    let leaves: Vec<Tensor> = leaves.chain(params.iter().map(Param::tensor)).collect();
    let floats = outputs.iter().filter(|y| y.dtype().is_float());
    let gradients = Backward::weighted(floats.zip(cotangents)).grad(&leaves);
    outputs.iter().map(Tensor::detach).chain(gradients).collect()
}

/// The seconds that one call takes, in the fastest of the batches that fit in `budget`.
fn fastest(budget: f64, call: &dyn Fn()) -> f64 {
    let start = Instant::now();
    let (mut best, mut calls) = (f64::INFINITY, 1);
    for batches in 1.. {
        let batch_start = Instant::now();
        (0..calls).for_each(|_| call());
        let seconds = batch_start.elapsed().as_secs_f64();
        best = best.min(seconds / calls as f64);
        if seconds < BATCH_SECONDS {
            calls *= 2;
        }
        let spent = start.elapsed().as_secs_f64();
        if spent > budget && (batches >= MIN_BATCHES || spent > PATIENCE_SECONDS) {
            break;
        }
    }
    best
}

fn peak_resident_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()).map_or(0, |kilobytes| kilobytes << 10)
}

//! bullet's `optimiser_state` folder. A `.bin` file has, for each tensor, its name, a newline, a count and the values.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use sintered::Result;
use sintered::module::{Entry, Visitor};
use sintered::prelude::*;

use super::{BulletParam, Files, bullet_params, f32_bytes, f32_values};
use crate::error::{InFile, ensure, in_file};
use crate::formats::InputFile;

const WEIGHTS: &str = "optimiser_state/weights.bin";
const STEPS: &str = "optimiser_state/step.txt";
/// Each file of moments, with the name that optimisers give them.
const MOMENTS: [(&str, &str); 3] = [
    ("optimiser_state/momentum.bin", "exp_avg"),
    ("optimiser_state/velocity.bin", "exp_avg_sq"),
    ("optimiser_state/slow.bin", "slow"),
];
/// The step count for moments that come without one. It is long past any bias correction.
const STEPS_IF_UNKNOWN: i64 = 1_200_000;
const MAX_NAME: usize = 256;

/// Loads the weights from a checkpoint of bullet's, or from an export of [`Trainer`](crate::Trainer)'s. `path` is the
/// folder `<name>-<superbatch>`, the `optimiser_state` in it, or a file such as `weights.bin`.
///
/// # Errors
/// If the file is cut, its tensors are not those of the module, or the module is a
/// [`ChessNetwork`](crate::ChessNetwork) and the export records another. The module is then as it was.
pub fn load_weights(path: impl AsRef<Path>, module: &(impl Module + ?Sized)) -> Result<()> {
    let (path, params) = (path.as_ref(), bullet_params(module));
    super::origin::check_network(path, module)?;
    let values = read_tensors(&if path.is_dir() { inside(path, WEIGHTS) } else { path.into() }, &params)?;
    params.iter().zip(values).for_each(|(named, value)| named.param.set(value));
    Ok(())
}

/// Loads the moments, the slow weights and the step counts that `optimizer` keeps, from such a folder.
///
/// # Errors
/// If a file that it needs is missing or cut, or does not fit `module`. The optimiser is then as it was.
pub fn load_optimizer(
    folder: impl AsRef<Path>,
    module: &(impl Module + ?Sized),
    optimizer: &dyn Optimizer,
) -> Result<()> {
    let (folder, params) = (folder.as_ref(), bullet_params(module));
    // All is read before anything is set.
    let mut changes: Vec<(Buffer, Tensor)> = Vec::new();
    for (file, moment) in MOMENTS {
        if let Some(moments) = optimizer_buffers(optimizer, &params, moment) {
            changes.extend(moments.into_iter().zip(read_tensors(&inside(folder, file), &params)?));
        }
    }
    ensure!(!changes.is_empty(), "the optimiser has no Adam moments for these parameters, so none can be loaded");
    let path = inside(folder, STEPS);
    let steps = if path.exists() { read_steps(&path, &params)? } else { vec![STEPS_IF_UNKNOWN; params.len()] };
    if let Some(counters) = optimizer_buffers(optimizer, &params, "step") {
        changes.extend(counters.into_iter().zip(steps.into_iter().map(Tensor::new)));
    }
    for (buffer, value) in changes {
        buffer.set(value);
    }
    Ok(())
}

/// The weights, and whichever of bullet's moments the optimiser has.
pub(crate) fn state_files(module: &(impl Module + ?Sized), optimizer: &dyn Optimizer) -> Files {
    let params = bullet_params(module);
    let mut files = vec![(WEIGHTS, encode_tensors(&params, params.iter().map(|named| named.param.tensor())))];
    for (file, moment) in MOMENTS {
        if let Some(moments) = optimizer_buffers(optimizer, &params, moment) {
            files.push((file, encode_tensors(&params, moments.iter().map(Buffer::tensor))));
        }
    }
    if let Some(counters) = optimizer_buffers(optimizer, &params, "step") {
        let line = |(named, counter): (&BulletParam, Buffer)| format!("{},{}\n", named.name, counter.tensor().item());
        files.push((STEPS, params.iter().zip(counters).map(line).collect::<String>().into_bytes()));
    }
    files
}

/// A `.bin` file with a value for each parameter.
fn encode_tensors(params: &[BulletParam], values: impl Iterator<Item = Tensor>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (named, value) in params.iter().zip(values) {
        bytes.extend(named.name.bytes());
        bytes.push(b'\n');
        bytes.extend((named.len() as u64).to_le_bytes());
        bytes.extend(f32_bytes(&named.to_bullet_form(&value).to_vec()));
    }
    bytes
}

/// Where a file is, whether `folder` holds `optimiser_state` or is it.
fn inside(folder: &Path, file: &str) -> PathBuf {
    let is_state_folder = folder.join("weights.bin").exists();
    folder.join(if is_state_folder { file.trim_start_matches("optimiser_state/") } else { file })
}

/// The optimiser's state of this name for each parameter, if it has that for all.
fn optimizer_buffers(optimizer: &dyn Optimizer, params: &[BulletParam], moment: &str) -> Option<Vec<Buffer>> {
    let mut all = BTreeMap::new();
    Visitor::walk(optimizer, |name, entry| {
        if let (Entry::Buffer(buffer), Some((_, name))) = (entry, name.split_once(".state.")) {
            all.insert(name.to_owned(), buffer.clone());
        }
    });
    params.iter().map(|named| all.remove(&format!("{}.{moment}", named.path))).collect()
}

/// Reads a `.bin` file into a tensor for each parameter, with that parameter's shape, dtype and device.
fn read_tensors(path: &Path, params: &[BulletParam]) -> Result<Vec<Tensor>> {
    let bytes = fs::read(path).in_file(path)?;
    let (mut rest, mut found) = (&bytes[..], BTreeMap::new());
    while !rest.is_empty() {
        let offset = bytes.len() - rest.len();
        let (name, values) =
            split_tensor(&mut rest).map_err(|cause| in_file(path, format!("byte offset {offset}: {cause}")))?;
        if found.insert(name, values).is_some() {
            return Err(in_file(path, format!("byte offset {offset}: `{name}` is there twice")));
        }
    }
    let (mut tensors, mut faults) = (Vec::new(), Vec::new());
    for named @ BulletParam { name, .. } in params {
        match found.remove(&**name).map(f32_values) {
            None => faults.push(format!("`{name}` is missing")),
            Some(values) if values.len() != named.len() => {
                faults.push(format!("`{name}` has {} values, but {} are needed", values.len(), named.len()));
            }
            Some(values) if !values.iter().all(|value| value.is_finite()) => {
                faults.push(format!("`{name}` is not finite"))
            }
            Some(values) => tensors.push(named.to_own_form(&values)?),
        }
    }
    faults.extend(found.keys().map(|name| format!("`{name}` is extra")));
    if faults.is_empty() {
        Ok(tensors)
    } else {
        Err(in_file(path, format!("it does not fit the network: {}", faults.join("; "))))
    }
}

/// Takes the next tensor's name and the bytes of its values off the front of `rest`.
fn split_tensor<'a>(rest: &mut &'a [u8]) -> Result<(&'a str, &'a [u8]), String> {
    let length = rest.iter().take(MAX_NAME).take_while(|byte| byte.is_ascii_graphic()).count();
    ensure!(length > 0 && rest.get(length) == Some(&b'\n'), "a tensor's name and a newline should be here");
    let name = str::from_utf8(&rest[..length]).expect("ASCII is UTF-8");
    let cut = || format!("the file is cut in `{name}`");
    let (count, after) = rest[length + 1..].split_first_chunk().ok_or_else(cut)?;
    let size = usize::try_from(u64::from_le_bytes(*count)).ok().and_then(|count| count.checked_mul(4));
    let (values, after) = size.and_then(|size| after.split_at_checked(size)).ok_or_else(cut)?;
    *rest = after;
    Ok((name, values))
}

/// Reads lines of `name,step` into a step count for each parameter.
fn read_steps(path: &Path, params: &[BulletParam]) -> Result<Vec<i64>> {
    let parse = |line: &str| {
        let malformed = || format!("expected `name,step`, but found {line:?}");
        let (name, step) = line.split_once(',').ok_or_else(malformed)?;
        Ok((name.trim().to_owned(), step.trim().parse::<u32>().map_err(|_| malformed())?))
    };
    let (mut input, mut steps) = (InputFile::open(path)?, BTreeMap::new());
    while let Some(((name, step), _)) = input.line(parse)? {
        steps.insert(name, i64::from(step));
    }
    let step_of = |name: &str| steps.get(name).copied().ok_or_else(|| in_file(path, format!("`{name}` is missing")));
    params.iter().map(|named| step_of(&named.name)).collect()
}

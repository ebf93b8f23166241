//! The machine's FMA peak, from `peers/limits.rs`, which must be built for this very processor.

use std::fs;
use std::process::Command;

use crate::Result;

const LIMITS: &str = include_str!("../peers/limits.rs");

/// GFLOP/s on as many threads as the kernels use.
pub fn measure() -> Result<f64> {
    build_and_run().map_err(|cause| format!("the FMA peak cannot be measured; give it with --peak: {cause}").into())
}

fn build_and_run() -> Result<f64> {
    let folder = tempfile::tempdir()?;
    let (source, program) = (folder.path().join("limits.rs"), folder.path().join("limits"));
    fs::write(&source, LIMITS)?;
    let flags = ["-O", "--edition=2024", "-Ctarget-cpu=native", "-o"];
    output(Command::new("rustc").args(flags).arg(&program).arg(source))?;
    let line = output(Command::new(program).arg("peak").env("SINTERED_THREADS", sintered::num_threads().to_string()))?;
    Ok(line.split_whitespace().find_map(|word| word.parse().ok()).ok_or("it printed no number")?)
}

fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let done = command.output().map_err(|cause| format!("{name}: {cause}"))?;
    if !done.status.success() {
        return Err(format!("{name} failed: {}", String::from_utf8_lossy(&done.stderr)).into());
    }
    Ok(String::from_utf8(done.stdout)?)
}

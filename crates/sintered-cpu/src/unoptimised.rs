//! The warning that this crate was built without optimisation. `build.rs` finds that out.

use std::io::{self, Write};

const WARNING: &str = "\
sintered: the CPU kernels were built without optimisation, and are about a hundred times slower.
Build with `--release`, or add this to the Cargo.toml at the root of your workspace:

    [profile.dev.package.sintered-cpu]
    opt-level = 3

";

/// Says on standard error how to get fast kernels, if they are slow.
pub(crate) fn warn() {
    if cfg!(unoptimised) {
        // `eprint!` would panic on a closed pipe, and a test harness would hide what it prints.
        let _ = io::stderr().write_all(WARNING.as_bytes());
    }
}

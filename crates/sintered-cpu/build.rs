//! Sets `cfg(unoptimised)` if this crate is being built without optimisation, which the source cannot ask for itself.

use std::env;

fn main() {
    let from_profile = env::var("OPT_LEVEL").unwrap_or_default();
    // `RUSTFLAGS` come after the profile's flags, and the last one counts.
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let from_flags = flags.rsplit('\x1f').find_map(opt_level);

    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(unoptimised)");
    if from_flags.unwrap_or(&from_profile) == "0" {
        println!("cargo::rustc-cfg=unoptimised");
    }
}

/// The level that a flag of `rustc` sets, if it sets one.
fn opt_level(flag: &str) -> Option<&str> {
    if flag == "-O" {
        return Some("3");
    }
    flag.split_once("opt-level=").map(|(_, level)| level)
}

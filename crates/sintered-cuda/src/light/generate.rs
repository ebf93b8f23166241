//! Counting, and random numbers from Philox, which are bit for bit those of the CPU if they are uniform.

use sintered_ir::op::{Distribution, Random};

use crate::recipe::{Array, Launch, Recipe, source};

fn kernel(name: &'static str) -> Launch {
    Launch::new(source(concat!(include_str!("../philox.cuh"), include_str!("generate.cu")), &[]), name)
}

pub fn iota(recipe: &mut Recipe, y: &Array) {
    recipe.launch(kernel("iota").threads(y.numel()).arg(y.ptr).arg(y.numel()));
}

pub fn random(recipe: &mut Recipe, op: &Random, key: &Array, y: &Array) {
    let distribution: i32 = match op.distribution {
        Distribution::Uniform => 0,
        Distribution::Normal => 1,
        Distribution::Bits => 2,
    };
    let launch = kernel("draw").threads(op.blocks() as usize);
    recipe.launch(launch.arg(key.ptr).arg(y.ptr).arg(y.bytes() / 4).arg(op.skip).arg(distribution));
}

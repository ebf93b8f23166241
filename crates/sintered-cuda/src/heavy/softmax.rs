//! Softmax and cross-entropy, with their gradients. They take rows of any length.

use sintered_ir::op::{
    CrossEntropy, CrossEntropyGradInputs, CrossEntropyInputs, CrossEntropyOutputs, Softmax, SoftmaxGradInputs,
};

use super::rows::{launch_over_rows, matrix_size};
use crate::recipe::{Args, Array, Launch, Recipe, Selection, accept};

/// The `Options` of `softmax.cu`.
#[derive(Default)]
struct Options {
    log: bool,
    ignored_class: Option<i64>,
    gradient_stride: usize,
}

fn begin(recipe: &Recipe, matrix: &Array, name: &'static str) -> Launch {
    launch_over_rows(recipe, matrix, include_str!("softmax.cu"), name)
}

/// Adds the launch, with the two arguments that all four kernels end with.
fn finish(
    recipe: &mut Recipe,
    launch: Launch,
    matrix: &Array,
    Options { log, ignored_class, gradient_stride }: Options,
) {
    let options = Args::default().with(ignored_class.unwrap_or(0)).with(gradient_stride);
    recipe.launch(launch.arg(matrix_size(matrix)).arg(options.with(ignored_class.is_some()).with(log)));
}

pub fn select_softmax(op: &Softmax) -> Selection<'_> {
    accept(|recipe, inputs, outputs| {
        let (x, y) = (&inputs[0], &outputs[0]);
        let launch = begin(recipe, x, "softmax").arg(recipe.aligned(x).ptr).arg(y.ptr);
        finish(recipe, launch, x, Options { log: op.log, ..Options::default() });
    })
}

pub fn select_softmax_grad(op: &Softmax) -> Selection<'_> {
    accept(|recipe, inputs, outputs| {
        let (SoftmaxGradInputs { gradient, y }, dx) = (SoftmaxGradInputs::of(inputs), &outputs[0]);
        let launch = begin(recipe, y, "softmax_grad").arg(recipe.aligned(gradient).ptr).arg(recipe.aligned(y).ptr);
        finish(recipe, launch.arg(dx.ptr), y, Options { log: op.log, ..Options::default() });
    })
}

pub fn select_cross_entropy(op: &CrossEntropy) -> Selection<'_> {
    accept(|recipe, inputs, outputs| {
        let CrossEntropyInputs { logits, classes } = CrossEntropyInputs::of(inputs);
        let CrossEntropyOutputs { losses, statistics } = CrossEntropyOutputs::of(outputs);
        let launch = begin(recipe, logits, "cross_entropy").arg(recipe.aligned(logits).ptr).arg(classes.ptr);
        let launch = launch.arg(losses.ptr).arg(statistics.ptr).arg(recipe.may_fail());
        finish(recipe, launch, logits, Options { ignored_class: op.ignore, ..Options::default() });
    })
}

pub fn select_cross_entropy_grad(op: &CrossEntropy) -> Selection<'_> {
    accept(|recipe, inputs, outputs| {
        let CrossEntropyGradInputs { gradient, logits, classes, statistics } = CrossEntropyGradInputs::of(inputs);
        let launch = begin(recipe, logits, "cross_entropy_grad").arg(gradient.ptr).arg(recipe.aligned(logits).ptr);
        let launch = launch.arg(classes.ptr).arg(recipe.aligned(statistics).ptr).arg(outputs[0].ptr);
        let options = Options { log: false, ignored_class: op.ignore, gradient_stride: gradient.strides()[0] };
        finish(recipe, launch, logits, options);
    })
}

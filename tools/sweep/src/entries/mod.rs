//! The entries: for each name, the call that is timed. Each file has the twins of the Python module of its name.

use std::sync::Arc;

use sintered::{Module, Param, Tensor};

use crate::args::Args;

/// A table of entries. Each line is `"name" => expression`, or a list of methods that are all called alike.
macro_rules! functions {
    ($table:ident, |$a:ident| $($name:literal => $call:expr,)*) => {
        pub const $table: &[super::Entry] =
            &[$(($name, |_| super::Step::function(|$a| super::Outputs::list($call))),)*];
    };
    ($table:ident, |$a:ident| $receiver:expr, [$($method:ident)*] $arguments:tt) => {
        pub const $table: &[super::Entry] = &[$((stringify!($method), |_| {
            super::Step::function(|$a| super::Outputs::list($receiver.$method $arguments))
        }),)*];
    };
}

/// A table of layers, each `"name" => layer`. One that is not called by `forward(x)` adds `; |layer| call`.
macro_rules! layers {
    ($table:ident, |$a:ident| $($name:literal => $build:expr $(; |$layer:ident| $call:expr)?,)*) => {
        #[allow(unused_variables)]
        pub const $table: &[super::Entry] = &[$(($name, |$a| layers!(@step $a, $build $(, $layer, $call)?)),)*];
    };
    (@step $a:ident, $build:expr) => {
        layers!(@step $a, $build, layer, layer.forward(&$a[0]))
    };
    (@step $a:ident, $build:expr, $layer:ident, $call:expr) => {
        super::Step::of_layer($build, |$layer, $a| super::Outputs::list($call))
    };
}

mod images;
mod indexing;
mod losses;
mod optimizers;
mod pointwise;
mod products;
mod random;
mod reductions;
mod shapes;

pub use indexing::sparse_input;

/// A name, and what builds its step. Building is not timed.
pub type Entry = (&'static str, fn(&Args) -> Step);

pub fn all() -> impl Iterator<Item = Entry> {
    let modules = [
        images::TABLES,
        indexing::TABLES,
        losses::TABLES,
        optimizers::TABLES,
        pointwise::TABLES,
        products::TABLES,
        random::TABLES,
        reductions::TABLES,
        shapes::TABLES,
    ];
    modules.into_iter().flatten().copied().flatten().copied()
}

type Run = dyn Fn(&Args) -> Vec<Tensor> + Send + Sync;

/// What is timed, with the state that it uses.
pub struct Step {
    run: Box<Run>,
    layer: Option<Arc<dyn Module>>,
    /// Parameters that a call changes, in their values or their gradients.
    updated: Vec<Param>,
}

impl Step {
    fn function(run: fn(&Args) -> Vec<Tensor>) -> Self {
        Self { run: Box::new(run), layer: None, updated: Vec::new() }
    }

    fn of_layer<M: Module + 'static>(layer: M, run: fn(&M, &Args) -> Vec<Tensor>) -> Self {
        let layer = Arc::new(layer);
        Self { layer: Some(layer.clone()), run: Box::new(move |a| run(&layer, a)), updated: Vec::new() }
    }

    pub fn run(&self, a: &Args) -> Vec<Tensor> {
        (self.run)(a)
    }

    pub fn layer(&self) -> Option<&dyn Module> {
        self.layer.as_deref()
    }

    /// The value and the gradient of each parameter that a call changes.
    pub fn updated(&self) -> impl Iterator<Item = Tensor> {
        self.updated.iter().flat_map(|param| [Some(param.tensor().detach()), param.grad()]).flatten()
    }
}

/// The results of a call, as a list.
trait Outputs {
    fn list(self) -> Vec<Tensor>;
}

impl Outputs for Tensor {
    fn list(self) -> Vec<Tensor> {
        vec![self]
    }
}

impl Outputs for Vec<Tensor> {
    fn list(self) -> Vec<Tensor> {
        self
    }
}

impl Outputs for (Tensor, Tensor) {
    fn list(self) -> Vec<Tensor> {
        vec![self.0, self.1]
    }
}

impl Outputs for (Tensor, Tensor, Tensor) {
    fn list(self) -> Vec<Tensor> {
        vec![self.0, self.1, self.2]
    }
}

impl Outputs for (Tensor, (Tensor, Tensor)) {
    fn list(self) -> Vec<Tensor> {
        vec![self.0, self.1.0, self.1.1]
    }
}

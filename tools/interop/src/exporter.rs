//! Writes a function as `NAME.onnx`, and its eager inputs and results as `NAME.CASE.npz`.

use std::ops::RangeInclusive;
use std::path::Path;

use sintered::Result;
use sintered::io::{OnnxExport, TensorFile};
use sintered::prelude::*;

/// The batch sizes and lengths at which a model is run: the least, some near the example's, and some far beyond.
const SIZES: [(usize, usize); 7] = [(1, 1), (1, 16), (3, 2), (7, 9), (4, 23), (261, 3), (2, 601)];

#[derive(Clone)]
pub struct Exporter<'a> {
    folder: &'a Path,
    export: OnnxExport,
    example: (usize, usize),
    sizes: Vec<(usize, usize)>,
}

impl<'a> Exporter<'a> {
    pub fn new(folder: &'a Path) -> Self {
        Self { folder, export: OnnxExport::new(), example: (1, 16), sizes: SIZES.into() }
    }

    /// For a function that takes only these lengths. The others are moved to the nearer end.
    pub fn lengths(&self, range: RangeInclusive<usize>) -> Self {
        let within = |&(batch, length): &(usize, usize)| (batch, length.clamp(*range.start(), *range.end()));
        Self { sizes: self.sizes.iter().map(within).collect(), ..self.clone() }
    }

    /// Runs the model at these batch sizes and lengths too.
    pub fn also_at(&self, sizes: &[(usize, usize)]) -> Self {
        Self { sizes: [&self.sizes, sizes].concat(), ..self.clone() }
    }

    pub fn example(&self, batch: usize, length: usize) -> Self {
        Self { example: (batch, length), ..self.clone() }
    }

    pub fn options(&self, set: impl FnOnce(OnnxExport) -> OnnxExport) -> Self {
        Self { export: set(self.export.clone()), ..self.clone() }
    }

    /// `axes` has the free axes of each input, and `inputs` makes them for a batch size and a length.
    pub fn case<I: Tensors, O: Tensors>(
        &self,
        name: &str,
        axes: &[&[&str]],
        inputs: impl Fn(usize, usize) -> I,
        f: impl Fn(&I) -> O,
    ) -> Result<()> {
        self.model(name, axes, &inputs(self.example.0, self.example.1), &f)?;
        let run = |&(batch, length): &(usize, usize)| {
            let x = inputs(batch, length);
            let y = evaluating(|| f(&x));
            self.data(name, &format!("{batch}x{length}"), x, y)
        };
        self.sizes.iter().try_for_each(run)
    }

    pub fn model<I: Tensors, O: Tensors>(
        &self,
        name: &str,
        axes: &[&[&str]],
        example: &I,
        f: impl Fn(&I) -> O,
    ) -> Result<()> {
        let named = |export: OnnxExport, (axes, index): (&&[&str], i32)| export.input(&format!("x{index}"), axes);
        let export = axes.iter().zip(0..).fold(self.export.clone(), named);
        let written = export.write(f, example, self.folder.join(format!("{name}.onnx")));
        written.map_err(|error| sintered::Error::other(format!("{name}: {error}")))
    }

    /// The model `name` must give `results` for `inputs`, or fail if there are none.
    pub fn data(&self, name: &str, case: &str, mut inputs: impl Tensors, mut results: impl Tensors) -> Result<()> {
        let mut file = TensorFile::default();
        add(&mut file, "x", &mut inputs);
        add(&mut file, "y", &mut results);
        file.write(self.folder.join(format!("{name}.{case}.npz")))
    }
}

fn add(file: &mut TensorFile, prefix: &str, tensors: &mut impl Tensors) {
    let mut names = (0..).map(|index| format!("{prefix}{index}"));
    tensors.for_each_tensor(&mut |tensor| file.tensors.extend(names.next().zip(Some(tensor.clone()))));
}

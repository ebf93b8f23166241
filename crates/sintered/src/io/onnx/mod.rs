//! Exporting an inference function as an ONNX model.
//!
//! 1. `lower` traces the function at one set of shapes, and turns the trace into ONNX nodes (`graph`, `scalar`).
//! 2. `free_axes` has that done at many sizes of the free axes, and infers one graph that is right at all of them. Its
//!    comment explains how.
//! 3. `encode` names the graph's values, and writes it as Protocol Buffers.
//!
//! This module holds the settings, checks them against the example, and declares the model's inputs and outputs.

mod encode;
mod error;
mod free_axes;
mod graph;
mod invariants;
mod lower;
mod panics;
mod scalar;
mod signature;

use std::ops::{Bound, RangeBounds};
use std::path::Path;

use foldhash::{HashMap, HashSet};
use sintered_core::internal::{require, trace};
use sintered_ir::{Dims, MAX_ELEMENTS};

use self::encode::EncodedModel;
use self::error::OP;
use self::free_axes::{FreeAxis, SizeRange, TraceSet};
use self::lower::ExportedFn;
use self::signature::{Dimension, TensorSignature};
use crate::container::Flat;
use crate::{Error, Module, Precision, Result, Tensor, Tensors, atomic, evaluating, no_grad, with_precision};

/// The number of traces doubles with each.
const MAX_FREE_AXES: usize = 6;
/// The greatest size of a free axis by default. What a function does on the host for each entry is still quick there.
const DEFAULT_MAX_SIZE: usize = 1 << 24;

/// Writes an inference function as an ONNX model (opset 18), with the present values of its weights.
///
/// The function runs in evaluation mode and without gradients. It is only traced, so the example gives dtypes and
/// shapes, and its values do not matter.
///
/// It is traced at 150 sizes or more of each free axis, from 0 to 2²⁴, and the export is refused unless one model
/// agrees with all those traces. Sizes at which the function panics are passed over in silence.
///
/// ```
/// use sintered::io::OnnxExport;
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.onnx");
/// let model = Sequential::new().then(Embedding::new(100, 8)).then(Linear::new(8, 3));
/// OnnxExport::new()
///     .input("tokens", &["batch", "sequence"])
///     .output("logits")
///     .weight_names(&model)
///     .write(|tokens| model.forward(tokens), &Tensor::randint(0, 100, [1, 16]), &path)?;
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OnnxExport {
    input_names: Vec<String>,
    /// For each input, the names of its leading axes.
    axis_names: Vec<Vec<String>>,
    output_names: Vec<String>,
    axis_settings: Vec<AxisSettings>,
    /// By the id of the parameter or buffer.
    weight_names: HashMap<u64, String>,
}

/// What the caller has set for one free axis.
#[derive(Clone, Debug, Default)]
struct AxisSettings {
    name: String,
    /// From `trace_at`.
    first_sizes: Option<[usize; 3]>,
    /// From `sizes`, which sets the least size even if its range has no start.
    least: Option<usize>,
    most: Option<usize>,
}

impl OnnxExport {
    /// An export in which the first axis of every input is the free axis `batch`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the next tensor of the function's argument, and its leading axes. Call it for all of them or for none.
    ///
    /// An axis with a name is free, and axes of one name have one size. Those named `""`, and all after the last name,
    /// keep the example's size.
    pub fn input(mut self, name: &str, axes: &[&str]) -> Self {
        self.input_names.push(name.into());
        self.axis_names.push(axes.iter().map(|&axis| axis.into()).collect());
        self
    }

    /// Names the next tensor of the function's result. Call it for all of them or for none.
    pub fn output(mut self, name: &str) -> Self {
        self.output_names.push(name.into());
        self
    }

    /// Sets the sizes of a free axis for which the model is to be right. It fails with an error at any other.
    ///
    /// By default they are all up to 2²⁴ that the function takes. Narrow them to one side of a branch on the size, such
    /// as `2..` for a function that treats a single token in its own way. A range without an end stops at 2²⁴.
    pub fn sizes(mut self, axis: &str, range: impl RangeBounds<usize>) -> Self {
        let least = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let most = match range.end_bound() {
            Bound::Included(&last) => Some(last),
            Bound::Excluded(&end) => Some(end.saturating_sub(1)),
            Bound::Unbounded => None,
        };
        let settings = self.settings_of(axis);
        (settings.least, settings.most) = (Some(least), most);
        self
    }

    /// Chooses the three sizes at which a free axis is traced first, for a function that does not take every size, such
    /// as one that cuts images into patches. By default they are 2, 3 and 5, or a little below an example's 6 or more.
    pub fn trace_at(mut self, axis: &str, sizes: [usize; 3]) -> Self {
        self.settings_of(axis).first_sizes = Some(sizes);
        self
    }

    /// Gives the weights of `module` their names in the file. Otherwise they are numbered.
    pub fn weight_names(mut self, module: &(impl Module + ?Sized)) -> Self {
        self.weight_names.extend(module.named_parameters().into_iter().map(|(name, param)| (param.id(), name)));
        self.weight_names.extend(module.named_buffers().into_iter().map(|(name, buffer)| (buffer.id(), name)));
        self
    }

    /// Traces `f` for arguments like `example`, and writes the model atomically.
    ///
    /// # Errors
    /// If `f` uses an op that ONNX lacks, which the error names; if it changes state; if it runs other ops for other
    /// sizes of a free axis, or computes a number from them that has no plain formula; if the model takes 2 GiB
    /// or more; or if the file cannot be written.
    ///
    /// # Panics
    /// If `f` does at the first sizes: when it reads a traced value on the host, or does not take the sizes of
    /// [`trace_at`](Self::trace_at).
    #[track_caller]
    pub fn write<I: Tensors, O: Tensors>(
        &self,
        f: impl Fn(&I) -> O,
        example: &I,
        path: impl AsRef<Path>,
    ) -> Result<()> {
        trace::forbid(OP);
        let mut arguments = Flat::default();
        example.flatten(&mut arguments);
        let call = |tensors| {
            let mut results = Flat::default();
            f(&I::rebuild(&mut Flat { tensors, words: arguments.words.clone() }.reader())).flatten(&mut results);
            results.tensors
        };
        with_precision(Precision::F32, || {
            no_grad(|| evaluating(|| self.export(&call, &arguments.tensors, path.as_ref())))
        })
    }

    fn settings_of(&mut self, axis: &str) -> &mut AxisSettings {
        let position = self.axis_settings.iter().position(|settings| settings.name == axis).unwrap_or_else(|| {
            self.axis_settings.push(AxisSettings { name: axis.into(), ..AxisSettings::default() });
            self.axis_settings.len() - 1
        });
        &mut self.axis_settings[position]
    }

    fn export(&self, f: ExportedFn<'_>, example: &[Tensor], path: &Path) -> Result<()> {
        let inputs = self.input_signatures(example)?;
        let free_axes = self.free_axes(&inputs, example)?;
        let tracer = |point: &[usize], invariants, on_panic| {
            lower::trace_and_lower(f, example, input_shapes_at(&inputs, &free_axes, point), invariants, on_panic)
        };
        let (graph, traces) = free_axes::infer_graph(&tracer, &free_axes)?;
        let outputs = self.output_signatures(&traces)?;
        require!(have_distinct_names(&inputs, &outputs), OP, "every input and output needs a name of its own");

        let model = EncodedModel::new(&graph, &inputs, &outputs, &self.weight_names);
        require!(model.len() < 1 << 31, OP, "the model takes {} bytes, but the format holds under 2 GiB", model.len());
        atomic::replace(path, |out| model.write(out)).map_err(|cause| Error::file(path, cause))
    }

    fn input_signatures(&self, example: &[Tensor]) -> Result<Vec<TensorSignature>> {
        let names = names_or_defaults("input", &self.input_names, example.len())?;
        let default_axes = ["batch".to_owned()];
        let mut signatures = Vec::new();
        for (index, x) in example.iter().enumerate() {
            let name = names[index].clone();
            let axes = self.axis_names.get(index).map_or(&default_axes[..x.rank().min(1)], Vec::as_slice);
            require!(axes.len() <= x.rank(), OP, "{name:?} has shape {:?}, but its axes are {axes:?}", x.shape());
            let mut shape = Vec::new();
            for (axis, &size) in x.shape().iter().enumerate() {
                shape.push(match axes.get(axis) {
                    Some(axis_name) if !axis_name.is_empty() => Dimension::Named(axis_name.clone()),
                    _ => Dimension::Fixed(size),
                });
            }
            signatures.push(TensorSignature { name, dtype: x.dtype(), shape });
        }
        Ok(signatures)
    }

    /// One for each name among the axes of `inputs`, in the order in which they first appear.
    fn free_axes(&self, inputs: &[TensorSignature], example: &[Tensor]) -> Result<Vec<FreeAxis>> {
        let mut axes = Vec::new();
        for (input, signature) in inputs.iter().enumerate() {
            for (axis_of_input, dimension) in signature.shape.iter().enumerate() {
                if let Dimension::Named(name) = dimension
                    && position_of(&axes, name).is_none()
                {
                    let example_size = example[input].shape()[axis_of_input];
                    let (first_sizes, wanted) = self.sizes_to_trace(name, example_size)?;
                    axes.push(FreeAxis { name: name.clone(), input, axis_of_input, example_size, first_sizes, wanted });
                }
            }
        }
        require!(axes.len() <= MAX_FREE_AXES, OP, "at most {MAX_FREE_AXES} axes may be free, not {}", axes.len());
        for AxisSettings { name, first_sizes, .. } in &self.axis_settings {
            let setting = if first_sizes.is_some() { "trace_at" } else { "sizes" };
            require!(position_of(&axes, name).is_some(), OP, "`{setting}` names {name:?}, which is no free axis");
        }
        Ok(axes)
    }

    /// The sizes at which a free axis is traced first, and the range for which the model is to be right.
    fn sizes_to_trace(&self, name: &str, example_size: usize) -> Result<([usize; 3], SizeRange)> {
        let defaults = AxisSettings::default();
        let settings = self.axis_settings.iter().find(|settings| settings.name == name).unwrap_or(&defaults);
        require!(
            settings.least.is_some() || cfg!(panic = "unwind"),
            OP,
            "this program ends at a panic, so the sizes of {name:?} that the function takes cannot be found by trying; \
             give them with `sizes`"
        );
        let most = settings.most.unwrap_or(DEFAULT_MAX_SIZE.max(example_size)).min(MAX_ELEMENTS);
        let wanted = SizeRange { least: settings.least.unwrap_or(0), most };

        let first_sizes = settings.first_sizes.unwrap_or_else(|| default_first_sizes(example_size, wanted));
        let [a, b, c] = first_sizes;
        let are_distinct = a != b && b != c && a != c;
        let are_above_one = a.min(b).min(c) > 1;
        require!(
            are_distinct && are_above_one,
            OP,
            "the sizes for {name:?} must differ and be above 1, not {first_sizes:?}"
        );
        require!(
            wanted.contains_all(&first_sizes),
            OP,
            "{name:?} is first traced at {first_sizes:?}, so its `sizes`, {wanted}, must hold those"
        );
        Ok((first_sizes, wanted))
    }

    fn output_signatures(&self, traces: &TraceSet<'_>) -> Result<Vec<TensorSignature>> {
        let outputs = &traces.graphs[0].outputs;
        require!(!outputs.is_empty(), OP, "the function returns no tensor");
        let names = names_or_defaults("output", &self.output_names, outputs.len())?;
        let mut signatures = Vec::new();
        for (index, output) in outputs.iter().enumerate() {
            let name = names[index].clone();
            let mut shape = Vec::new();
            for axis in 0..output.shape.len() {
                shape.push(output_dimension(traces, index, axis, &name));
            }
            signatures.push(TensorSignature { name, dtype: output.dtype, shape });
        }
        Ok(signatures)
    }
}

/// Sizes a little below the example's if there is room, since a model may have no positions beyond it. If those are not
/// wanted, the smallest that are.
fn default_first_sizes(example: usize, wanted: SizeRange) -> [usize; 3] {
    let near_example = if example < 6 { [2, 3, 5] } else { [example - 2, example - 1, example - (example / 3).max(4)] };
    if wanted.contains_all(&near_example) {
        return near_example;
    }
    let smallest = wanted.least.max(2);
    [smallest, smallest.saturating_add(1), smallest.saturating_add(2)]
}

/// The names that were given, or else `input`, or `input_0`, `input_1` and so on. `role` is "input" or "output".
fn names_or_defaults(role: &str, given: &[String], count: usize) -> Result<Vec<String>> {
    let mut names = given.to_vec();
    if given.is_empty() {
        for index in 0..count {
            names.push(if count == 1 { role.into() } else { format!("{role}_{index}") });
        }
    }
    require!(names.len() == count, OP, "the function has {count} {role} tensors, but the names are {given:?}");
    Ok(names)
}

/// To ONNX, an empty name means that a value is left out, so that is not allowed either.
fn have_distinct_names(inputs: &[TensorSignature], outputs: &[TensorSignature]) -> bool {
    let mut names = HashSet::default();
    let mut is_new = |signature: &TensorSignature| !signature.name.is_empty() && names.insert(signature.name.clone());
    inputs.iter().all(&mut is_new) && outputs.iter().all(&mut is_new)
}

fn position_of(axes: &[FreeAxis], name: &str) -> Option<usize> {
    axes.iter().position(|axis| axis.name == name)
}

/// The shapes of the inputs when the free axes have the sizes in `point`.
fn input_shapes_at(inputs: &[TensorSignature], axes: &[FreeAxis], point: &[usize]) -> Vec<Dims> {
    let mut shapes = Vec::new();
    for input in inputs {
        let mut shape = Dims::new();
        for dimension in &input.shape {
            shape.push(match dimension {
                Dimension::Fixed(size) => *size,
                Dimension::Named(name) => point[position_of(axes, name).expect("every name is a free axis")],
            });
        }
        shapes.push(shape);
    }
    shapes
}

/// An axis of an output is named after the free axis whose size it has in every trace. Otherwise it is fixed if it has
/// one size in all, and gets a name of its own if not.
fn output_dimension(traces: &TraceSet<'_>, output: usize, axis: usize, output_name: &str) -> Dimension {
    let size_in = |trace: usize| traces.graphs[trace].outputs[output].shape[axis];
    let is_always = |size: &dyn Fn(usize) -> usize| (0..traces.graphs.len()).all(|trace| size_in(trace) == size(trace));
    for (index, free) in traces.axes.iter().enumerate() {
        if is_always(&|trace| traces.points[trace][index]) {
            return Dimension::Named(free.name.clone());
        }
    }
    if is_always(&|_| size_in(0)) {
        Dimension::Fixed(size_in(0))
    } else {
        Dimension::Named(format!("{output_name}_{axis}"))
    }
}

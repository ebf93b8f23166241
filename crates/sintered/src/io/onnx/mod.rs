//! Exporting an inference function as an ONNX model.
//!
//! Shapes are plain integers in a trace. So the function is traced at many sizes of its free axes (`probe`), and each
//! trace is turned into ONNX nodes (`lower`). Those are lined up (`align`) and merged into one graph (`merge`), which
//! computes the integers in which they differ (`fit`).

mod align;
mod fit;
mod graph;
mod heavy;
mod lower;
mod map;
mod merge;
mod probe;
mod proto;
mod quiet;
mod reduce;
mod scalar;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::{Bound, RangeBounds};
use std::path::Path;

use sintered_core::internal::{InOp, require, trace};
use sintered_ir::{Dims, MAX_ELEMENTS, Spec};

use self::graph::{Facts, Graph, Wire};
use self::lower::Value;
use self::probe::{Free, Model, OnPanic};
use self::proto::{Axis, Signature};
use crate::atomic;
use crate::container::Flat;
use crate::{Error, Module, Precision, Result, Tensor, Tensors, evaluating, no_grad, with_precision};

const OP: &str = "ONNX export";
/// The number of traces doubles with each.
const MAX_FREE_AXES: usize = 6;
/// The greatest size of a free axis by default. What a function does on the host for each entry is still quick there.
const DEFAULT_LONGEST: usize = 1 << 24;
const REMEDY: &str = "leave that axis fixed, or limit it with `sizes`";

/// Writes an inference function as an ONNX model (opset 18), with the present values of its weights.
///
/// The function runs in evaluation mode and without gradients. It is only traced, so the example gives dtypes and
/// shapes, and its values do not matter.
///
/// It is traced at 150 sizes or more of each free axis, from 0 to 2²⁴, and the export is refused unless one model agrees
/// with all those traces. Sizes at which the function panics are passed over in silence.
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
    inputs: Vec<(String, Vec<String>)>,
    outputs: Vec<String>,
    trials: BTreeMap<String, [usize; 3]>,
    /// The least size of an axis, and the greatest if one is given.
    ranges: BTreeMap<String, (usize, Option<usize>)>,
    weights: HashMap<u64, String>,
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
        self.inputs.push((name.into(), axes.iter().map(|&axis| axis.into()).collect()));
        self
    }

    /// Names the next tensor of the function's result. Call it for all of them or for none.
    pub fn output(mut self, name: &str) -> Self {
        self.outputs.push(name.into());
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
        self.ranges.insert(axis.into(), (least, most));
        self
    }

    /// Chooses the three sizes at which a free axis is traced first, for a function that does not take every size, such
    /// as one that cuts images into patches. By default they are 2, 3 and 5, or a little below an example's 6 or more.
    pub fn trace_at(mut self, axis: &str, sizes: [usize; 3]) -> Self {
        self.trials.insert(axis.into(), sizes);
        self
    }

    /// Gives the weights of `module` their names in the file. Otherwise they are numbered.
    pub fn weight_names(mut self, module: &(impl Module + ?Sized)) -> Self {
        self.weights.extend(module.named_parameters().into_iter().map(|(name, param)| (param.id(), name)));
        self.weights.extend(module.named_buffers().into_iter().map(|(name, buffer)| (buffer.id(), name)));
        self
    }

    /// Traces `f` for arguments like `example`, and writes the model atomically.
    ///
    /// # Errors
    /// If `f` uses an op that ONNX lacks, which the error names; if it changes state; if it runs other ops for other
    /// sizes of a free axis, or computes a number from them that has no plain formula; if the model takes 2 GiB or more; or if the file cannot be written.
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

    fn export(&self, f: &dyn Fn(Vec<Tensor>) -> Vec<Tensor>, example: &[Tensor], path: &Path) -> Result<()> {
        let inputs = self.input_signatures(example)?;
        let free = self.free_axes(&inputs, example)?;
        let tracer = |sizes: &[usize], facts, on_panic| {
            let shapes = inputs.iter().map(|input| shape_at(input, &free, sizes));
            trace_once(f, example, shapes.collect(), facts, on_panic)
        };
        let model = probe::model(&tracer, &free)?;
        let outputs = self.output_signatures(&model, &free)?;

        let mut names = HashSet::from([""]);
        let repeated = inputs.iter().chain(&outputs).find(|signature| !names.insert(&signature.name));
        require!(repeated.is_none(), OP, "every input and output needs a name of its own");
        let model = proto::model(&model.graph, &inputs, &outputs, &self.weights);
        require!(model.len() < 1 << 31, OP, "the model takes {} bytes, but the format holds under 2 GiB", model.len());
        atomic::replace(path, |out| model.write(out)).map_err(|cause| Error::file(path, cause))
    }

    fn input_signatures(&self, example: &[Tensor]) -> Result<Vec<Signature>> {
        let given: Vec<_> = self.inputs.iter().map(|input| input.0.clone()).collect();
        let signature = |(index, (name, x)): (usize, (String, &Tensor))| {
            let batch = ["batch".to_owned()];
            let named = self.inputs.get(index).map_or(&batch[..x.rank().min(1)], |input| &input.1);
            require!(named.len() <= x.rank(), OP, "{name:?} has shape {:?}, but its axes are {named:?}", x.shape());
            let axis = |(axis, &size): (usize, &usize)| match named.get(axis) {
                Some(name) if !name.is_empty() => Axis::Named(name.clone()),
                _ => Axis::Fixed(size),
            };
            Ok(Signature { name, dtype: x.dtype(), axes: x.shape().iter().enumerate().map(axis).collect() })
        };
        names_for("input", &given, example.len())?.into_iter().zip(example).enumerate().map(signature).collect()
    }

    fn free_axes(&self, inputs: &[Signature], example: &[Tensor]) -> Result<Vec<Free>> {
        let mut free: Vec<Free> = Vec::new();
        for (input, signature) in inputs.iter().enumerate() {
            for (axis, kind) in signature.axes.iter().enumerate() {
                if let Axis::Named(name) = kind
                    && free.iter().all(|known| known.name != *name)
                {
                    free.push(self.free_axis(name, input, axis, example[input].shape()[axis])?);
                }
            }
        }
        require!(free.len() <= MAX_FREE_AXES, OP, "at most {MAX_FREE_AXES} axes may be free, not {}", free.len());
        let settings = self.trials.keys().map(|name| ("trace_at", name));
        for (setting, name) in settings.chain(self.ranges.keys().map(|name| ("sizes", name))) {
            require!(
                free.iter().any(|free| free.name == *name),
                OP,
                "`{setting}` names {name:?}, which is no free axis"
            );
        }
        Ok(free)
    }

    fn free_axis(&self, name: &str, input: usize, axis: usize, example: usize) -> Result<Free> {
        let given = self.ranges.get(name).copied();
        require!(
            given.is_some() || cfg!(panic = "unwind"),
            OP,
            "this program ends at a panic, so the sizes of {name:?} that the function takes cannot be found by trying; \
             give them with `sizes`"
        );
        let (least, most) = given.unwrap_or((0, None));
        let range = least..=most.unwrap_or(DEFAULT_LONGEST.max(example)).min(MAX_ELEMENTS);
        let is_within = |sizes: &[usize; 3]| sizes.iter().all(|size| range.contains(size));
        let usual = Some(Free::near(example)).filter(is_within);
        let smallest = [0, 1, 2].map(|more| least.max(2).saturating_add(more));
        let trials @ [a, b, c] = self.trials.get(name).copied().or(usual).unwrap_or(smallest);
        let usable = a != b && b != c && a != c && a.min(b).min(c) > 1;
        require!(usable, OP, "the sizes for {name:?} must differ and be above 1, not {trials:?}");
        require!(
            is_within(&trials),
            OP,
            "{name:?} is first traced at {trials:?}, so its `sizes`, {range:?}, must hold those"
        );
        Ok(Free { name: name.into(), input, axis, example, trials, range })
    }

    fn output_signatures(&self, Model { traces, points, .. }: &Model, free: &[Free]) -> Result<Vec<Signature>> {
        let outputs = &traces[0].outputs;
        require!(!outputs.is_empty(), OP, "the function returns no tensor");
        let signature = |(index, name): (usize, String)| {
            let axis = |(axis, &first): (usize, &usize)| {
                let sizes = || traces.iter().map(|graph| graph.outputs[index].2.get(axis).copied());
                match (0..free.len()).find(|&free| sizes().eq(points.iter().map(|point| Some(point[free])))) {
                    Some(same) => Axis::Named(free[same].name.clone()),
                    None if sizes().all(|size| size == Some(first)) => Axis::Fixed(first),
                    None => Axis::Named(format!("{name}_{axis}")),
                }
            };
            Signature { axes: outputs[index].2.iter().enumerate().map(axis).collect(), dtype: outputs[index].1, name }
        };
        Ok(names_for("output", &self.outputs, outputs.len())?.into_iter().enumerate().map(signature).collect())
    }
}

/// The names that were given, or else `input`, or `input_0`, `input_1` and so on.
fn names_for(role: &str, given: &[String], count: usize) -> Result<Vec<String>> {
    if given.is_empty() {
        return Ok((0..count).map(|index| if count == 1 { role.into() } else { format!("{role}_{index}") }).collect());
    }
    require!(given.len() == count, OP, "the function has {count} {role} tensors, but the names are {given:?}");
    Ok(given.into())
}

/// The shape of an input when the free axes have `sizes`.
fn shape_at(input: &Signature, free: &[Free], sizes: &[usize]) -> Dims {
    let size = |axis: &Axis| match axis {
        Axis::Fixed(size) => *size,
        Axis::Named(name) => sizes[free.iter().position(|free| free.name == *name).expect("every name is a free axis")],
    };
    input.axes.iter().map(size).collect()
}

/// The nodes of `f` for arguments like `example` with these shapes, or `None` if it does not take them.
fn trace_once(
    f: &dyn Fn(Vec<Tensor>) -> Vec<Tensor>,
    example: &[Tensor],
    shapes: Vec<Dims>,
    facts: Facts,
    on_panic: OnPanic,
) -> Result<Option<Graph>> {
    let specs = example.iter().zip(&shapes).map(|(x, shape)| Spec::contiguous(x.dtype(), shape));
    let specs = match specs.collect::<Result<Vec<_>, _>>() {
        Err(_) if on_panic == OnPanic::Skip => return Ok(None),
        specs => specs.in_op(OP)?,
    };
    let mut graph = Graph { origin: "input", inputs: shapes, facts, ..Graph::default() };
    let leaf = |(index, spec)| Value::leaf(&mut graph, &Wire::Input(index), spec);
    let values: Vec<_> = specs.iter().enumerate().map(leaf).collect();
    let devices: Vec<_> = example.iter().map(Tensor::device).collect();
    let mut panicked = false;
    let call = |arguments| {
        let results = if on_panic == OnPanic::Skip { quiet::attempt(|| f(arguments)) } else { Some(f(arguments)) };
        panicked = results.is_none();
        results.ok_or_else(|| Error::invalid(OP, "the function panicked"))
    };
    let results = lower::function(&mut graph, &specs, &devices, &values, call);
    if panicked || (graph.is_out_of_reach && on_panic == OnPanic::Skip) {
        return Ok(None);
    }
    graph.origin = "output";
    for (value, dtype) in results? {
        let wire = value.whole(&mut graph);
        let wire = graph.cast(&wire, value.dtype, dtype);
        graph.outputs.push((wire, dtype, value.shape));
    }
    Ok(Some(graph))
}

//! Loading named tensors into state. It checks and converts everything first, so a load that fails changes nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use sintered_core::internal::{Saving, sorting, trace};

use super::handle::StateHandle;
use super::state_dict::{NamedState, SavedState};
use crate::{Buffer, DType, Device, Error, Result, Tensor};

/// After a tensor with at least this many elements, the memory that its conversion has freed is worth releasing.
const LARGE_TENSOR: usize = 1 << 16;

/// What `Weights::load_partly_into` did not load, like PyTorch's missing and unexpected keys. `Display` gives a line
/// for each list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeftOut {
    /// The model's state that the file lacks, in the model's order. It keeps the values that it had.
    pub missing: Vec<String>,
    /// The file's tensors for which the model has no state.
    pub extra: Vec<String>,
    /// The state whose tensor in the file has another shape or another kind of dtype. It keeps the values that it had.
    pub mismatched: Vec<String>,
}

impl LeftOut {
    /// Whether the file and the model matched completely.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        for (title, names) in [("missing", &self.missing), ("extra", &self.extra), ("mismatched", &self.mismatched)] {
            if !names.is_empty() {
                lines.push(format!("{title}: {}", names.join(", ")));
            }
        }
        if lines.is_empty() { f.write_str("nothing was left out") } else { f.write_str(&lines.join("\n")) }
    }
}

/// A tensor to load, which may still be in a file. Its dtype and shape are known before it is read.
pub(crate) trait TensorSource {
    /// Whether reading it allocates memory.
    const ALLOCATES: bool = false;

    fn dtype(&self) -> DType;

    fn shape(&self) -> &[usize];

    /// Reads it. The result has the dtype `wanted` only if converting while reading saves memory.
    fn read(&self, wanted: DType) -> Result<Tensor>;

    /// Whether the two are known to be equal without being read.
    fn is_copy_of(&self, other: &Self) -> bool;
}

impl TensorSource for Tensor {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn shape(&self) -> &[usize] {
        self.shape()
    }

    fn read(&self, _: DType) -> Result<Tensor> {
        Ok(self.clone())
    }

    fn is_copy_of(&self, other: &Self) -> bool {
        self.address() == other.address()
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct LoadOptions {
    /// Whether to load what matches and leave the rest, as PyTorch's `strict=False` does.
    pub partial: bool,
    /// Whether the state takes the tensors' dtypes. Otherwise the tensors are converted to the state's.
    pub keep_dtype: bool,
}

impl SavedState {
    /// Checks the names, dtypes and shapes of `tensors`. The error lists everything that would stop them from loading.
    pub fn check(&self, tensors: &BTreeMap<String, Tensor>) -> Result<(), String> {
        let problems = Matching::new(self, &describe(tensors)).problems;
        if problems.is_empty() { Ok(()) } else { Err(report(&problems)) }
    }

    /// Sets all of the state, or none of it.
    pub fn restore(&self, tensors: BTreeMap<String, Tensor>) -> Result<(), String> {
        self.load(&tensors, LoadOptions::default(), Error::other).map(drop).map_err(|error| error.to_string())
    }

    /// Sets all the state that matches, or none of it. `make_error` turns the list of problems into the error.
    pub fn load<T: TensorSource>(
        &self,
        tensors: &BTreeMap<String, T>,
        options: LoadOptions,
        make_error: impl Fn(String) -> Error,
    ) -> Result<LeftOut> {
        let descriptions = describe(tensors);
        let Matching { matches, absent_optional, left_out, problems } = Matching::new(self, &descriptions);
        let may_leave_out = options.partial && !matches.is_empty();
        if !problems.is_empty() && !may_leave_out {
            return Err(make_error(report(&problems)));
        }

        let mut new_values: Vec<_> = absent_optional.into_iter().map(|state| (state, Buffer::nothing())).collect();
        let mut problems = Vec::new();
        let mut previous_numel = 0;
        for Match { state, names, numel } in matches {
            // The allocator caches what the conversion of larger tensors has freed, and none of that size will follow.
            if T::ALLOCATES && numel < previous_numel && previous_numel >= LARGE_TENSOR {
                Device::cpu().empty_cache()?;
            }
            previous_numel = numel;

            let (name, source) = (names[0], &tensors[names[0]]);
            let takes_dtype = options.keep_dtype && !matches!(state, StateHandle::Hyper(_));
            let dtype = if takes_dtype { source.dtype() } else { state.dtype() };
            let read = |source: &T| state.prepare(&source.read(dtype)?, dtype);
            let value = read(source)?;

            problems.extend(f16_overflow(name, source.dtype(), &|| source.read(source.dtype()), &value)?);
            for &tied_name in &names[1..] {
                let tied = &tensors[tied_name];
                if !tied.is_copy_of(source) && read(tied)?.to_bytes() != value.to_bytes() {
                    problems.push(format!("{name:?} and {tied_name:?} are tied, but their values differ"));
                }
            }
            if state.saving() == Saving::Fixed && value.item() != state.get().item() {
                problems.push(format!("{name:?} is {}, but {} is needed", value.item(), state.get().item()));
            }
            new_values.push((state, value));
        }
        if !problems.is_empty() {
            return Err(make_error(report(&problems)));
        }
        StateHandle::set_all(new_values);
        Ok(left_out)
    }
}

/// What is known of a tensor before it is read.
struct TensorDescription<'a> {
    name: &'a str,
    dtype: DType,
    shape: &'a [usize],
}

/// The result is sorted by name.
fn describe<T: TensorSource>(tensors: &BTreeMap<String, T>) -> Vec<TensorDescription<'_>> {
    let mut descriptions = Vec::new();
    for (name, tensor) in tensors {
        descriptions.push(TensorDescription { name, dtype: tensor.dtype(), shape: tensor.shape() });
    }
    descriptions
}

/// How some tensors correspond to some state, judged by their names, dtypes and shapes.
#[derive(Default)]
struct Matching<'a> {
    /// The largest come first, so that the temporary memory for converting them is needed while most is still free.
    matches: Vec<Match<'a>>,
    /// The optional buffers that have no tensor. Loading empties them.
    absent_optional: Vec<&'a StateHandle>,
    left_out: LeftOut,
    /// A line of the error message for each name in `left_out`.
    problems: Vec<String>,
}

struct Match<'a> {
    state: &'a StateHandle,
    /// The tensors that fit it. There is at least one, and a tied weight may have several.
    names: Vec<&'a str>,
    numel: usize,
}

impl<'a> Matching<'a> {
    /// `tensors` must be sorted by name.
    fn new(saved: &'a SavedState, tensors: &[TensorDescription<'a>]) -> Self {
        let mut matching = Self::default();
        let mut is_claimed = vec![false; tensors.len()];
        for state in saved.iter() {
            let mut found = Vec::new();
            for name in &state.names {
                if let Ok(position) = tensors.binary_search_by(|tensor| tensor.name.cmp(name)) {
                    is_claimed[position] = true;
                    found.push(&tensors[position]);
                }
            }
            matching.add(state, &found);
        }
        for (TensorDescription { name, .. }, is_claimed) in tensors.iter().zip(is_claimed) {
            if !is_claimed {
                matching.problems.push(format!("{name:?} is extra"));
                matching.left_out.extra.push((*name).to_owned());
            }
        }
        sorting::sort_by_key(&mut matching.matches, |found| Reverse(found.numel));
        matching
    }

    /// `found` are the tensors that have one of the state's names.
    fn add(&mut self, NamedState { names, handle: state }: &'a NamedState, found: &[&TensorDescription<'a>]) {
        if found.is_empty() && state.saving() == Saving::Optional {
            self.absent_optional.push(state);
        } else if found.is_empty() {
            self.problems.push(format!("{:?} is missing", names[0]));
            self.left_out.missing.push(names[0].clone());
        }
        let mut fitting = Match { state, names: Vec::new(), numel: 0 };
        for tensor in found {
            if let Some(mismatch) = mismatch(state, tensor) {
                self.problems.push(format!("{:?} {mismatch}", tensor.name));
                self.left_out.mismatched.push(tensor.name.to_owned());
            } else {
                fitting.names.push(tensor.name);
                fitting.numel = tensor.shape.iter().product();
            }
        }
        if !fitting.names.is_empty() {
            self.matches.push(fitting);
        }
    }
}

/// Why `tensor` cannot be loaded into `state`, if it cannot.
fn mismatch(state: &StateHandle, tensor: &TensorDescription<'_>) -> Option<String> {
    let (dtype, shape) = (state.dtype(), state.shape());
    let shape_fits = match state.saving() {
        Saving::Optional => true,
        Saving::Resizable => tensor.shape.get(1..) == shape.get(1..),
        Saving::Never | Saving::Plain | Saving::Fixed => tensor.shape == shape,
    };
    if !shape_fits {
        return Some(format!("has shape {:?}, but {shape:?} is needed", tensor.shape));
    }
    let dtype_fits = tensor.dtype == dtype || (tensor.dtype.is_float() && dtype.is_float());
    (!dtype_fits).then(|| format!("is {}, but {dtype} is needed", tensor.dtype))
}

/// The problem to report if converting a tensor to `f16` has made a finite value infinite. Infinities that the
/// original has itself, as an attention mask does, are allowed.
fn f16_overflow(
    name: &str,
    original_dtype: DType,
    read_original: &dyn Fn() -> Result<Tensor>,
    converted: &Tensor,
) -> Result<Option<String>> {
    let is_narrowed = converted.dtype() == DType::F16 && original_dtype != DType::F16;
    // Inside a trace, there are no values to look at.
    if !is_narrowed || converted.numel() == 0 || trace::is_open() {
        return Ok(None);
    }
    if converted.min().item().is_finite() && converted.max().item().is_finite() {
        return Ok(None);
    }
    let magnitudes = read_original()?.detach().abs();
    let largest_finite = magnitudes.lt(f64::INFINITY).where_cond(&magnitudes, 0.0).max();
    if largest_finite.cast(DType::F16).item().is_finite() {
        return Ok(None);
    }
    let largest = largest_finite.item();
    Ok(Some(format!("{name:?} holds a value of size {largest:e}, but f16 ends at 65504; load it into bf16 or f32")))
}

fn report(problems: &[String]) -> String {
    format!("the tensors do not fit:\n  {}", problems.join("\n  "))
}

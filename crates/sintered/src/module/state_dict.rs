//! What is saved of a module, and the rules by which saved values go back in.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

use sintered_core::internal::{
    Saving,
    sorting::{self, by_name},
    trace,
};

use super::Stateful;
use super::held::Held;
use crate::{Buffer, DType, Error, Result, Tensor};

/// What a [partial load](crate::io::Weights::load_partly_into) did not load. `Display` gives a line for each list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeftOut {
    /// The model's state that the file lacks, in the model's order. It keeps the values that it had.
    pub missing: Vec<String>,
    /// The file's tensors for which the model has no place.
    pub extra: Vec<String>,
    /// What both have, but with another shape or kind of dtype. It keeps the values that it had.
    pub mismatched: Vec<String>,
}

impl LeftOut {
    /// Whether the file and the model matched whole.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists = [("missing", &self.missing), ("extra", &self.extra), ("mismatched", &self.mismatched)];
        let filled = lists.iter().filter(|(_, names)| !names.is_empty());
        let lines: Vec<_> = filled.map(|(title, names)| format!("{title}: {}", names.join(", "))).collect();
        if lines.is_empty() { f.write_str("nothing was left out") } else { f.write_str(&lines.join("\n")) }
    }
}

/// A value on offer, whose dtype and shape are known before it is read.
pub(crate) trait Incoming {
    /// Whether reading takes new memory.
    const IS_COPIED: bool = false;

    fn dtype(&self) -> DType;

    fn shape(&self) -> &[usize];

    /// The value, already converted to `wanted` where that saves memory.
    fn read(&self, wanted: DType) -> Result<Tensor>;

    /// Whether the two are known to be equal without being read.
    fn is_copy_of(&self, other: &Self) -> bool;
}

impl Incoming for Tensor {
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

/// How values go back in. By default all must fit, and they take the state's dtypes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Policy {
    pub partial: bool,
    pub keep_dtype: bool,
}

/// The parameters, saved buffers and hyper-parameters of something stateful.
pub(crate) struct SavedState(Vec<Named>);

/// The shape that goes with each name.
pub(crate) type Shapes<'a> = BTreeMap<&'a str, Vec<usize>>;

/// One piece of state with all its names; a tied weight has several.
struct Named {
    names: Vec<String>,
    held: Held,
}

impl Named {
    /// Whether files hold it while it has this shape.
    fn is_saved(&self, shape: &[usize]) -> bool {
        self.held.saving() != Saving::Optional || !shape.contains(&0)
    }
}

impl SavedState {
    #[track_caller]
    pub fn of(root: &(impl Stateful + ?Sized)) -> Self {
        let (mut state, mut places, mut taken) = (Vec::new(), HashMap::new(), HashSet::new());
        for (name, held) in Held::all(root) {
            if held.saving() == Saving::Never {
                continue;
            }
            assert!(taken.insert(name.clone()), "state_dict: two values are named `{name}`; rename one");
            let place = *places.entry(held.id()).or_insert_with(|| {
                state.push(Named { names: Vec::new(), held });
                state.len() - 1
            });
            state[place].names.push(name);
        }
        Self(state)
    }

    pub fn values(&self) -> BTreeMap<String, Tensor> {
        let values = Held::get_all(&self.0.iter().map(|named| &named.held).collect::<Vec<_>>());
        let named = self.0.iter().zip(&values).filter(|(named, value)| named.is_saved(value.shape()));
        by_name(named.flat_map(|(named, value)| named.names.iter().map(|name| (name.clone(), value.clone()))))
    }

    pub fn shapes(&self) -> Shapes<'_> {
        let saved = self.0.iter().filter(|named| named.is_saved(&named.held.form().1));
        by_name(saved.flat_map(|Named { names, held }| names.iter().map(|name| (name.as_str(), held.form().1))))
    }

    /// Lists everything in the names, dtypes and shapes of `values` that keeps them from being restored.
    pub fn check(&self, values: &BTreeMap<String, Tensor>) -> Result<(), String> {
        let (.., faults) = self.pair_with(values);
        if faults.is_empty() { Ok(()) } else { Err(report(&faults)) }
    }

    /// Sets all of the state, or none of it.
    pub fn restore(&self, values: BTreeMap<String, Tensor>) -> Result<(), String> {
        self.accept(&values, Policy::default(), Error::other).map(drop).map_err(|error| error.to_string())
    }

    /// Sets all of the state that is to be set, or none of it. `refuse` makes the error for values that do not fit.
    pub fn accept<V: Incoming>(
        &self,
        values: &BTreeMap<String, V>,
        policy: Policy,
        refuse: impl Fn(String) -> Error,
    ) -> Result<LeftOut> {
        let (mut fitting, left_out, faults) = self.pair_with(values);
        if !faults.is_empty() && (!policy.partial || fitting.is_empty()) {
            return Err(refuse(report(&faults)));
        }
        // Largest first, so that whatever a conversion needs for a while is needed while most memory is still free.
        sorting::sort_by_key(&mut fitting, |(_, found)| Reverse(found[0].1.shape().iter().product::<usize>()));

        let is_absent = |named: &&Named| named.names.iter().all(|name| !values.contains_key(name));
        let emptied = self.0.iter().filter(|named| named.held.saving() == Saving::Optional).filter(is_absent);
        let mut ready: Vec<_> = emptied.map(|named| (&named.held, Buffer::nothing())).collect();
        let (mut conflicts, mut last_len) = (Vec::new(), 0);
        for (held, found) in fitting {
            let (first, value) = found[0];
            // What the conversion of larger tensors left in the cache would not be used again.
            let len = value.shape().iter().product();
            if V::IS_COPIED && len < last_len && last_len >= 1 << 16 {
                crate::Device::cpu().empty_cache()?;
            }
            last_len = len;
            let dtype =
                if policy.keep_dtype && !matches!(held, Held::Hyper(_)) { value.dtype() } else { held.form().0 };
            let fitted = |value: &V| held.fit(&value.read(dtype)?, dtype);
            let tensor = fitted(value)?;
            if let Some(largest) = beyond_f16(value, &tensor)? {
                conflicts.push(format!(
                    "{first:?} holds a value of size {largest:e}, but f16 ends at 65504; load it into bf16 or f32"
                ));
            }
            for &(name, other) in &found[1..] {
                if !other.is_copy_of(value) && fitted(other)?.to_bytes() != tensor.to_bytes() {
                    conflicts.push(format!("{first:?} and {name:?} are tied, but their values differ"));
                }
            }
            if held.saving() == Saving::Fixed && tensor.item() != held.get().item() {
                conflicts.push(format!("{first:?} is {}, but {} is needed", tensor.item(), held.get().item()));
            }
            ready.push((held, tensor));
        }
        if !conflicts.is_empty() {
            return Err(refuse(report(&conflicts)));
        }
        Held::take_all(ready);
        Ok(left_out)
    }

    /// The state that has values which fit, what is left over on either side, and a line for each of those.
    fn pair_with<'a, V: Incoming>(
        &self,
        values: &'a BTreeMap<String, V>,
    ) -> (Vec<Pair<'_, 'a, V>>, LeftOut, Vec<String>) {
        let mut unused = by_name(values.iter().map(|(name, value)| (name.as_str(), value)));
        let (mut fitting, mut left_out, mut faults) = (Vec::new(), LeftOut::default(), Vec::new());
        for Named { names, held } in &self.0 {
            let mut found: Vec<_> = names.iter().filter_map(|name| unused.remove_entry(name.as_str())).collect();
            if found.is_empty() && held.saving() != Saving::Optional {
                faults.push(format!("{:?} is missing", names[0]));
                left_out.missing.push(names[0].clone());
            }
            for (name, value) in std::mem::take(&mut found) {
                match misfit(held, value) {
                    Some(how) => {
                        faults.push(format!("{name:?} {how}"));
                        left_out.mismatched.push(name.to_owned());
                    }
                    None => found.push((name, value)),
                }
            }
            fitting.extend((!found.is_empty()).then_some((held, found)));
        }
        faults.extend(unused.keys().map(|name| format!("{name:?} is extra")));
        left_out.extra = unused.into_keys().map(str::to_owned).collect();
        (fitting, left_out, faults)
    }
}

/// A piece of state, with the values on offer under its names.
type Pair<'s, 'v, V> = (&'s Held, Vec<(&'v str, &'v V)>);

fn misfit(held: &Held, value: &impl Incoming) -> Option<String> {
    let ((dtype, shape), found) = (held.form(), value.dtype());
    let free = usize::from(held.saving() == Saving::Resizable);
    if held.saving() != Saving::Optional && value.shape().get(free..) != shape.get(free..) {
        return Some(format!("has shape {:?}, but {shape:?} is needed", value.shape()));
    }
    (found != dtype && !(found.is_float() && dtype.is_float())).then(|| format!("is {found}, but {dtype} is needed"))
}

/// The largest finite magnitude in `value`, if converting it to `f16` made that infinite. Infinities that `value` has
/// itself, as a mask does, are no fault.
fn beyond_f16(value: &impl Incoming, converted: &Tensor) -> Result<Option<f64>> {
    let is_narrowed = converted.dtype() == DType::F16 && value.dtype() != DType::F16;
    // A trace has no values to look at.
    if !is_narrowed || converted.numel() == 0 || trace::is_open() {
        return Ok(None);
    }
    if converted.min().item().is_finite() && converted.max().item().is_finite() {
        return Ok(None);
    }
    let sizes = value.read(value.dtype())?.detach().abs();
    let largest = sizes.lt(f64::INFINITY).where_cond(&sizes, 0.0).max();
    Ok(largest.cast(DType::F16).item().is_infinite().then(|| largest.item()))
}

fn report(faults: &[String]) -> String {
    format!("the tensors do not fit:\n  {}", faults.join("\n  "))
}

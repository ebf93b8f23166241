//! The named collection of parameters that modules hand to optimisers.

use std::collections::HashSet;

use super::visitor::{VisitFn, visit_fn, walk};
use super::{Entry, Stateful};
use crate::Param;

/// Parameters with their names, each listed once.
///
/// It comes from [`Module::parameters`](super::Module::parameters), or from loose parameters, which are named by their
/// position. For several modules, use a tuple: `(&encoder, &decoder).parameters()`.
///
/// ```
/// use sintered::prelude::*;
///
/// let model = Sequential::new().then(Linear::new(4, 8)).then(Linear::new(8, 2));
/// let (biases, weights) = model.parameters().partition(|name, _| name.ends_with("bias"));
/// assert_eq!((biases.numel(), weights.numel()), (10, 48));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Parameters(Vec<(String, Param)>);

impl Parameters {
    pub(crate) fn of(root: &(impl Stateful + ?Sized)) -> Self {
        Self::visiting(&visit_fn(root))
    }

    fn visiting(root: VisitFn<'_>) -> Self {
        let (mut seen, mut params) = (HashSet::new(), Vec::new());
        walk(root, &mut |name, entry| match entry {
            Entry::Param(param) if seen.insert(param.id()) => params.push((name.to_owned(), param.clone())),
            _ => {}
        });
        Self(params)
    }

    /// How many parameters there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The total number of elements in all of them, which is what a model's "parameter count" means.
    pub fn numel(&self) -> usize {
        self.iter().map(|(_, param)| param.shape().iter().product::<usize>()).sum()
    }

    /// The parameter of this name.
    pub fn get(&self, name: &str) -> Option<&Param> {
        self.iter().find_map(|(own, param)| (own == name).then_some(param))
    }

    /// The names and parameters, in the order of the module's fields.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Param)> {
        self.0.iter().map(|(name, param)| (name.as_str(), param))
    }

    /// Keeps the parameters for which `keep` is true.
    #[must_use]
    pub fn filter(self, keep: impl FnMut(&str, &Param) -> bool) -> Self {
        self.partition(keep).0
    }

    /// Splits the parameters into those for which `chosen` is true and the others, as for weight decay.
    pub fn partition(self, mut chosen: impl FnMut(&str, &Param) -> bool) -> (Self, Self) {
        let (yes, no) = self.0.into_iter().partition(|(name, param)| chosen(name, param));
        (Self(yes), Self(no))
    }
}

impl IntoIterator for Parameters {
    type Item = (String, Param);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl From<&Self> for Parameters {
    fn from(params: &Self) -> Self {
        params.clone()
    }
}

impl From<Vec<Param>> for Parameters {
    fn from(params: Vec<Param>) -> Self {
        Self::of(&params)
    }
}

impl<const N: usize> From<[Param; N]> for Parameters {
    fn from(params: [Param; N]) -> Self {
        Self::of(&params)
    }
}

impl<const N: usize> From<[&Param; N]> for Parameters {
    fn from(params: [&Param; N]) -> Self {
        Self::of(&params)
    }
}

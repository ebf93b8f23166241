//! A map together with the gathers of rows that feed it and the scatter of rows that it feeds.

use super::{Combine, Map, Primitive};
use crate::{DType, Dims, Invalid, Layout, Spec, ensure};

/// A map whose inputs may be rows of tables, and whose result may be scattered by rows. Neither the gathered rows nor
/// the scattered ones are ever stored, so message passing keeps nothing for each edge of its graph. This generalises
/// the sparse-dense product and the sampled dense-dense product, as in Wang et al. (2019, "Deep Graph Library").
///
/// The *rows* are the first axis of the map's domain, and no output is reduced along it. [`IndexedMap::inputs`] names
/// the inputs. The outputs are the map's or, with a scatter, the one result of that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct IndexedMap {
    /// What is computed. It has a domain, and cannot fail.
    pub map: Map,
    /// For each input of the map, whether it is gathered.
    pub gathered: Vec<bool>,
    /// How the rows of the map's one output are combined into the target, if they are scattered.
    pub scatter: Option<Combine>,
}

/// What stands for one input of the map.
#[derive(Clone, Copy, Debug)]
pub struct RowSource<T> {
    /// The input, in the shape of the domain. With ids, it is the table whose rows they name.
    pub values: T,
    /// Their shape is the first axis of the domain, or the first two. The rest is the shape of a row of the table.
    pub ids: Option<T>,
}

/// Where the rows of the map's output are scattered to.
#[derive(Clone, Copy, Debug)]
pub struct RowTarget<T> {
    /// What the result starts as. Its rows have as many elements as the map's. The output may overwrite it.
    pub x: T,
    /// For each row of the map, the row of `x` that it goes to.
    pub ids: T,
}

/// The inputs of an [`IndexedMap`], in order.
#[derive(Clone, Debug)]
pub struct IndexedMapInputs<T> {
    /// One for each input of the map.
    pub sources: Vec<RowSource<T>>,
    /// It is there if the op scatters.
    pub target: Option<RowTarget<T>>,
}

impl<T> IndexedMapInputs<T> {
    /// The flat list.
    pub fn into_list(self) -> Vec<T> {
        let mut list = Vec::new();
        for RowSource { values, ids } in self.sources {
            list.push(values);
            list.extend(ids);
        }
        list.extend(self.target.into_iter().flat_map(|target| [target.x, target.ids]));
        list
    }
}

impl IndexedMap {
    /// Names the items that stand for the inputs.
    pub fn inputs<T>(&self, items: impl IntoIterator<Item = T>) -> IndexedMapInputs<T> {
        let items = &mut items.into_iter();
        let mut next = || super::operands::next(items);
        let source = |&is_gathered: &bool| RowSource { values: next(), ids: is_gathered.then(&mut next) };
        let sources = self.gathered.iter().map(source).collect();
        IndexedMapInputs { sources, target: self.scatter.map(|_| RowTarget { x: next(), ids: next() }) }
    }

    /// The domain of the map.
    pub fn domain(&self) -> &Layout {
        self.map.domain.as_ref().expect("the shape rule needs a domain")
    }

    /// How many rows the map has.
    pub fn rows(&self) -> usize {
        self.domain().shape()[0]
    }

    /// The shape of one output of the map.
    pub fn result_shape(&self, output: usize) -> Dims {
        self.map.folds[output].map(|fold| fold.axes).unwrap_or_default().collapse(self.domain().shape())
    }

    /// How many inputs stand for those of the map.
    fn source_count(&self) -> usize {
        self.gathered.len() + self.gathered.iter().filter(|&&is_gathered| is_gathered).count()
    }
}

impl Primitive for IndexedMap {
    fn name(&self) -> &'static str {
        if self.scatter.is_some() { "scatter" } else { "gather" }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let count = self.source_count() + if self.scatter.is_some() { 2 } else { 0 };
        super::operands::check_count(inputs, count..=count)?;
        ensure!(self.map.domain.as_ref().is_some_and(|domain| domain.rank() > 0), "the map has no rows");
        ensure!(!self.map.can_fail(), "the map must not be able to fail");
        ensure!(self.map.folds.iter().flatten().all(|fold| !fold.axes.contains(0)), "the map reduces its rows");

        let (IndexedMapInputs { sources, target }, shape) = (self.inputs(inputs), self.domain().shape());
        let mut map_inputs = Vec::new();
        for RowSource { values, ids } in sources {
            let fits = match (ids, values.shape()) {
                (None, own) => own == shape,
                (Some(ids), [_, row @ ..]) => {
                    ids.dtype == DType::I64 && (1..=2).contains(&ids.rank()) && [ids.shape(), row].concat() == shape
                }
                (Some(_), []) => false,
            };
            ensure!(fits, "{values} with the ids {ids:?} does not make shape {shape:?}");
            map_inputs.push(Spec::contiguous(values.dtype, shape)?);
        }
        let results = self.map.infer(&map_inputs)?;
        let Some(RowTarget { x, ids }) = target else { return Ok(results) };

        ensure!(ids.dtype == DType::I64 && ids.shape() == &shape[..1], "{ids} is not an id for each row of {shape:?}");
        let row_len = |spec: &Spec| spec.shape().split_first().map(|(_, row)| row.iter().product::<usize>());
        let fits = matches!(&results[..], [result] if result.dtype == x.dtype && row_len(result) == row_len(x));
        ensure!(fits && x.packed().is_contiguous(), "the rows of {results:?} cannot be scattered into {x}");
        Ok(vec![Spec::new(x.dtype, x.packed())])
    }

    fn writes_any_layout(&self, _output: usize) -> bool {
        self.scatter.is_none()
    }

    fn may_overwrite(&self, input: usize, _output: usize) -> bool {
        self.scatter.is_some() && input == self.source_count()
    }

    fn can_fail(&self) -> bool {
        true
    }
}

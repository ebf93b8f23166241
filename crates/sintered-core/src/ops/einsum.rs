//! Sums of products in Einstein's notation, lowered to views, sums and matrix products.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use sintered_ir::mixed_dtypes;

use super::contraction_order::{Contraction, Labels};
use crate::error::{InOp, OrPanic, require};
use crate::sorting;
use crate::{Result, Tensor};

const OP: &str = "einsum";

/// What an axis is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of the axes that `...` stands for, counted back from the last so that they broadcast.
    Dots(isize),
    Letter(char),
}

/// A tensor with a distinct label on each axis.
struct Factor {
    x: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// Multiplies `operands`, whose axes `equation` names by letters, and sums over the letters that the result lacks.
    ///
    /// Without `->`, the result has the letters that appear once, in alphabetical order. `...` stands for any further
    /// axes. Axes of size 1 broadcast. Operands are multiplied in the order that takes the fewest operations.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let (q, k) = (Tensor::ones([2, 5, 8]), Tensor::ones([2, 7, 8]));
    /// assert_eq!(Tensor::einsum("bid,bjd->bij", &[&q, &k]).shape(), [2, 5, 7]);
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[impl Borrow<Self>]) -> Self {
        evaluate(&equation.replace(' ', ""), &operands.iter().map(Borrow::borrow).collect::<Vec<_>>())
            .in_op(OP)
            .or_panic()
    }
}

/// The labels of one term, in which `...` stands for `dots` axes.
fn parse(term: &str, dots: usize) -> Result<Vec<Label>> {
    let (before, dots, after) = term.split_once("...").map_or((term, 0, ""), |(before, after)| (before, dots, after));
    let valid = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    require!(valid, OP, "`{term}` may hold only letters and one `...`");
    let dots = (-(dots as isize)..0).map(Label::Dots);
    Ok(before.chars().map(Label::Letter).chain(dots).chain(after.chars().map(Label::Letter)).collect())
}

fn evaluate(equation: &str, operands: &[&Tensor]) -> Result<Tensor> {
    let (left, right) = equation.split_once("->").map_or((equation, None), |(left, right)| (left, Some(right)));
    let (terms, count) = (left.split(',').collect::<Vec<_>>(), operands.len());
    require!(terms.len() == count, OP, "`{equation}` names {} operands, but there are {count}", terms.len());
    let (mut sizes, mut labelled) = (BTreeMap::new(), Vec::new());
    for (term, &x) in terms.into_iter().zip(operands) {
        require!(x.dtype() == operands[0].dtype(), OP, "{}", mixed_dtypes(operands[0].dtype(), x.dtype()));
        let labels = parse(term, (x.rank() + "...".len()).saturating_sub(term.len()))?;
        require!(labels.len() == x.rank(), OP, "`{term}` does not name the axes of shape {:?}", x.shape());
        for (&label, &size) in labels.iter().zip(x.shape()) {
            let known = sizes.entry(label).or_insert(1);
            let fits = size == 1 || *known == 1 || *known == size;
            require!(fits, OP, "`{term}` has shape {:?}, but its axis of {size} has {known} elsewhere", x.shape());
            *known = if size == 1 { *known } else { size };
        }
        labelled.push((x, labels));
    }
    let mut factors: Vec<_> = labelled.iter().map(|(x, labels)| Factor::new(x, labels, &sizes)).collect();

    let is_dots = |label: &Label| matches!(label, Label::Dots(_));
    let once = |label: &Label| matches!(label, Label::Letter(letter) if left.matches(*letter).count() == 1);
    let result = match right {
        Some(term) => parse(term, sizes.keys().filter(|label| is_dots(label)).count())?,
        None => sizes.keys().copied().filter(|label| is_dots(label) || once(label)).collect(),
    };
    let valid = result.iter().enumerate().all(|(at, label)| sizes.contains_key(label) && !result[..at].contains(label));
    require!(valid, OP, "the result of `{equation}` repeats a letter, or has one that no operand has");

    // An export must multiply in one order at every size.
    let is_verbatim = crate::trace::is_verbatim();
    let lengths: Vec<f64> = sizes.values().map(|&size| if is_verbatim { 16.0 } else { size as f64 }).collect();
    let set_of = |labels: &[Label]| -> Labels {
        sizes.keys().enumerate().filter(|(_, label)| labels.contains(label)).map(|(bit, _)| 1 << bit).sum()
    };
    let contraction = Contraction { result: set_of(&result), sizes: &lengths };
    while factors.len() > 1 {
        let (first, second) = contraction.next_pair(&factors.iter().map(|x| set_of(&x.labels)).collect::<Vec<_>>());
        let (b, a) = (factors.remove(second), factors.remove(first));
        let needed = [result.clone(), factors.iter().flat_map(|factor| factor.labels.clone()).collect()].concat();
        factors.insert(first, a.times(b, &needed)?);
    }
    let product = factors.remove(0);
    let ordered = product.keeping(&result).grouped(&result.iter().map(std::slice::from_ref).collect::<Vec<_>>())?;
    Ok(ordered.cast(operands[0].dtype()))
}

impl Factor {
    /// Drops axes of size 1, which is how they broadcast, and takes the diagonal where a label repeats.
    fn new(x: &Tensor, labels: &[Label], sizes: &BTreeMap<Label, usize>) -> Self {
        let stays = |&axis: &usize| x.shape()[axis] != 1 || (sizes[&labels[axis]] == 1 && crate::trace::is_verbatim());
        let (kept, dropped): (Vec<usize>, Vec<usize>) = (0..x.rank()).partition(stays);
        let mut labels: Vec<_> = kept.into_iter().map(|axis| labels[axis]).collect();
        let mut x = x.squeeze(dropped);
        while let Some(&twice) = labels.iter().enumerate().find(|&(at, l)| labels[..at].contains(l)).map(|(_, l)| l) {
            let mut order: Vec<usize> = (0..labels.len()).collect();
            sorting::sort_by_key(&mut order, |&axis| labels[axis] == twice);
            labels = order[..order.len() - 1].iter().map(|&axis| labels[axis]).collect();
            x = x.permute(order).diagonal();
        }
        Self { x, labels }
    }

    /// Sums over every other label.
    fn keeping(self, needed: &[Label]) -> Self {
        let axes: Vec<usize> = (0..self.labels.len()).filter(|&axis| !needed.contains(&self.labels[axis])).collect();
        let x = if axes.is_empty() { self.x } else { self.x.sum_axis(axes).cast(self.x.dtype()) };
        Self { x, labels: self.labels.into_iter().filter(|label| needed.contains(label)).collect() }
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<usize> {
        self.axes(labels).into_iter().map(|axis| self.x.shape()[axis]).collect()
    }

    /// The tensor with one axis for each group. Together the groups hold all of its labels.
    fn grouped(&self, groups: &[&[Label]]) -> Result<Tensor> {
        let shape: Vec<usize> = groups.iter().map(|group| self.sizes(group).iter().product()).collect();
        self.x.permute(self.axes(&groups.concat())).try_reshape(shape)
    }

    /// The product, summed over the labels that are not `needed` later.
    fn times(self, other: Self, needed: &[Label]) -> Result<Self> {
        let a = self.keeping(&[needed, &other.labels].concat());
        let b = other.keeping(&[needed, &a.labels].concat());
        let (shared, rows): (Vec<Label>, Vec<Label>) = a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<Label> = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let (left, right) = (a.grouped(&[&batch, &rows, &inner])?, b.grouped(&[&batch, &inner, &columns])?);
        let x = if inner.is_empty() {
            left.try_mul(right)?
        } else if left.dtype().is_float() {
            left.try_matmul(&right)?
        } else {
            left.unsqueeze(3).try_mul(right.unsqueeze(1))?.sum_axis(2).cast(left.dtype())
        };
        let x = x.try_reshape([a.sizes(&batch), a.sizes(&rows), b.sizes(&columns)].concat())?;
        Ok(Self { x, labels: [batch, rows, columns].concat() })
    }
}

//! A case's arguments by name, in the types that the API takes.

use sintered::prelude::*;

use crate::case::{Case, Value};
use crate::outcome::Stop;

pub struct Args<'a> {
    pub case: &'a Case,
    /// Every tensor among the arguments, in the order of their names.
    pub tensors: &'a [Tensor],
    /// The arguments that the op updates.
    pub buffers: &'a [(&'static str, Buffer)],
}

impl Args<'_> {
    /// Where the tensors of an argument are in [`Args::tensors`].
    pub fn span(&self, name: &str) -> std::ops::Range<usize> {
        let earlier = self.case.args.iter().take_while(|(other, _)| *other != name);
        let start = earlier.map(|(_, value)| value.arrays().len()).sum();
        start..start + self.value(name).arrays().len()
    }

    pub fn is_null(&self, name: &str) -> bool {
        matches!(self.value(name), Value::Null(()))
    }

    pub fn list(&self, name: &str) -> &[Tensor] {
        &self.tensors[self.span(name)]
    }

    pub fn optional(&self, name: &str) -> Option<&Tensor> {
        self.list(name).first()
    }

    pub fn tensor(&self, name: &str) -> &Tensor {
        self.optional(name).unwrap_or_else(|| malformed(name, "a tensor"))
    }

    pub fn input(&self) -> &Tensor {
        self.tensor("input")
    }

    pub fn buffer(&self, name: &str) -> Option<&Buffer> {
        self.buffers.iter().find(|(other, _)| *other == name).map(|(_, buffer)| buffer)
    }

    pub fn flag(&self, name: &str) -> bool {
        if let Value::Bool(flag) = self.value(name) { *flag } else { malformed(name, "a bool") }
    }

    pub fn text(&self, name: &str) -> &str {
        if let Value::Text(text) = self.value(name) { text } else { malformed(name, "a string") }
    }

    /// The option that a string argument names.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> T {
        let chosen = options.iter().find(|(text, _)| *text == self.text(name));
        chosen.map_or_else(|| inexpressible(name, self.text(name)), |&(_, option)| option)
    }

    /// A number at full width, as optimisers and schedules take.
    pub fn exact(&self, name: &str) -> f64 {
        match *self.value(name) {
            Value::Int(number) => number as f64,
            Value::Float(number) => number.get(),
            _ => malformed(name, "a number"),
        }
    }

    /// A number that stands for the nearest `f32`.
    pub fn number(&self, name: &str) -> f64 {
        f64::from(self.exact(name) as f32)
    }

    pub fn int(&self, name: &str) -> i64 {
        int(name, self.value(name))
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        let Value::List(items) = self.value(name) else { malformed(name, "a list") };
        items.iter().map(|item| int(name, item)).collect()
    }

    pub fn size(&self, name: &str) -> usize {
        size(name, self.int(name))
    }

    /// A size for each spatial axis.
    pub fn sizes<const N: usize>(&self, name: &str) -> [usize; N] {
        let ints: [i64; N] = self.ints(name).try_into().unwrap_or_else(|_| malformed(name, "one size for each axis"));
        ints.map(|int| size(name, int))
    }

    /// The axes that `dim` names: a list, one alone, or all of the input's if it is null.
    pub fn axes(&self) -> Vec<i64> {
        match self.value("dim") {
            Value::Null(()) => (0..self.input().rank() as i64).collect(),
            Value::Int(axis) => vec![*axis],
            _ => self.ints("dim"),
        }
    }

    fn value(&self, name: &str) -> &Value {
        self.case.args.get(name).unwrap_or_else(|| malformed(name, "there"))
    }
}

fn int(name: &str, value: &Value) -> i64 {
    if let Value::Int(int) = value { *int } else { malformed(name, "an integer") }
}

fn size(name: &str, int: i64) -> usize {
    usize::try_from(int).unwrap_or_else(|_| inexpressible(name, int))
}

fn malformed(name: &str, expected: &str) -> ! {
    Stop::Broken(format!("the argument `{name}` is not {expected}")).raise()
}

/// Ends the call as refused.
pub fn inexpressible(name: &str, value: impl std::fmt::Debug) -> ! {
    Stop::Refused(format!("the API has no way to pass {value:?} as `{name}`")).raise()
}

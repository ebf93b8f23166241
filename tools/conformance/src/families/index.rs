//! Reading and adding by index.

use super::Op;
use super::pointwise::times_alpha;
use crate::run::Mode;

family! { |a|
    "index_select" => a.input().index_select(a.int("dim"), a.tensor("index")),
    "index_add" => a.input().index_add(a.int("dim"), a.tensor("index"), &times_alpha(a, "source")),
    "gather" => a.input().gather(a.int("dim"), a.tensor("index")),
    "scatter_add" => a.input().scatter_add(a.int("dim"), a.tensor("index"), a.tensor("src")),
}

/// With -1 classes the result's size depends on the data, so that case runs eagerly in either mode.
pub fn find_one_hot(name: &str) -> Option<Op> {
    (name == "F.one_hot").then_some(Op::Steps(|a, mode| {
        let classes = a.int("num_classes");
        let mode = if classes == -1 { Mode::Eager } else { mode };
        mode.function(|inputs| vec![inputs[0].one_hot(classes)])(&a.tensors.to_vec())
    }))
}

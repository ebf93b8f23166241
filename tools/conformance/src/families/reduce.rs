//! Reductions, norms of vectors, sorting and softmax.

use sintered::Keep;

/// Calls a method on the axes that `dim` names, keeping them if `keepdim` says so.
macro_rules! over_axes {
    ($a:ident, $method:ident $(, $argument:expr)?) => {
        if $a.flag("keepdim") {
            $a.input().$method(Keep($a.axes()) $(, $argument)?)
        } else {
            $a.input().$method($a.axes() $(, $argument)?)
        }
    };
}

family! { |a|
    "sum" => over_axes!(a, sum_axis),
    "mean" => over_axes!(a, mean_axis),
    "prod" => over_axes!(a, prod_axis),
    "logsumexp" => over_axes!(a, logsumexp_axis),
    "amax" => over_axes!(a, max_axis),
    "amin" => over_axes!(a, min_axis),
    "any" => over_axes!(a, any_axis),
    "all" => over_axes!(a, all_axis),
    "argmax" => over_axes!(a, argmax),
    "argmin" => over_axes!(a, argmin),
    "var" => over_axes!(a, var_with, a.number("correction")),
    "std" => over_axes!(a, std_with, a.number("correction")),
    "softmax" => a.input().softmax(a.int("dim")),
    "log_softmax" => a.input().log_softmax(a.int("dim")),
    "max.dim" => over_axes!(a, max_with_indices),
    "min.dim" => over_axes!(a, min_with_indices),
    "linalg.vector_norm" => over_axes!(a, vector_norm, a.number("ord")),
    "F.normalize" => a.input().normalize_with(a.int("dim"), a.number("p"), a.number("eps")),
    "F.cosine_similarity" => a.tensor("x1").cosine_similarity_with(a.tensor("x2"), a.int("dim"), a.number("eps")),
    "cumsum" => a.input().cumsum(a.int("dim")),
    "sort" => if a.flag("descending") { a.input().sort_descending(a.int("dim")) } else { a.input().sort(a.int("dim")) },
    "topk" => match a.flag("largest") {
        true => a.input().topk(a.size("k"), a.int("dim")),
        false => a.input().bottomk(a.size("k"), a.int("dim")),
    },
}

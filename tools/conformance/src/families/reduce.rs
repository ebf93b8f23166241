//! Reductions, and softmax.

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
}

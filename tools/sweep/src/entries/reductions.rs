//! Reductions, softmax, norms, scans and sorting.

use sintered::BatchNormOptions;
use sintered::prelude::*;

use super::Entry;

pub const TABLES: &[&[Entry]] = &[WHOLE, OVER_AXES, ALONG_AXIS, OTHERS, LAYERS];

const EPS: f64 = 1e-5;

functions!(WHOLE, |a| a[0], [
    all any logsumexp max mean min nonzero norm prod std sum unique unique_with_counts var
] ());

functions!(OVER_AXES, |a| a[0], [
    all_axis any_axis logsumexp_axis max_axis mean_axis min_axis std_axis sum_axis var_axis
] (a.axes()));

functions!(ALONG_AXIS, |a| a[0], [
    argmax argmin argsort argsort_descending cumprod cumsum log_softmax max_with_indices median min_with_indices
    normalize prod_axis softmax sort sort_descending
] (a.axis()));

functions! { OTHERS, |a|
    "std_with" => a[0].std_with(a.axes(), 0.0),
    "var_with" => a[0].var_with(a.axes(), 0.0),
    "vector_norm" => a[0].vector_norm(a.axes(), a.number("p")),
    "normalize_with" => a[0].normalize_with(a.axis(), 1.0, 1e-4),
    "cosine_similarity" => a[0].cosine_similarity(&a[1], a.axis()),
    "cosine_similarity_with" => a[0].cosine_similarity_with(&a[1], a.axis(), 1e-4),
    "cdist" => a[0].cdist(&a[1], a.number("p")),
    "topk" => a[0].topk(a.size("k"), a.axis()),
    "bottomk" => a[0].bottomk(a.size("k"), a.axis()),
    "quantile" => a[0].quantile(a.number("q"), a.axis()),
    "searchsorted" => a[0].searchsorted(&a[1]),
    "searchsorted_right" => a[0].searchsorted_right(&a[1]),
    "bincount" => a[0].bincount(a.tensors.get(1), 0),
    "nonzero_static" => a[0].nonzero_static(a[0].numel() / 2, -1),
    "masked_select" => a[0].masked_select(&a[1]),
    "layer_norm" => a[0].layer_norm(a[1].shape(), Some(&a[1]), Some(&a[2]), EPS),
    "rms_norm" => a[0].rms_norm(a[1].shape(), Some(&a[1]), EPS),
    "group_norm" => a[0].group_norm(a.size("groups"), Some(&a[1]), Some(&a[2]), EPS),
    "instance_norm" => a[0].instance_norm(Some(&a[1]), Some(&a[2]), EPS),
    "batch_norm" => a[0].batch_norm(None, Some(&a[1]), Some(&a[2]), BatchNormOptions::new().training(true)),
}

layers! { LAYERS, |a|
    "Softmax" => Softmax::new(a.axis() as isize),
    "LogSoftmax" => LogSoftmax::new(a.axis() as isize),
    "LayerNorm" => LayerNorm::new([a.size("width")]),
    "RmsNorm" => RmsNorm::new([a.size("width")]).eps(EPS),
    "GroupNorm" => GroupNorm::new(a.size("groups"), a.size("channels")),
    "BatchNorm1d" => BatchNorm1d::new(a.size("channels")),
    "BatchNorm2d" => BatchNorm2d::new(a.size("channels")),
    "BatchNorm2d/eval" => BatchNorm2d::new(a.size("channels")); |layer| evaluating(|| layer.forward(&a[0])),
    "BatchNorm3d" => BatchNorm3d::new(a.size("channels")),
    "InstanceNorm1d" => InstanceNorm1d::new(a.size("channels")),
    "InstanceNorm2d" => InstanceNorm2d::new(a.size("channels")),
    "InstanceNorm3d" => InstanceNorm3d::new(a.size("channels")),
}

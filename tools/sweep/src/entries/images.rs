//! Convolution, pooling and resampling.

use sintered::prelude::*;

use super::Entry;
use crate::args::Args;

pub const TABLES: &[&[Entry]] = &[CONVOLUTIONS, POOLS, ADAPTIVE_POOLS, OTHERS, LAYERS];

functions!(CONVOLUTIONS, |a| a[0], [
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d
] (&a[1], Some(&a[2]), options(a).groups(a.size("groups"))));

functions!(POOLS, |a| a[0], [avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d] (window(a)));

functions!(ADAPTIVE_POOLS, |a| a[0], [
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
] (a.size("size")));

functions! { OTHERS, |a|
    "interpolate" => a[0].interpolate(a.ints("size"), interpolation(a)),
    "pixel_shuffle" => a[0].pixel_shuffle(a.size("factor")),
    "unfold" => a[0].unfold(a.size("kernel"), options(a)),
    "fold" => a[0].fold([a.size("height"), a.size("width")], a.size("kernel"), options(a)),
}

macro_rules! convolution {
    ($layer:ident, $a:ident) => {
        $layer::new($a.size("inputs"), $a.size("outputs"), $a.size("kernel"))
            .stride($a.size("stride"))
            .padding($a.size("padding"))
            .groups($a.size("groups"))
    };
}

layers! { LAYERS, |a|
    "Conv1d" => convolution!(Conv1d, a),
    "Conv2d" => convolution!(Conv2d, a),
    "Conv3d" => convolution!(Conv3d, a),
    "ConvTranspose1d" => convolution!(ConvTranspose1d, a),
    "ConvTranspose2d" => convolution!(ConvTranspose2d, a),
    "AvgPool1d" => AvgPool1d::new(window(a)),
    "AvgPool2d" => AvgPool2d::new(window(a)),
    "AvgPool3d" => AvgPool3d::new(window(a)),
    "MaxPool1d" => MaxPool1d::new(window(a)),
    "MaxPool2d" => MaxPool2d::new(window(a)),
    "MaxPool3d" => MaxPool3d::new(window(a)),
    "AdaptiveAvgPool1d" => AdaptiveAvgPool1d::new(a.size("size")),
    "AdaptiveAvgPool2d" => AdaptiveAvgPool2d::new(a.size("size")),
    "AdaptiveAvgPool3d" => AdaptiveAvgPool3d::new(a.size("size")),
    "AdaptiveMaxPool1d" => AdaptiveMaxPool1d::new(a.size("size")),
    "AdaptiveMaxPool2d" => AdaptiveMaxPool2d::new(a.size("size")),
    "AdaptiveMaxPool3d" => AdaptiveMaxPool3d::new(a.size("size")),
    "Upsample" => Upsample::to(a.ints("size")).mode(interpolation(a)),
}

fn options<const N: usize>(a: &Args) -> ConvOptions<N> {
    ConvOptions::new().stride(a.size("stride")).padding(a.size("padding"))
}

fn window<const N: usize>(a: &Args) -> Window<N> {
    Window::new(a.size("kernel")).stride(a.size("stride")).padding(a.size("padding"))
}

fn interpolation(a: &Args) -> Interpolation {
    let linear = Interpolation::Bilinear { align_corners: false };
    let cubic = Interpolation::Bicubic { align_corners: false };
    let nearest = Interpolation::Nearest;
    let modes =
        [("nearest", nearest), ("linear", linear), ("bilinear", linear), ("trilinear", linear), ("bicubic", cubic)];
    a.choice("mode", &modes)
}

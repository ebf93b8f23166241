//! Pooling and resampling.

use sintered::{Interpolation, Window};

use crate::args::Args;

family! { |a|
    "F.max_pool2d" => a.input().max_pool2d(window::<2>(a).dilation(a.sizes::<2>("dilation"))),
    "F.avg_pool2d" => a.input().avg_pool2d(window::<2>(a).count_include_pad(a.flag("count_include_pad"))),
    "F.adaptive_max_pool2d" => a.input().adaptive_max_pool2d(a.sizes::<2>("output_size")),
    "F.adaptive_avg_pool2d" => a.input().adaptive_avg_pool2d(a.sizes::<2>("output_size")),
    "F.max_pool1d" => a.input().max_pool1d(window::<1>(a).dilation(a.sizes::<1>("dilation"))),
    "F.avg_pool1d" => a.input().avg_pool1d(window::<1>(a).count_include_pad(a.flag("count_include_pad"))),
    "F.adaptive_avg_pool1d" => a.input().adaptive_avg_pool1d(a.sizes::<1>("output_size")),
    "F.interpolate" => a.input().interpolate(a.ints("size"), interpolation(a)),
}

fn window<const N: usize>(a: &Args) -> Window<N> {
    Window::new(a.sizes::<N>("kernel_size"))
        .stride(a.sizes::<N>("stride"))
        .padding(a.sizes::<N>("padding"))
        .ceil_mode(a.flag("ceil_mode"))
}

fn interpolation(a: &Args) -> Interpolation {
    let bilinear = Interpolation::Bilinear { align_corners: a.flag("align_corners") };
    a.choice("mode", &[("nearest", Interpolation::Nearest), ("bilinear", bilinear)])
}

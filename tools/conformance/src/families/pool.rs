//! Pooling.

use sintered::Window;

use crate::args::Args;

family! { |a|
    "F.max_pool2d" => a.input().max_pool2d(window(a).dilation(a.pair("dilation"))),
    "F.avg_pool2d" => a.input().avg_pool2d(window(a).count_include_pad(a.flag("count_include_pad"))),
    "F.adaptive_max_pool2d" => a.input().adaptive_max_pool2d(a.pair("output_size")),
    "F.adaptive_avg_pool2d" => a.input().adaptive_avg_pool2d(a.pair("output_size")),
}

fn window(a: &Args) -> Window {
    Window::new(a.pair("kernel_size"))
        .stride(a.pair("stride"))
        .padding(a.pair("padding"))
        .ceil_mode(a.flag("ceil_mode"))
}

//! Convolution.

use sintered::ConvOptions;

use crate::args::Args;

family! { |a|
    "F.conv2d" => a.input().conv2d(a.tensor("weight"), a.optional("bias"), options(a)),
}

fn options(a: &Args) -> ConvOptions {
    let options = ConvOptions::new().stride(a.pair("stride")).dilation(a.pair("dilation")).groups(a.size("groups"));
    if a.flag("same") { options.same_padding() } else { options.padding(a.pair("padding")) }
}

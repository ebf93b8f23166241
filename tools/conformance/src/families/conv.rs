//! Convolution.

use sintered::ConvOptions;

use crate::args::Args;

family! { |a|
    "F.conv1d" => a.input().conv1d(a.tensor("weight"), a.optional("bias"), plain(a)),
    "F.conv2d" => a.input().conv2d(a.tensor("weight"), a.optional("bias"), plain(a)),
    "F.conv_transpose1d" => a.input().conv_transpose1d(a.tensor("weight"), a.optional("bias"), transposed(a)),
    "F.conv_transpose2d" => a.input().conv_transpose2d(a.tensor("weight"), a.optional("bias"), transposed(a)),
}

fn unpadded<const N: usize>(a: &Args) -> ConvOptions<N> {
    ConvOptions::new().stride(a.sizes::<N>("stride")).dilation(a.sizes::<N>("dilation")).groups(a.size("groups"))
}

fn plain<const N: usize>(a: &Args) -> ConvOptions<N> {
    if a.flag("same") { unpadded(a).same_padding() } else { unpadded(a).padding(a.sizes::<N>("padding")) }
}

fn transposed<const N: usize>(a: &Args) -> ConvOptions<N> {
    unpadded(a).padding(a.sizes::<N>("padding")).output_padding(a.sizes::<N>("output_padding"))
}

//! Concatenation and padding, as copies by the map kernel into parts of the output.

use sintered_ir::expr::{Builder, Expr, Instr};
use sintered_ir::op::{Concat, Map, Pad};
use sintered_ir::{Fault, Layout, Spec};

use crate::kernel::{Inputs, Kernel, Outputs};
use crate::map;
use crate::simd::Isa;

const CHECKED: &str = "the op passed its shape rule";

/// A map that writes one part of the output.
struct OutputPart {
    kernel: Box<dyn Kernel>,
    /// The inputs that it reads.
    inputs: std::ops::Range<usize>,
    /// Where in the output it starts, in bytes.
    start: usize,
}

struct PartwiseKernel(Vec<OutputPart>);

impl Kernel for PartwiseKernel {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let output = outputs.take::<u8>(0);
        self.0.iter().try_for_each(|part| {
            part.kernel.run(Inputs(&inputs.0[part.inputs.clone()]), Outputs(&mut [&mut output[part.start..]]))
        })
    }
}

/// Copies input `index` to `layout`, which starts `offset` elements into the output.
fn copy(isa: Isa, inputs: &[Spec], index: usize, (layout, offset): (Layout, usize)) -> Option<OutputPart> {
    let dtype = inputs[index].dtype;
    (layout.numel() > 0).then(|| OutputPart {
        kernel: map::prepare(
            isa,
            &Map::new(Expr::convert(dtype, dtype)),
            &inputs[index..=index],
            &[Spec::new(dtype, layout)],
        ),
        inputs: index..index + 1,
        start: offset * dtype.size(),
    })
}

pub(crate) fn concat(isa: Isa, op: &Concat, inputs: &[Spec], outputs: &[Spec]) -> Box<dyn Kernel> {
    let mut end = 0;
    let part = |index: usize| {
        let len = inputs[index].shape()[op.axis];
        end += len;
        copy(isa, inputs, index, outputs[0].slice(op.axis, end - len, len, 1).expect(CHECKED))
    };
    Box::new(PartwiseKernel((0..inputs.len()).filter_map(part).collect()))
}

pub(crate) fn pad(isa: Isa, op: &Pad, inputs: &[Spec], outputs: &[Spec]) -> Box<dyn Kernel> {
    let mut builder = Builder::default();
    let value = builder.push(Instr::Const(op.value));
    let fill =
        Map { domain: Some(outputs[0].layout.clone()), ..Map::new(builder.finish(&[(value, outputs[0].dtype)])) };
    let fill = OutputPart { kernel: map::prepare(isa, &fill, &[], outputs), inputs: 0..0, start: 0 };
    let interior = copy(isa, inputs, 0, op.interior(&outputs[0], inputs[0].shape()).expect(CHECKED));
    Box::new(PartwiseKernel([fill].into_iter().chain(interior).collect()))
}

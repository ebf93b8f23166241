//! Concatenation and padding, as copies by the map kernel into parts of the output.

use sintered_ir::expr::{Builder, Instr};
use sintered_ir::op::{Concat, Map, Pad};
use sintered_ir::{Fault, Spec};

use crate::kernel::{Inputs, Kernel, Outputs};
use crate::map::{self, SideBySideCopies};
use crate::simd::Isa;

const CHECKED: &str = "the op passed its shape rule";

pub(crate) fn concat(isa: Isa, op: &Concat, inputs: &[Spec], outputs: &[Spec]) -> Box<dyn Kernel> {
    let mut end = 0;
    let places = inputs.iter().map(|input| {
        let len = input.shape()[op.axis];
        end += len;
        outputs[0].slice(op.axis, end - len, len, 1).expect(CHECKED)
    });
    // SAFETY: the places are different slices of the output, whose elements do not overlap.
    Box::new(unsafe { SideBySideCopies::new(isa, inputs, places.collect()) })
}

/// Fills the whole output, and then copies the input into it.
struct Padding {
    fill: Box<dyn Kernel>,
    interior: SideBySideCopies,
}

impl Kernel for Padding {
    fn run(&self, inputs: Inputs<'_>, outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        self.fill.run(Inputs(&[]), Outputs(&mut [&mut *outputs.0[0]]))?;
        self.interior.run(inputs, outputs)
    }
}

pub(crate) fn pad(isa: Isa, op: &Pad, inputs: &[Spec], outputs: &[Spec]) -> Box<dyn Kernel> {
    if let Some(in_one_pass) = crate::resample::pad(isa, op, &inputs[0], &outputs[0]) {
        return in_one_pass;
    }
    let mut builder = Builder::default();
    let value = builder.push(Instr::Const(op.value));
    let fill =
        Map { domain: Some(outputs[0].layout.clone()), ..Map::new(builder.finish(&[(value, outputs[0].dtype)])) };
    let place = op.interior(&outputs[0], inputs[0].shape()).expect(CHECKED);
    // SAFETY: there is only one place.
    let interior = unsafe { SideBySideCopies::new(isa, inputs, vec![place]) };
    Box::new(Padding { fill: map::prepare(isa, &fill, &[], outputs), interior })
}

//! The recurrent kernels against a plain `f64` layer and its derivative in a random direction.

use itertools::{iproduct, izip};
use sintered_ir::backend::{InputLocation, Kernel, Memory};
use sintered_ir::op::RecurrentCell::{self, Gru, Lstm, Relu, Tanh};
use sintered_ir::op::{Op, Recurrent, RecurrentGrad};
use sintered_ir::{DType, Layout};

use crate::backend::CheckedKernel;
use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

/// Steps, sequences and hidden units: ragged and whole vectors, one group and several, shared steps, several patches
/// across and several blocks deep.
const SIZES: [[usize; 3]; 10] = [
    [1, 2, 3],
    [5, 1, 21],
    [4, 7, 16],
    [3, 50, 5],
    [6, 26, 70],
    [3, 1, 270],
    [3, 9, 150],
    [2, 5, 150],
    [2, 33, 270],
    [2, 65, 370],
];

fn random(shape: &[usize], seed: u64) -> Array {
    Array::random(Layout::contiguous(shape).unwrap(), seed)
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    izip!(a, b).map(|(a, b)| a * b).sum()
}

struct Case {
    op: Recurrent,
    sizes: [usize; 3],
    /// The projected input, the weight, the bias and the first state.
    floats: [Array; 4],
    lengths: Option<Array>,
}

impl Case {
    fn new(cell: RecurrentCell, sizes @ [steps, batch, hidden]: [usize; 3], variant: usize) -> Self {
        let rows = cell.gates() * hidden;
        let layout = Layout::ordered(&[rows, hidden], [&[0, 1], &[1, 0]][variant / 2 % 2]).unwrap();
        let scaled = random(&[rows, hidden], 2).values().into_iter().map(|w| w / (hidden as f64).sqrt());
        let floats = [
            random(&[steps, batch, rows], 1),
            Array::new(DType::F32, layout, scaled),
            random(&[rows], 3),
            random(&[cell.states(), batch, hidden], 4),
        ];
        let lengths = (0..batch).map(|sequence| ((sequence * 5 + 2) % (steps + 1)) as f64);
        let lengths = Array::new(DType::I64, Layout::contiguous(&[batch]).unwrap(), lengths);
        let op = Recurrent {
            cell,
            reverse: variant % 2 == 1,
            keep: true,
            precision: sintered_ir::op::Precision::of(DType::F32),
        };
        Self { op, sizes, floats, lengths: (variant % 3 != 1).then_some(lengths) }
    }

    fn inputs(&self) -> Vec<&Array> {
        self.floats.iter().chain(&self.lengths).collect()
    }

    /// The hidden vectors and the last state. `nudge` is added to each step's hidden product.
    fn reference(&self, [projected, weight, bias, first]: &[Vec<f64>; 4], nudge: &[f64]) -> [Vec<f64>; 2] {
        let ([steps, batch, hidden], rows) = (self.sizes, bias.len());
        let lengths = self.lengths.as_ref().map_or(vec![steps as f64; batch], Array::values);
        let (mut output, mut state) = (vec![0.0; steps * batch * hidden], first.clone());
        for (time, sequence) in iproduct!((0..steps).map(|step| self.op.time(step, steps)), 0..batch) {
            if time as f64 >= lengths[sequence] {
                continue;
            }
            let (row, old) = (time * batch + sequence, &state[sequence * hidden..][..hidden]);
            let product = izip!(weight.chunks(hidden), bias, &nudge[row * rows..]).map(|(w, b, n)| dot(w, old) + b + n);
            let (x, product) = (&projected[row * rows..], product.collect::<Vec<_>>());
            for unit in 0..hidden {
                let (sum, at) =
                    (|gate| x[gate * hidden + unit] + product[gate * hidden + unit], sequence * hidden + unit);
                state[at] = match self.op.cell {
                    Tanh => sum(0).tanh(),
                    Relu => sum(0).max(0.0),
                    Lstm => {
                        let cell = &mut state[batch * hidden + at];
                        *cell = sigmoid(sum(1)) * *cell + sigmoid(sum(0)) * sum(2).tanh();
                        sigmoid(sum(3)) * cell.tanh()
                    }
                    Gru => {
                        let n = (x[2 * hidden + unit] + sigmoid(sum(0)) * product[2 * hidden + unit]).tanh();
                        (1.0 - sigmoid(sum(1))) * n + sigmoid(sum(1)) * state[at]
                    }
                };
                output[row * hidden + unit] = state[at];
            }
        }
        [output, state]
    }
}

/// Runs `op` again, with output `overwriting` taking the place of its first input, and checks that nothing changes.
fn assert_same_in_place(isa: Isa, op: Op, inputs: &[&Array], overwriting: usize, want: &[Array]) {
    let specs = |arrays: Vec<&Array>| arrays.into_iter().map(|array| array.spec.clone()).collect::<Vec<_>>();
    let kernel = CheckedKernel::new(isa, &op, &specs(inputs.to_vec()), &specs(want.iter().collect())).unwrap();
    let mut outputs: Vec<_> = want.iter().map(|array| Array::poisoned(array.spec.clone())).collect();
    outputs[overwriting].buffer.copy_from_slice(&inputs[0].buffer);
    let mut sources: Vec<_> = inputs.iter().map(|input| InputLocation::Memory(&input.buffer, 0)).collect();
    sources[0] = InputLocation::Output(overwriting);
    let mut targets: Vec<_> = outputs.iter_mut().map(|output| &mut output.buffer as &mut dyn Memory).collect();
    kernel.launch(&sources, &mut targets).unwrap();
    assert!(izip!(&outputs, want).all(|(got, want)| got.raw::<f32>() == want.raw::<f32>()), "{op:?} on {isa}");
}

#[test]
fn every_cell_and_its_gradient_match_the_reference() {
    const STEP: f64 = 1e-8;
    for (variant, (cell, sizes)) in iproduct!([Tanh, Relu, Lstm, Gru], SIZES).enumerate() {
        let case = Case::new(cell, sizes, variant + 3 * (variant / SIZES.len()));
        let (values, shape) = (case.floats.each_ref().map(Array::values), case.floats[0].spec.shape());
        let still = vec![0.0; values[0].len()];
        let want = case.reference(&values, &still);
        let cotangents = [random(&sizes, 5), random(case.floats[3].spec.shape(), 6)];
        let loss = |results: &[Vec<f64>; 2]| izip!(results, &cotangents).map(|(y, g)| dot(y, &g.values())).sum::<f64>();

        // A direction for each of the projected input, the first state and the hidden product, and the derivative along
        // it.
        let directions =
            [random(shape, 7), random(case.floats[3].spec.shape(), 8), random(shape, 9)].map(|x| x.values());
        let derivatives = [0, 1, 2].map(|which| {
            let (mut values, mut nudge) = (values.clone(), still.clone());
            let moved = if which == 2 { &mut nudge } else { &mut values[3 * which] };
            izip!(moved, &directions[which]).for_each(|(x, direction)| *x += STEP * direction);
            (loss(&case.reference(&values, &nudge)) - loss(&want)) / STEP
        });

        for isa in Isa::available() {
            let label = (isa, &case.op, sizes, case.lengths.is_some());
            let kept = run(isa, case.op.clone(), &case.inputs()).unwrap();
            let plain = run(isa, Recurrent { keep: false, ..case.op }, &case.inputs()).unwrap();
            for (got, want) in izip!(&kept, &want).chain(izip!(&plain, &want)) {
                assert_close(&got.values(), want, 5e-6, label);
            }
            assert_same_in_place(isa, case.op.clone().into(), &case.inputs(), 2, &kept);

            let mut inputs = vec![&kept[2], &case.floats[1], &kept[3], &cotangents[0], &cotangents[1]];
            inputs.extend(&case.lengths);
            let op = RecurrentGrad { layer: case.op.clone() };
            let gradients = run(isa, op.clone(), &inputs).unwrap();
            let got = izip!(gradients.iter().cycle(), &directions).map(|(g, direction)| dot(&g.values(), direction));
            assert_close(&got.collect::<Vec<_>>(), &derivatives, 2e-4, label);
            assert_same_in_place(isa, op.into(), &inputs, 0, &gradients);
        }
    }
}

#[test]
fn a_length_out_of_range_is_a_fault() {
    for length in [-1, 4] {
        let lengths = Array::new(DType::I64, Layout::contiguous(&[2]).unwrap(), [3.0, f64::from(length)]);
        let case = Case { lengths: Some(lengths), ..Case::new(Gru, [3, 2, 4], 0) };
        let fault = run(Isa::chosen().unwrap(), case.op.clone(), &case.inputs()).err().unwrap();
        assert_eq!(fault.to_string(), format!("the length {length} is out of range for 3 steps"));
    }
}

use itertools::iproduct;
use sintered_ir::op::{Conv, ConvInputGrad, ConvWeightGrad, Op, Precision};
use sintered_ir::{DType, Layout};

use super::ConvDirection;
use super::geometry::ConvGeometry;
use super::indirect::{IndirectConv, IndirectWeightGradient};
use super::planar::PlanarConv;
use super::winograd::{self, TileKind};
use crate::matmul::tests::exercise;
use crate::product::Product;
use crate::simd::Isa;
use crate::testing::{Array, assert_close, run};

const FORMS: [ConvDirection; 3] = [ConvDirection::Forward, ConvDirection::InputGradient, ConvDirection::WeightGradient];

fn conv(stride: usize, padding: usize, groups: usize) -> Conv {
    let precision = Precision::of(DType::F32);
    Conv { stride: [stride; 2], padding: [[padding; 2]; 2], dilation: [1; 2], groups, precision }
}

/// A convolution with random operands.
struct Case {
    conv: Conv,
    images: Array,
    filters: Array,
    bias: Array,
    gradient: Array,
}

impl Case {
    fn new(conv: Conv, images: [usize; 4], filters: [usize; 4]) -> Option<Self> {
        let result = conv.output_shape(images, filters).ok()?;
        let random = |shape: [usize; 4], order, seed| Array::random(Layout::ordered(&shape, order).unwrap(), seed);
        Some(Self {
            conv,
            images: random(images, &Layout::CHANNELS_LAST, 1),
            filters: random(filters, &Layout::FILTERS_LAST, 2),
            bias: Array::random(Layout::contiguous(&filters[..1]).unwrap(), 3),
            gradient: random(result, &Layout::CHANNELS_LAST, 4),
        })
    }

    fn geometry(&self) -> ConvGeometry {
        ConvGeometry::new(&self.conv, self.images.spec.shape(), self.filters.spec.shape(), self.gradient.spec.shape())
    }

    fn call(&self, direction: ConvDirection) -> (Op, Vec<&Array>) {
        let (conv, size) = (self.conv.clone(), |array: &Array| [2, 3].map(|axis| array.spec.shape()[axis]));
        match direction {
            ConvDirection::Forward => (conv.into(), vec![&self.images, &self.filters, &self.bias]),
            ConvDirection::InputGradient => {
                (ConvInputGrad { conv, size: size(&self.images) }.into(), vec![&self.gradient, &self.filters])
            }
            ConvDirection::WeightGradient => {
                (ConvWeightGrad { conv, size: size(&self.filters) }.into(), vec![&self.gradient, &self.images])
            }
        }
    }

    /// The results of the three directions, as they lie in memory.
    fn reference(&self) -> [Vec<f64>; 3] {
        let memory = |array: &Array| match array.buffer.is_empty() {
            true => vec![],
            false => array.raw::<f32>().iter().map(|&x| f64::from(x)).collect(),
        };
        let [x, w, bias, dy] = [&self.images, &self.filters, &self.bias, &self.gradient].map(memory);
        let (&[n, c, h, width], &[o, per_group, kh, kw], &[_, _, oh, ow]) =
            (self.images.spec.shape(), self.filters.spec.shape(), self.gradient.spec.shape())
        else {
            unreachable!()
        };
        let Conv { stride, padding, dilation, groups, .. } = self.conv;
        let mut y: Vec<f64> = bias.iter().copied().cycle().take(dy.len()).collect();
        let (mut dx, mut dw) = (vec![0.0; x.len()], vec![0.0; w.len()]);
        for (image, oy, ox, ky, kx) in iproduct!(0..n, 0..oh, 0..ow, 0..kh, 0..kw) {
            let iy = (oy * stride[0] + ky * dilation[0]).wrapping_sub(padding[0][0]);
            let ix = (ox * stride[1] + kx * dilation[1]).wrapping_sub(padding[1][0]);
            for channel in (0..c).filter(|_| iy < h && ix < width) {
                let (at, group) = (((image * h + iy) * width + ix) * c + channel, channel / per_group);
                let (pixel, tap) =
                    (((image * oh + oy) * ow + ox) * o, ((ky * kw + kx) * per_group + channel % per_group) * o);
                for out in group * o / groups..(group + 1) * o / groups {
                    y[pixel + out] += x[at] * w[tap + out];
                    dx[at] += dy[pixel + out] * w[tap + out];
                    dw[tap + out] += dy[pixel + out] * x[at];
                }
            }
        }
        [y, dx, dw]
    }

    /// Checks each form that a method serves, to within `tolerance` of the typical result.
    fn check_method(
        &self,
        tolerance: f64,
        method: impl Fn(Isa, ConvDirection, ConvGeometry) -> Option<Box<dyn Product>>,
    ) {
        let g = self.geometry();
        for (direction, want) in FORMS.into_iter().zip(self.reference()).filter(|(_, want)| !want.is_empty()) {
            let finite = want.iter().filter(|x| x.is_finite());
            let typical = (finite.map(|x| x * x).sum::<f64>() / want.len() as f64).sqrt().max(1.0);
            let want: Vec<_> = want.iter().map(|x| x / typical).collect();
            let width =
                if direction == ConvDirection::InputGradient { g.input_channels() } else { g.output_channels() };
            for isa in Isa::available().filter(|&isa| method(isa, direction, g).is_some()) {
                let (case, plan) = ((isa, direction, g), || method(isa, direction, g).unwrap());
                let got = exercise(&plan, &self.call(direction).1, [want.len() / width, width], &case);
                assert_close(&got.iter().map(|&x| f64::from(x) / typical).collect::<Vec<_>>(), &want, tolerance, case);
            }
        }
    }

    fn chosen(&self, isa: Isa, direction: ConvDirection) -> Box<dyn Product> {
        let (op, inputs) = self.call(direction);
        let specs: Vec<_> = inputs.iter().map(|input| input.spec.clone()).collect();
        let plan_product = crate::fused::select_product(isa, &op, &specs).unwrap();
        plan_product(&op.infer(&specs).unwrap()[0])
    }

    /// Checks the method that is chosen for the shapes.
    fn check(&self, tolerance: f64) {
        self.check_method(tolerance, |isa, direction, _| Some(self.chosen(isa, direction)));
    }
}

/// Any stride, padding and dilation.
fn random_conv(rng: &mut fastrand::Rng, groups: usize) -> Conv {
    let mut pair = |least: usize| [0; 2].map(|_| if rng.bool() { least } else { rng.usize(least..4) });
    Conv { stride: pair(1), padding: [pair(0), pair(0)], dilation: pair(1), ..conv(1, 0, groups) }
}

#[test]
fn small_convolutions_with_any_options_match_the_reference() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..500 {
        let groups = [1, 1, 1, 2, 3, 8][rng.usize(..6)];
        let [inputs, outputs] = [0; 2].map(|_| [0, 1, 1, 2, 3, 5, 8, 17, 32][rng.usize(..9)]);
        let images = [rng.usize(0..4), groups * inputs, rng.usize(0..12), rng.usize(1..12)];
        let filters = [groups * outputs, inputs, rng.usize(1..5), rng.usize(1..5)];
        Case::new(random_conv(&mut rng, groups), images, filters).inspect(|case| case.check(3e-6));
    }
}

#[test]
fn convolutions_that_span_blocks_and_threads_match_the_reference() {
    for (conv, images, filters) in [
        (conv(2, 1, 1), [3, 70, 17, 19], [40, 70, 3, 3]),
        (conv(2, 0, 1), [5, 80, 8, 8], [530, 80, 1, 1]),
        (conv(1, 0, 2), [2, 80, 15, 15], [60, 40, 1, 1]),
        (conv(1, 1, 1), [9, 1, 28, 28], [32, 1, 3, 3]),
        (conv(2, 3, 1), [1, 3, 67, 71], [24, 3, 7, 7]),
        (conv(1, 2, 1), [1, 90, 23, 29], [2, 90, 5, 5]),
        (Conv { padding: [[1, 4], [3, 0]], dilation: [3, 2], ..conv(1, 0, 3) }, [2, 27, 13, 14], [33, 9, 2, 3]),
        (conv(1, 1, 16), [2, 64, 13, 14], [64, 4, 3, 3]),
        (Conv { padding: [[0, 0], [2, 1]], ..conv(2, 0, 1) }, [2, 20, 1, 1500], [24, 20, 1, 5]),
    ] {
        Case::new(conv, images, filters).unwrap().check(3e-6);
    }
}

#[test]
fn f64_convolutions_with_any_options_match_the_reference() {
    let mut rng = fastrand::Rng::with_seed(5);
    let mut cases = vec![
        Case::new(conv(1, 1, 1), [1, 260, 3, 4], [131, 260, 2, 2]),
        Case::new(conv(2, 2, 1), [2, 3, 5, 300], [9, 3, 3, 5]),
        Case::new(conv(1, 0, 2), [3, 40, 9, 11], [6, 20, 1, 1]),
    ];
    cases.extend((0..150).map(|_| {
        let groups = [1, 1, 2, 11][rng.usize(..4)];
        let [inputs, outputs] = [0; 2].map(|_| [1, 1, 1, 3, 8, 19][rng.usize(..6)]);
        let images = [rng.usize(1..4), groups * inputs, rng.usize(1..10), rng.usize(1..20)];
        let filters = [groups * outputs, inputs, rng.usize(1..4), rng.usize(1..4)];
        Case::new(random_conv(&mut rng, groups), images, filters)
    }));
    for mut case in cases.into_iter().flatten() {
        let wanted = case.reference();
        case.conv.precision = Precision::of(DType::F64);
        for array in [&mut case.images, &mut case.filters, &mut case.bias, &mut case.gradient] {
            *array = Array::new(DType::F64, array.spec.layout.clone(), array.values());
        }
        for (isa, (direction, want)) in iproduct!(Isa::available(), FORMS.into_iter().zip(&wanted)) {
            let (op, inputs) = case.call(direction);
            assert_close(run(isa, op, &inputs).unwrap()[0].raw(), want, 1e-13, (isa, direction, case.geometry()));
        }
    }
}

#[test]
fn indirect_convolutions_with_any_options_match_the_reference() {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut cases = vec![
        Case::new(conv(1, 1, 1), [1, 530, 5, 6], [9, 530, 2, 2]),
        Case::new(conv(2, 3, 1), [1, 8, 9, 600], [9, 8, 7, 7]),
        Case::new(conv(1, 0, 1), [40, 8, 6, 2], [140, 8, 3, 1]),
        Case::new(conv(50, 0, 1), [2, 8, 9, 60], [8, 8, 2, 2]),
    ];
    cases.extend((0..60).map(|_| {
        let (groups, inputs, outputs) = ([1, 1, 3][rng.usize(..3)], rng.usize(8..70), rng.usize(1..70));
        let images = [rng.usize(1..3), groups * inputs, rng.usize(1..10), rng.usize(1..10)];
        let filters = [groups * outputs, inputs, rng.usize(1..4), rng.usize(1..4)];
        Case::new(random_conv(&mut rng, groups), images, filters)
    }));
    for case in cases.iter().flatten() {
        case.check_method(3e-6, |isa, direction, g| match direction {
            ConvDirection::WeightGradient => Some(Box::new(IndirectWeightGradient::new(isa, g))),
            _ => Some(Box::new(IndirectConv::new(isa, direction, g))),
        });
    }
}

impl Case {
    fn check_planar(&self) {
        self.check_method(3e-6, |isa, direction, g| Some(Box::new(PlanarConv::new(isa, direction, g)?)));
    }
}

#[test]
fn planes_match_the_reference_with_any_options() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let groups = [1, 1, 2, 3, 19][rng.usize(..5)];
        let [inputs, outputs] = [0; 2].map(|_| [1, 1, 2, 3, 4, 5, 6, 19][rng.usize(..8)]);
        let images = [rng.usize(1..4), groups * inputs, rng.usize(1..14), rng.usize(1..14)];
        let filters = [groups * outputs, inputs, rng.usize(1..5), rng.usize(1..5)];
        Case::new(random_conv(&mut rng, groups), images, filters).inspect(|case| case.check_planar());
    }
}

#[test]
fn planes_match_the_reference_across_bands_and_blocks_of_terms() {
    for (conv, images, filters) in [
        (conv(1, 1, 1), [2, 3, 45, 151], [2, 3, 3, 3]),
        (conv(2, 3, 2), [1, 4, 67, 71], [6, 2, 7, 7]),
        (conv(1, 2, 1), [1, 37, 13, 19], [7, 37, 5, 5]),
        (conv(1, 1, 9), [23, 36, 5, 4], [36, 4, 3, 3]),
        (Conv { padding: [[0, 0], [2, 1]], ..conv(3, 0, 1) }, [2, 1, 1, 5000], [3, 1, 1, 5]),
    ] {
        Case::new(conv, images, filters).unwrap().check_planar();
    }
}

#[test]
fn depthwise_convolutions_with_any_options_match_the_reference() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let channels = [2, 7, 16, 43, 200][rng.usize(..5)];
        let images = [rng.usize(0..3), channels, rng.usize(0..9), rng.usize(1..40)];
        let filters = [channels, 1, rng.usize(1..6), rng.usize(1..6)];
        Case::new(random_conv(&mut rng, channels), images, filters).inspect(|case| case.check(3e-6));
    }
}

impl Case {
    fn check_winograd(&self) {
        for (choice, tolerance) in [(1, 3e-6), (0, 1e-5)] {
            let tile =
                |direction, g: &ConvGeometry| winograd::candidates(direction, g).iter().copied().nth_back(choice);
            self.check_method(tolerance, |isa, direction, g| {
                Some(winograd::prepare(isa, direction, tile(direction, &g)?, &g))
            });
        }
    }
}

#[test]
fn winograd_matches_the_reference_with_any_padding_and_size() {
    let mut rng = fastrand::Rng::with_seed(2);
    for stride in [1, 2].repeat(25) {
        let mut pair = || [if rng.bool() { 1 } else { rng.usize(..4) }, rng.usize(..4)];
        let conv = Conv { padding: [pair(), pair()], ..conv(stride, 0, 1) };
        let (inputs, outputs) = (rng.usize(16..40), rng.usize(16..40));
        let images = [rng.usize(1..4), inputs, rng.usize(1..12 * stride), rng.usize(1..12 * stride)];
        Case::new(conv, images, [outputs, inputs, 3, 3]).inspect(|case| case.check_winograd());
    }
}

#[test]
fn winograd_matches_the_reference_across_blocks_of_tiles_and_channels() {
    for [stride, batch, inputs, outputs, height, width] in [
        [1, 3, 16, 32, 45, 39],
        [1, 1, 16, 16, 5, 131],
        [1, 2, 131, 135, 4, 7],
        [1, 2, 64, 133, 17, 19],
        [1, 2, 140, 17, 14, 22],
        [2, 3, 16, 32, 45, 39],
        [2, 2, 131, 135, 7, 9],
    ] {
        Case::new(conv(stride, 1, 1), [batch, inputs, height, width], [outputs, inputs, 3, 3])
            .unwrap()
            .check_winograd();
    }
}

#[test]
fn winograd_is_chosen_only_where_it_saves_time() {
    let chosen = |batch, channels, side| {
        let (images, filters) = ([batch, channels, side, side], [channels, channels, 3, 3]);
        let g = ConvGeometry::new(&conv(1, 1, 1), &images, &filters, &images);
        winograd::choose(Isa::available().next().unwrap(), ConvDirection::Forward, &g)
    };
    assert_eq!([chosen(32, 64, 32), chosen(32, 512, 4)], [Some(TileKind::Four); 2]);
    assert_eq!(chosen(32, 512, 2), Some(TileKind::Two));
    assert_eq!([chosen(32, 3, 32), chosen(1, 512, 4)], [None; 2]);
    Case::new(conv(1, 1, 1), [2, 32, 14, 14], [64, 32, 3, 3]).unwrap().check(1e-5);
}

#[test]
fn a_nan_or_an_infinity_reaches_only_the_results_that_use_it() {
    for (special, poisoned, stride) in iproduct!([f32::NAN, f32::INFINITY], 0..2, 1..=2) {
        let mut case = Case::new(conv(stride, stride - 1, 1), [2, 16, 9, 10], [17, 16, 3, 3]).unwrap();
        let array = if poisoned == 0 { &mut case.images } else { &mut case.gradient };
        bytemuck::cast_slice_mut(&mut array.buffer)[16 * 34 + 3] = special;
        case.check_method(3e-6, |isa, direction, g| Some(super::direct(isa, direction, g)));
        case.check_winograd();
    }
    for (special, poisoned) in iproduct!([f32::NAN, f32::INFINITY], 0..2) {
        let mut grouped = Case::new(conv(1, 0, 4), [1, 8, 6, 6], [8, 2, 3, 3]).unwrap();
        let array = if poisoned == 0 { &mut grouped.images } else { &mut grouped.gradient };
        bytemuck::cast_slice_mut(&mut array.buffer)[8 * 6] = special;
        grouped.check_planar();
    }
}

#[test]
fn an_outlier_moves_only_the_results_that_use_it() {
    let set = |array: &mut Array, at: usize, value: f32| bytemuck::cast_slice_mut(&mut array.buffer)[at] = value;
    for (operand, stride, [inputs, outputs]) in iproduct!(0..3, 1..=2, [[16, 17], [140, 133]]) {
        let with = |value: f32| {
            let mut case = Case::new(conv(stride, 1, 1), [2, inputs, 9, 10], [outputs, inputs, 3, 3]).unwrap();
            // Zeros, as after a ReLU, hide the outlier from some of the results around it.
            for array in [&mut case.images, &mut case.gradient] {
                bytemuck::cast_slice_mut(&mut array.buffer).iter_mut().for_each(|x: &mut f32| *x = x.max(0.0));
            }
            match operand {
                0 => set(&mut case.images, inputs * 35 + 3, value),
                1 => set(&mut case.gradient, outputs * 12 + 16, value),
                _ => set(&mut case.filters, outputs * 5 + 2, value),
            }
            case
        };
        let (plain, probed) = (with(0.0).reference(), with(1.0).reference());
        for (outlier, (index, direction)) in iproduct!([-9999.0, 1e7, 1e30], FORMS.into_iter().enumerate()) {
            let (case, plain) = (with(outlier), &plain[index]);
            let (g, typical) =
                (case.geometry(), (plain.iter().map(|x| x * x).sum::<f64>() / plain.len() as f64).sqrt());
            let width = if direction == ConvDirection::InputGradient { inputs } else { outputs };
            for (isa, &tile) in iproduct!(Isa::available(), winograd::candidates(direction, &g)) {
                let label = (isa, direction, tile, operand, outlier, inputs);
                let plan = || winograd::prepare(isa, direction, tile, &g);
                let got = exercise(&plan, &case.call(direction).1, [plain.len() / width, width], &label);
                let unaffected = (0..plain.len()).filter(|&at| plain[at] == probed[index][at]);
                let moved = unaffected.map(|at| (f64::from(got[at]) - plain[at]).abs()).fold(0.0, f64::max);
                assert!(moved < 2e-4 * typical, "{label:?}: a result of about {typical} moved by {moved}");
            }
        }
    }
}

#[test]
fn the_forms_do_not_share_packed_filters() {
    for (isa, (side, stride)) in iproduct!(Isa::available(), [(1, 1), (3, 1), (3, 2)]) {
        let case = Case::new(conv(stride, side / 2, 1), [1, 128, 16, 16], [128, 128, side, side]).unwrap();
        let [forward, backward] = [ConvDirection::Forward, ConvDirection::InputGradient]
            .map(|direction| case.chosen(isa, direction).packing());
        assert!(forward.is_some() && backward.is_some() && forward != backward, "{isa} {side} {stride}");
    }
}

#[test]
fn empty_results_are_accepted() {
    let case = Case::new(conv(1, 1, 1), [0, 0, 4, 4], [2, 0, 3, 3]).unwrap();
    for (isa, direction) in iproduct!(Isa::available(), FORMS) {
        let (op, inputs) = case.call(direction);
        assert_eq!(run(isa, op, &inputs).unwrap()[0].spec.numel(), 0);
    }
}

//! Runs an op on the device and on the CPU, through the same checks as any other call.

use std::sync::Arc;

use sintered_cpu::Cpu;
use sintered_ir::backend::{Backend, InputLocation, Memory};
use sintered_ir::op::Op;
use sintered_ir::{DType, Fault, Layout, Number, Spec};

use crate::Cuda;

/// A tensor's bytes on the host.
#[derive(Clone)]
pub struct Sample {
    pub spec: Spec,
    pub bytes: Vec<u8>,
    /// Elements by which it is set off from the aligned start of its memory.
    pub offset: usize,
}

impl Sample {
    /// From values in logical order. The gaps of the layout read as NaN or -1.
    pub fn new(dtype: DType, layout: Layout, values: impl IntoIterator<Item = f64>) -> Self {
        let spec = Spec::new(dtype, layout);
        let mut bytes = vec![0xFF; spec.bytes()];
        spec.offsets().zip(values).for_each(|(at, x)| Number::F64(x).write(dtype, &mut bytes[at * dtype.size()..]));
        Self { spec, bytes, offset: 0 }
    }

    /// Seeded values: floats between -1 and 1, integers from -9 to 9, or either truth.
    pub fn random(dtype: DType, layout: Layout, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let draw = || match dtype {
            DType::Bool => rng.bool().into(),
            _ if dtype.is_float() => rng.f64() * 2.0 - 1.0,
            _ => rng.i32(-9..=9).into(),
        };
        Self::new(dtype, layout, std::iter::repeat_with(draw))
    }

    /// The same, at an address that is not aligned.
    #[must_use]
    pub fn unaligned(self) -> Self {
        Self { offset: 1, ..self }
    }

    /// The elements in logical order.
    pub fn values(&self) -> Vec<f64> {
        let dtype = self.spec.dtype;
        self.spec.offsets().map(|at| Number::read(dtype, &self.bytes[at * dtype.size()..]).to_f64()).collect()
    }
}

pub fn contiguous(shape: &[usize]) -> Layout {
    Layout::contiguous(shape).unwrap()
}

pub fn device() -> Cuda {
    Cuda::open(0).unwrap()
}

/// Runs `op` into outputs of the inferred layouts, which start as NaN or -1.
pub fn run(backend: &dyn Backend, op: &Op, inputs: &[&Sample]) -> Result<Vec<Sample>, Fault> {
    let specs: Vec<Spec> = inputs.iter().map(|input| input.spec.clone()).collect();
    let inferred = op.infer(&specs)?;
    assert!(backend.supports(op, &specs, &inferred).is_ok(), "no kernel for {op:?} on {specs:?}");
    let start = |input: &Sample| input.offset * input.spec.dtype.size();
    let upload = |bytes: &[u8]| backend.upload(bytes).unwrap();
    let read: Vec<_> = inputs.iter().map(|x| upload(&[vec![0xFF; start(x)], x.bytes.clone()].concat())).collect();
    let mut written: Vec<Arc<dyn Memory>> = inferred.iter().map(|spec| upload(&vec![0xFF; spec.bytes()])).collect();
    let sources: Vec<_> =
        read.iter().zip(inputs).map(|(memory, x)| InputLocation::Memory(&**memory, start(x))).collect();
    let mut targets: Vec<&mut dyn Memory> =
        written.iter_mut().map(|memory| Arc::get_mut(memory).unwrap() as _).collect();
    backend.prepare(op, &specs, &inferred)?.launch(&sources, &mut targets)?;
    let download = |(memory, spec): (&Arc<dyn Memory>, Spec)| {
        let mut bytes = vec![0; spec.bytes()];
        backend.download(&**memory, 0, &mut bytes).map(|()| Sample { spec, bytes, offset: 0 })
    };
    written.iter().zip(inferred).map(download).collect()
}

/// Asserts that the device has a kernel for `op`, and that it gives the CPU kernel's error or, within
/// `tolerance · (1 + |x|)`, each of its elements `x`.
#[track_caller]
pub fn agree(op: impl Into<Op>, inputs: &[&Sample], tolerance: f64) {
    let op = op.into();
    let case = format!("{op:?} on {:?}", inputs.iter().map(|x| (x.spec.to_string(), x.offset)).collect::<Vec<_>>());
    match (run(&device(), &op, inputs), run(&Cpu, &op, inputs)) {
        (Ok(got), Ok(want)) => {
            for (output, (got, want)) in got.iter().zip(&want).enumerate() {
                assert_near(&got.values(), &want.values(), tolerance, &format!("output {output} of {case}"));
            }
        }
        (got, want) => assert_eq!(got.err().map(|it| it.to_string()), want.err().map(|it| it.to_string()), "{case}"),
    }
}

#[track_caller]
pub fn assert_near(got: &[f64], want: &[f64], tolerance: f64, case: &str) {
    assert_eq!(got.len(), want.len(), "{case}");
    let near = |(a, b): (&f64, &f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= tolerance * (1.0 + b.abs()))
    };
    if let Some(at) = got.iter().zip(want).position(|pair| !near(pair)) {
        panic!("{case}: element {at} is {}, not {}", got[at], want[at]);
    }
}

//! The result of a scatter: it starts as a copy of `x`, in a wider dtype if its own would round the totals too often.

use sintered_ir::backend::NoKernel;
use sintered_ir::expr::Expr;
use sintered_ir::op::{Combine, Map};
use sintered_ir::{DType, Fault, Spec};

use super::bounds::IndexBounds;
use super::combiner::Combiner;
use crate::kernel::{Input, Inputs, Kernel, OTHER_DTYPE, Outputs};
use crate::map;
use crate::scratch::Workspace;
use crate::simd::Isa;

/// If one place may get more values than this, sums are kept in `f64`: a running `f32` sum drifts, then stalls.
const LONG_SUM: usize = 1 << 18;

pub(super) struct Destination {
    bounds: IndexBounds,
    usual: Totals,
    /// For sums with more than [`LONG_SUM`] values along the axis.
    long: Option<Totals>,
    /// Whether the index is the same all along the axis.
    is_one_sum: bool,
}

/// Where the values are combined.
struct Totals {
    combiner: Combiner,
    /// Copies `x` there.
    start: Box<dyn Kernel>,
    /// Unless that is the result itself: its bytes, and the kernel that rounds it to the result.
    finish: Option<(usize, Box<dyn Kernel>)>,
}

impl Totals {
    fn new(isa: Isa, combiner: Combiner, dtype: DType, x: &Spec) -> Self {
        let (out, totals) = (Spec::new(x.dtype, x.packed()), Spec::new(dtype, x.packed()));
        let convert = |from: &Spec, to: &Spec| {
            let map = Map { domain: Some(to.layout.clone()), ..Map::new(Expr::convert(from.dtype, to.dtype)) };
            map::prepare(isa, &map, std::slice::from_ref(from), std::slice::from_ref(to))
        };
        let finish = (dtype != x.dtype).then(|| (totals.bytes(), convert(&totals, &out)));
        Self { combiner, start: convert(x, &totals), finish }
    }
}

/// Combines all the values into the totals at an address. These are laid out as the result is.
type CombineAll<'a> = &'a dyn Fn(&Combiner, *mut u8) -> Result<(), Fault>;

impl Destination {
    pub fn check(isa: Isa, combine: Combine, x: &Spec) -> Result<(), NoKernel> {
        Combiner::new(isa, combine, x.dtype).map(drop).ok_or(OTHER_DTYPE)
    }

    /// For a scatter that has passed [`Destination::check`].
    pub fn new(isa: Isa, combine: Combine, axis: usize, x: &Spec, index: &Spec) -> Self {
        let (combiner, dtype) = Combiner::new(isa, combine, x.dtype).expect("the dtype has been checked");
        let may_be_long = combine == Combine::Add && index.shape()[axis] > LONG_SUM;
        let long = Combiner::add_to_f64(isa, x.dtype).filter(|_| may_be_long);
        Self {
            bounds: IndexBounds::new(isa, index, x.shape()[axis]),
            usual: Totals::new(isa, combiner, dtype, x),
            long: long.map(|combiner| Totals::new(isa, combiner, DType::F64, x)),
            is_one_sum: index.strides()[axis] == 0,
        }
    }

    /// Writes nothing, and does not call `combine_all`, unless every index is in range.
    pub fn run(&self, x: Input<'_>, index: &[i64], out: &mut [u8], combine_all: CombineAll<'_>) -> Result<(), Fault> {
        self.bounds.check(index)?;
        let long = self.long.as_ref().filter(|_| self.is_one_sum || self.bounds.most_repeats(index) > LONG_SUM);
        let Totals { combiner, start, finish } = long.unwrap_or(&self.usual);
        let convert = |kernel: &dyn Kernel, from: &[u8], to: &mut [u8]| {
            kernel.run(Inputs(&[Input::Bytes(from)]), Outputs(&mut [to]))
        };
        let Some((bytes, finish)) = finish else {
            x.unless_overwritten().map_or(Ok(()), |x| convert(&**start, x, out))?;
            return combine_all(combiner, out.as_mut_ptr());
        };
        let mut totals = Workspace::new::<u8>(*bytes)?;
        convert(&**start, x.unless_overwritten().unwrap_or(out), totals.slice())?;
        combine_all(combiner, totals.slice::<u8>().as_mut_ptr())?;
        convert(&**finish, totals.get(), out)
    }
}

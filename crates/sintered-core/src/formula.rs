//! [`Formula`]: an elementwise function that is written as scalar arithmetic, and runs as one kernel.
//!
//! The closure is run once for each combination of dtypes, on symbolic terms, which gives an expression. Applying the
//! formula applies the `Map` primitive with that expression.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use parking_lot::RwLock;
use sintered_ir::expr::{self, Expr, Term, TermType};
use sintered_ir::op::{Fold, Map, Reduction};
use sintered_ir::{AxisSet, DType, Dims, broadcast_shapes};
use smallvec::SmallVec;

use crate::dispatch::{Outputs, try_apply, try_apply_reusing};
use crate::error::{InOp, OrPanic, require};
use crate::state::{self, State};
use crate::tensor::Argument;
use crate::{Operand, Result, Tensor};

type FormulaBody = dyn for<'a> Fn(&[Term<'a>]) -> Vec<Term<'a>> + Send + Sync;
type Operands<'a> = SmallVec<[Cow<'a, Tensor>; 8]>;
type TermTypes = SmallVec<[TermType; 12]>;

/// An elementwise function of some tensors.
///
/// However long it is, it runs as one kernel, eagerly too, and its derivative is found symbolically. Activations,
/// losses and optimisers are all written this way. Build a formula once and keep it: it remembers its expression
/// for each combination of dtypes.
///
/// Operands broadcast. Rust numbers, [`Hyper`](crate::Hyper)s, and `f64` or `i64` tensors of rank 0 are plain numbers:
/// arithmetic among them is done once, at full width, and the result takes the dtype of the tensor that it meets.
///
/// ```
/// # use sintered::{Formula, prelude::*};
/// let softsign = Formula::new("softsign", |[x]| [x / (1.0 + x.abs())]);
/// assert_eq!(softsign.apply(&[&Tensor::new([3.0f32, -1.0])]).to_vec::<f32>(), [0.75, -0.5]);
///
/// let descend = Formula::new("descend", |[w, g, rate]| [w - rate * g]);
/// let w = Param::new(Tensor::ones([2]));
/// descend.update(&[&w], &[&Tensor::new([2.0f32, 4.0]), &0.25]);
/// assert_eq!(w.tensor().to_vec::<f32>(), [0.5, 0.0]);
/// ```
pub struct Formula {
    name: String,
    arity: Option<usize>,
    body: Box<FormulaBody>,
    expressions: RwLock<Vec<CachedExpr>>,
}

/// The expression that the body gave for one way of calling the formula.
struct CachedExpr {
    types: TermTypes,
    /// How many of the inputs, from the first, are state that the results replace.
    states: usize,
    /// Whether there is one more input, the update condition, which chooses between each result and the old state.
    conditional: bool,
    expr: Expr,
}

/// A [`Formula`] that is built on first use and kept. The body gives a term or, after `=>`, an array of them.
#[doc(hidden)]
#[macro_export]
macro_rules! __formula {
    ($name:expr, |$($term:ident),*| => $results:expr) => {{
        static FORMULA: std::sync::LazyLock<$crate::api::Formula> =
            std::sync::LazyLock::new(|| $crate::api::Formula::from_fn($name, |[$($term),*]| $results));
        $crate::api::Formula::force(&FORMULA)
    }};
    ($name:expr, |$($term:ident),*| $result:expr) => {
        $crate::__formula!($name, |$($term),*| => [$result])
    };
}

pub(crate) use __formula as formula;

impl Formula {
    /// A formula of `N` operands with `M` results, at most 64 of each. Errors show `name`.
    pub fn new<const N: usize, const M: usize>(
        name: impl Into<String>,
        body: impl for<'a> Fn([Term<'a>; N]) -> [Term<'a>; M] + Send + Sync + 'static,
    ) -> Self {
        let body: Box<FormulaBody> =
            Box::new(move |terms| body(*terms.first_chunk().expect("the number of operands was checked")).to_vec());
        Self::from_body(name.into(), Some(N), body)
    }

    /// As [`new`](Self::new), for a function pointer. It is compiled once for each arity, and not once for each
    /// closure, which shortens the build.
    #[inline(never)]
    #[doc(hidden)]
    pub fn from_fn<const N: usize, const M: usize>(
        name: &str,
        body: for<'a> fn([Term<'a>; N]) -> [Term<'a>; M],
    ) -> Self {
        Self::new(name, body)
    }

    /// Builds the formula if this is its first use. One copy of that check serves every formula.
    #[inline(never)]
    #[doc(hidden)]
    pub fn force(formula: &LazyLock<Self>) -> &Self {
        formula
    }

    /// As [`new`](Self::new), where the number of operands or results depends on options.
    pub fn variadic(
        name: impl Into<String>,
        body: impl for<'a> Fn(&[Term<'a>]) -> Vec<Term<'a>> + Send + Sync + 'static,
    ) -> Self {
        Self::from_body(name.into(), None, Box::new(body))
    }

    fn from_body(name: String, arity: Option<usize>, body: Box<FormulaBody>) -> Self {
        Self { name, arity, body, expressions: RwLock::default() }
    }

    /// The first result, at each position of the operands.
    #[track_caller]
    pub fn apply(&self, operands: &[&dyn Operand]) -> Tensor {
        self.try_apply_all(operands).or_panic().swap_remove(0)
    }

    /// Every result.
    #[track_caller]
    pub fn apply_all(&self, operands: &[&dyn Operand]) -> Vec<Tensor> {
        self.try_apply_all(operands).or_panic().into_vec()
    }

    /// Replaces each of `states` by the matching result, in place when nobody else holds the old value.
    ///
    /// The formula's operands are the states and then `operands`. The states must share one shape. Nothing is recorded
    /// for a backward pass.
    #[track_caller]
    pub fn update(&self, states: &[&dyn State], operands: &[&dyn Operand]) {
        let operands = operands.iter().map(|operand| operand.argument().into_tensor().into_owned().into_detached());
        let condition = state::update_condition();
        let conditional = condition.is_some();
        let mut operands: SmallVec<[Tensor; 12]> = operands.collect();
        operands.extend(condition);
        let mut change = |values: &mut state::StateValues| {
            let count = values.len();
            let domain = values[0].spec().layout.clone();
            let uneven = values.iter().find(|value| value.shape() != domain.shape()).map(Tensor::shape);
            require!(uneven.is_none(), &self.name, "states of shapes {:?} and {uneven:?} differ", domain.shape());
            values.append(&mut operands);
            let expr = self.expr(&values.iter().map(term_type).collect::<TermTypes>(), count, conditional)?;
            try_apply_reusing(&self.name, Map { domain: Some(domain), ..Map::new(expr) }, values)
        };
        let mut update = || state::update(&self.name, states, &mut change);
        // The expression applies the condition itself, so that the update stays one kernel.
        if conditional { state::without_update_condition(update) } else { update() }.or_panic();
    }

    #[doc(hidden)]
    pub fn try_apply_all(&self, operands: &[&dyn Operand]) -> Result<Outputs> {
        self.try_fold(operands, &[])
    }

    /// As [`Formula::try_apply_all`], but each result that has an entry in `folds` is also reduced, in the same kernel.
    /// Only sums and means can be differentiated.
    #[doc(hidden)]
    pub fn try_fold(&self, operands: &[&dyn Operand], folds: &[Option<Fold>]) -> Result<Outputs> {
        let operands: Operands = operands.iter().map(|operand| operand.argument().into_tensor()).collect();
        self.run(&operands, &operands.iter().map(|operand| term_type(operand)).collect::<TermTypes>(), folds)
    }

    /// The first result, for a built-in op. Unlike [`Formula::apply`], it treats a tensor of rank 0 as a tensor, so
    /// only Rust numbers and `Hyper`s take another operand's dtype.
    pub(crate) fn try_op<const N: usize>(&self, mut arguments: [Argument<'_>; N]) -> Result<Tensor> {
        make_whole_numbers_integers(&mut arguments);
        let scalars = arguments.each_ref().map(Argument::is_scalar);
        let operands = arguments.map(Argument::into_tensor);
        let types: [_; N] = std::array::from_fn(|i| TermType { dtype: operands[i].dtype(), scalar: scalars[i] });
        Ok(self.run(&operands, &types, &[])?.swap_remove(0))
    }

    /// The sum or mean of the first result over every position, with rank 0. The operands' dtypes must be equal.
    #[doc(hidden)]
    pub fn try_total(&self, operands: &[&Tensor], reduction: Reduction) -> Result<Tensor> {
        let shape = operands.iter().try_fold(Dims::new(), |shape, x| broadcast_shapes(&shape, x.shape()));
        let fold = Fold { reduction, axes: AxisSet::all(shape.in_op(&self.name)?.len()) };
        let types: TermTypes = operands.iter().map(|x| TermType { dtype: x.dtype(), scalar: false }).collect();
        let operands: Operands = operands.iter().map(|&x| Cow::Borrowed(x)).collect();
        self.run(&operands, &types, &[Some(fold)])?[0].try_reshape(())
    }

    fn run(&self, operands: &[Cow<'_, Tensor>], types: &[TermType], folds: &[Option<Fold>]) -> Result<Outputs> {
        let mut map = Map::new(self.expr(types, 0, false)?);
        map.folds.iter_mut().zip(folds).for_each(|(slot, fold)| *slot = *fold);
        try_apply(&self.name, map, &operands.iter().map(|operand| &**operand).collect::<SmallVec<[_; 8]>>())
    }

    /// The expression for operands of these types, which is built on first use. The arguments are as in [`CachedExpr`].
    pub(crate) fn expr(&self, types: &[TermType], states: usize, conditional: bool) -> Result<Expr> {
        let same =
            |known: &&CachedExpr| *known.types == *types && (known.states, known.conditional) == (states, conditional);
        if let Some(known) = self.expressions.read().iter().find(same) {
            return Ok(known.expr.clone());
        }
        let (name, count) = (self.name.as_str(), types.len() - usize::from(conditional));
        require!(
            self.arity.is_none_or(|n| n == count),
            name,
            "takes {} operands, not {count}",
            self.arity.unwrap_or(0)
        );
        let expr = expr::write(types, |terms| {
            let mut results = (self.body)(&terms[..count]);
            for (result, &state) in results.iter_mut().zip(&terms[..states]) {
                let new = result.cast(state.dtype());
                *result = terms.get(count).map_or(new, |condition| condition.select(new, state));
            }
            results
        });
        let expr = expr.in_op(name)?;
        let (results, limit) = (expr.outputs().len(), Expr::MAX_DIFFERENTIABLE);
        require!(states == 0 || results == states, name, "has {results} results for {states} states");
        require!(
            results > 0 && results.max(count) <= limit,
            name,
            "needs 1 to {limit} results and at most {limit} operands"
        );
        self.expressions.write().push(CachedExpr { types: types.into(), states, conditional, expr: expr.clone() });
        Ok(expr)
    }
}

/// In integer arithmetic, a whole number such as `2.0` counts as an integer.
fn make_whole_numbers_integers(arguments: &mut [Argument<'_>]) {
    let has_tensor = |is_kind: fn(DType) -> bool| {
        arguments.iter().any(|argument| matches!(argument, Argument::Tensor(x) if is_kind(x.dtype())))
    };
    if has_tensor(DType::is_float) || !has_tensor(DType::is_integer) {
        return;
    }
    for argument in arguments {
        if let Argument::Number(number) = argument
            && number.to_f64().fract() == 0.0
        {
            *number = number.cast(DType::I64);
        }
    }
}
/// An `f64` or `i64` tensor of rank 0 counts as a plain number, which adapts to the dtype of the other operands.
pub(crate) fn term_type(x: &Tensor) -> TermType {
    TermType { dtype: x.dtype(), scalar: x.rank() == 0 && matches!(x.dtype(), DType::F64 | DType::I64) }
}

impl fmt::Debug for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Formula({:?})", self.name)
    }
}

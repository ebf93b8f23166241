//! Whether a result matches the recorded one.

use std::fmt::Debug;

use anyhow::{Context, Result, bail, ensure};
use sintered::prelude::*;

use crate::case::{Array, Case, Data};

/// Checks the outputs of a case, followed by its gradients.
pub fn results(case: &Case, got: &[Tensor]) -> Result<()> {
    let outputs = case.out.iter().map(|array| ("output".to_owned(), array));
    let gradients = case
        .grads
        .iter()
        .flat_map(|(name, value)| value.arrays().into_iter().map(move |array| (format!("gradient of {name}"), array)));
    let want: Vec<_> = outputs.chain(gradients).collect();
    ensure!(got.len() == want.len(), "got {} results, not {}", got.len(), want.len());
    for (index, (got, (role, want))) in got.iter().zip(want).enumerate() {
        tensor(case, got, want).with_context(|| format!("result {index} ({role})"))?;
    }
    Ok(())
}

fn tensor(case: &Case, got: &Tensor, want: &Array) -> Result<()> {
    let dtype = match want.data {
        Data::F32(_) => DType::F32,
        Data::I64(_) => DType::I64,
        Data::Bool(_) => DType::Bool,
    };
    ensure!(got.dtype() == dtype, "the dtype is {}, not {dtype}", got.dtype());
    ensure!(got.shape() == want.shape, "the shape is {:?}, not {:?}", got.shape(), want.shape);
    match &want.data {
        Data::F32(want) => {
            let want: Vec<_> = want.iter().map(|x| x.get() as f32).collect();
            elements(&got.try_to_vec::<f32>()?, &want, |&got, &want| is_close(case, got.into(), want.into()))
        }
        Data::I64(want) => elements(&got.try_to_vec()?, want, i64::eq),
        Data::Bool(want) => elements(&got.try_to_vec()?, want, bool::eq),
    }
}

fn is_close(case: &Case, got: f64, want: f64) -> bool {
    got == want
        || (got.is_nan() && want.is_nan())
        || (want.is_finite() && (got - want).abs() <= case.atol + case.rtol * want.abs())
}

fn elements<T: Debug>(got: &[T], want: &[T], matches: impl Fn(&T, &T) -> bool) -> Result<()> {
    ensure!(got.len() == want.len(), "the case records {} elements, not {}", want.len(), got.len());
    match got.iter().zip(want).position(|(got, want)| !matches(got, want)) {
        Some(index) => bail!("element {index} is {:?}, not {:?}", got[index], want[index]),
        None => Ok(()),
    }
}

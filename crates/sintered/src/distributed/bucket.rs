//! One bucket's buffer, and the ops that send it round.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use sintered_core::internal::{Outputs, try_apply};
use sintered_ir::Fault;
use sintered_ir::op::{Carrier, Collective, Dispatch, Exchange, Phase};

use super::link::Pending;
use super::{Link, Terms};
use crate::{DType, Result, Tensor};

/// A bucket's buffer between steps. Every plan that sends the bucket borrows it.
pub(super) type Spare = Arc<Mutex<Option<Terms>>>;

struct Trip {
    link: Link,
    tag: u64,
    dtype: DType,
    len: usize,
    spare: Spare,
    carrier: Option<Carrier>,
    under_way: Mutex<Option<Pending<Terms>>>,
    carried: Mutex<Option<Pending<Box<dyn Any + Send>>>>,
}

fn arrival<T>(under_way: &Mutex<Option<Pending<T>>>) -> Result<T, Fault> {
    let pending = under_way.lock().take().ok_or_else(|| "a rank can run only one step at a time".to_owned());
    pending.and_then(Pending::wait).map_err(|refusal| Fault::Other(refusal.into()))
}

impl Exchange for Trip {
    fn start(&self, fill: &mut dyn FnMut(&mut [u8]) -> Result<(), Fault>) -> Result<(), Fault> {
        let fits = |terms: &Terms| terms.dtype() == self.dtype && terms.bytes().len() == self.len * self.dtype.size();
        let mut terms = self.spare.lock().take().filter(fits).unwrap_or_else(|| Terms::zeros(self.dtype, self.len));
        fill(terms.bytes_mut())?;
        *self.under_way.lock() = Some(self.link.start_sum(self.tag, terms));
        Ok(())
    }

    fn wait(&self, read: &mut dyn FnMut(&[u8]) -> Result<(), Fault>) -> Result<(), Fault> {
        let sums = arrival(&self.under_way)?;
        read(sums.bytes())?;
        *self.spare.lock() = Some(sums);
        Ok(())
    }

    fn carrier(&self) -> Option<Carrier> {
        self.carrier.clone()
    }

    fn start_carried(&self, dispatch: Dispatch) {
        *self.carried.lock() = Some(self.link.start_carried(self.tag, dispatch));
    }

    fn wait_carried(&self) -> Result<Box<dyn Any + Send>, Fault> {
        arrival(&self.carried)
    }

    fn abandon(&self, cause: &str) {
        self.link.abandon(cause);
    }
}

/// A sum that has been started.
pub(super) struct Started {
    op: Collective,
    token: Tensor,
}

impl Started {
    /// Starts summing vectors of one dtype, after the bucket `before`.
    pub fn new(
        link: &Link,
        carrier: Option<&Carrier>,
        tag: u64,
        spare: &Spare,
        parts: &[Tensor],
        before: Option<&Self>,
    ) -> Result<Self> {
        let (dtype, len) = (parts[0].dtype(), parts.iter().map(Tensor::numel).sum());
        let (link, carrier, spare) = (link.clone(), carrier.cloned(), spare.clone());
        let trip =
            Trip { link, tag, dtype, len, spare, carrier, under_way: Mutex::new(None), carried: Mutex::new(None) };
        let specs = parts.iter().map(|part| part.spec().clone()).collect();
        let op = Collective { exchange: Arc::new(trip), parts: specs, phase: Phase::Start };
        let inputs: Vec<_> = parts.iter().chain(before.map(|before| &before.token)).collect();
        Ok(Self { token: try_apply("average_gradients", op.clone(), &inputs)?.swap_remove(0), op })
    }

    /// The sums. The wait comes after the start of the bucket `last`.
    pub fn wait(&self, last: &Self) -> Result<Outputs> {
        try_apply("average_gradients", Collective { phase: Phase::Wait, ..self.op.clone() }, &[&last.token])
    }
}

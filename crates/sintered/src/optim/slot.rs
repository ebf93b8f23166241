//! What is kept for one parameter between steps: a count, and tensors of the parameter's shape. Those are at least
//! `f32`, and a narrower parameter is updated through a master weight.

use sintered_core::internal::{
    MasterWeight, OrPanic, SparseGrad, formula, trace, update_condition, widened, without_update_condition,
};
use smallvec::SmallVec;

use crate::module::{Copier, Visitor};
use crate::{Buffer, DType, Device, Formula, Hyper, Operand, Param, State, Stateful, Tensor};

#[derive(Debug)]
pub(super) struct Slot {
    pub name: String,
    pub param: Param,
    pub master: MasterWeight,
    pub step: Buffer,
    pub state: Vec<(&'static str, Buffer)>,
}

impl Slot {
    /// Counts a step and gives its number, which starts at 1.
    #[track_caller]
    pub fn count(&self) -> Tensor {
        self.follow();
        formula!("count_step", |step| step + 1.0).update(&[&self.step], &[]);
        self.step.tensor()
    }

    /// Has `change` update the parameter, or the master weight that stands for it.
    #[track_caller]
    pub fn update(&self, change: impl FnOnce(&dyn State)) {
        self.master.update(&self.param, change);
    }

    /// The parameter's value, in the dtype of the state.
    #[track_caller]
    pub fn weight(&self) -> Tensor {
        self.master.read(&self.param)
    }

    /// `weight` and then the state.
    pub fn states<'a>(&'a self, weight: &'a dyn State) -> SmallVec<[&'a dyn State; 4]> {
        let state = self.state.iter().map(|(_, buffer)| buffer as &dyn State);
        [weight].into_iter().chain(state).collect()
    }

    /// Applies `rule` to the rows that have a gradient. Its terms are the states, that gradient and then `inputs`.
    #[track_caller]
    pub fn update_rows(&self, grad: &SparseGrad, rule: &Formula, inputs: &[&dyn Operand], bounds: Option<&[Hyper; 2]>) {
        // Unused places repeat the last row that is used, so that all writes to a row agree. If there is none, they
        // write row 0 as it is.
        let last = (grad.ids.ge(0).sum() - 1).clamp_min(0);
        let places = Tensor::arange(grad.ids.numel()).to(last.device()).minimum(&last);
        let (ids, values) = (grad.ids.index_select(0, &places), grad.values.index_select(0, &places));
        let (live, ids) = (ids.ge(0).unsqueeze(1), ids.clamp_min(0));
        let live = update_condition().map_or_else(|| live.clone(), |open| live.logical_and(open));

        let (weights, master) =
            (self.param.tensor().detach().index_select(0, &ids), self.master.buffer_for(&self.param));
        let rows_of = |buffer: &Buffer| buffer.tensor().index_select(0, &ids);
        let weights =
            master.map_or_else(|| weights.clone(), |master| MasterWeight::resolve(&rows_of(master), &weights));
        let old: Vec<Tensor> = [weights].into_iter().chain(self.state.iter().map(|(_, x)| rows_of(x))).collect();
        let operands = old.iter().chain([&values]).map(|x| x as &dyn Operand).chain(inputs.iter().copied());
        let mut new = rule.apply_all(&operands.collect::<Vec<_>>());
        if let Some([min, max]) = bounds {
            new[0] = new[0].clamp(min, max);
        }
        let rows = |state: usize| live.where_cond(new[state].cast(old[state].dtype()), &old[state]);
        without_update_condition(|| {
            let weights = rows(0);
            master.inspect(|master| master.set_entries(0, &ids, &weights));
            self.param.set_entries(0, &ids, &weights.cast(self.param.dtype()));
            self.state.iter().zip(1..).for_each(|((_, buffer), state)| buffer.set_entries(0, &ids, &rows(state)));
        });
    }

    /// Converts the state if the parameter has been moved or cast since the last step. That is never part of a trace.
    #[track_caller]
    pub fn follow(&self) {
        let convert = || {
            let (dtype, device) = stored_as(&self.param);
            let dtype = widened(dtype);
            // A count on the host goes with any device, but a compiled step takes it to its own.
            if ![Device::cpu(), device].contains(&self.step.device()) {
                self.step.to_device(Device::cpu())?;
            }
            if self.state.first().is_some_and(|(_, first)| stored_as(first) != (dtype, device)) {
                for (_, buffer) in &self.state {
                    buffer.cast(dtype);
                    buffer.to_device(device)?;
                }
            }
            Ok(())
        };
        trace::suspended(convert).or_panic();
    }

    /// Zeroes the count and the state, and forgets the master weight.
    pub fn reset(&self) {
        self.buffers().for_each(|(_, buffer)| buffer.set(buffer.tensor().zeros_like()));
    }

    fn buffers(&self) -> impl Iterator<Item = (&str, &Buffer)> {
        self.state
            .iter()
            .map(|(name, buffer)| (*name, buffer))
            .chain([("step", &self.step), ("master", &self.master.0)])
    }
}

fn stored_as(state: &dyn State) -> (DType, Device) {
    state.cell().inspect(|spec, device| (spec.dtype, device))
}

/// Slots named as their parameters are. The parameters are the model's state, so they are not visited here.
#[derive(Debug)]
pub(super) struct Slots(pub Vec<Slot>);

impl Slots {
    /// A slot for each of `params`, with zeros under each of `state_names`.
    pub fn new(params: impl IntoIterator<Item = (String, Param)>, state_names: &[&'static str]) -> Self {
        let slot = |(name, param)| {
            let state = state_names.iter().map(|&name| (name, Buffer::wide_zeros_like(&param))).collect();
            Slot { name, param, master: MasterWeight::default(), step: Buffer::new(Tensor::new(0i64)), state }
        };
        Self(params.into_iter().map(slot).collect())
    }

    /// Those whose parameters have a gradient, with it.
    pub fn due(&self) -> impl Iterator<Item = (&Slot, Tensor)> {
        self.0.iter().filter_map(|slot| Some((slot, slot.param.unrounded_grad()?)))
    }
}

impl Stateful for Slots {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        for slot in &self.0 {
            slot.buffers().for_each(|(name, buffer)| visitor.child(format_args!("{}.{name}", slot.name), buffer));
        }
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        let slot = |Slot { name, param, master, step, state }: &Slot| Slot {
            name: name.clone(),
            param: param.copy_state(copier),
            master: MasterWeight(master.0.copy_state(copier)),
            step: step.copy_state(copier),
            state: state.copy_state(copier),
        };
        Self(self.0.iter().map(slot).collect())
    }
}

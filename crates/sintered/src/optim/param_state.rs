//! An optimiser's state for one parameter: a step count, and tensors of the parameter's shape, such as moments.
//!
//! Those tensors are at least `f32`. A 16-bit parameter is updated through an `f32` master weight.

use sintered_core::internal::{MasterWeight, OrPanic, SparseGrad, formula, trace, widened};
use smallvec::SmallVec;

use crate::module::{Copier, Visitor};
use crate::{Buffer, DType, Device, Formula, Hyper, Operand, Param, State, Stateful, Tensor};

#[derive(Debug)]
pub(super) struct ParamState {
    /// The parameter's name in its model.
    pub name: String,
    pub param: Param,
    pub master: MasterWeight,
    pub step: Buffer,
    /// The state tensors, each with the name under which it is saved.
    pub buffers: Vec<(&'static str, Buffer)>,
}

impl ParamState {
    /// Adds 1 to the step count and returns it, so it is 1 at the first step.
    #[track_caller]
    pub fn count_step(&self) -> Tensor {
        self.follow_param();
        formula!("count_step", |step| step + 1.0).update(&[&self.step], &[]);
        self.step.tensor()
    }

    /// Calls `change` to update the parameter or, if it has one, its master weight.
    #[track_caller]
    pub fn update_weight(&self, change: impl FnOnce(&dyn State)) {
        self.master.update(&self.param, change);
    }

    /// The parameter's value, in the dtype of the state.
    #[track_caller]
    pub fn weight(&self) -> Tensor {
        self.master.read(&self.param)
    }

    pub fn first_buffer(&self) -> &Buffer {
        &self.buffers[0].1
    }

    /// What an update rule replaces.
    pub fn weight_and_buffers<'a>(&'a self, weight: &'a dyn State) -> SmallVec<[&'a dyn State; 4]> {
        let mut states = SmallVec::<[&dyn State; 4]>::from_slice(&[weight]);
        for (_, buffer) in &self.buffers {
            states.push(buffer);
        }
        states
    }

    /// Applies `rule` to the rows that have a sparse gradient. Its terms are the weight, the buffers, that gradient and
    /// then `inputs`.
    #[track_caller]
    pub fn update_rows(&self, grad: &SparseGrad, rule: &Formula, inputs: &[&dyn Operand], bounds: Option<&[Hyper; 2]>) {
        let mut terms = vec![&grad.values as &dyn Operand];
        terms.extend_from_slice(inputs);
        self.master.update_rows(&self.param, &grad.ids, |weight| {
            rule.update_rows(&self.weight_and_buffers(weight), &grad.ids, &terms);
            if let Some([min, max]) = bounds {
                let clip = formula!("clip_weights", |p, min, max| p.maximum(min).minimum(max));
                clip.update_rows(&[weight], &grad.ids, &[min, max]);
            }
        });
    }

    /// Moves and casts the state if the parameter has been moved or cast since the last step. That is never part of a
    /// trace.
    #[track_caller]
    pub fn follow_param(&self) {
        let convert = || {
            let (dtype, device) = stored_as(&self.param);
            let dtype = widened(dtype);
            // A step count on the host works with any device. But a compiled step moves it to its GPU, which the
            // parameter may since have left.
            if ![Device::cpu(), device].contains(&self.step.device()) {
                self.step.to_device(Device::cpu())?;
            }
            if self.buffers.first().is_some_and(|(_, first)| stored_as(first) != (dtype, device)) {
                for (_, buffer) in &self.buffers {
                    buffer.cast(dtype);
                    buffer.to_device(device)?;
                }
            }
            Ok(())
        };
        trace::suspended(convert).or_panic();
    }

    /// Zeroes the step count, the state tensors and the master weight. A master weight that disagrees with its
    /// parameter is ignored.
    pub fn reset(&self) {
        self.saved_buffers().into_iter().for_each(|(_, buffer)| buffer.set(buffer.tensor().zeros_like()));
    }

    /// Everything that is saved, with its name.
    fn saved_buffers(&self) -> Vec<(&str, &Buffer)> {
        let mut saved: Vec<_> = self.buffers.iter().map(|(name, buffer)| (*name, buffer)).collect();
        saved.extend([("step", &self.step), ("master", &self.master.0)]);
        saved
    }
}

fn stored_as(state: &dyn State) -> (DType, Device) {
    state.cell().inspect(|spec, device| (spec.dtype, device))
}

/// The state of several parameters, saved under their names. The parameters themselves belong to the model, and so are
/// not visited here.
#[derive(Debug)]
pub(super) struct ParamStates(pub Vec<ParamState>);

impl ParamStates {
    /// State for each of `params`, with a tensor of zeros for each of `buffer_names`.
    pub fn new(params: impl IntoIterator<Item = (String, Param)>, buffer_names: &[&'static str]) -> Self {
        let state = |(name, param)| {
            let buffers = buffer_names.iter().map(|&name| (name, Buffer::wide_zeros_like(&param))).collect();
            ParamState { name, param, master: MasterWeight::default(), step: Buffer::new(Tensor::new(0i64)), buffers }
        };
        Self(params.into_iter().map(state).collect())
    }

    /// The state of each parameter that has a gradient, with that gradient as a dense tensor.
    pub fn with_gradients(&self) -> impl Iterator<Item = (&ParamState, Tensor)> {
        self.0.iter().filter_map(|state| Some((state, state.param.unrounded_grad()?)))
    }
}

impl Stateful for ParamStates {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        for state in &self.0 {
            state
                .saved_buffers()
                .into_iter()
                .for_each(|(name, buffer)| visitor.child(format_args!("{}.{name}", state.name), buffer));
        }
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        let state = |ParamState { name, param, master, step, buffers }: &ParamState| ParamState {
            name: name.clone(),
            param: param.copy_state(copier),
            master: MasterWeight(master.0.copy_state(copier)),
            step: step.copy_state(copier),
            buffers: buffers.copy_state(copier),
        };
        Self(self.0.iter().map(state).collect())
    }
}

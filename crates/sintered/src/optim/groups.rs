//! An optimiser's parameters with their settings and state, and the loop that applies its rule to them.

use std::collections::HashSet;
use std::sync::LazyLock;

use smallvec::{SmallVec, smallvec};

use super::non_negative;
use crate::error::OrPanic;
use crate::module::{Copier, Parameters, Visitor};
use crate::{Buffer, Formula, Hyper, Operand, Param, State, Stateful, Tensor};

static COUNT: LazyLock<Formula> = LazyLock::new(|| Formula::new("count_step", |[step]| [step + 1.0]));

/// All that an [`Optimizer`](super::Optimizer) holds: a base rate, and groups of parameters.
///
/// | Saved as | Holds |
/// |---|---|
/// | `lr` | the base rate |
/// | `groups.0.lr_scale`, `groups.0.weight_decay`, … | a group's settings |
/// | `groups.0.state.fc.weight.step`, `groups.0.state.fc.weight.exp_avg`, … | the state of the parameter `fc.weight` |
#[derive(Debug, Stateful)]
pub struct ParamGroups {
    lr: Hyper,
    groups: Vec<ParamGroup>,
}

/// Parameters that share their settings.
#[derive(Debug)]
pub struct ParamGroup {
    lr_scale: Hyper,
    settings: Vec<(&'static str, Hyper)>,
    state_names: Vec<&'static str>,
    slots: Vec<Slot>,
}

#[derive(Debug)]
struct Slot {
    name: String,
    param: Param,
    step: Buffer,
    /// In the order of the group's `state_names`.
    state: Vec<Buffer>,
}

impl ParamGroups {
    /// One group, with no settings and no state.
    ///
    /// # Panics
    /// If there are no parameters, or `lr` is negative or not finite.
    #[track_caller]
    pub fn new(params: impl Into<Parameters>, lr: f64) -> Self {
        let params = params.into();
        assert!(!params.is_empty(), "optim: there are no parameters to optimise");
        let first = ParamGroup::new(params, Vec::new(), Vec::new());
        Self { lr: Hyper::new(non_negative("the learning rate", lr)), groups: vec![first] }
    }

    /// Adds a group with the settings of the first, and an `lr_scale` of 1.
    ///
    /// # Panics
    /// If one of `params` is in another group.
    #[must_use]
    #[track_caller]
    pub fn with_group(mut self, params: impl Into<Parameters>) -> Self {
        let (params, first) = (params.into(), &self.groups[0]);
        let taken: HashSet<_> = self.iter().flat_map(ParamGroup::params).map(Param::id).collect();
        if let Some((name, _)) = params.iter().find(|(_, param)| taken.contains(&param.id())) {
            panic!("optim: `{name}` is in two groups; split the parameters with `partition`");
        }
        let settings = first.settings.iter().map(|(name, value)| (*name, Hyper::new(value.get()))).collect();
        self.groups.push(ParamGroup::new(params, settings, first.state_names.clone()));
        self
    }

    /// Gives every group a setting of this name and value or, if they have it, changes it for the latest group.
    #[must_use]
    pub fn with_setting(mut self, name: &'static str, value: f64) -> Self {
        match self.latest().setting(name) {
            Some(setting) => setting.set(value),
            None => self.groups.iter_mut().for_each(|group| group.settings.push((name, Hyper::new(value)))),
        }
        self
    }

    /// Gives every parameter a tensor of this name, unless it has one. It starts as zeros, and follows the parameter's
    /// shape, dtype and device.
    #[must_use]
    pub fn with_state(mut self, name: &'static str) -> Self {
        for group in self.groups.iter_mut().filter(|group| !group.state_names.contains(&name)) {
            group.state_names.push(name);
            group.slots.iter_mut().for_each(|slot| slot.state.push(Buffer::zeros_like(&slot.param)));
        }
        self
    }

    /// The base learning rate.
    pub fn lr(&self) -> &Hyper {
        &self.lr
    }

    /// The groups, in the order in which they were added.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &ParamGroup> {
        self.groups.iter()
    }

    /// The group that was added last.
    pub fn latest(&self) -> &ParamGroup {
        self.groups.last().expect("there is always a group")
    }

    /// Counts a step for every parameter that has a gradient, and updates it and its state by `rule`, in one pass.
    ///
    /// The rule's terms are: the parameter; its state; its gradient; its step count, which starts at 1; the base rate;
    /// the group's `lr_scale`; and the group's settings. State and settings come in the order in which they were added.
    /// Its results are the new parameter and the new state.
    #[track_caller]
    pub fn update(&self, rule: &Formula) {
        for group in &self.groups {
            for slot in &group.slots {
                let Some(grad) = slot.param.grad() else { continue };
                slot.follow(&grad);
                COUNT.update(&[&slot.step], &[]);

                let step = slot.step.tensor();
                let mut states: SmallVec<[&dyn State; 4]> = smallvec![&slot.param as &dyn State];
                states.extend(slot.state.iter().map(|buffer| buffer as &dyn State));
                let mut inputs = SmallVec::<[&dyn Operand; 12]>::from_slice(&[&grad, &step, &self.lr, &group.lr_scale]);
                inputs.extend(group.settings.iter().map(|(_, setting)| setting as &dyn Operand));
                rule.update(&states, &inputs);
            }
        }
    }
}

impl ParamGroup {
    fn new(params: Parameters, settings: Vec<(&'static str, Hyper)>, state_names: Vec<&'static str>) -> Self {
        let slot = |(name, param)| {
            let state = state_names.iter().map(|_| Buffer::zeros_like(&param)).collect();
            Slot { name, param, step: Buffer::new(Tensor::new(0i64)), state }
        };
        Self { lr_scale: Hyper::new(1.0), settings, slots: params.into_iter().map(slot).collect(), state_names }
    }

    /// Its parameters.
    pub fn params(&self) -> impl ExactSizeIterator<Item = &Param> {
        self.slots.iter().map(|slot| &slot.param)
    }

    /// Its rate as a multiple of the base rate. It can be changed between steps.
    pub fn lr_scale(&self) -> &Hyper {
        &self.lr_scale
    }

    /// A setting such as `"weight_decay"`. It can be changed between steps.
    pub fn setting(&self, name: &str) -> Option<&Hyper> {
        self.settings.iter().find_map(|(own, setting)| (*own == name).then_some(setting))
    }
}

impl Slot {
    /// Converts the state if the parameter, and so its gradient, has been moved or cast since the last step.
    #[track_caller]
    fn follow(&self, grad: &Tensor) {
        if self.state.first().is_some_and(|first| first.dtype() != grad.dtype() || first.device() != grad.device()) {
            for buffer in &self.state {
                buffer.cast(grad.dtype());
                buffer.move_to(grad.device()).or_panic();
            }
        }
    }
}

/// The parameters are the model's state, so they are not visited here.
impl Stateful for ParamGroup {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        visitor.child("lr_scale", &self.lr_scale);
        self.settings.iter().for_each(|(name, setting)| visitor.child(name, setting));
        for slot in &self.slots {
            for (name, buffer) in self.state_names.iter().zip(&slot.state).chain([(&"step", &slot.step)]) {
                visitor.child(format_args!("state.{}.{name}", slot.name), buffer);
            }
        }
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        let (lr_scale, settings) = (self.lr_scale.copy_state(copier), self.settings.copy_state(copier));
        let slot = |Slot { name, param, step, state }: &Slot| Slot {
            name: name.clone(),
            param: param.copy_state(copier),
            step: step.copy_state(copier),
            state: state.copy_state(copier),
        };
        Self { lr_scale, settings, state_names: self.state_names.clone(), slots: self.slots.iter().map(slot).collect() }
    }
}

//! Parameter groups: an optimiser's parameters with their settings and state, and the loop that applies its update
//! rule.

use std::collections::HashSet;

use sintered_core::internal::{as_one_op, formula, widened};
use smallvec::SmallVec;

use super::non_negative;
use super::param_state::ParamStates;
use crate::module::{Copier, Parameters, Visitor};
use crate::{Buffer, Formula, Hyper, Operand, Param, State, Stateful};

/// Everything that an [`Optimizer`](super::Optimizer) holds: a base learning rate, and groups of parameters.
///
/// | Saved as | Holds |
/// |---|---|
/// | `lr` | the base rate |
/// | `groups.0.lr_scale`, `groups.0.weight_decay`, … | a group's settings |
/// | `groups.0.weight_min`, `groups.0.weight_max` | its bounds, if it clips its weights |
/// | `groups.0.state.fc.weight.step`, `groups.0.state.fc.weight.exp_avg`, … | the state of the parameter `fc.weight` |
/// | `groups.0.state.fc.weight.master` | its `f32` master weight, if it is `bf16` or `f16` and has been stepped |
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
    bounds: Option<[Hyper; 2]>,
    pub(super) states: ParamStates,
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
        let first = ParamGroup {
            lr_scale: Hyper::new(1.0),
            settings: Vec::new(),
            bounds: None,
            states: ParamStates::new(params, &[]),
        };
        Self { lr: Hyper::new(non_negative("the learning rate", lr)), groups: vec![first] }
    }

    /// Adds a group with the settings and bounds of the first, and an `lr_scale` of 1.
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
        let bounds = first.bounds.as_ref().map(|bounds| bounds.each_ref().map(Hyper::deep_copy));
        let states = ParamStates::new(params, &self.state_names());
        self.groups.push(ParamGroup { lr_scale: Hyper::new(1.0), settings, bounds, states });
        self
    }

    /// Adds a setting with this name and value to every group. If they have it already, it changes only that of the
    /// latest.
    #[must_use]
    pub fn with_setting(mut self, name: &'static str, value: f64) -> Self {
        match self.latest().setting(name) {
            Some(setting) => setting.set(value),
            None => self.groups.iter_mut().for_each(|group| group.settings.push((name, Hyper::new(value)))),
        }
        self
    }

    /// Gives every parameter a state tensor of this name, such as a momentum buffer, unless it has one. The tensor
    /// starts as zeros. It follows the parameter's shape, dtype and device, but is `f32` for a `bf16` or `f16`
    /// parameter.
    #[must_use]
    pub fn with_state(self, name: &'static str) -> Self {
        let last = self.state_names().len();
        self.with_state_at(last, name)
    }

    /// As [`with_state`](Self::with_state), but it inserts the tensor at `position` among the rule's state terms.
    pub(super) fn with_state_at(mut self, position: usize, name: &'static str) -> Self {
        if !self.state_names().contains(&name) {
            for state in self.groups.iter_mut().flat_map(|group| &mut group.states.0) {
                state.buffers.insert(position, (name, Buffer::wide_zeros_like(&state.param)));
            }
        }
        self
    }

    /// Removes the state tensor of this name, if there is one.
    pub(super) fn without_state(mut self, name: &str) -> Self {
        for state in self.groups.iter_mut().flat_map(|group| &mut group.states.0) {
            state.buffers.retain(|(own, _)| *own != name);
        }
        self
    }

    /// Makes [`update`](Self::update) clamp the parameters of the latest group to `min..=max` after each step.
    ///
    /// # Panics
    /// Unless `min <= max`.
    #[must_use]
    #[track_caller]
    pub fn with_bounds(mut self, min: f64, max: f64) -> Self {
        assert!(min <= max, "optim: weights cannot be clipped to {min}..={max}, which is empty");
        self.groups.last_mut().expect("there is always a group").bounds = Some([min, max].map(Hyper::new));
        self
    }

    fn state_names(&self) -> Vec<&'static str> {
        self.groups[0].states.0[0].buffers.iter().map(|(name, _)| *name).collect()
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

    /// Applies `rule` to every parameter that has a gradient, and to its state, in one pass over memory.
    ///
    /// The rule's terms are, in order:
    /// 1. the parameter;
    /// 2. its state tensors, in the order in which they were added;
    /// 3. its gradient;
    /// 4. its step count, which is 1 at the first step;
    /// 5. the base learning rate;
    /// 6. the group's `lr_scale`;
    /// 7. the group's settings, in the order in which they were added.
    ///
    /// Its results are the new parameter and the new state tensors.
    ///
    /// For a sparse gradient, only its rows of the parameter and of the state are read and written. For a `bf16` or
    /// `f16` parameter, the rule sees `f32` terms and updates a master weight, from which the parameter is rounded.
    #[track_caller]
    pub fn update(&self, rule: &Formula) {
        as_one_op(&|| self.update_each(rule));
    }

    fn update_each(&self, rule: &Formula) {
        for group in &self.groups {
            for state in &group.states.0 {
                let Some(grad) = state.param.grad_values() else { continue };
                let (step, grad) = (state.count_step(), grad.cast(widened(grad.dtype())));
                let mut inputs = SmallVec::<[&dyn Operand; 12]>::from_slice(&[&grad, &step, &self.lr, &group.lr_scale]);
                inputs.extend(group.settings.iter().map(|(_, setting)| setting as &dyn Operand));
                if let Some(rows) = state.param.sparse_grad() {
                    state.update_rows(&rows, rule, &inputs[1..], group.bounds());
                } else {
                    state.update_weight(|weight| {
                        rule.update(&state.weight_and_buffers(weight), &inputs);
                        group.clip(weight);
                    });
                }
            }
        }
    }
}

impl ParamGroup {
    /// Its parameters.
    pub fn params(&self) -> impl ExactSizeIterator<Item = &Param> {
        self.states.0.iter().map(|state| &state.param)
    }

    /// Its learning rate, as a multiple of the base rate. It can be changed between steps.
    pub fn lr_scale(&self) -> &Hyper {
        &self.lr_scale
    }

    /// A setting such as `"weight_decay"`. It can be changed between steps.
    pub fn setting(&self, name: &str) -> Option<&Hyper> {
        self.settings.iter().find_map(|(own, setting)| (*own == name).then_some(setting))
    }

    /// The lower and upper bounds to which it clips its weights, if it does. They can be changed between steps.
    pub fn bounds(&self) -> Option<&[Hyper; 2]> {
        self.bounds.as_ref()
    }

    #[track_caller]
    pub(super) fn clip(&self, weight: &dyn State) {
        if let Some([min, max]) = &self.bounds {
            formula!("clip_weights", |p, min, max| p.maximum(min).minimum(max)).update(&[weight], &[min, max]);
        }
    }
}

impl Stateful for ParamGroup {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        visitor.child("lr_scale", &self.lr_scale);
        self.settings.iter().for_each(|(name, setting)| visitor.child(name, setting));
        if let Some([min, max]) = &self.bounds {
            visitor.child("weight_min", min);
            visitor.child("weight_max", max);
        }
        visitor.child("state", &self.states);
    }

    fn copy_state(&self, copier: &mut Copier) -> Self {
        Self {
            lr_scale: self.lr_scale.copy_state(copier),
            settings: self.settings.copy_state(copier),
            bounds: self.bounds.copy_state(copier),
            states: self.states.copy_state(copier),
        }
    }
}

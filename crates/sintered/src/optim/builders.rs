//! Macros for the methods that optimisers have in common. They expect a field `groups` of type
//! [`ParamGroups`](super::ParamGroups).

/// The builder methods that every optimiser has. `$check`, if given, validates the parameters of each new group.
macro_rules! group_builders {
    ($($check:ident)?) => {
        /// Adds a group with the settings of the first. The builder methods that follow apply to it alone.
        ///
        /// # Panics
        /// If one of `params` is in another group.
        #[must_use]
        #[track_caller]
        pub fn group(mut self, params: impl Into<$crate::module::Parameters>) -> Self {
            $(let params = $check(params.into());)?
            self.groups = self.groups.with_group(params);
            self
        }

        /// Makes the latest group's learning rate this multiple of the base rate.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn lr_scale(self, scale: f64) -> Self {
            self.groups.latest().lr_scale().set($crate::optim::non_negative("lr_scale", scale));
            self
        }

        /// Sets the latest group's weight decay.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn weight_decay(self, decay: f64) -> Self {
            self.setting("weight_decay", decay)
        }

        /// Clamps the latest group's parameters to `min..=max` after each step.
        ///
        /// # Panics
        /// Unless `min <= max`.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn clip_weights(mut self, min: f64, max: f64) -> Self {
            self.groups = self.groups.with_bounds(min, max);
            self
        }

        #[track_caller]
        #[inline]
        fn setting(mut self, name: &'static str, value: f64) -> Self {
            self.groups = self.groups.with_setting(name, $crate::optim::non_negative(name, value));
            self
        }
    };
}

/// A builder method for each setting, with the function that checks its value.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $check:ident,)*) => {$(
        $(#[$doc])*
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn $name(self, $name: f64) -> Self {
            self.setting(stringify!($name), $crate::optim::$check(stringify!($name), $name))
        }
    )*};
}

macro_rules! betas {
    ($doc:literal) => {
        #[doc = $doc]
        ///
        /// # Panics
        /// Unless both are at least 0 and below 1.
        #[must_use]
        #[track_caller]
        #[inline]
        pub fn betas(self, beta1: f64, beta2: f64) -> Self {
            assert!(beta1 < 1.0 && beta2 < 1.0, "optim: the betas must be below 1, not {beta1} and {beta2}");
            self.setting("beta1", beta1).setting("beta2", beta2)
        }
    };
}

/// Implements `Optimizer` for an optimiser whose step is one formula, which `$rule` returns.
macro_rules! impl_optimizer {
    ($name:ident, |$this:pat_param| $rule:expr) => {
        impl $crate::optim::Optimizer for $name {
            fn groups(&self) -> &$crate::optim::ParamGroups {
                &self.groups
            }

            fn reads_only_state(&self) -> bool {
                true
            }

            fn step(&self) {
                let $this = self;
                let rule: &$crate::Formula = $rule;
                self.groups.update(rule);
            }
        }
    };
}

pub(super) use {betas, group_builders, impl_optimizer, settings};

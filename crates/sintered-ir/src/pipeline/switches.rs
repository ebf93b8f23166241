//! The environment variables with which a user switches passes off, or has them dumped, by name.

use std::sync::LazyLock;

use super::Pass;
use crate::Invalid;

const DISABLE: &str = "SINTERED_DISABLE_PASSES";
const DUMP: &str = "SINTERED_DUMP_PASSES";

/// What the user has asked for each pass.
pub(crate) struct Switches {
    disabled: Vec<Pass>,
    dumped: Vec<Pass>,
}

impl Switches {
    /// The switches of this process. They are read once, so every plan is built under the same ones.
    pub fn from_environment() -> Result<&'static Self, Invalid> {
        static SWITCHES: LazyLock<Result<Switches, Invalid>> = LazyLock::new(|| {
            let read = |variable| std::env::var_os(variable).unwrap_or_default();
            Switches::parse(&read(DISABLE).to_string_lossy(), &read(DUMP).to_string_lossy())
        });
        SWITCHES.as_ref().map_err(Invalid::clone)
    }

    fn parse(disabled: &str, dumped: &str) -> Result<Self, Invalid> {
        Ok(Self {
            disabled: parse_list(DISABLE, disabled, Pass::why_required)?,
            dumped: parse_list(DUMP, dumped, |_| None)?,
        })
    }

    pub fn is_disabled(&self, pass: Pass) -> bool {
        self.disabled.contains(&pass)
    }

    pub fn is_dumped(&self, pass: Pass) -> bool {
        self.dumped.contains(&pass)
    }
}

/// Parses names that are separated by commas. The name `all` stands for every pass that `why_refused` allows.
fn parse_list(variable: &str, list: &str, why_refused: fn(Pass) -> Option<&'static str>) -> Result<Vec<Pass>, Invalid> {
    let mut allowed = Pass::ALL.to_vec();
    allowed.retain(|&pass| why_refused(pass).is_none());

    let mut chosen = Vec::new();
    for name in list.split(',') {
        let name = name.trim_ascii();
        if name == "all" {
            chosen.extend_from_slice(&allowed);
        } else if let Some(&pass) = Pass::ALL.iter().find(|pass| pass.name() == name) {
            if let Some(reason) = why_refused(pass) {
                return Err(Invalid(format!("{variable} names `{name}`, which cannot be switched off: {reason}")));
            }
            chosen.push(pass);
        } else if !name.is_empty() {
            let mut message = format!("{variable} names `{name}`, which is not a pass; the choices are: all");
            for pass in allowed {
                message = format!("{message}, {}", pass.name());
            }
            return Err(Invalid(message));
        }
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_may_have_spaces_and_empty_entries() {
        let switches = Switches::parse(" fuse_maps, tile_loops,", "").unwrap();
        assert_eq!(switches.disabled, [Pass::FuseMaps, Pass::TileLoops]);
        assert_eq!(switches.dumped, []);
    }

    #[test]
    fn all_dumps_every_pass_but_switches_off_only_the_optional_ones() {
        let switches = Switches::parse("all", "all").unwrap();
        for &pass in Pass::ALL {
            assert!(switches.is_dumped(pass));
            assert_eq!(switches.is_disabled(pass), pass.why_required().is_none());
        }
    }
}

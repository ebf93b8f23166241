//! The usual way to quantise a chess network.

use super::{Number, SaveList, Saved};
use crate::Architecture;

/// The choices in the usual save list. The default is bullet's examples': 255, 64, rounded, and not saturated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quantisation {
    /// The scale of the accumulators.
    pub qa: u16,
    /// The scale of the weights after them.
    pub qb: u16,
    /// See [`Saved::round`].
    pub round: bool,
    /// See [`Saved::saturate`].
    pub saturate: bool,
}

impl Default for Quantisation {
    fn default() -> Self {
        Self { qa: 255, qb: 64, round: true, saturate: false }
    }
}

impl Quantisation {
    /// `l0w * qa` with any factoriser folded in, `l0b * qa`, `l1w * qb` and `l1b * qa * qb`, all as `i16`. With further
    /// layers, `l1w` is `i8` and all after it is `f32`. Weights after `l0w` are transposed.
    pub fn save_list(self, architecture: &Architecture) -> SaveList {
        let (qa, qb) = (u32::from(self.qa), u32::from(self.qb));
        let quantised =
            |saved: Saved, number, scale| saved.quantise(number, scale).round(self.round).saturate(self.saturate);
        let (l0w, l1w) = (Saved::tensor("l0w"), Saved::tensor("l1w").transpose());
        let l0w = if architecture.factoriser { l0w.fold_factoriser() } else { l0w };
        let mut list = vec![quantised(l0w, Number::I16, qa), quantised(Saved::tensor("l0b"), Number::I16, qa)];
        list.extend(match architecture.layers.len() {
            0 => [quantised(l1w, Number::I16, qb), quantised(Saved::tensor("l1b"), Number::I16, qa * qb)],
            _ => [quantised(l1w, Number::I8, qb), Saved::tensor("l1b")],
        });
        for i in 2..architecture.layers.len() + 2 {
            list.extend([Saved::tensor(format!("l{i}w")).transpose(), Saved::tensor(format!("l{i}b"))]);
        }
        SaveList::new(list).describing(architecture)
    }
}

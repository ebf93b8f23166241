//! The `lr` and `wdl` of a config: a number, a table, or a list of tables that follow one another.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use sintered::Result;
use sintered_nnue::Curve;

use crate::report::fail;

#[derive(Serialize)]
pub struct ScheduleSection(Vec<Stage>);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Stage {
    #[serde(deserialize_with = "sintered_nnue::any_case")]
    schedule: CurveKind,
    value: Option<f64>,
    start: Option<f64>,
    end: Option<f64>,
    gamma: Option<f64>,
    every: Option<u64>,
    after: Option<u64>,
    superbatches: Option<u64>,
    warmup: Option<u64>,
    straight_warmup: Option<u64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum CurveKind {
    #[default]
    Constant,
    Step,
    Drop,
    Linear,
    Cosine,
    Exponential,
}

/// What `linear` means, which in bullet differs between the rate and the blend.
pub type LinearCurve = fn(f64, f64) -> Curve;

impl ScheduleSection {
    pub fn curve(&self, linear: LinearCurve) -> Result<Curve> {
        let Some((last, earlier)) = self.0.split_last() else { return fail("the list of schedules is empty") };
        earlier.iter().try_rfold(last.curve(linear)?, |rest, stage| match stage.superbatches {
            Some(superbatches) => Ok(stage.curve(linear)?.then(superbatches, rest)),
            None => fail("each schedule of a sequence but the last needs `superbatches`"),
        })
    }
}

impl Stage {
    fn curve(&self, linear: LinearCurve) -> Result<Curve> {
        let Self { schedule, value, start, end, gamma, every, after, superbatches, warmup, straight_warmup } = *self;
        let curve = match (schedule, value, start, end, gamma, every, after) {
            (CurveKind::Constant, Some(value), None, None, None, None, None) => Curve::constant(value),
            (CurveKind::Step, None, Some(start), None, Some(gamma), Some(every @ 1..), None) => {
                Curve::step(start, gamma, every)
            }
            (CurveKind::Drop, None, Some(start), None, Some(gamma), None, Some(after)) => {
                Curve::drop(start, gamma, after)
            }
            (CurveKind::Linear, None, Some(start), Some(end), None, None, None) => linear(start, end),
            (CurveKind::Cosine, None, Some(start), Some(end), None, None, None) => Curve::cosine(start, end),
            (CurveKind::Exponential, None, Some(start), Some(end), None, None, None) => Curve::exponential(start, end),
            (CurveKind::Constant, ..) => {
                return fail("a constant schedule takes just `value`; for another, set `schedule`");
            }
            (CurveKind::Step, ..) => {
                return fail("a step schedule takes just `start`, `gamma`, and an `every` of at least 1");
            }
            (CurveKind::Drop, ..) => return fail("a drop schedule takes just `start`, `gamma` and `after`"),
            _ => return fail("a linear, cosine or exponential schedule takes just `start` and `end`"),
        };
        let curve = match superbatches {
            Some(0) => return fail("`superbatches` must be at least 1"),
            Some(last) => curve.until(last),
            None => curve,
        };
        match (warmup, straight_warmup) {
            (None, None) => Ok(curve),
            (Some(batches), None) => Ok(curve.warmup(batches)),
            (None, Some(batches)) => Ok(curve.straight_warmup(batches)),
            _ => fail("give only one of `warmup` and `straight_warmup`"),
        }
    }
}

/// An untagged enum would read the same, but would not name an unknown key.
impl<'de> Deserialize<'de> for ScheduleSection {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StagesVisitor).map(Self)
    }
}

struct StagesVisitor;

impl<'de> Visitor<'de> for StagesVisitor {
    type Value = Vec<Stage>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, a schedule or a list of schedules")
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self::Value, E> {
        Ok(vec![Stage { value: Some(value), ..Stage::default() }])
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self::Value, E> {
        self.visit_f64(value as f64)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        Stage::deserialize(MapAccessDeserializer::new(map)).map(|stage| vec![stage])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list))
    }
}

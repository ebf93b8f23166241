//! Names in a config, such as `SCReLU` and `AdamW`, as people spell them.

use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer};

/// Reads an enum whose variants have lowercase names, in any letter case.
pub fn any_case<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::deserialize(String::deserialize(deserializer)?.to_lowercase().into_deserializer())
}

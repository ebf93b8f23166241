//! `quantised.json`: where each tensor lies in `quantised.bin`, and how it is stored.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sintered::Result;

use crate::error::ensure;
use crate::{Architecture, json};

const VERSION: u32 = 1;

/// How the elements of a tensor are stored. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are Rust's types")]
pub enum Number {
    #[serde(alias = "I8")]
    I8,
    #[serde(alias = "I16")]
    I16,
    #[serde(alias = "I32")]
    I32,
    #[serde(alias = "F32")]
    F32,
}

impl Number {
    pub(super) fn size(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::I16 => 2,
            Self::I32 | Self::F32 => 4,
        }
    }

    /// The number at the start of `bytes`.
    pub(super) fn decode(self, bytes: &[u8]) -> f64 {
        match self {
            Self::I8 => bytes[0].cast_signed().into(),
            Self::I16 => i16::from_le_bytes([bytes[0], bytes[1]]).into(),
            Self::I32 => i32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]).into(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]).into(),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["i8", "i16", "i32", "f32"][*self as usize])
    }
}

/// The description of a `quantised.bin`. It is displayed as a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    version: u32,
    /// The size of the file, with its padding.
    pub(super) bytes: usize,
    pub(super) tensors: Vec<StoredTensor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) network: Option<Architecture>,
}

/// Where one tensor lies in the file, and in what form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredTensor {
    pub name: String,
    pub offset: usize,
    #[serde(rename = "type")]
    pub number: Number,
    /// As stored, in row-major order.
    pub shape: Vec<usize>,
    /// What the weights were multiplied by.
    pub scale: u32,
    /// Whether it is `[outputs, inputs]`.
    pub transposed: bool,
}

impl Layout {
    pub(super) fn new(bytes: usize, tensors: Vec<StoredTensor>, network: Option<Architecture>) -> Self {
        Self { version: VERSION, bytes, tensors, network }
    }

    /// Reads a `quantised.json`.
    ///
    /// # Errors
    /// If it is missing, damaged or from a newer version.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        json::read_versioned(path.as_ref(), VERSION)
    }

    /// Refuses to stand for a file that was written with the layout `written`.
    pub(super) fn check_written_as(&self, written: &Self) -> Result<()> {
        if let Some((network, trained)) = self.network.as_ref().zip(written.network.as_ref()) {
            network.check_trained_as(trained)?;
        }
        ensure!(
            self.tensors == written.tensors,
            "it was written with other types or scales, or in another order:\n{written}"
        );
        Ok(())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<8}{:>10}  {:<5}{:>7}  shape", "tensor", "offset", "type", "scale")?;
        for StoredTensor { name, offset, number, shape, scale, transposed } in &self.tensors {
            let order = if *transposed { ", transposed" } else { "" };
            writeln!(f, "{name:<8}{offset:>10}  {number:<5}{scale:>7}  {shape:?}{order}")?;
        }
        write!(f, "{} bytes with padding", self.bytes)
    }
}

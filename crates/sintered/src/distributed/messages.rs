//! Collectives on named tensors and on serialisable values, built on the communicator's all-gather of bytes.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Communicator;
use crate::{DType, Error, Result, Tensor};

type NamedTensors = BTreeMap<String, Tensor>;

const DTYPES: [DType; 8] =
    [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I64, DType::I32, DType::U8, DType::Bool];

/// Describes a tensor whose bytes will follow.
#[derive(Serialize, Deserialize)]
struct TensorHeader {
    name: String,
    /// An index into [`DTYPES`].
    dtype: usize,
    shape: Vec<usize>,
}

impl TensorHeader {
    fn of(name: &str, tensor: &Tensor) -> Self {
        let dtype = DTYPES.iter().position(|&dtype| dtype == tensor.dtype()).expect("every dtype is listed");
        Self { name: name.to_owned(), dtype, shape: tensor.shape().to_vec() }
    }

    fn tensor(&self, bytes: &[u8]) -> Result<Tensor> {
        Tensor::from_fill_bytes(DTYPES[self.dtype], self.shape.as_slice(), |target: &mut [u8]| {
            target.copy_from_slice(bytes);
            Ok(())
        })
    }
}

impl Communicator {
    /// Gives rank 0's value, which travels as JSON.
    pub fn broadcast<T: DeserializeOwned>(&self, purpose: &str, own: &impl Serialize) -> Result<T> {
        let own = if self.rank == 0 { serde_json::to_vec(own).map_err(Error::other)? } else { Vec::new() };
        serde_json::from_slice(&self.all_gather(purpose, own)?[0]).map_err(Error::other)
    }

    /// Gives every rank's tensors, in the order of the ranks. They travel one at a time, to keep the peak memory low.
    pub fn all_gather_tensors(&self, purpose: &str, own: NamedTensors) -> Result<Vec<NamedTensors>> {
        let own_headers: Vec<_> = own.iter().map(|(name, tensor)| TensorHeader::of(name, tensor)).collect();
        let mut headers: Vec<Vec<TensorHeader>> = Vec::new();
        for json in self.all_gather(purpose, serde_json::to_vec(&own_headers).map_err(Error::other)?)? {
            headers.push(serde_json::from_slice(&json).map_err(Error::other)?);
        }

        let (mut all, mut own_tensors) = (vec![NamedTensors::new(); self.size], own.values());
        for index in 0..headers.iter().map(Vec::len).max().unwrap_or(0) {
            let own_bytes = own_tensors.next().map(Tensor::to_bytes).unwrap_or_default();
            for (rank, bytes) in self.all_gather(purpose, own_bytes)?.iter().enumerate() {
                if let Some(header) = headers[rank].get(index).filter(|_| rank != self.rank) {
                    all[rank].insert(header.name.clone(), header.tensor(bytes)?);
                }
            }
        }
        all[self.rank] = own;
        Ok(all)
    }

    /// Gives rank 0's tensors. `own` is called only there.
    pub fn broadcast_tensors(&self, purpose: &str, own: impl FnOnce() -> NamedTensors) -> Result<NamedTensors> {
        let own = if self.rank == 0 { own() } else { NamedTensors::new() };
        Ok(self.all_gather_tensors(purpose, own)?.swap_remove(0))
    }
}

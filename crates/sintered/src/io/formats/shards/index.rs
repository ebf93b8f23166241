//! The JSON of an index, in Hugging Face's form: `{"metadata": {"total_size": BYTES}, "weight_map": {TENSOR: SHARD}}`.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path};

use serde::Deserialize;
use serde_json::json;
use sintered_core::internal::sorting;

use crate::io::error::invalid;
use crate::io::formats::detect::without_byte_order_mark;
use crate::io::formats::safetensors::MAX_HEADER_BYTES;
use crate::io::input::InputFile;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// What an index says that one shard holds.
pub(super) struct ShardContents {
    pub file_name: String,
    /// In alphabetical order.
    pub tensor_names: Vec<String>,
}

/// The shards of an index, in alphabetical order.
pub(super) fn parse(index: &InputFile) -> io::Result<Vec<ShardContents>> {
    if index.len() > MAX_HEADER_BYTES {
        return Err(invalid(format!("it is JSON, and above the limit of {MAX_HEADER_BYTES} bytes for an index")));
    }
    let Index { weight_map } = serde_json::from_slice(without_byte_order_mark(&index.bytes(0, index.len())?))
        .map_err(|cause| invalid(format!("it is JSON, but not an index of shards: {cause}")))?;

    let mut placements = Vec::new();
    for (tensor, shard) in &weight_map {
        if !is_inside_folder(shard) {
            return Err(invalid(format!("the shard {shard:?} is not inside the index's folder")));
        }
        placements.push((shard, tensor));
    }
    sorting::sort_by(&mut placements, Ord::cmp);

    let mut shards: Vec<ShardContents> = Vec::new();
    for &(shard, tensor) in &placements {
        match shards.last_mut() {
            Some(last) if last.file_name == *shard => last.tensor_names.push(tensor.clone()),
            _ => shards.push(ShardContents { file_name: shard.clone(), tensor_names: vec![tensor.clone()] }),
        }
    }
    Ok(shards)
}

fn is_inside_folder(shard: &str) -> bool {
    let only_descends =
        Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    only_descends && !shard.is_empty() && !shard.contains('\\')
}

/// The text of an index. `weight_map` has the shard of each tensor, and `total_size` counts the bytes of all values.
pub(super) fn to_json(weight_map: &BTreeMap<String, String>, total_size: usize) -> String {
    format!("{:#}\n", json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map }))
}

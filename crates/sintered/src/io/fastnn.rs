//! fastnn's `.fdl` files, and how its layers' names and forms become ours.

use std::io;

use super::bytes::Rest;
use super::encoding::{Encoding, Scalar};
use super::region::Region;
use super::source::Source;
use super::stored::{Dialect, Listing, Stored, row_major};
use super::{Weights, invalid};
use crate::module::Shapes;
use crate::{DType, Tensor};

pub(super) const MAGIC: &[u8] = &0x4644_4C00u32.to_le_bytes();

/// What a part of a name may be called here, best first.
const PARTS: [(&str, &[&str]); 16] = [
    ("gamma", &["weight"]),
    ("beta", &["bias"]),
    ("input_weight", &["weight_ih_l0"]),
    ("hidden_weight", &["weight_hh_l0"]),
    ("input_bias", &["bias_ih_l0"]),
    ("hidden_bias", &["bias_hh_l0"]),
    ("output", &["out_proj"]),
    ("attention", &["self_attn"]),
    ("self_attention", &["self_attn"]),
    ("cross_attention", &["multihead_attn"]),
    ("norm_attention", &["norm1"]),
    ("norm_self", &["norm1"]),
    ("norm_cross", &["norm2"]),
    ("norm_feedforward", &["norm3", "norm2"]),
    ("up", &["linear1"]),
    ("down", &["linear2"]),
];

pub(super) fn list(source: &Source) -> io::Result<Listing> {
    let mut bytes = Rest(Region::whole(source).after(MAGIC.len()));
    let version = bytes.number(4)?;
    if version != 1 {
        return Err(invalid(format!("it is a fastnn file of version {version}, but only version 1 is known")));
    }
    let mut listing = Listing { dialect: Dialect::Fastnn, ..Listing::default() };
    for _ in 0..bytes.number(4)? {
        let name = bytes.number(4).and_then(|len| bytes.take(len)?.to_vec())?;
        let name = String::from_utf8(name).map_err(|_| invalid("it is damaged: a name is not UTF-8".into()))?;
        let rank = bytes.number(4)?;
        if rank > sintered_ir::MAX_RANK {
            return Err(invalid(format!("{name:?} claims {rank} axes")));
        }
        let layout = row_major(&(0..rank).map(|_| bytes.number(4)).collect::<io::Result<Vec<_>>>()?)?;
        let values = bytes.take(layout.numel().saturating_mul(4))?;
        listing.tensors.push((name, Stored::new(values, Encoding::little(Scalar::Plain(DType::F32)), layout)?));
    }
    match bytes.0.len() {
        0 => Ok(listing),
        extra => Err(invalid(format!("it is too long: {extra} bytes follow its last tensor"))),
    }
}

/// Gives fastnn's tensors the names and shapes in `wanted`. A name that `wanted` has already is left alone, so a
/// model's own `gamma` or `up` keeps its meaning.
pub(super) fn adapt(weights: Weights, wanted: &Shapes<'_>) -> Weights {
    let training = |name: &str| name.starts_with("optim/") || name.starts_with("meta/");
    let mut weights = weights.ignore(training).strip_prefix("param/").strip_prefix("buffer/");

    let queries = weights.names().filter_map(|name| name.rsplit_once("query."));
    for (layer, kind) in queries.map(|(layer, kind)| (layer.to_owned(), kind.to_owned())).collect::<Vec<_>>() {
        if let Some(name) = translate(&format!("{layer}in_proj_{kind}"), wanted) {
            weights = weights.concat(&["query", "key", "value"].map(|part| format!("{layer}{part}.{kind}")), 0, name);
        }
    }
    weights = weights.rename(|name| translate(name, wanted).unwrap_or_else(|| name.to_owned()));

    // Its 1-D convolutions are 2-D ones of height 1, and its batch norms count no batches.
    let is_row = |name: &&str| matches!(weights.shape(name), Some(&[a, b, 1, c]) if wanted[name] == [a, b, c]);
    let rows: Vec<&str> = wanted.keys().copied().filter(is_row).collect();
    weights = weights.transform(|name| rows.contains(&name), |weight| Ok(weight.squeeze(2)));
    for (name, layer) in wanted.keys().filter_map(|name| Some((name, name.strip_suffix("num_batches_tracked")?))) {
        if weights.shape(name).is_none() && weights.shape(&format!("{layer}running_mean")).is_some() {
            weights = weights.with_tensor(name, Tensor::new(0i64));
        }
    }
    weights
}

/// The name in `wanted` that `name` becomes, part by part.
fn translate(name: &str, wanted: &Shapes<'_>) -> Option<String> {
    let leads_somewhere = |start: &String| {
        let inside = format!("{start}.");
        let next = wanted.range(inside.as_str()..).next();
        wanted.contains_key(start.as_str()) || next.is_some_and(|(name, _)| name.starts_with(&inside))
    };
    let mut starts = vec![String::new()];
    for part in name.split('.') {
        let others = PARTS.iter().filter(|pair| pair.0 == part).flat_map(|pair| pair.1).map(|&other| other.to_owned());
        let in_stack = part.parse::<usize>().ok().map(|index| format!("layers.{index}"));
        let choices: Vec<_> = [part.to_owned()].into_iter().chain(others).chain(in_stack).collect();
        let extend =
            |start: &String, choice| if start.is_empty() { String::clone(choice) } else { format!("{start}.{choice}") };
        let longer = starts.iter().flat_map(|start| choices.iter().map(move |choice| extend(start, choice)));
        starts = longer.filter(leads_somewhere).collect();
    }
    starts.into_iter().find(|name| wanted.contains_key(name.as_str()))
}

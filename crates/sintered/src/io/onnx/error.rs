//! The words that the exporter's errors share.

/// What errors name as the op that failed.
pub(super) const OP: &str = "ONNX export";
/// What to do about a function that no one model can follow at all sizes of a free axis.
pub(super) const REMEDY: &str = "leave that axis fixed, or limit it with `sizes`";

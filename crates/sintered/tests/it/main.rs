//! Tests of the public API. They share one binary, which keeps builds short.

mod attention;
mod checks;
mod compiled;
#[cfg(feature = "cuda")]
mod cuda;
mod data;
mod datasets;
mod derivatives;
mod devices;
mod field_cases;
mod files;
mod formats;
mod generation;
mod images;
mod indexing;
mod init;
mod layers;
mod modules;
mod mutations;
mod narrow_weights;
mod onnx;
mod op_edges;
mod op_table;
mod open_files;
mod optim;
mod passed_over;
mod precision;
mod recurrent;
mod replacing;
mod runs;
mod schedules;
mod sparse;
mod spatial;
mod tables;
mod transformers;
mod weights;

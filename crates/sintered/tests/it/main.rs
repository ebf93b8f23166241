//! Tests of the public API. They share one binary, which keeps builds short.

mod checks;
mod derivatives;
mod field_cases;
mod indexing;

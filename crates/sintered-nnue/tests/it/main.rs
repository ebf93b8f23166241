//! Tests of the library and of the command, through what users see.

mod architectures;
mod command;
mod export;
mod formats;
mod loading;
mod misnamed;
mod moves;
mod mutations;
mod overwriting;
mod ranks;
mod resuming;
mod samples;
mod support;
mod training;

//! TensorBoard's event files: checksummed records, each a protocol buffer with a time, a step and one named number.

use std::io::{self, Write};

use crate::io::protobuf::ProtoWriter;

// The numbers of the fields in TensorBoard's `event.proto` and `summary.proto`.
const EVENT_WALL_TIME: u32 = 1;
const EVENT_STEP: u32 = 2;
const EVENT_FILE_VERSION: u32 = 3;
const EVENT_SUMMARY: u32 = 5;
const SUMMARY_VALUE: u32 = 1;
const VALUE_TAG: u32 = 1;
const VALUE_SIMPLE_VALUE: u32 = 2;

/// The record that every file starts with.
pub(super) fn write_header(out: &mut dyn Write, time: f64) -> io::Result<()> {
    write_record(out, event(time, 0).string(EVENT_FILE_VERSION, "brain.Event:2").bytes())
}

pub(super) fn write_scalar(out: &mut dyn Write, time: f64, step: u64, name: &str, value: f64) -> io::Result<()> {
    let mut summary = ProtoWriter::default();
    let mut named_value = ProtoWriter::default();
    named_value.string(VALUE_TAG, name).float(VALUE_SIMPLE_VALUE, value as f32);
    summary.message(SUMMARY_VALUE, &named_value);
    write_record(out, event(time, step).message(EVENT_SUMMARY, &summary).bytes())
}

/// The fields that every event has.
fn event(time: f64, step: u64) -> ProtoWriter {
    let mut event = ProtoWriter::default();
    event.double(EVENT_WALL_TIME, time).int(EVENT_STEP, step as i64);
    event
}

/// A record in the TFRecord format: the length of `contents` and then those, each followed by a masked CRC-32C.
fn write_record(out: &mut dyn Write, contents: &[u8]) -> io::Result<()> {
    for part in [&(contents.len() as u64).to_le_bytes()[..], contents] {
        let masked_crc = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
        out.write_all(part)?;
        out.write_all(&masked_crc.to_le_bytes())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes are those that TensorBoard's own `RecordWriter` writes for the same `Event`.
    #[test]
    fn a_scalar_is_written_as_tensorboard_writes_it() {
        let mut bytes = Vec::new();
        write_scalar(&mut bytes, 1.5, 300, "loss", 0.25).unwrap();
        let expected = "1b000000000000001a0d9e1309000000000000f83f10ac022a0d0a0b0a046c6f7373150000803e9908deed";
        assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), expected);
    }
}

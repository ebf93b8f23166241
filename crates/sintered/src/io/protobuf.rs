//! Writing the wire format of Protocol Buffers, for ONNX models and TensorBoard's events.
//!
//! This is not `prost`, for two reasons. That crate and its derive would add about five seconds to every default build,
//! for a format of which only this much is needed. And it encodes a message from memory, so an ONNX export would hold a
//! second copy of all weights. The tests check the bytes against `prost`.
//!
//! A message is a list of fields. Each starts with a key, which holds the field's number and its wire type. A repeated
//! field is written once for each of its values. See <https://protobuf.dev/programming-guides/encoding/>.

/// How the value after a key is laid out.
#[derive(Clone, Copy)]
enum WireType {
    Varint = 0,
    Fixed64 = 1,
    LengthDelimited = 2,
    Fixed32 = 5,
}

/// The bytes of a message. Each method appends one field, and takes the number that the `.proto` file gives it.
#[derive(Default)]
pub(crate) struct ProtoWriter(Vec<u8>);

impl ProtoWriter {
    /// An `int64`, an `int32` or an enum.
    pub fn int(&mut self, field: u32, value: i64) -> &mut Self {
        self.key(field, WireType::Varint).varint(value as u64)
    }

    pub fn float(&mut self, field: u32, value: f32) -> &mut Self {
        self.key(field, WireType::Fixed32).raw(&value.to_le_bytes())
    }

    #[cfg_attr(not(feature = "trainer"), allow(dead_code, reason = "only TensorBoard's events have a double"))]
    pub fn double(&mut self, field: u32, value: f64) -> &mut Self {
        self.key(field, WireType::Fixed64).raw(&value.to_le_bytes())
    }

    pub fn string(&mut self, field: u32, text: &str) -> &mut Self {
        self.start_field(field, text.len()).raw(text.as_bytes())
    }

    pub fn message(&mut self, field: u32, inner: &Self) -> &mut Self {
        self.start_field(field, inner.len()).raw(inner.bytes())
    }

    /// Only the key and the length of a field that holds `len` bytes or a message of that length. The caller sends the
    /// contents to the file right after these, so that large ones need not be copied.
    pub fn start_field(&mut self, field: u32, len: usize) -> &mut Self {
        self.key(field, WireType::LengthDelimited).varint(len as u64)
    }

    /// Appends bytes as they are, such as the first contents of a field that has been started.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    fn key(&mut self, field: u32, wire_type: WireType) -> &mut Self {
        self.varint(u64::from(field) << 3 | wire_type as u64)
    }

    /// Seven bits to a byte, the lowest first. The top bit of a byte says that another follows.
    fn varint(&mut self, mut value: u64) -> &mut Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    /// Its fields' numbers need keys of one, two, three and five bytes.
    #[derive(Clone, PartialEq, Message)]
    struct EveryField {
        #[prost(int64, repeated, packed = "false", tag = "1")]
        ints: Vec<i64>,
        #[prost(float, required, tag = "15")]
        float: f32,
        #[prost(double, required, tag = "16")]
        double: f64,
        #[prost(string, required, tag = "2047")]
        text: String,
        #[prost(message, repeated, tag = "2048")]
        inner: Vec<EveryField>,
        #[prost(bytes = "vec", required, tag = "536870911")]
        contents: Vec<u8>,
    }

    fn random_message(rng: &mut fastrand::Rng, depth: usize) -> EveryField {
        let edges = [0, 127, 128, -1, i64::MIN, i64::MAX];
        let ints_of_every_width = (0..64).map(|shift| rng.i64(..) >> shift);
        let inner_count = if depth == 0 { 0 } else { 2 };
        EveryField {
            ints: ints_of_every_width.chain(edges).collect(),
            float: f32::from_bits(rng.u32(..)),
            double: f64::from_bits(rng.u64(..)),
            text: (0..rng.usize(..60)).map(|_| rng.char(..)).collect(),
            inner: (0..inner_count).map(|_| random_message(rng, depth - 1)).collect(),
            contents: vec![rng.u8(..); [0, 127, 128, 16_383, 16_384][rng.usize(..5)]],
        }
    }

    fn written(message: &EveryField) -> ProtoWriter {
        let mut writer = ProtoWriter::default();
        for &value in &message.ints {
            writer.int(1, value);
        }
        writer.float(15, message.float).double(16, message.double).string(2047, &message.text);
        for inner in &message.inner {
            writer.message(2048, &written(inner));
        }
        writer.start_field(536_870_911, message.contents.len()).raw(&message.contents);
        writer
    }

    #[test]
    fn every_kind_of_field_has_the_bytes_that_prost_writes() {
        for seed in 0..50 {
            let message = random_message(&mut fastrand::Rng::with_seed(seed), 2);
            assert!(written(&message).bytes() == message.encode_to_vec(), "seed {seed}");
        }
    }
}

//! Element types, the kinds of number that arithmetic is done in, and the conversions between them.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float, the default.
    F32,
    /// 64-bit float.
    F64,
    /// 16-bit float with the range of `f32`.
    BF16,
    /// IEEE half-precision float.
    F16,
    /// 64-bit signed integer.
    I64,
    /// 32-bit signed integer.
    I32,
    /// 8-bit unsigned integer.
    U8,
    /// `true` or `false`, one byte each.
    Bool,
}

impl DType {
    /// Bytes for one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        Kind::of(self).is_float()
    }

    /// Whether this is an integer type. `Bool` is not.
    pub const fn is_integer(self) -> bool {
        matches!(Kind::of(self), Kind::I64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::I64 => "i64",
            Self::I32 => "i32",
            Self::U8 => "u8",
            Self::Bool => "bool",
        })
    }
}

/// What arithmetic is done in. Narrow dtypes widen to their kind when loaded and narrow again when stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// For `f32`, `bf16` and `f16`.
    F32,
    /// For `f64`.
    F64,
    /// For every integer dtype. Arithmetic wraps.
    I64,
    /// For `bool`.
    Bool,
}

impl Kind {
    /// The kind that `dtype` widens to.
    pub const fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::BF16 | DType::F16 => Self::F32,
            DType::F64 => Self::F64,
            DType::I64 | DType::I32 | DType::U8 => Self::I64,
            DType::Bool => Self::Bool,
        }
    }

    /// The dtype that holds every value of this kind.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I64 => DType::I64,
            Self::Bool => DType::Bool,
        }
    }

    /// Whether this is a floating-point kind.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }
}

/// One value of some [`Kind`]. Numbers compare and hash by their bits, so that expressions can be map keys.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "one variant for each kind")]
pub enum Number {
    F32(f32),
    F64(f64),
    I64(i64),
    Bool(bool),
}

impl Number {
    /// The kind of this value.
    #[inline]
    pub fn kind(self) -> Kind {
        match self {
            Self::F32(_) => Kind::F32,
            Self::F64(_) => Kind::F64,
            Self::I64(_) => Kind::I64,
            Self::Bool(_) => Kind::Bool,
        }
    }

    /// The nearest `f64`.
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Self::F32(x) => x.into(),
            Self::F64(x) => x,
            Self::I64(x) => x as f64,
            Self::Bool(x) => x.into(),
        }
    }

    /// The nearest `f32`.
    #[inline]
    pub fn to_f32(self) -> f32 {
        match self {
            Self::F32(x) => x,
            Self::I64(x) => x as f32,
            _ => self.to_f64() as f32,
        }
    }

    /// The value rounded towards zero. Floats saturate, and NaN gives 0.
    #[inline]
    pub fn to_i64(self) -> i64 {
        match self {
            Self::I64(x) => x,
            _ => self.to_f64() as i64,
        }
    }

    /// Whether the value is other than zero. NaN is.
    #[inline]
    pub fn to_bool(self) -> bool {
        match self {
            Self::Bool(x) => x,
            _ => self.to_f64() != 0.0,
        }
    }

    /// What reading the value back would give after storing it as `dtype`. Narrow integers wrap.
    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32(self.to_f32()),
            DType::F64 => Self::F64(self.to_f64()),
            DType::BF16 => Self::F32(bf16::from_f32(self.to_f32()).to_f32()),
            DType::F16 => Self::F32(f16::from_f32(self.to_f32()).to_f32()),
            DType::I64 => Self::I64(self.to_i64()),
            DType::I32 => Self::I64((self.to_i64() as i32).into()),
            DType::U8 => Self::I64((self.to_i64() as u8).into()),
            DType::Bool => Self::Bool(self.to_bool()),
        }
    }

    /// Reads the element at the start of `bytes`, in native byte order.
    #[inline]
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        fn head<const N: usize>(bytes: &[u8]) -> [u8; N] {
            *bytes.first_chunk().expect("the bytes hold a whole element")
        }
        match dtype {
            DType::F32 => Self::F32(f32::from_ne_bytes(head(bytes))),
            DType::F64 => Self::F64(f64::from_ne_bytes(head(bytes))),
            DType::BF16 => Self::F32(bf16::from_ne_bytes(head(bytes)).to_f32()),
            DType::F16 => Self::F32(f16::from_ne_bytes(head(bytes)).to_f32()),
            DType::I64 => Self::I64(i64::from_ne_bytes(head(bytes))),
            DType::I32 => Self::I64(i32::from_ne_bytes(head(bytes)).into()),
            DType::U8 => Self::I64(bytes[0].into()),
            DType::Bool => Self::Bool(bytes[0] != 0),
        }
    }

    /// Stores the value as `dtype` at the start of `bytes`, in native byte order.
    #[inline]
    pub fn write(self, dtype: DType, bytes: &mut [u8]) {
        match dtype {
            DType::F32 => bytes[..4].copy_from_slice(&self.to_f32().to_ne_bytes()),
            DType::F64 => bytes[..8].copy_from_slice(&self.to_f64().to_ne_bytes()),
            DType::BF16 => bytes[..2].copy_from_slice(&bf16::from_f32(self.to_f32()).to_ne_bytes()),
            DType::F16 => bytes[..2].copy_from_slice(&f16::from_f32(self.to_f32()).to_ne_bytes()),
            DType::I64 => bytes[..8].copy_from_slice(&self.to_i64().to_ne_bytes()),
            DType::I32 => bytes[..4].copy_from_slice(&(self.to_i64() as i32).to_ne_bytes()),
            DType::U8 => bytes[0] = self.to_i64() as u8,
            DType::Bool => bytes[0] = self.to_bool().into(),
        }
    }

    fn key(self) -> (Kind, u64) {
        match self {
            Self::I64(x) => (Kind::I64, x as u64),
            _ => (self.kind(), self.to_f64().to_bits()),
        }
    }
}

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Number {}

impl Hash for Number {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32(x) => write!(f, "{x:?}"),
            Self::F64(x) => write!(f, "{x:?}"),
            Self::I64(x) => write!(f, "{x}"),
            Self::Bool(x) => write!(f, "{x}"),
        }
    }
}

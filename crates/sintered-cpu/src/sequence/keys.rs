//! Turns elements of any dtype into *keys*: signed integers of 32 or 64 bits that are in the order that is sought.
//!
//! Sorting and searching then need only two versions, and no comparison has to mind NaN, -0 or the direction.

use std::ops::{BitXor, Range};

use bytemuck::Pod;
use half::{bf16, f16};
use sintered_ir::DType;
use sintered_ir::backend::NoKernel;

use super::vectorised;
use crate::kernel::OTHER_DTYPE;
use crate::simd::Isa;

pub(crate) trait Key: Pod + Ord + Send + Sync + BitXor<Output = Self> + From<i32> + Into<i64> {
    const MIN: Self;
    const MAX: Self;

    /// The key plus one if `condition` holds. Counting in keys keeps a vector's lanes in place.
    fn plus(self, condition: bool) -> Self;
}

macro_rules! keys {
    ($($key:ty)*) => {$(
        impl Key for $key {
            const MIN: Self = Self::MIN;
            const MAX: Self = Self::MAX;

            #[inline(always)]
            fn plus(self, condition: bool) -> Self {
                self.wrapping_add(condition.into())
            }
        }
    )*};
}

keys!(i32 i64);

trait Element: Pod {
    type Key: Key;

    /// The key for rising order, and whether the element is NaN.
    fn key(self) -> (Self::Key, bool);
}

macro_rules! elements {
    (floats: $($float:ty: $signed:ty => $key:ty),*; integers: $($integer:ty => $integer_key:ty),*) => {
        $(impl Element for $float {
            type Key = $key;

            /// A float's bits are a sign and a magnitude. As a two's complement number, -0 equals 0.
            #[inline(always)]
            fn key(self) -> ($key, bool) {
                let bits = <$key>::from(self.to_bits().cast_signed());
                let magnitude = bits & <$key>::from(<$signed>::MAX);
                let infinity = <$key>::from(Self::INFINITY.to_bits().cast_signed());
                (if bits < 0 { -magnitude } else { magnitude }, magnitude > infinity)
            }
        })*
        $(impl Element for $integer {
            type Key = $integer_key;

            #[inline(always)]
            fn key(self) -> ($integer_key, bool) {
                (self.into(), false)
            }
        })*
    };
}

elements! {
    floats: f32: i32 => i32, f64: i64 => i64, bf16: i16 => i32, f16: i16 => i32;
    integers: i64 => i64, i32 => i32, u8 => i32
}

/// Which elements get the least keys.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub largest_first: bool,
    pub nan_first: bool,
}

/// Reads the elements of one dtype as keys.
#[derive(Clone, Copy)]
pub(crate) struct KeyReader<K> {
    pub isa: Isa,
    /// All ones to reverse the order.
    flip: K,
    nan: K,
    read: fn(&Self, &[u8], usize, usize, &mut [K]),
}

/// A reader of keys of either width.
pub(crate) enum AnyKeyReader {
    Narrow(KeyReader<i32>),
    Wide(KeyReader<i64>),
}

impl AnyKeyReader {
    pub fn new(isa: Isa, dtype: DType, order: Order) -> Result<Self, NoKernel> {
        Ok(match dtype {
            DType::F32 => Self::Narrow(KeyReader::of::<f32>(isa, order)),
            DType::BF16 => Self::Narrow(KeyReader::of::<bf16>(isa, order)),
            DType::F16 => Self::Narrow(KeyReader::of::<f16>(isa, order)),
            DType::I32 => Self::Narrow(KeyReader::of::<i32>(isa, order)),
            DType::U8 | DType::Bool => Self::Narrow(KeyReader::of::<u8>(isa, order)),
            DType::F64 => Self::Wide(KeyReader::of::<f64>(isa, order)),
            DType::I64 => Self::Wide(KeyReader::of::<i64>(isa, order)),
            _ => return Err(OTHER_DTYPE),
        })
    }
}

impl<K: Key> KeyReader<K> {
    fn of<T: Element<Key = K>>(isa: Isa, order: Order) -> Self {
        let flip = K::from(-i32::from(order.largest_first));
        Self { isa, flip, nan: if order.nan_first { K::MIN } else { K::MAX }, read: Self::read_as::<T> }
    }

    /// Fills `keys` from the elements of `x` that start at `first` and lie `step` apart.
    #[inline(always)]
    pub fn read(&self, x: &[u8], first: usize, step: usize, keys: &mut [K]) {
        (self.read)(self, x, first, step, keys);
    }

    fn read_as<T: Element<Key = K>>(&self, x: &[u8], first: usize, step: usize, keys: &mut [K]) {
        let (x, flip, nan) = (&bytemuck::cast_slice::<u8, T>(x)[first..], self.flip, self.nan);
        if step == 1 {
            return vectorised!(self.isa, convert(&x[..keys.len()], flip, nan, keys));
        }
        // Gathering the elements first leaves the conversion to vectors.
        let mut strip = [T::zeroed(); 128];
        assert!(keys.is_empty() || (keys.len() - 1) * step < x.len());
        for (index, keys) in keys.chunks_mut(strip.len()).enumerate() {
            let (mut at, strip) = (index * strip.len() * step, &mut strip[..keys.len()]);
            for element in strip.iter_mut() {
                // SAFETY: the last element was checked above.
                (*element, at) = (unsafe { *x.get_unchecked(at) }, at + step);
            }
            self.read_as::<T>(bytemuck::cast_slice(strip), 0, 1, keys);
        }
    }
}

/// The compiler's own loop would leave up to 63 elements to scalar code, which is most of a short row. So whole blocks
/// follow it, and the last overlaps the one before.
#[inline(always)]
fn convert<T: Element>(x: &[T], flip: T::Key, nan: T::Key, keys: &mut [T::Key]) {
    const BLOCK: usize = 16;
    let key = |x: T| {
        let (rising, is_nan) = x.key();
        std::hint::select_unpredictable(is_nan, nan, rising ^ flip)
    };
    let whole = if keys.len() < BLOCK { keys.len() } else { keys.len() / (4 * BLOCK) * (4 * BLOCK) };
    keys[..whole].iter_mut().zip(x).for_each(|(to, &x)| *to = key(x));
    for start in (whole..keys.len()).step_by(BLOCK) {
        let start = start.min(keys.len() - BLOCK);
        let block: [T; BLOCK] = x[start..start + BLOCK].try_into().expect("it has this length");
        keys[start..start + BLOCK].iter_mut().zip(block).for_each(|(to, x)| *to = key(x));
    }
}

/// The keys that are tested at once.
pub(crate) const GROUP: usize = 32;

/// A bit for each of up to [`GROUP`] keys, which is set if it passes the test.
#[inline(always)]
pub(crate) fn passing<K: Key>(keys: &[K], test: impl Fn(K) -> bool) -> u64 {
    let bit = |mask: u32, (position, &key): (usize, &K)| mask | u32::from(test(key)) << position;
    match <&[K; GROUP]>::try_from(keys) {
        Ok(group) => group.iter().enumerate().fold(0, bit).into(),
        Err(_) => keys.iter().enumerate().fold(0, bit).into(),
    }
}

#[inline(always)]
pub(crate) fn least<K: Key>(keys: &[K]) -> K {
    keys.iter().fold(K::MAX, |least, &key| least.min(key))
}

/// From the least key to the greatest.
#[inline(always)]
pub(crate) fn extremes<K: Key>(keys: &[K]) -> Range<K> {
    keys.iter().fold(K::MAX..K::MIN, |range, &key| range.start.min(key)..range.end.max(key))
}

/// The position of the key that equals `wanted` and has `earlier` equal ones before it.
#[inline(always)]
pub(crate) fn position_of<K: Key>(keys: &[K], wanted: K, mut earlier: usize) -> usize {
    for (index, group) in keys.chunks(GROUP).enumerate() {
        let equal = passing(group, |key| key == wanted);
        if equal == 0 {
            continue;
        }
        match super::set_bits(equal).nth(earlier) {
            Some(position) => return index * GROUP + position,
            None => earlier -= equal.count_ones() as usize,
        }
    }
    unreachable!("the key was found among these")
}

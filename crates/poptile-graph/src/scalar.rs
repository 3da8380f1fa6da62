//! Single numbers, apart from any dtype.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};

use crate::DType;

/// A real number as Python has it. Equality is by bits, so NaN equals itself and `0.0` is not
/// `-0.0`. With a complex dtype, it stands for one part of an element.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// A truth value.
    Bool(bool),
    /// An integer. A `u64` above `i64::MAX` is held as its two's complement.
    Int(i64),
    /// A real number.
    Float(f64),
}

impl Scalar {
    /// The value as a float.
    pub fn to_f64(self) -> f64 {
        match self {
            Scalar::Bool(value) => f64::from(value),
            Scalar::Int(value) => value as f64,
            Scalar::Float(value) => value,
        }
    }

    /// The value as an integer, truncated towards zero.
    pub fn to_i64(self) -> i64 {
        match self {
            Scalar::Bool(value) => i64::from(value),
            Scalar::Int(value) => value,
            Scalar::Float(value) => value as i64,
        }
    }

    /// The value converted to `dtype`, in the first `dtype.size()` bytes, little-endian.
    pub fn to_bytes(self, dtype: DType) -> [u8; 8] {
        let bits = match dtype.part() {
            DType::Bool => u64::from(self.to_f64() != 0.0),
            // PyTorch reaches the 16-bit floats through f32.
            DType::F16 => f16::from_f32(self.to_f64() as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(self.to_f64() as f32).to_bits().into(),
            DType::F32 => (self.to_f64() as f32).to_bits().into(),
            DType::F64 => self.to_f64().to_bits(),
            DType::U4 => self.to_i64() as u64 & 15,
            DType::I4 => (self.to_i64() << 60 >> 60) as u64,
            other => match other.float8() {
                Some(format) => format.encode(self.to_f64() as f32).into(),
                None => self.to_i64() as u64,
            },
        };
        bits.to_le_bytes()
    }

    /// Reads one element of `dtype` from the start of `bytes`.
    pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Scalar {
        let (dtype, mut word) = (dtype.part(), [0; 8]);
        word[..dtype.size()].copy_from_slice(&bytes[..dtype.size()]);
        let bits = u64::from_le_bytes(word);
        match dtype {
            DType::Bool => Scalar::Bool(bits != 0),
            DType::F16 => Scalar::Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Scalar::Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Scalar::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Scalar::Float(f64::from_bits(bits)),
            DType::I8 => Scalar::Int((bits as i8).into()),
            DType::I16 => Scalar::Int((bits as i16).into()),
            DType::I32 => Scalar::Int((bits as i32).into()),
            DType::U4 => Scalar::Int(bits as i64 & 15),
            DType::I4 => Scalar::Int((bits as i64) << 60 >> 60),
            other => match other.float8() {
                Some(format) => Scalar::Float(format.decode(bits as u8).into()),
                None => Scalar::Int(bits as i64),
            },
        }
    }

    /// The value that an element of `dtype` holds after this one is stored in it.
    pub fn cast(self, dtype: DType) -> Scalar {
        Scalar::from_bytes(dtype, &self.to_bytes(dtype))
    }

    /// The number with the fewest digits that `dtype` stores as it does this one, for printing.
    pub fn shortest(self, dtype: DType) -> Scalar {
        match self.cast(dtype) {
            Scalar::Float(value) if dtype.part() != DType::F64 => {
                let short = (value as f32).to_string().parse().map_or(self, Scalar::Float);
                if short.cast(dtype) == Scalar::Float(value) { short } else { Scalar::Float(value) }
            }
            exact => exact,
        }
    }

    /// The least value of `dtype`: minus infinity for a float that has it.
    pub fn lowest(dtype: DType) -> Scalar {
        match dtype {
            _ if dtype.is_float() => Scalar::Float(-Scalar::highest(dtype).to_f64()),
            _ if dtype.is_signed() => Scalar::Int(i64::MIN >> (64 - dtype.bits())),
            _ => Scalar::Int(0).cast(dtype),
        }
    }

    /// The greatest value of `dtype`: infinity for a float that has it.
    pub fn highest(dtype: DType) -> Scalar {
        match dtype {
            _ if dtype.float8().is_some_and(|format| !format.has_infinity()) => {
                Scalar::Float(dtype.float_format().map_or(0.0, |format| format.greatest))
            }
            _ if dtype.is_float() => Scalar::Float(f64::INFINITY),
            _ if dtype.is_signed() => Scalar::Int(i64::MAX >> (64 - dtype.bits())),
            _ => Scalar::Int(-1).cast(dtype),
        }
    }

    fn key(self) -> (u8, u64) {
        match self {
            Scalar::Bool(value) => (0, value.into()),
            Scalar::Int(value) => (1, value as u64),
            Scalar::Float(value) => (2, value.to_bits()),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Scalar::Bool(value) => write!(f, "{value}"),
            Scalar::Int(value) => write!(f, "{value}"),
            Scalar::Float(value) if value.is_nan() => f.write_str("nan"),
            // `Debug` keeps the `.0` that tells a float from an integer.
            Scalar::Float(value) => write!(f, "{value:?}"),
        }
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Scalar::Bool(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Scalar::Int(value)
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Scalar::Float(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_those_of_the_rust_types() {
        assert_eq!(Scalar::lowest(DType::I16), Scalar::Int(i16::MIN.into()));
        assert_eq!(Scalar::highest(DType::I32), Scalar::Int(i32::MAX.into()));
        assert_eq!(Scalar::highest(DType::U8), Scalar::Int(255));
        assert_eq!(Scalar::highest(DType::Bool), Scalar::Bool(true));
        assert_eq!(Scalar::lowest(DType::Bool), Scalar::Bool(false));
    }

    #[test]
    fn a_cast_wraps_integers_and_rounds_floats() {
        assert_eq!(Scalar::Int(200).cast(DType::I8), Scalar::Int(-56));
        assert_eq!(Scalar::Float(2049.0).cast(DType::F16), Scalar::Float(2048.0));
        assert_eq!(Scalar::Float(0.1).cast(DType::F32).shortest(DType::F32).to_string(), "0.1");
    }
}

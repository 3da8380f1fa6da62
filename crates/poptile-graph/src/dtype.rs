//! Element types, and the table of what is known about each.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use self::Category::{Complex, Float, Signed, Truth, Unsigned};
use crate::float8::{self, Float8};
use crate::{Error, invalid};

/// Declares [`DType`] and its table, so that a dtype's position is that of its row.
macro_rules! dtypes {
    ($(
        $(#[$doc:meta])*
        $dtype:ident: $name:literal, $bits:literal, $category:expr,
        $onnx:literal, $script:expr, $export:expr, $pickle:literal;
    )*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $dtype),*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(DType::$dtype),*];
        }

        const TABLE: &[Row] = &[$(Row {
            name: $name,
            bits: $bits,
            category: $category,
            codes: FileCodes { onnx: $onnx, script: $script, export: $export, pickle: $pickle },
        }),*];
    };
}

// The columns are the name, the bits, the category, and then the fields of `FileCodes`.
dtypes! {
    /// One byte: zero is false, anything else true.
    Bool: "bool",   8, Truth,                9, 11, 12, "torch.BoolStorage";
    /// Unsigned, 8 bits.
    U8:   "u8",     8, Unsigned,             2,  0,  1, "torch.ByteStorage";
    /// Unsigned, 16 bits.
    U16:  "u16",   16, Unsigned,             4, 27, 28, "torch.uint16";
    /// Unsigned, 32 bits.
    U32:  "u32",   32, Unsigned,            12, 28, 34, "torch.uint32";
    /// Unsigned, 64 bits.
    U64:  "u64",   64, Unsigned,            13, 29, 35, "torch.uint64";
    /// Signed, 8 bits.
    I8:   "i8",     8, Signed,               3,  1,  2, "torch.CharStorage";
    /// Signed, 16 bits.
    I16:  "i16",   16, Signed,               5,  2,  3, "torch.ShortStorage";
    /// Signed, 32 bits.
    I32:  "i32",   32, Signed,               6,  3,  4, "torch.IntStorage";
    /// Signed, 64 bits.
    I64:  "i64",   64, Signed,               7,  4,  5, "torch.LongStorage";
    /// IEEE half precision.
    F16:  "f16",   16, float(11, 15),       10,  5,  6, "torch.HalfStorage";
    /// bfloat16: the upper half of an `f32`.
    BF16: "bf16",  16, float(8, 127),       16, 15, 13, "torch.BFloat16Storage";
    /// IEEE single precision.
    F32:  "f32",   32, float(24, 127),       1,  6,  7, "torch.FloatStorage";
    /// IEEE double precision.
    F64:  "f64",   64, float(53, 1023),     11,  7,  8, "torch.DoubleStorage";
    /// Complex: an `f32` real part, and then the imaginary part.
    C64:  "c64",   64, Complex(DType::F32), 14,  9, 10, "torch.ComplexFloatStorage";
    /// Complex, with `f64` parts.
    C128: "c128", 128, Complex(DType::F64), 15, 10, 11, "torch.ComplexDoubleStorage";
    /// An 8-bit float with 4 bits of exponent, and no infinity. Its greatest number is 448.
    F8E4M3FN:   "f8e4m3fn",   8, ranged(4, -6, 448.0),     17, 24, 29, "torch.float8_e4m3fn";
    /// The same without a negative zero, as the chip has it. Its greatest number is 240.
    F8E4M3FNUZ: "f8e4m3fnuz", 8, ranged(4, -7, 240.0),     18, 26, 31, "torch.float8_e4m3fnuz";
    /// An 8-bit float with 5 bits of exponent: the upper half of an `f16`.
    F8E5M2:     "f8e5m2",     8, float(3, 15),             19, 23, 30, "torch.float8_e5m2";
    /// The same without infinities and a negative zero, as the chip has it.
    F8E5M2FNUZ: "f8e5m2fnuz", 8, ranged(3, -15, 57344.0), 20, 25, 32, "torch.float8_e5m2fnuz";
    /// Unsigned, 4 bits. A tensor has a byte for each element, but a frozen weight on the tiles is packed.
    U4:   "u4",     4, Unsigned,            21, NONE, NONE, "torch.uint4";
    /// Signed, 4 bits, and stored likewise.
    I4:   "i4",     4, Signed,              22, NONE, NONE, "torch.int4";
}

/// The code of a dtype that a kind of file cannot hold.
const NONE: i64 = i64::MIN;

struct Row {
    name: &'static str,
    bits: usize,
    category: Category,
    codes: FileCodes,
}

/// An integer's range follows from its category and its bits.
enum Category {
    Truth,
    Unsigned,
    Signed,
    Float(FloatFormat),
    /// With the dtype of each part.
    Complex(DType),
}

/// What model files call a dtype.
pub struct FileCodes {
    /// In ONNX's `TensorProto.DataType`.
    pub onnx: i64,
    /// In `c10::ScalarType`, which TorchScript prints.
    pub script: i64,
    /// In the schema of `torch.export`.
    pub export: i64,
    /// The storage class that a pickle names or, where there is none, the dtype.
    pub pickle: &'static str,
}

/// The precision and the range of a float dtype.
#[derive(Clone, Copy)]
pub struct FloatFormat {
    /// The bits of the significand, with the implicit one.
    pub digits: i32,
    /// The step above 1.
    pub epsilon: f64,
    /// The least positive number that has all its digits.
    pub least_normal: f64,
    /// The greatest finite number.
    pub greatest: f64,
}

/// A float in IEEE's layout, whose greatest exponent is `exponent`.
const fn float(digits: i32, exponent: i32) -> Category {
    ranged(digits, 1 - exponent, (2.0 - two_to(1 - digits)) * two_to(exponent))
}

/// A float whose least normal number has this `exponent`.
const fn ranged(digits: i32, exponent: i32, greatest: f64) -> Category {
    let (epsilon, least_normal) = (two_to(1 - digits), two_to(exponent));
    Float(FloatFormat { digits, epsilon, least_normal, greatest })
}

const fn two_to(power: i32) -> f64 {
    f64::from_bits(((power + 1023) as u64) << 52)
}

impl FloatFormat {
    /// The greatest power of two.
    pub fn top(self) -> f64 {
        self.ulp(self.greatest) / self.epsilon
    }

    /// The step between the numbers around `value`.
    #[inline]
    pub fn ulp(self, value: f64) -> f64 {
        let power_of_two = f64::from_bits(value.to_bits() & f64::INFINITY.to_bits());
        power_of_two.max(self.least_normal) * self.epsilon
    }
}

impl DType {
    const fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    /// Bits per element.
    #[inline]
    pub const fn bits(self) -> usize {
        self.row().bits
    }

    /// The bytes that so many consecutive elements take, or `usize::MAX` if that is less.
    #[inline]
    pub const fn bytes(self, elements: usize) -> usize {
        elements.saturating_mul(self.bits().div_ceil(8))
    }

    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        self.bytes(1)
    }

    /// The name in stage text, such as `f32`.
    pub const fn name(self) -> &'static str {
        self.row().name
    }

    #[doc(hidden)]
    pub const fn codes(self) -> &'static FileCodes {
        &self.row().codes
    }

    /// The dtype whose codes pass `test`.
    #[doc(hidden)]
    pub fn with_code(test: impl Fn(&FileCodes) -> bool) -> Option<DType> {
        DType::ALL.iter().copied().find(|dtype| test(dtype.codes()))
    }

    /// The format of a real floating-point type.
    #[doc(hidden)]
    pub const fn float_format(self) -> Option<FloatFormat> {
        if let Float(format) = self.row().category { Some(format) } else { None }
    }

    /// The bits of an 8-bit float.
    #[doc(hidden)]
    #[inline]
    pub fn float8(self) -> Option<&'static Float8> {
        match self {
            DType::F8E4M3FN => Some(&float8::E4M3FN),
            DType::F8E4M3FNUZ => Some(&float8::E4M3FNUZ),
            DType::F8E5M2 => Some(&float8::E5M2),
            DType::F8E5M2FNUZ => Some(&float8::E5M2FNUZ),
            _ => None,
        }
    }

    /// Whether this is a real floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.row().category, Float(_))
    }

    /// Whether this is a complex type.
    pub const fn is_complex(self) -> bool {
        matches!(self.row().category, Complex(_))
    }

    /// The type of each part of a complex number. A real type is its own part.
    pub const fn part(self) -> DType {
        if let Complex(part) = self.row().category { part } else { self }
    }

    /// The complex type of this precision: `C128` for `F64` parts, or else `C64`.
    #[doc(hidden)]
    pub const fn complex(self) -> DType {
        if matches!(self.part(), DType::F64) { DType::C128 } else { DType::C64 }
    }

    /// Whether this is an integer type. `Bool` is not.
    pub const fn is_integer(self) -> bool {
        matches!(self.row().category, Signed | Unsigned)
    }

    /// Whether this type holds negative numbers.
    pub const fn is_signed(self) -> bool {
        !matches!(self.row().category, Truth | Unsigned)
    }

    /// The type that arithmetic on this one is carried out in: `F32` for narrower floats.
    pub const fn accumulator(self) -> DType {
        if self.is_float() && self.bits() < 32 { DType::F32 } else { self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// `f8` is short for `f8e4m3fnuz`.
    fn from_str(name: &str) -> Result<Self, Error> {
        let name = if name == "f8" { DType::F8E4M3FNUZ.name() } else { name };
        DType::ALL.iter().copied().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let names: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
            invalid!("unknown dtype `{name}`; the dtypes are {}", names.join(", "))
        })
    }
}

/// A Rust type that tensors can hold.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The matching dtype.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    bool => Bool, u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32,
    i64 => I64, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floats_have_the_limits_of_their_rust_types() {
        macro_rules! check {
            ($($rust:ty),*) => {$(
                let format = <$rust>::DTYPE.float_format().unwrap();
                assert_eq!(<$rust>::DTYPE.size(), size_of::<$rust>());
                assert_eq!(format.digits as u32, <$rust>::MANTISSA_DIGITS);
                assert_eq!(
                    [format.epsilon, format.least_normal, format.greatest],
                    [<$rust>::EPSILON, <$rust>::MIN_POSITIVE, <$rust>::MAX].map(f64::from),
                );
            )*};
        }
        check!(f16, bf16, f32, f64);
    }

    #[test]
    fn a_count_of_bytes_saturates() {
        assert_eq!(DType::C128.bytes(3), 48);
        assert_eq!(DType::U8.bytes(usize::MAX - 1), usize::MAX - 1);
        assert_eq!(DType::F16.bytes(usize::MAX - 1), usize::MAX);
    }
}

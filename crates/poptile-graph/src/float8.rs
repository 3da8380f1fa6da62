//! The bits of the 8-bit floats, with PyTorch's rounding.

/// One format of 8-bit floats.
pub struct Float8 {
    /// The stored bits of the significand.
    fraction: u32,
    bias: i32,
    kind: Kind,
    /// The number that each byte stands for.
    numbers: [f32; 256],
}

/// What a format has besides finite numbers.
#[derive(Clone, Copy)]
enum Kind {
    /// Infinities and NaNs, as in IEEE 754.
    Ieee,
    /// A NaN of each sign. What is too large becomes the greatest number.
    Finite,
    /// One NaN, in place of the negative zero. What is too large becomes that.
    UnsignedZero,
}

pub(crate) static E4M3FN: Float8 = Float8::new(3, 7, Kind::Finite);
pub(crate) static E4M3FNUZ: Float8 = Float8::new(3, 8, Kind::UnsignedZero);
pub(crate) static E5M2: Float8 = Float8::new(2, 15, Kind::Ieee);
pub(crate) static E5M2FNUZ: Float8 = Float8::new(2, 16, Kind::UnsignedZero);

const SIGN: u8 = 0x80;
/// A NaN that carries its byte in its lowest bits, so that a view as another dtype keeps that.
const KEPT_NAN: u32 = 0x7fc0_f800;

impl Float8 {
    const fn new(fraction: u32, bias: i32, kind: Kind) -> Float8 {
        let (mut numbers, mut byte) = ([f32::NAN; 256], 0);
        while byte < SIGN as usize {
            let (exponent, digits) = ((byte >> fraction) as i32, byte % (1 << fraction));
            let (exponent, digits) =
                if exponent == 0 { (1, digits) } else { (exponent, digits + (1 << fraction)) };
            numbers[byte] = match (kind, byte) {
                (Kind::Ieee, 0x7c) => f32::INFINITY,
                (Kind::Ieee, 0x7d..0x7f) => f32::from_bits(KEPT_NAN | byte as u32),
                (Kind::Ieee | Kind::Finite, 0x7f) => f32::NAN,
                _ => digits as f32 * two_to(exponent - bias - fraction as i32),
            };
            numbers[byte + SIGN as usize] = -numbers[byte];
            byte += 1;
        }
        if let Kind::UnsignedZero = kind {
            numbers[SIGN as usize] = f32::NAN;
        }
        Float8 { fraction, bias, kind, numbers }
    }

    /// The number that `byte` stands for.
    #[inline]
    pub fn decode(&self, byte: u8) -> f32 {
        self.numbers[usize::from(byte)]
    }

    /// The nearest number to `value`. Ties go to the even one.
    #[inline]
    pub fn encode(&self, value: f32) -> u8 {
        let (size, sign) = (value.abs(), if value.is_sign_negative() { SIGN } else { 0 });
        let code = if size < two_to(1 - self.bias) {
            (size * two_to(self.bias - 1 + self.fraction as i32)).round_ties_even() as u32
        } else {
            let (bits, dropped) = (size.to_bits(), 23 - self.fraction);
            let rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
            rounded - ((127 - self.bias as u32) << self.fraction)
        };
        match self.kind {
            Kind::UnsignedZero if code > 0x7f => SIGN,
            Kind::UnsignedZero if code == 0 => 0,
            Kind::UnsignedZero => sign | code as u8,
            Kind::Ieee if matches!(size.to_bits() ^ KEPT_NAN, 0x7d | 0x7e) => {
                sign | size.to_bits() as u8
            }
            _ if value.is_nan() => sign | 0x7f,
            Kind::Finite => sign | code.min(0x7e) as u8,
            Kind::Ieee => sign | code.min(0x7c) as u8,
        }
    }

    /// Whether it has infinities.
    pub fn has_infinity(&self) -> bool {
        matches!(self.kind, Kind::Ieee)
    }
}

const fn two_to(power: i32) -> f32 {
    f32::from_bits(((power + 127) as u32) << 23)
}

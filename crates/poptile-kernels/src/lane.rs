//! The types that arithmetic is done in, and moving stored elements into and out of them.
//!
//! The real dtypes share five lane types: the narrow floats compute as `f32`, every integer but
//! `u64` as `i64`, and `bool` as a `u8` of 0 or 1.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use poptile_graph::{DType, Scalar, bf16};

use crate::binary16;

/// How many elements are worked on at a time: enough to hide dispatch, few enough for L1.
pub(crate) const CHUNK: usize = 256;

/// The start and the length of each chunk of `0..total`.
pub(crate) fn chunks(total: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..total).step_by(CHUNK).map(move |start| (start, CHUNK.min(total - start)))
}

/// How many elements make one step of a loop. Loops over a chunk round their length up to it.
pub(crate) const GROUP: usize = 16;

/// Room for [`CHUNK`] lanes of any type.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Chunk([u64; CHUNK]);

impl Chunk {
    #[inline(always)]
    pub fn lanes<L: Lane>(&self) -> &[L] {
        &cast_slice(&self.0)[..CHUNK]
    }

    #[inline(always)]
    pub fn lanes_mut<L: Lane>(&mut self) -> &mut [L] {
        &mut cast_slice_mut(&mut self.0)[..CHUNK]
    }
}

/// Evaluates `$body` with `$lane` as the lane type of `$dtype`.
macro_rules! with_lane {
    ($dtype:expr, $lane:ident => $body:expr) => {
        match $dtype {
            poptile_graph::DType::Bool => with_lane!(@ u8, $lane, $body),
            poptile_graph::DType::U64 => with_lane!(@ u64, $lane, $body),
            poptile_graph::DType::F64 => with_lane!(@ f64, $lane, $body),
            dtype if dtype.is_float() => with_lane!(@ f32, $lane, $body),
            _ => with_lane!(@ i64, $lane, $body),
        }
    };
    (@ $ty:ty, $lane:ident, $body:expr) => {{
        type $lane = $ty;
        $body
    }};
}
pub(crate) use with_lane;

/// A type that arithmetic is done in.
pub(crate) trait Lane: Pod + PartialOrd {
    /// The dtype whose stored elements are lanes as they stand, if there is one.
    const NATIVE: Option<DType>;

    /// Reads `lanes.len()` elements of `dtype`, `stride` apart from position `at`.
    fn load(dtype: DType, bytes: &[u8], at: usize, stride: usize, lanes: &mut [Self]);

    /// Writes `lanes` as elements of `dtype`, `stride` apart from position `at`.
    fn store(dtype: DType, bytes: &mut [u8], at: usize, stride: usize, lanes: &[Self]);

    /// Rounds or wraps each lane to what `dtype` can hold.
    fn narrow(_dtype: DType, _lanes: &mut [Self]) {}

    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn from_u64(value: u64) -> Self;

    /// Converts to another lane type, with one rounding at most.
    fn cast<To: Lane>(self) -> To;

    fn from_scalar(value: Scalar) -> Self {
        match value {
            Scalar::Float(value) => Self::from_f64(value),
            other => Self::from_i64(other.to_i64()),
        }
    }
}

/// Rows are short, so this goes in whole groups, the last of which overlaps the one before.
#[inline(always)]
fn convert<From: Copy, To: Copy>(from: &[From], to: &mut [To], each: impl Fn(From) -> To) {
    let (Some(&last), Some(end)) = (from.last_chunk::<GROUP>(), to.last_chunk_mut::<GROUP>())
    else {
        const HALF: usize = GROUP / 2;
        let Some(second) = from.len().checked_sub(HALF) else {
            return from.iter().zip(to).for_each(|(&from, to)| *to = each(from));
        };
        for at in [0, second] {
            let half: [From; HALF] = from[at..][..HALF].try_into().expect("it has that length");
            to[at..][..HALF].iter_mut().zip(half).for_each(|(to, from)| *to = each(from));
        }
        return;
    };
    end.iter_mut().zip(last).for_each(|(to, from)| *to = each(from));
    if from.len() > GROUP {
        for (&from, to) in from.as_chunks::<GROUP>().0.iter().zip(to.as_chunks_mut::<GROUP>().0) {
            to.iter_mut().zip(from).for_each(|(to, from)| *to = each(from));
        }
    }
}

#[inline(always)]
fn load_as<S: Pod, L: Copy>(
    bytes: &[u8],
    at: usize,
    stride: usize,
    lanes: &mut [L],
    widen: impl Fn(S) -> L,
) {
    let stored = &cast_slice::<u8, S>(bytes)[at..];
    match stride {
        0 => lanes.fill(widen(stored[0])),
        1 => convert(&stored[..lanes.len()], lanes, widen),
        _ => lanes.iter_mut().enumerate().for_each(|(i, to)| *to = widen(stored[i * stride])),
    }
}

#[inline(always)]
fn store_as<S: Pod, L: Copy>(
    bytes: &mut [u8],
    at: usize,
    stride: usize,
    lanes: &[L],
    narrow: impl Fn(L) -> S,
) {
    let stored = &mut cast_slice_mut::<u8, S>(bytes)[at..];
    match stride {
        1 => convert(lanes, &mut stored[..lanes.len()], narrow),
        _ => lanes.iter().enumerate().for_each(|(i, &from)| stored[i * stride] = narrow(from)),
    }
}

macro_rules! conversions {
    ($lane:ty, $widest:ty, $from:ident) => {
        #[inline(always)]
        fn from_f64(value: f64) -> Self {
            value as $lane
        }

        #[inline(always)]
        fn from_i64(value: i64) -> Self {
            value as $lane
        }

        #[inline(always)]
        fn from_u64(value: u64) -> Self {
            value as $lane
        }

        #[inline(always)]
        fn cast<To: Lane>(self) -> To {
            To::$from(self as $widest)
        }
    };
}

macro_rules! native_lane {
    ($lane:ty, $dtype:ident, $from:ident) => {
        impl Lane for $lane {
            const NATIVE: Option<DType> = Some(DType::$dtype);

            #[inline(always)]
            fn load(_: DType, bytes: &[u8], at: usize, stride: usize, lanes: &mut [Self]) {
                load_as(bytes, at, stride, lanes, |value| value);
            }

            #[inline(always)]
            fn store(_: DType, bytes: &mut [u8], at: usize, stride: usize, lanes: &[Self]) {
                store_as(bytes, at, stride, lanes, |value| value);
            }

            conversions!($lane, $lane, $from);
        }
    };
}

native_lane!(f64, F64, from_f64);
native_lane!(u64, U64, from_u64);

// These stay out of line, since every kernel would otherwise hold copies of them.
#[inline(never)]
fn load_rare(dtype: DType, bytes: &[u8], at: usize, stride: usize, lanes: &mut [f32]) {
    match dtype.float8() {
        Some(format) => load_as(bytes, at, stride, lanes, |byte| format.decode(byte)),
        None => load_as(bytes, at, stride, lanes, bf16::to_f32),
    }
}

#[inline(never)]
fn store_rare(dtype: DType, bytes: &mut [u8], at: usize, stride: usize, lanes: &[f32]) {
    match dtype.float8() {
        Some(format) => store_as(bytes, at, stride, lanes, |lane| format.encode(lane)),
        None => store_as(bytes, at, stride, lanes, bf16::from_f32),
    }
}

#[inline(never)]
fn narrow_rare(dtype: DType, lanes: &mut [f32]) {
    match dtype.float8() {
        Some(format) => lanes.iter_mut().for_each(|it| *it = format.decode(format.encode(*it))),
        None => lanes.iter_mut().for_each(|lane| *lane = bf16::from_f32(*lane).into()),
    }
}

impl Lane for f32 {
    const NATIVE: Option<DType> = Some(DType::F32);

    #[inline(always)]
    fn load(dtype: DType, bytes: &[u8], at: usize, stride: usize, lanes: &mut [f32]) {
        match dtype {
            DType::F32 => load_as(bytes, at, stride, lanes, |value| value),
            DType::F16 => binary16::load(&cast_slice(bytes)[at..], stride, lanes),
            _ => load_rare(dtype, bytes, at, stride, lanes),
        }
    }

    #[inline(always)]
    fn store(dtype: DType, bytes: &mut [u8], at: usize, stride: usize, lanes: &[f32]) {
        match dtype {
            DType::F32 => store_as(bytes, at, stride, lanes, |value| value),
            DType::F16 => binary16::store(&mut cast_slice_mut(bytes)[at..], stride, lanes),
            _ => store_rare(dtype, bytes, at, stride, lanes),
        }
    }

    #[inline(always)]
    fn narrow(dtype: DType, lanes: &mut [f32]) {
        match dtype {
            DType::F16 => _ = binary16::round(lanes),
            DType::F32 => {}
            _ => narrow_rare(dtype, lanes),
        }
    }

    conversions!(f32, f64, from_f64);
}

/// Evaluates `$body` with `$stored` as the Rust type of an integer dtype that computes as `i64`.
macro_rules! with_integer {
    ($dtype:expr, $stored:ident => $body:expr) => {
        match $dtype {
            DType::U4 | DType::U8 => with_lane!(@ u8, $stored, $body),
            DType::U16 => with_lane!(@ u16, $stored, $body),
            DType::U32 => with_lane!(@ u32, $stored, $body),
            DType::I4 | DType::I8 => with_lane!(@ i8, $stored, $body),
            DType::I16 => with_lane!(@ i16, $stored, $body),
            DType::I32 => with_lane!(@ i32, $stored, $body),
            _ => with_lane!(@ i64, $stored, $body),
        }
    };
}

#[allow(clippy::unnecessary_cast, reason = "one of the stored types is `i64` itself")]
impl Lane for i64 {
    const NATIVE: Option<DType> = Some(DType::I64);

    #[inline(never)]
    fn load(dtype: DType, bytes: &[u8], at: usize, stride: usize, lanes: &mut [i64]) {
        with_integer!(dtype, S => load_as(bytes, at, stride, lanes, |value: S| value as i64));
        if dtype.bits() == 4 {
            i64::narrow(dtype, lanes);
        }
    }

    #[inline(never)]
    fn store(dtype: DType, bytes: &mut [u8], at: usize, stride: usize, lanes: &[i64]) {
        match dtype {
            DType::U4 => store_as(bytes, at, stride, lanes, |value| value as u8 & 15),
            DType::I4 => store_as(bytes, at, stride, lanes, |value| (value as i8) << 4 >> 4),
            _ => with_integer!(dtype, S => store_as(bytes, at, stride, lanes, |it| it as S)),
        }
    }

    fn narrow(dtype: DType, lanes: &mut [i64]) {
        let lanes = lanes.iter_mut();
        match dtype {
            DType::U4 => lanes.for_each(|lane| *lane &= 15),
            DType::I4 => lanes.for_each(|lane| *lane = *lane << 60 >> 60),
            _ => with_integer!(dtype, S => lanes.for_each(|lane| *lane = *lane as S as i64)),
        }
    }

    conversions!(i64, i64, from_i64);
}

impl Lane for u8 {
    // A stored `bool` may be any byte.
    const NATIVE: Option<DType> = None;

    #[inline(always)]
    fn load(_: DType, bytes: &[u8], at: usize, stride: usize, lanes: &mut [u8]) {
        load_as(bytes, at, stride, lanes, |byte: u8| u8::from(byte != 0));
    }

    #[inline(always)]
    fn store(_: DType, bytes: &mut [u8], at: usize, stride: usize, lanes: &[u8]) {
        store_as(bytes, at, stride, lanes, |value| value);
    }

    #[inline(always)]
    fn from_f64(value: f64) -> u8 {
        u8::from(value != 0.0)
    }

    #[inline(always)]
    fn from_i64(value: i64) -> u8 {
        u8::from(value != 0)
    }

    #[inline(always)]
    fn from_u64(value: u64) -> u8 {
        u8::from(value != 0)
    }

    #[inline(always)]
    fn cast<To: Lane>(self) -> To {
        To::from_i64(self.into())
    }
}

//! Integer arithmetic that is exact and wraps. ONNX Runtime's `Pow` goes through `f64`, and its `Div`
//! crashes on the one quotient that overflows.

use poptile_graph::DType;

use super::writer::Writer;

/// `x / y`, truncated. A zero divisor fails the call in the runtime.
pub(super) fn quotient(w: &mut Writer, x: &str, y: &str, dtype: DType) -> String {
    if dtype == DType::U64 {
        return w.op("Div", &[x, y]);
    }
    // Where `y` is -1, both operands change their sign.
    let (negates, [minus, plus]) =
        (w.by("Equal", y, -1, dtype), [-1, 1].map(|number| w.scalar(number, dtype)));
    let sign = w.op("Where", &[&negates, &minus, &plus]);
    let [x, y] = [x, y].map(|side| w.op("Mul", &[side, &sign]));
    w.op("Div", &[&x, &y])
}

/// `base` to the power `exponent`, by squaring. A negative power is 0 unless the base is 1 or -1.
pub(super) fn power(w: &mut Writer, base: &str, exponent: &str, dtype: DType) -> String {
    let [zero, one] = [0, 1].map(|number| w.scalar(number, dtype));
    let (mut result, mut square) = (one.clone(), base.to_owned());
    for bit in 0..dtype.bits() - 1 {
        let masked = w.by("BitwiseAnd", exponent, 1_i64 << bit, dtype);
        let is_clear = w.op("Equal", &[&masked, &zero]);
        let factor = w.op("Where", &[&is_clear, &one, &square]);
        result = w.op("Mul", &[&result, &factor]);
        square = w.op("Mul", &[&square, &square]);
    }
    let magnitude = w.op("Abs", &[base]);
    let (is_unit, is_negative) =
        (w.op("Equal", &[&magnitude, &one]), w.op("Less", &[exponent, &zero]));
    let inverse = w.op("Where", &[&is_unit, &result, &zero]);
    w.op("Where", &[&is_negative, &inverse, &result])
}

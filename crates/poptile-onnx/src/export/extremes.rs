//! Greatest and least elements. NaN wins in the IR, but ONNX leaves open what its ops do with it.

use poptile_graph::DType;

use super::writer::{Value, Writer};

/// `selected`, or NaN wherever a NaN is among the elements of `x` that it was selected from.
///
/// `greatest` must take the greatest of the same elements, from a tensor like `x`.
pub(super) fn or_nan(
    w: &mut Writer,
    x: &Value,
    selected: String,
    greatest: impl FnOnce(&mut Writer, &str) -> String,
) -> String {
    if !x.ty.dtype.is_float() {
        return selected;
    }
    let marks = nan_marks(w, x);
    let (has_nan, nan) =
        (any_marked(w, &marks, x.ty.dtype, greatest), w.scalar(f64::NAN, x.ty.dtype));
    w.op("Where", &[&has_nan, &nan, &selected])
}

/// The result of `pool`, a `MaxPool`, on `x`. ONNX Runtime's may skip NaN, and gives the lowest
/// finite number for a window of -inf. One more pool, of the elements' kinds, finds both.
pub(super) fn max_pool(
    w: &mut Writer,
    x: &Value,
    pool: impl Fn(&mut Writer, &str) -> String,
) -> String {
    let [zero, one, least, nan] =
        [0.0, 1.0, f64::NEG_INFINITY, f64::NAN].map(|number| w.scalar(number, x.ty.dtype));
    // The kind is 1 for NaN, -1 for -inf, and 0 for any other element.
    let (marks, is_least) = (nan_marks(w, x), w.op("Equal", &[&x.name, &least]));
    let least_marks = w.cast(&is_least, DType::Bool, x.ty.dtype);
    let kinds = w.op("Sub", &[&marks, &least_marks]);
    let (greatest, kind) = (pool(w, &x.name), pool(w, &kinds));
    let (has_nan, is_all_least) = (w.op("Equal", &[&kind, &one]), w.op("Less", &[&kind, &zero]));
    let greatest = w.op("Where", &[&is_all_least, &least, &greatest]);
    w.op("Where", &[&has_nan, &nan, &greatest])
}

/// 1 where `x` is NaN and 0 elsewhere, in the dtype of `x`.
pub(super) fn nan_marks(w: &mut Writer, x: &Value) -> String {
    let is_nan = w.op("IsNaN", &[&x.name]);
    w.cast(&is_nan, DType::Bool, x.ty.dtype)
}

/// Where the `greatest` of some `marks` is 1.
pub(super) fn any_marked(
    w: &mut Writer,
    marks: &str,
    dtype: DType,
    greatest: impl FnOnce(&mut Writer, &str) -> String,
) -> String {
    let (mark, zero) = (greatest(w, marks), w.scalar(0, dtype));
    w.op("Greater", &[&mark, &zero])
}

//! Run-time checks.
//!
//! ONNX has no op that fails a call, but a `Gather` at an index out of range is an error. So a check
//! gathers from a vector of one zero, at index 1 if there is a fault. That zero is a token, and every
//! output is made to depend on the tokens, so that no runtime can drop a check as dead code.

use poptile_graph::DType;

use super::writer::{Value, Writer};

/// Fails the call if `fault`, one `bool`, is true. Runtimes quote the node's name, which has the
/// `message`.
pub(super) fn check(w: &mut Writer, fault: &str, message: &str) {
    let index = w.cast(fault, DType::Bool, DType::I64);
    let (index, zero) = (w.reshape(&index, &[]), w.sizes(&[0]));
    let scope = std::mem::replace(&mut w.scope, format!("check failed: {message}"));
    let token = w.op("Gather", &[&zero, &index]);
    w.scope = scope;
    w.tokens.push(token);
}

/// One token for all the checks so far in the graph being written, if it has any.
pub(super) fn token(w: &mut Writer) -> Option<String> {
    std::mem::take(&mut w.tokens).into_iter().reduce(|sum, next| w.op("Add", &[&sum, &next]))
}

/// `x`, as a value that depends on `token`.
pub(super) fn after(w: &mut Writer, x: &Value, token: &str) -> Value {
    let axis = w.sizes(&[0]);
    let stacked = w.op("Unsqueeze", &[&x.name, &axis]);
    Value { name: w.op("Gather", &[&stacked, token]), ty: x.ty.clone() }
}

/// `indices` in `i64`, for an axis of `size`. A negative one is an error in the IR, but counts from
/// the end in ONNX, so it is moved out of range.
pub(super) fn strict_indices(w: &mut Writer, indices: &Value, size: usize) -> String {
    let long = w.cast(&indices.name, indices.ty.dtype, DType::I64);
    let [zero, beyond] = [0, size as i64].map(|number| w.scalar(number, DType::I64));
    let is_negative = w.op("Less", &[&long, &zero]);
    w.op("Where", &[&is_negative, &beyond, &long])
}

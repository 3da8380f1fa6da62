//! What one op loses by taking its operands in 8 bits, apart from any error that it inherits.

use poptile_graph::{DType, InputKind, Result, TensorType, ValueId};
use poptile_ir::composite::Activation;
use poptile_ir::{
    BinaryOp, Builder, Composite, CoreOp, Graph, Node, Op, ReduceOp, UnaryOp, expand,
};

use crate::Purpose;
use crate::fp8::quantize_products;
use crate::precision::is_named;

/// `node` alone as it runs in 8 bits, with its floats in `f16`, if `purpose` gives it that precision.
pub(crate) fn in_8_bits(graph: &Graph, node: &Node, purpose: &Purpose) -> Result<Option<Graph>> {
    let is_product = matches!(
        node.op,
        Op::Composite(Composite::Product(_) | Composite::Convolution(_))
            | Op::Core(CoreOp::Dot | CoreOp::Convolve { .. })
    );
    let is_rounded =
        |&it: &ValueId| matches!(graph.ty(it).dtype, DType::F32 | DType::F16 | DType::BF16);
    let is_kept = purpose.keep_f32.iter().any(|name| is_named(node, name));
    let suits = is_product && !is_kept && node.operands.first().is_some_and(is_rounded);
    let Some(format) = purpose.float8().filter(|_| suits) else { return Ok(None) };

    let (mut alone, mut operands) = (Graph::default(), Vec::new());
    for (position, operand) in node.operands.iter().enumerate() {
        let mut ty = graph.ty(*operand).clone();
        ty.dtype = if ty.dtype == DType::F32 { DType::F16 } else { ty.dtype };
        let is_frozen = purpose.training.is_none();
        let kind =
            graph.as_input(*operand).filter(|_| is_frozen).map_or(InputKind::Data, |it| it.kind);
        operands.push(alone.add_input(&format!("x{position}"), kind, ty)?);
    }
    let result = alone.add_node(node.op.clone(), &operands, Vec::new(), node.origin())?[0];
    alone.add_output(None, result);
    let plain = expand(&alone)?;
    let rounded = quantize_products(&plain, format, &purpose.keep_f16)?;
    Ok((rounded.nodes().len() > plain.nodes().len()).then_some(rounded))
}

/// The norm of what `rounded` gets wrong on these wide `operands`, over that of the `exact` result.
pub(crate) fn loss(
    b: &mut Builder,
    rounded: &Graph,
    operands: &[ValueId],
    exact: ValueId,
) -> Result<ValueId> {
    let mut narrow = Vec::new();
    for (&operand, input) in operands.iter().zip(rounded.inputs()) {
        let TensorType { dtype, .. } = *rounded.ty(input.value);
        let operand = b.op(Activation::StopGradient, &[operand])?;
        narrow.push(b.cast(operand, dtype)?);
    }
    let (found, exact) =
        (b.inline(rounded, &narrow)?[0], b.op(Activation::StopGradient, &[exact])?);
    let found = b.cast(found, DType::F64)?;
    let wrong = b.sub(found, exact)?;
    let (wrong, whole) = (norm(b, wrong)?, norm(b, exact)?);
    let whole = b.with(BinaryOp::Max, whole, f64::MIN_POSITIVE)?;
    b.div(wrong, whole)
}

fn norm(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (squares, axes) = (b.mul(x, x)?, Vec::from_iter(0..b.ty(x).rank()));
    let sum = b.reduce(ReduceOp::Sum, squares, &axes)?;
    b.unary(UnaryOp::Sqrt, sum)
}

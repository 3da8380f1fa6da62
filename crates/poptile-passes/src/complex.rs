//! Complex numbers as pairs of reals.

use poptile_graph::{DType, Error, Operation, Result, ValueId, unsupported};
use poptile_ir::BinaryOp::{self, Add, And, Div, Equal, GreaterOrEqual, Mul, NotEqual, Or, Sub};
use poptile_ir::UnaryOp::{Abs, Imag, Neg, Real};
use poptile_ir::{Builder, CoreOp, Graph, Node, Op, ReduceOp, ScalarOp, expand_where};

/// Leaves no complex value in a graph that has no composites.
///
/// Within a graph the two parts are tensors of their own. Its inputs and outputs become real with a
/// last axis of 2, which has the same bytes.
pub fn split_complex(graph: &Graph) -> Result<Graph> {
    let mut new = Graph::default();
    let mut held = vec![None; graph.value_count()];
    for input in graph.inputs() {
        let ty = graph.ty(input.value);
        let value = new.add_input(&input.name, input.kind, ty.as_real())?;
        held[input.value.index()] = Some(Held::Whole(value));
    }
    let get = |held: &[Option<Held>], old: ValueId| {
        let value = held[old.index()].ok_or_else(|| Error::internal("a value is not defined"))?;
        Result::Ok(Operand { value, is_complex: graph.ty(old).dtype.is_complex() })
    };
    for node in graph.nodes() {
        let operands: Vec<_> =
            node.operands.iter().map(|&x| get(&held, x)).collect::<Result<_>>()?;
        let results =
            rewrite(graph, node, &mut new, &operands).map_err(|e| e.at(&node.origin()))?;
        for (old, result) in node.results.iter().zip(results) {
            held[old.index()] = Some(result);
        }
    }
    for output in graph.outputs() {
        let location = graph.producer(output.value).map(Node::origin).unwrap_or_default();
        let value = get(&held, output.value)?.whole(&mut Builder::new(&mut new, location))?;
        new.add_output(output.name.clone(), value);
    }
    Ok(new)
}

/// The same for a graph with composites, of which it keeps those on reals.
pub fn without_complex(graph: &Graph) -> Result<Graph> {
    split_complex(&expand_where(graph, has_complex)?)
}

fn has_complex(graph: &Graph, node: &Node) -> bool {
    node.operands.iter().chain(&node.results).any(|&value| graph.ty(value).dtype.is_complex())
}

/// What a value has become.
#[derive(Clone, Copy)]
enum Held {
    /// A real value as it was, or a complex one with a last axis of 2.
    Whole(ValueId),
    Parts([ValueId; 2]),
}

#[derive(Clone, Copy)]
struct Operand {
    value: Held,
    is_complex: bool,
}

impl Operand {
    fn whole(self, b: &mut Builder) -> Result<ValueId> {
        match self.value {
            Held::Whole(value) => Ok(value),
            Held::Parts(parts) => b.interleave(parts),
        }
    }

    /// A real operand, such as a condition or an index, serves for both parts.
    fn parts(self, b: &mut Builder) -> Result<[ValueId; 2]> {
        match self.value {
            Held::Whole(value) if self.is_complex => b.deinterleave(value),
            Held::Whole(value) => Ok([value; 2]),
            Held::Parts(parts) => Ok(parts),
        }
    }
}

fn rewrite(old: &Graph, node: &Node, new: &mut Graph, operands: &[Operand]) -> Result<Vec<Held>> {
    let has_complex = has_complex(old, node);
    let location = if has_complex { node.origin() } else { node.location.clone() };
    let b = &mut Builder::new(new, location);
    let op = match &node.op {
        Op::Core(CoreOp::Map(program))
            if program.instructions().iter().any(|(_, dtype)| dtype.is_complex()) =>
        {
            return Err(refusal(node));
        }
        Op::Core(op) if has_complex => {
            let parts: Vec<_> = operands.iter().map(|x| x.parts(b)).collect::<Result<_>>()?;
            let result = match op {
                CoreOp::Elementwise(op) => elementwise(b, *op, &parts, old, node)?,
                _ => Held::Parts(linear(b, op, &parts)?.ok_or_else(|| refusal(node))?),
            };
            return Ok(vec![result]);
        }
        Op::Constant(tensor) if has_complex => Op::Constant(tensor.as_real()?),
        Op::HostCall { .. } | Op::Composite(_) if has_complex => return Err(refusal(node)),
        op => op.clone(),
    };
    let operands: Vec<_> = operands.iter().map(|x| x.whole(b)).collect::<Result<_>>()?;
    let regions = node.regions.iter().map(split_complex).collect::<Result<_>>()?;
    Ok(b.node(op, &operands, regions)?.iter().copied().map(Held::Whole).collect())
}

fn refusal(node: &Node) -> Error {
    unsupported!("this `{}` is not supported for complex tensors", node.op.name())
}

fn each_part(mut part: impl FnMut(usize) -> Result<ValueId>) -> Result<[ValueId; 2]> {
    Ok([part(0)?, part(1)?])
}

/// `op` on the real parts, and on the imaginary parts.
fn apart(b: &mut Builder, op: &CoreOp, x: &[[ValueId; 2]]) -> Result<[ValueId; 2]> {
    each_part(|part| b.op(op.clone(), &x.iter().map(|parts| parts[part]).collect::<Vec<_>>()))
}

/// `(a + ib)(c + id) = ac - bd + i(ad + bc)`, where `op` is any product.
fn product(b: &mut Builder, op: &CoreOp, x: &[[ValueId; 2]]) -> Result<[ValueId; 2]> {
    let [ac, bd] = apart(b, op, x)?;
    let [ad, bc] = apart(b, op, &[x[0], [x[1][1], x[1][0]]])?;
    Ok([b.sub(ac, bd)?, b.add(ad, bc)?])
}

/// The ops that move, add or multiply elements. The others have no meaning on parts.
fn linear(b: &mut Builder, op: &CoreOp, x: &[[ValueId; 2]]) -> Result<Option<[ValueId; 2]>> {
    Ok(Some(match op {
        CoreOp::View(_)
        | CoreOp::Checkpoint
        | CoreOp::Concat { .. }
        | CoreOp::UpdateSlice { .. }
        | CoreOp::Lookup
        | CoreOp::Reduce { op: ReduceOp::Sum, .. }
        | CoreOp::ReduceWindow { op: ReduceOp::Sum, .. }
        | CoreOp::Scatter { op: ReduceOp::Sum, .. }
        | CoreOp::Scan { op: ReduceOp::Sum, .. } => apart(b, op, x)?,
        CoreOp::Pad { pads, value } => each_part(|part| {
            let value = [*value, 0.0.into()][part];
            b.op(CoreOp::Pad { pads: pads.clone(), value }, &[x[0][part]])
        })?,
        CoreOp::Dot | CoreOp::Convolve { .. } => product(b, op, x)?,
        _ => return Ok(None),
    }))
}

fn elementwise(
    b: &mut Builder,
    op: ScalarOp,
    x: &[[ValueId; 2]],
    old: &Graph,
    node: &Node,
) -> Result<Held> {
    use ScalarOp::{Binary, Cast, Unary, Where};
    let (core, shape) = (&CoreOp::Elementwise(op), &old.ty(node.results[0]).shape);
    let is_complex = old.ty(node.operands[0]).dtype.is_complex();
    Ok(match op {
        Unary(Real) => Held::Whole(x[0][0]),
        Unary(Imag) => Held::Whole(x[0][1]),
        Binary(BinaryOp::Complex) => Held::Parts(each_part(|part| b.broadcast(x[part][0], shape))?),
        Unary(Neg) | Binary(Add | Sub) | Where => Held::Parts(apart(b, core, x)?),
        Binary(Mul) => Held::Parts(product(b, core, x)?),
        Binary(Div) => Held::Parts(quotient(b, x[0], x[1])?),
        Binary(Equal | NotEqual) | Cast(DType::Bool) => {
            let [re, im] = apart(b, core, x)?;
            Held::Whole(b.binary(if op == Binary(Equal) { And } else { Or }, re, im)?)
        }
        Cast(to) if is_complex => Held::Parts(each_part(|part| b.cast(x[0][part], to.part()))?),
        Cast(to) => {
            let re = b.cast(x[0][0], to.part())?;
            Held::Parts([re, b.full(0, &b.ty(re).clone())?])
        }
        _ => return Err(refusal(node)),
    })
}

/// Smith's method: both are multiplied by the divisor's conjugate over its larger part, so that no
/// square can overflow.
fn quotient(b: &mut Builder, x: [ValueId; 2], [c, d]: [ValueId; 2]) -> Result<[ValueId; 2]> {
    let (width, height) = (b.unary(Abs, c)?, b.unary(Abs, d)?);
    let is_wide = b.binary(GreaterOrEqual, width, height)?;
    let (larger, smaller) = (b.select(is_wide, c, d)?, b.select(is_wide, d, c)?);
    let is_zero = b.with(Equal, larger, 0)?;
    let larger = b.masked(larger, is_zero, 1)?;
    let (ratio, one) = (b.div(smaller, larger)?, b.scalar(1, b.dtype(c))?);
    let (u, v) = (b.select(is_wide, one, ratio)?, b.select(is_wide, ratio, one)?);
    let (conjugate, times) = ([u, b.unary(Neg, v)?], CoreOp::Elementwise(Mul.into()));
    let numerator = product(b, &times, &[x, conjugate])?;
    let [denominator, _] = product(b, &times, &[[c, d], conjugate])?;
    each_part(|part| b.div(numerator[part], denominator))
}

//! Two versions of a graph that can be compared op by op: one as it is, and one in `f64`.
//!
//! Each has a `HostCall` after each op, in the same order, so neither keeps a value for longer than
//! the model does. The one in `f64` draws nothing: its calls give it the other's draws.

use std::ops::Range;

use poptile_graph::{DType, Location, Result, Rewriter, TensorType, ValueId, Weights, unsupported};
use poptile_ir::composite::{Annotation, Random};
use poptile_ir::{BinaryOp, Builder, Composite, CoreOp, Graph, Node, Op, ScalarOp, expand};

use crate::anchors::gradient_anchors;
use crate::positions::computes_positions;
use crate::{Purpose, Specialized, fp8_loss, remove_dead_code, specialize, split_complex};

const PREFIX: &str = "poptile.probe.";

/// A result of an op, which goes to the host.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The op and its place.
    pub location: Location,
    /// Its type in the model.
    pub ty: TensorType,
    /// The dtype that the op rounds to, which the purpose may have narrowed.
    pub rounded_to: DType,
    /// The nearest earlier probes that it is computed from.
    pub sources: Vec<usize>,
    /// Whether the reference takes this value rather than computing it.
    pub is_draw: bool,
    /// Whether the op's products take 8-bit operands.
    pub has_8_bits: bool,
    is_cast: bool,
}

/// A graph with probes, and its reference.
#[derive(Debug)]
pub struct Probed {
    /// The model's graph. Each call of a probe's function takes the value, and gives nothing.
    pub device: Graph,
    /// In core ops, with complex values as pairs. It takes the model's inputs and weights.
    /// A probe's function takes the value; a draw's takes nothing and gives it.
    pub reference: Graph,
    /// All of them, watched or not.
    pub probes: Vec<Probe>,
    /// The ops in 8 bits. What each loses is an output of the reference, after the model's.
    pub losses: Vec<Location>,
    /// In training, the anchor and the name of each parameter's gradient. They are the reference's
    /// last outputs.
    pub gradients: Vec<(String, String)>,
    /// The weights that the reference has beyond the model's.
    pub state: Weights,
}

impl Probed {
    /// The graphs in which the draws and the probes at the positions `watched` call the host.
    pub fn new(model: &Graph, purpose: &Purpose, watched: Range<usize>) -> Result<Probed> {
        let mut prober = Prober { purpose, probes: Vec::new(), losses: Vec::new(), watched };
        let Twins { device, mut reference, .. } = prober.twins(model, None, false)?;
        let (mut probes, (losses, measured)): (_, (_, Vec<_>)) =
            (prober.probes, prober.losses.into_iter().unzip());
        measured.into_iter().for_each(|loss| reference.add_output(None, loss));
        // The other settings change no op's dtype, and would expand the graph.
        let precision = purpose.float8().map(|_| DType::F16).or(purpose.precision);
        let (keep_f32, passes) = (purpose.keep_f32.clone(), purpose.passes.clone());
        let narrowing = Purpose { precision, keep_f32, passes, ..Purpose::default() };
        note_narrowing(&specialize(&device, &narrowing, &Default::default())?.graph, &mut probes);

        let (mut gradients, mut state) = (Vec::new(), Weights::new());
        if let Some(training) = &purpose.training {
            let optimizer_of = training.optimizers();
            gradients = gradient_anchors(&device, |name| optimizer_of(name).is_some());
            let anchors = gradients.iter().map(|(anchor, _)| anchor.clone()).collect();
            let exact = Purpose { training: Some(training.clone()), anchors, ..Purpose::default() };
            Specialized { graph: reference, state, .. } =
                specialize(&reference, &exact, &Default::default())?;
        }
        let reference = remove_dead_code(&split_complex(&expand(&reference)?)?)?;
        Ok(Probed { device, reference, probes, losses, gradients, state })
    }

    /// The name of the host function for the probe at this position.
    pub fn function(position: usize) -> String {
        format!("{PREFIX}{position}")
    }
}

/// Finds the probes whose values are computed in a narrower dtype than the model's.
fn note_narrowing(graph: &Graph, probes: &mut [Probe]) {
    for node in graph.nodes() {
        node.regions.iter().for_each(|region| note_narrowing(region, probes));
        let Op::HostCall { function, .. } = &node.op else { continue };
        let position = function.strip_prefix(PREFIX).and_then(|text| text.parse::<usize>().ok());
        let probe = position.and_then(|position| probes.get_mut(position));
        let (Some(probe), &[value]) = (probe, &node.operands[..]) else { continue };
        let cast = graph.producer(value).filter(|node| is_cast(&node.op));
        let is_added = |cast: &&Node| {
            !probe.is_cast || graph.producer(cast.operands[0]).is_some_and(|n| is_cast(&n.op))
        };
        let dtype = graph.ty(cast.filter(is_added).map_or(value, |cast| cast.operands[0])).dtype;
        if dtype.is_float() && probe.ty.dtype.is_float() && dtype.size() < probe.ty.dtype.size() {
            probe.rounded_to = dtype;
        }
    }
}

fn is_cast(op: &Op) -> bool {
    matches!(op, Op::Core(CoreOp::Elementwise(ScalarOp::Cast(_))))
}

struct Prober<'a> {
    purpose: &'a Purpose,
    probes: Vec<Probe>,
    /// Each op in 8 bits outside any region, with its loss in the reference.
    losses: Vec<(Location, ValueId)>,
    watched: Range<usize>,
}

struct Twins {
    device: Graph,
    reference: Graph,
    /// The nearest probes before the outputs.
    sources: Vec<usize>,
}

impl Prober<'_> {
    /// For a region, `outer` is the sources of its node. A branch has no probes, since the device
    /// and the reference may take different branches. Nor has a `While`, whose rounds may differ.
    fn twins(&mut self, graph: &Graph, outer: Option<&[usize]>, in_branch: bool) -> Result<Twins> {
        let (mut device, mut reference) = (Rewriter::new(graph)?, Graph::default());
        let mut exact = vec![None; graph.value_count()];
        let mut sources = vec![outer.unwrap_or_default().to_vec(); graph.value_count()];
        for input in graph.inputs() {
            // A weight is widened where it is read, so that only one is ever held in `f64`.
            let mut ty = graph.ty(input.value).clone();
            ty.dtype = if outer.is_some() { wide(ty.dtype) } else { ty.dtype };
            exact[input.value.index()] = Some(reference.add_input(&input.name, input.kind, ty)?);
        }
        let read = |b: &mut Builder, exact: &[Option<ValueId>], value: ValueId| {
            let value = exact[value.index()].expect("a live node reads live values");
            b.cast(value, wide(b.dtype(value)))
        };
        let (uses, trains) = (graph.use_counts(), self.purpose.training.is_some());
        let nodes = graph.nodes().iter().zip(graph.live_nodes()).zip(computes_positions(graph));
        for ((node, is_live), is_position) in nodes {
            // Dead nodes stay on the device, where the key of a draw depends on those before it.
            if !is_live || node.op == Op::VarUpdate || (node.op == Op::Objective && !trains) {
                device.copy(node, |region| Ok(region.clone()))?;
                continue;
            }
            let mut before = union(node.operands.iter().map(|v| &sources[v.index()]));
            let (mut regions, mut within) = (Vec::new(), Vec::new());
            device.copy(node, |region| {
                if matches!(node.op, Op::CustomGradient { .. }) {
                    return Ok(region.clone());
                }
                let twins =
                    self.twins(region, Some(&before), in_branch || node.op.is_conditional())?;
                regions.push(twins.reference);
                within.push(twins.sources);
                Ok(twins.device)
            })?;
            before = union(within.iter().chain([&before]));

            let b = &mut Builder::new(&mut reference, node.origin());
            let operands = node.operands.iter().map(|&value| read(b, &exact, value));
            let operands: Vec<_> = operands.collect::<Result<_>>()?;
            let rounded = fp8_loss::in_8_bits(graph, node, self.purpose)?;
            let mut add = |value: ValueId, is_draw: bool| {
                let (ty, position) = (graph.ty(value).clone(), self.probes.len());
                self.probes.push(Probe {
                    location: node.origin(),
                    rounded_to: ty.dtype,
                    ty,
                    sources: before.clone(),
                    is_draw,
                    has_8_bits: rounded.is_some(),
                    is_cast: is_cast(&node.op),
                });
                let is_watched = is_draw || self.watched.contains(&position);
                if is_watched {
                    let (call, value) = (call(position, Vec::new()), device.get(value)?);
                    device.new.add_node(call, &[value], Vec::new(), node.origin())?;
                }
                Result::Ok((position, is_watched))
            };
            let is_key = |&v: &ValueId| graph.producer(v).is_some_and(|n| n.op == Op::RandomKey);
            let (results, has_probes) = match &node.op {
                Op::Composite(Composite::Random(op)) if !in_branch => {
                    let drawn = node.results[node.results.len() - 1];
                    let mut ty = graph.ty(drawn).clone();
                    ty.dtype = wide(ty.dtype);
                    let draw = b.op(call(add(drawn, true)?.0, vec![ty]), &[])?;
                    match op {
                        Random::Dropout { ratio, .. } => {
                            let kept = b.with(BinaryOp::Div, operands[0], 1.0 - ratio.to_f64())?;
                            let zero = b.scalar(0, DType::F64)?;
                            (vec![b.select(draw, kept, zero)?, draw], true)
                        }
                        _ => (vec![draw], false),
                    }
                }
                _ if node.operands.iter().any(is_key) => {
                    let error = unsupported!(
                        "a random draw within a branch, a while loop or another op cannot be checked"
                    );
                    return Err(error.at(&node.origin()));
                }
                Op::CustomGradient { .. } if trains => {
                    (as_it_is(b, graph, node, &operands)?, false)
                }
                op if is_position => {
                    (as_it_is(b, graph, node, &operands)?, !in_branch && computes(op))
                }
                op => (widened(b, graph, node, &operands, regions)?, !in_branch && computes(op)),
            };
            if let Some(rounded) = rounded.as_ref().filter(|_| outer.is_none()) {
                let loss = fp8_loss::loss(b, rounded, &operands, results[0])?;
                self.losses.push((node.origin(), loss));
            }
            for (&old, new) in node.results.iter().zip(results) {
                let ty = graph.ty(old);
                (exact[old.index()], sources[old.index()]) = (Some(new), before.clone());
                if has_probes
                    && uses[old.index()] > 0
                    && ty.elements() > 0
                    && !ty.dtype.is_complex()
                {
                    let (position, is_watched) = add(old, false)?;
                    if is_watched {
                        b.node(call(position, Vec::new()), &[new], Vec::new())?;
                    }
                    sources[old.index()] = vec![position];
                }
            }
        }
        for output in graph.outputs() {
            let b = &mut Builder::new(&mut reference, Location::default());
            let value = read(b, &exact, output.value)?;
            reference.add_output(output.name.clone(), value);
        }
        let sources = union(graph.outputs().iter().map(|output| &sources[output.value.index()]));
        Ok(Twins { device: device.finish()?, reference, sources })
    }
}

fn call(position: usize, results: Vec<TensorType>) -> Op {
    Op::HostCall { function: Probed::function(position), results }
}

fn union<'a>(sets: impl Iterator<Item = &'a Vec<usize>>) -> Vec<usize> {
    let mut all: Vec<_> = sets.flatten().copied().collect();
    all.sort_unstable();
    all.dedup();
    all
}

/// Whether the op makes new numbers, rather than showing or moving others.
fn computes(op: &Op) -> bool {
    use CoreOp::{Checkpoint, Concat, Iota, Pad, UpdateSlice, View};
    !matches!(
        op,
        Op::Constant(_)
            | Op::RandomKey
            | Op::Call { .. }
            | Op::CustomGradient { .. }
            | Op::Composite(Composite::Annotation(Annotation::KeepF32))
            | Op::Core(
                View(_)
                    | Checkpoint
                    | Iota { .. }
                    | Concat { .. }
                    | Pad { .. }
                    | UpdateSlice { .. }
            )
    )
}

fn wide(dtype: DType) -> DType {
    match dtype {
        _ if dtype.is_complex() => DType::C128,
        _ if dtype.is_float() => DType::F64,
        _ => dtype,
    }
}

/// The node's results from wide `operands`.
fn widened(
    b: &mut Builder,
    graph: &Graph,
    node: &Node,
    operands: &[ValueId],
    regions: Vec<Graph>,
) -> Result<Vec<ValueId>> {
    let mut operands = operands.to_vec();
    match &node.op {
        Op::RandomKey => return Ok(vec![b.scalar(0, DType::I64)?]),
        Op::CustomGradient { results } => return Ok(operands[..*results].to_vec()),
        Op::Core(CoreOp::Elementwise(ScalarOp::Cast(to))) => {
            return Ok(vec![b.cast(operands[operands.len() - 1], wide(*to))?]);
        }
        // A third operand asks for `f16` sums.
        Op::Core(CoreOp::Dot | CoreOp::Convolve { .. }) => operands.truncate(2),
        // These are defined on the model's own dtypes.
        Op::Core(CoreOp::Elementwise(ScalarOp::Bitcast(_)) | CoreOp::Map(_))
        | Op::HostCall { .. } => return as_it_is(b, graph, node, &operands),
        _ => {}
    }
    Ok(b.node(node.op.clone(), &operands, regions)?.to_vec())
}

/// Its results in the model's own dtypes.
fn as_it_is(b: &mut Builder, graph: &Graph, node: &Node, wide: &[ValueId]) -> Result<Vec<ValueId>> {
    let operands = wide.iter().zip(graph.types(&node.operands)).map(|(&x, ty)| b.cast(x, ty.dtype));
    let operands: Vec<_> = operands.collect::<Result<_>>()?;
    Ok(b.node(node.op.clone(), &operands, node.regions.clone())?.to_vec())
}

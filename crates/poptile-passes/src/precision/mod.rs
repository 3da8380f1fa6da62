//! Running an `f32` model in `f16`.
//!
//! Inputs, weights, outputs and the boundaries of regions keep their types. A value is cast where
//! an op first needs it in the other dtype, so the cast of a frozen weight moves to the prepare
//! graph, and a trained weight is its own `f32` master.

mod roles;

use std::collections::HashMap;

use poptile_graph::{DType, InputKind, Location, Operation, Result, ValueId, ensure, invalid};
use poptile_ir::{Builder, Graph, Node, Op};

use self::roles::{Role, exact_values, role};

/// What is known of an `f32` value of the model.
#[derive(Clone, Copy, Default, PartialEq)]
struct Traits {
    /// It depends on float data or a parameter, and not just on integers, constants and buffers.
    is_signal: bool,
    /// It may be a position, or beyond the range of `f16`, so arithmetic on it stays in `f32`.
    is_fragile: bool,
    /// It would be `f32` after `model.half()` too, since it follows from a cast of the model's own.
    /// Such a value is also fragile.
    is_pinned: bool,
}

impl Traits {
    fn union(self, other: Traits) -> Traits {
        Traits {
            is_signal: self.is_signal || other.is_signal,
            is_fragile: self.is_fragile || other.is_fragile,
            is_pinned: self.is_pinned || other.is_pinned,
        }
    }
}

/// [`run_in_half`], if `precision` asks for it.
pub(crate) fn set_precision(
    graph: &Graph,
    precision: Option<DType>,
    [in_f32, in_f16]: [&[String]; 2],
) -> Result<Option<Graph>> {
    let precision = precision.unwrap_or(DType::F32);
    check_precision(precision)?;
    let has_8_bits = precision.float8().is_some();
    ensure!(has_8_bits || in_f16.is_empty(), "ops are kept in f16 only if the precision is f8");
    ensure_matches(graph, in_f16, DType::F16)?;
    match precision {
        DType::F32 if in_f32.is_empty() => Ok(None),
        DType::F32 => Err(invalid!("ops are kept in f32 only if the precision is f16 or f8")),
        _ => run_in_half(graph, in_f32).map(Some),
    }
}

/// Refuses a dtype that no model can be run in.
pub fn check_precision(precision: DType) -> Result<()> {
    ensure!(
        matches!(precision, DType::F32 | DType::F16 | DType::F8E4M3FNUZ | DType::F8E5M2FNUZ),
        "the precision must be f16 or f32, or the chip's f8e4m3fnuz or f8e5m2fnuz, but is {precision}"
    );
    Ok(())
}

fn ensure_matches(graph: &Graph, kept: &[String], dtype: DType) -> Result<()> {
    for name in kept {
        ensure!(
            has_match(graph, name),
            "`{name}` cannot stay in {dtype}: it is neither the name of an op in the `ir` stage, \
             nor the path of a module that has one"
        );
    }
    Ok(())
}

/// `graph` with its `f32` ops in `f16`, but for the ops and layers that `kept` names.
pub fn run_in_half(graph: &Graph, kept: &[String]) -> Result<Graph> {
    ensure_matches(graph, kept, DType::F32)?;
    let inputs = graph.inputs().iter();
    let inputs =
        inputs.map(|i| Traits { is_signal: i.kind != InputKind::Buffer, ..Traits::default() });
    Ok(narrowed(graph, kept, &inputs.collect::<Vec<_>>(), false)?.0)
}

/// Whether `node` is the op or lies in the module that has this name, or is a part of such an op.
/// Reports call the backward pass of `Conv` `ConvGrad`, so that name stands for it too.
pub(crate) fn is_named(node: &Node, name: &str) -> bool {
    let rest = node.location.scope().strip_prefix(name).filter(|_| !name.is_empty());
    node.op.name() == name
        || node.location.op() == Some(name)
        || node.location.op().unwrap_or(&node.op.name()) == Location::forward_op(name)
        || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn has_match(graph: &Graph, name: &str) -> bool {
    let matches = |n: &Node| is_named(n, name) || n.regions.iter().any(|r| has_match(r, name));
    graph.nodes().iter().any(matches)
}

/// The new graph, and the traits of all its outputs together.
fn narrowed(
    old: &Graph,
    kept: &[String],
    inputs: &[Traits],
    has_exact_outputs: bool,
) -> Result<(Graph, Traits)> {
    let mut pass = Narrowing {
        old,
        kept,
        new: Graph::default(),
        is_exact: exact_values(old, has_exact_outputs),
        values: HashMap::new(),
        casts: HashMap::new(),
    };
    for (input, &traits) in old.inputs().iter().zip(inputs) {
        let value = pass.new.add_input(&input.name, input.kind, old.ty(input.value).clone())?;
        pass.values.insert(input.value, (value, traits));
    }
    old.nodes().iter().try_for_each(|node| pass.add(node))?;
    let outputs: Vec<_> = old.outputs().iter().map(|output| output.value).collect();
    for output in old.outputs() {
        let location = old.producer(output.value).map(Node::origin).unwrap_or_default();
        let value = pass.read(output.value, DType::F32, &location)?;
        pass.new.add_output(output.name.clone(), value);
    }
    let traits = pass.traits(&outputs).fold(Traits::default(), Traits::union);
    Ok((pass.new, traits))
}

struct Narrowing<'a> {
    old: &'a Graph,
    kept: &'a [String],
    new: Graph,
    is_exact: Vec<bool>,
    /// What each old value became.
    values: HashMap<ValueId, (ValueId, Traits)>,
    /// New values in the other of the two dtypes.
    casts: HashMap<ValueId, ValueId>,
}

impl Narrowing<'_> {
    fn add(&mut self, node: &Node) -> Result<()> {
        let (role, origin) = (role(self.old, node), node.origin());
        let mut traits = self.traits(&node.operands).fold(Traits::default(), Traits::union);
        let is_kept = self.kept.iter().any(|name| is_named(node, name));
        let is_exact = node.results.iter().any(|x| self.is_exact[x.index()]);
        traits.is_pinned = self.is_pinned(node, role);
        let may_round = !is_kept
            && !traits.is_pinned
            && match role {
                Role::Layer => true,
                Role::Product | Role::Normalizing => traits.is_signal,
                Role::Arithmetic => traits.is_signal && !traits.is_fragile && !is_exact,
                Role::View | Role::Fragile | Role::Pinning | Role::Exacting | Role::Opaque => false,
            };
        // Attention takes its mask in either dtype, so that has no say.
        let (data, mask) = node.operands.split_at(roles::mask_position(node));
        // Rounding the operands of a view or a comparison would save nothing.
        let is_passive = role == Role::View || self.floats(&node.results).next().is_none();
        let is_half = if is_passive {
            (may_round || role == Role::View)
                && self.floats(&node.operands).all(|x| self.dtype(x) == DType::F16)
        } else {
            // A constant, a statistic or a mask is read in `f32`, and only the result is rounded.
            let is_plain = self.traits(data).all(|x| x.is_signal && !x.is_fragile);
            may_round && (is_plain || matches!(role, Role::Layer | Role::Product))
        };

        let dtype = if is_half { DType::F16 } else { DType::F32 };
        let operands = data.iter().map(|&x| self.read(x, dtype, &origin));
        let mut operands: Vec<_> = operands.collect::<Result<_>>()?;
        operands.extend(mask.iter().map(|x| self.values[x].0));
        let mut regions = node.regions.clone();
        if !is_kept && !matches!(node.op, Op::CustomGradient { .. }) {
            for region in &mut regions {
                let outputs;
                (*region, outputs) = self.region(node, region, is_exact)?;
                traits = traits.union(outputs);
            }
        }
        let location = node.location.clone();
        let results = self.new.add_node(node.op.clone(), &operands, regions, location)?.to_vec();

        traits.is_signal |= role == Role::Layer || matches!(node.op, Op::HostCall { .. });
        traits.is_fragile = traits.is_pinned
            || match role {
                Role::Layer | Role::Normalizing => false,
                Role::Product => traits.is_fragile && !traits.is_signal,
                Role::Fragile | Role::Pinning | Role::Exacting => true,
                Role::Arithmetic | Role::View | Role::Opaque => traits.is_fragile,
            };
        for (position, (&old, mut new)) in node.results.iter().zip(results).enumerate() {
            let is_statistic = role == Role::Normalizing && position > 0;
            if self.old.ty(old).dtype == DType::F32 && !is_statistic {
                let b = &mut Builder::new(&mut self.new, origin.clone());
                if may_round {
                    new = b.cast(new, DType::F16)?;
                }
                // Later ops read an output through its `f32` form, which thus has a gradient.
                if self.old.outputs().iter().any(|output| output.value == old) {
                    new = b.cast(new, DType::F32)?;
                }
            }
            let is_fragile = traits.is_fragile || is_statistic;
            self.values.insert(old, (new, Traits { is_fragile, ..traits }));
        }
        Ok(())
    }

    /// Whether the op would run in `f32` after `model.half()`. PyTorch promotes the operands of
    /// arithmetic, but a product takes one dtype. So where a pinned value meets a plain one in a
    /// product, the model would have cast it back.
    fn is_pinned(&self, node: &Node, role: Role) -> bool {
        let operands = || self.traits(&node.operands);
        let has_pinned = operands().any(|x| x.is_pinned);
        match role {
            Role::Pinning => true,
            Role::Layer => has_pinned && operands().all(|x| x.is_fragile),
            Role::Product => has_pinned && operands().all(|x| x.is_fragile || !x.is_signal),
            Role::Normalizing => operands().next().is_some_and(|x| x.is_pinned),
            Role::Arithmetic | Role::View | Role::Fragile | Role::Exacting | Role::Opaque => {
                has_pinned
            }
        }
    }

    /// A region of `node`, whose inputs stand for the node's last operands.
    fn region(&self, node: &Node, region: &Graph, is_exact: bool) -> Result<(Graph, Traits)> {
        let mut inputs: Vec<_> = node.operands.iter().rev().map(|x| self.values[x].1).collect();
        inputs.resize(region.inputs().len(), Traits::default());
        inputs.reverse();
        let carried = poptile_ir::carried_outputs(node).map_or(0, |outputs| outputs.len());
        // What one round of a loop makes fragile or pins, the next one reads.
        loop {
            let (new, outputs) = narrowed(region, self.kept, &inputs, is_exact)?;
            let next = |x: Traits| Traits { is_signal: x.is_signal, ..x.union(outputs) };
            if inputs[..carried].iter().all(|&x| next(x) == x) {
                return Ok((new, outputs));
            }
            inputs[..carried].iter_mut().for_each(|x| *x = next(*x));
        }
    }

    /// What an old value became; in `dtype`, if it was `f32`.
    fn read(&mut self, old: ValueId, dtype: DType, location: &Location) -> Result<ValueId> {
        let value = self.values[&old].0;
        if self.old.ty(old).dtype != DType::F32 || self.dtype(old) == dtype {
            return Ok(value);
        }
        if let Some(&cast) = self.casts.get(&value) {
            return Ok(cast);
        }
        let cast = Builder::new(&mut self.new, location.clone()).cast(value, dtype)?;
        self.casts.insert(value, cast);
        Ok(cast)
    }

    /// The dtype that an old value has now.
    fn dtype(&self, old: ValueId) -> DType {
        self.new.ty(self.values[&old].0).dtype
    }

    /// Those of some old values that are `f32`.
    fn floats(&self, values: &[ValueId]) -> impl Iterator<Item = ValueId> {
        values.iter().copied().filter(|&x| self.old.ty(x).dtype == DType::F32)
    }

    fn traits(&self, values: &[ValueId]) -> impl Iterator<Item = Traits> {
        self.floats(values).map(|x| self.values[&x].1)
    }
}

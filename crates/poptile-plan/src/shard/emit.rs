//! Building the graph that has a node for each piece of each op.

use std::collections::HashMap;

use poptile_graph::{DType, Location, Range, Result, Scalar, TensorType, ValueId};
use poptile_ipu::Target;
use poptile_ir::chips::{stage_of, with_label};
use poptile_ir::{BinaryOp, Builder, CoreOp, Graph, Node, Op, ReduceOp};
use poptile_passes::Pieces;

use super::choose::{Choices, Span};
use super::rules::{Part, SplitOp, narrowed};

pub(super) fn emit(old: &Graph, choices: &Choices, width: usize, target: &Target) -> Result<Graph> {
    let (new, made, wholes) = (Graph::default(), HashMap::new(), HashMap::new());
    let mut emitter = Emitter { old, choices, width, target, new, made, wholes };
    for input in old.inputs() {
        let (ty, graph) = (old.ty(input.value), &mut emitter.new);
        let made = match &choices.values[input.value.index()] {
            None => Made::Copies(vec![graph.add_input(&input.name, input.kind, ty.clone())?]),
            Some(it) => {
                let piece = |piece| {
                    let ty = TensorType::new(ty.dtype, it.pieces.shape(&ty.shape, piece));
                    graph.add_input(&Pieces::name(&input.name, piece), input.kind, ty)
                };
                Made::Pieces((0..it.pieces.count()).map(piece).collect::<Result<_>>()?)
            }
        };
        emitter.made.insert(input.value, made);
    }
    for (node, choice) in old.nodes().iter().zip(&choices.nodes) {
        match (choice, &node.op) {
            (Some((op, span)), _) => emitter.split(node, op, span)?,
            (None, Op::Accumulate { .. }) => emitter.accumulate(node)?,
            (None, Op::VarUpdate) => emitter.update(node)?,
            (None, _) => emitter.repeat(node)?,
        }
    }
    for output in old.outputs() {
        let value = emitter.whole(output.value, &Location::default())?;
        emitter.new.add_output(output.name.clone(), value);
    }
    Ok(emitter.new)
}

/// What a value of the old graph has become.
#[derive(Clone)]
enum Made {
    /// One for each chip of its stage, or else one for all.
    Copies(Vec<ValueId>),
    Pieces(Vec<ValueId>),
    Partials(ReduceOp, Vec<ValueId>),
}

struct Emitter<'a> {
    old: &'a Graph,
    choices: &'a Choices,
    width: usize,
    target: &'a Target,
    new: Graph,
    made: HashMap<ValueId, Made>,
    /// The values that have been joined so far, by the label of the chip that has them.
    wholes: HashMap<(ValueId, Option<usize>), ValueId>,
}

impl Emitter<'_> {
    /// `location` on the chip of this piece of its op. An op without a stage runs where its operands are.
    fn placed(&self, location: &Location, span: &Span, piece: usize) -> Location {
        let label =
            |own: usize| span.as_ref().map_or(own - own % self.width + piece, |it| it[piece]);
        with_label(location, stage_of(location).map(label))
    }

    fn rank(&self, location: &Location) -> usize {
        stage_of(location).map_or(0, |label| label % self.width)
    }

    /// An op that is not split. Effects, loops and branches run on the first chip of the stage alone.
    fn repeat(&mut self, node: &Node) -> Result<()> {
        let is_once =
            stage_of(&node.location).is_none() || node.has_effect() || !node.regions.is_empty();
        let mut copies = vec![Vec::new(); node.results.len()];
        for rank in 0..if is_once { 1 } else { self.width } {
            let location = self.placed(&node.location, &None, rank);
            let operands = node.operands.iter().map(|&value| self.whole(value, &location));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let results =
                self.new.add_node(node.op.clone(), &operands, node.regions.clone(), location)?;
            copies.iter_mut().zip(results).for_each(|(all, &result)| all.push(result));
        }
        self.made.extend(node.results.iter().copied().zip(copies.into_iter().map(Made::Copies)));
        Ok(())
    }

    fn split(&mut self, node: &Node, op: &SplitOp, span: &Span) -> Result<()> {
        let of_result = if let Part::Piece(pieces) = &op.result { Some(pieces) } else { None };
        let any = of_result.or(op.operands.iter().flatten().next()).expect("something is cut");
        let (shape, mut results) = (&self.old.ty(node.results[0]).shape, Vec::new());
        for piece in 0..any.count() {
            let location = self.placed(&node.location, span, piece);
            let operand = |(&value, pieces): (&ValueId, &Option<Pieces>)| match pieces {
                Some(pieces) => self.piece(value, pieces, piece, &location),
                None => self.whole(value, &location),
            };
            let operands = node.operands.iter().zip(&op.operands).map(operand);
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let own = of_result.map_or(node.op.clone(), |it| narrowed(&node.op, it, piece, shape));
            let b = &mut Builder::new(&mut self.new, location);
            let is_by_rows = |pieces: Option<&Pieces>| pieces.is_some_and(|it| it.axis == 1);
            results.push(match node.op {
                Op::Core(CoreOp::Lookup) if is_by_rows(op.operands[0].as_ref()) => {
                    let (rows, is_own) = own_rows(b, operands[1], any, piece)?;
                    let found = b.op(own, &[operands[0], rows])?;
                    // Adding a negative zero changes no number.
                    or_else(b, is_own, found, Scalar::Float(-0.0))?
                }
                Op::Core(CoreOp::Scatter { op: combine, .. }) if is_by_rows(of_result) => {
                    let (rows, is_own) = own_rows(b, operands[1], any, piece)?;
                    let identity = combine.identity(b.dtype(operands[0]));
                    let updates = or_else(b, is_own, operands[0], identity)?;
                    b.op(own, &[updates, rows])?
                }
                _ => b.op(own, &operands)?,
            });
        }
        let made = match op.result {
            Part::Piece(_) => Made::Pieces(results),
            Part::Partial(op) => Made::Partials(op, results),
        };
        self.made.insert(node.results[0], made);
        Ok(())
    }

    /// `value` as `like` is: in its pieces, or else whole.
    fn alike(&mut self, value: ValueId, like: ValueId) -> Result<Vec<ValueId>> {
        let made = self.old.producer(value).map(|node| node.location.clone()).unwrap_or_default();
        let Some(sharding) = &self.choices.values[like.index()] else {
            return Ok(vec![self.whole(value, &made)?]);
        };
        let piece = |piece| {
            let location = self.placed(&made, &sharding.span, piece);
            self.piece(value, &sharding.pieces, piece, &location)
        };
        (0..sharding.pieces.count()).map(piece).collect()
    }

    fn accumulate(&mut self, node: &Node) -> Result<()> {
        let pairs = node.operands.iter().zip(&node.results);
        let gradients = pairs.map(|(&gradient, &sum)| self.alike(gradient, sum));
        let gradients = gradients.collect::<Result<Vec<_>>>()?;
        let (op, location) = (node.op.clone(), node.location.clone());
        let mut sums = self.new.add_node(op, &gradients.concat(), Vec::new(), location)?.iter();
        for (&sum, pieces) in node.results.iter().zip(gradients) {
            let is_whole = self.choices.values[sum.index()].is_none();
            let own = sums.by_ref().take(pieces.len()).copied().collect();
            self.made.insert(sum, if is_whole { Made::Copies(own) } else { Made::Pieces(own) });
        }
        Ok(())
    }

    fn update(&mut self, node: &Node) -> Result<()> {
        let (target, value) = (node.operands[0], node.operands[1]);
        for (target, value) in
            self.alike(target, target)?.into_iter().zip(self.alike(value, target)?)
        {
            self.new.add_node(
                Op::VarUpdate,
                &[target, value],
                Vec::new(),
                node.location.clone(),
            )?;
        }
        Ok(())
    }

    /// One of these `pieces` of `value`, for an op at `reader`.
    fn piece(
        &mut self,
        value: ValueId,
        pieces: &Pieces,
        piece: usize,
        reader: &Location,
    ) -> Result<ValueId> {
        let is_cut_so =
            self.choices.values[value.index()].as_ref().map(|it| &it.pieces) == Some(pieces);
        if let (Made::Pieces(all), true) = (&self.made[&value], is_cut_so) {
            return Ok(all[piece]);
        }
        let whole = self.whole(value, reader)?;
        let b = &mut Builder::new(&mut self.new, reader.clone());
        let shape = pieces.shape(&b.shape(whole), piece);
        let own = Range::dense(pieces.edges[piece], pieces.length(piece));
        if b.size(whole, pieces.axis)? == pieces.period() {
            return b.slice(whole, pieces.axis, own);
        }
        let periods = in_periods(b, whole, pieces.axis, pieces.period())?;
        let own = b.slice(periods, pieces.axis + 1, own)?;
        b.reshape(own, &shape)
    }

    /// All of `value`, for an op at `reader`. It is put together in the stage that has made it.
    fn whole(&mut self, value: ValueId, reader: &Location) -> Result<ValueId> {
        let (made, rank) = (self.made[&value].clone(), self.rank(reader));
        if let Made::Copies(copies) = &made {
            return Ok(copies[rank % copies.len()]);
        }
        let producer = self.old.producer(value).map(Node::origin);
        let producer = producer.filter(|location| stage_of(location).is_some());
        let location = producer.map_or(reader.clone(), |it| self.placed(&it, &None, rank));
        let key = (value, stage_of(&location));
        if let Some(&whole) = self.wholes.get(&key) {
            return Ok(whole);
        }
        let whole = match (made, &self.choices.values[value.index()]) {
            (Made::Partials(op, partials), _) => self.reduced(value, op, &partials, location)?,
            (Made::Pieces(all), Some(sharding)) => {
                gathered(&mut Builder::new(&mut self.new, location), &all, &sharding.pieces)?
            }
            _ => unreachable!("only a value with a sharding has pieces"),
        };
        Ok(*self.wholes.entry(key).or_insert(whole))
    }

    /// The partial results of `value`, combined at `location`.
    ///
    /// Each chip gets all of them, if they are small. Otherwise each combines one share and passes that
    /// on, which sends fewer bytes but takes a second meeting.
    fn reduced(
        &mut self,
        value: ValueId,
        op: ReduceOp,
        partials: &[ValueId],
        location: Location,
    ) -> Result<ValueId> {
        let (ty, count) = (self.old.ty(value), partials.len());
        let Target { link_bytes_per_cycle, link_latency_cycles, link_sync_cycles, .. } =
            *self.target;
        // The two rails between the halves of the chips carry a quarter of all messages each way.
        let spared = ty.bytes().saturating_mul(count * (count - 2)) / 8 / link_bytes_per_cycle;
        let repays = count == self.width && spared > 2 * (link_latency_cycles + link_sync_cycles);
        let axis = (0..ty.rank()).max_by_key(|&axis| ty.shape[axis]);
        let Some(axis) = axis.filter(|&axis| repays && ty.shape[axis] >= count) else {
            return combined(&mut Builder::new(&mut self.new, location), op, partials);
        };
        let (edge, mut parts) =
            (|share: usize| ty.shape[axis] * share / count, vec![vec![]; count]);
        for &partial in partials {
            let at = self.new.producer(partial).map(Node::origin).unwrap_or_default();
            let b = &mut Builder::new(&mut self.new, at);
            for (share, parts) in parts.iter_mut().enumerate() {
                parts.push(b.slice(
                    partial,
                    axis,
                    Range::dense(edge(share), edge(share + 1) - edge(share)),
                )?);
            }
        }
        let mut shares = Vec::new();
        for (share, parts) in parts.iter().enumerate() {
            let at = self.placed(&location, &None, share);
            shares.push(combined(&mut Builder::new(&mut self.new, at), op, parts)?);
        }
        for rank in 0..count {
            let at = self.placed(&location, &None, rank);
            let key = (value, stage_of(&at));
            let whole = Builder::new(&mut self.new, at).op(CoreOp::Concat { axis }, &shares)?;
            self.wholes.insert(key, whole);
        }
        Ok(self.wholes[&(value, stage_of(&location))])
    }
}

/// Every chip combines them in the same order, and so gets the same bits.
fn combined(b: &mut Builder, op: ReduceOp, parts: &[ValueId]) -> Result<ValueId> {
    parts[1..].iter().try_fold(parts[0], |sum, &part| b.binary(op.pairwise(), sum, part))
}

/// The tensor that has `all` these pieces.
fn gathered(b: &mut Builder, all: &[ValueId], pieces: &Pieces) -> Result<ValueId> {
    let axis = pieces.axis;
    if b.size(all[0], axis)? == pieces.length(0) {
        return b.op(CoreOp::Concat { axis }, all);
    }
    let periods = all.iter().enumerate().map(|(at, &x)| in_periods(b, x, axis, pieces.length(at)));
    let periods = periods.collect::<Result<Vec<_>>>()?;
    let joined = b.op(CoreOp::Concat { axis: axis + 1 }, &periods)?;
    b.regroup(joined, axis..axis + 2, &[b.size(joined, axis)? * pieces.period()])
}

/// `x` with two axes in place of `axis`, of which the second has this `length`.
fn in_periods(b: &mut Builder, x: ValueId, axis: usize, length: usize) -> Result<ValueId> {
    b.regroup(x, axis..axis + 1, &[b.size(x, axis)? / length, length])
}

/// For `indices` into a table that is in these `pieces`: the nearest row of one piece, and whether it
/// is the one that is asked for.
fn own_rows(
    b: &mut Builder,
    indices: ValueId,
    pieces: &Pieces,
    piece: usize,
) -> Result<(ValueId, ValueId)> {
    let (shape, rows) = (b.shape(indices), pieces.period());
    // Looking up the rows' own numbers fails for an index outside the table, as the whole op would.
    let numbers = b.counting(rows, i32::try_from(rows).map_or(DType::I64, |_| DType::I32), 1)?;
    let numbers = b.broadcast(numbers, &[shape[0], rows, 1])?;
    let checked = b.op(CoreOp::Lookup, &[numbers, indices])?;
    let wanted = b.with(BinaryOp::Sub, checked, pieces.edges[piece] as i64)?;
    let nearest = b.clamp(wanted, 0, pieces.length(piece) as i64 - 1)?;
    Ok((b.reshape(nearest, &shape)?, b.binary(BinaryOp::Equal, wanted, nearest)?))
}

fn or_else(b: &mut Builder, condition: ValueId, x: ValueId, number: Scalar) -> Result<ValueId> {
    let number = b.scalar(number, b.dtype(x))?;
    b.select(condition, x, number)
}

//! `RNN`, `GRU` and `LSTM`.
//!
//! A plain layer is the IR's own. One with lengths, peepholes, clipping or other activations is a
//! `Repeat` of the step in `cell`.

mod cell;

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::composite::{Product, Recurrent, end_recurrent_round};
use poptile_ir::{BinaryOp, Builder, CoreOp, LoopInputs};

use self::cell::Cell;
pub(in crate::ops) use self::cell::Kind;
use super::named_activation::Function;
use crate::ops::{Args, Entry, many};

pub(super) const OPS: &[Entry] = &[
    many("RNN", 1, |b, a| standard(b, a, Kind::Rnn)),
    many("GRU", 3, |b, a| {
        standard(b, a, Kind::Gru { linear_before_reset: a.or("linear_before_reset", false)? })
    }),
    many("LSTM", 1, |b, a| standard(b, a, Kind::Lstm { is_coupled: a.or("input_forget", false)? })),
];

/// Changes what is about to be multiplied by a weight.
type Change = fn(&mut Builder, ValueId) -> Result<ValueId>;

/// What a quantized layer gives in another form than a standard one.
pub(in crate::ops) struct Operands {
    /// Those of the input and of the hidden state.
    pub weights: [ValueId; 2],
    pub lengths: Option<ValueId>,
    /// For the input and each hidden state of an LSTM.
    pub before_product: Option<Change>,
}

/// One direction of a layer.
struct Pass<'a> {
    cell: Cell<'a>,
    reverse: bool,
    states: Vec<ValueId>,
    /// The input's weight, the hidden state's, and a bias for each.
    weights: [ValueId; 4],
    peepholes: Option<ValueId>,
    before_product: Option<Change>,
}

fn standard(b: &mut Builder, a: &Args, kind: Kind) -> Result<Vec<ValueId>> {
    let weights = [a.input(1)?, a.input(2)?];
    layer(b, a, kind, Operands { weights, lengths: a.optional(4), before_product: None })
}

pub(in crate::ops) fn layer(
    b: &mut Builder,
    a: &Args,
    kind: Kind,
    operands: Operands,
) -> Result<Vec<ValueId>> {
    let Operands { weights: [input_weights, hidden_weights], lengths, before_product } = operands;
    if a.opset() < 7 {
        a.ignore("output_sequence");
    }
    let (dtype, is_batch_first) = (b.dtype(a.input(0)?), a.or("layout", false)?);
    let in_layout = |b: &mut Builder, x| if is_batch_first { b.swap_axes(x, 0, 1) } else { Ok(x) };
    let x = in_layout(b, a.input(0)?)?;
    let x = b.widen(x)?;
    let x = before_product.map_or(Ok(x), |change| change(b, x))?;
    let &[steps, batch, inputs] = &b.shape(x)[..] else {
        return Err(invalid!("{} is not a batch of sequences", b.ty(x)));
    };
    let choices: [(_, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (directions, size) = (a.choice("direction", &choices)?, b.size(hidden_weights, 2)?);
    ensure!(a.or("hidden_size", size)? == size, "`hidden_size` is not that of the weights");
    let (rows, clip) = (kind.order().len() * size, a.maybe("clip")?);
    let functions = Function::read(a, kind.functions(), directions.len())?;

    let mut passes = Vec::new();
    for (i, (&reverse, functions)) in
        directions.iter().zip(functions.chunks(kind.functions().len())).enumerate()
    {
        // This direction's part of an input, or zeros.
        let part_of = |b: &mut Builder, all: Option<ValueId>, shape: &[usize]| {
            let Some(all) = all else { return b.full(0, &TensorType::new(b.dtype(x), shape)) };
            let expected = [&[directions.len()], shape].concat();
            ensure!(b.shape(all) == expected, "{} must have the shape {expected:?}", b.ty(all));
            let part = b.slice(all, 0, Range::dense(i, 1))?;
            let part = b.reshape(part, shape)?;
            b.widen(part)
        };
        let biases = part_of(b, a.optional(3), &[2 * rows])?;
        let weights = [
            part_of(b, Some(input_weights), &[rows, inputs])?,
            part_of(b, Some(hidden_weights), &[rows, size])?,
            b.slice(biases, 0, Range::dense(0, rows))?,
            b.slice(biases, 0, Range::dense(rows, rows))?,
        ];
        let (is_lstm, mut states) = (matches!(kind, Kind::Lstm { .. }), Vec::new());
        for index in 5..6 + usize::from(is_lstm) {
            let all = a.optional(index).map(|all| in_layout(b, all)).transpose()?;
            states.push(part_of(b, all, &[batch, size])?);
        }
        let peepholes = if is_lstm { a.optional(7) } else { None };
        let peepholes = peepholes.map(|all| part_of(b, Some(all), &[3 * size])).transpose()?;
        let pass = Pass {
            cell: Cell { kind, functions, clip },
            reverse,
            states,
            weights,
            peepholes,
            before_product,
        };
        passes.push(match (pass.composite(), lengths) {
            (Some(op), None) => pass.plain(b, op, x, size)?,
            (_, lengths) => pass.stepwise(b, x, lengths)?,
        });
    }

    let mut results = Vec::new();
    for index in 0..passes[0].len() {
        let (axis, shape) =
            if index == 0 { (1, vec![steps, 1, batch, size]) } else { (0, vec![1, batch, size]) };
        let parts = passes.iter().map(|pass| b.reshape(pass[index], &shape));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let joined = b.op(CoreOp::Concat { axis }, &parts)?;
        let joined = match index {
            0 if is_batch_first => b.transpose(joined, &[2, 0, 1, 3])?,
            _ => in_layout(b, joined)?,
        };
        results.push(b.cast(joined, dtype)?);
    }
    Ok(results)
}

impl Pass<'_> {
    fn composite(&self) -> Option<Recurrent> {
        let (Cell { kind, functions, clip }, reverse) = (self.cell, self.reverse);
        let is_usual = functions == kind.functions();
        let op = match kind {
            Kind::Rnn if is_usual || functions == [Function::Relu] => {
                Recurrent::Rnn { relu: !is_usual, reverse }
            }
            Kind::Gru { linear_before_reset } if is_usual => {
                Recurrent::Gru { linear_before_reset, reverse }
            }
            Kind::Lstm { is_coupled: false } if is_usual => Recurrent::Lstm { reverse },
            _ => return None,
        };
        (clip.is_none() && self.peepholes.is_none() && self.before_product.is_none()).then_some(op)
    }

    /// The hidden state at every step, and then the last states.
    fn plain(
        &self,
        b: &mut Builder,
        op: Recurrent,
        x: ValueId,
        size: usize,
    ) -> Result<Vec<ValueId>> {
        let mut operands = [&[x], &self.states[..]].concat();
        for weight in self.weights {
            let block = |&gate: &usize| b.slice(weight, 0, Range::dense(gate * size, size));
            let blocks = self.cell.kind.order().iter().map(block).collect::<Result<Vec<_>>>()?;
            operands.push(b.op(CoreOp::Concat { axis: 0 }, &blocks)?);
        }
        Ok(b.node(op.into(), &operands, Vec::new())?.to_vec())
    }

    /// The same. Beyond its length, a sample keeps its states and gives zeros.
    fn stepwise(
        &self,
        b: &mut Builder,
        x: ValueId,
        lengths: Option<ValueId>,
    ) -> Result<Vec<ValueId>> {
        let [input_weight, hidden_weight, input_bias, hidden_bias] = self.weights;
        let mut scanned = vec![b.op(Product::Linear, &[x, input_weight, input_bias])?];
        if let Some(lengths) = lengths {
            let (steps, lengths) = (b.positions(x, 0)?, b.cast(lengths, DType::I64)?);
            let lengths = b.reshape(lengths, &[b.size(x, 1)?, 1])?;
            scanned.push(b.binary(BinaryOp::GreaterOrEqual, steps, lengths)?);
        }
        let fixed: Vec<_> =
            [hidden_weight, hidden_bias].into_iter().chain(self.peepholes).collect();
        let operands = LoopInputs { carried: &self.states, fixed: &fixed, scanned: &scanned };
        let results = b.repeat(b.size(x, 0)?, self.reverse, operands, |b, round| {
            let mut states = round.carried.to_vec();
            if let Some(change) = self.before_product {
                states[0] = change(b, states[0])?;
            }
            let carried = self.cell.step(b, round.scanned[0], &states, round.fixed)?;
            end_recurrent_round(b, round, carried)
        })?;
        Ok([results.stacked, results.carried].concat())
    }
}

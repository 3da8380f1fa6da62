//! Recurrent layers, each of one level and one direction.
//!
//! The operands are `(x[steps, batch, inputs], states..., input_weight, hidden_weight,
//! [input_bias, [hidden_bias]])`. A state is `[batch, size]`, and a weight has a block of rows for
//! each gate. The results are the hidden state at every step, and then the last states. With
//! `reverse`, the steps run from last to first.
//!
//! A last operand of `bool[steps, batch, 1]` says where a sample is over. There it keeps its states,
//! and gives zeros.

use poptile_graph::{DType, Range, Result, ValueId, ensure, invalid};

use super::{Activation, Product};
use crate::BinaryOp::Sub;
use crate::UnaryOp::{Sigmoid, Tanh};
use crate::{Builder, LoopInputs, LoopOutputs};

composites! {
    /// A recurrent layer. Below, `a` is the input's product and bias, and `u` the hidden state's.
    Recurrent:

    /// `h' = tanh(a + u)`, or the same with ReLU.
    Rnn { relu: bool, reverse: bool }, 4..=7, Float => rnn;
    /// With the gates `r`, `z`, `n` in that order: `h' = (1 - z) · n + z · h`, where
    /// `n = tanh(a + r · u)`. Without `linear_before_reset`, `r` scales `h` before its product.
    Gru { linear_before_reset: bool, reverse: bool }, 4..=7, Float => gru;
    /// With the states `h`, `c` and the gates `i`, `f`, `g`, `o` in those orders:
    /// `c' = f · c + i · g` and `h' = o · tanh(c')`. An eighth operand is a matrix that projects `h'`.
    Lstm { reverse: bool }, 5..=9, Float => lstm;
}

/// The operands of a layer, with their shapes checked.
struct Layer<'a> {
    x: ValueId,
    states: &'a [ValueId],
    input_weight: ValueId,
    hidden_weight: ValueId,
    biases: &'a [ValueId],
    projection: Option<ValueId>,
    is_over: Option<ValueId>,
}

impl<'a> Layer<'a> {
    fn new(b: &Builder, x: &'a [ValueId], states: usize, gates: usize) -> Result<Self> {
        let is_over = x.last().copied().filter(|&last| b.dtype(last) == DType::Bool);
        let (states, weights) = x[1..x.len() - usize::from(is_over.is_some())].split_at(states);
        let most = if states.len() == 2 { 5 } else { 4 };
        ensure!((2..=most).contains(&weights.len()), "cannot take {} weights", weights.len());
        let (x, biases) = (x[0], &weights[2..weights.len().min(4)]);
        let &[steps, batch, inputs] = &b.shape(x)[..] else {
            return Err(invalid!("{} is not a batch of sequences", b.ty(x)));
        };
        ensure!(steps > 0, "the sequence is empty");
        for ty in is_over.iter().map(|&flags| b.ty(flags)) {
            ensure!(ty.shape == [steps, batch, 1], "{ty} is no mask for {}", b.ty(x));
        }
        for &state in states {
            let ty = b.ty(state);
            ensure!(ty.rank() == 2 && ty.shape[0] == batch, "{ty} is no state for {}", b.ty(x));
        }
        let (hidden, rows) = (b.size(states[0], 1)?, gates * b.size(states[states.len() - 1], 1)?);
        let shapes = [vec![rows, inputs], vec![rows, hidden], vec![rows], vec![rows]];
        for (&weight, shape) in weights.iter().zip(shapes) {
            let ty = b.ty(weight);
            ensure!(ty.shape == shape, "a weight is {ty}, but must have the shape {shape:?}");
        }
        let (input_weight, hidden_weight, projection) =
            (weights[0], weights[1], weights.get(4).copied());
        Ok(Layer { x, states, input_weight, hidden_weight, biases, projection, is_over })
    }

    /// The input's product at all steps, with the sum of `biases`.
    fn project(&self, b: &mut Builder, biases: &[ValueId]) -> Result<ValueId> {
        let bias = match *biases {
            [first, second] => Some(b.add(first, second)?),
            _ => biases.first().copied(),
        };
        let operands: Vec<_> = [self.x, self.input_weight].into_iter().chain(bias).collect();
        b.op(Product::Linear, &operands)
    }

    /// Runs `cell` on each item of `sequence`, with `fixed` as the weights of its step.
    fn run(
        &self,
        b: &mut Builder,
        sequence: ValueId,
        fixed: &[ValueId],
        reverse: bool,
        cell: impl FnOnce(&mut Builder, RecurrentStep) -> Result<Vec<ValueId>>,
    ) -> Result<Vec<ValueId>> {
        let activate = &|b: &mut Builder, activated, x| match activated {
            Activated::Gate => b.unary(Sigmoid, x),
            Activated::Candidate | Activated::Output => b.unary(Tanh, x),
        };
        let step = |b: &mut Builder, input, states: &[ValueId], weights: &[ValueId]| {
            cell(b, RecurrentStep { input, states, weights, order: &[0, 1, 2, 3], activate })
        };
        let shape = b.shape(sequence);
        if shape[0] == 1 && self.is_over.is_none() {
            let item = b.reshape(sequence, &shape[1..])?;
            let states = step(b, item, self.states, fixed)?;
            let all = b.reshape(states[0], &[&[1], &b.shape(states[0])[..]].concat())?;
            return Ok([vec![all], states].concat());
        }
        let scanned: Vec<_> = [sequence].into_iter().chain(self.is_over).collect();
        let operands = LoopInputs { carried: self.states, fixed, scanned: &scanned };
        let results = b.repeat(shape[0], reverse, operands, |b, round| {
            let carried = step(b, round.scanned[0], round.carried, round.fixed)?;
            end_recurrent_round(b, round, carried)
        })?;
        Ok([results.stacked, results.carried].concat())
    }
}

/// What a round of a recurrent layer returns, given its next states. A second item of the round
/// says which samples are over. Those keep their states, and give zeros.
pub fn end_recurrent_round(
    b: &mut Builder,
    round: LoopInputs,
    mut carried: Vec<ValueId>,
) -> Result<LoopOutputs> {
    let mut output = carried[0];
    if let Some(&is_over) = round.scanned.get(1) {
        output = b.masked(output, is_over, 0)?;
        for (new, &old) in carried.iter_mut().zip(round.carried) {
            *new = b.select(is_over, old, *new)?;
        }
    }
    Ok(LoopOutputs { carried, stacked: vec![output] })
}

/// The blocks at the positions `order`, of `N` equal ones along `axis`.
fn blocks<const N: usize>(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    order: &[usize],
) -> Result<[ValueId; N]> {
    let (size, mut blocks) = (b.size(x, axis)? / N, [x; N]);
    for (block, position) in blocks.iter_mut().zip(order) {
        *block = b.slice(x, axis, Range::dense(position * size, size))?;
    }
    Ok(blocks)
}

/// What an activation is applied to.
#[derive(Clone, Copy)]
pub enum Activated {
    /// The sum of a gate. The usual activation is the sigmoid.
    Gate,
    /// The sum of the candidate state. The usual activation is `tanh`.
    Candidate,
    /// An LSTM's new cell. The usual activation is `tanh`.
    Output,
}

/// One step of a recurrent layer. Each kind of cell gives the next states.
pub struct RecurrentStep<'a> {
    /// The input's product and bias.
    pub input: ValueId,
    /// The hidden state, and then an LSTM's cell.
    pub states: &'a [ValueId],
    /// The hidden state's weight and any bias.
    pub weights: &'a [ValueId],
    /// The position of each gate's block, for the gates in the order that [`Recurrent`] gives.
    pub order: &'a [usize],
    /// Applies an activation.
    pub activate: &'a dyn Fn(&mut Builder, Activated, ValueId) -> Result<ValueId>,
}

impl RecurrentStep<'_> {
    /// `a + u`, for all gates.
    pub fn sum(&self, b: &mut Builder) -> Result<ValueId> {
        let hidden = b.op(Product::Linear, &[&self.states[..1], self.weights].concat())?;
        b.add(self.input, hidden)
    }

    /// A GRU's cell.
    pub fn gru(&self, b: &mut Builder, linear_before_reset: bool) -> Result<Vec<ValueId>> {
        let (state, input) = (self.states[0], blocks::<3>(b, self.input, 1, self.order)?);
        let product = b.op(Product::Linear, &[&[state], self.weights].concat())?;
        let hidden = blocks::<3>(b, product, 1, self.order)?;
        let (reset, update) = (b.add(input[0], hidden[0])?, b.add(input[1], hidden[1])?);
        let reset = (self.activate)(b, Activated::Gate, reset)?;
        let update = (self.activate)(b, Activated::Gate, update)?;
        let recalled = if linear_before_reset {
            b.mul(reset, hidden[2])?
        } else {
            let mut operands = vec![b.mul(reset, state)?];
            for &weight in self.weights {
                operands.push(blocks::<3>(b, weight, 0, self.order)?[2]);
            }
            b.op(Product::Linear, &operands)?
        };
        let candidate = b.add(input[2], recalled)?;
        let candidate = (self.activate)(b, Activated::Candidate, candidate)?;
        let change = b.sub(state, candidate)?;
        let change = b.mul(change, update)?;
        Ok(vec![b.add(candidate, change)?])
    }

    /// An LSTM's cell.
    ///
    /// `peepholes` has a block for the input, output and forget gates, in that order, which scales
    /// the cell before it is added to the gate. If coupled, the forget gate is `1 - i`.
    pub fn lstm(
        &self,
        b: &mut Builder,
        peepholes: Option<ValueId>,
        is_coupled: bool,
    ) -> Result<Vec<ValueId>> {
        let (sum, old) = (self.sum(b)?, self.states[1]);
        let [admit, forget, candidate, emit] = blocks(b, sum, 1, self.order)?;
        let peepholes = peepholes.map(|all| blocks::<3>(b, all, 0, &[0, 1, 2])).transpose()?;
        let gate = |b: &mut Builder, mut sum, peephole: usize, cell| {
            if let Some(peepholes) = peepholes {
                let seen = b.mul(peepholes[peephole], cell)?;
                sum = b.add(sum, seen)?;
            }
            (self.activate)(b, Activated::Gate, sum)
        };
        let admit = gate(b, admit, 0, old)?;
        let forget =
            if is_coupled { b.number_with(Sub, 1, admit)? } else { gate(b, forget, 2, old)? };
        // The output gate waits for the new cell only if it has a peephole, which reads that.
        let early = peepholes.is_none().then(|| gate(b, emit, 1, old));
        let candidate = (self.activate)(b, Activated::Candidate, candidate)?;
        let (kept, added) = (b.mul(forget, old)?, b.mul(admit, candidate)?);
        let cell = b.add(kept, added)?;
        let emit = early.unwrap_or_else(|| gate(b, emit, 1, cell))?;
        let squashed = (self.activate)(b, Activated::Output, cell)?;
        Ok(vec![b.mul(emit, squashed)?, cell])
    }
}

fn rnn(b: &mut Builder, x: &[ValueId], relu: bool, reverse: bool) -> Result<Vec<ValueId>> {
    let layer = Layer::new(b, x, 1, 1)?;
    let sequence = layer.project(b, layer.biases)?;
    layer.run(b, sequence, &[layer.hidden_weight], reverse, |b, step| {
        let sum = step.sum(b)?;
        Ok(vec![if relu { b.op(Activation::Relu, &[sum])? } else { b.unary(Tanh, sum)? }])
    })
}

fn gru(
    b: &mut Builder,
    x: &[ValueId],
    linear_before_reset: bool,
    reverse: bool,
) -> Result<Vec<ValueId>> {
    let layer = Layer::new(b, x, 1, 3)?;
    // Where the reset gate scales the hidden bias, that cannot join the input's.
    let joined = layer.biases.len().min(if linear_before_reset { 1 } else { 2 });
    let (joined, apart) = layer.biases.split_at(joined);
    let sequence = layer.project(b, joined)?;
    let fixed = [&[layer.hidden_weight], apart].concat();
    layer.run(b, sequence, &fixed, reverse, |b, step| step.gru(b, linear_before_reset))
}

fn lstm(b: &mut Builder, x: &[ValueId], reverse: bool) -> Result<Vec<ValueId>> {
    let layer = Layer::new(b, x, 2, 4)?;
    let projection = layer.projection;
    let sizes = [b.size(x[1], 1)?, b.size(x[2], 1)?];
    let suits = projection.map_or(sizes[0] == sizes[1], |matrix| b.shape(matrix) == sizes);
    ensure!(suits, "no projection leads from the cell {} to the state {}", b.ty(x[2]), b.ty(x[1]));
    let sequence = layer.project(b, layer.biases)?;
    let fixed: Vec<_> = [layer.hidden_weight].into_iter().chain(projection).collect();
    layer.run(b, sequence, &fixed, reverse, |b, step| {
        let mut states =
            RecurrentStep { weights: &step.weights[..1], ..step }.lstm(b, None, false)?;
        if let Some(&projection) = step.weights.get(1) {
            states[0] = b.op(Product::Linear, &[states[0], projection])?;
        }
        Ok(states)
    })
}

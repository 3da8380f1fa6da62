//! Recurrent layers, each of one level and one direction.
//!
//! The operands are `(x[steps, batch, inputs], states..., input_weight, hidden_weight,
//! [input_bias, [hidden_bias]])`. A state is `[batch, size]`, and a weight has a block of rows for
//! each gate. The results are the hidden state at every step, and then the last states. With
//! `reverse`, the steps run from last to first.

use poptile_graph::{Range, Result, ValueId, ensure, invalid};

use super::{Activation, Product};
use crate::UnaryOp::Tanh;
use crate::{Builder, LoopInputs, LoopOutputs};

composites! {
    /// A recurrent layer. Below, `a` is the input's product and bias, and `u` the hidden state's.
    Recurrent:

    /// `h' = tanh(a + u)`, or the same with ReLU.
    Rnn { relu: bool, reverse: bool }, 4..=6, Float => rnn;
    /// With the gates `r`, `z`, `n` in that order: `h' = (1 - z) · n + z · h`, where
    /// `n = tanh(a + r · u)`. Without `linear_before_reset`, `r` scales `h` before its product.
    Gru { linear_before_reset: bool, reverse: bool }, 4..=6, Float => gru;
    /// With the states `h`, `c` and the gates `i`, `f`, `g`, `o` in those orders:
    /// `c' = f · c + i · g` and `h' = o · tanh(c')`. An eighth operand is a matrix that projects `h'`.
    Lstm { reverse: bool }, 5..=8, Float => lstm;
}

/// The operands of a layer, with their shapes checked.
struct Layer<'a> {
    x: ValueId,
    states: &'a [ValueId],
    input_weight: ValueId,
    hidden_weight: ValueId,
    biases: &'a [ValueId],
}

impl<'a> Layer<'a> {
    fn new(b: &Builder, x: &'a [ValueId], states: usize, gates: usize) -> Result<Self> {
        let (states, weights) = x[1..].split_at(states);
        let (x, biases) = (x[0], &weights[2..weights.len().min(4)]);
        let &[steps, batch, inputs] = &b.shape(x)[..] else {
            return Err(invalid!("{} is not a batch of sequences", b.ty(x)));
        };
        ensure!(steps > 0, "the sequence is empty");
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
        Ok(Layer { x, states, input_weight: weights[0], hidden_weight: weights[1], biases })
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

    /// Runs `step(item, states, fixed)`, which gives the next states, on each item of `sequence`.
    fn run(
        &self,
        b: &mut Builder,
        sequence: ValueId,
        fixed: &[ValueId],
        reverse: bool,
        step: impl FnOnce(&mut Builder, ValueId, &[ValueId], &[ValueId]) -> Result<Vec<ValueId>>,
    ) -> Result<Vec<ValueId>> {
        let shape = b.shape(sequence);
        if shape[0] == 1 {
            let item = b.reshape(sequence, &shape[1..])?;
            let states = step(b, item, self.states, fixed)?;
            let all = b.reshape(states[0], &[&[1], &b.shape(states[0])[..]].concat())?;
            return Ok([vec![all], states].concat());
        }
        let operands = LoopInputs { carried: self.states, fixed, scanned: &[sequence] };
        let results = b.repeat(shape[0], reverse, operands, |b, round| {
            let carried = step(b, round.scanned[0], round.carried, round.fixed)?;
            Ok(LoopOutputs { stacked: vec![carried[0]], carried })
        })?;
        Ok([results.stacked, results.carried].concat())
    }
}

/// `N` equal blocks along `axis`.
fn blocks<const N: usize>(b: &mut Builder, x: ValueId, axis: usize) -> Result<[ValueId; N]> {
    let (size, mut blocks) = (b.size(x, axis)? / N, [x; N]);
    for (index, block) in blocks.iter_mut().enumerate() {
        *block = b.slice(x, axis, Range::dense(index * size, size))?;
    }
    Ok(blocks)
}

fn sigmoid(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    b.op(Activation::Sigmoid, &[x])
}

fn rnn(b: &mut Builder, x: &[ValueId], relu: bool, reverse: bool) -> Result<Vec<ValueId>> {
    let layer = Layer::new(b, x, 1, 1)?;
    let sequence = layer.project(b, layer.biases)?;
    layer.run(b, sequence, &[layer.hidden_weight], reverse, |b, input, states, weights| {
        let hidden = b.op(Product::Linear, &[states[0], weights[0]])?;
        let sum = b.add(input, hidden)?;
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
    layer.run(b, sequence, &fixed, reverse, |b, input, states, weights| {
        let (state, input) = (states[0], blocks::<3>(b, input, 1)?);
        let product = b.op(Product::Linear, &[&[state], weights].concat())?;
        let hidden = blocks::<3>(b, product, 1)?;
        let (reset, update) = (b.add(input[0], hidden[0])?, b.add(input[1], hidden[1])?);
        let (reset, update) = (sigmoid(b, reset)?, sigmoid(b, update)?);
        let recalled = if linear_before_reset {
            b.mul(reset, hidden[2])?
        } else {
            let (kept, [_, _, weight]) = (b.mul(reset, state)?, blocks(b, weights[0], 0)?);
            b.op(Product::Linear, &[kept, weight])?
        };
        let candidate = b.add(input[2], recalled)?;
        let candidate = b.unary(Tanh, candidate)?;
        let change = b.sub(state, candidate)?;
        let change = b.mul(change, update)?;
        Ok(vec![b.add(candidate, change)?])
    })
}

fn lstm(b: &mut Builder, x: &[ValueId], reverse: bool) -> Result<Vec<ValueId>> {
    let (layer, projection) = (Layer::new(b, x, 2, 4)?, x.get(7).copied());
    let sizes = [b.size(x[1], 1)?, b.size(x[2], 1)?];
    let suits = projection.map_or(sizes[0] == sizes[1], |matrix| b.shape(matrix) == sizes);
    ensure!(suits, "no projection leads from the cell {} to the state {}", b.ty(x[2]), b.ty(x[1]));
    let sequence = layer.project(b, layer.biases)?;
    let fixed: Vec<_> = [layer.hidden_weight].into_iter().chain(projection).collect();
    layer.run(b, sequence, &fixed, reverse, |b, input, states, weights| {
        let hidden = b.op(Product::Linear, &[states[0], weights[0]])?;
        let sum = b.add(input, hidden)?;
        let [admit, forget, candidate, emit] = blocks(b, sum, 1)?;
        let (admit, forget, emit) = (sigmoid(b, admit)?, sigmoid(b, forget)?, sigmoid(b, emit)?);
        let candidate = b.unary(Tanh, candidate)?;
        let (kept, added) = (b.mul(forget, states[1])?, b.mul(admit, candidate)?);
        let cell = b.add(kept, added)?;
        let squashed = b.unary(Tanh, cell)?;
        let mut state = b.mul(emit, squashed)?;
        if let Some(&projection) = weights.get(1) {
            state = b.op(Product::Linear, &[state, projection])?;
        }
        Ok(vec![state, cell])
    })
}

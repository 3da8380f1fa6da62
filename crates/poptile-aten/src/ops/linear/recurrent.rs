//! Recurrent layers and their cells.

use poptile_graph::{
    Argument, Attribute, DType, Range, Result, TensorType, ValueId, ensure, unsupported,
};
use poptile_ir::Builder;
use poptile_ir::composite::Recurrent;

use crate::ops::Aliasing::AnyLayout;
use crate::ops::random::dropout::dropped;
use crate::ops::shape::strided::concat;
use crate::ops::shape::view::unsqueeze;
use crate::ops::{Args, Entry, many, op};

macro_rules! layers {
    ($name:literal, $state:literal) => {
        layers!($name, $state, "bool batch_first")
    };
    ($name:literal, $state:literal, $last:literal) => {
        concat!(
            $name,
            "(Tensor input, ",
            $state,
            " hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, \
             bool bidirectional, ",
            $last,
            ")"
        )
    };
}

macro_rules! cell {
    ($name:literal, $state:literal) => {
        concat!(
            $name,
            "(Tensor input, ",
            $state,
            " hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None)"
        )
    };
}

pub(crate) const OPS: &[Entry] = &[
    many(layers!("rnn_tanh", "Tensor"), |b, a| stack(b, a, Kind::Tanh)).with(AnyLayout),
    many(layers!("rnn_relu", "Tensor"), |b, a| stack(b, a, Kind::Relu)).with(AnyLayout),
    many(layers!("gru", "Tensor"), |b, a| stack(b, a, Kind::Gru)).with(AnyLayout),
    many(layers!("lstm", "Tensor[]"), |b, a| stack(b, a, Kind::Lstm)).with(AnyLayout),
    op(cell!("rnn_tanh_cell", "Tensor"), |b, a| Ok(step(b, a, Kind::Tanh)?[0])).with(AnyLayout),
    op(cell!("rnn_relu_cell", "Tensor"), |b, a| Ok(step(b, a, Kind::Relu)?[0])).with(AnyLayout),
    op(cell!("gru_cell", "Tensor"), |b, a| Ok(step(b, a, Kind::Gru)?[0])).with(AnyLayout),
    many(cell!("lstm_cell", "Tensor[]"), |b, a| step(b, a, Kind::Lstm)).with(AnyLayout),
];

/// The layers on a padded batch, with a mask of the steps that are beyond each length. The Python
/// package runs packed sequences with them.
pub(crate) const INTERNAL: &[Entry] = &[
    many(layers!("poptile.masked_rnn_tanh", "Tensor", "Tensor is_over"), |b, a| {
        masked(b, a, Kind::Tanh)
    })
    .with(AnyLayout),
    many(layers!("poptile.masked_rnn_relu", "Tensor", "Tensor is_over"), |b, a| {
        masked(b, a, Kind::Relu)
    })
    .with(AnyLayout),
    many(layers!("poptile.masked_gru", "Tensor", "Tensor is_over"), |b, a| masked(b, a, Kind::Gru))
        .with(AnyLayout),
    many(layers!("poptile.masked_lstm", "Tensor[]", "Tensor is_over"), |b, a| {
        masked(b, a, Kind::Lstm)
    })
    .with(AnyLayout),
];

/// Refuses a call that packs sequences, unpacks them or runs a layer on them.
pub(crate) fn refuse_packed(name: &str, arguments: &[Argument]) -> Result<()> {
    let is_packed = match name {
        "aten._pack_padded_sequence" | "aten._pad_packed_sequence" => true,
        // The batch sizes come second, which makes the list of weights the fourth.
        "aten.rnn_tanh" | "aten.rnn_relu" | "aten.gru" | "aten.lstm" => {
            arguments.get(3).is_some_and(|fourth| matches!(fourth.value, Attribute::List(_)))
        }
        _ => false,
    };
    if is_packed {
        return Err(unsupported!(
            "packed sequences are supported only from Python; run the padded batch and mask or \
             gather its outputs"
        ));
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Tanh,
    Relu,
    Gru,
    Lstm,
}

impl Kind {
    fn states(self, a: &Args) -> Result<Vec<ValueId>> {
        if self != Kind::Lstm {
            return Ok(vec![a.tensor("hx")?]);
        }
        let states = a.tensors("hx")?;
        ensure!(states.len() == 2, "takes two states, not {}", states.len());
        Ok(states)
    }

    /// One level in one direction: its outputs, and then its last states.
    fn layer(self, b: &mut Builder, operands: &[ValueId], reverse: bool) -> Result<Vec<ValueId>> {
        let op = match self {
            Kind::Tanh | Kind::Relu => Recurrent::Rnn { relu: self == Kind::Relu, reverse },
            Kind::Gru => Recurrent::Gru { linear_before_reset: true, reverse },
            Kind::Lstm => Recurrent::Lstm { reverse },
        };
        Ok(b.node(op.into(), operands, Vec::new())?.to_vec())
    }
}

/// A bias of zeros for `weight`, to fill the place of one that is absent.
fn no_bias(b: &mut Builder, weight: ValueId) -> Result<ValueId> {
    b.full(0, &TensorType::new(b.dtype(weight), [b.size(weight, 0)?]))
}

fn step(b: &mut Builder, a: &Args, kind: Kind) -> Result<Vec<ValueId>> {
    let (x, weights) = (unsqueeze(b, a.this()?, 0)?, vec![a.tensor("w_ih")?, a.tensor("w_hh")?]);
    let biases = match (a.optional("b_ih")?, a.optional("b_hh")?) {
        (None, Some(hidden)) => vec![no_bias(b, weights[0])?, hidden],
        (input, hidden) => input.into_iter().chain(hidden).collect(),
    };
    let operands = [vec![x], kind.states(a)?, weights, biases].concat();
    Ok(kind.layer(b, &operands, false)?.split_off(1))
}

fn stack(b: &mut Builder, a: &Args, kind: Kind) -> Result<Vec<ValueId>> {
    let is_batch_first = a.get("batch_first")?;
    let turned = |b: &mut Builder, x| if is_batch_first { b.swap_axes(x, 0, 1) } else { Ok(x) };
    let x = turned(b, a.this()?)?;
    let mut results = levels(b, a, kind, x, &[])?;
    results[0] = turned(b, results[0])?;
    Ok(results)
}

fn masked(b: &mut Builder, a: &Args, kind: Kind) -> Result<Vec<ValueId>> {
    let is_over = a.tensor("is_over")?;
    ensure!(b.dtype(is_over) == DType::Bool, "{} is no mask", b.ty(is_over));
    levels(b, a, kind, a.this()?, &[is_over])
}

/// Each level reads the outputs of the one below, with those of both directions side by side. In
/// training, they pass a dropout on the way.
fn levels(
    b: &mut Builder,
    a: &Args,
    kind: Kind,
    mut x: ValueId,
    mask: &[ValueId],
) -> Result<Vec<ValueId>> {
    let levels: usize = a.get("num_layers")?;
    let (dropout, is_training): (f64, bool) = (a.get("dropout")?, a.get("train")?);
    let directions = 1 + usize::from(a.get::<bool>("bidirectional")?);
    let layers = levels.saturating_mul(directions);
    let (states, weights) = (kind.states(a)?, weights(b, a, kind, layers)?);
    for ty in states.iter().map(|&state| b.ty(state)) {
        ensure!(ty.rank() == 3 && ty.shape[0] == layers, "{ty} is no state for {layers} layers");
    }

    let mut last_states = vec![Vec::new(); states.len()];
    for (level, weights) in weights.chunks(directions).enumerate() {
        if is_training && level > 0 {
            x = dropped(b, x, dropout)?;
        }
        let mut outputs = Vec::new();
        for (direction, weights) in weights.iter().enumerate() {
            let mut operands = vec![x];
            for &state in &states {
                let row = b.slice(state, 0, Range::dense(level * directions + direction, 1))?;
                operands.push(b.reshape(row, &b.shape(state)[1..])?);
            }
            let results =
                kind.layer(b, &[&operands[..], weights, mask].concat(), direction == 1)?;
            outputs.push(results[0]);
            for (list, &state) in last_states.iter_mut().zip(&results[1..]) {
                list.push(unsqueeze(b, state, 0)?);
            }
        }
        x = concat(b, &outputs, 2)?;
    }
    [Ok(x)].into_iter().chain(last_states.iter().map(|list| concat(b, list, 0))).collect()
}

/// The weights of each layer, as its composite takes them.
fn weights(b: &mut Builder, a: &Args, kind: Kind, layers: usize) -> Result<Vec<Vec<ValueId>>> {
    let (all, plain) = (a.tensors("params")?, if a.get("has_biases")? { 4 } else { 2 });
    let each = all.len().checked_div(layers).unwrap_or(0);
    let is_projected = kind == Kind::Lstm && each == plain + 1;
    let suits = (each == plain || is_projected) && each * layers == all.len();
    ensure!(suits, "{} tensors are not the weights of {layers} layers", all.len());
    let complete = |weights: &[ValueId]| match *weights {
        [input, hidden, projection] => {
            let zeros = no_bias(b, input)?;
            Ok(vec![input, hidden, zeros, zeros, projection])
        }
        _ => Ok(weights.to_vec()),
    };
    all.chunks(each).map(complete).collect()
}

//! The IR's recurrent cell, with ONNX's order of gates, activations and clipping.

use poptile_graph::{Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::{Activated, Activation, RecurrentStep};

use crate::ops::layers::named_activation::Function;

#[derive(Clone, Copy)]
pub(in crate::ops) enum Kind {
    Rnn,
    /// The gates are update, reset and candidate.
    Gru {
        linear_before_reset: bool,
    },
    /// The gates are input, output, forget and candidate. If coupled, forget is `1 - input`.
    Lstm {
        is_coupled: bool,
    },
}

impl Kind {
    /// Where each gate of the IR's layer lies.
    pub fn order(self) -> &'static [usize] {
        match self {
            Kind::Rnn => &[0],
            Kind::Gru { .. } => &[1, 0, 2],
            Kind::Lstm { .. } => &[0, 2, 3, 1],
        }
    }

    /// The usual activations.
    pub fn functions(self) -> &'static [Function] {
        match self {
            Kind::Rnn => &[Function::Tanh],
            Kind::Gru { .. } => &[Function::Sigmoid, Function::Tanh],
            Kind::Lstm { .. } => &[Function::Sigmoid, Function::Tanh, Function::Tanh],
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub kind: Kind,
    pub functions: &'a [Function],
    /// The bound on what a gate's activation is given.
    pub clip: Option<f64>,
}

impl Cell<'_> {
    /// The next states. `input` is already multiplied, and `fixed` is the hidden state's weight, its
    /// bias and any peepholes.
    pub fn step(
        self,
        b: &mut Builder,
        input: ValueId,
        states: &[ValueId],
        fixed: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let activate = &|b: &mut Builder, activated, x| self.activate(b, activated, x);
        let (weights, order) = (&fixed[..2], self.kind.order());
        let step = RecurrentStep { input, states, weights, order, activate };
        match self.kind {
            Kind::Rnn => step.sum(b).and_then(|sum| Ok(vec![activate(b, Activated::Gate, sum)?])),
            Kind::Gru { linear_before_reset } => step.gru(b, linear_before_reset),
            Kind::Lstm { is_coupled } => step.lstm(b, fixed.get(2).copied(), is_coupled),
        }
    }

    fn activate(self, b: &mut Builder, activated: Activated, mut x: ValueId) -> Result<ValueId> {
        let function = match activated {
            Activated::Gate => self.functions[0],
            Activated::Candidate => self.functions[1],
            // The cell is not clipped.
            Activated::Output => return self.functions[2].apply(b, x),
        };
        if let Some(bound) = self.clip {
            x = b.op(Activation::HardTanh { min: (-bound).into(), max: bound.into() }, &[x])?;
        }
        function.apply(b, x)
    }
}

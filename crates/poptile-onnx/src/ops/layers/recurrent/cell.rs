//! One step of a recurrent layer, with the gates in ONNX's order.

use poptile_graph::{Range, Result, ValueId};
use poptile_ir::composite::{Activation, Product};
use poptile_ir::{BinaryOp, Builder};

use super::activation::Function;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Rnn,
    /// The gates are update, reset and candidate.
    Gru {
        linear_before_reset: bool,
    },
    /// The gates are input, output, forget and candidate. If coupled, it forgets what it admits.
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
        let size = b.size(states[0], 1)?;
        let block = |b: &mut Builder, x, axis, gate: usize| {
            b.slice(x, axis, Range::dense(gate * size, size))
        };
        let hidden = b.op(Product::Linear, &[states[0], fixed[0], fixed[1]])?;
        let sums = b.add(input, hidden)?;
        // A gate's activation, after a look at `cell` through its peephole if there is one.
        let gate = |b: &mut Builder, gate: usize, cell: ValueId| {
            let mut sum = block(b, sums, 1, gate)?;
            if let Some(&peepholes) = fixed.get(2) {
                let peephole = block(b, peepholes, 0, gate)?;
                let seen = b.mul(peephole, cell)?;
                sum = b.add(sum, seen)?;
            }
            self.activate(b, 0, sum)
        };
        match self.kind {
            Kind::Rnn => Ok(vec![self.activate(b, 0, sums)?]),
            Kind::Gru { linear_before_reset } => {
                let (update, reset) = (gate(b, 0, states[0])?, gate(b, 1, states[0])?);
                let recalled = if linear_before_reset {
                    let product = block(b, hidden, 1, 2)?;
                    b.mul(reset, product)?
                } else {
                    let operands = [
                        b.mul(reset, states[0])?,
                        block(b, fixed[0], 0, 2)?,
                        block(b, fixed[1], 0, 2)?,
                    ];
                    b.op(Product::Linear, &operands)?
                };
                let fresh = block(b, input, 1, 2)?;
                let candidate = b.add(fresh, recalled)?;
                let candidate = self.activate(b, 1, candidate)?;
                let change = b.sub(states[0], candidate)?;
                let change = b.mul(change, update)?;
                Ok(vec![b.add(candidate, change)?])
            }
            Kind::Lstm { is_coupled } => {
                let admit = gate(b, 0, states[1])?;
                let keep = if is_coupled {
                    b.number_with(BinaryOp::Sub, 1, admit)?
                } else {
                    gate(b, 2, states[1])?
                };
                let candidate = block(b, sums, 1, 3)?;
                let candidate = self.activate(b, 1, candidate)?;
                let (kept, added) = (b.mul(keep, states[1])?, b.mul(admit, candidate)?);
                let cell = b.add(kept, added)?;
                let (emit, squashed) = (gate(b, 1, cell)?, self.functions[2].apply(b, cell)?);
                Ok(vec![b.mul(emit, squashed)?, cell])
            }
        }
    }

    fn activate(self, b: &mut Builder, function: usize, mut x: ValueId) -> Result<ValueId> {
        if let Some(bound) = self.clip {
            x = b.op(Activation::HardTanh { min: (-bound).into(), max: bound.into() }, &[x])?;
        }
        self.functions[function].apply(b, x)
    }
}

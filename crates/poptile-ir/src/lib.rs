//! The PopART-like IR: its ops with their type and gradient rules, and
//! a whole-tensor evaluator.
//!
//! Ops come in two kinds. A [`Composite`] reads like the model (`Conv`, `Softmax`) and is defined
//! by its expansion. A [`CoreOp`] is defined by its [`Action`], which the evaluator and the
//! lowering both carry out. This crate knows nothing of PyTorch or of tiles.

mod action;
mod backward;
mod builder;
pub mod chips;
pub mod composite;
mod core_op;
pub mod counted;
mod evaluate;
mod expand;
mod gradient;
mod loops;
mod op;
mod syntax;

pub use action::{Action, Feed, Task};
pub use backward::Backward;
pub use builder::Builder;
pub use chips::ChipOp;
pub use composite::Composite;
pub use core_op::{CoreOp, Pads};
pub use evaluate::{Evaluation, Evaluator, evaluate, evaluate_core, evaluate_with_host};
pub use expand::{expand, expand_where};
pub use gradient::core_gradients;
pub use loops::{Loop, LoopInputs, LoopOutputs, carried_outputs};
pub use op::verify;
use poptile_graph::{Tensor, TensorType};
pub use poptile_kernels::{
    BinaryOp, Collective, FloatControl, FloatState, Group, Overflow, Partials, ReduceOp, ScalarOp,
    UnaryOp, Window,
};

/// An op of the `ir` and `optimized` stages. Only those of the second are ever saved.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A small tensor known at compile time. Weights are inputs, never constants.
    Constant(Tensor),
    /// An op with a kernel, or a view.
    Core(CoreOp),
    /// An op that expands to core ops.
    Composite(Composite),
    /// Moves a value between chips, replicas or memories.
    Chip(ChipOp),
    /// Runs its region several times.
    Repeat(Loop),
    /// Runs its region for as long as a condition is true, so perhaps never.
    ///
    /// The operands are the first condition, one `bool`, and then carried and fixed values. The
    /// region takes those values, and returns the next condition and the next carried values. The
    /// results are the carried values at the end.
    While,
    /// Runs its first region if the first operand, one `bool`, is true, or else its second. Each
    /// takes the other operands.
    If,
    /// Runs its region once, on its operands. Outlining names the function of calls that are alike.
    #[allow(missing_docs)]
    Call { function: String },
    /// Gives its first `results` operands, with a gradient of the user's own.
    ///
    /// The next operands are the inputs that those were computed from, and the rest are saved for
    /// the region. That takes each result's gradient and the saved values, and returns each
    /// input's.
    #[allow(missing_docs)]
    CustomGradient { results: usize },
    /// An `i64` that differs from that of every other node, round of a loop and step. Every
    /// random draw is a pure function of such a key and of each element's position.
    RandomKey,
    /// An effect: the call fails with this message if its operand, one `bool`, is true.
    #[allow(missing_docs)]
    Check { message: String },
    /// An effect: marks its operand as a loss, for training to minimise.
    Objective,
    /// An effect: the graph up to here runs `count` times, each on inputs of its own, and the rest
    /// runs once after. The results are the sums of the operands.
    #[allow(missing_docs)]
    Accumulate { count: usize },
    /// An effect: when the call ends, the graph input that is its first operand takes the value of
    /// its second. Within the call, the input keeps the value that it had.
    VarUpdate,
    /// An effect: the operands go to the host, whose function of this name gives the results.
    #[allow(missing_docs)]
    HostCall { function: String, results: Vec<TensorType> },
}

/// A graph of the `ir` or `optimized` stage.
pub type Graph = poptile_graph::Graph<Op>;

/// A node of such a graph.
pub type Node = poptile_graph::Node<Op>;

/// The greatest common divisor. That of 0 and `b` is `b`.
pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

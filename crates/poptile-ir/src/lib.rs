//! The PopART-like IR: its ops, its passes and a whole-tensor evaluator.
//!
//! Ops come in two kinds. A [`Composite`] reads like the model (`Conv`, `Softmax`) and is defined
//! by its expansion. A [`CoreOp`] is defined by its [`Action`], which the evaluator and the
//! lowering both carry out. This crate knows nothing of PyTorch or of tiles.

mod action;
mod autodiff;
mod builder;
pub mod chips;
pub mod composite;
mod core_op;
mod evaluate;
mod loops;
mod op;
pub mod passes;
mod probes;
mod specialize;
mod syntax;
pub mod training;

pub use action::{Action, Feed, Task};
pub use builder::Builder;
pub use chips::ChipOp;
pub use composite::Composite;
pub use core_op::{CoreOp, Pads};
pub use evaluate::{Evaluation, Evaluator, evaluate, evaluate_with_host};
pub use loops::{Loop, LoopInputs, LoopOutputs};
pub use op::Op;
pub use passes::{Optimized, available_memory, optimize, optimize_with};
pub use poptile_kernels::{
    BinaryOp, Collective, FloatControl, FloatState, Overflow, Partials, ReduceOp, ScalarOp,
    UnaryOp, Window,
};
pub use probes::{Probe, Probed};
pub use specialize::{Purpose, RANDOM_STATE, Specialized, specialize, tensor_names};

/// A graph of the `ir` or `optimized` stage.
pub type Graph = poptile_graph::Graph<Op>;

/// A node of such a graph.
pub type Node = poptile_graph::Node<Op>;

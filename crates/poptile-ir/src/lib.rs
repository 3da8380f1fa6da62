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
pub use expand::expand;
pub use gradient::core_gradients;
pub use loops::{Loop, LoopInputs, LoopOutputs};
pub use op::{Op, verify};
pub use poptile_kernels::{
    BinaryOp, Collective, FloatControl, FloatState, Overflow, Partials, ReduceOp, ScalarOp,
    UnaryOp, Window,
};

/// A graph of the `ir` or `optimized` stage.
pub type Graph = poptile_graph::Graph<Op>;

/// A node of such a graph.
pub type Node = poptile_graph::Node<Op>;

//! The machine model: targets, the tile program with its verifier and text, and what it costs.
//!
//! This is all that the lowering and the simulator know of each other. The program is held in
//! closed form: nothing in it lists tiles or elements, so its size does not depend on the chip's.

mod clock;
pub mod cost;
mod cycles;
mod layers;
mod layout;
mod lifetime;
mod loads;
mod lockstep;
mod movement;
mod numbering;
mod overhead;
mod print;
mod profile;
mod program;
mod runs;
mod spans;
mod step;
mod stream_times;
mod system;
mod target;
mod timeline;
mod variable;
mod verify;

pub use cycles::Cycles;
pub use layers::{LayerProfile, layers};
pub use layout::{AxisCut, Layout, Split};
pub use lifetime::{Lifetime, disjoint_lifetimes, lifetimes};
pub use numbering::{Body, Numbered};
pub use profile::{ChipProfile, Memory, OpProfile, Profile, Traffic};
pub use program::Program;
pub use runs::{Decisions, LoopProfile};
pub use spans::{Activity, Span, spans};
pub use step::{
    CollectiveCall, Compute, Delivery, Hop, HostCall, Link, Message, Pass, Place, RemoteSlot,
    Rounds, Slot, Step, StepKind, Transfer,
};
pub use stream_times::{StreamTimes, stream_times};
pub use system::{MAX_REPLICAS, System};
pub use target::Target;
pub use variable::{Contents, Port, Remote, Variable, VariableId};
pub use verify::{Verified, verify};

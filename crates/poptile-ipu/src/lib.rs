//! The machine model: targets, the tile program with its verifier and text, and what it costs.
//!
//! This is all that the lowering and the simulator know of each other. The program is held in
//! closed form: nothing in it lists tiles or elements, so its size does not depend on the chip's.

pub mod cost;
mod cycles;
mod layers;
mod layout;
mod lifetime;
mod loads;
mod movement;
mod overhead;
mod print;
mod profile;
mod program;
mod spans;
mod system;
mod target;
mod timeline;
mod verify;

pub use cycles::Cycles;
pub use layers::{LayerProfile, layers};
pub use layout::{Cut, Layout, Split};
pub use lifetime::{Lifetime, lifetimes};
pub use profile::{ChipProfile, Memory, OpProfile, Profile, Traffic};
pub use program::{
    Action, Compute, Contents, Delivery, HostCall, Place, Port, Program, Slot, Step, Transfer,
    Variable, VariableId,
};
pub use spans::{Activity, Span, spans};
pub use system::{Gathering, Link, Message, Remote, RemoteSlot, Rounds, System};
pub use target::Target;
pub use verify::{Verified, verify};

//! Shapes that depend on data, on a chip whose shapes are static.
//!
//! A *counted axis* has room for the most elements that it can have, its *capacity*. How many of them
//! are there is a *count*, an `i64` on the tiles. They come first, and the rest is *padding*, which
//! holds anything.
//!
//! A front end's rules know only static shapes. [`apply`] makes the masked form of any of them:
//!
//! 1. It runs the rule twice, on types alone, with two large *samples* in place of each count. A size
//!    or a constant that differs between the two graphs depends on the counts, and the samples tell
//!    how.
//! 2. It builds each op of those graphs again at the capacities. An op that would read padding gets a
//!    harmless value there, through a `Where` that also keeps gradients out of the padding. An op
//!    that has no such form is refused.
//! 3. A rule may do something else for very small sizes. So it is tried at 0 and 1 as well, and what it
//!    does there is followed, or fails the call.

mod arithmetic;
mod composites;
mod indexing;
mod masker;
mod matching;
mod movement;
mod outputs;
mod padded;
mod rows;
mod size;
mod slicing;
mod small_sizes;

pub use self::matching::{Call, Rule};
pub use self::outputs::{CountOutput, add_counts};
pub use self::padded::{Count, Padded, overlay};
pub use self::size::Size;
pub use self::slicing::{most_in_slice, slice_bounds, window};
pub use self::small_sizes::apply;

//! The fewest chips on which a model fits.

use std::num::NonZeroUsize;

use poptile_graph::Result;
use poptile_ir::Graph;

use super::balance;
use super::candidate::{Attempt, Candidate, Context};
use crate::options::{Options, TensorKind};
use crate::partition::MAX_CHIPS;

/// The share of their memory that the weights take on the chips that are tried first.
const FIRST_SHARE: f64 = 0.9;

/// More chips are of no use if twice as many leave the fullest tile with this share of its bytes.
const NO_GAIN: f64 = 0.9;

/// A search that ends with a fit has failed on one stage fewer, or the weights alone rule that out.
/// If it finds none, it gives the attempt that came nearest.
pub(super) fn fewest<'a>(
    ir: &Graph,
    options: &Options,
    context: &Context<'a>,
) -> Result<(Candidate<'a>, Attempt)> {
    let most = MAX_CHIPS / options.width();
    let on_chips = !options.off_chip.contains_key(&TensorKind::Weights);
    let weights = if on_chips { balance::stages_filled(ir, options) } else { 0.0 };
    // So many stages are too few, and so many are enough.
    let (mut low, mut high) = ((weights as usize).min(most - 1), None);
    let mut count = ((weights / FIRST_SHARE).ceil() as usize).clamp(low + 1, most);
    let (mut best, mut needs) = (None::<(Candidate, Attempt)>, Vec::new());
    loop {
        let ipus = NonZeroUsize::new(count * options.width());
        let tried = super::on_chips(ir, &Options { ipus, ..options.clone() }, context.clone())?;
        let need =
            tried.1.profile.memory.max_tile_bytes as f64 / options.target.bytes_per_tile as f64;
        tracing::debug!(target: "ir", "{count} stages need {need:.3} of a tile");
        if tried.1.fits() {
            (high, best) = (Some(count), Some(tried));
        } else {
            best = best.into_iter().chain([tried]).min_by_key(|(_, attempt)| attempt.rating());
            low = count;
        }
        let is_stuck =
            |&(fewer, before): &(usize, f64)| 2 * fewer <= count && need > NO_GAIN * before;
        let is_hopeless =
            high.is_none() && (count == most || (count > 2 && needs.iter().any(is_stuck)));
        if high == Some(low + 1) || is_hopeless {
            return Ok(best.expect("one count has been tried"));
        }
        needs.push((count, need));
        // What the weights leave of a tile is taken to be needed on each chip, however many there are.
        let others = (need - weights / count as f64).max(0.0);
        let guess =
            if others < 0.5 { weights / (1.0 - others) } else { count as f64 * need.min(2.0) };
        count = match high {
            Some(high) => (low + high) / 2,
            None => (guess.ceil() as usize).max(count + needs.len()).min(most),
        };
    }
}

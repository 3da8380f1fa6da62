//! The cycles of an exchange.

use super::{DATA_PATH, local_copy};
use crate::loads::Loads;
use crate::movement::Movement;
use crate::{Delivery, Program, Target};

/// The cycles in which a tile sends `bytes` as so many `messages`. What several tiles need is sent
/// once, as a broadcast.
pub fn send(target: &Target, bytes: usize, messages: usize) -> u64 {
    receive(target, bytes, messages, false)
}

/// The cycles in which a tile receives them. If its neighbour gets the same, they share a bus.
pub fn receive(target: &Target, bytes: usize, messages: usize, is_shared: bool) -> u64 {
    let buses = if is_shared { target.tiles_per_shared_bus } else { 1 };
    let switching = messages.saturating_mul(target.message_cycles);
    bytes.div_ceil(target.exchange_bytes_per_cycle * buses).saturating_add(switching) as u64
}

/// How many of so many `others` the busiest of `own` pieces meets, when both cut one axis evenly.
pub fn partners(own: usize, others: usize) -> usize {
    let is_aligned = own.is_multiple_of(others) || others.is_multiple_of(own);
    (others.div_ceil(own) + usize::from(!is_aligned)).min(others)
}

/// The cycles of one exchange step. Each part lasts as long as its busiest tile.
pub(crate) struct Exchange {
    /// Fills, copies and transpositions within tiles.
    pub rearranging: u64,
    pub crossing: u64,
    /// There is none if all the data stays on its tiles.
    pub sync: u64,
}

impl Exchange {
    pub fn of(program: &Program, deliveries: &[Delivery]) -> Exchange {
        let target = &program.target;
        let [mut sent, mut received, mut copied] = <[Loads; 3]>::default();
        for Delivery { to, fill, transfers } in deliveries {
            let to = &program[*to];
            if fill.is_some() {
                copied.add(to.layout.tile_range(), local_copy(target, to.bytes_per_tile()));
            }
            let (mut arriving, mut messages) = (0usize, 0);
            for transfers in transfers.chunk_by(|a, b| a.from == b.from) {
                let from = &program[transfers[0].from];
                let elements =
                    transfers.iter().map(|t| t.mapping.elements()).fold(0, usize::saturating_add);
                // Slices of one variable are taken to be spread over its tiles as it is.
                let times = transfers.len().min(elements.div_ceil(from.ty.elements()));
                let bytes = from.share_of(elements).saturating_mul(times);
                let movement = Movement { from, to, mapping: &transfers[0].mapping };
                let (is_local, transposes) = (movement.is_local(), movement.transposes());
                if is_local || transposes {
                    // A transposition cannot store a word in the cycle that it loads one.
                    let again = if transposes { bytes.div_ceil(DATA_PATH) as u64 } else { 0 };
                    copied.add(from.layout.tile_range(), local_copy(target, bytes) + again);
                }
                if !is_local {
                    let [outgoing, incoming] = movement.messages();
                    sent.add(from.layout.tile_range(), send(target, bytes, outgoing * times));
                    (arriving, messages) =
                        (arriving.saturating_add(elements), messages.max(incoming));
                }
            }
            let is_shared = to.layout.is_shared_by(target.tiles_per_shared_bus);
            received.add(
                to.layout.tile_range(),
                receive(target, to.share_of(arriving), messages, is_shared),
            );
        }
        let crossing = sent.peak().max(received.peak());
        let sync = if crossing > 0 { target.sync_cycles as u64 } else { 0 };
        Exchange { rearranging: copied.peak(), crossing, sync }
    }
}

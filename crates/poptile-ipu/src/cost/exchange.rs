//! The cycles of an exchange, for the search for a split and for the report.

use super::data_path::{DATA_PATH, local_copy};
use crate::loads::{Load, Loads};
use crate::movement::Movement;
use crate::{Cycles, Delivery, Program, Target};

/// What the tiles do in one exchange, in cycles.
///
/// The report knows which tiles do what. The search knows only the busiest tile's work, and takes
/// that to be the same tile for every operand, so its `L` is one number.
#[derive(Clone, Copy)]
pub struct Exchange<'a, L> {
    target: &'a Target,
    copied: L,
    sent: L,
    /// The time spent receiving.
    pub received: L,
}

impl<'a, L: Load> Exchange<'a, L> {
    /// One in which nothing moves yet.
    pub fn new(target: &'a Target) -> Self {
        Exchange { target, copied: L::default(), sent: L::default(), received: L::default() }
    }

    /// Each of the tiles copies `bytes` within its own memory.
    pub fn copy(&mut self, tiles: L::Tiles, bytes: usize, transposes: bool) {
        // A transposition cannot store a word in the cycle that it loads one.
        let again = if transposes { bytes.div_ceil(DATA_PATH) as u64 } else { 0 };
        self.copied.add(tiles, local_copy(self.target, bytes) + again);
    }

    /// Each sends `bytes` as so many `messages`. What several tiles need is sent once.
    pub fn send(&mut self, tiles: L::Tiles, bytes: usize, messages: usize) {
        self.sent.add(tiles, on_bus(self.target, bytes, messages, false));
    }

    /// Each receives them. If its neighbour gets the same, the two share a bus.
    pub fn receive(&mut self, tiles: L::Tiles, bytes: usize, messages: usize, is_shared: bool) {
        self.received.add(tiles, on_bus(self.target, bytes, messages, is_shared));
    }

    /// What it takes. Each part lasts as long as its busiest tile. Copies within tiles count as
    /// compute, and there is no sync if all the data stays on its tiles.
    pub fn cycles(&self) -> Cycles {
        let crossing = self.sent.peak().max(self.received.peak());
        let sync = if crossing > 0 { self.target.sync_cycles as u64 } else { 0 };
        Cycles::new([self.copied.peak(), crossing, sync, 0])
    }
}

/// The cycles for which `bytes` in so many `messages` hold a tile's bus.
pub(crate) fn on_bus(target: &Target, bytes: usize, messages: usize, is_shared: bool) -> u64 {
    let buses = if is_shared { target.tiles_per_shared_bus } else { 1 };
    let switching = messages.saturating_mul(target.message_cycles);
    bytes.div_ceil(target.exchange_bytes_per_cycle * buses).saturating_add(switching) as u64
}

/// The cycles of an exchange step of a program.
pub(crate) fn exchange(program: &Program, deliveries: &[Delivery]) -> Cycles {
    let (target, mut exchange) = (&program.target, Exchange::<Loads>::new(&program.target));
    for Delivery { to, fill, transfers } in deliveries {
        let to = &program[*to];
        if fill.is_some() {
            exchange.copy(to.layout.tile_range(), to.bytes_per_tile(), false);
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
                exchange.copy(from.layout.tile_range(), bytes, transposes);
            }
            if !is_local {
                let [outgoing, incoming] = movement.messages();
                exchange.send(from.layout.tile_range(), bytes, outgoing * times);
                (arriving, messages) = (arriving.saturating_add(elements), messages.max(incoming));
            }
        }
        let is_shared = to.layout.is_shared_by(target.tiles_per_shared_bus);
        exchange.receive(to.layout.tile_range(), to.share_of(arriving), messages, is_shared);
    }
    exchange.cycles()
}

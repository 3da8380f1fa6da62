//! The cycles and memory of each layer of a model.

use std::collections::HashMap;

use serde::Serialize;

use crate::{Profile, System, lifetimes};

/// What one module's own ops cost, on all chips of one replica.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LayerProfile {
    /// The module path; empty for the top module.
    pub scope: String,
    /// In one call.
    pub cycles: u64,
    /// The multiply-adds of its products in one call.
    pub macs: u64,
    /// Of the weights, constants and optimizer state that it is the first to read, on all tiles.
    pub weight_bytes: usize,
    /// The most that its temporary variables take at once, on all tiles of a chip.
    pub temporary_bytes: usize,
}

/// Each layer that costs anything, in the order that they first run.
pub fn layers(system: &System, profile: &Profile) -> Vec<LayerProfile> {
    let (mut all, mut positions) = (Vec::new(), HashMap::new());
    let mut position = |all: &mut Vec<LayerProfile>, scope| {
        *positions.entry(scope).or_insert_with(|| {
            all.push(LayerProfile { scope: str::to_owned(scope), ..LayerProfile::default() });
            all.len() - 1
        })
    };
    for op in &profile.ops {
        let at = position(&mut all, &*op.scope);
        all[at].cycles = all[at].cycles.saturating_add(op.cycles);
        all[at].macs = all[at].macs.saturating_add(op.macs);
    }
    for program in &system.chips {
        let mut events = Vec::new();
        for (variable, lifetime) in program.variables.iter().zip(lifetimes(program)) {
            let at = position(&mut all, variable.location.scope());
            let bytes = variable.bytes_per_tile().saturating_mul(variable.layout.tiles);
            if variable.is_resident() {
                all[at].weight_bytes = all[at].weight_bytes.saturating_add(bytes);
            }
            events.extend(
                lifetime.iter().flat_map(|life| {
                    [(life.first, false, at, bytes), (life.last, true, at, bytes)]
                }),
            );
        }
        events.sort_unstable();
        let mut live = vec![0usize; all.len()];
        for (_, dies, at, bytes) in events {
            live[at] =
                if dies { live[at].saturating_sub(bytes) } else { live[at].saturating_add(bytes) };
            all[at].temporary_bytes = all[at].temporary_bytes.max(live[at]);
        }
    }
    all
}

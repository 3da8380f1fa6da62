//! Why a program does not fit.

use std::cmp::Reverse;

use poptile_graph::{LiveVariable, OutOfMemory};
use poptile_ipu::{Lifetime, Program, System, Variable, lifetimes};

/// How many variables are listed.
const LISTED: usize = 8;

/// The fullest tile, at the step where its highest variable is born, if that tile is too full.
pub fn overflow(system: &System) -> Option<OutOfMemory> {
    let chips =
        system.chips.iter().enumerate().filter_map(|(ipu, chip)| Some((ipu, of_chip(chip)?)));
    let (ipu, mut worst) = chips.min_by_key(|(_, why)| Reverse(why.needed))?;
    worst.ipu = (system.chips.len() > 1).then_some(ipu);
    Some(worst)
}

fn of_chip(program: &Program) -> Option<OutOfMemory> {
    let overhead = program.overhead();
    let tiles = program.tile_bytes(&overhead).into_iter().enumerate();
    let (tile, needed) = tiles.min_by_key(|&(_, bytes)| Reverse(bytes))?;
    if needed <= program.target.bytes_per_tile {
        return None;
    }
    let mut report = OutOfMemory::default();
    (report.tile, report.needed) = (tile, needed);
    (report.overhead, report.available) = (overhead[tile], program.target.bytes_per_tile);

    let lifetimes = lifetimes(program);
    let on_tile = || {
        let all = program.variables.iter().zip(&lifetimes);
        all.filter(|(variable, _)| variable.layout.tile_range().contains(&tile))
    };
    let (_, born) = on_tile().max_by_key(|(variable, _)| variable.addresses().end)?;
    let step = born.map_or(0, |lifetime| lifetime.first);
    let is_live = |(variable, life): &(&Variable, &Option<Lifetime>)| {
        variable.is_resident() || life.is_some_and(|life| (life.first..=life.last).contains(&step))
    };
    let mut largest: Vec<_> = on_tile().filter(is_live).map(|(variable, _)| variable).collect();
    largest.sort_by_key(|variable| Reverse(variable.bytes_per_tile()));
    for variable in largest.into_iter().take(LISTED) {
        let mut entry = LiveVariable::default();
        (entry.name, entry.ty) = (variable.name.clone(), variable.ty.to_string());
        (entry.bytes, entry.location) = (variable.bytes_per_tile(), variable.location.clone());
        report.largest.push(entry);
    }
    Some(report)
}

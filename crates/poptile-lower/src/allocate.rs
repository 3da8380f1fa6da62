//! Addresses from lifetimes.
//!
//! Resident variables are stacked from address 0. Each temporary one then takes the lowest gap,
//! above the resident ones on its tiles, that is free for its whole life.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use poptile_graph::{Error, LiveVariable, Monitor, OutOfMemory, Result};
use poptile_ipu::{Action, Lifetime, Program, Variable, lifetimes};

/// How many variables an out-of-memory error lists.
const LISTED: usize = 8;

/// How many of the highest live variables a quick search looks between. Training keeps values from
/// every layer, so looking between all of them would take time quadratic in the depth.
const NEARBY: usize = 512;

pub(crate) fn assign_addresses(program: &mut Program, monitor: &Monitor) -> Result<()> {
    let floor = stack_resident(program);
    let exact = lifetimes(program);
    // Where memory allows, what an exchange reads is kept until the compute step after it ends.
    // Tiles then never overwrite what a slower tile has yet to receive, so the simulator can do
    // both steps for one tile at a time.
    let relax = |lifetime: Lifetime| match &program.steps[lifetime.last..] {
        [a, b, ..]
            if matches!((&a.action, &b.action), (Action::Exchange(_), Action::Compute(_))) =>
        {
            Lifetime { last: lifetime.last + 1, ..lifetime }
        }
        _ => lifetime,
    };
    let relaxed: Vec<_> = exact.iter().map(|lifetime| lifetime.map(relax)).collect();
    for (lifetimes, reach) in [(&relaxed, NEARBY), (&relaxed, usize::MAX), (&exact, usize::MAX)] {
        place_temporaries(&mut program.variables, lifetimes, &floor, reach, monitor)?;
        if program.variables.iter().all(|v| v.addresses().end <= program.target.bytes_per_tile) {
            return Ok(());
        }
    }
    Err(Error::DoesNotFit(Box::new(explain(program, &exact))))
}

/// The lowest address from `from` on that suits a block. Large blocks start on a boundary of
/// 64 bytes, which costs little and lets the host's vector loads run at full speed.
fn aligned(bytes: usize, from: usize) -> usize {
    from.next_multiple_of(if bytes >= 256 { 64 } else { 8 })
}

fn highest(marks: &[usize], variable: &Variable) -> usize {
    marks[variable.layout.tile_range()].iter().copied().max().unwrap_or(0)
}

/// Gives the top of the resident variables on each tile. The widest go lowest, to leave few gaps.
fn stack_resident(program: &mut Program) -> Vec<usize> {
    let mut floor = vec![0; program.target.tiles];
    let mut resident: Vec<_> = program.variables.iter_mut().filter(|v| v.is_resident()).collect();
    resident.sort_by_key(|variable| Reverse(variable.layout.tiles));
    for variable in resident {
        variable.address = aligned(variable.bytes_per_tile(), highest(&floor, variable));
        floor[variable.layout.tile_range()].fill(variable.addresses().end);
    }
    floor
}

/// The memory of a live variable.
struct Block {
    id: usize,
    tiles: Range<usize>,
    addresses: Range<usize>,
}

fn place_temporaries(
    variables: &mut [Variable],
    lifetimes: &[Option<Lifetime>],
    floor: &[usize],
    reach: usize,
    monitor: &Monitor,
) -> Result<()> {
    let mut born: Vec<_> =
        lifetimes.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?))).collect();
    born.sort_by_key(|&(id, lifetime)| (lifetime.first, Reverse(variables[id].bytes_per_tile())));
    // By address.
    let mut live: Vec<Block> = Vec::new();
    let (mut deaths, mut largest) = (BinaryHeap::<Reverse<(usize, usize)>>::new(), 0);
    let position = |live: &[Block], address: usize, id: usize| {
        live.partition_point(|block| (block.addresses.start, block.id) < (address, id))
    };
    for (done, &(id, lifetime)) in born.iter().enumerate() {
        monitor.report("allocate", done, born.len())?;
        while let Some(&Reverse((_, dead))) = deaths.peek().filter(|next| next.0.0 < lifetime.first)
        {
            live.remove(position(&live, variables[dead].address, dead));
            deaths.pop();
        }
        let variable = &mut variables[id];
        let (tiles, bytes) = (variable.layout.tile_range(), variable.bytes_per_tile());
        let (skipped, nearby) = live.split_at(live.len().saturating_sub(reach));
        let above_skipped =
            skipped.last().map_or(0, |block| block.addresses.start.saturating_add(largest));
        let mut address = aligned(bytes, highest(floor, variable).max(above_skipped));
        for other in nearby
            .iter()
            .filter(|other| other.tiles.start < tiles.end && tiles.start < other.tiles.end)
        {
            if other.addresses.start >= address.saturating_add(bytes) {
                break;
            }
            address = aligned(bytes, address.max(other.addresses.end));
        }
        (variable.address, largest) = (address, largest.max(bytes));
        live.insert(
            position(&live, address, id),
            Block { id, tiles, addresses: variable.addresses() },
        );
        deaths.push(Reverse((lifetime.last, id)));
    }
    Ok(())
}

/// Describes the step at which the highest variable is born, on the fullest of its tiles.
fn explain(program: &Program, lifetimes: &[Option<Lifetime>]) -> OutOfMemory {
    let mut report = OutOfMemory::default();
    report.available = program.target.bytes_per_tile;
    let all = || program.variables.iter().zip(lifetimes);
    let Some((top, born)) = all().max_by_key(|(variable, _)| variable.addresses().end) else {
        return report;
    };
    let step = born.map_or(0, |lifetime| lifetime.first);
    let is_live =
        |life: &Option<Lifetime>| life.is_some_and(|life| (life.first..=life.last).contains(&step));
    let live: Vec<_> =
        all().filter(|(v, life)| v.is_resident() || is_live(life)).map(|(v, _)| v).collect();
    let on = |tile: usize| {
        live.iter().filter(move |variable| variable.layout.tile_range().contains(&tile))
    };
    let emptiness =
        |&tile: &usize| Reverse(on(tile).map(|variable| variable.bytes_per_tile()).sum::<usize>());
    report.tile = top.layout.tile_range().min_by_key(emptiness).unwrap_or(0);
    report.needed = top.addresses().end;

    let mut largest: Vec<_> = on(report.tile).collect();
    largest.sort_by_key(|variable| Reverse(variable.bytes_per_tile()));
    for variable in largest.into_iter().take(LISTED) {
        let mut entry = LiveVariable::default();
        (entry.name, entry.ty) = (variable.name.clone(), variable.ty.to_string());
        (entry.bytes, entry.location) = (variable.bytes_per_tile(), variable.location.clone());
        report.largest.push(entry);
    }
    report
}

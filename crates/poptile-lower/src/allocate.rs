//! Addresses from lifetimes.
//!
//! Resident variables are stacked from address 0. Each temporary one then takes the lowest gap,
//! above the resident ones on its tiles, that is free for its whole life.

use std::cmp::Reverse;

use poptile_graph::{Error, LiveVariable, Monitor, OutOfMemory, Result};
use poptile_ipu::{Action, Lifetime, Program, Variable, lifetimes};

/// How many variables an out-of-memory error lists.
const LISTED: usize = 8;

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
    for lifetimes in [&relaxed, &exact] {
        place_temporaries(&mut program.variables, lifetimes, &floor, monitor)?;
        if program.variables.iter().all(|v| v.addresses().end <= program.target.bytes_per_tile) {
            return Ok(());
        }
    }
    Err(Error::DoesNotFit(Box::new(explain(program, &exact))))
}

/// The lowest address from `from` on that suits the variable. Large blocks start on a boundary of
/// 64 bytes, which costs little and lets the host's vector loads run at full speed.
fn aligned(variable: &Variable, from: usize) -> usize {
    from.next_multiple_of(if variable.bytes_per_tile() >= 256 { 64 } else { 8 })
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
        variable.address = aligned(variable, highest(&floor, variable));
        floor[variable.layout.tile_range()].fill(variable.addresses().end);
    }
    floor
}

fn place_temporaries(
    variables: &mut [Variable],
    lifetimes: &[Option<Lifetime>],
    floor: &[usize],
    monitor: &Monitor,
) -> Result<()> {
    let mut born: Vec<_> =
        lifetimes.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?))).collect();
    born.sort_by_key(|&(id, lifetime)| (lifetime.first, Reverse(variables[id].bytes_per_tile())));
    // The live variables with their last steps, by address.
    let mut live: Vec<(usize, usize)> = Vec::new();
    for (done, &(id, lifetime)) in born.iter().enumerate() {
        monitor.report("allocate", done, born.len())?;
        live.retain(|&(_, last)| last >= lifetime.first);
        variables[id].address = aligned(&variables[id], highest(floor, &variables[id]));
        for &(other, _) in &live {
            if variables[id].overlaps(&variables[other]) {
                variables[id].address = aligned(&variables[id], variables[other].addresses().end);
            }
        }
        let position =
            live.partition_point(|&(other, _)| variables[other].address <= variables[id].address);
        live.insert(position, (id, lifetime.last));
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

//! Addresses from lifetimes.
//!
//! Resident variables are stacked from address 0. Each temporary one then takes the lowest gap,
//! above the resident ones on its tiles, that is free for its whole life. The result of a map
//! takes the memory of an operand that it is the last to read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use poptile_graph::{Monitor, Result};
use poptile_ipu::{Lifetime, Program, StepKind, Variable, VariableId, lifetimes};

/// How many of the highest live variables a quick search looks between. Training keeps values from
/// every layer, so looking between all of them would take time quadratic in the depth.
const NEARBY: usize = 512;

/// If the program does not fit, some addresses lie beyond the tile.
pub(crate) fn assign_addresses(program: &mut Program, monitor: &Monitor) -> Result<()> {
    let floor = stack_resident(program);
    let (exact, steps) = (lifetimes(program), program.by_number());
    // Where memory allows, what an exchange reads is kept until the vertices after it end. Tiles
    // then never overwrite what a slower tile has yet to receive, so the simulator can do both
    // for one tile at a time.
    let relax = |lifetime: Lifetime| match &steps[lifetime.last..] {
        [a, b, rest @ ..]
            if matches!((a.kind, b.kind), (StepKind::Exchange(_), StepKind::Compute(_))) =>
        {
            let fused = rest.iter().take_while(|step| step.kind.is_fused()).count();
            Lifetime { last: lifetime.last + 1 + fused, ..lifetime }
        }
        _ => lifetime,
    };
    let relaxed: Vec<_> = exact.iter().map(|lifetime| lifetime.map(relax)).collect();
    let overwritable: Vec<_> = steps.iter().map(|step| program.overwritable(step.kind)).collect();
    let overhead = program.overhead();
    for (lifetimes, reach) in [(&relaxed, NEARBY), (&relaxed, usize::MAX), (&exact, usize::MAX)] {
        place_temporaries(program, lifetimes, &overwritable, &floor, reach, monitor)?;
        if program.tile_bytes(&overhead).iter().all(|&bytes| bytes <= program.target.bytes_per_tile)
        {
            break;
        }
    }
    Ok(())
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
    program: &mut Program,
    lifetimes: &[Option<Lifetime>],
    overwritable: &[Vec<VariableId>],
    floor: &[usize],
    reach: usize,
    monitor: &Monitor,
) -> Result<()> {
    let mut born: Vec<_> =
        lifetimes.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?))).collect();
    born.sort_by_key(|&(id, lifetime)| {
        (lifetime.first, Reverse(program.variables[id].bytes_per_tile()))
    });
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
            // One that has handed its memory on is gone already.
            let at = position(&live, program.variables[dead].address, dead);
            if live.get(at).is_some_and(|block| block.id == dead) {
                live.remove(at);
            }
            deaths.pop();
        }
        let ends_here =
            |input: &VariableId| lifetimes[input.0].is_some_and(|life| life.last == lifetime.first);
        let reused = overwritable[lifetime.first].iter().copied().find(ends_here);
        let variable = &program.variables[id];
        let (tiles, bytes) = (variable.layout.tile_range(), variable.bytes_per_tile());
        let address = match reused {
            Some(input) => {
                live.remove(position(&live, program[input].address, input.0)).addresses.start
            }
            None => {
                let (skipped, nearby) = live.split_at(live.len().saturating_sub(reach));
                let above_skipped =
                    skipped.last().map_or(0, |block| block.addresses.start.saturating_add(largest));
                lowest_gap(nearby, &tiles, bytes, highest(floor, variable).max(above_skipped))
            }
        };
        let variable = &mut program.variables[id];
        (variable.address, largest) = (address, largest.max(bytes));
        live.insert(
            position(&live, address, id),
            Block { id, tiles, addresses: variable.addresses() },
        );
        deaths.push(Reverse((lifetime.last, id)));
    }
    Ok(())
}

/// The lowest address from `from` on with `bytes` free on `tiles`. `live` is in order of address.
fn lowest_gap(live: &[Block], tiles: &Range<usize>, bytes: usize, from: usize) -> usize {
    let mut address = aligned(bytes, from);
    for other in
        live.iter().filter(|other| other.tiles.start < tiles.end && tiles.start < other.tiles.end)
    {
        if other.addresses.start >= address.saturating_add(bytes) {
            break;
        }
        address = aligned(bytes, address.max(other.addresses.end));
    }
    address
}

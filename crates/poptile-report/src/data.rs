//! What the page's script reads.

use std::cmp::Reverse;
use std::collections::HashMap;

use poptile_graph::Location;
use poptile_graph::text::unmarked;
use poptile_ipu::{ChipProfile, Program, Span, Variable, disjoint_lifetimes, spans};
use serde_json::{Value, json};

use crate::Compile;

/// How many variables are listed at the peak.
const LISTED: usize = 12;

pub(crate) fn of(compile: &Compile) -> Value {
    let &Compile { name, ref report, ref remedies, system, profile, ref stages } = compile;
    let mut places = Places::default();
    let stage = |(name, text): &(&str, String)| {
        let line = |line| {
            let (text, locations) = unmarked(line);
            (text, Vec::from_iter(locations.iter().map(|location| places.number(location))))
        };
        let (lines, marks): (Vec<_>, Vec<_>) = text.lines().map(line).unzip();
        json!({ "name": name, "lines": lines, "places": marks })
    };
    let stages: Vec<_> = stages.iter().map(stage).collect();
    let chips = system.chips.iter().zip(&profile.chips);
    let chips: Vec<_> = chips.map(|(program, costs)| chip(program, costs, &mut places)).collect();
    let span = |Span { ipu, activity, start, cycles, step }| {
        json!([ipu, activity.name(), start, cycles, step])
    };
    json!({
        "name": name,
        "report": report,
        "remedies": remedies,
        "target": system.target(),
        "inputs": Value::from_iter(system.inputs.iter().map(|port| format!("{}: {}", port.name, port.ty))),
        "chips": chips,
        "spans": Value::from_iter(spans(system, profile).into_iter().map(span)),
        "stages": stages,
        "places": places.all,
    })
}

/// Each distinct op, layer and line, once.
#[derive(Default)]
struct Places {
    all: Vec<Value>,
    numbers: HashMap<[String; 3], usize>,
}

impl Places {
    fn number(&mut self, location: &Location) -> usize {
        let key = [location.op(), Some(location.scope()), location.source()];
        *self.numbers.entry(key.map(|part| part.unwrap_or_default().to_owned())).or_insert_with_key(
            |[op, scope, source]| {
                self.all.push(json!({ "op": op, "scope": scope, "source": source }));
                self.all.len() - 1
            },
        )
    }
}

/// A chip's memory by tile, and that of its fullest tile over the steps.
fn chip(program: &Program, profile: &ChipProfile, places: &mut Places) -> Value {
    let tile = (0..profile.tile_bytes.len())
        .min_by_key(|&tile| Reverse(profile.tile_bytes[tile]))
        .unwrap_or(0);
    // Memory that a map overwrites counts once.
    let lives = disjoint_lifetimes(program);
    let steps = program.by_number();
    let on_tile = program
        .variables
        .iter()
        .zip(lives)
        .filter(|(variable, _)| variable.layout.tile_range().contains(&tile));
    let on_tile: Vec<_> = on_tile.collect();
    let (mut changes, mut resident) = (vec![0.0; steps.len() + 1], 0.0);
    for (variable, life) in &on_tile {
        let bytes = variable.bytes_per_tile() as f64;
        resident += if variable.is_resident() { bytes } else { 0.0 };
        if let Some(life) = life {
            changes[life.first] += bytes;
            changes[life.last + 1] -= bytes;
        }
    }
    let running = changes[..steps.len()].iter().scan(0.0, |sum, change| {
        *sum += change;
        Some(*sum as u64)
    });
    let live: Vec<_> = running.collect();
    let peak = (0..live.len()).min_by_key(|&at| Reverse(live[at])).unwrap_or(0);
    let at_peak = on_tile.iter().filter(|(variable, life)| {
        variable.is_resident() || life.is_some_and(|life| (life.first..=life.last).contains(&peak))
    });
    let mut at_peak: Vec<_> = at_peak.map(|(variable, _)| *variable).collect();
    at_peak.sort_by_key(|variable| Reverse(variable.bytes_per_tile()));
    let entry = |variable: &&Variable| {
        json!({
            "name": variable.name, "type": variable.ty.to_string(), "bytes": variable.bytes_per_tile(),
            "resident": variable.is_resident(), "place": places.number(&variable.location),
        })
    };
    let largest = Value::from_iter(at_peak.iter().take(LISTED).map(entry));
    json!({
        "tileBytes": profile.tile_bytes,
        "fullest": tile,
        "resident": resident,
        "live": live,
        "peak": peak,
        "atPeak": at_peak.len(),
        "largest": largest,
        "steps": Value::from_iter(steps.iter().map(|step| places.number(step.location))),
    })
}

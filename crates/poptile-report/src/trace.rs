//! The timeline in Chrome's trace format.

use poptile_ipu::{Profile, Program, Span, System, spans};
use serde_json::{Value, json};

/// The JSON text. Each chip is a process, and times are microseconds at the chip's clock.
pub fn trace(system: &System, profile: &Profile) -> String {
    let time = |cycles: u64| cycles as f64 / (system.target().clock_ghz * 1e3);
    let chip = |ipu: usize| json!({ "ph": "M", "name": "process_name", "pid": ipu, "args": { "name": format!("IPU {ipu}") } });
    let steps: Vec<_> = system.chips.iter().map(Program::by_number).collect();
    let event = |Span { ipu, activity, start, cycles, step }: Span| {
        let location = step.map(|at| steps[ipu][at].location);
        let name = match location.map(|at| (at.op().unwrap_or_default(), at.scope())) {
            None => activity.name().to_owned(),
            Some((op, scope)) => format!("{op} {scope}").trim().to_owned(),
        };
        let source = location.and_then(|at| at.source());
        json!({
            "ph": "X", "name": name, "cat": activity.name(), "pid": ipu, "tid": 0,
            "ts": time(start), "dur": time(cycles),
            "args": { "cycles": cycles, "step": step, "source": source },
        })
    };
    let events =
        (0..system.chips.len()).map(chip).chain(spans(system, profile).into_iter().map(event));
    json!({ "displayTimeUnit": "ns", "traceEvents": Value::from_iter(events) }).to_string()
}

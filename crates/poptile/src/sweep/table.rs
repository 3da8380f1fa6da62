//! A sweep as text.

use poptile_graph::text::join;

use super::row::{SweepRow, shown_precision};
use crate::lists::distinct;

const HEADINGS: [&str; 9] =
    ["", "target", "ipus", "precision", "batch", "samples/s", "latency", "fullest tile", "fit"];

/// The columns from this one to the last but one are numbers, and are set flush right.
const FIRST_NUMBER: usize = 4;

/// A line for each row, and then the notes. Each reason for a refusal is given once, by number.
pub(super) fn text(rows: &[SweepRow], best: Option<usize>) -> String {
    let reasons = distinct(rows.iter().filter_map(|row| row.refusal.as_deref()));
    let cells = |(at, row): (usize, &SweepRow)| {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
        let reason = reasons.iter().position(|&reason| Some(reason) == row.refusal.as_deref());
        [
            if best == Some(at) { "*" } else { "" }.to_owned(),
            printable(&row.point.target),
            chips(row),
            shown_precision(&row.point, rows),
            row.point.batch_size.to_string(),
            or_dash(row.samples_per_second.map(rate)),
            or_dash(row.latency_seconds.map(time)),
            or_dash(row.memory_percent().map(|percent| format!("{percent:.0}%"))),
            reason.map_or_else(|| verdict(row), |at| format!("refused [{}]", at + 1)),
        ]
    };
    let mut table = vec![HEADINGS.map(String::from)];
    table.extend(rows.iter().enumerate().map(cells));

    let mut lines = aligned(&table);
    lines.push(String::new());
    lines.push(match best {
        Some(_) => format!("* has the most samples a second. {}", latency_note(rows)),
        None => "No point fits.".to_owned(),
    });
    for (at, reason) in reasons.iter().enumerate() {
        lines.push(format!("[{}] {}", at + 1, join(reason.lines().map(printable), "\n    ")));
    }
    lines.join("\n")
}

fn aligned(table: &[[String; HEADINGS.len()]]) -> Vec<String> {
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
        table.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0)
    });
    let cell = |(column, (cell, width)): (usize, (&String, usize))| match (FIRST_NUMBER
        ..HEADINGS.len() - 1)
        .contains(&column)
    {
        true => format!("{cell:>width$}"),
        false => format!("{cell:<width$}"),
    };
    let lines =
        table.iter().map(|cells| join(cells.iter().zip(widths).enumerate().map(cell), "  "));
    lines.map(|line| line.trim_end().to_owned()).collect()
}

/// The chips that were asked for, and those in use if they are others.
pub(super) fn chips(row: &SweepRow) -> String {
    let asked = row.point.ipus.to_string();
    match row.sizing.as_ref().map(|sizing| sizing.chips.to_string()) {
        Some(used) if used != asked => format!("{asked} (uses {used})"),
        _ => asked,
    }
}

/// Whether the row fits, and if not, why.
pub(super) fn verdict(row: &SweepRow) -> String {
    match &row.sizing {
        None => format!("refused: {}", row.refusal.as_deref().unwrap_or_default()),
        Some(sizing) if !row.fits => format!("no, {} bytes short", sizing.missing_tile_bytes),
        Some(sizing) if sizing.pipelined => "yes, pipelined".to_owned(),
        Some(_) => "yes".to_owned(),
    }
}

/// What the latency is of. All points have equally many batches in a call.
pub(super) fn latency_note(rows: &[SweepRow]) -> String {
    match rows.iter().find_map(|row| Some(row.sizing.as_ref()?.batches)) {
        Some(batches @ 2..) => format!("Latency is that of one call, with its {batches} batches."),
        _ => "Latency is that of one call.".to_owned(),
    }
}

/// With at least three digits.
pub(super) fn rate(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{value:.decimals$}")
}

pub(super) fn time(seconds: f64) -> String {
    let (unit, per_second) = time_unit(seconds);
    format!("{} {unit}", rate(seconds * per_second))
}

/// The unit that suits a time, and how many of it a second has.
pub(super) fn time_unit(seconds: f64) -> (&'static str, f64) {
    match seconds {
        1.0.. => ("s", 1.0),
        1e-3.. => ("ms", 1e3),
        _ => ("µs", 1e6),
    }
}

/// A user's text without the characters that a terminal would obey, or that XML cannot hold.
pub(super) fn printable(text: &str) -> String {
    text.replace(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}'), " ")
}

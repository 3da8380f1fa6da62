//! A sweep as an SVG image: panels of throughput, latency and memory, above one legend.
//!
//! The batch sizes are along each panel, or the chip counts if there is only one batch size. Rows
//! that differ only in that are a series. A row with no value for a panel is in a strip below it.

use poptile_graph::text::join;

use super::row::{SweepRow, shown_precision};
use super::scale::{Scale, tick_label};
use super::table::{chips, latency_note, printable, rate, time, time_unit, verdict};
use crate::Ipus;
use crate::lists::distinct;

// All in pixels. A panel has its vertical axis in the margin to its left.
const MARGIN: f64 = 72.0;
const PANEL_WIDTH: f64 = 260.0;
const TOP: f64 = 84.0;
const BOTTOM: f64 = 304.0;
const STRIP_TOP: f64 = BOTTOM + 10.0;
const STRIP_HEIGHT: f64 = 20.0;
const LEGEND_TOP: f64 = STRIP_TOP + STRIP_HEIGHT + 66.0;
const LINE_HEIGHT: f64 = 20.0;
const WIDTH: f64 = 3.0 * (MARGIN + PANEL_WIDTH) + 20.0;
/// A generous guess, since the viewer chooses the font.
const LETTER_WIDTH: f64 = 7.0;

/// Okabe and Ito's, which colour-blind readers can tell apart, without the yellow.
const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
/// Series take the next of these each time that the colours are used up.
const DASHES: [&str; 4] = ["none", "7 3", "2 3", "9 3 2 3"];
const GREY: &str = "#555555";

pub(super) fn svg(name: &str, rows: &[SweepRow], best: Option<usize>) -> String {
    let plot = Plot::new(rows, best);
    let slowest = rows.iter().filter_map(|row| row.latency_seconds).fold(0.0, f64::max);
    let (unit, per_second) = time_unit(slowest);
    let panels = [
        Panel {
            title: "Throughput",
            unit: "samples a second",
            values: rows.iter().map(|row| row.samples_per_second).collect(),
            limit: None,
        },
        Panel {
            title: "Latency",
            unit: &format!("{unit} for one call"),
            values: rows.iter().map(|row| Some(row.latency_seconds? * per_second)).collect(),
            limit: None,
        },
        Panel {
            title: "Fit",
            unit: "fullest tile, % used",
            values: rows.iter().map(SweepRow::memory_percent).collect(),
            limit: Some(100.0),
        },
    ];
    let summary = best.map_or_else(
        || "No point fits.".to_owned(),
        |at| format!("Best: {}. {}", plot.description(&rows[at]), latency_note(rows)),
    );
    let left = |at: usize| MARGIN + at as f64 * (MARGIN + PANEL_WIDTH);
    let panels =
        panels.iter().enumerate().map(|(at, panel)| group(left(at), 0.0, &plot.panel(panel)));
    let (legend, height) = plot.legend();
    let parts = [
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
        ),
        format!("<title>Sweep of {}</title>", escaped(name)),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        text(16.0, 26.0, r#"font-size="16" font-weight="bold""#, name),
        text(16.0, 45.0, "", &summary),
        join(panels, "\n"),
        legend,
        "</svg>\n".to_owned(),
    ];
    parts.join("\n")
}

struct Panel<'a> {
    title: &'a str,
    unit: &'a str,
    /// One for each row.
    values: Vec<Option<f64>>,
    /// The most that fits.
    limit: Option<f64>,
}

/// What the panels share.
struct Plot<'a> {
    rows: &'a [SweepRow],
    best: Option<usize>,
    axis_title: &'static str,
    /// The labels along a panel, evenly spaced.
    columns: Vec<String>,
    series: Vec<Series>,
}

struct Series {
    label: String,
    /// The column and the position among the rows of each point, from left to right.
    points: Vec<(usize, usize)>,
}

impl<'a> Plot<'a> {
    fn new(rows: &'a [SweepRow], best: Option<usize>) -> Plot<'a> {
        let is_by_chips = distinct(rows.iter().map(|row| row.point.batch_size)).len() == 1
            && distinct(rows.iter().map(|row| row.point.ipus)).len() > 1;
        // The order of a row's column, and its label.
        let column = |row: &SweepRow| match (is_by_chips, row.point.ipus) {
            (false, _) => (row.point.batch_size, row.point.batch_size.to_string()),
            (true, Ipus::Count(count)) => (count.get(), count.to_string()),
            (true, auto) => (usize::MAX, auto.to_string()),
        };
        let label = |SweepRow { point, .. }: &SweepRow| {
            let (target, precision) = (&point.target, shown_precision(point, rows));
            match is_by_chips {
                true => format!("{target}, {precision}, batch {}", point.batch_size),
                false => format!("{} × {target}, {precision}", point.ipus),
            }
        };
        let mut columns = distinct(rows.iter().map(column));
        columns.sort();
        let series = |name: String| {
            let own = rows.iter().enumerate().filter(|(_, row)| label(row) == name);
            let place = |row| columns.partition_point(|other| *other < column(row));
            let mut points: Vec<_> = own.map(|(at, row)| (place(row), at)).collect();
            points.sort_unstable();
            Series { label: name, points }
        };
        Plot {
            rows,
            best,
            axis_title: if is_by_chips { "IPUs" } else { "batch size" },
            series: distinct(rows.iter().map(label)).into_iter().map(series).collect(),
            columns: columns.into_iter().map(|(_, label)| label).collect(),
        }
    }

    fn panel(&self, panel: &Panel) -> String {
        let values: Vec<_> = panel.values.iter().flatten().copied().chain(panel.limit).collect();
        let scale = Scale::spanning(&values);
        let y = |value: f64| BOTTOM - (BOTTOM - TOP) * scale.height(value);
        let mut parts = self.axes(panel, &scale, y);
        for (index, series) in self.series.iter().enumerate() {
            // Series lie a little apart, so that equal values do not hide each other.
            let gap = (0.6 * self.column_width() / self.series.len() as f64).min(10.0);
            let shift = gap * (index as f64 - (self.series.len() - 1) as f64 / 2.0);
            let x = |column: usize| self.middle(column) + shift;
            let runs = series.points.split(|&(_, at)| panel.values[at].is_none());
            for run in runs.filter(|run| run.len() > 1) {
                let place = |&(column, at): &(usize, usize)| {
                    Some(format!("{:.1},{:.1}", x(column), y(panel.values[at]?)))
                };
                parts.push(line(index, &join(run.iter().filter_map(place), " ")));
            }
            for &(column, at) in &series.points {
                let row = &self.rows[at];
                let y = panel.values[at].map_or(STRIP_TOP + STRIP_HEIGHT / 2.0, y);
                let tip = format!("<title>{}</title>", escaped(&self.description(row)));
                let ring =
                    if self.best == Some(at) { Mark::Best.svg("black") } else { String::new() };
                parts.push(group(x(column), y, &(tip + &Mark::of(row).svg(colour(index)) + &ring)));
            }
        }
        parts.join("\n")
    }

    fn axes(&self, panel: &Panel, scale: &Scale, y: impl Fn(f64) -> f64) -> Vec<String> {
        const MIDDLE: &str = r#"text-anchor="middle""#;
        const END: &str = r#"text-anchor="end""#;
        let rule = |y: f64, style: &str| format!(r#"<path d="M0,{y:.1} h{PANEL_WIDTH}" {style}/>"#);
        let log = if scale.is_logarithmic { " (log scale)" } else { "" };
        let turned = format!(r#"{MIDDLE} transform="rotate(-90)""#);
        let below = STRIP_TOP + STRIP_HEIGHT;
        let mut parts = vec![
            text(
                PANEL_WIDTH / 2.0,
                TOP - 14.0,
                &format!(r#"{MIDDLE} font-weight="bold""#),
                panel.title,
            ),
            text(-(TOP + BOTTOM) / 2.0, -46.0, &turned, &format!("{}{log}", panel.unit)),
            text(PANEL_WIDTH / 2.0, below + 36.0, MIDDLE, self.axis_title),
        ];
        for &tick in &scale.ticks {
            parts.push(rule(y(tick), r##"stroke="#dddddd""##));
            parts.push(text(-6.0, y(tick) + 4.0, END, &tick_label(tick)));
        }
        if let Some(limit) = panel.limit {
            parts.push(rule(y(limit), r#"stroke="firebrick" stroke-dasharray="4 3""#));
            parts.push(text(2.0, y(limit) - 4.0, r#"fill="firebrick""#, "limit"));
        }
        if panel.values.contains(&None) {
            parts.push(format!(
                r##"<rect y="{STRIP_TOP}" width="{PANEL_WIDTH}" height="{STRIP_HEIGHT}" fill="#eeeeee"/>"##
            ));
            parts.push(text(-6.0, below - 6.0, END, "none"));
        }
        // Where the labels would run into each other, only some are shown.
        let longest = self.columns.iter().map(String::len).max().unwrap_or(0);
        let every = ((longest as f64 * LETTER_WIDTH + 4.0) / self.column_width()).ceil() as usize;
        let labels = self.columns.iter().enumerate().step_by(every.max(1));
        parts.extend(labels.map(|(at, label)| text(self.middle(at), below + 16.0, MIDDLE, label)));
        parts
    }

    /// The series and then the marks, in as many columns as fit; and the height of the image.
    fn legend(&self) -> (String, f64) {
        let series = self.series.iter().enumerate().map(|(index, series)| {
            (line(index, "-14,0 14,0") + &Mark::Fits.svg(colour(index)), series.label.as_str())
        });
        let marks =
            [(Mark::Best, "best"), (Mark::TooLarge, "does not fit"), (Mark::Refused, "refused")];
        let is_used = |mark: Mark| match mark {
            Mark::Best => self.best.is_some(),
            _ => self.rows.iter().any(|row| Mark::of(row) == mark),
        };
        let marks = marks.into_iter().filter(|&(mark, _)| is_used(mark));
        let entries: Vec<_> =
            series.chain(marks.map(|(mark, label)| (mark.svg(GREY), label))).collect();

        let longest = entries.iter().map(|(_, label)| label.chars().count()).max().unwrap_or(0);
        let width = 56.0 + longest as f64 * LETTER_WIDTH;
        let columns = (((WIDTH - MARGIN) / width) as usize).max(1);
        let placed = entries.iter().enumerate().map(|(at, (sample, label))| {
            let (column, line) = ((at % columns) as f64, (at / columns) as f64);
            let entry = format!("{sample}{}", text(20.0, 4.0, "", label));
            group(MARGIN + column * width, LEGEND_TOP + line * LINE_HEIGHT, &entry)
        });
        (join(placed, "\n"), LEGEND_TOP + entries.len().div_ceil(columns) as f64 * LINE_HEIGHT)
    }

    fn description(&self, row: &SweepRow) -> String {
        let outcome = match row.samples_per_second.zip(row.latency_seconds) {
            Some((samples, seconds)) => format!("{} samples/s, {}", rate(samples), time(seconds)),
            None if row.refusal.is_some() => verdict(row),
            None => format!("fit: {}", verdict(row)),
        };
        let (point, precision) = (&row.point, shown_precision(&row.point, self.rows));
        format!(
            "{} × {}, {precision}, batch {}; {outcome}",
            chips(row),
            point.target,
            point.batch_size
        )
    }

    fn column_width(&self) -> f64 {
        PANEL_WIDTH / self.columns.len().max(1) as f64
    }

    fn middle(&self, column: usize) -> f64 {
        (column as f64 + 0.5) * self.column_width()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Fits,
    TooLarge,
    Refused,
    /// A ring around the mark of the best row.
    Best,
}

impl Mark {
    fn of(row: &SweepRow) -> Mark {
        match (row.fits, &row.refusal) {
            (true, _) => Mark::Fits,
            (false, None) => Mark::TooLarge,
            (false, Some(_)) => Mark::Refused,
        }
    }

    /// Centred on the origin.
    fn svg(self, colour: &str) -> String {
        let shape = match self {
            Mark::Fits => return format!(r#"<circle r="3.5" fill="{colour}"/>"#),
            Mark::TooLarge => r#"path d="M-4,-4 l8,8 m0,-8 l-8,8""#,
            Mark::Refused => r#"path d="M-4,-4 h8 v8 h-8 z""#,
            Mark::Best => r#"circle r="8""#,
        };
        format!(
            r#"<{shape} fill="none" stroke="{colour}" stroke-width="1.8" pointer-events="all"/>"#
        )
    }
}

fn colour(series: usize) -> &'static str {
    COLOURS[series % COLOURS.len()]
}

fn line(series: usize, points: &str) -> String {
    let (colour, dashes) = (colour(series), DASHES[series / COLOURS.len() % DASHES.len()]);
    format!(
        r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}"/>"#
    )
}

fn group(x: f64, y: f64, contents: &str) -> String {
    format!(r#"<g transform="translate({x:.1},{y:.1})">{contents}</g>"#)
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{}</text>"#, escaped(words))
}

/// For the contents of an element. No user's text goes into an attribute.
fn escaped(words: &str) -> String {
    printable(words).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

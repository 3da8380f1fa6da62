//! A compile as a page for people, and as a trace for Perfetto.
//!
//! The page is one file: its script and style from `page/`, and its data as compressed JSON. The
//! script writes users' names only as text, so none can become markup. This crate knows no op.

mod data;
mod trace;

use std::io::Write;

use base64::Engine;
use flate2::Compression;
use flate2::write::GzEncoder;
use poptile_ipu::{Profile, System};
use serde_json::Value;

pub use crate::trace::trace;

/// The page's scripts, in the order that they need each other.
const SCRIPTS: [&str; 7] = [
    include_str!("../page/common.js"),
    include_str!("../page/summary.js"),
    include_str!("../page/layers.js"),
    include_str!("../page/memory.js"),
    include_str!("../page/timeline.js"),
    include_str!("../page/stages.js"),
    include_str!("../page/main.js"),
];

/// All that the page shows of one compile.
pub struct Compile<'a> {
    /// What to call it.
    pub name: &'a str,
    /// The library's report.
    pub report: Value,
    /// If it does not fit, each change that would make it.
    pub remedies: Vec<String>,
    /// Its programs, which need not fit.
    pub system: &'a System,
    /// What they cost.
    pub profile: &'a Profile,
    /// The name of each stage, and its text with [marks](poptile_graph::text::Style::marks).
    pub stages: Vec<(&'static str, String)>,
}

/// The page for one compile, or for two side by side.
pub fn page(compiles: &[Compile]) -> String {
    let data = Value::from_iter(compiles.iter().map(data::of));
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    let packed = packed.write_all(data.to_string().as_bytes()).and_then(|()| packed.finish());
    let packed = packed.expect("writing to memory does not fail");
    include_str!("../page/page.html")
        .replace("/* style */", include_str!("../page/page.css"))
        .replace("/* scripts */", &SCRIPTS.join("\n"))
        .replace("<!-- data -->", &base64::engine::general_purpose::STANDARD.encode(packed))
}

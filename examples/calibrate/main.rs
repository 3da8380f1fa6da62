//! Compares Poptile's cycles with those of poplibs' layer benchmarks: `cargo xtask calibrate FILE`.
//!
//! Each row is compiled as any model is. Every other layer, in order of name, is held out: the
//! chip's constants are tuned without looking at it.

mod layer;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use poptile::{Model, Options, Target};
use rayon::prelude::*;

use crate::layer::Layer;

const PRODUCTS: [&str; 3] = ["gemm", "fc", "conv"];

#[derive(Parser)]
struct Arguments {
    /// The benchmarks, as CSV
    file: PathBuf,
    /// Print each row too
    #[arg(long)]
    rows: bool,
    /// Leave out the held-out layers, as tuning must
    #[arg(long)]
    tuning: bool,
    /// A key of the target to change on every chip
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let arguments = Arguments::parse();
    let mut layers: Vec<Layer> =
        csv::Reader::from_path(&arguments.file)?.deserialize().collect::<Result<_, _>>()?;
    let names: BTreeSet<_> = layers.iter().map(|layer| layer.name.clone()).collect();
    let held_out: BTreeSet<_> = names.into_iter().skip(1).step_by(2).collect();
    layers.retain(|layer| !(arguments.tuning && held_out.contains(&layer.name)));
    let ours: Vec<_> = layers.par_iter().map(|layer| cycles(layer, &arguments.set)).collect();

    let mut ratios: BTreeMap<_, Vec<f64>> = BTreeMap::new();
    for (layer, ours) in layers.iter().zip(ours) {
        let Layer { name, kind, target, cycles: theirs, .. } = layer;
        let ours = ours.map_err(|error| format!("{name} on {target}: {error}"))?;
        let half = if held_out.contains(name) { "held out" } else { "tuning" };
        let ratio = ours as f64 / *theirs as f64;
        if arguments.rows {
            println!(
                "{name:<40} {kind:<6} {target:<4} {half:<8} {ours:>9} {theirs:>9} {ratio:>6.2}"
            );
        }
        let together = PRODUCTS.contains(&&**kind).then_some("all products");
        for kind in together.into_iter().chain([&**kind]) {
            ratios.entry((half, kind, target)).or_default().push(ratio);
        }
    }
    println!("half      kind          chip  rows  ours/theirs  median error  within 1.3x");
    for ((half, kind, chip), ratios) in ratios {
        let (rows, error) = (ratios.len(), median(ratios.iter().map(|ratio| (ratio - 1.0).abs())));
        let near = ratios.iter().filter(|ratio| (1.0 / 1.3..=1.3).contains(*ratio)).count();
        let (ratio, error, near) =
            (median(ratios.into_iter()), 100.0 * error, 100.0 * near as f64 / rows as f64);
        println!(
            "{half:<9} {kind:<13} {chip:<5} {rows:>4} {ratio:>12.2} {error:>12.1}% {near:>11.0}%"
        );
    }
    Ok(())
}

/// Ours, without host I/O.
fn cycles(layer: &Layer, settings: &[String]) -> Result<u64, Box<dyn Error + Send + Sync>> {
    let graph = layer.graph().ok_or("the row does not describe a known kind of layer")?;
    let chip =
        format!("base = {:?}\ntiles = {}\n{}", layer.target, layer.tiles, settings.join("\n"));
    let options = Options::new().target(Target::from_toml(&chip)?);
    let cycles = Model::from_bytes(graph)?.compile(&options)?.report().cycles;
    Ok(cycles.total - cycles.host_io)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

//! Snapshots of a user's model, DOT and the trace. The page is tested in a browser, from Python.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use poptile::{Review, SnapshotMode, SnapshotOptions, SnapshotOutcome, Stage};
use serde_json::Value;

use crate::{chip, model};

fn text(second: &str, layer: &str) -> String {
    format!(
        "ir {{\n  input %x: f32[64]\n  %h = Exp(%x) @first\n  %sum = ReduceSum(%h, axes=[0], \
         keep=false) @first\n  %y = {second}(%sum) @{layer}\n  return %y\n}}"
    )
}

fn review(second: &str) -> Review {
    model(&text(second, "second")).review(&chip("tiles = 4")).unwrap()
}

fn snapshot(second: &str, folder: &Path, mode: SnapshotMode) -> SnapshotOutcome {
    review(second).snapshot(folder, &SnapshotOptions::new().mode(mode)).unwrap()
}

#[test]
fn a_change_fails_with_its_diff_and_its_cost_until_it_is_accepted() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = &temporary.path().join("new folder");
    assert!(!snapshot("Neg", folder, SnapshotMode::Check).passed() && !folder.exists());
    let first = snapshot("Neg", folder, SnapshotMode::Compare);
    assert!(first.passed());
    assert_eq!(first.written, [Stage::Ir, Stage::Optimized, Stage::Tiles, Stage::Profile]);

    let changed = snapshot("Tanh", folder, SnapshotMode::Compare);
    let message = changed.to_string();
    assert!(!changed.passed() && changed.written.is_empty() && message.starts_with("=== ir"));
    let [before, after] = ["Neg", "Tanh"].map(|op| review(op).report().cycles.total);
    assert!(message.contains(&format!("{before} to {after}")), "{message}");
    let row = message.lines().find(|line| line.ends_with("  second")).unwrap();
    assert!(row.trim_start().starts_with(&format!("+{} ", after - before)), "{row}");
    assert!(snapshot("Neg", folder, SnapshotMode::Check).passed());

    assert!(snapshot("Tanh", folder, SnapshotMode::Accept).passed());
    assert!(snapshot("Tanh", folder, SnapshotMode::Check).passed());
}

#[test]
fn a_checkout_may_change_line_ends_and_add_a_byte_order_mark() {
    let folder = tempfile::tempdir().unwrap();
    assert!(snapshot("Neg", folder.path(), SnapshotMode::Compare).passed());
    for entry in fs::read_dir(&folder).unwrap() {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
        fs::write(path, format!("\u{feff}{text}")).unwrap();
    }
    assert!(snapshot("Neg", folder.path(), SnapshotMode::Check).passed());
}

#[test]
fn budgets_hold_to_the_cycle_and_the_byte_even_when_accepting() {
    let (folder, review) = (tempfile::tempdir().unwrap(), review("Neg"));
    let (cycles, bytes) = (review.report().cycles.total, review.report().memory.max_tile_bytes);
    let failures = |cycles, bytes| {
        let options = SnapshotOptions::new().mode(SnapshotMode::Accept).stages([Stage::Ir]);
        review
            .snapshot(&folder, &options.max_cycles(cycles).max_tile_bytes(bytes))
            .unwrap()
            .failures
    };
    assert_eq!(failures(cycles, bytes), [""; 0]);
    assert_eq!(failures(cycles - 1, bytes - 1).len(), 2);
    assert!(!folder.path().join("tiles.txt").exists());
}

#[test]
fn a_model_that_does_not_fit_has_a_review_whose_snapshot_fails() {
    let text = "ir {\n  input %x: f32[100000]\n  %y = Exp(%x)\n  return %y\n}";
    let review = model(text).review(&chip("tiles = 1\nbytes_per_tile = 65536")).unwrap();
    assert!(review.refusal().is_some() && !review.report().fits);
    assert!(review.report().memory.max_tile_bytes >= 400_000);
    let folder = tempfile::tempdir().unwrap();
    assert!(!review.snapshot(&folder, &SnapshotOptions::new()).unwrap().passed());
}

#[test]
fn the_trace_of_a_pipeline_ends_with_the_call_and_no_chip_does_two_things_at_once() {
    let count = |count| NonZeroUsize::new(count).unwrap();
    let name = r#""</script><b>\"\\""#;
    let options = chip("tiles = 4\nclock_ghz = 0.001").device_iterations(count(5));
    let review =
        model(&text("Tanh", &format!("{name} with [ipu=\"1\"]"))).review(&options).unwrap();
    let trace: Value = serde_json::from_str(&review.trace()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert!(events.iter().any(|event| event["name"] == "Tanh </script><b>\"\\"));
    let mut ends = [0.0; 2];
    for event in events.iter().filter(|event| event["ph"] == "X") {
        let [chip, start, length] = ["pid", "ts", "dur"].map(|key| event[key].as_f64().unwrap());
        assert!(start >= ends[chip as usize], "{event}");
        ends[chip as usize] = start + length;
    }
    assert_eq!(ends[0].max(ends[1]), review.report().cycles.total as f64);
}

#[test]
fn dot_has_an_edge_for_each_operand_and_is_only_of_graphs() {
    let dot = review("Neg").dot(Stage::Ir).unwrap();
    assert!(dot.starts_with("digraph"));
    assert_eq!(dot.matches(" -> ").count(), 4, "{dot}");
    assert!(review("Neg").dot(Stage::Tiles).is_err());
}

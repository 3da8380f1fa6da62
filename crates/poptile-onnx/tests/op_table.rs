//! The table that ends `docs/onnx.md` is generated from the table of ops.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use poptile_onnx::{SupportedOp, supported_ops};

const HEADING: &str = "| Family | Ops |\n|---|---|\n";

#[test]
fn no_op_has_two_entries() {
    let mut names = HashSet::new();
    for op in supported_ops() {
        assert!(names.insert(op.name), "{} has two entries", op.name);
    }
}

#[test]
fn the_page_lists_the_table() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/onnx.md");
    let written = fs::read_to_string(&path).unwrap();
    let mut page = written.split_once(HEADING).unwrap().0.to_owned() + HEADING;
    let ops: Vec<_> = supported_ops().collect();
    for family in ops.chunk_by(|a, b| a.family == b.family) {
        let entry = |&SupportedOp { name, since, .. }: &SupportedOp| match since {
            ..=6 => format!("`{name}`"),
            _ => format!("`{name}` ({since})"),
        };
        let mut names: Vec<_> = family.iter().map(entry).collect();
        names.sort();
        page += &format!("| {} | {} |\n", family[0].family, names.join(", "));
    }
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        fs::write(&path, &page).unwrap();
    } else {
        assert!(written == page, "docs/onnx.md is stale; run `cargo xtask test --accept`");
    }
}

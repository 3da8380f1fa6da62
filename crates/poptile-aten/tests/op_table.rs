//! `docs/ops.md` is generated from the table of ops.

use std::fs;
use std::path::Path;

use poptile_aten::supported_ops;

const INTRODUCTION: &str = "\
# Ops

These aten ops compile, from every front end. Each also works in place, as `relu_` does. An argument
that Poptile cannot honour is refused, never ignored. [Coverage](coverage.md) says how they are
tested, and what is refused.

This page is generated from the table in `crates/poptile-aten/src/ops/`.

| Family | Ops |
|---|---|
";

#[test]
fn the_page_lists_the_table() {
    let ops: Vec<_> = supported_ops().collect();
    let mut page = INTRODUCTION.to_owned();
    for family in ops.chunk_by(|a, b| a.family == b.family) {
        let mut names: Vec<_> = family.iter().map(|op| format!("`{}`", op.name)).collect();
        names.sort();
        names.dedup();
        page += &format!("| {} | {} |\n", family[0].family, names.join(", "));
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/ops.md");
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        fs::write(&path, &page).unwrap();
    }
    let written = fs::read_to_string(path).unwrap_or_default();
    assert!(written == page, "docs/ops.md is stale; run `cargo xtask test --accept`");
}

//! `docs/ops.md` is generated from the table of ops.

use std::fs;
use std::path::Path;

use poptile_aten::{Recording, supported_ops};

/// The ops that the Python package records through PyTorch's decompositions.
const DECOMPOSED: &str = include_str!("../../../python/poptile/_capture/decomposed_ops.txt");

const DECOMPOSED_INTRODUCTION: &str = "
## From Python only

These rarer ops have no rule. The Python package records each through PyTorch's own decomposition, so
a `.pt` file or a trace that holds one is refused, as is a `.pt2` file unless `run_decompositions()`
removes it.

";

const INTRODUCTION: &str = "\
# Ops

These aten ops compile, from every front end. Each also works in place, as `relu_` does. An argument
that Poptile cannot honour is refused, never ignored. [Coverage](coverage.md) says how they are
tested, and what is refused.

This page is generated from the table in `crates/poptile-aten/src/ops/`, and from
`python/poptile/_capture/decomposed_ops.txt`.

| Family | Ops |
|---|---|
";

fn decomposed() -> impl Iterator<Item = &'static str> {
    DECOMPOSED.lines().filter(|line| !line.starts_with('#'))
}

#[test]
fn no_op_with_a_rule_is_listed_as_decomposed() {
    let both: Vec<_> =
        decomposed().filter(|name| Recording::has_rule(&format!("aten.{name}"))).collect();
    assert!(both.is_empty(), "remove {both:?} from decomposed_ops.txt");
}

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
    let names: Vec<_> = decomposed().map(|name| format!("`{name}`")).collect();
    let names = if names.is_empty() { "There are none.".to_owned() } else { names.join(", ") };
    page += &format!("{DECOMPOSED_INTRODUCTION}{names}\n");
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/ops.md");
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        fs::write(&path, &page).unwrap();
    }
    let written = fs::read_to_string(path).unwrap_or_default();
    assert!(written == page, "docs/ops.md is stale; run `cargo xtask test --accept`");
}

//! Memory stays flat over many calls and compiles. This is a program of its own, so that no other
//! test's memory counts.

#![cfg(target_os = "linux")]

use poptile::{Executable, Model, Options, Result, Tensor};

/// A leak of 100 bytes in each call, or of a page in each round, is beyond this.
const SLACK_BYTES: usize = 512 << 10;

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

/// How much more the process holds after `times` more, once it has settled.
fn growth(times: usize, mut work: impl FnMut() -> Result<()>) -> usize {
    (0..times / 5).try_for_each(|_| work()).unwrap();
    let before = resident_bytes();
    (0..times).try_for_each(|_| work()).unwrap();
    resident_bytes().saturating_sub(before)
}

#[test]
fn ten_thousand_calls_and_a_thousand_compiles_leave_memory_flat() -> Result<()> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/models/attention.pt2");
    let inputs = Model::load(path)?.sample_inputs().unwrap();
    let inputs: Vec<_> = inputs.iter().map(Tensor::view).collect();
    let mut session = Model::load(path)?.compile(&Options::new())?.session()?;
    let calls = growth(10_000, || session.run(&inputs).map(drop));
    let rounds = growth(1_000, || {
        let saved = Model::load(path)?.compile(&Options::new())?.to_bytes()?;
        Executable::from_bytes(saved)?.session()?.run(&inputs).map(drop)
    });
    println!("calls add {calls} bytes, and compiles {rounds}");
    assert!(calls < SLACK_BYTES && rounds < SLACK_BYTES);
    Ok(())
}

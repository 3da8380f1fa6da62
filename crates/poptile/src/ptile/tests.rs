//! That the stored executables hold all that the format can. `tests/library/executables.rs` runs
//! them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use super::format_1;
use crate::Executable;

thread_local! {
    static LOADED: RefCell<BTreeSet<&'static str>> = RefCell::default();
}

/// Called with each variant that is loaded.
pub(super) fn note(variant: &'static str) {
    LOADED.with_borrow_mut(|loaded| loaded.insert(variant));
}

fn stored_files() -> Vec<Vec<u8>> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|end| end == "ptile"));
    paths.map(|path| fs::read(path).unwrap()).collect()
}

fn description(file: &[u8]) -> Value {
    serde_json::Deserializer::from_slice(&file[32..]).into_iter().next().unwrap().unwrap()
}

#[test]
fn every_variant_of_format_1_is_in_a_stored_file() {
    let mut optimizers = BTreeSet::new();
    for file in stored_files() {
        // Python gives each optimizer as that of a group.
        let optimizer = description(&file)["settings"]["training"]["groups"][0][1].clone();
        optimizers.extend(optimizer.as_object().into_iter().flat_map(|x| x.keys().cloned()));
        Executable::from_bytes(file).unwrap();
    }
    let loaded = LOADED.take();
    let missing: Vec<_> = format_1::VARIANTS.iter().filter(|x| !loaded.contains(*x)).collect();
    assert!(missing.is_empty(), "no stored file has {missing:?}");
    assert_eq!(Vec::from_iter(optimizers), ["Adam", "Lamb", "RmsProp", "Sgd"]);
}

#[test]
fn the_types_of_format_1_hold_exactly_what_its_files_do() {
    for old in stored_files().iter().map(|file| description(file)) {
        let typed: format_1::Description = serde_json::from_value(old.clone()).unwrap();
        assert!(serde_json::to_value(typed).unwrap() == old);
    }
}

#[test]
fn the_conversions_lose_nothing() {
    for file in stored_files() {
        let again = Executable::from_bytes(file.clone()).unwrap().to_bytes().unwrap();
        let [mut old, new] = [&file, &again].map(|file| description(file));
        old["written_by"] = new["written_by"].clone();
        assert!(file[8..12] != again[8..12] || old == new);
    }
}

//! The cache of compiled programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use poptile::extend::Pass;
use poptile::{DType, Model, Options, Overflow, Stage, Target};

use crate::{model, tensor};

/// `x · w² + c`, of which `w²` is folded.
fn affine(weight: f32, c: &str) -> Model {
    let mut affine = model(&format!(
        "ir {{ input %x: f32[1]  parameter %w: f32[1]  %c = Constant(value=f32[1]{{{c}}})
           %square = Mul(%w, %w)  %product = Mul(%x, %square)  %y = Add(%product, %c)  return %y }}"
    ));
    affine.set_weights([("w", tensor(&[1], |_| weight))]).unwrap();
    affine
}

/// The result for 1, and whether the program was in the cache.
fn call(model: &Model, options: Options, folder: &Path) -> (f64, bool) {
    let executable = model.compile(&options.cache_dir(folder)).unwrap();
    let outputs = executable.session().unwrap().run(&[tensor(&[1], |_| 1.0).view()]).unwrap();
    (outputs[0].to_f64_vec()[0], executable.report().cached)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_hit_has_the_new_weights_even_where_they_are_folded() {
    let folder = tempfile::tempdir().unwrap();
    let folder = &folder.path().join("not yet/made");
    assert_eq!(call(&affine(2.0, "1"), Options::new(), folder), (5.0, false));
    assert_eq!(call(&affine(3.0, "1"), Options::new(), folder), (10.0, true));
    let [hit, fresh] = [Options::new().cache_dir(folder), Options::new()]
        .map(|options| affine(3.0, "1").compile(&options).unwrap());
    assert!(hit.stage(Stage::Optimized).starts_with("prepare"));
    assert_eq!(hit.to_bytes().unwrap(), fresh.to_bytes().unwrap());
}

#[test]
fn another_graph_option_or_target_is_another_entry() {
    let folder = tempfile::tempdir().unwrap();
    let others = [
        Options::new(),
        Options::new().target(Target::named("mk1").unwrap()),
        Options::new().target(Target::from_toml("name = \"mk2\"\nsync_cycles = 1").unwrap()),
        Options::new().precision(DType::F16),
        Options::new().overflow(Overflow::Nan),
        Options::new().finest_split(true),
        Options::new().skip_pass("split_prepare"),
        Options::new().random_seed(1),
    ];
    for is_again in [false, true] {
        for options in others.clone() {
            assert_eq!(call(&affine(2.0, "1"), options, folder.path()), (5.0, is_again));
        }
        assert_eq!(call(&affine(2.0, "2"), Options::new(), folder.path()), (6.0, is_again));
        let own = Options::new().pass(Pass::new("own", |_, _| Ok(None)));
        assert_eq!(call(&affine(2.0, "1"), own, folder.path()), (5.0, false));
    }
}

#[test]
fn a_damaged_or_misplaced_entry_is_built_again() {
    let [folder, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    call(&affine(2.0, "1"), Options::new(), folder.path());
    call(&affine(2.0, "7"), Options::new(), other.path());
    let entry = &entries(folder.path())[0];
    let (sound, misplaced) =
        (fs::read(entry).unwrap(), fs::read(&entries(other.path())[0]).unwrap());
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    for damaged in [Vec::new(), sound[..sound.len() - 1].to_vec(), flipped, misplaced] {
        fs::write(entry, damaged).unwrap();
        assert_eq!(call(&affine(2.0, "1"), Options::new(), folder.path()), (5.0, false));
        assert_eq!(fs::read(entry).unwrap(), sound);
    }
}

#[test]
fn a_cache_that_cannot_be_written_costs_only_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(call(&affine(2.0, "1"), Options::new(), file.path()), (5.0, false));
}

#[test]
fn what_a_killed_writer_left_is_ignored_and_later_removed() {
    let folder = tempfile::tempdir().unwrap();
    let long_ago = SystemTime::now() - Duration::from_secs(86_400);
    let left = [
        (".poptile-unfinished-a", long_ago),
        (".poptile-unfinished-b", SystemTime::now()),
        ("notes", long_ago),
    ];
    let paths = left.map(|(name, time)| {
        let path = folder.path().join(name);
        fs::File::create(&path).unwrap().set_modified(time).unwrap();
        path
    });
    assert_eq!(call(&affine(2.0, "1"), Options::new(), folder.path()), (5.0, false));
    assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
}

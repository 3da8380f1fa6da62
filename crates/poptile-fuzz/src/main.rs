//! libFuzzer on one target. `cargo xtask fuzz` builds and starts it.
//!
//! `POPTILE_FUZZ_TARGET` names the target, and `POPTILE_FUZZ_SAMPLES` lists more folders of valid
//! files. Seeds are written to `POPTILE_FUZZ_CORPUS` if that does not exist. With
//! `POPTILE_FUZZ_FILE`, the file that each input stands for is written there before it is tried.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use poptile_fuzz::{Samples, Target, exercise, mutate};

static SAMPLES: LazyLock<Samples> = LazyLock::new(|| {
    let target = env::var("POPTILE_FUZZ_TARGET").ok().and_then(|name| Target::named(&name));
    let folders = env::var_os("POPTILE_FUZZ_SAMPLES").unwrap_or_default();
    let folders: Vec<_> = env::split_paths(&folders).collect();
    Samples::new(target.expect("POPTILE_FUZZ_TARGET names a target"), &folders)
});

fn write_seeds() {
    let Some(corpus) = env::var_os("POPTILE_FUZZ_CORPUS").map(std::path::PathBuf::from) else {
        return;
    };
    if fs::create_dir(&corpus).is_ok() {
        for (number, seed) in SAMPLES.seeds().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed).expect("the folder is new");
        }
    }
}

fuzz_target!(init: write_seeds(), |input: &[u8]| {
    let file = SAMPLES.file(input);
    if let Some(path) = env::var_os("POPTILE_FUZZ_FILE") {
        fs::write(path, &file).expect("the file can be written");
    }
    exercise(&file);
});

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    if rng.u8(..3) == 0 {
        return fuzzer_mutate(data, size, most);
    }
    let mut new = data[..size].to_vec();
    mutate(&mut new, &mut rng);
    new.truncate(most);
    data[..new.len()].copy_from_slice(&new);
    new.len()
});

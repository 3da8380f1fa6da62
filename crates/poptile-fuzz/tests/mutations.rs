//! Seeded mutations of valid files. None may cause a panic, an abort or a hang, with 4 GB of memory.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use fastrand::Rng;
use poptile_fuzz::{Samples, Target, exercise, mutate};

const MUTATIONS: u64 = 600;
const MEMORY: u64 = 4 << 30;

/// Each file takes milliseconds, so this tells a hang on the slowest machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// Whether the file runs.
fn survives(file: Vec<u8>, what: &str) -> bool {
    #[cfg(target_os = "linux")]
    rlimit::Resource::AS.set(MEMORY, MEMORY).unwrap();
    let (sender, receiver) = channel();
    std::thread::spawn(move || sender.send(exercise(&file)));
    match receiver.recv_timeout(PATIENCE) {
        Ok(has_run) => has_run,
        Err(RecvTimeoutError::Timeout) => panic!("{what} hangs"),
        Err(RecvTimeoutError::Disconnected) => panic!("{what} causes a panic"),
    }
}

fn mutate_each_seed(target: Target) {
    let samples = Samples::new(target, &[]);
    let (seeds, mut ran) = (samples.seeds(), 0);
    for number in 0..MUTATIONS {
        let mut rng = Rng::with_seed(number);
        let mut input = seeds[number as usize % seeds.len()].clone();
        (0..rng.u8(1..3)).for_each(|_| mutate(&mut input, &mut rng));
        let mut file = samples.file(&input);
        // Now and then the archive or the frame itself is damaged.
        if number.is_multiple_of(8) {
            mutate(&mut file, &mut rng);
        }
        ran += u64::from(survives(file, &format!("mutation {number} for {target:?}")));
    }
    assert!(0 < ran && ran < MUTATIONS, "{ran} of the mutations run, so they test little");
}

#[test]
fn torchscript_text() {
    mutate_each_seed(Target::Script);
}

#[test]
fn pickles() {
    mutate_each_seed(Target::Pickle);
}

#[test]
fn exported_programs() {
    mutate_each_seed(Target::Pt2);
}

#[test]
fn onnx_files() {
    mutate_each_seed(Target::Onnx);
}

#[test]
fn stage_text() {
    mutate_each_seed(Target::Text);
}

#[test]
fn executables() {
    mutate_each_seed(Target::Ptile);
}

#[test]
fn a_loop_that_never_ends_is_cancelled() {
    // The inputs are zeros.
    let file = |test: &str| {
        let text = format!(
            "ir {{ input %x: f32[]  %first = Equal(%x, %x)
                %y = While(%first, %x) {{ input %h: f32[]  %more = {test}(%h, %h)  return %more, %h }}
                return %y }}"
        );
        let model = poptile::Model::from_bytes(text.clone()).unwrap();
        [text.into_bytes(), model.compile(&poptile::Options::new()).unwrap().to_bytes().unwrap()]
    };
    assert!(file("Less").into_iter().all(|file| survives(file, "a loop of one round")));
    assert!(!file("Equal").into_iter().any(|file| survives(file, "an endless loop")));
}

//! Saved executables.

use std::fs;

use poptile::{
    CheckOptions, DType, Executable, Mode, Model, Options, Result, SessionOptions, Sgd, Stage,
    Tensor, Training, npy,
};

use crate::{assert_close, example, model, stored, stored_call, tensor, views};

fn compiled(name: &str) -> Executable {
    Model::load(example(name)).unwrap().compile(&Options::new()).unwrap()
}

fn refusal(bytes: impl Into<Vec<u8>>) -> String {
    Executable::from_bytes(bytes).unwrap_err().to_string()
}

/// These files are never written again: every release must run them as they are.
#[test]
fn files_of_format_1_give_pytorchs_results() -> Result<()> {
    let [input, expected] = ["mlp.input.npy", "mlp.expected.npy"].map(|x| npy::read(example(x)));
    let outputs = Executable::load(example("mlp.ptile"))?.session()?.run(&[input?.view()])?;
    assert_close(&outputs[0], &expected?);

    let paths = stored("").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths.filter(|path| path.extension() == Some("ptile".as_ref())).collect();
    assert_eq!(paths.len(), 14);
    for path in paths {
        let (inputs, expected) = stored_call(path.with_extension("npz").to_str().unwrap());
        let executable = Executable::load(&path)?;
        let converted = Executable::from_bytes(executable.to_bytes()?)?;
        let mut session = converted.session_with(with_host_functions(Mode::Tiles))?;
        session.run(&views(&inputs))?;
        assert_close(&session.run(&views(&inputs))?[0], &expected);
        // The evaluator has neither replicas nor accumulation.
        let evaluate = (executable.report().batches == 1).then_some(Mode::Evaluate);
        for mode in [Mode::Tiles, Mode::Strict].into_iter().chain(evaluate) {
            println!("{} in {mode:?}", path.display());
            let mut session = executable.session_with(with_host_functions(mode))?;
            session.run(&views(&inputs))?;
            assert_close(&session.run(&views(&inputs))?[0], &expected);
        }
    }
    Ok(())
}

fn with_host_functions(mode: Mode) -> SessionOptions {
    SessionOptions::from(mode).host_function("print", |_| Ok(Vec::new())).host_function(
        "flip",
        |arguments| {
            let values = arguments[0].as_slice::<f32>()?;
            Ok(vec![tensor(&[2], |at| values[1 - at])])
        },
    )
}

#[test]
fn a_stored_check_still_fails() -> Result<()> {
    let executable = Executable::load(stored("format-1-host.ptile"))?;
    let mut session = executable.session_with(with_host_functions(Mode::Tiles))?;
    let error = session.run(&[tensor(&[2], |_| -1.0).view()]).unwrap_err();
    assert!(error.to_string().contains("x must be positive"), "{error}");
    Ok(())
}

#[test]
fn a_loaded_executable_is_the_one_that_was_saved() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("modèle à deux.ptile");
    for name in ["mlp.pt2", "conv_block.pt", "attention.pt2"] {
        let original = compiled(name);
        original.save(&path)?;
        let loaded = Executable::load(&path)?;
        assert_eq!(loaded.to_bytes()?, compiled(name).to_bytes()?);
        assert!(Stage::ALL.iter().all(|&stage| loaded.stage(stage) == original.stage(stage)));
        assert_eq!(
            (loaded.tensor_names(), loaded.report().ops),
            (original.tensor_names(), original.report().ops)
        );

        // The file is replaced while it is in use.
        compiled("mlp.pt2").save(&path)?;
        let array = |part| npy::read(example(name).with_extension(part));
        let input = [array("input.npy")?];
        assert_close(&loaded.session()?.run(&views(&input))?[0], &array("expected.npy")?);
        assert!(loaded.check(&views(&input), &CheckOptions::new())?.passed);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    Ok(())
}

#[test]
fn a_loaded_executable_folds_new_weights_and_keeps_its_precision() -> Result<()> {
    let mut scaled = model(
        "ir { input %x: f32[2]  parameter %w: f32[2]  %e = Mul(%w, %w)  %y = Mul(%x, %e)  return %y }",
    );
    scaled.set_weights([("w", tensor(&[2], |_| 2.0))])?;
    let bytes = scaled.compile(&Options::new().precision(DType::F16))?.to_bytes()?;
    let mut session = Executable::from_bytes(bytes)?.session()?;
    let x = [Tensor::new(&[2], &[2049.0f32, 30000.0])?];
    assert_eq!(session.run(&views(&x))?[0].to_f64_vec(), [8192.0, 65504.0]);
    session.set_weights([("w", tensor(&[2], |_| 0.5))])?;
    assert_eq!(session.run(&views(&x))?[0].to_f64_vec(), [512.0, 7500.0]);
    Ok(())
}

#[test]
fn a_saved_session_goes_on_training() -> Result<()> {
    let mut linear =
        model("ir { input %x: f32[]  parameter %w: f32[]  %y = Mul(%x, %w)  return %y }");
    linear.set_weights([("w", tensor(&[], |_| 8.0))])?;
    let training = |rate| Training::new(Sgd::new(rate).momentum(0.5)).objective(0);
    let mut session = linear.compile(&Options::new().training(training(1.0)))?.session()?;
    let (x, file) = ([tensor(&[], |_| 1.0)], tempfile::NamedTempFile::new().unwrap());
    session.run(&views(&x))?;
    session.save(&file)?;

    let mut resumed = Executable::load(&file)?.session()?;
    resumed.set_training(&training(2.0))?;
    resumed.run(&views(&x))?;
    // The velocity is 1 and then 1.5.
    assert_eq!(resumed.weight("w")?.to_f64_vec(), [8.0 - 1.0 - 2.0 * 1.5]);
    Ok(())
}

#[test]
fn any_cut_or_changed_byte_is_refused_with_its_cause() {
    let bytes = fs::read(example("mlp.ptile")).unwrap();
    for at in (0..64).chain((64..bytes.len()).step_by(97)) {
        let cut = refusal(&bytes[..at]);
        assert!(at < 6 || cut.contains("truncated"), "{cut}");
        let mut changed = bytes.clone();
        changed[at] ^= 0x10;
        let cause = match at {
            0..6 => "not a .ptile",
            8..12 => "this release reads formats up to 2",
            16..24 => "bytes, and should have",
            _ => "corrupt",
        };
        assert!(refusal(changed).contains(cause), "byte {at}");
    }
    assert!(refusal(fs::read(example("mlp.pt2")).unwrap()).contains("it is a zip archive"));
    assert!(Model::from_bytes(bytes).unwrap_err().to_string().contains("a compiled executable"));
}

#[test]
fn a_program_with_a_sound_checksum_is_still_verified() {
    let mut bytes = fs::read(example("mlp.ptile")).unwrap();
    let at = bytes.windows(14).position(|window| window == b"\"first_tile\":0").unwrap();
    bytes[at + 13] = b'9';
    let checksum = crc32fast::hash(&bytes[16..]);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    let error = refusal(bytes);
    assert!(error.contains("the executable's program is wrong"), "{error}");
}

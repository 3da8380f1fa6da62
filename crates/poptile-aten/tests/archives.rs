//! Reading the example models, whole and damaged.

use std::io::{Cursor, Read, Write};

use poptile_aten::{Captured, canonicalize};
use poptile_graph::{DType, Monitor, Result, SharedBytes, Tensor, TensorType};
use poptile_ir::{Graph, evaluate};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const MODELS: [&str; 3] = ["mlp.pt2", "conv_block.pt", "attention.pt2"];

type Entries = Vec<(String, Vec<u8>)>;

#[test]
fn the_examples_give_pytorchs_results() {
    for name in MODELS {
        let (model, ir) = compile(example(name)).unwrap();
        let input = array(name, "input", ir.ty(ir.inputs()[0].value));
        // PyTorch leaves the data of a trace's examples out.
        assert_eq!(model.samples(), name.ends_with(".pt2").then(|| vec![input.clone()]));
        let output =
            &evaluate(&ir, &[input], model.weights(), &Monitor::default()).unwrap().outputs[0];
        let expected = array(name, "expected", output.ty()).to_f64_vec();
        let mut pairs = output.to_f64_vec().into_iter().zip(expected);
        assert!(pairs.all(|(actual, expected)| (actual - expected).abs() < 1e-5), "{name}");
    }
}

#[test]
fn nodes_know_their_module_and_the_users_line() {
    let script = String::from_utf8(example("make.py")).unwrap();
    let cases =
        [("mlp.pt2", "hidden", "self.hidden(x)"), ("conv_block.pt", "conv", "self.conv(x)")];
    for (name, scope, code) in cases {
        let line = 1 + script.lines().position(|line| line.contains(code)).unwrap();
        let location = compile(example(name)).unwrap().1.nodes()[0].location.clone();
        assert_eq!(
            (location.scope(), location.source()),
            (scope, Some(&*format!("make.py:{line}")))
        );
    }
}

#[test]
fn stored_weights_share_the_files_bytes() {
    for name in MODELS {
        let bytes = SharedBytes::new(pack(&unpack(name)));
        let model = Captured::from_archive(bytes.clone()).unwrap();
        let is_shared =
            |weight: &Tensor| bytes.as_ptr_range().contains(&weight.as_bytes().as_ptr());
        assert!(!model.weights().is_empty() && model.weights().values().all(is_shared));
    }
}

#[test]
fn a_model_can_be_shared_between_threads() {
    let model = compile(example("mlp.pt2")).unwrap().0;
    let names = std::thread::scope(|scope| scope.spawn(|| model.input_names()).join().unwrap());
    assert_eq!(names, ["x"]);
}

#[test]
fn other_input_types_than_the_captured_ones_are_refused() {
    for name in MODELS {
        let model = compile(example(name)).unwrap().0;
        let captured = model.input_types().unwrap().remove(0);
        let (mut larger, mut wider) = (captured.clone(), captured.clone());
        larger.shape[0] += 1;
        wider.dtype = DType::F64;
        for ty in [larger, wider] {
            let error = model.bind(std::slice::from_ref(&ty)).unwrap_err().to_string();
            assert!(error.contains(&format!("`x` is {ty}")), "{error}");
            assert!(error.contains(&captured.to_string()), "{error}");
        }
        assert!(model.bind(&[]).unwrap_err().to_string().contains("takes 1 inputs (x), but got 0"));
    }
}

#[test]
fn a_truncated_file_is_an_error() {
    for bytes in MODELS.map(example) {
        for length in (0..bytes.len()).step_by(7) {
            assert!(compile(bytes[..length].to_vec()).is_err(), "cut at {length}");
        }
    }
}

#[test]
fn a_missing_or_short_storage_is_an_error() {
    for (name, storage) in [("mlp.pt2", "/data/weights/weight_0"), ("conv_block.pt", "/data/0")] {
        let mut entries = unpack(name);
        let index = entries.iter().position(|(name, _)| name.ends_with(storage)).unwrap();
        entries[index].1.pop();
        let error = compile(pack(&entries)).unwrap_err().to_string();
        assert!(error.contains("lies outside"), "{error}");
        entries.remove(index);
        let error = compile(pack(&entries)).unwrap_err().to_string();
        assert!(error.contains("has no entry"), "{error}");
    }
}

#[test]
fn a_changed_graph_fails_its_checksum() {
    let mut bytes = pack(&unpack("mlp.pt2"));
    let at = bytes.windows(9).position(|window| window == b"aten.relu").unwrap();
    bytes[at..at + 9].copy_from_slice(b"aten.tanh");
    let error = compile(bytes).unwrap_err().to_string();
    assert!(error.contains("models/model.json is corrupt"), "{error}");
}

#[test]
fn another_schema_is_named() {
    let entries = edited("mlp.pt2", "models/model.json", "\"major\": 8", "\"major\": 9");
    let error = compile(pack(&entries)).unwrap_err().to_string();
    assert!(error.contains("PyTorch 2.") && error.contains("schema 9."), "{error}");
}

#[test]
fn code_that_never_ends_or_nests_deeply_is_stopped() {
    let deep = format!("{}y{}", "(".repeat(100_000), ")".repeat(100_000));
    let doubling = "    y = (y, y)\n".repeat(100) + "    return";
    let cases = [
        ("torch.add_(", "torch.add_((self).forward(x, ), ".to_owned()),
        ("torch.add_(", format!("torch.add_({deep}, ")),
        ("    return", format!("    y = x\n{doubling}")),
    ];
    for (old, new) in cases {
        let error = compile(pack(&edited("conv_block.pt", "__torch__.py", old, &new))).unwrap_err();
        assert!(matches!(error, poptile_graph::Error::Limit(_)), "{error}");
    }
}

/// Damage within an entry gets past the checksum here, and reaches the parsers and the rules.
#[test]
fn damaged_entries_never_cause_a_panic() {
    let mut state = 1u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % below
    };
    for name in MODELS {
        let (original, mut refused) = (unpack(name), 0);
        let is_parsed =
            |name: &str| [".json", "pkl", ".py", ".pt"].iter().any(|e| name.ends_with(e));
        let parsed: Vec<_> = (0..original.len()).filter(|&i| is_parsed(&original[i].0)).collect();
        for _ in 0..2000 {
            let mut entries = original.clone();
            let data = &mut entries[parsed[random(parsed.len())]].1;
            let (at, from) = (random(data.len()), random(data.len()));
            let digit = (at..data.len()).find(|&at| data[at].is_ascii_digit()).unwrap_or(at);
            let numbers = ["0", "-1", "7", "4294967296", "9223372036854775807"];
            match random(5) {
                0 => data[at] = random(256) as u8,
                1 => data[at] = data[from],
                2 => drop(data.drain(at..data.len().min(at + random(20)))),
                _ => drop(data.splice(digit..=digit, numbers[random(numbers.len())].bytes())),
            }
            refused += usize::from(compile(pack(&entries)).is_err());
        }
        assert!(refused > 500, "only {refused} damaged copies of {name} were refused");
    }
}

fn compile(bytes: Vec<u8>) -> Result<(Captured, Graph)> {
    let model = Captured::from_archive(SharedBytes::new(bytes))?;
    let ir = canonicalize(&model.bind(&model.input_types().unwrap_or_default())?)?;
    Ok((model, ir))
}

fn example(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../examples/models/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The elements of an `.npy` file are its last bytes.
fn array(model: &str, role: &str, ty: &TensorType) -> Tensor {
    let bytes = example(&format!("{}.{role}.npy", model.split_once('.').unwrap().0));
    Tensor::from_bytes(ty.dtype, &ty.shape, &bytes[bytes.len() - ty.bytes()..]).unwrap()
}

fn edited(model: &str, entry: &str, old: &str, new: &str) -> Entries {
    let mut entries = unpack(model);
    let (_, data) = entries.iter_mut().find(|(name, _)| name.ends_with(entry)).unwrap();
    let text = String::from_utf8(data.clone()).unwrap();
    assert!(text.contains(old), "{entry} lacks {old}");
    *data = text.replacen(old, new, 1).into_bytes();
    entries
}

fn unpack(name: &str) -> Entries {
    let mut zip = ZipArchive::new(Cursor::new(example(name))).unwrap();
    let count = zip.len();
    let entry = |index| {
        let (mut file, mut data) = (zip.by_index(index).unwrap(), Vec::new());
        file.read_to_end(&mut data).unwrap();
        (file.name().unwrap().into_owned(), data)
    };
    (0..count).map(entry).collect()
}

/// Stored and aligned, as PyTorch writes tensors.
fn pack(entries: &Entries) -> Vec<u8> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, data) in entries {
        zip.start_file(name, options.with_alignment(64)).unwrap();
        zip.write_all(data).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

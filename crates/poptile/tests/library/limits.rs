//! What lies beyond the stated limits, and what is brought in place of a file.

use std::fmt::Write;
use std::fs;

use poptile::{Error, Executable, Model, Options, Target, arrays};

use crate::{model, tensor};

fn refusal(text: &str) -> Error {
    Model::from_bytes(text).and_then(|model| model.compile(&Options::new())).unwrap_err()
}

#[test]
fn each_limit_is_named() {
    let input = |shape: &str| format!("ir {{ input %x: f32[{shape}]  return %x }}");
    let nested = "ir { ".to_owned() + &"Call() { ".repeat(100_000);
    let cases = [
        (input(&"1,".repeat(33)), "33 axes; the most is 32"),
        (input("1099511627776,1099511627776"), "over 2^48 bytes"),
        (nested, "nests more than 64 deep"),
    ];
    for (text, cause) in cases {
        let error = refusal(&text);
        assert!(matches!(error, Error::Limit(_)) && error.to_string().contains(cause), "{error}");
    }
    assert!(Target::from_toml("tiles = 65537").unwrap_err().to_string().contains("1 to 65536"));
}

#[test]
fn every_reader_names_a_pointer_a_page_and_an_empty_file() {
    let cases = [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1\n", "git lfs pull"),
        ("\u{feff}\n<!DOCTYPE html>\n<html lang=\"en\">", "a web page"),
        ("", "the file is empty"),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, cause) in cases {
        fs::write(&file, text).unwrap();
        let errors = [
            Model::load(&file).map(drop),
            Executable::load(&file).map(drop),
            Target::load(&file).map(drop),
            arrays::read(&file).map(drop),
            poptile::npy::read(&file).map(drop),
            poptile::safetensors::read(&file).map(drop),
        ];
        for error in errors.map(|result| result.unwrap_err().to_string()) {
            assert!(error.contains(cause), "{error}");
        }
    }
}

#[test]
fn a_misspelt_name_is_given_with_the_nearest() {
    let node = |stage, node| format!("{stage} {{ input %input: f32[2]  %y = {node}  return %y }}");
    let cases = [
        (node("ir", "Sofmax(%input, axis=0)"), "the nearest is `Softmax`"),
        (node("ir", "Tanh(%inptu)"), "`%inptu` is not defined; the nearest is `input`"),
        (node("ir", "Concat(%input, axes=0)"), "`axis` is missing; is that `axes`?"),
        (node("ir", "Slice(%input, starts=[0], sizes=[1], step=[1])"), "the nearest is `steps`"),
        (node("aten", "aten.sigmiod(%input)"), "the nearest is `sigmoid`"),
        (node("aten", "aten.add.Tensor(%input, 1)"), "without its overload, as `aten.add`"),
        (node("aten", "aten.softmax(%input, dims=0)"), "no argument `dims`; the nearest is `dim`"),
    ];
    for (text, cause) in cases {
        let error = refusal(&text).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn text_may_be_saved_as_windows_saves_it() {
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for encode in encodings {
        let text = "\u{feff}// Größe\r\nir {\r\n  input %x: f32[2]\r\n  return %x\r\n}\r\n";
        assert_eq!(Model::from_bytes(encode(text)).unwrap().input_names(), ["x"]);
        fs::write(&file, encode("\u{feff}name = \"größer\"\r\ntiles = 7\r\n")).unwrap();
        let target = Target::load(&file).unwrap();
        assert_eq!((&*target.name, target.tiles), ("größer", 7));
    }
}

/// No pass may recurse along the graph: a test's thread has 2 MB of stack, as rayon's have.
#[test]
fn a_chain_of_a_hundred_thousand_ops_compiles_and_runs() {
    const LENGTH: usize = 100_000;
    let mut text = "ir { input %v0: i64[2]\n".to_owned();
    for at in 0..LENGTH {
        let _ = writeln!(text, "%v{} = Scan(%v{at}, op=\"Sum\", axis=0)", at + 1);
    }
    let executable =
        model(&format!("{text} return %v{LENGTH} }}")).compile(&Options::new()).unwrap();
    assert!(executable.steps() > LENGTH);
    let input = poptile::Tensor::new(&[2], &[3i64, 5]).unwrap();
    let outputs = executable.session().unwrap().run(&[input.view()]).unwrap();
    assert_eq!(outputs[0].to_f64_vec(), tensor(&[2], |at| [3.0, 300_005.0][at]).to_f64_vec());
}

#[test]
fn what_fits_a_vast_chip_but_not_the_simulator_is_refused() {
    let vast = poptile::Target::from_toml("bytes_per_tile = 1099511627776").unwrap();
    let refusal = |text: &str| {
        model(text).compile(&Options::new().target(vast.clone())).unwrap_err().to_string()
    };
    let product = "aten { input %x: f32[1000000000000,2] \n input %w: f32[2,2]
        %y = aten.mm(%x, %w) \n return %y }";
    assert!(refusal(product).contains("at most 2^28 are simulated"));
}

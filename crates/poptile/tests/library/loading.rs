//! What is loaded does not depend on its file, and a damaged or endless file is refused.

use std::fs;
use std::io::{Cursor, Write};
use std::path::Path;

use poptile::{Executable, Model, Options, Result, arrays, npy, safetensors};
use tempfile::NamedTempFile;
use zip::ZipArchive;

use crate::{assert_close, example, stored, tensor};

/// What `load` gave before the file was overwritten in place, and then cut to nothing.
fn outliving<T>(bytes: &[u8], load: impl Fn(&Path) -> Result<T>) -> T {
    let mut file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let loaded = load(file.path()).unwrap();
    file.write_all(&vec![0x7f; bytes.len()]).unwrap();
    file.as_file().set_len(0).unwrap();
    loaded
}

fn assert_gives_expected(executable: &Executable, name: &str) {
    let array = |part| npy::read(example(name).with_extension(part)).unwrap();
    let outputs = executable.session().unwrap().run(&[array("input.npy").view()]).unwrap();
    assert_close(&outputs[0], &array("expected.npy"));
}

#[test]
fn a_model_outlives_its_file() -> Result<()> {
    for name in ["mlp.pt2", "conv_block.pt"] {
        let onnx = Model::load(example(name))?.export_onnx(&Options::new())?;
        for bytes in [fs::read(example(name)).unwrap(), onnx] {
            let model = outliving(&bytes, |path| Model::load(path));
            assert_gives_expected(&model.compile(&Options::new())?, name);
        }
    }
    let bytes = fs::read(example("mlp.ptile")).unwrap();
    assert_gives_expected(&outliving(&bytes, |path| Executable::load(path)), "mlp");
    Ok(())
}

#[test]
fn arrays_outlive_their_file() {
    // It is read in several pieces.
    let x = tensor(&[5_000_000], |at| at as f32);
    let header = br#"{"x":{"dtype":"F32","shape":[5000000],"data_offsets":[0,20000000]}}     "#;
    let bytes = [&(header.len() as u64).to_le_bytes()[..], header, x.as_bytes()].concat();
    assert_eq!(outliving(&bytes, |path| safetensors::read(path))["x"], x);
    assert_eq!(outliving(&bytes, |path| arrays::read(path))[0].1, x);
}

#[test]
fn a_changed_byte_in_any_entry_is_refused() {
    let models = ["mlp.pt2", "conv_block.pt"].map(example);
    for path in models.into_iter().chain(["torch-2.8.pt2", "torch-2.8.npz"].map(stored)) {
        let bytes = fs::read(&path).unwrap();
        let mut zip = ZipArchive::new(Cursor::new(&bytes)).unwrap();
        for index in 0..zip.len() {
            let entry = zip.by_index(index).unwrap();
            if entry.size() == 0 {
                continue;
            }
            let mut changed = bytes.clone();
            changed[(entry.data_start().unwrap() + entry.compressed_size() / 2) as usize] ^= 1;
            let is_refused = match path.extension() == Some("npz".as_ref()) {
                true => arrays::from_bytes(changed).is_err(),
                false => Model::from_bytes(changed).is_err(),
            };
            assert!(is_refused, "{:?} in {}", entry.name(), path.display());
        }
    }
}

/// After `torch.serialization.set_crc32_options(False)`, PyTorch writes checksums of 0.
#[test]
fn an_archive_without_checksums_is_read() -> Result<()> {
    let original = fs::read(example("mlp.pt2")).unwrap();
    let (mut zip, mut bytes) = (ZipArchive::new(Cursor::new(&original)).unwrap(), original.clone());
    for index in 0..zip.len() {
        let at = zip.by_index(index).unwrap().central_header_start() as usize;
        bytes[at + 16..at + 20].fill(0);
    }
    assert_gives_expected(&Model::from_bytes(bytes)?.compile(&Options::new())?, "mlp");
    Ok(())
}

#[test]
fn a_huge_file_of_another_kind_is_refused_unread() {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 40).unwrap();
    let errors = [
        Model::load(&file).err(),
        Executable::load(&file).err(),
        arrays::read(&file).err(),
        safetensors::read(&file).err(),
        npy::read(&file).err(),
    ];
    for error in errors {
        assert!(error.unwrap().to_string().contains("this is not a"));
    }
}

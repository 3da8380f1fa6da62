//! External data is read from the model's folder alone.

use std::fs;
use std::path::{Path, PathBuf};

use poptile_graph::{Result, SharedBytes};
use poptile_onnx::Folder;
use poptile_onnx::proto::{KeyValue, ModelProto, TensorProto};
use tempfile::TempDir;

use crate::files::*;

/// A folder `model` with the file `data`, beside another file `other`. Each holds 1.0 and 2.0.
fn folders() -> (TempDir, PathBuf) {
    let root = TempDir::new().unwrap();
    let folder = root.path().join("model");
    fs::create_dir(&folder).unwrap();
    for path in [folder.join("data"), root.path().join("other")] {
        fs::write(path, floats("", &[1.0, 2.0]).raw_data).unwrap();
    }
    (root, folder)
}

fn with_external(entries: &[(&str, &str)]) -> ModelProto {
    let entry = |&(key, value): &(&str, &str)| KeyValue { key: key.into(), value: value.into() };
    let external_data = entries.iter().map(entry).collect();
    let w = TensorProto { external_data, is_external: true, dims: vec![1], ..floats("w", &[]) };
    model(vec![node("Mul", "x w", "y", &[])], vec![w])
}

/// The weight of a model at `model.onnx` in `folder`.
fn weight(folder: &Path, entries: &[(&str, &str)]) -> Result<Vec<f64>> {
    let model = &folder.join("model.onnx");
    let folder = Folder { model, open: |path| Ok(SharedBytes::new(fs::read(path).unwrap())) };
    Ok(read(&with_external(entries), Some(folder))?.weights()["w"].to_f64_vec())
}

#[test]
fn a_range_must_lie_within_its_file() {
    let (_root, folder) = folders();
    let at = |key, value| weight(&folder, &[("location", "./data"), (key, value)]);
    assert_eq!(at("offset", "4").unwrap(), [2.0]);
    assert!(at("offset", "5").unwrap_err().to_string().contains("truncated"));
    assert!(at("offset", "18446744073709551615").is_err());
    assert!(at("offset", "-4").is_err());
    assert!(at("length", "8").is_err());
}

#[test]
fn no_path_leaves_the_folder() {
    let (root, folder) = folders();
    let other = root.path().join("other");
    let mut locations = vec!["../other", "../model/data", other.to_str().unwrap()];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&other, folder.join("link")).unwrap();
        std::os::unix::fs::symlink(root.path(), folder.join("up")).unwrap();
        locations.extend(["link", "up/other"]);
    }
    for location in locations {
        let error = weight(&folder, &[("location", location)]).unwrap_err();
        assert!(error.to_string().contains("outside the model's folder"), "{error}");
    }
    let error = weight(&folder, &[("location", ".")]).unwrap_err();
    assert!(error.to_string().contains("not a regular file"));
}

#[test]
#[cfg(unix)]
fn data_may_lie_beside_the_file_that_the_model_links_to() {
    use std::os::unix::fs::symlink;
    let (root, store) = folders();
    let snapshot = root.path().join("snapshot");
    fs::create_dir(&snapshot).unwrap();
    symlink("../model/data", snapshot.join("linked")).unwrap();
    symlink("../other", snapshot.join("elsewhere")).unwrap();
    let at = |location: &str| weight(&snapshot, &[("location", location)]);
    assert!(at("linked").is_err());

    fs::write(store.join("blob"), []).unwrap();
    symlink("../model/blob", snapshot.join("model.onnx")).unwrap();
    assert_eq!(at("linked").unwrap(), [1.0]);
    for location in ["elsewhere", "../model/data", store.join("data").to_str().unwrap()] {
        assert!(at(location).unwrap_err().to_string().contains("outside the model's folder"));
    }
}

#[test]
fn a_model_from_memory_has_no_folder() {
    assert!(refusal(&with_external(&[("location", "data")])).contains("loaded from its path"));
}

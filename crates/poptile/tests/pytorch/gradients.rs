//! Training the files of `python/tools/cases/gradients.py`.

use std::path::Path;

use poptile::{Model, Options, Result, Sgd, Training, safetensors};

use crate::case::{files_in, folder};

/// Whether one step gives eager PyTorch's parameters.
fn follows_pytorch(file: &Path) -> Result<bool> {
    let mut expected = safetensors::read(file.with_file_name("step.safetensors"))?;
    let (model, x) = (Model::load(file)?, expected.remove("x").unwrap());
    let options = Options::new().input_types([x.ty().clone()]);
    model.compile(&options).expect("inference needs no gradient");
    let training = Training::new(Sgd::new(1.0).weight_decay(0.25)).objective(0);
    let mut session = model.compile(&options.training(training))?.session()?;
    session.run(&[x.view()])?;
    Ok(expected.iter().all(|(name, theirs)| {
        let ours = session.weight(name).unwrap().to_f64_vec();
        ours.iter().zip(theirs.to_f64_vec()).all(|(ours, theirs)| (ours - theirs).abs() < 1e-5)
    }))
}

#[test]
fn a_gradient_is_pytorchs_or_is_refused() {
    let folders = folder().join("gradients").read_dir().unwrap();
    let files = folders.flat_map(|own| files_in(&own.unwrap().path(), &["pt", "pt2"]));
    let (files, mut faults): (Vec<_>, _) = (files.collect(), Vec::new());
    assert_eq!(files.len(), 35);
    for file in files {
        let is_refused = file.file_name().unwrap().to_string_lossy().contains("refused");
        match follows_pytorch(&file).map_err(|error| error.to_string()) {
            Ok(true) if !is_refused => {}
            Err(why) if is_refused && why.contains("the gradient passes") => {}
            other => faults.push(format!("{}: {other:?}", file.display())),
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

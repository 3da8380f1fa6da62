//! The programs of `python/tools/cases/guards.py`.

use poptile::{Model, Options, Result, Stage};

use crate::case::{files_in, folder};

#[test]
fn a_guard_holds_for_its_own_input_alone() -> Result<()> {
    let files = files_in(&folder().join("guards"), &["pt2"]);
    assert_eq!(files.len(), 14);
    for file in files {
        let guarded: usize = file.to_str().unwrap().rsplit('.').nth(1).unwrap().parse().unwrap();
        let model = Model::load(&file)?;
        for changed in 0..model.input_names().len() {
            let mut types = model.input_types().unwrap();
            types[changed].shape = vec![7];
            let refusal = model.stage(Stage::Ir, &Options::new().input_types(types)).err();
            let quotes_guard = refusal.as_ref().map(|error| error.to_string().contains("% 3"));
            let expected = (changed == guarded).then_some(true);
            assert_eq!(quotes_guard, expected, "{file:?}, input {changed}: {refusal:?}");
        }
    }
    Ok(())
}

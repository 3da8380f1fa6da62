//! Snapshots of every stage of the models in `python/tools/cases/stages.py`.
//!
//! The chip has eight tiles, so that the tile programs are short and still have exchanges. Each
//! program that is snapshot is also run, and compared with PyTorch.

use poptile::{Mode, Options, Stage, Target};

use crate::case::{self, Case};

fn check(name: &str, file: &str) {
    let case = Case::load(&case::folder().join(name).join(file)).unwrap();
    let executable =
        case.compile(Options::new().target(Target::from_toml("tiles = 8").unwrap())).unwrap();
    assert_eq!(case.faults(&case.run(&executable, Mode::Strict).unwrap()), Vec::<String>::new());
    insta::with_settings!({
        snapshot_path => format!("../../../../snapshots/models/{name}"),
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, {
        for &stage in Stage::ALL {
            insta::assert_snapshot!(stage.name(), executable.stage(stage));
        }
    });
}

macro_rules! models {
    ($($name:ident from $file:literal,)*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), $file);
        }
    )*};
}

models! {
    mlp from "model.pt2",
    conv_block from "model.pt",
    skip_block from "core.pt2",
    depthwise_pool from "model.pt2",
    attention_block from "model.pt2",
    tied_embedding from "model.pt2",
    write_through_view from "model.pt",
    running_total from "model.pt2",
    mixed_dtypes from "model.pt2",
    half_linear from "model.pt2",
    pad_and_concat from "model.pt",
    scalar_and_empty from "model.pt2",
}

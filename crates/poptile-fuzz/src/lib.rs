//! Fuzz targets, one for each parser. libFuzzer drives them, and so does a quick seeded test.
//!
//! An input is the part of a file that the parser reads. It is put back into a sound archive or
//! frame, so that no checksum stops it. What is accepted is then compiled and run, since a reader's
//! faults often show only there.

mod exercise;
mod mutate;
mod samples;

pub use exercise::exercise;
pub use mutate::mutate;
pub use samples::Samples;

/// A parser.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// TorchScript text.
    Script,
    /// The pickles of a `.pt` file.
    Pickle,
    /// The JSON of a `.pt2` file.
    Pt2,
    /// An ONNX file.
    Onnx,
    /// Stage text.
    Text,
    /// The description of a `.ptile` file.
    Ptile,
}

impl Target {
    /// All of them.
    pub const ALL: [Target; 6] =
        [Target::Script, Target::Pickle, Target::Pt2, Target::Onnx, Target::Text, Target::Ptile];

    /// The one whose name is this, in any case.
    pub fn named(name: &str) -> Option<Target> {
        Target::ALL.into_iter().find(|target| format!("{target:?}").eq_ignore_ascii_case(name))
    }
}

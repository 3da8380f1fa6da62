//! Valid files: where a target's first inputs come from, and what its inputs are put back into.

use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use poptile::{Model, Options, Stage};
use walkdir::WalkDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::Target;
use crate::exercise::small_chip;

/// Larger files make each input slow.
const MOST_BYTES: u64 = 400_000;

/// The size of a `.ptile` header, and of the data that every description is given.
const HEADER: usize = 32;
const DATA: usize = 1 << 16;

type Entries = Vec<(String, Vec<u8>)>;

/// The files for one target.
pub struct Samples {
    target: Target,
    files: Vec<Vec<u8>>,
    /// For a parser of entries: each archive, and the position of each such entry in them.
    archives: Vec<Entries>,
    places: Vec<(usize, usize)>,
}

impl Samples {
    /// Those of the repository, and those in `more` folders.
    pub fn new(target: Target, more: &[PathBuf]) -> Samples {
        let own = ["../../examples/models", "../poptile/tests/stored"];
        let own = own.map(|folder| Path::new(env!("CARGO_MANIFEST_DIR")).join(folder));
        let (kinds, entries): (&[&str], &[&str]) = match target {
            Target::Script => (&["pt"], &[".py"]),
            Target::Pickle => (&["pt"], &["pkl"]),
            Target::Pt2 => (&["pt2"], &[".json", ".pt"]),
            Target::Onnx => (&["onnx", "pt2"], &[]),
            Target::Text | Target::Ptile => (&["pt2", "ptile"], &[]),
        };
        let paths = own.iter().chain(more).flat_map(|x| WalkDir::new(x).sort_by_file_name());
        let paths = paths.flatten().filter(|file| {
            file.path().extension().is_some_and(|own| kinds.iter().any(|kind| own == *kind))
                && file.metadata().is_ok_and(|facts| facts.len() <= MOST_BYTES)
        });
        let files: Vec<_> = paths.flat_map(|file| std::fs::read(file.path())).collect();
        let archives: Vec<_> =
            files.iter().filter(|_| !entries.is_empty()).filter_map(|file| unpack(file)).collect();
        let mut places = Vec::new();
        for (archive, all) in archives.iter().enumerate() {
            let is_parsed = |&at: &usize| entries.iter().any(|end| all[at].0.ends_with(end));
            places.extend((0..all.len()).filter(is_parsed).map(|at| (archive, at)));
        }
        Samples { target, files, archives, places }
    }

    /// Valid inputs. One that is an entry starts with two bytes that say which.
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        if !self.places.is_empty() {
            let seed = |(number, &(archive, at)): (u16, &(usize, usize))| {
                [&number.to_le_bytes()[..], &self.archives[archive][at].1].concat()
            };
            return (0..).zip(&self.places).map(seed).collect();
        }
        self.files.iter().flat_map(|file| self.seeds_of(file).unwrap_or_default()).collect()
    }

    fn seeds_of(&self, file: &[u8]) -> poptile::Result<Vec<Vec<u8>>> {
        let (model, options) = (|| Model::from_bytes(file), Options::new());
        let description = |file: &[u8]| {
            let length = u64::from_le_bytes(file[24..HEADER].try_into().expect("it is 8 bytes"));
            file[HEADER..][..length as usize].to_vec()
        };
        Ok(match (self.target, file[0]) {
            (Target::Ptile, 0x89) => {
                vec![
                    description(&poptile::Executable::from_bytes(file)?.to_bytes()?),
                    description(file),
                ]
            }
            (Target::Ptile, _) => vec![description(&model()?.compile(&small_chip())?.to_bytes()?)],
            (Target::Text, 0x89) => {
                let saved = poptile::Executable::from_bytes(file)?;
                vec![saved.stage(Stage::Aten).into(), saved.stage(Stage::Ir).into()]
            }
            (Target::Text, _) => {
                let model = model()?;
                vec![
                    model.stage(Stage::Aten, &options)?.into(),
                    model.stage(Stage::Ir, &options)?.into(),
                ]
            }
            (_, b'P') => vec![model()?.export_onnx(&options)?],
            _ => vec![file.to_vec()],
        })
    }

    /// The file that an input stands for.
    pub fn file(&self, input: &[u8]) -> Vec<u8> {
        match input.split_first_chunk() {
            _ if self.target == Target::Ptile => framed(input),
            Some((&number, entry)) if !self.places.is_empty() => {
                let place = usize::from(u16::from_le_bytes(number)) % self.places.len();
                let (archive, replaced) = self.places[place];
                pack(self.archives[archive].iter().enumerate().map(|(at, (name, own))| {
                    (&**name, if at == replaced { entry } else { &own[..] })
                }))
            }
            _ => input.to_vec(),
        }
    }
}

fn unpack(file: &[u8]) -> Option<Entries> {
    let mut zip = ZipArchive::new(Cursor::new(file)).ok()?;
    let entry = |index| {
        let (mut file, mut bytes) = (zip.by_index(index).ok()?, Vec::new());
        file.read_to_end(&mut bytes).ok()?;
        Some((file.name().ok()?.into_owned(), bytes))
    };
    (0..ZipArchive::new(Cursor::new(file)).ok()?.len()).map(entry).collect()
}

fn pack<'a>(entries: impl Iterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for (name, bytes) in entries {
        zip.start_file(name, stored).expect("the names are those of an archive");
        zip.write_all(bytes).expect("it is in memory");
    }
    zip.finish().expect("it is in memory").into_inner()
}

/// A `.ptile` file with this description, as `docs/executables.md` lays it out. It has format 1
/// if its steps have that format's key.
fn framed(description: &[u8]) -> Vec<u8> {
    let lengths = [HEADER + description.len() + DATA, description.len()];
    let lengths = lengths.map(|length| (length as u64).to_le_bytes());
    let checked = [lengths.as_flattened(), description, &[0; DATA]].concat();
    let format = if description.windows(9).any(|key| key == b"\"action\":") { 1 } else { 2 };
    let numbers = [format, crc32fast::hash(&checked)].map(u32::to_le_bytes);
    [b"\x89PTILE\r\n", numbers.as_flattened(), &checked].concat()
}

//! The frame of a `.ptile` file and of an entry of the cache: a header, a description in JSON, and
//! the tensors that this refers to.

use std::collections::{BTreeMap, HashMap};

use poptile_graph::files::{Format, wrong_format};
use poptile_graph::{
    Buffer, Error, Result, SharedBytes, Tensor, TensorType, Weights, ensure, invalid, unsupported,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::VERSION;

pub(crate) const WANTED: &str = "a .ptile executable";

/// The magic, the version, the checksum of all that follows it, and two lengths.
const HEADER: usize = 32;
const CHECKED_FROM: usize = 16;

/// Each tensor starts at a multiple of this.
const ALIGNMENT: usize = 64;

/// Where tensors are in a file, by name.
pub(crate) type Table = BTreeMap<String, Placed>;

pub(crate) struct Placed {
    pub ty: TensorType,
    /// From the start of the data. A tensor that has none is all zeros.
    pub offset: Option<usize>,
}

/// The tensors of a file that is being written.
#[derive(Default)]
pub(crate) struct Writer<'a> {
    parts: Vec<&'a [u8]>,
    length: usize,
}

impl<'a> Writer<'a> {
    pub fn add(&mut self, tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>) -> Table {
        let mut place = |tensor: &'a Tensor| {
            let bytes = tensor.as_bytes();
            let has_bits = |chunk: &[u8]| chunk.iter().fold(0, |bits, byte| bits | byte) != 0;
            let offset = bytes.chunks(4096).any(has_bits).then(|| {
                let offset = self.length.next_multiple_of(ALIGNMENT);
                self.parts.extend([&[0; ALIGNMENT][..offset - self.length], bytes]);
                self.length = offset + bytes.len();
                offset
            });
            Placed { ty: tensor.ty().clone(), offset }
        };
        tensors.into_iter().map(|(name, tensor)| (name.clone(), place(tensor))).collect()
    }

    /// Gives `write` the parts of the file, in order.
    pub fn finish<T>(
        self,
        description: &impl Serialize,
        write: impl FnOnce(&[&[u8]]) -> Result<T>,
    ) -> Result<T> {
        let mut head = vec![0; HEADER];
        serde_json::to_writer(&mut head, description)
            .map_err(|error| Error::internal(format!("cannot describe the program: {error}")))?;
        head.resize(head.len().next_multiple_of(ALIGNMENT), b' ');
        let lengths = [head.len() + self.length, head.len() - HEADER].map(|x| x as u64);
        head[CHECKED_FROM..HEADER].copy_from_slice(lengths.map(u64::to_le_bytes).as_flattened());
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&head[CHECKED_FROM..]);
        self.parts.iter().for_each(|part| checksum.update(part));
        let numbers = [VERSION, checksum.finalize()].map(u32::to_le_bytes);
        head[..CHECKED_FROM]
            .copy_from_slice(&[Format::PTILE_MAGIC, numbers.as_flattened()].concat());
        write(&[&[&head[..]], &self.parts[..]].concat())
    }
}

/// A file whose checksum is right.
pub(crate) struct Reader {
    pub version: u32,
    json: SharedBytes,
    data: SharedBytes,
    /// One allocation for all tensors of zeros that have one size.
    zeros: HashMap<usize, SharedBytes>,
}

impl Reader {
    pub fn open(file: &SharedBytes) -> Result<Reader> {
        if Format::of(file) != Some(Format::Ptile) {
            return Err(wrong_format(file, WANTED));
        }
        let header: &[u8; HEADER] =
            file.first_chunk().ok_or_else(|| invalid!("the executable is truncated"))?;
        ensure!(
            header.starts_with(Format::PTILE_MAGIC),
            "the executable is corrupt, as if it had been copied as text"
        );
        let word = |at: usize| u32::from_le_bytes(header.as_chunks().0[at / 4]);
        let length = |at: usize| u64::from_le_bytes(header.as_chunks().0[at / 8]);
        let version = word(8);
        if !(1..=VERSION).contains(&version) {
            return Err(unsupported!(
                "the executable has format {version}, and this release reads formats up to \
                 {VERSION}; use a later one, or compile the model again"
            ));
        }
        let (declared, actual) = (length(16), file.len() as u64);
        ensure!(
            declared == actual,
            "the executable is {}: it has {actual} bytes, and should have {declared}",
            if actual < declared { "truncated" } else { "corrupt" }
        );
        ensure!(
            crc32fast::hash(&file[CHECKED_FROM..]) == word(12),
            "the executable is corrupt: its checksum does not match"
        );
        let split = usize::try_from(length(24)).ok().and_then(|length| {
            let json = file.slice(HEADER, length)?;
            Some((json, file.slice(HEADER + length, file.len() - HEADER - length)?))
        });
        let (json, data) = split.ok_or_else(|| invalid!("the description runs past the end"))?;
        Ok(Reader { version, json, data, zeros: HashMap::new() })
    }

    /// `T` must be a type of the file's format.
    pub fn description<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.json).map_err(|error| invalid!("{error}"))
    }

    /// They share the file's bytes.
    pub fn tensors(&mut self, table: Table) -> Result<Weights> {
        let mut tensor = |name: &str, Placed { ty, offset }| {
            let bytes = match (offset, self.zeros.get(&ty.bytes())) {
                (Some(offset), _) => self.data.slice(offset, ty.bytes()),
                (None, Some(zeros)) => Some(zeros.clone()),
                (None, None) => {
                    let zeros = SharedBytes::new(Buffer::zeroed(ty.bytes())?);
                    Some(self.zeros.entry(ty.bytes()).or_insert(zeros).clone())
                }
            };
            let bytes =
                bytes.ok_or_else(|| invalid!("`{name}` lies beyond the end of the file"))?;
            Tensor::from_shared(ty, bytes)
        };
        table.into_iter().map(|(name, entry)| tensor(&name, entry).map(|x| (name, x))).collect()
    }
}

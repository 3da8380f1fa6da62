//! What every reader of a user's file needs first: its text, or what was brought in its place.

use std::borrow::Cow;
use std::io::Read;

use crate::{Buffer, Error, Result, ensure, invalid};

/// The text of a file in UTF-8, or in the UTF-16 that Windows' shell redirects to, without its
/// byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty()).map(Cow::Owned)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(Cow::Borrowed),
    };
    text.ok_or_else(|| invalid!("the file is not text in UTF-8 or UTF-16"))
}

/// Refuses what a failed download or checkout leaves in place of a file.
pub fn refuse_placeholder(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.is_empty(), "the file is empty");
    let start = bytes[..bytes.len().min(256)].to_ascii_lowercase();
    let start = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "the file is a Git LFS pointer, not the data; fetch that with `git lfs pull`"
    );
    let tags: [&[u8]; 6] = [b"<!doctype html", b"<html", b"<head", b"<body", b"<!--", b"<?xml"];
    ensure!(
        !tags.iter().any(|tag| start.starts_with(tag)),
        "the file is a web page (HTML); download the file itself, not the page that shows it"
    );
    Ok(())
}

/// A format that its first bytes give away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the format of that name")]
pub enum Format {
    Ptile,
    Npy,
    Safetensors,
    Zip,
    Gzip,
    Pickle,
    Hdf5,
}

impl Format {
    /// How a `.ptile` file starts. A transfer as text would change the first byte or the last two.
    pub const PTILE_MAGIC: &[u8; 8] = b"\x89PTILE\r\n";

    /// The format of a file, if it is one of these.
    pub fn of(bytes: &[u8]) -> Option<Format> {
        Some(match bytes {
            [0x89, b'P', b'T', b'I', b'L', b'E', ..] => Format::Ptile,
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Format::Npy,
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Format::Safetensors,
            [b'P', b'K', ..] => Format::Zip,
            [0x1f, 0x8b, ..] => Format::Gzip,
            [0x80, 2..=5, ..] => Format::Pickle,
            [0x89, b'H', b'D', b'F', ..] => Format::Hdf5,
            _ => return None,
        })
    }

    fn description(self) -> &'static str {
        match self {
            Format::Ptile => "a compiled executable (.ptile)",
            Format::Npy => "a NumPy array (.npy)",
            Format::Safetensors => "tensors with no graph (.safetensors)",
            Format::Zip => "a zip archive, as .pt, .pt2 and .npz files are",
            Format::Gzip => "compressed with gzip",
            Format::Pickle => "a Python pickle, which Poptile does not run",
            Format::Hdf5 => "an HDF5 file",
        }
    }
}

/// The error for a file that is not what is `wanted`. It says what the file is, if that shows.
pub fn wrong_format(bytes: &[u8], wanted: &str) -> Error {
    match (refuse_placeholder(bytes), Format::of(bytes)) {
        (Err(error), _) => error,
        (_, Some(format)) => invalid!("this is not {wanted}; it is {}", format.description()),
        (_, None) => invalid!("this is not {wanted}"),
    }
}

/// No deflate stream grows by more than this factor.
const MAX_INFLATION: u64 = 1032;

/// An archive's entry that declares `size` bytes, and has at most `packed` in the file.
pub fn read_entry(entry: &mut impl Read, size: u64, packed: u64) -> Result<Buffer> {
    let length =
        usize::try_from(size).ok().filter(|_| size <= packed.saturating_mul(MAX_INFLATION));
    let length =
        length.ok_or_else(|| invalid!("it declares {size} bytes, more than the file can hold"))?;
    let mut buffer = Buffer::zeroed(length)?;
    // The checksum is compared on reaching the end.
    match entry.read_exact(&mut buffer).and_then(|()| entry.read(&mut [0])) {
        Ok(0) => Ok(buffer),
        Ok(_) => Err(invalid!("it is longer than it declares")),
        Err(error) => Err(invalid!("{error}")),
    }
}

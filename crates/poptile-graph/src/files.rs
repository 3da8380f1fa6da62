//! What every reader of a user's file needs first: its text, or what was brought in its place.

use std::borrow::Cow;
use std::io::Read;

use crate::{Buffer, Error, Result, ensure, invalid};

/// `bytes` in the encoding that a byte-order mark names, or else in UTF-8, and whether any were
/// malformed.
fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (text, is_malformed)
}

/// The text of a file in UTF-8, or in the UTF-16 that Windows' shell redirects to, without its
/// byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, is_malformed) = decode(bytes);
    ensure!(!is_malformed, "the file is not text in UTF-8 or UTF-16");
    Ok(text)
}

/// Whether a file that starts with `head` may be text. `head` may end within a character.
pub fn may_be_text(head: &[u8]) -> bool {
    !decode(head).0.contains('\0')
}

/// Refuses what a failed download or checkout leaves in place of a file.
pub fn refuse_placeholder(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.is_empty(), "the file is empty");
    let start = decode(&bytes[..bytes.len().min(256)]).0.to_ascii_lowercase();
    let start = start.trim_ascii_start();
    ensure!(
        !start.starts_with("version https://git-lfs"),
        "the file is a Git LFS pointer, not the data; fetch that with `git lfs pull`"
    );
    let tags = ["<!doctype html", "<html", "<head", "<body", "<!--", "<?xml"];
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_names_the_encoding_and_malformed_bytes_are_refused() {
        for bytes in
            [&b"\xc3\xb6"[..], b"\xef\xbb\xbf\xc3\xb6", b"\xff\xfe\xf6\0", b"\xfe\xff\0\xf6"]
        {
            assert_eq!(decode_text(bytes).unwrap(), "ö");
            assert!(may_be_text(&bytes[..bytes.len() - 1]));
        }
        // Latin-1, half a code unit, and a lone surrogate.
        for bytes in [&b"\xf6"[..], b"\xff\xfea\0b", b"\xff\xfe\0\xd8a\0"] {
            assert!(decode_text(bytes).unwrap_err().to_string().contains("not text"));
        }
        assert!(!may_be_text(b"a\0b\0"));
        assert_eq!(crate::text::header("\u{feff}ir {").as_deref(), Some("ir"));
    }
}

//! Changes that mostly keep a file's syntax, and so reach what lies behind its parser.

use std::ops::Range;

use fastrand::Rng;

const NUMBERS: [&str; 16] = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "-1",
    "-2",
    "64",
    "65537",
    "2147483647",
    "4294967296",
    "1099511627776",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
    "1e308",
];

/// Changes `data` in one place.
pub fn mutate(data: &mut Vec<u8>, rng: &mut Rng) {
    if data.is_empty() {
        return data.push(rng.u8(..));
    }
    let at = rng.usize(..data.len());
    let is_word = |byte: u8| byte.is_ascii_alphabetic() || byte == b'_';
    let is_text = data.iter().skip(2).take(64).all(|&byte| byte >= b'\t' && byte.is_ascii());
    let (place, new): (_, Vec<u8>) = match rng.u8(if is_text { 0..12 } else { 9..15 }) {
        0..=4 => {
            let number = run(data, at, |byte| byte.is_ascii_digit());
            (number, NUMBERS[rng.usize(..NUMBERS.len())].into())
        }
        5 | 6 => (run(data, at, is_word), data[run(data, rng.usize(..data.len()), is_word)].into()),
        7 => (item(data, at), Vec::new()),
        8 => (item(data, at), data[item(data, at)].repeat(2)),
        9 => (item(data, at), data[item(data, rng.usize(..data.len()))].into()),
        10 => (at..data.len().min(at + rng.usize(1..8)), Vec::new()),
        11 | 12 => (at..at + 1, vec![rng.u8(..)]),
        _ => (at..at + 1, vec![[0, 1, 2, 3, 0x7f, 0xff][rng.usize(..6)]]),
    };
    data.splice(place, new);
}

/// The next run of such bytes.
fn run(data: &[u8], from: usize, belongs: impl Fn(u8) -> bool) -> Range<usize> {
    let inside = (from..data.len()).find(|&at| belongs(data[at])).unwrap_or(from);
    let start = (0..inside).rev().take_while(|&at| belongs(data[at])).last().unwrap_or(inside);
    start..(inside..data.len()).find(|&at| !belongs(data[at])).unwrap_or(data.len())
}

/// The next line or item of a list, with the separator before it and all that it brackets.
fn item(data: &[u8], from: usize) -> Range<usize> {
    let start = (from..data.len()).find(|&at| b",\n".contains(&data[at])).unwrap_or(from);
    let mut depth = 0;
    let ends = |&at: &usize| {
        depth += i32::from(b"([{".contains(&data[at])) - i32::from(b")]}".contains(&data[at]));
        depth < 0 || (depth == 0 && data[at] == data[start])
    };
    start..(start + 1..data.len()).find(ends).unwrap_or(data.len())
}

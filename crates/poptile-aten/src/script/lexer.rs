//! TorchScript text to tokens.

use poptile_graph::{Result, Scalar, invalid};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Token<'a> {
    Name(&'a str),
    Number(Scalar),
    String(String),
    Punctuation(char),
}

/// A logical line: it goes on while a bracket is open.
pub(crate) struct Line<'a> {
    pub indent: usize,
    /// Each with its byte offset in the file. There is at least one.
    pub tokens: Vec<(usize, Token<'a>)>,
}

/// The lines of `text` that are not blank.
pub(crate) fn lines(text: &str) -> Result<Vec<Line<'_>>> {
    let mut lines: Vec<Line> = Vec::new();
    let (mut at, mut open_brackets, mut line_start) = (0, 0usize, Some(0));
    while let Some(first) = text[at..].chars().next() {
        let rest = &text[at..];
        if first.is_whitespace() {
            at += first.len_utf8();
            if first == '\n' && open_brackets == 0 {
                line_start = Some(at);
            }
            continue;
        }
        let starts_number = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        let (length, token) = match first {
            '"' | '\'' => string(rest)?,
            _ if starts_number(rest.strip_prefix('-').unwrap_or(rest)) => number(rest)?,
            _ if is_name_char(first) => {
                let length = rest.find(|c| !is_name_char(c)).unwrap_or(rest.len());
                (length, Token::Name(&rest[..length]))
            }
            _ => (first.len_utf8(), Token::Punctuation(first)),
        };
        match first {
            '(' | '[' | '{' => open_brackets += 1,
            ')' | ']' | '}' => open_brackets = open_brackets.saturating_sub(1),
            _ => {}
        }
        match (line_start.take(), lines.last_mut()) {
            (None, Some(line)) => line.tokens.push((at, token)),
            (start, _) => {
                lines.push(Line { indent: at - start.unwrap_or(0), tokens: vec![(at, token)] });
            }
        }
        at += length;
    }
    Ok(lines)
}

fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn number(text: &str) -> Result<(usize, Token<'static>)> {
    let bytes = text.as_bytes();
    let continues = |&at: &usize| match bytes[at] {
        b'+' | b'-' => bytes[at - 1] == b'e',
        byte => byte.is_ascii_alphanumeric() || byte == b'.',
    };
    let word = &text[..1 + (1..bytes.len()).take_while(continues).count()];
    let value = match word.contains(['.', 'e']) {
        true => word.parse().ok().map(Scalar::Float),
        false => word.parse().ok().map(Scalar::Int),
    };
    let value = value.ok_or_else(|| invalid!("`{word}` is not a real number that fits 64 bits"))?;
    Ok((word.len(), Token::Number(value)))
}

/// A string literal. Bytes outside ASCII are written as octal escapes.
fn string(text: &str) -> Result<(usize, Token<'static>)> {
    let unclosed = || invalid!("a string is not closed");
    let bytes = text.as_bytes();
    let (mut value, mut at) = (Vec::new(), 1);
    loop {
        let byte = *bytes.get(at).ok_or_else(unclosed)?;
        at += 1;
        if byte == bytes[0] {
            return Ok((at, Token::String(String::from_utf8_lossy(&value).into())));
        } else if byte != b'\\' {
            value.push(byte);
        } else if let Some(Ok(code)) = text.get(at..at + 3).map(|d| u8::from_str_radix(d, 8)) {
            value.push(code);
            at += 3;
        } else {
            value.push(match *bytes.get(at).ok_or_else(unclosed)? {
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                other => other,
            });
            at += 1;
        }
    }
}

//! Text to tokens.

use std::fmt;

use super::names::{Name, Quoted, is_word_char};
use crate::{Result, invalid};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token {
    /// A keyword, an op, a label or a number.
    Word(String),
    String(String),
    /// `%name`
    Value(String),
    /// `@name`
    Scope(String),
    Punctuation(char),
    End,
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Token::Word(word) => write!(f, "`{word}`"),
            Token::String(text) => Quoted(text).fmt(f),
            Token::Value(name) => write!(f, "`%{}`", Name(name)),
            Token::Scope(name) => write!(f, "`@{}`", Name(name)),
            Token::Punctuation(c) => write!(f, "`{c}`"),
            Token::End => f.write_str("the end of the text"),
        }
    }
}

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    rest: &'a str,
    /// The line of the last token, from 1.
    pub line: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        Lexer { rest: text, line: 1 }
    }

    pub fn next(&mut self) -> Result<Token> {
        loop {
            self.line += self.take_while(char::is_whitespace).matches('\n').count();
            if !self.rest.starts_with("//") {
                break;
            }
            self.take_while(|c| c != '\n');
        }
        let Some(first) = self.rest.chars().next() else { return Ok(Token::End) };
        if is_word_char(first) || first == '-' {
            let word = self.take_while(|c| is_word_char(c) || c == '-' || c == '+');
            return Ok(Token::Word(word.to_owned()));
        }
        self.rest = &self.rest[first.len_utf8()..];
        match first {
            '"' => self.string().map(Token::String),
            '%' => self.name().map(Token::Value),
            '@' => self.name().map(Token::Scope),
            '(' | ')' | '[' | ']' | '{' | '}' | ',' | ':' | '=' => Ok(Token::Punctuation(first)),
            _ => Err(invalid!("unexpected character {first:?}")),
        }
    }

    fn take_while(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        let end = self.rest.find(|c| !accept(c)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(end);
        self.rest = rest;
        taken
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn name(&mut self) -> Result<String> {
        if self.eat("\"") {
            return self.string();
        }
        match self.take_while(is_word_char) {
            "" => Err(invalid!("a name must follow `%` and `@`")),
            name => Ok(name.to_owned()),
        }
    }

    /// The rest of a string whose opening quote has been read.
    fn string(&mut self) -> Result<String> {
        let mut text = String::new();
        loop {
            text += self.take_while(|c| !matches!(c, '"' | '\\' | '\n'));
            if self.eat("\"") {
                return Ok(text);
            } else if self.eat("\\\"") {
                text.push('"');
            } else if self.eat("\\\\") {
                text.push('\\');
            } else if self.eat("\\u{") {
                let code = u32::from_str_radix(self.take_while(|c| c.is_ascii_hexdigit()), 16);
                let c = code.ok().and_then(char::from_u32).filter(|_| self.eat("}"));
                text.push(c.ok_or_else(|| invalid!("a string has a broken \\u{{...}} escape"))?);
            } else {
                return Err(invalid!("a string is not closed, or has an unknown escape"));
            }
        }
    }
}

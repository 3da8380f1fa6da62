//! Text to graph.

use std::collections::{BTreeSet, HashMap};

use super::join;
use super::lexer::{Lexer, Token};
use super::print::keyword;
use crate::files::decode_text;
use crate::{
    Argument, Arguments, Attribute, DType, Error, Graph, InputKind, Location, Operation, Result,
    Scalar, Tensor, TensorType, ValueId, ensure, invalid, suggestion,
};

/// How deep regions and lists may nest, so that no text overflows the stack.
const MAX_DEPTH: usize = 64;

/// An op type whose text reads back.
pub trait ParseOperation: Operation {
    /// The op that prints as `name` with these arguments.
    fn parse(name: &str, arguments: Arguments) -> Result<Self>;
}

/// The word before the first brace, if `text` starts as a graph does.
pub fn header(text: &str) -> Option<String> {
    let text = decode_text(text.as_bytes()).ok()?;
    let mut lexer = Lexer::new(&text);
    match (lexer.next().ok()?, lexer.next().ok()?) {
        (Token::Word(header), Token::Punctuation('{')) => Some(header),
        _ => None,
    }
}

/// Reads and verifies the one graph in `text`, whatever its header. A byte-order mark may lead.
pub fn parse<O: ParseOperation>(text: &str) -> Result<Graph<O>> {
    let text = decode_text(text.as_bytes())?;
    let mut parser = Parser { lexer: Lexer::new(&text), depth: 0 };
    let graph = parser.file().map_err(|e| e.context(format!("line {}", parser.lexer.line)))?;
    graph.verify()?;
    Ok(graph)
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    depth: usize,
}

/// The values that a block has defined so far.
#[derive(Default)]
struct Values(HashMap<String, ValueId>);

impl Values {
    fn define(&mut self, name: String, value: ValueId) -> Result<()> {
        ensure!(!self.0.contains_key(&name), "`%{name}` is defined twice");
        self.0.insert(name, value);
        Ok(())
    }

    fn get(&self, name: &str) -> Result<ValueId> {
        self.0.get(name).copied().ok_or_else(|| {
            let names: BTreeSet<_> = self.0.keys().collect();
            invalid!("`%{name}` is not defined{}", suggestion(name, names))
        })
    }
}

impl Parser<'_> {
    fn file<O: ParseOperation>(&mut self) -> Result<Graph<O>> {
        self.word("the name of a stage")?;
        let graph = self.nested(Self::block)?;
        match self.lexer.next()? {
            Token::End => Ok(graph),
            other => Err(expected("nothing after the graph", &other)),
        }
    }

    fn block<O: ParseOperation>(&mut self) -> Result<Graph<O>> {
        use InputKind::{Buffer, Data, Parameter, Prepared};
        self.expect('{')?;
        let (mut graph, mut values) = (Graph::default(), Values::default());
        while !self.eat_word("return") {
            match [Data, Parameter, Buffer, Prepared].iter().find(|k| self.eat_word(keyword(**k))) {
                Some(&kind) => {
                    let name = self.value()?;
                    self.expect(':')?;
                    let value = graph.add_input(&name, kind, self.ty()?)?;
                    values.define(name, value)?;
                }
                None => self.node(&mut graph, &mut values)?,
            }
        }
        for (name, value) in self.list('}', |this| Ok((this.label(), this.value()?)))? {
            graph.add_output(name, values.get(&value)?);
        }
        Ok(graph)
    }

    fn node<O: ParseOperation>(&mut self, graph: &mut Graph<O>, values: &mut Values) -> Result<()> {
        let names = match self.peek() {
            Token::Value(_) => self.list('=', Self::value)?,
            _ => Vec::new(),
        };
        let name = self.word("an op or `return`")?;
        self.expect('(')?;
        let mut operands = Vec::new();
        let arguments = self.list(')', |this| {
            Ok(Argument { name: this.label(), value: this.attribute(&mut operands)? })
        })?;
        let operands: Vec<_> = operands.iter().map(|o| values.get(o)).collect::<Result<_>>()?;
        let mut declared = Vec::new();
        while self.eat(if declared.is_empty() { ':' } else { ',' }) {
            declared.push(self.ty()?);
        }
        let location = self.location()?;
        let op = O::parse(&name, Arguments::new(arguments))
            .map_err(|e| e.at(&location.within(&name)))?;
        let mut regions = Vec::new();
        while self.peek() == Token::Punctuation('{') {
            regions.push(self.nested(Self::block)?);
        }

        let results = graph.add_node(op, &operands, regions, location)?.to_vec();
        let (given, count) = (names.len(), results.len());
        ensure!(given == count, "{name} has {count} results here, but {given} are named");
        let inferred = graph.types(&results);
        ensure!(
            declared.is_empty() || declared.iter().eq(inferred.iter().copied()),
            "{name} gives {}, but the text says {}",
            join(&inferred, ", "),
            join(&declared, ", ")
        );
        names.into_iter().zip(results).try_for_each(|(name, value)| values.define(name, value))
    }

    fn location(&mut self) -> Result<Location> {
        let mut scope = String::new();
        if let Token::Scope(name) = self.peek() {
            self.lexer.next()?;
            scope = name;
        }
        let mut attributes = Vec::new();
        if self.eat_word("with") {
            self.expect('[')?;
            attributes = self.list(']', |this| {
                let key = this.label().ok_or_else(|| invalid!("an attribute needs `key=`"))?;
                Ok((key, this.word("an attribute's value")?))
            })?;
        }
        let source = if self.eat_word("at") { self.word("a source line")? } else { String::new() };
        Ok(Location::new(&scope, &source).with_attributes(attributes))
    }

    fn attribute(&mut self, operands: &mut Vec<String>) -> Result<Attribute> {
        match self.lexer.next()? {
            Token::Value(name) => {
                operands.push(name);
                Ok(Attribute::Operand(operands.len() - 1))
            }
            Token::String(text) => Ok(Attribute::String(text)),
            Token::Punctuation('[') => {
                let items = self.nested(|this| this.list(']', |this| this.attribute(operands)))?;
                Ok(Attribute::List(items))
            }
            Token::Word(word) if word == "none" => Ok(Attribute::None),
            Token::Word(word) => match word.parse::<DType>() {
                Ok(dtype) if self.peek() == Token::Punctuation('[') => self.tensor(dtype),
                Ok(dtype) => Ok(Attribute::DType(dtype)),
                Err(_) => scalar(&word).map(Attribute::Scalar),
            },
            other => Err(expected("an argument", &other)),
        }
    }

    /// A tensor literal, or its type alone.
    fn tensor(&mut self, dtype: DType) -> Result<Attribute> {
        let ty = TensorType::new(dtype, self.shape()?);
        if !self.eat('{') {
            return Ok(Attribute::Type(ty));
        }
        let values = self.list('}', |this| scalar(&this.word("a number")?))?;
        // A complex number is written as its two parts.
        let parts = ty.bytes() / ty.dtype.part().size();
        ensure!(values.len() == parts, "{} values do not make a {ty}", values.len());
        Tensor::from_scalars(ty, &values).map(Attribute::Tensor)
    }

    fn ty(&mut self) -> Result<TensorType> {
        Ok(TensorType::new(self.word("a dtype")?.parse()?, self.shape()?))
    }

    fn shape(&mut self) -> Result<Vec<usize>> {
        self.expect('[')?;
        self.list(']', |this| {
            let word = this.word("a size")?;
            word.parse().map_err(|_| invalid!("`{word}` is not a size"))
        })
    }

    /// Takes `name=` if that comes next.
    fn label(&mut self) -> Option<String> {
        let mut ahead = self.lexer.clone();
        let (Token::Word(name) | Token::String(name)) = ahead.next().ok()? else { return None };
        (ahead.next().ok()? == Token::Punctuation('=')).then(|| {
            self.lexer = ahead;
            name
        })
    }

    /// Items separated by commas, up to and including `close`.
    fn list<T>(
        &mut self,
        close: char,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }

    fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(Error::limit(format!("the text nests more than {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        let result = inner(self);
        self.depth -= 1;
        result
    }

    fn value(&mut self) -> Result<String> {
        match self.lexer.next()? {
            Token::Value(name) => Ok(name),
            other => Err(expected("a value such as `%x`", &other)),
        }
    }

    fn word(&mut self, what: &str) -> Result<String> {
        match self.lexer.next()? {
            Token::Word(word) | Token::String(word) => Ok(word),
            other => Err(expected(what, &other)),
        }
    }

    /// The next token. A lexical error shows as the end, and is reported once it is read.
    fn peek(&self) -> Token {
        self.lexer.clone().next().unwrap_or(Token::End)
    }

    fn eat(&mut self, punctuation: char) -> bool {
        self.peek() == Token::Punctuation(punctuation) && self.lexer.next().is_ok()
    }

    fn eat_word(&mut self, word: &str) -> bool {
        matches!(self.peek(), Token::Word(next) if next == word) && self.lexer.next().is_ok()
    }

    fn expect(&mut self, punctuation: char) -> Result<()> {
        match self.lexer.next()? {
            Token::Punctuation(c) if c == punctuation => Ok(()),
            other => Err(expected(&format!("`{punctuation}`"), &other)),
        }
    }
}

fn expected(what: &str, found: &Token) -> Error {
    invalid!("expected {what}, found {found}")
}

fn scalar(word: &str) -> Result<Scalar> {
    let is_integer = word.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    let number = match word {
        "true" | "false" => Some(Scalar::Bool(word == "true")),
        _ if is_integer => word.parse().ok().map(Scalar::Int),
        _ => word.parse().ok().map(Scalar::Float),
    };
    number.ok_or_else(|| invalid!("`{word}` is not a number that fits 64 bits, or a dtype"))
}

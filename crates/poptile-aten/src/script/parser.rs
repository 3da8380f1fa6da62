//! The straight-line subset of TorchScript, which is all that the tracer writes.

use std::collections::HashMap;

use poptile_graph::{Error, Result, Scalar, invalid, unsupported};

use super::lexer::{Line, Token, lines};

/// How deep expressions may nest, so that no text overflows the stack.
const MAX_DEPTH: usize = 64;

/// A class or a function at the top level of a file.
pub(super) enum Definition {
    Class(Class),
    Function(Function),
}

#[derive(Default)]
pub(super) struct Class {
    /// The attributes that are parameters.
    pub parameters: Vec<String>,
    /// The fields in order, if this is a named tuple.
    pub tuple_fields: Option<Vec<String>>,
    pub methods: HashMap<String, Function>,
}

pub(super) struct Function {
    pub parameters: Vec<Parameter>,
    pub body: Vec<Statement>,
}

pub(super) struct Parameter {
    pub name: String,
    pub is_tensor: bool,
}

pub(super) enum Statement {
    Assign(String, Expression),
    Unpack(Vec<String>, Expression),
    Evaluate(Expression),
    Return(Expression),
}

pub(super) enum Expression {
    None,
    Number(Scalar),
    String(String),
    Name(String),
    /// A tuple or a list.
    Sequence(Vec<Expression>),
    Dict(Vec<(Expression, Expression)>),
    Attribute(Box<Expression>, String),
    Subscript(Box<Expression>, Box<Expression>),
    Call {
        callee: Box<Expression>,
        arguments: Vec<(Option<String>, Expression)>,
        /// Of the opening parenthesis in the file, by which debug information knows the call.
        offset: usize,
    },
}

/// The definitions of one file, by name.
pub(super) fn parse(text: &str) -> Result<Vec<(String, Definition)>> {
    let lines = lines(text)?;
    let mut definitions = Vec::new();
    for (head, body) in blocks(&lines) {
        let mut parser = Parser::new(head);
        if parser.eat_name("class") {
            let name = parser.name()?;
            let is_tuple = parser.eat('(') && parser.eat_name("NamedTuple");
            let class = class(body, is_tuple).map_err(|error| error.context(&name))?;
            definitions.push((name, Definition::Class(class)));
        } else if parser.eat_name("def") {
            let (name, function) = function(parser, body)?;
            definitions.push((name, Definition::Function(function)));
        }
    }
    Ok(definitions)
}

/// Each line that is not indented under another, with those that are indented under it.
fn blocks<'a>(mut lines: &'a [Line<'a>]) -> impl Iterator<Item = (&'a Line<'a>, &'a [Line<'a>])> {
    std::iter::from_fn(move || {
        let head = lines.split_off_first()?;
        let length = lines.iter().take_while(|line| line.indent > head.indent).count();
        Some((head, lines.split_off(..length)?))
    })
}

fn class(lines: &[Line], is_tuple: bool) -> Result<Class> {
    let mut class = Class { tuple_fields: is_tuple.then(Vec::new), ..Class::default() };
    for (head, body) in blocks(lines) {
        let mut parser = Parser::new(head);
        if parser.eat_name("def") {
            let (name, function) = function(parser, body)?;
            class.methods.insert(name, function);
        } else if parser.eat_name("__parameters__") {
            for (_, token) in parser.tokens {
                if let Token::String(name) = token {
                    class.parameters.push(name.clone());
                }
            }
        } else if let Some(fields) = &mut class.tuple_fields {
            fields.push(parser.name()?);
        }
    }
    Ok(class)
}

/// A function whose `def` has been read.
fn function(mut parser: Parser, body: &[Line]) -> Result<(String, Function)> {
    let name = parser.name()?;
    parser.expect('(')?;
    let parameters = parser.list(')', |parser| {
        let name = parser.name()?;
        let is_tensor = parser.eat(':') && parser.peek() == Some(&Token::Name("Tensor"));
        parser.skip_type();
        Ok(Parameter { name, is_tensor })
    })?;
    let body = body.iter().map(|line| Parser::new(line).statement()).collect::<Result<_>>();
    let body = body.map_err(|error| error.context(&name))?;
    Ok((name, Function { parameters, body }))
}

struct Parser<'a> {
    tokens: &'a [(usize, Token<'a>)],
    depth: usize,
}

impl<'a> Parser<'a> {
    fn new(line: &'a Line<'a>) -> Self {
        Parser { tokens: &line.tokens, depth: 0 }
    }

    fn statement(mut self) -> Result<Statement> {
        let next = |index: usize| self.tokens.get(index).map(|(_, token)| token);
        let statement = match (next(0), next(1)) {
            (Some(Token::Name(keyword @ ("if" | "for" | "while" | "with"))), _) => {
                return Err(unsupported!(
                    "the file is a scripted module (torch.jit.script) with control flow \
                     (`{keyword}`), which cannot be compiled; {}",
                    crate::archive::HOW_TO_EXPORT
                ));
            }
            (Some(Token::Name("return")), _) => {
                self.next();
                Statement::Return(self.expression()?)
            }
            (_, Some(Token::Punctuation(':' | '='))) => {
                let name = self.name()?;
                while !self.eat('=') {
                    self.next().ok_or_else(|| self.unexpected())?;
                }
                Statement::Assign(name, self.expression()?)
            }
            (_, Some(Token::Punctuation(','))) => {
                Statement::Unpack(self.list('=', Self::name)?, self.expression()?)
            }
            _ => Statement::Evaluate(self.expression()?),
        };
        if self.tokens.is_empty() { Ok(statement) } else { Err(self.unexpected()) }
    }

    fn expression(&mut self) -> Result<Expression> {
        let outer_depth = self.depth;
        self.deepen()?;
        let mut expression = self.atom()?;
        while let Some(&(offset, Token::Punctuation(c @ ('.' | '[' | '(')))) = self.tokens.first() {
            self.next();
            self.deepen()?;
            let inner = Box::new(expression);
            expression = match c {
                '.' => Expression::Attribute(inner, self.name()?),
                '[' => {
                    let index = self.expression()?;
                    self.expect(']')?;
                    Expression::Subscript(inner, Box::new(index))
                }
                _ => {
                    let arguments = self.list(')', Self::argument)?;
                    Expression::Call { callee: inner, arguments, offset }
                }
            };
        }
        self.depth = outer_depth;
        Ok(expression)
    }

    fn atom(&mut self) -> Result<Expression> {
        let unexpected = Parser { ..*self };
        Ok(match self.next().ok_or_else(|| unexpected.unexpected())? {
            Token::Number(value) => Expression::Number(*value),
            Token::String(text) => Expression::String(text.clone()),
            Token::Name("None") => Expression::None,
            Token::Name(word @ ("True" | "False")) => Expression::Number((*word == "True").into()),
            // Both only tell the type of their second argument.
            Token::Name("annotate" | "unchecked_cast") if self.eat('(') => {
                self.skip_type();
                self.expect(',')?;
                let value = self.expression()?;
                self.expect(')')?;
                value
            }
            Token::Name(name) => Expression::Name((*name).to_owned()),
            Token::Punctuation('-') if self.eat_name("inf") => {
                Expression::Number(f64::NEG_INFINITY.into())
            }
            Token::Punctuation('-') if self.eat_name("nan") => Expression::Number(f64::NAN.into()),
            Token::Punctuation('[') => Expression::Sequence(self.list(']', Self::expression)?),
            Token::Punctuation('{') => Expression::Dict(self.list('}', |this| {
                let key = this.expression()?;
                this.expect(':')?;
                Ok((key, this.expression()?))
            })?),
            Token::Punctuation('(') if self.eat(')') => Expression::Sequence(Vec::new()),
            Token::Punctuation('(') => {
                let first = self.expression()?;
                if self.eat(')') {
                    return Ok(first);
                }
                self.expect(',')?;
                let mut items = self.list(')', Self::expression)?;
                items.insert(0, first);
                Expression::Sequence(items)
            }
            Token::Punctuation(_) => return Err(unexpected.unexpected()),
        })
    }

    fn argument(&mut self) -> Result<(Option<String>, Expression)> {
        if let [(_, Token::Name(name)), (_, Token::Punctuation('=')), rest @ ..] = self.tokens {
            self.tokens = rest;
            return Ok((Some((*name).to_owned()), self.expression()?));
        }
        Ok((None, self.expression()?))
    }

    /// Skips to the `,` or `)` that ends a type, with its default value if it has one.
    fn skip_type(&mut self) {
        let mut open = 0usize;
        while let Some(token) = self.peek() {
            match token {
                Token::Punctuation(',' | ')') if open == 0 => return,
                Token::Punctuation('(' | '[') => open += 1,
                Token::Punctuation(')' | ']') => open = open.saturating_sub(1),
                _ => {}
            }
            self.next();
        }
    }

    /// Items separated by commas, up to and including `close`.
    fn list<T>(&mut self, close: char, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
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

    fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Error::limit(format!("an expression nests more than {MAX_DEPTH} deep")));
        }
        Ok(())
    }

    fn name(&mut self) -> Result<String> {
        let Some(Token::Name(name)) = self.peek() else { return Err(self.unexpected()) };
        self.next();
        Ok((*name).to_owned())
    }

    fn peek(&self) -> Option<&'a Token<'a>> {
        self.tokens.first().map(|(_, token)| token)
    }

    fn next(&mut self) -> Option<&'a Token<'a>> {
        self.tokens.split_off_first().map(|(_, token)| token)
    }

    fn eat(&mut self, punctuation: char) -> bool {
        self.peek() == Some(&Token::Punctuation(punctuation)) && self.next().is_some()
    }

    fn eat_name(&mut self, name: &str) -> bool {
        matches!(self.peek(), Some(Token::Name(next)) if *next == name) && self.next().is_some()
    }

    fn expect(&mut self, punctuation: char) -> Result<()> {
        if self.eat(punctuation) { Ok(()) } else { Err(self.unexpected()) }
    }

    fn unexpected(&self) -> Error {
        match self.tokens.first() {
            Some((offset, _)) => invalid!(
                "the code at byte {offset} is not what torch.jit.trace writes, so the file is \
                 scripted or damaged; {}",
                crate::archive::HOW_TO_EXPORT
            ),
            None => invalid!("a line of code ends too soon"),
        }
    }
}

//! TorchScript tokens to syntax.

use poptile_graph::{Error, Result, ensure, invalid};

use super::lexer::{Line, Token, lines};
use super::syntax::{Class, Definition, Expression, Function, Parameter, Statement, Suite};

/// How deep expressions may nest, and statements, so that no text overflows the stack. Each `elif`
/// and each early return is a level.
const MAX_DEPTH: usize = 64;
const MAX_INDENTS: usize = 128;

/// The definitions of one file, by name.
pub(super) fn parse(text: &str) -> Result<Vec<(String, Definition)>> {
    let lines = lines(text)?;
    let mut definitions = Vec::new();
    for (head, body) in blocks(&lines) {
        let mut parser = Parser::new(head);
        if parser.eat_name("class") {
            let name = parser.name()?;
            let base = if parser.eat('(') { parser.name()? } else { String::new() };
            let class = class(base, body).map_err(|error| error.context(&name))?;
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

fn class(base: String, lines: &[Line]) -> Result<Class> {
    let mut class = Class { base, ..Class::default() };
    for (head, body) in blocks(lines) {
        let mut parser = Parser::new(head);
        let name = parser.name()?;
        if name == "def" {
            let (name, function) = function(parser, body)?;
            class.methods.insert(name, function);
        } else if parser.eat('=') {
            class.constants.push((name, parser.expression()?));
        } else if parser.eat(':') {
            class.fields.push((name, parser.expression()?));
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
        let ty = parser.after(':')?.unwrap_or_else(|| Expression::Name("Tensor".to_owned()));
        Ok(Parameter { name, ty, default: parser.after('=')? })
    })?;
    let body = match suite(body, 0).map_err(|error| error.context(&name)) {
        Err(error @ Error::Limit(_)) => return Err(error),
        body => body.map_err(|error| error.to_string()),
    };
    Ok((name, Function { parameters, body }))
}

fn suite(lines: &[Line], depth: usize) -> Result<Suite> {
    if depth > MAX_INDENTS {
        return Err(Error::limit(format!("statements nest more than {MAX_INDENTS} deep")));
    }
    let (mut this, mut blocks) = (Suite::default(), blocks(lines).peekable());
    while let Some((head, body)) = blocks.next() {
        let mut parser = Parser::new(head);
        let mut inner = |lines| {
            let inner = suite(lines, depth + 1)?;
            this.assigned.extend(inner.assigned.iter().cloned());
            Ok::<_, Error>(inner)
        };
        let statement = if parser.eat_name("if") {
            let otherwise = blocks.next_if(|(head, _)| head.tokens[0].1 == Token::Name("else"));
            let sides = [inner(body)?, inner(otherwise.map_or(&[], |(_, lines)| lines))?];
            Statement::If(parser.expression()?, sides)
        } else if parser.eat_name("for") {
            let name = parser.name()?;
            ensure!(parser.eat_name("in") && parser.eat_name("range"), "a loop has no range");
            Statement::For(name, parser.expression()?, inner(body)?)
        } else if parser.eat_name("while") {
            Statement::While(parser.expression()?, inner(body)?)
        } else if parser.eat_name("with") {
            let manager = parser.expression()?;
            let name = parser.eat_name("as").then(|| parser.name()).transpose()?;
            Statement::With(manager, name, inner(body)?)
        } else if parser.eat_name("pass") {
            continue;
        } else if depth == 0 && parser.eat_name("return") {
            Statement::Return(parser.expression()?)
        } else {
            ensure!(
                !parser.eat_name("def"),
                "torch.jit.fork is not supported; call the function directly"
            );
            parser.simple_statement()?
        };
        if !body.is_empty() {
            parser.expect(':')?;
        }
        if !parser.tokens.is_empty() {
            return Err(parser.unexpected());
        }
        match &statement {
            Statement::Assign(Expression::Name(name), _) | Statement::With(_, Some(name), _) => {
                this.assigned.insert(name.clone());
            }
            Statement::Unpack(names, _) => this.assigned.extend(names.iter().cloned()),
            _ => {}
        }
        this.statements.push((head.tokens[0].0, statement));
    }
    Ok(this)
}

struct Parser<'a> {
    tokens: &'a [(usize, Token<'a>)],
    depth: usize,
}

impl<'a> Parser<'a> {
    fn new(line: &'a Line<'a>) -> Self {
        Parser { tokens: &line.tokens, depth: 0 }
    }

    fn simple_statement(&mut self) -> Result<Statement> {
        if let [_, (_, Token::Punctuation(',')), ..] = self.tokens {
            return Ok(Statement::Unpack(self.list('=', Self::name)?, self.expressions()?));
        }
        let first = self.expression()?;
        self.after(':')?;
        Ok(match self.eat('=') {
            true => Statement::Assign(first, self.expression()?),
            false => Statement::Evaluate(first),
        })
    }

    /// The expression after this mark, if that comes next.
    fn after(&mut self, punctuation: char) -> Result<Option<Expression>> {
        self.eat(punctuation).then(|| self.expression()).transpose()
    }

    /// One expression, or a tuple of several without its parentheses.
    fn expressions(&mut self) -> Result<Expression> {
        let first = self.expression()?;
        if self.peek() != Some(&Token::Punctuation(',')) {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.eat(',') && self.peek() != Some(&Token::Punctuation(')')) {
            items.push(self.expression()?);
        }
        Ok(Expression::Tuple(items))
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
                    let index = self.expressions()?;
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
            Token::Name(name) => Expression::Name((*name).to_owned()),
            Token::Punctuation('-') if self.eat_name("inf") => {
                Expression::Number(f64::NEG_INFINITY.into())
            }
            Token::Punctuation('-') if self.eat_name("nan") => Expression::Number(f64::NAN.into()),
            Token::Punctuation('[') => Expression::List(self.list(']', Self::expression)?),
            Token::Punctuation('{') => Expression::Dict(self.list('}', |this| {
                let key = this.expression()?;
                this.expect(':')?;
                Ok((key, this.expression()?))
            })?),
            Token::Punctuation('(') if self.eat(')') => Expression::Tuple(Vec::new()),
            Token::Punctuation('(') => {
                let inner = self.expressions()?;
                self.expect(')').map(|()| inner)?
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
            Some((offset, _)) => invalid!("the code at byte {offset} cannot be read"),
            None => invalid!("a line of code ends too soon"),
        }
    }
}

//! The formulas in which a `.pt2` file relates sizes: guards in Python, and sizes as SymPy prints
//! them. They are read as integer arithmetic, and never run.

use poptile_graph::Scalar;
use serde_json::{Value, json};

use crate::script::lexer::{Token, lines};

/// How deep a formula may nest, so that none overflows the stack.
const MAX_DEPTH: usize = 200;

/// The binary operators, each with how tightly it binds. A longer one comes before its beginning.
const OPERATORS: [(&str, u8); 14] = [
    ("or", 1),
    ("and", 2),
    ("==", 3),
    ("!=", 3),
    ("<=", 3),
    (">=", 3),
    ("<", 3),
    (">", 3),
    ("+", 4),
    ("-", 4),
    ("**", 7),
    ("*", 5),
    ("//", 5),
    ("%", 5),
];

/// The values that formulas refer to.
pub(super) trait Sizes {
    /// That of a symbol, such as `s0`.
    fn symbol(&self, name: &str) -> Option<i64>;
    /// The shape of the argument at a path, such as `["x", 0]` for `L['x'][0]`.
    fn shape(&self, path: &[Value]) -> Option<&[usize]>;
}

/// The value of a formula, with 1 for true. There is none if it is not understood, or undefined.
pub(super) fn evaluate(text: &str, sizes: &impl Sizes) -> Option<i64> {
    let lines = lines(text).ok().filter(|lines| lines.len() == 1)?;
    let mut reader = Reader { tokens: &lines[0].tokens, sizes, depth: 0 };
    reader.binding(0).filter(|_| reader.tokens.is_empty())
}

struct Reader<'a, S> {
    tokens: &'a [(usize, Token<'a>)],
    sizes: &'a S,
    depth: usize,
}

impl<'a, S: Sizes> Reader<'a, S> {
    /// An operand, and the operators after it that bind more tightly than `least`.
    fn binding(&mut self, least: u8) -> Option<i64> {
        self.depth = Some(self.depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        let (mut left, mut has_compared) = (self.operand()?, false);
        while let Some(&(op, power)) = OPERATORS.iter().find(|(op, _)| self.after(op).is_some()) {
            if power <= least {
                break;
            }
            // Python chains comparisons, and no guard is known to.
            if power == 3 && std::mem::replace(&mut has_compared, true) {
                return None;
            }
            self.expect(op)?;
            left = apply(op, left, self.binding(power - u8::from(op == "**"))?)?;
        }
        self.depth -= 1;
        Some(left)
    }

    fn operand(&mut self) -> Option<i64> {
        match self.next()? {
            // In `-2**2`, the sign would have to bind less tightly.
            Token::Number(Scalar::Int(n)) => (*n >= 0 || self.after("**").is_none()).then_some(*n),
            Token::Punctuation('-') => self.binding(6)?.checked_neg(),
            Token::Punctuation('(') => self.binding(0).filter(|_| self.expect(")").is_some()),
            Token::Name("not") => self.binding(2).map(|value| i64::from(value == 0)),
            Token::Name(word @ ("True" | "False")) => Some(i64::from(*word == "True")),
            Token::Name("L") => self.size_of_argument(),
            Token::Name("Symbol") => {
                self.expect("(")?;
                let Token::String(name) = self.next()? else { return None };
                while self.expect(")").is_none() {
                    self.next()?;
                }
                self.sizes.symbol(name)
            }
            Token::Name(function) => {
                self.expect("(")?;
                let mut value = self.binding(0)?;
                while self.expect(",").is_some() {
                    value = apply(function, value, self.binding(0)?)?;
                }
                let is_known = *function == "Integer" || apply(function, 1, 1).is_some();
                self.expect(")").filter(|()| is_known).map(|()| value)
            }
            _ => None,
        }
    }

    /// The rest of `L['x'][0].size()[1]`.
    fn size_of_argument(&mut self) -> Option<i64> {
        let mut path = Vec::new();
        while self.expect("[").is_some() {
            path.push(match self.next()? {
                Token::String(key) => json!(key),
                Token::Number(Scalar::Int(index)) => json!(index),
                _ => return None,
            });
            self.expect("]")?;
        }
        [".", "size", "()["].iter().try_for_each(|text| self.expect(text))?;
        let axis = usize::try_from(self.binding(0)?).ok()?;
        self.expect("]")?;
        i64::try_from(*self.sizes.shape(&path)?.get(axis)?).ok()
    }

    fn next(&mut self) -> Option<&'a Token<'a>> {
        self.tokens.split_off_first().map(|(_, token)| token)
    }

    /// The tokens after a word or some punctuation, if that comes next.
    fn after(&self, text: &str) -> Option<&'a [(usize, Token<'a>)]> {
        let mut rest = self.tokens;
        let mut is_next = |token: Token| rest.split_off_first().is_some_and(|(_, x)| *x == token);
        let found = match text.starts_with(char::is_alphabetic) {
            true => is_next(Token::Name(text)),
            false => text.chars().all(|c| is_next(Token::Punctuation(c))),
        };
        found.then_some(rest)
    }

    fn expect(&mut self, text: &str) -> Option<()> {
        self.after(text).map(|rest| self.tokens = rest)
    }
}

fn apply(op: &str, a: i64, b: i64) -> Option<i64> {
    let floor = || Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)));
    match op {
        "or" => Some(if a == 0 { b } else { a }),
        "and" => Some(if a == 0 { a } else { b }),
        "==" => Some((a == b).into()),
        "!=" => Some((a != b).into()),
        "<=" => Some((a <= b).into()),
        ">=" => Some((a >= b).into()),
        "<" => Some((a < b).into()),
        ">" => Some((a > b).into()),
        "+" | "Add" => a.checked_add(b),
        "-" => a.checked_sub(b),
        "*" | "Mul" => a.checked_mul(b),
        "**" | "Pow" => a.checked_pow(b.try_into().ok()?),
        "//" | "FloorDiv" => floor(),
        "%" | "Mod" | "PythonMod" => a.checked_sub(floor()?.checked_mul(b)?),
        "min" | "Min" => Some(a.min(b)),
        "max" | "Max" => Some(a.max(b)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fixed;

    impl Sizes for Fixed {
        fn symbol(&self, name: &str) -> Option<i64> {
            (name == "s7").then_some(5)
        }

        fn shape(&self, path: &[Value]) -> Option<&[usize]> {
            (path == [json!("X"), json!(0)]).then_some(&[2, 16])
        }
    }

    #[test]
    fn formulas_have_the_values_that_python_gives_them() {
        let cases = [
            ("1 + (((-3) + L['X'][0].size()[1]) // 2)", Some(7)),
            ("(-7) // 2 + 10 * ((-7) % 2) - 2 ** 3 ** 2", Some(-506)),
            ("not 1 >= 2 and 3 != 3 or max(1, 4) == 4", Some(1)),
            ("Add(Mul(Integer(2), Symbol('s7', positive=True)), Integer(-1))", Some(9)),
            ("1 // 0", None),
            ("3 > 2 > 1", None),
            ("floor(7)", None),
            ("L['x'][0].size()[0]", None),
            ("L['X'][0].stride()[0]", None),
        ];
        for (text, value) in cases {
            assert_eq!(evaluate(text, &Fixed), value, "{text}");
        }
        assert_eq!(evaluate(&"(".repeat(100_000), &Fixed), None);
    }
}

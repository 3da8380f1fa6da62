//! The formulas in which a `.pt2` file relates sizes: guards in Python, and sizes as SymPy prints
//! them. They are read as arithmetic, and never run.
//!
//! The forms are those that `torch/utils/_sympy/printers.py` writes.

use poptile_graph::Scalar;
use serde_json::{Value, json};

use crate::record::numbers::{self, is_true};
use crate::script::lexer::{Token, lines};
use crate::strides::Geometry;

/// How deep a formula may nest, so that none overflows the stack.
const MAX_DEPTH: usize = 200;

/// How tightly comparisons and signs bind.
const COMPARISON: u8 = 3;
const SIGN: u8 = 10;

/// The binary operators, each with its function and how tightly it binds. A longer one comes before
/// its beginning.
const OPERATORS: [(&str, &str, u8); 20] = [
    ("or", "", 1),
    ("and", "", 2),
    ("<<", "lshift", 7),
    (">>", "rshift", 7),
    ("==", "eq", COMPARISON),
    ("!=", "ne", COMPARISON),
    ("<=", "le", COMPARISON),
    (">=", "ge", COMPARISON),
    ("<", "lt", COMPARISON),
    (">", "gt", COMPARISON),
    ("|", "or", 4),
    ("^", "xor", 5),
    ("&", "and", 6),
    ("+", "add", 8),
    ("-", "sub", 8),
    ("**", "pow", 11),
    ("*", "mul", 9),
    ("//", "floordiv", 9),
    ("/", "truediv", 9),
    ("%", "mod", 9),
];

/// The values that formulas refer to. A path is such as `["x", 0]` for `L['x'][0]`.
pub(super) trait Sizes {
    /// That of a symbol, such as `s0`.
    fn symbol(&self, name: &str) -> Option<i64>;
    /// The shape of the argument at a path, if it is a tensor.
    fn shape(&self, path: &[Value]) -> Option<&[usize]>;
    /// Its value, if it is an integer.
    fn integer(&self, path: &[Value]) -> Option<i64>;
}

/// The value of a formula. There is none if it is not understood, or undefined.
pub(super) fn evaluate(text: &str, sizes: &impl Sizes) -> Option<Scalar> {
    let lines = lines(text).ok().filter(|lines| lines.len() == 1)?;
    let mut reader = Reader { tokens: &lines[0].tokens, sizes, depth: 0 };
    reader.formula().filter(|_| reader.tokens.is_empty())?
}

/// Nothing where Python would raise. That does not matter on the side of `or` that is not needed.
type Number = Option<Scalar>;

/// Each method gives nothing if the text is not understood.
struct Reader<'a, S> {
    tokens: &'a [(usize, Token<'a>)],
    sizes: &'a S,
    depth: usize,
}

impl<'a, S: Sizes> Reader<'a, S> {
    fn formula(&mut self) -> Option<Number> {
        let mut chosen = None;
        loop {
            let value = self.binding(0)?;
            if self.expect("if").is_none() {
                return Some(chosen.unwrap_or(value));
            }
            let condition = self.binding(0)?;
            self.expect("else")?;
            chosen = chosen.or(condition.map_or(Some(None), |x| is_true(x).then_some(value)));
        }
    }

    /// An operand, and the operators after it that bind more tightly than `least`.
    fn binding(&mut self, least: u8) -> Option<Number> {
        self.depth = Some(self.depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        let (mut left, mut has_compared) = (self.operand()?, false);
        while let Some(&(op, function, power)) =
            OPERATORS.iter().find(|x| self.after(x.0).is_some())
        {
            if power <= least {
                break;
            }
            // Python chains comparisons, and no guard does.
            if power == COMPARISON && std::mem::replace(&mut has_compared, true) {
                return None;
            }
            self.expect(op)?;
            let right = self.binding(power - u8::from(op == "**"))?;
            left = match op {
                "or" | "and" => {
                    left.and_then(|x| if is_true(x) == (op == "or") { left } else { right })
                }
                _ => apply(function, &[left, right])?,
            };
        }
        self.depth -= 1;
        Some(left)
    }

    fn operand(&mut self) -> Option<Number> {
        match self.next()? {
            // In `-2**2`, the sign would have to bind less tightly.
            Token::Number(n) => {
                (n.to_f64() >= 0.0 || self.after("**").is_none()).then_some(Some(*n))
            }
            Token::Punctuation('-') => apply("neg", &[self.binding(SIGN)?]),
            Token::Punctuation('(') => self.formula().filter(|_| self.expect(")").is_some()),
            Token::Name("not") => apply("not", &[self.binding(COMPARISON - 1)?]),
            Token::Name(word @ ("True" | "False")) => Some(Some((*word == "True").into())),
            Token::Name("L") => self.argument().map(|value| Some(value.into())),
            Token::Name("Symbol") => {
                self.expect("(")?;
                let Token::String(name) = self.next()? else { return None };
                while self.expect(")").is_none() {
                    self.next()?;
                }
                self.sizes.symbol(name).map(|value| Some(value.into()))
            }
            Token::Name("math" | "torch") => match self.expect(".").and_then(|()| self.next())? {
                Token::Name(name) => self.call(name),
                _ => None,
            },
            Token::Name(name) => self.call(name),
            _ => None,
        }
    }

    /// A function with its arguments, or a constant.
    fn call(&mut self, name: &str) -> Option<Number> {
        if let "inf" | "nan" = name {
            return Some(name.parse::<f64>().ok().map(Scalar::Float));
        }
        self.expect("(")?;
        let mut arguments = vec![self.formula()?];
        while self.expect(",").is_some() {
            arguments.push(self.formula()?);
        }
        self.expect(")")?;
        let function = match name.trim_start_matches('_') {
            "Integer" | "int" | "cast_symbool_to_symint_guardless" => "Int",
            "float" => "Float",
            "Add" => "add",
            "Mul" => "mul",
            "min" | "Min" => "sym_min",
            "max" | "Max" => "sym_max",
            "Pow" | "PowByNatural" => "pow",
            "FloorDiv" | "CleanDiv" => "floordiv",
            "Mod" | "PythonMod" => "mod",
            "IsNonOverlappingAndDenseIndicator" => return Some(is_dense(&arguments)),
            other => other,
        };
        if let "add" | "mul" | "sym_min" | "sym_max" = function {
            return arguments[1..].iter().try_fold(arguments[0], |a, &b| apply(function, &[a, b]));
        }
        apply(function, &arguments)
    }

    /// The rest of `L['x'][0].mask.size()[1]`. An input is contiguous.
    fn argument(&mut self) -> Option<i64> {
        let mut path = Vec::new();
        let method = loop {
            if self.expect("[").is_some() {
                path.push(match self.next()? {
                    Token::String(key) => json!(key),
                    Token::Number(Scalar::Int(index)) => json!(index),
                    _ => return None,
                });
                self.expect("]")?;
            } else if self.expect(".").is_some() {
                let Token::Name(name) = self.next()? else { return None };
                match self.expect("()") {
                    Some(()) => break *name,
                    None => path.push(json!(name)),
                }
            } else {
                return self.sizes.integer(&path);
            }
        };
        let tensor = Geometry::row_major(self.sizes.shape(&path)?);
        let by_axis = match method {
            "size" => tensor.shape,
            "stride" => tensor.strides,
            _ => return (method == "storage_offset").then_some(0),
        };
        self.expect("[")?;
        let axis = usize::try_from(self.formula()??.to_i64()).ok()?;
        self.expect("]")?;
        i64::try_from(*by_axis.get(axis)?).ok()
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

fn apply(function: &str, operands: &[Number]) -> Option<Number> {
    match operands.iter().copied().collect::<Option<Vec<_>>>() {
        Some(operands) => numbers::apply(function, &operands).map(Result::ok),
        None => Some(None),
    }
}

/// 1 if a tensor with these sizes and then these strides fills its memory, and else 0.
fn is_dense(arguments: &[Number]) -> Number {
    let numbers = arguments.iter().map(|number| usize::try_from((*number)?.to_i64()).ok());
    let numbers: Vec<_> = numbers.collect::<Option<_>>()?;
    let (shape, strides) = numbers.split_at(numbers.len() / 2);
    let mut axes: Vec<_> = strides.iter().zip(shape).filter(|(_, size)| **size > 1).collect();
    axes.sort();
    let next =
        |filled: usize, (&stride, &size)| filled.checked_mul(size).filter(|_| stride == filled);
    Some(i64::from(axes.into_iter().try_fold(1, next).is_some()).into())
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
            (path == [json!("X"), json!(0)] || path == [json!("y"), json!("size")])
                .then_some(&[2, 16])
        }

        fn integer(&self, path: &[Value]) -> Option<i64> {
            (path == [json!("n")]).then_some(3)
        }
    }

    #[test]
    fn formulas_have_the_values_that_python_gives_them() {
        let cases = [
            ("1 + (((-3) + L['X'][0].size()[1]) // 2)", Some(7.0)),
            ("(-7) // 2 + 10 * ((-7) % 2) - 2 ** 3 ** 2", Some(-506.0)),
            ("not 1 >= 2 and 3 != 3 or max(1, 4) == 4", Some(1.0)),
            ("Add(Mul(Integer(2), Symbol('s7', positive=True)), Integer(-1))", Some(9.0)),
            ("math.trunc(0.7*torch.sym_float(L['y'].size.size()[1])) + L['n'] / 2", Some(12.5)),
            ("torch.sym_max(1, 6 & 3 | 8 >> 1 ^ 1) + torch._sym_sqrt(4) + round(2.5)", Some(11.0)),
            ("L['X'][0].stride()[0] + L['X'][0].storage_offset()", Some(16.0)),
            ("(1 // 0 if 2 > math.inf else (5 if True else 6))", Some(5.0)),
            ("IsNonOverlappingAndDenseIndicator(2, 3, 1, 2)", Some(1.0)),
            ("IsNonOverlappingAndDenseIndicator(2, 3, 1, 3)", Some(0.0)),
            ("0 == 0 or 1 // 0", Some(1.0)),
            ("1 // 0", None),
            ("3 > 2 > 1", None),
            ("gamma(7)", None),
            ("L['x'][0].size()[0]", None),
        ];
        for (text, value) in cases {
            assert_eq!(evaluate(text, &Fixed).map(Scalar::to_f64), value, "{text}");
        }
        assert_eq!(evaluate(&"(".repeat(100_000), &Fixed), None);
    }
}

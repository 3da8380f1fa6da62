//! The operations on single elements, and their type rules.

use poptile_graph::{DType, Result, ensure};

/// An operation on one element of each operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScalarOp {
    /// Of one operand.
    Unary(UnaryOp),
    /// Of two operands of one dtype.
    Binary(BinaryOp),
    /// The second operand where the first is true, or else the third.
    Where,
    /// Converts as PyTorch does: floats truncate towards zero, integers wrap.
    Cast(DType),
    /// Takes the stored bits for another dtype of the same size. Neither may be `bool`.
    Bitcast(DType),
}

macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "most variants are the function of that name")]
        pub enum $name { $($(#[$item_doc])* $item,)* }

        impl $name {
            /// Every variant.
            pub const ALL: &[$name] = &[$($name::$item),*];

            /// The name in stage text.
            pub fn name(self) -> &'static str {
                match self { $($name::$item => stringify!($item),)* }
            }
        }
    };
}
pub(crate) use named_enum;

named_enum! {
    /// A function of one element, which keeps its dtype.
    UnaryOp {
        Neg,
        Abs,
        /// -1, 0 or 1; 0 for NaN.
        Sign,
        /// Logical for `bool`, bitwise for integers.
        Not,
        Floor,
        Ceil,
        /// Halves go to the even neighbour.
        Round,
        Trunc,
        Sqrt,
        Exp,
        Expm1,
        Log,
        Log1p,
        Sin,
        Cos,
        Tanh,
        Erf,
        Erfc,
    }
}

named_enum! {
    /// A function of two elements of one dtype. Integers wrap.
    BinaryOp {
        Add,
        Sub,
        Mul,
        /// Integers truncate towards zero, and a zero divisor is an error.
        Div,
        /// The remainder with the sign of the dividend, as C's `fmod`.
        Rem,
        Pow,
        /// NaN if either is.
        Max,
        /// NaN if either is.
        Min,
        And,
        Or,
        Xor,
        Equal,
        NotEqual,
        Less,
        LessOrEqual,
        Greater,
        GreaterOrEqual,
    }
}

impl BinaryOp {
    /// Whether the result is a `bool`, whatever the operands.
    pub fn is_comparison(self) -> bool {
        use BinaryOp::*;
        matches!(self, Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual)
    }
}

impl ScalarOp {
    /// The name in stage text.
    pub fn name(self) -> &'static str {
        match self {
            ScalarOp::Unary(op) => op.name(),
            ScalarOp::Binary(op) => op.name(),
            ScalarOp::Where => "Where",
            ScalarOp::Cast(_) => "Cast",
            ScalarOp::Bitcast(_) => "Bitcast",
        }
    }

    /// The dtype of the result, or why these operands are wrong.
    pub fn infer(self, operands: &[DType]) -> Result<DType> {
        let arity = match self {
            ScalarOp::Unary(_) | ScalarOp::Cast(_) | ScalarOp::Bitcast(_) => 1,
            ScalarOp::Binary(_) => 2,
            ScalarOp::Where => 3,
        };
        ensure!(operands.len() == arity, "takes {arity} operands, but got {}", operands.len());
        let (dtype, other) = (operands[arity - 1], operands[arity.saturating_sub(2)]);
        ensure!(dtype == other, "the operands are {other} and {dtype}, but must have one dtype");
        ensure!(self.accepts(dtype), "is not defined for {dtype}");
        Ok(match self {
            ScalarOp::Cast(to) | ScalarOp::Bitcast(to) => to,
            ScalarOp::Binary(op) if op.is_comparison() => DType::Bool,
            ScalarOp::Where => {
                ensure!(operands[0] == DType::Bool, "the condition is {}, not bool", operands[0]);
                dtype
            }
            ScalarOp::Unary(_) | ScalarOp::Binary(_) => dtype,
        })
    }

    fn accepts(self, dtype: DType) -> bool {
        use {BinaryOp::*, ScalarOp::*, UnaryOp::*};
        match self {
            Unary(Neg | Abs | Sign) | Binary(Sub | Div | Rem | Pow) => dtype != DType::Bool,
            Unary(Not) | Binary(And | Or | Xor) => !dtype.is_float(),
            Unary(_) => dtype.is_float(),
            Bitcast(to) => to.size() == dtype.size() && ![to, dtype].contains(&DType::Bool),
            Binary(_) | Where | Cast(_) => true,
        }
    }
}

impl From<UnaryOp> for ScalarOp {
    fn from(op: UnaryOp) -> Self {
        ScalarOp::Unary(op)
    }
}

impl From<BinaryOp> for ScalarOp {
    fn from(op: BinaryOp) -> Self {
        ScalarOp::Binary(op)
    }
}

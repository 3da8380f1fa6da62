//! The cycles of scalar ops, from poplibs' estimators.

use poptile_graph::DType;
use poptile_kernels::{BinaryOp, Instruction, MapProgram, ScalarOp, UnaryOp};

use super::data_path::width;

/// The figure of an op includes loading its operands and storing its result. Within a map, those
/// that stay in registers cost nothing, down to one instruction for each load's width.
pub(super) fn per_element(program: &MapProgram) -> f64 {
    let instructions = program.instructions();
    let cycles = instructions.iter().enumerate().map(|(at, (instruction, result))| {
        let Instruction::Apply { op, operands, .. } = instruction else { return 0.0 };
        let dtype = instructions[operands[operands.len() - 1]].1;
        let held = operands.iter().map(|&register| &instructions[register]);
        let held = held.filter(|(source, _)| !matches!(source, Instruction::Load(_)));
        let unstored = (at + 1 < instructions.len()).then_some(result);
        let saved: f64 = held.map(|(_, dtype)| dtype).chain(unstored).copied().map(width).sum();
        let alone = scalar(*op, dtype);
        (alone - saved).max(alone.min(width(dtype).min(width(*result))))
    });
    cycles.sum()
}

/// Tile cycles per element with all workers busy.
pub(super) fn scalar(op: ScalarOp, dtype: DType) -> f64 {
    use {BinaryOp::*, ScalarOp::*, UnaryOp::*};
    let (single, half) = match op {
        Bitcast(_) | Unary(Real | Imag) | Binary(Complex) => return 0.0,
        Cast(_) => (0.5, 0.5),
        Unary(Neg | Abs | Not) => (1.0, 0.5),
        Binary(Add | Sub | Mul | And | Or | Xor | ShiftLeft | ShiftRight) => (1.5, 0.75),
        Binary(Max | Min) | Where => (1.5, 1.0),
        Binary(Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual) | Unary(Sign) => {
            (3.5, 2.25)
        }
        Unary(Floor | Ceil | Round | Trunc) => (3.0, 1.5),
        Binary(Div | Rem) => (5.0, 5.25),
        Unary(Sqrt) => (5.0, 5.75),
        Unary(Exp) => (3.0, 1.0),
        Unary(Log | Log2 | Log10 | Tanh) => (6.0, 1.0),
        Unary(Log1p | Expm1) => (11.0, 5.5),
        Unary(Erf | Erfc) => (41.0, 13.0),
        Binary(Pow) => (312.0, 325.0),
        Unary(Sin | Cos) => (2304.0, 25.0),
        // Guesses, from the steps that a library routine takes.
        Unary(Sinh | Cosh) | Binary(Hypot) => (20.0, 15.0),
        Unary(Asin | Acos | Atan | Asinh | Acosh | Atanh) | Binary(Atan2) => (50.0, 30.0),
        Unary(Lgamma) => (120.0, 80.0),
        Unary(Tan) => (2309.0, 55.0),
        // It stands in for the tile's hardware generator, which gives 64 bits in a cycle.
        Binary(Threefry) => return 1.0,
        Binary(Gcd) => return 280.0 * 4.0 * dtype.size() as f64,
    };
    // The chip has no 64-bit arithmetic. These factors for doing it in software are guesses.
    let words = dtype.size().div_ceil(4) as f64;
    match (dtype, op) {
        (DType::F16 | DType::BF16, _) => half,
        (DType::F32 | DType::Bool, _) => single,
        (_, Cast(_) | Where) => single * words,
        (DType::F64, _) => single * 20.0,
        (_, Binary(Div | Rem | Pow)) => 280.0 * words,
        _ => 7.0 * words,
    }
}

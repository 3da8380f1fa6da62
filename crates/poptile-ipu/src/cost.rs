//! The cost model, which the planner and the profile share. `docs/simulator.md` gives its basis.

use poptile_graph::DType;
use poptile_kernels::{
    BinaryOp, Instruction, Kernel, MapProgram, Partials, ScalarOp, UnaryOp, Window,
};

use crate::Target;

/// The cycles of one vertex over a box of `extents`. `dtype` is that of the first input, or of the
/// output if there is none.
pub fn vertex(target: &Target, kernel: &Kernel, extents: &[usize], dtype: DType) -> u64 {
    let points = product(extents);
    // The data path moves 8 bytes per cycle.
    let width = dtype.size().max(2) as f64 / 8.0;
    let work = match kernel {
        Kernel::Map(program) => points * per_element(program),
        Kernel::Reduce(..) => points * width,
        Kernel::Window(_, window) => points * product(&window.sizes) * 3.0 * width,
        Kernel::Contract(window, partials) => {
            contraction(target, window, extents, dtype, *partials)
        }
        Kernel::Gather(_) => product(&extents[1..3]) * (19.0 + extents[3] as f64),
        Kernel::Scatter(..) => {
            let cleared = product(&extents[1..]) * width;
            cleared + product(&extents[..2]) * (19.0 + 2.0 * extents[3] as f64)
        }
        Kernel::Scan(op) => points * 2.0 * scalar(op.pairwise().into(), dtype),
        Kernel::Sort => {
            points * (extents[1] as f64).log2().max(1.0) * scalar(BinaryOp::Less.into(), dtype)
        }
        Kernel::Iota => points,
    };
    (work.ceil() as u64).saturating_add(target.vertex_start_cycles as u64)
}

/// The cycles of a vertex that copies `bytes` within its tile.
pub fn local_copy(target: &Target, bytes: usize) -> u64 {
    (bytes.div_ceil(8) + target.vertex_start_cycles) as u64
}

/// The cycles of an exchange, without its sync, whose busiest tile sends or receives `bytes`.
pub fn exchange(target: &Target, bytes: usize) -> u64 {
    bytes.div_ceil(target.exchange_bytes_per_cycle) as u64
}

/// The cycles of a stream from or to the host, without its sync.
pub fn stream(target: &Target, bytes: usize) -> u64 {
    bytes.div_ceil(target.host_bytes_per_cycle) as u64
}

/// The matrix unit for one dtype: it holds a block of weights, and rows stream through it.
#[derive(Clone, Copy, Debug)]
pub struct MatrixUnit {
    /// The input channels of a block.
    pub inputs: usize,
    /// The output channels of a block.
    pub outputs: usize,
    /// The cycles that one row takes.
    pub row_cycles: usize,
}

impl MatrixUnit {
    /// The unit that multiplies `dtype`, if the chip has one. `bf16` is charged as `f16`.
    pub fn of(target: &Target, dtype: DType, partials: Partials) -> Option<MatrixUnit> {
        let (inputs, row_cycles, macs) = match dtype {
            DType::F32 => (8, 8, target.f32_macs_per_cycle),
            DType::F16 if partials == Partials::F16 => {
                (16, 4, target.f16_partials_macs_per_cycle.max(target.f16_macs_per_cycle))
            }
            DType::F16 | DType::BF16 => (16, 4, target.f16_macs_per_cycle),
            _ => return None,
        };
        Some(MatrixUnit { inputs, outputs: (macs * row_cycles).div_ceil(inputs), row_cycles })
    }
}

/// The matrix unit's cycles, or the vector unit's where few channels make those fewer.
fn contraction(
    target: &Target,
    window: &Window,
    extents: &[usize],
    dtype: DType,
    partials: Partials,
) -> f64 {
    let (channels, groups, outputs) = (extents[0], extents[2], extents[3]);
    let rows = extents[1] as f64 * product(&extents[4..]);
    let taps = product(&window.sizes);
    let macs = product(extents) * taps;
    let Some(unit) = MatrixUnit::of(target, dtype, partials) else {
        return macs * (scalar(BinaryOp::Mul.into(), dtype) + scalar(BinaryOp::Add.into(), dtype));
    };
    let blocks = product(&[groups, channels.div_ceil(unit.inputs), outputs.div_ceil(unit.outputs)]);
    let matrix = blocks * taps * (rows * unit.row_cycles as f64 + target.weight_load_cycles as f64);
    // Accumulating takes 16 bytes per cycle, and each result is then stored.
    let vector = macs * dtype.size() as f64 / 16.0 + rows * (groups * outputs) as f64;
    matrix.min(vector)
}

fn per_element(program: &MapProgram) -> f64 {
    let instructions = program.instructions();
    let cycles = instructions.iter().map(|(instruction, _)| match instruction {
        Instruction::Apply { op, operands, .. } => {
            scalar(*op, instructions[operands[operands.len() - 1]].1)
        }
        Instruction::Load(_) | Instruction::Constant(_) => 0.0,
    });
    cycles.sum()
}

/// Tile cycles per element with all workers busy.
fn scalar(op: ScalarOp, dtype: DType) -> f64 {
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

fn product(sizes: &[usize]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}

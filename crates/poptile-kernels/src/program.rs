//! The body of a fused elementwise map.

use std::fmt;

use poptile_graph::text::join;
use poptile_graph::{DType, Location, Result, Scalar, ensure};
use smallvec::SmallVec;

use crate::ScalarOp;

/// The result of the instruction at this position.
pub type Register = usize;

/// One step of a [`MapProgram`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// The element of the operand at this position.
    Load(usize),
    /// A number.
    Constant(Scalar),
    /// An op on earlier results.
    Apply {
        /// What is computed.
        op: ScalarOp,
        /// From what.
        operands: SmallVec<[Register; 3]>,
        /// The op of the model that this step belongs to.
        location: Location,
    },
}

/// Straight-line code for one element; its last instruction gives the result.
///
/// Each instruction rounds to its own dtype, exactly as if its result were stored, so fusing ops
/// into one program changes no bit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct MapProgram {
    instructions: Vec<(Instruction, DType)>,
    operands: Vec<DType>,
}

/// The most instructions that are read. Fusion makes a few hundred.
const MAX_INSTRUCTIONS: usize = 4096;

impl MapProgram {
    /// The program with these instructions and dtypes, if they are consistent.
    pub fn from_instructions(stored: Vec<(Instruction, DType)>) -> Result<MapProgram> {
        ensure!(stored.len() <= MAX_INSTRUCTIONS, "a map has over {MAX_INSTRUCTIONS} instructions");
        let mut program = MapProgram::default();
        for (at, (instruction, dtype)) in stored.iter().enumerate() {
            ensure!(!dtype.is_complex(), "a map holds a complex number");
            match instruction {
                Instruction::Load(_) => program.load(*dtype),
                Instruction::Constant(value) => program.constant(*value, *dtype),
                Instruction::Apply { op, operands, location } => {
                    ensure!(operands.iter().all(|&x| x < at), "a map reads a later result");
                    program.apply(*op, operands, location.clone())?
                }
            };
        }
        ensure!(program.instructions == stored, "a map's operands or dtypes are inconsistent");
        Ok(program)
    }

    /// Where each of its ops came from.
    pub fn locations(&self) -> impl Iterator<Item = &Location> {
        self.instructions().iter().filter_map(|(instruction, _)| match instruction {
            Instruction::Apply { location, .. } => Some(location),
            _ => None,
        })
    }

    /// The program that applies one op to its operands.
    pub fn single(op: ScalarOp, operands: &[DType], location: Location) -> Result<MapProgram> {
        let mut program = MapProgram::default();
        let loads: Vec<_> = operands.iter().map(|&dtype| program.load(dtype)).collect();
        program.apply(op, &loads, location)?;
        Ok(program)
    }

    /// Adds an operand, and reads it.
    pub fn load(&mut self, dtype: DType) -> Register {
        self.operands.push(dtype);
        self.push(Instruction::Load(self.operands.len() - 1), dtype)
    }

    /// Adds a number.
    pub fn constant(&mut self, value: Scalar, dtype: DType) -> Register {
        self.push(Instruction::Constant(value.cast(dtype)), dtype)
    }

    /// Adds an op.
    pub fn apply(
        &mut self,
        op: ScalarOp,
        operands: &[Register],
        location: Location,
    ) -> Result<Register> {
        let dtypes: Vec<_> = operands.iter().map(|&register| self.dtype(register)).collect();
        let dtype = op.infer(&dtypes)?;
        Ok(self.push(Instruction::Apply { op, operands: operands.into(), location }, dtype))
    }

    /// The instructions with their dtypes.
    pub fn instructions(&self) -> &[(Instruction, DType)] {
        &self.instructions
    }

    /// The dtype of the result for operands of these dtypes.
    pub fn infer(&self, operands: &[DType]) -> Result<DType> {
        ensure!(!self.instructions.is_empty(), "the map is empty");
        ensure!(operands == self.operands, "the map takes ({})", join(&self.operands, ", "));
        Ok(self.dtype(self.instructions.len() - 1))
    }

    pub(crate) fn dtype(&self, register: Register) -> DType {
        self.instructions[register].1
    }

    fn push(&mut self, instruction: Instruction, dtype: DType) -> Register {
        self.instructions.push((instruction, dtype));
        self.instructions.len() - 1
    }
}

/// Reads as `t0 = Add($0, $1); Mul(t0, t0)`: a formula, with names for results used twice.
impl fmt::Display for MapProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut uses = vec![0; self.instructions.len()];
        for (instruction, _) in &self.instructions {
            if let Instruction::Apply { operands, .. } = instruction {
                operands.iter().for_each(|&register| uses[register] += 1);
            }
        }
        let mut formulas: Vec<String> = Vec::new();
        let mut named = 0;
        for ((instruction, dtype), uses) in self.instructions.iter().zip(uses) {
            formulas.push(match instruction {
                Instruction::Load(operand) => format!("${operand}"),
                Instruction::Constant(value) => value.shortest(*dtype).to_string(),
                Instruction::Apply { op, operands, .. } => {
                    let name = match op {
                        ScalarOp::Cast(to) => to.name().to_owned(),
                        ScalarOp::Bitcast(to) => format!("as_{to}"),
                        _ => op.name().to_owned(),
                    };
                    let operands = join(operands.iter().map(|&register| &formulas[register]), ", ");
                    if uses > 1 {
                        write!(f, "t{named} = {name}({operands}); ")?;
                        named += 1;
                        format!("t{}", named - 1)
                    } else {
                        format!("{name}({operands})")
                    }
                }
            });
        }
        f.write_str(formulas.last().map_or("", String::as_str))
    }
}

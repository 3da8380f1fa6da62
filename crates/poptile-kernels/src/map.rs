//! The fused elementwise map: an interpreter that runs each instruction over a chunk of elements.

use std::cmp::Reverse;
use std::sync::Arc;

use poptile_graph::{DType, Error, Result};
use pulp::Arch;

use crate::access::Access;
use crate::arithmetic::{Arithmetic, cast, compare, round_stochastically, select};
use crate::exceptions::are_in_range;
use crate::lane::{CHUNK, Chunk, GROUP, Lane, with_lane};
use crate::{BinaryOp, Block, Instruction, MapProgram, Register, ScalarOp, Scratch, vectorized};
use crate::{binary16, map_exceptions};

pub(crate) struct PreparedMap {
    program: Arc<MapProgram>,
    inputs: Vec<Access>,
    output: Access,
}

impl PreparedMap {
    pub fn new(
        program: &Arc<MapProgram>,
        extents: &[usize],
        inputs: &[Block],
        output: &Block,
    ) -> PreparedMap {
        let mut order: Vec<_> = (0..extents.len()).collect();
        order.sort_by_key(|&axis| Reverse(output.strides[axis]));
        let access = |block: &Block| {
            Access::new(block.dtype, order.iter().map(|&axis| (extents[axis], block.strides[axis])))
        };
        let inputs = inputs.iter().map(access).collect();
        PreparedMap { program: program.clone(), inputs, output: access(output) }
    }

    pub fn run(&self, inputs: &[&[u8]], output: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        vectorized(
            scratch.arch,
            #[inline(always)]
            || self.interpret(inputs, output, scratch),
        )
    }

    #[inline(always)]
    fn interpret(&self, inputs: &[&[u8]], output: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let arch = scratch.arch;
        let instructions = self.program.instructions();
        let (registers, unit) = scratch.parts(instructions.len());
        let mut raised = Vec::new();
        let total = self.output.len();
        for start in (0..total).step_by(CHUNK) {
            let count = CHUNK.min(total - start);
            for (index, (instruction, dtype)) in instructions.iter().enumerate() {
                let (earlier, rest) = registers.split_at_mut(index);
                let result = &mut rest[0];
                match instruction {
                    // Later chunks are no longer than the first, and find the register filled.
                    Instruction::Constant(_) if start > 0 => {}
                    Instruction::Load(at) if start > 0 && self.inputs[*at].repeats_every(CHUNK) => {
                    }
                    Instruction::Load(operand) => with_lane!(*dtype, L => {
                        let lanes = &mut result.lanes_mut::<L>()[..count];
                        self.inputs[*operand].load(inputs[*operand], 0, start, lanes);
                    }),
                    Instruction::Constant(value) => with_lane!(*dtype, L => {
                        result.lanes_mut()[..count].fill(L::from_scalar(*value));
                    }),
                    Instruction::Apply { op, operands, location } => {
                        let from = self.program.dtype(operands[operands.len() - 1]);
                        let step = Step { arch, earlier, operands, from, to: *dtype, count };
                        with_lane!(from, L => step.apply::<L>(*op, result))
                            .map_err(|error| error.at(location))?;
                        if !round(*op, *dtype, result, count, unit.control.traps) {
                            let so_far = &mut registers[..=index];
                            map_exceptions::raise(&self.program, so_far, count, unit, &mut raised);
                        }
                    }
                }
            }
            if !raised.is_empty() {
                map_exceptions::report(&self.program, registers, unit, &mut raised)?;
            }
            let result = &registers[instructions.len() - 1];
            with_lane!(self.output.dtype, L => {
                self.output.store(output, start, &result.lanes::<L>()[..count]);
            });
        }
        Ok(())
    }
}

/// One instruction over one chunk.
struct Step<'a> {
    arch: Arch,
    earlier: &'a [Chunk],
    operands: &'a [Register],
    /// The dtype of the last operand.
    from: DType,
    to: DType,
    count: usize,
}

impl Step<'_> {
    #[inline(always)]
    fn apply<L: Arithmetic>(&self, op: ScalarOp, result: &mut Chunk) -> Result<()> {
        let (arch, length) = (self.arch, self.count.next_multiple_of(GROUP));
        let operand = |index: usize| &self.earlier[self.operands[index]];
        let lanes = |index: usize| &operand(index).lanes::<L>()[..length];
        match op {
            ScalarOp::Unary(op) => L::unary(arch, op, lanes(0), &mut result.lanes_mut()[..length]),
            ScalarOp::Binary(op) if op.is_comparison() => {
                compare(arch, op, lanes(0), lanes(1), &mut result.lanes_mut()[..length]);
            }
            ScalarOp::Binary(op) => {
                let divides = matches!(op, BinaryOp::Div | BinaryOp::Rem) && !self.from.is_float();
                if divides && lanes(1)[..self.count].contains(&L::zeroed()) {
                    return Err(Error::runtime("integer division by zero"));
                }
                L::binary(arch, op, lanes(0), lanes(1), &mut result.lanes_mut()[..length]);
            }
            ScalarOp::Where => {
                let condition = &operand(0).lanes()[..length];
                select(arch, condition, lanes(1), lanes(2), &mut result.lanes_mut()[..length]);
            }
            ScalarOp::Cast(_) if self.operands.len() == 2 => {
                let (bits, x) = (&operand(0).lanes()[..length], &operand(1).lanes()[..length]);
                round_stochastically(arch, bits, x, &mut result.lanes_mut()[..length]);
            }
            ScalarOp::Cast(_) => with_lane!(self.to, To => {
                cast::<L, To>(arch, lanes(0), &mut result.lanes_mut()[..length]);
            }),
            ScalarOp::Bitcast(_) => {
                let mut stored = [0u64; CHUNK];
                let bytes = bytemuck::cast_slice_mut(&mut stored);
                L::store(self.from, bytes, 0, 1, lanes(0));
                with_lane!(self.to, To => {
                    To::load(self.to, bytes, 0, 1, &mut result.lanes_mut()[..length]);
                });
            }
        }
        Ok(())
    }
}

/// Rounds the results of `op` to `dtype`. Gives false if some may have raised an exception that
/// matters.
#[inline(always)]
fn round(op: ScalarOp, dtype: DType, result: &mut Chunk, count: usize, traps: bool) -> bool {
    let length = count.next_multiple_of(GROUP);
    match dtype {
        DType::F16 => return op.is_exact() || binary16::round(&mut result.lanes_mut()[..length]),
        DType::F32 => {}
        _ => narrow(dtype, result, length),
    }
    match dtype {
        _ if !traps || !dtype.is_float() || op.is_exact() => true,
        DType::F64 => are_in_range::<f64>(dtype, &result.lanes()[..count]),
        _ => are_in_range::<f32>(dtype, &result.lanes()[..count]),
    }
}

fn narrow(dtype: DType, result: &mut Chunk, length: usize) {
    with_lane!(dtype, L => L::narrow(dtype, &mut result.lanes_mut::<L>()[..length]));
}

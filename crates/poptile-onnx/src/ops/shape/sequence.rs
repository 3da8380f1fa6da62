//! Sequences. Each is a list of tensors whose length is known when compiling, so none reaches the IR.

use poptile_graph::{DType, Error, Result, Tensor, ValueId, ensure, invalid};
use poptile_ir::{Builder, CoreOp};

use super::slicing::parts;
use crate::ops::axes::axis;
use crate::ops::{Args, Entry, general};
use crate::walk::Value;

const MAX_LENGTH: usize = 1 << 16;

pub(super) const OPS: &[Entry] = &[
    general("SequenceEmpty", 11, |_, a| {
        a.ignore("dtype");
        sequence(a, Vec::new())
    }),
    general("SequenceConstruct", 11, |_, a| sequence(a, a.inputs_from(0)?)),
    general("SplitToSequence", 11, split),
    general("SequenceInsert", 11, |b, a| {
        let mut tensors = a.sequence(0)?.to_vec();
        let count = tensors.len();
        tensors.insert(position(b, a, 2, count, count + 1)?, a.input(1)?);
        sequence(a, tensors)
    }),
    general("SequenceErase", 11, |b, a| {
        let mut tensors = a.sequence(0)?.to_vec();
        tensors.remove(position(b, a, 1, tensors.len(), tensors.len())?);
        sequence(a, tensors)
    }),
    general("SequenceAt", 11, |b, a| {
        let (tensors, _) = (a.sequence(0)?, a.input(1)?);
        Ok(vec![Value::Tensor(tensors[position(b, a, 1, tensors.len(), tensors.len())?])])
    }),
    general("SequenceLength", 11, |b, a| {
        Ok(vec![Value::Tensor(b.scalar(a.sequence(0)?.len() as i64, DType::I64)?)])
    }),
    general("ConcatFromSequence", 11, concat),
];

fn sequence(a: &Args, tensors: Vec<ValueId>) -> Result<Vec<Value>> {
    check_length(a, tensors.len())?;
    Ok(vec![Value::Sequence(tensors.into())])
}

fn check_length(a: &Args, length: usize) -> Result<()> {
    if length > MAX_LENGTH {
        return Err(Error::limit(format!("a sequence has over {MAX_LENGTH} tensors")));
    }
    a.spend(length / 64)
}

/// The position below `end` that an input gives among `count` tensors, or else the last such.
fn position(b: &Builder, a: &Args, index: usize, count: usize, end: usize) -> Result<usize> {
    let given = a.maybe_known(b, index)?.unwrap_or(end as i64 - 1);
    let counted = if given < 0 { given + count as i64 } else { given };
    let found = usize::try_from(counted).ok().filter(|&counted| counted < end);
    found.ok_or_else(|| invalid!("there is no position {given} in a sequence of {count}"))
}

/// `split` lists the sizes, or is the size of all but the last part.
fn split(b: &mut Builder, a: &Args) -> Result<Vec<Value>> {
    let x = a.input(0)?;
    let axis = axis(a.or("axis", 0)?, b.ty(x).rank())?;
    let (size, given) = (b.size(x, axis)?, a.maybe_known::<Tensor>(b, 1)?);
    let sizes: Vec<usize> = match &given {
        Some(listed) if listed.ty().rank() > 0 => a.known(b, 1)?,
        _ => {
            let each = a.maybe_known(b, 1)?.unwrap_or(1_usize);
            ensure!(each > 0, "the size of a part must be positive");
            check_length(a, size.div_ceil(each))?;
            (0..size).step_by(each).map(|start| each.min(size - start)).collect()
        }
    };
    a.spend(sizes.len())?;
    let mut tensors = parts(b, x, axis, &sizes)?;
    if !a.or("keepdims", true)? && given.is_none() {
        for part in &mut tensors {
            *part = b.regroup(*part, axis..axis + 1, &[])?;
        }
    }
    sequence(a, tensors)
}

fn concat(b: &mut Builder, a: &Args) -> Result<Vec<Value>> {
    let (mut tensors, is_stack) = (a.sequence(0)?.to_vec(), a.or("new_axis", false)?);
    ensure!(!tensors.is_empty(), "the sequence is empty");
    a.spend(tensors.len())?;
    let rank = b.ty(tensors[0]).rank();
    let axis = axis(a.attribute("axis")?, rank + usize::from(is_stack))?;
    for x in tensors.iter_mut().filter(|_| is_stack) {
        ensure!(b.ty(*x).rank() == rank, "the tensors of the sequence differ in rank");
        *x = b.regroup(*x, axis..axis, &[1])?;
    }
    Ok(vec![Value::Tensor(b.op(CoreOp::Concat { axis }, &tensors)?)])
}

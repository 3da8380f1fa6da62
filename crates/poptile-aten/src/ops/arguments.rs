//! A rule's access to its arguments, by name.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use poptile_graph::{
    Attribute, Error, FromAttribute, Result, Scalar, TensorType, ValueId, ensure, invalid,
    unsupported,
};
use poptile_ir::{Builder, Graph};

use super::promotion::Operand;
use crate::AtenOp;
use crate::schema::Kind;

/// The arguments of one node. One that the rule does not read must have its default value, so that
/// no flag is ever ignored.
pub(crate) struct Args<'a> {
    op: &'a AtenOp,
    operands: &'a [ValueId],
    regions: &'a [Graph],
    used: &'a [bool],
    /// One bit for each parameter.
    read: Cell<u64>,
    took_regions: Cell<bool>,
    /// The new value of each operand that the op writes to.
    updates: RefCell<BTreeMap<usize, ValueId>>,
    selection: Cell<Option<Selection>>,
}

/// A count, and the results of which it counts an axis, each with that axis.
type Selection = (ValueId, Vec<(usize, usize)>);

impl<'a> Args<'a> {
    pub fn new(
        op: &'a AtenOp,
        operands: &'a [ValueId],
        regions: &'a [Graph],
        used: &'a [bool],
    ) -> Self {
        let (read, took_regions, updates, selection) = Default::default();
        Args { op, operands, regions, used, read, took_regions, updates, selection }
    }

    /// Every tensor among the arguments.
    pub fn operands(&self) -> &'a [ValueId] {
        self.operands
    }

    /// The node's regions, in the IR.
    pub fn regions<const N: usize>(&self) -> Result<&'a [Graph; N]> {
        self.took_regions.set(true);
        self.regions.try_into().map_err(|_| invalid!("takes {N} regions"))
    }

    /// The first argument, which is a tensor.
    pub fn this(&self) -> Result<ValueId> {
        self.tensor(self.op.overload.schema.parameters[0].name)
    }

    pub fn tensor(&self, name: &str) -> Result<ValueId> {
        self.optional(name)?.ok_or_else(|| invalid!("`{name}` must be given"))
    }

    pub fn optional(&self, name: &str) -> Result<Option<ValueId>> {
        self.as_tensor(self.value(name)?)
    }

    pub fn tensors(&self, name: &str) -> Result<Vec<ValueId>> {
        Ok(self.optional_tensors(name)?.into_iter().flatten().collect())
    }

    pub fn optional_tensors(&self, name: &str) -> Result<Vec<Option<ValueId>>> {
        let Attribute::List(items) = self.value(name)? else { return Err(misread(name)) };
        items.iter().map(|item| self.as_tensor(item)).collect()
    }

    pub fn operand(&self, name: &str) -> Result<Operand> {
        self.optional_operand(name)?.ok_or_else(|| misread(name))
    }

    pub fn optional_operand(&self, name: &str) -> Result<Option<Operand>> {
        match self.value(name)? {
            Attribute::Scalar(number) => Ok(Some(Operand::Number(*number))),
            other => Ok(self.as_tensor(other)?.map(Operand::Tensor)),
        }
    }

    /// `self` and `other`.
    pub fn pair(&self) -> Result<[Operand; 2]> {
        Ok([self.operand("self")?, self.operand("other")?])
    }

    /// An argument that is not a tensor.
    pub fn get<T: FromAttribute>(&self, name: &str) -> Result<T> {
        T::from_attribute(self.value(name)?)
            .ok_or_else(|| invalid!("`{name}` must be {}", T::expected()))
    }

    /// A number as a float, which is how the IR's attributes hold it.
    pub fn real(&self, name: &str) -> Result<Scalar> {
        self.get(name).map(Scalar::Float)
    }

    /// An axis of a tensor of this rank.
    pub fn axis(&self, name: &str, rank: usize) -> Result<usize> {
        wrap_axis(self.get(name)?, rank)
    }

    /// Distinct axes of a tensor of this rank, in the order given.
    pub fn axes(&self, name: &str, rank: usize) -> Result<Option<Vec<usize>>> {
        let Some(dims) = self.get::<Option<Vec<i64>>>(name)? else { return Ok(None) };
        let mut axes = Vec::new();
        for dim in dims {
            // PyTorch lets a scalar have the axis 0.
            let axis = wrap_axis(dim, rank.max(1))?;
            ensure!(!axes.contains(&axis), "`{name}` has the axis {axis} twice");
            axes.push(axis);
        }
        axes.retain(|&axis| axis < rank);
        Ok(Some(axes))
    }

    /// One size for each of `count` axes, for which one size may stand.
    pub fn sizes(&self, name: &str, count: usize) -> Result<Vec<usize>> {
        let sizes: Vec<usize> = self.get(name)?;
        let given = sizes.len();
        ensure!(given == 1 || given == count, "`{name}` has {given} sizes for {count} axes");
        Ok(if given == 1 { vec![sizes[0]; count] } else { sizes })
    }

    /// Whether anything reads result `index`. While only types are wanted, nothing does, so the
    /// answer must not change a result's type.
    pub fn is_used(&self, index: usize) -> bool {
        self.used.get(index) == Some(&true)
    }

    /// Stands in for a result that Poptile cannot compute, provided that nothing uses it.
    pub fn unused(
        &self,
        b: &mut Builder,
        index: usize,
        what: &str,
        ty: TensorType,
    ) -> Result<ValueId> {
        if self.is_used(index) {
            return Err(unsupported!("using the op's {what} is not supported"));
        }
        b.full(0, &ty)
    }

    /// Notes that the op writes `value` to the argument `name`. Its entry must be `updating`.
    pub fn update(&self, name: &str, value: ValueId) -> Result<()> {
        let Attribute::Operand(operand) = self.value(name)? else { return Err(misread(name)) };
        self.updates.borrow_mut().insert(*operand, value);
        Ok(())
    }

    /// Notes that only the first `count` positions of these results' axes hold elements. Each is a
    /// result's position and its axis. The op's entry must be `selecting`.
    pub fn select(&self, count: ValueId, axes: impl IntoIterator<Item = (usize, usize)>) {
        self.selection.set(Some((count, axes.into_iter().collect())));
    }

    pub fn selection(&self) -> Option<Selection> {
        self.selection.take()
    }

    /// The updates, by operand, if the rule has read all that it must.
    pub fn finish(self) -> Result<BTreeMap<usize, ValueId>> {
        ensure!(self.regions.is_empty() || self.took_regions.get(), "takes no region");
        let pairs = self.op.overload.schema.parameters.iter().zip(&self.op.values);
        for (index, (parameter, value)) in pairs.enumerate() {
            // These two bear on aliasing alone.
            let is_placement = matches!(parameter.kind, Kind::Device | Kind::MemoryFormat);
            let is_read = self.read.get() & 1 << index != 0;
            if !is_read && !is_placement && parameter.default.as_ref() != Some(value) {
                return Err(unsupported!("the argument `{}` is not supported", parameter.name));
            }
        }
        Ok(self.updates.into_inner())
    }

    fn value(&self, name: &str) -> Result<&'a Attribute> {
        let index = self.op.overload.schema.position(name).ok_or_else(|| misread(name))?;
        self.read.set(self.read.get() | 1 << index);
        Ok(&self.op.values[index])
    }

    fn as_tensor(&self, value: &Attribute) -> Result<Option<ValueId>> {
        match value {
            Attribute::None => Ok(None),
            Attribute::Operand(index) if *index < self.operands.len() => {
                Ok(Some(self.operands[*index]))
            }
            _ => Err(invalid!("an operand is missing")),
        }
    }
}

/// The axis that `dim` names, counting from the end if it is negative.
pub(crate) fn wrap_axis(dim: i64, rank: usize) -> Result<usize> {
    wrap_index(dim, rank).ok_or_else(|| invalid!("a tensor of {rank} axes has no axis {dim}"))
}

/// The position that `index` names among `length`, counting from the end if it is negative.
pub(crate) fn wrap_index(index: i64, length: usize) -> Option<usize> {
    let index = if index < 0 { index + length as i64 } else { index };
    usize::try_from(index).ok().filter(|&index| index < length)
}

fn misread(name: &str) -> Error {
    Error::internal(format!("the rule reads `{name}` as its schema does not have it"))
}

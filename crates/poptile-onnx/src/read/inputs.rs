//! What a file declares about a graph's inputs and outputs.

use std::fmt;

use poptile_graph::text::join;
use poptile_graph::{DType, Result, TensorType, ensure, invalid, unsupported};

use super::tensor::dtype;
use crate::proto::{Dimension, TensorTypeProto, ValueInfo};

/// An input, whose shape may be open.
#[derive(Clone, Debug)]
pub struct DeclaredInput {
    /// Its name in the file.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// `None` if even the rank is open.
    shape: Option<Vec<Dimension>>,
}

impl DeclaredInput {
    pub(super) fn read(info: &ValueInfo) -> Result<DeclaredInput> {
        let declared = tensor_type(info)?.ok_or_else(|| invalid!("it has no type"))?;
        let shape = declared.shape.as_ref().map(|shape| shape.dim.clone());
        let dtype = dtype(declared.elem_type.into())?;
        Ok(DeclaredInput { name: info.name.clone(), dtype, shape })
    }

    /// Its type, if no size is open.
    pub fn ty(&self) -> Option<TensorType> {
        let shape: Option<Vec<_>> = self.shape.as_ref()?.iter().map(fixed).collect();
        Some(TensorType::new(self.dtype, shape?))
    }

    /// Whether axis 0 may have any size.
    pub fn has_open_first_axis(&self) -> bool {
        self.shape.as_ref().is_none_or(|shape| shape.first().is_some_and(|it| fixed(it).is_none()))
    }

    /// Refuses a type that the declaration rules out. Its `counted` axes may have any size.
    pub(crate) fn check(&self, ty: &TensorType) -> Result<()> {
        let fits = self.shape.as_ref().is_none_or(|shape| allows(shape, &ty.shape));
        ensure!(fits && ty.dtype == self.dtype, "the model takes {self}, but got {ty}");
        Ok(())
    }
}

/// Reads as `x: f32[batch,3,?]`.
impl fmt::Display for DeclaredInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.shape.as_deref().map(listed);
        write!(f, "{}: {}[{}]", self.name, self.dtype, sizes.as_deref().unwrap_or("..."))
    }
}

/// Refuses a type for an output that its declaration rules out. Its `counted` axes may have any size.
pub(crate) fn check_output(info: &ValueInfo, ty: &TensorType, counted: &[usize]) -> Result<()> {
    let (name, dtype) = (&info.name, ty.dtype);
    let declared = declared_dtype(info)?.unwrap_or(dtype);
    ensure!(dtype == declared, "the output `{name}` is {dtype}, but declared {declared}");
    if let Some(shape) = tensor_type(info)?.and_then(|declared| declared.shape.as_ref()) {
        let mut sizes = ty.shape.clone();
        for &axis in counted {
            sizes[axis] = shape.dim.get(axis).and_then(fixed).unwrap_or_default();
        }
        ensure!(
            allows(&shape.dim, &sizes),
            "the output `{name}` is {ty}, but declared {dtype}[{}]; if the declaration is out of \
             date, clear its shape in the file",
            listed(&shape.dim)
        );
    }
    Ok(())
}

/// The type that a loop without rounds takes its items to have. As in ONNX Runtime, an open size is 0.
pub(crate) fn declared_item(info: &ValueInfo) -> Result<TensorType> {
    let DeclaredInput { dtype, shape, .. } = DeclaredInput::read(info).map_err(|_| {
        unsupported!("it has no rounds to give `{}` a type; declare that in its body", info.name)
    })?;
    let sizes = shape.iter().flatten().map(|dim| fixed(dim).unwrap_or(0));
    Ok(TensorType::new(dtype, Vec::from_iter(sizes)))
}

/// A size with a name is open: exporters give one name to sizes that differ.
fn allows(declared: &[Dimension], shape: &[usize]) -> bool {
    let suits = |(dim, &size)| fixed(dim).is_none_or(|fixed| fixed == size);
    declared.len() == shape.len() && declared.iter().zip(shape).all(suits)
}

/// Reads as `batch,3,?`.
fn listed(shape: &[Dimension]) -> String {
    let size = |dim: &Dimension| {
        let known = fixed(dim).map(|size| size.to_string());
        known.or_else(|| dim.dim_param.clone()).unwrap_or_else(|| "?".into())
    };
    join(shape.iter().map(size), ",")
}

/// Some exporters write -1 for an open size.
fn fixed(dim: &Dimension) -> Option<usize> {
    usize::try_from(dim.dim_value?).ok()
}

/// The dtype of a value, if it is declared.
pub(super) fn declared_dtype(info: &ValueInfo) -> Result<Option<DType>> {
    let number = tensor_type(info)?.map(|ty| ty.elem_type).filter(|&number| number != 0);
    number.map(|number| dtype(number.into())).transpose()
}

fn tensor_type(info: &ValueInfo) -> Result<Option<&TensorTypeProto>> {
    let Some(ty) = &info.ty else { return Ok(None) };
    let others = [
        (&ty.sequence, "sequences"),
        (&ty.map, "maps"),
        (&ty.sparse_tensor, "sparse tensors"),
        (&ty.optional, "optional values"),
    ];
    match others.into_iter().find(|(field, _)| field.is_some()) {
        Some((_, kind)) => Err(unsupported!("{kind} are not supported here; pass plain tensors")),
        None => Ok(ty.tensor.as_ref()),
    }
}

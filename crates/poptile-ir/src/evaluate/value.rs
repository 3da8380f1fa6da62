//! The evaluator's values: views of host memory, which are copied only when a kernel needs it.

use poptile_graph::{
    Buffer, DType, Range, Result, Scalar, SharedBytes, Tensor, TensorType, View, ViewOp,
};

#[derive(Clone)]
pub(super) struct Value {
    pub ty: TensorType,
    pub data: SharedBytes,
    /// Meaningless if the value is empty; no action reads an empty operand.
    pub view: View,
}

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Value {
        let view = View::contiguous(tensor.shape());
        Value { ty: tensor.ty().clone(), data: tensor.shared_bytes().clone(), view }
    }
}

impl Value {
    pub fn new(dtype: DType, data: SharedBytes, view: View) -> Value {
        Value { ty: TensorType::new(dtype, view.shape()), data, view }
    }

    /// A value whose elements are all `number`.
    pub fn splat(ty: &TensorType, number: Scalar) -> Result<Value> {
        let one = Tensor::from_scalars(TensorType::new(ty.dtype, []), &[number])?;
        let view = View::strided(0, &ty.shape, &vec![0; ty.rank()]);
        Ok(Value { ty: ty.clone(), data: one.shared_bytes().clone(), view })
    }

    /// A contiguous value that starts as `fill`, with each piece copied over its ranges.
    pub fn assemble<'a>(
        ty: &TensorType,
        fill: Option<Scalar>,
        pieces: impl IntoIterator<Item = (&'a Value, &'a [Range])>,
    ) -> Result<Value> {
        let mut buffer = Buffer::zeroed(ty.bytes())?;
        if let Some(number) = fill {
            poptile_kernels::fill(ty.dtype, number, &mut buffer);
        }
        for (piece, ranges) in pieces {
            let mapping = piece.view.copy_into(&ty.shape, ranges);
            poptile_kernels::copy(ty.dtype, &mapping, &piece.data, &mut buffer);
        }
        Ok(Value::new(ty.dtype, SharedBytes::new(buffer), View::contiguous(&ty.shape)))
    }

    /// The same elements in row-major order without gaps.
    pub fn contiguous(&self) -> Result<Value> {
        if self.view.is_contiguous() {
            return Ok(self.clone());
        }
        let whole = Range::covering(&self.ty.shape);
        Value::assemble(&self.ty, None, [(self, &whole[..])])
    }

    pub fn viewed(&self, ops: &[ViewOp]) -> Result<Value> {
        ops.iter().try_fold(self.clone(), |value, op| {
            if value.ty.elements() == 0 {
                let ty = TensorType::new(value.ty.dtype, op.infer(&value.ty.shape)?);
                return Ok(Value { ty, ..value });
            }
            let (data, view) = match value.view.apply(op) {
                Some(view) => (value.data, view),
                None => {
                    let copy = value.contiguous()?;
                    (copy.data, copy.view.apply(op).expect("a contiguous view takes every op"))
                }
            };
            Ok(Value::new(value.ty.dtype, data, view))
        })
    }

    pub fn to_tensor(&self) -> Result<Tensor> {
        if self.ty.elements() == 0 {
            return Tensor::from_bytes(self.ty.dtype, &self.ty.shape, &[]);
        }
        let Value { ty, data, view } = self.contiguous()?;
        let bytes = data.slice(view.offset() * ty.dtype.size(), ty.bytes());
        Tensor::from_shared(ty, bytes.expect("a view lies inside its data"))
    }
}

//! What TorchScript does with tensors besides ops: their properties, and conversions from and to lists.

use poptile_graph::{DType, Location, Result, Tensor, TensorType, ensure, invalid, unsupported};

use super::Interpreter;
use super::builtins::{Arguments, integer};
use crate::dtypes;
use crate::record::Value;
use crate::script::heap::Cell;

/// The properties that no tensor here has.
const NEVER: &str = "is_cuda is_xpu is_mtia is_mps is_maia is_ipu is_xla is_vulkan is_meta is_sparse \
    is_sparse_csr is_mkldnn is_quantized is_nested";

impl Interpreter<'_, '_> {
    /// The result of `name`, if it is such a function.
    pub(super) fn on_tensor(
        &mut self,
        name: &str,
        arguments: &Arguments,
        at: &Location,
    ) -> Result<Option<Value>> {
        let (subject, rest) = match (name, &arguments[..]) {
            ("tensor" | "as_tensor", [(_, data), options @ ..]) => {
                let dtype = options
                    .iter()
                    .find(|(key, x)| *key == Some("dtype") && !matches!(x, Value::None));
                let dtype =
                    dtype.map(|(_, code)| dtypes::from_script(integer(code)?)).transpose()?;
                let data = self.by_value(data)?;
                return self.tensor_of(data, dtype, at).map(Some);
            }
            // `tch` makes a tensor of Rust data from zeros, which it overwrites unseen. Unlike
            // `Tensor::zeros`, it names no device.
            ("zeros", _) if self.script.is_from_rust && !arguments.iter().any(is_device) => {
                let error = unsupported!(
                    "the closure makes a tensor from Rust data, as Tensor::from_slice does, and \
                     the tracer cannot see that data; make the tensor outside the closure"
                );
                return self.recorder.refuse(error).map(Some);
            }
            (_, [(_, subject @ (Value::Tensor(_) | Value::Boxed { .. })), rest @ ..]) => {
                (subject, rest)
            }
            _ => return Ok(None),
        };
        let ty = match subject {
            Value::Tensor(tensor) => self.recorder.ty(*tensor).clone(),
            number => TensorType::new(self.recorder.number_dtype(number).unwrap_or(DType::I64), []),
        };
        let with = |op| (op, vec![(None, subject.clone())]);
        let (op, operands) = match (name, rest) {
            ("data", []) => with("aten.detach"),
            ("shape", []) => with("aten.size"),
            ("cpu", []) => with("aten.alias"),
            ("ndim", []) => with("aten.dim"),
            ("T", []) => with("aten.numpy_T"),
            ("H", []) => with("aten.matrix_H"),
            ("equal" | "allclose", [_, ..]) => {
                return self.all_close(name, arguments, at).map(Some);
            }
            _ => {
                return Ok(Some(match (name, rest) {
                    ("dtype", []) => Value::Number(ty.dtype.codes().script.into()),
                    ("device", []) => Value::String("cpu".to_owned()),
                    ("layout", []) => 0_usize.into(),
                    ("element_size", []) => ty.dtype.size().into(),
                    ("is_cpu", []) => true.into(),
                    ("is_floating_point", []) => ty.dtype.is_float().into(),
                    ("is_complex", []) => ty.dtype.is_complex().into(),
                    ("is_signed", []) => ty.dtype.is_signed().into(),
                    (_, []) if NEVER.split(' ').any(|own| own == name) => false.into(),
                    ("requires_grad", []) => {
                        self.spend(self.recorder.node_count() / 16)?;
                        subject.tensor().is_ok_and(|x| self.recorder.requires_grad(x)).into()
                    }
                    ("is_contiguous", _) => {
                        self.spend(self.recorder.node_count() * 16)?;
                        let format = rest.first().map_or(Ok(0), |(_, format)| integer(format))?;
                        self.is_contiguous(subject, format)?.into()
                    }
                    _ => return Ok(None),
                }));
            }
        };
        self.call_op(op, operands, at).map(Some)
    }

    /// `format` is a position in `c10::MemoryFormat`.
    fn is_contiguous(&self, tensor: &Value, format: i64) -> Result<bool> {
        let Value::Tensor(tensor) = *tensor else { return Ok(true) };
        let mut layout = self.recorder.layout(tensor).ok_or_else(|| {
            unsupported!(
                "the code asks whether a tensor is contiguous, which depends on strides that cannot \
                 be known; call contiguous() without asking"
            )
        })?;
        // The channels-last formats are 2 and 3, for ranks 4 and 5.
        if format >= 2 {
            if layout.shape.len() as i64 - 2 != format {
                return Ok(false);
            }
            layout.shape[1..].rotate_left(1);
            layout.strides[1..].rotate_left(1);
        }
        Ok(layout.is_contiguous())
    }

    /// `torch.equal` and `torch.allclose`, which give a Python `bool`.
    fn all_close(&mut self, name: &str, arguments: &Arguments, at: &Location) -> Result<Value> {
        let shape = |value: &Value| value.tensor().ok().map(|x| &self.recorder.ty(x).shape);
        if name == "equal"
            && shape(&arguments[0].1).zip(shape(&arguments[1].1)).is_some_and(|(a, b)| a != b)
        {
            return Ok(false.into());
        }
        let op = if name == "equal" { "aten.eq" } else { "aten.isclose" };
        let each = self.call_op(op, arguments.clone(), at)?;
        let all = self.recorder.apply("aten.all", [each], at)?;
        self.recorder.apply("aten.Bool", [all], at)
    }

    /// `torch.tensor` of a number or of nested lists, and `torch.as_tensor`.
    fn tensor_of(&mut self, data: Value, dtype: Option<DType>, at: &Location) -> Result<Value> {
        if let Value::Tensor(_) | Value::Boxed { .. } | Value::Unknown = data {
            let Some(dtype) = dtype else { return Ok(data) };
            return self.recorder.apply("aten.to", [data, Value::DType(dtype)], at);
        }
        let (mut shape, mut numbers) = (Vec::new(), vec![data]);
        while let Some(Value::List(first)) = numbers.first() {
            shape.push(first.len());
            let rows = numbers.into_iter().map(|row| row.unpack(shape[shape.len() - 1]));
            numbers = rows.collect::<Result<Vec<_>>>()?.concat();
        }
        if numbers.iter().any(Value::is_unknown) {
            return Ok(Value::Unknown);
        }
        let own = numbers.first().and_then(|number| self.recorder.number_dtype(number));
        let dtype = dtype.or(own.filter(|dtype| !dtype.is_float())).unwrap_or(DType::F32);
        let known = numbers.iter().map(|x| if let Value::Number(x) = x { Some(*x) } else { None });
        if let Some(known) = known.collect::<Option<Vec<_>>>() {
            let tensor = Tensor::from_scalars(TensorType::new(dtype, shape), &known)?;
            let constant = Value::Tensor(self.recorder.constant(tensor)?);
            return self.call_op("aten.clone", vec![(None, constant)], at);
        }
        let each = numbers.iter().map(|x| self.recorder.number_as(x, dtype, at).map(Value::Tensor));
        let each = Value::List(each.collect::<Result<_>>()?);
        let flat = self.call_op("aten.stack", vec![(None, each)], at)?;
        let shape = Value::List(shape.into_iter().map(Value::from).collect());
        self.recorder.apply("aten.view", [flat, shape], at)
    }

    /// `tensor.tolist()`
    pub(super) fn list_of(&mut self, tensor: &Value, at: &Location) -> Result<Value> {
        let ty = self.recorder.ty(tensor.tensor()?);
        ensure!(ty.shape.iter().all(|&size| size <= 1 << 12), "{ty} is too large to become a list");
        // Each element is several ops.
        let rank = ty.rank();
        self.spend(1000)?;
        if rank == 0 {
            return self.recorder.apply("aten.item", [tensor.clone()], at);
        }
        let Value::List(rows) = self.recorder.apply("aten.unbind", [tensor.clone()], at)? else {
            return Err(invalid!("the tensor cannot become a list"));
        };
        let rows = rows.iter().map(|row| self.list_of(row, at)).collect::<Result<_>>()?;
        self.add(Cell::List(rows))
    }
}

fn is_device(argument: &(Option<&str>, Value)) -> bool {
    matches!(argument, (Some("device"), Value::String(_)))
}

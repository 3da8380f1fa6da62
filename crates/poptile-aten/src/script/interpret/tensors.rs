//! What TorchScript does with tensors besides ops: their properties, and conversions from and to lists.

use poptile_graph::{
    DType, Location, Result, Tensor, TensorType, broadcast_shapes, ensure, invalid, unsupported,
};

use super::{Arguments, Interpreter, STEPS_OF_AN_OP, integer};
use crate::dtypes;
use crate::ops::promote;
use crate::record::Value;
use crate::script::heap::Cell;
use crate::strides::Geometry;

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
                let is_empty = self.items(data)?.is_some_and(|items| items.is_empty());
                let dtype = match dtype.is_none() && is_empty {
                    true => Some(match self.item_type(data)? {
                        "int" => DType::I64,
                        "bool" => DType::Bool,
                        "float" => DType::F32,
                        _ => {
                            return Err(unsupported!(
                                "an empty list of lists shows no dtype; give one"
                            ));
                        }
                    }),
                    false => dtype,
                };
                let data = self.by_value(data)?;
                return self.tensor_of(data, dtype, at).map(Some);
            }
            ("broadcast_shapes" | "_infer_size", _) => return self.broadcast(arguments).map(Some),
            ("promote_types", [(_, a), (_, b)]) => {
                let [a, b] = [a, b].map(|code| dtypes::from_script(integer(code)?));
                return Ok(Some(code_of(promote(a?, b?)?)));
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
        if let "nbytes" | "is_same_size" | "equal" | "stride" | "storage_offset" = name {
            let tensors: Vec<_> = arguments.iter().flat_map(|(_, x)| x.tensor()).collect();
            self.recorder.ensure_fixed(&tensors, &format!("`{name}`"))?;
        }
        let op = match (name, rest) {
            ("data", []) => "aten.detach",
            ("shape", []) => "aten.size",
            ("cpu", []) => return Ok(Some(subject.clone())),
            ("ndim", []) => "aten.dim",
            ("T", []) => "aten.numpy_T",
            ("H", []) => "aten.matrix_H",
            ("equal" | "allclose", [_, ..]) => {
                return self.all_close(name, arguments, at).map(Some);
            }
            ("_shape_as_tensor", []) => {
                let shape = self.recorder.apply("aten.size", [subject.clone()], at)?;
                return self.tensor_of(shape, Some(DType::I64), at).map(Some);
            }
            _ => return self.property(name, subject, &ty, rest.first().map(|(_, x)| x)),
        };
        self.call_op(op, vec![(None, subject.clone())], at).map(Some)
    }

    fn property(
        &mut self,
        name: &str,
        tensor: &Value,
        ty: &TensorType,
        argument: Option<&Value>,
    ) -> Result<Option<Value>> {
        Ok(Some(match (name, argument) {
            ("dtype", None) => code_of(ty.dtype),
            ("device", None) => Value::String("cpu".to_owned()),
            ("layout", None) => 0_usize.into(),
            ("element_size" | "itemsize", None) => ty.dtype.size().into(),
            ("nbytes", None) => ty.bytes().into(),
            ("is_cpu", None) => true.into(),
            ("is_floating_point", None) => ty.dtype.is_float().into(),
            ("is_complex", None) => ty.dtype.is_complex().into(),
            ("is_signed", None) => ty.dtype.is_signed().into(),
            (_, None) if NEVER.split(' ').any(|own| own == name) => false.into(),
            ("is_same_size", Some(Value::Tensor(other))) => {
                (ty.shape == self.recorder.ty(*other).shape).into()
            }
            ("requires_grad", None) => {
                self.spend(self.recorder.node_count())?;
                tensor.tensor().is_ok_and(|x| self.recorder.requires_grad(x)).into()
            }
            ("is_contiguous", format) => {
                is_contiguous(self.layout(tensor)?, format.map_or(Ok(0), integer)?).into()
            }
            ("storage_offset", None) => self.layout(tensor)?.offset.into(),
            ("stride", axis) => {
                let strides: Vec<_> =
                    self.layout(tensor)?.strides.into_iter().map(Value::from).collect();
                match axis {
                    Some(axis) => Value::List(strides).item(axis)?,
                    None => self.add(Cell::List(strides))?,
                }
            }
            _ => return Ok(None),
        }))
    }

    fn layout(&mut self, tensor: &Value) -> Result<Geometry> {
        let Value::Tensor(tensor) = *tensor else { return Ok(Geometry::row_major(&[])) };
        self.spend(self.recorder.node_count() * STEPS_OF_AN_OP)?;
        self.has_read_strides = true;
        self.recorder.layout(tensor).ok_or_else(|| {
            unsupported!(
                "the code asks for a tensor's strides, or whether it is contiguous, and that cannot \
                 be known here; call contiguous() first"
            )
        })
    }

    /// The shape to which the arguments broadcast.
    fn broadcast(&mut self, shapes: &Arguments) -> Result<Value> {
        let mut common = Vec::new();
        for (_, shape) in shapes {
            let sizes = self.items(shape)?.ok_or_else(|| invalid!("a shape is expected"))?;
            let size =
                |size| usize::try_from(integer(size)?).map_err(|_| invalid!("a size is negative"));
            common =
                broadcast_shapes(&common, &sizes.iter().map(size).collect::<Result<Vec<_>>>()?)?;
        }
        self.add(Cell::List(common.into_iter().map(Value::from).collect()))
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
        if dtype.or(own).is_none() {
            return Err(unsupported!("a list of empty lists shows no dtype; give one"));
        }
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
        self.recorder.ensure_fixed(&[tensor.tensor()?], "`tolist`")?;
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

/// TorchScript has numbers for dtypes.
pub(super) fn code_of(dtype: DType) -> Value {
    Value::Number(dtype.codes().script.into())
}

/// `format` is a position in `c10::MemoryFormat`, where 2 and 3 are channels-last for ranks 4 and 5.
fn is_contiguous(mut layout: Geometry, format: i64) -> bool {
    if format >= 2 {
        if layout.shape.len() as i64 - 2 != format {
            return false;
        }
        layout.shape[1..].rotate_left(1);
        layout.strides[1..].rotate_left(1);
    }
    layout.is_contiguous()
}

fn is_device(argument: &(Option<&str>, Value)) -> bool {
    matches!(argument, (Some("device"), Value::String(_)))
}

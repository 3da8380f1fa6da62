//! Recording an aten graph from Python.

use poptile::{Location, Model};
use poptile_aten::{Operand, Recorded, Recording};
use poptile_graph::{InputKind, Scalar, invalid};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString};

use crate::errors::{exception, guarded};
use crate::executable::Graph;
use crate::tensors::{Data, Type, borrow, tensor_type, tensor_types};

/// A module path, a source line, and attributes.
type Place = (String, String, Vec<(String, String)>);

fn location((scope, source, attributes): Place) -> Location {
    Location::new(&scope, &source).with_attributes(attributes)
}

fn location_within(place: Place, op: Option<&str>) -> Location {
    let location = location(place);
    op.map(|op| location.within(op)).unwrap_or(location)
}

#[pyclass(frozen, module = "poptile._native")]
pub struct DType(poptile::DType);

#[pymethods]
impl DType {
    #[new]
    fn new(name: &str) -> PyResult<DType> {
        guarded(|| name.parse().map(DType))
    }
}

#[pyclass(frozen, from_py_object, module = "poptile._native")]
#[derive(Clone)]
pub struct Value(Recorded);

fn unwrapped(values: Vec<Value>) -> Vec<Recorded> {
    values.into_iter().map(|value| value.0).collect()
}

fn wrapped(values: Vec<Recorded>) -> Vec<Value> {
    values.into_iter().map(Value).collect()
}

/// A number that only the tiles know, as a function of sizes and other numbers.
#[pyclass(frozen, module = "poptile._native")]
pub struct Computed(Operand);

#[pymethods]
impl Computed {
    #[new]
    fn new(function: String, arguments: Vec<Bound<PyAny>>) -> PyResult<Computed> {
        let arguments = arguments.iter().map(|argument| operand(argument, 0));
        Ok(Computed(Operand::Computed(function, arguments.collect::<PyResult<_>>()?)))
    }

    #[staticmethod]
    fn size(formula: String) -> Computed {
        Computed(Operand::Size(formula))
    }
}

#[pyclass(frozen, module = "poptile._native")]
pub struct Region(poptile_aten::Region);

/// No op takes lists that nest deeper than `depth` allows.
fn operand(object: &Bound<PyAny>, depth: usize) -> PyResult<Operand> {
    Ok(if let Ok(value) = object.cast::<Value>() {
        Operand::Tensor(value.get().0)
    } else if let Ok(number) = object.cast::<Computed>() {
        number.get().0.clone()
    } else if object.is_none() {
        Operand::None
    } else if object.is_instance_of::<PyBool>() {
        Operand::Number(Scalar::Bool(object.extract()?))
    } else if object.is_instance_of::<PyInt>() {
        let number =
            object.extract().map_err(|_| exception(invalid!("{object} does not fit 64 bits")))?;
        Operand::Number(Scalar::Int(number))
    } else if object.is_instance_of::<PyFloat>() {
        Operand::Number(Scalar::Float(object.extract()?))
    } else if object.is_instance_of::<PyString>() {
        Operand::String(object.extract()?)
    } else if let Ok(dtype) = object.cast::<DType>() {
        Operand::DType(dtype.get().0)
    } else {
        let inner = depth
            .checked_sub(1)
            .ok_or_else(|| exception(invalid!("an argument nests too deep")))?;
        Operand::List(
            object.try_iter()?.map(|item| operand(&item?, inner)).collect::<PyResult<_>>()?,
        )
    })
}

/// A result with its dtype, its shape, and the formula of each size that depends on data.
type Typed = (Value, String, Vec<usize>, Vec<Option<String>>);

/// Each with its keyword, if it has one.
type Arguments<'py> = Vec<(Option<String>, Bound<'py, PyAny>)>;

fn operands(arguments: Arguments) -> PyResult<Vec<(Option<String>, Operand)>> {
    arguments.into_iter().map(|(name, object)| Ok((name, operand(&object, 4)?))).collect()
}

#[pyclass(module = "poptile._native")]
pub struct Recorder(Recording);

#[pymethods]
impl Recorder {
    #[new]
    fn new() -> Recorder {
        Recorder(Recording::default())
    }

    fn input(&mut self, name: &str, kind: &str, r#type: Type, is_strided: bool) -> PyResult<Value> {
        guarded(|| {
            let kind = match kind {
                "data" => InputKind::Data,
                "parameter" => InputKind::Parameter,
                "buffer" => InputKind::Buffer,
                _ => return Err(invalid!("there is no kind of input `{kind}`")),
            };
            self.0.input(name, kind, tensor_type(r#type)?, is_strided).map(Value)
        })
    }

    fn constant(&mut self, data: Data) -> PyResult<Value> {
        let tensor = borrow(data)?;
        guarded(|| self.0.constant(tensor.view().to_tensor()?).map(Value))
    }

    #[staticmethod]
    fn has_rule(name: &str) -> bool {
        Recording::has_rule(name)
    }

    #[pyo3(signature = (name, arguments, results, place, part_of=None))]
    fn call(
        &mut self,
        name: &str,
        arguments: Arguments,
        results: Vec<Type>,
        place: Place,
        part_of: Option<&str>,
    ) -> PyResult<Vec<Value>> {
        let (arguments, location) = (operands(arguments)?, location_within(place, part_of));
        guarded(|| self.0.call(name, &arguments, &tensor_types(results)?, &location).map(wrapped))
    }

    fn call_untyped(
        &mut self,
        name: &str,
        arguments: Arguments,
        place: Place,
        part_of: Option<&str>,
    ) -> PyResult<Vec<Typed>> {
        let (arguments, location) = (operands(arguments)?, location_within(place, part_of));
        let results = guarded(|| self.0.call_untyped(name, &arguments, &location))?.into_iter();
        Ok(results
            .map(|it| (Value(it.handle), it.ty.dtype.to_string(), it.ty.shape, it.formulas))
            .collect())
    }

    fn begin_region(&mut self, inputs: Vec<Type>) -> PyResult<Vec<Value>> {
        guarded(|| self.0.begin_region(&tensor_types(inputs)?).map(wrapped))
    }

    fn end_region(&mut self, outputs: Vec<Value>) -> PyResult<Region> {
        guarded(|| self.0.end_region(&unwrapped(outputs)).map(Region))
    }

    fn for_loop(
        &mut self,
        count: usize,
        body: &Region,
        inputs: Vec<Value>,
        place: Place,
    ) -> PyResult<Vec<Value>> {
        guarded(|| {
            self.0.for_loop(count, &body.0, &unwrapped(inputs), &location(place)).map(wrapped)
        })
    }

    fn while_loop(
        &mut self,
        condition: Value,
        body: &Region,
        inputs: Vec<Value>,
        place: Place,
    ) -> PyResult<Vec<Value>> {
        let (inputs, place) = (unwrapped(inputs), location(place));
        guarded(|| self.0.while_loop(condition.0, &body.0, &inputs, &place).map(wrapped))
    }

    fn cond(
        &mut self,
        condition: Value,
        then: (PyRef<Region>, Vec<Value>),
        otherwise: (PyRef<Region>, Vec<Value>),
        place: Place,
    ) -> PyResult<Vec<Value>> {
        let (first, second) = (unwrapped(then.1), unwrapped(otherwise.1));
        let sides = [(&then.0.0, &first[..]), (&otherwise.0.0, &second[..])];
        guarded(|| self.0.cond(condition.0, sides, &location(place)).map(wrapped))
    }

    fn custom_gradient(
        &mut self,
        values: Vec<Value>,
        inputs: Vec<Value>,
        backward: &Region,
        place: Place,
    ) -> PyResult<Vec<Value>> {
        let (values, inputs, at) = (unwrapped(values), unwrapped(inputs), location(place));
        guarded(|| self.0.custom_gradient(&values, &inputs, &backward.0, &at).map(wrapped))
    }

    fn host_call(
        &mut self,
        function: &str,
        inputs: Vec<Value>,
        results: Vec<Type>,
        place: Place,
    ) -> PyResult<Vec<Value>> {
        guarded(|| {
            self.0
                .host_call(function, &unwrapped(inputs), &tensor_types(results)?, &location(place))
                .map(wrapped)
        })
    }

    fn finish(&mut self, outputs: Vec<Value>) -> PyResult<Graph> {
        guarded(|| {
            Ok(Graph(Model::from_aten(std::mem::take(&mut self.0).finish(&unwrapped(outputs))?)))
        })
    }
}

//! Tensors across the boundary, through the buffer protocol and without copies.

#![allow(unsafe_code, reason = "the buffer protocol deals in pointers")]

use std::ffi::c_int;

use poptile::{Tensor, TensorType};
use poptile_graph::{SharedBytes, ensure};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors::guarded;

/// A dtype's name and a shape.
pub type Type = (String, Vec<usize>);

/// Those, and an object with the elements as bytes.
pub type Data<'py> = (String, Vec<usize>, Bound<'py, PyAny>);

pub fn tensor_type((dtype, shape): Type) -> poptile::Result<TensorType> {
    Ok(TensorType::new(dtype.parse()?, shape))
}

pub fn tensor_types(types: Vec<Type>) -> poptile::Result<Vec<TensorType>> {
    types.into_iter().map(tensor_type).collect()
}

/// A tensor that shares the object's memory, and keeps the object alive.
pub fn borrow((dtype, shape, object): Data) -> PyResult<Tensor> {
    let bytes = Borrowed::new(&object)?;
    guarded(|| Tensor::from_shared(tensor_type((dtype, shape))?, SharedBytes::new(bytes)))
}

/// The contiguous bytes of a Python object.
pub struct Borrowed(PyUntypedBuffer);

impl Borrowed {
    pub fn new(object: &Bound<PyAny>) -> PyResult<Borrowed> {
        let buffer = PyUntypedBuffer::get(object)?;
        guarded(|| {
            ensure!(buffer.is_c_contiguous(), "a tensor's bytes are not contiguous");
            Ok(Borrowed(buffer))
        })
    }
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        if self.0.len_bytes() == 0 {
            return &[];
        }
        // SAFETY: the exporter keeps these contiguous bytes in place while the buffer is held. As
        // with any PyTorch op, the user must not write to a tensor from another thread during a call.
        unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), self.0.len_bytes()) }
    }
}

/// The bytes of Python objects that may be written to, and of which no two overlap.
pub struct Writable(Vec<Borrowed>);

impl Writable {
    pub fn new(objects: &[Bound<PyAny>]) -> PyResult<Writable> {
        let buffers: Vec<_> = objects.iter().map(Borrowed::new).collect::<PyResult<_>>()?;
        let mut ranges: Vec<_> = buffers.iter().map(|it| it.as_ref().as_ptr_range()).collect();
        ranges.sort_by_key(|range| range.start);
        let are_apart = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
        let are_writable = buffers.iter().all(|it| !it.0.readonly() && it.0.len_bytes() > 0);
        guarded(|| {
            ensure!(are_apart, "two tensors that a call changes share memory; clone one of them");
            ensure!(are_writable, "a tensor's bytes cannot be written to");
            Ok(Writable(buffers))
        })
    }

    pub fn slices(&mut self) -> impl Iterator<Item = &mut [u8]> {
        // SAFETY: as in `Borrowed::as_ref`; and `new` has found them writable and apart.
        self.0.iter_mut().map(|Borrowed(buffer)| unsafe {
            std::slice::from_raw_parts_mut(buffer.buf_ptr().cast(), buffer.len_bytes())
        })
    }
}

/// A tensor whose bytes nothing else refers to, so that Python may write to them.
#[pyclass(frozen, module = "poptile._native")]
pub struct Array(Tensor);

impl Array {
    /// Takes over a tensor that the simulator has just made.
    pub fn of_fresh(tensor: &Tensor) -> Array {
        Array(tensor.clone())
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = this.get().0.as_bytes();
        let (start, length) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as ffi::Py_ssize_t);
        // SAFETY: Python passes a valid view, which takes a reference to `this` and so keeps the
        // bytes alive. They are on the heap, and Rust does not read them again.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, length, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

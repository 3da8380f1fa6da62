//! Host tensors: contiguous, row-major, little-endian.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use crate::{DType, Element, Error, Result, Scalar, TensorType, invalid};

/// Parameters and buffers by name. Graphs hold the names alone.
pub type Weights = BTreeMap<String, Tensor>;

/// An immutable tensor on the host. Cloning shares the data.
#[derive(Clone)]
pub struct Tensor {
    ty: TensorType,
    /// Aligned for the dtype, and exactly as long as `ty` says.
    data: SharedBytes,
}

impl Tensor {
    /// A tensor of the given shape with a copy of `values`, in row-major order.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Tensor> {
        TensorView::new(shape, values)?.to_tensor()
    }

    /// A tensor with a copy of `bytes`, which hold its elements in row-major order, little-endian.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
        TensorView::from_bytes(dtype, shape, bytes)?.to_tensor()
    }

    /// A tensor that shares `data`, or copies it if it is not aligned for the dtype.
    #[doc(hidden)]
    pub fn from_shared(ty: TensorType, data: SharedBytes) -> Result<Tensor> {
        let view = TensorView::from_bytes(ty.dtype, &ty.shape, &data)?;
        if data.as_ptr().addr().is_multiple_of(ty.dtype.part().size()) {
            Ok(Tensor { ty, data })
        } else {
            view.to_tensor()
        }
    }

    /// A tensor of `values`, each converted to the dtype. Complex elements take two values each,
    /// or one each if they have no imaginary parts.
    #[doc(hidden)]
    pub fn from_scalars(ty: TensorType, values: &[Scalar]) -> Result<Tensor> {
        let part = ty.dtype.part().size();
        let width = if values.len() == ty.elements() { ty.dtype.size() } else { part };
        let bytes = |value: &Scalar| {
            value.to_bytes(ty.dtype).into_iter().take(part).chain(std::iter::repeat(0)).take(width)
        };
        Tensor::from_bytes(ty.dtype, &ty.shape, &values.iter().flat_map(bytes).collect::<Vec<_>>())
    }

    /// The dtype and shape.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// The elements as bytes: row-major, little-endian.
    pub fn as_bytes(&self) -> &[u8] {
        &self.data
    }

    /// The bytes, for sharing with another tensor.
    #[doc(hidden)]
    pub fn shared_bytes(&self) -> &SharedBytes {
        &self.data
    }

    /// The elements in row-major order. `T` must match the dtype.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        if T::DTYPE != self.dtype() {
            return Err(invalid!("a tensor of type {} was read as {}", self.ty, T::DTYPE));
        }
        bytemuck::checked::try_cast_slice(&self.data)
            .map_err(|_| invalid!("a bool tensor holds a byte other than 0 or 1"))
    }

    /// The elements in row-major order, whatever the dtype. A complex one gives its two parts.
    #[doc(hidden)]
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        let dtype = self.dtype().part();
        self.data.chunks_exact(dtype.size()).map(move |bytes| Scalar::from_bytes(dtype, bytes))
    }

    /// The elements in row-major order, converted to `f64`. A complex one gives its two parts.
    pub fn to_f64_vec(&self) -> Vec<f64> {
        let convert = |value: Scalar| match self.dtype() {
            DType::U64 => value.to_i64() as u64 as f64,
            _ => value.to_f64(),
        };
        self.scalars().map(convert).collect()
    }

    /// The same bytes as real numbers: a complex tensor gets a last axis of 2 for its parts.
    pub fn as_real(&self) -> Result<Tensor> {
        Tensor::from_shared(self.ty.as_real(), self.data.clone())
    }

    /// The inverse of [`Tensor::as_real`], for `f32` or `f64` with a last axis of 2.
    pub fn as_complex(&self) -> Result<Tensor> {
        let shape = &self.shape()[..self.ty.rank().saturating_sub(1)];
        let ty = TensorType::new(self.dtype().complex(), shape);
        if ty.as_real() != self.ty {
            return Err(invalid!("a tensor of type {} is not pairs of f32 or f64", self.ty));
        }
        Tensor::from_shared(ty, self.data.clone())
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { ty: self.ty.clone(), data: &self.data }
    }
}

impl TensorType {
    /// The type that [`Tensor::as_real`] gives.
    #[doc(hidden)]
    pub fn as_real(&self) -> TensorType {
        let parts = self.dtype.is_complex().then_some(2);
        TensorType::new(self.dtype.part(), [&self.shape[..], parts.as_slice()].concat())
    }
}

/// Tensors are equal when their types and bits are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.as_bytes() == other.as_bytes()
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.ty, self.as_bytes()).hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let values = self.scalars().take(SHOWN).map(|value| value.shortest(self.dtype()));
        let more = if self.scalars().len() > SHOWN { ", ..." } else { "" };
        write!(f, "{} [{}{more}]", self.ty, crate::wording::join(values, ", "))
    }
}

/// A borrowed tensor: contiguous and row-major.
#[derive(Clone, Debug)]
pub struct TensorView<'a> {
    ty: TensorType,
    data: &'a [u8],
}

impl<'a> TensorView<'a> {
    /// Borrows `values`, in row-major order, as a tensor of the given shape.
    pub fn new<T: Element>(shape: &[usize], values: &'a [T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// Borrows `data`, which holds the elements in row-major order, little-endian.
    pub fn from_bytes(dtype: DType, shape: &[usize], data: &'a [u8]) -> Result<Self> {
        let ty = TensorType::new(dtype, shape);
        ty.check_limits()?;
        if data.len() != ty.bytes() {
            let (needed, given) = (ty.bytes(), data.len());
            return Err(invalid!("a tensor of type {ty} takes {needed} bytes, but got {given}"));
        }
        Ok(TensorView { ty, data })
    }

    /// The dtype and shape.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The elements as bytes: row-major, little-endian.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.data
    }

    /// Copies the elements into a tensor of their own.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let mut buffer = Buffer::zeroed(self.data.len())?;
        buffer.copy_from_slice(self.data);
        Ok(Tensor { ty: self.ty.clone(), data: SharedBytes::new(buffer) })
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

/// A range of an immutable allocation, such as a mapped file. Cloning shares it.
#[derive(Clone)]
pub struct SharedBytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl SharedBytes {
    /// All the bytes of `owner`.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        SharedBytes { range: 0..owner.as_ref().len(), owner: Arc::new(owner) }
    }

    /// `length` bytes from `start`, if they are in range.
    pub fn slice(&self, start: usize, length: usize) -> Option<SharedBytes> {
        let end = start.checked_add(length).filter(|&end| end <= self.len())?;
        let range = self.range.start + start..self.range.start + end;
        Some(SharedBytes { owner: self.owner.clone(), range })
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Writable bytes, aligned for every dtype.
pub struct Buffer {
    words: Vec<u64>,
    length: usize,
}

impl Buffer {
    /// `length` zero bytes, or an error if the host cannot give them.
    pub fn zeroed(length: usize) -> Result<Buffer> {
        let words = bytemuck::allocation::try_zeroed_vec(length.div_ceil(8))
            .map_err(|()| Error::limit(format!("the host cannot allocate {length} bytes")))?;
        Ok(Buffer { words, length })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.length]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.length]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_length_or_dtype_is_an_error() {
        let error = Tensor::new(&[2, 2], &[1.0f32]).unwrap_err();
        assert_eq!(error.to_string(), "a tensor of type f32[2,2] takes 16 bytes, but got 4");
        assert!(Tensor::new(&[1], &[1.0f32]).unwrap().as_slice::<i32>().is_err());
        assert!(Tensor::new::<u8>(&[usize::MAX, 0, usize::MAX], &[]).is_err());
    }

    #[test]
    fn a_complex_tensor_is_pairs_of_reals() {
        let pairs = Tensor::new(&[2, 2], &[1.0f32, 2.0, 3.0, 4.0]).unwrap();
        let complex = pairs.as_complex().unwrap();
        assert_eq!(format!("{complex:?}"), "c64[2] [1.0, 2.0, 3.0, 4.0]");
        assert_eq!(complex.as_real().unwrap(), pairs);
        assert!(complex.as_complex().is_err() && complex.as_slice::<f64>().is_err());
        assert!(Tensor::new(&[2], &[1i32, 2]).unwrap().as_complex().is_err());
        let real = Tensor::from_scalars(TensorType::new(DType::C128, []), &[7.into()]).unwrap();
        assert_eq!(real.to_f64_vec(), [7.0, 0.0]);
    }

    #[test]
    fn misaligned_shared_bytes_are_copied() {
        let mut buffer = Buffer::zeroed(5).unwrap();
        buffer[1..].copy_from_slice(&1.5f32.to_le_bytes());
        let data = SharedBytes::new(buffer).slice(1, 4).unwrap();
        let tensor = Tensor::from_shared(TensorType::new(DType::F32, []), data).unwrap();
        assert_eq!(tensor.as_slice::<f32>().unwrap(), [1.5]);
    }
}

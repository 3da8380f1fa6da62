//! Types and tensors in serde's formats, for users of the library. Saved executables have their own.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{DType, Tensor, TensorType};

/// `["f32", [2, 3]]`
impl Serialize for TensorType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.dtype, &self.shape).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TensorType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (dtype, shape) = <(DType, Vec<usize>)>::deserialize(deserializer)?;
        let ty = TensorType::new(dtype, shape);
        ty.check_limits().map(|()| ty).map_err(D::Error::custom)
    }
}

/// Its type, and its bytes in base 64.
impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.ty(), BASE64_STANDARD.encode(self.as_bytes())).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (ty, text) = <(TensorType, String)>::deserialize(deserializer)?;
        let bytes = BASE64_STANDARD.decode(text).map_err(D::Error::custom)?;
        Tensor::from_bytes(ty.dtype, &ty.shape, &bytes).map_err(D::Error::custom)
    }
}

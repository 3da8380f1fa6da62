//! Telling whether a tensor's bytes have changed, without keeping a copy of them.

use pyo3::prelude::*;
use rayon::prelude::*;
use twox_hash::XxHash3_128;

use crate::errors::{exception, unwound};
use crate::fork::with_own_threads;
use crate::tensors::Borrowed;

/// What one thread hashes at a time. Less than this in all is not worth a second thread.
const CHUNK_BYTES: usize = 1 << 20;

/// A 128-bit hash of each buffer. It reads half the memory that a comparison with a copy would.
#[pyfunction]
pub fn digests(py: Python, buffers: Vec<Bound<PyAny>>) -> PyResult<Vec<u128>> {
    let buffers: Vec<_> = buffers.iter().map(Borrowed::new).collect::<PyResult<_>>()?;
    let bytes: Vec<&[u8]> = buffers.iter().map(AsRef::as_ref).collect();
    if bytes.iter().map(|bytes| bytes.len()).sum::<usize>() <= CHUNK_BYTES {
        return Ok(bytes.into_iter().map(digest).collect());
    }
    let all = || Ok(bytes.par_iter().with_max_len(1).map(|bytes| digest(bytes)).collect());
    py.detach(|| unwound(|| with_own_threads(all))).map_err(exception)
}

fn digest(bytes: &[u8]) -> u128 {
    if bytes.len() <= CHUNK_BYTES {
        return XxHash3_128::oneshot(bytes);
    }
    let chunks = bytes.par_chunks(CHUNK_BYTES).map(|it| XxHash3_128::oneshot(it).to_le_bytes());
    XxHash3_128::oneshot(chunks.collect::<Vec<_>>().as_flattened())
}

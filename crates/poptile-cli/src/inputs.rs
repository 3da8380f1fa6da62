//! Matching `--input` and `--shape` to a model's inputs.

use std::path::Path;

use poptile::{DType, Model, Tensor, TensorType};

use crate::Failure;
use crate::arguments::Common;

#[derive(Clone, Copy)]
enum Given<'a> {
    File(&'a str),
    Shape(&'a str),
}

/// The batches of one call.
pub fn batches(common: &Common) -> usize {
    common.device_iterations.get().saturating_mul(common.replicas.get())
}

/// The type of each input in one batch, and their values in one call if all are known.
pub fn resolve(
    model: &Model,
    common: &Common,
) -> Result<(Vec<TensorType>, Option<Vec<Tensor>>), Failure> {
    let (names, recorded) = (model.input_names(), model.input_types());
    let dtypes = model.input_dtypes();
    let slots = assign(&names, common)?;
    if slots.iter().all(Option::is_none)
        && let Some(samples) = model.sample_inputs()
    {
        let values = samples.iter().map(|sample| repeated(sample, batches(common)));
        let values = values.collect::<poptile::Result<_>>()?;
        return Ok((samples.iter().map(|sample| sample.ty().clone()).collect(), Some(values)));
    }
    let mut inputs = Vec::new();
    for (position, (name, slot)) in names.iter().zip(slots).enumerate() {
        let recorded = recorded.as_ref().map(|types| &types[position]);
        let dtype = dtypes.as_ref().map(|dtypes| dtypes[position]);
        inputs.push(match (slot, recorded) {
            (Some(Given::File(path)), _) => {
                let tensor = narrowed(poptile::npy::read(path)?, dtype)?;
                (one_batch(name, tensor.ty(), batches(common))?, Some(tensor))
            }
            (Some(Given::Shape(text)), _) => (parse_type(text, dtype)?, None),
            (None, Some(ty)) => (ty.clone(), None),
            (None, None) => {
                return Err(Failure::Usage(format!(
                    "the file does not record the type of `{name}`; give --input or --shape"
                )));
            }
        });
    }
    let (types, values): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
    Ok((types, values.into_iter().collect()))
}

/// A sample, once for each batch.
fn repeated(sample: &Tensor, batches: usize) -> poptile::Result<Tensor> {
    if batches == 1 {
        return Ok(sample.clone());
    }
    let mut shape = sample.shape().to_vec();
    match shape.first_mut() {
        Some(first) => *first = first.saturating_mul(batches),
        None => shape.push(batches),
    }
    let (mut bytes, length) = (Vec::new(), sample.as_bytes().len().saturating_mul(batches));
    bytes
        .try_reserve_exact(length)
        .map_err(|_| poptile::Error::limit("the batches do not fit the host"))?;
    bytes.extend(sample.as_bytes().iter().cycle().take(length));
    Tensor::from_bytes(sample.dtype(), &shape, &bytes)
}

fn one_batch(name: &str, all: &TensorType, batches: usize) -> Result<TensorType, Failure> {
    let mut ty = all.clone();
    match ty.shape.first_mut() {
        Some(first) if first.is_multiple_of(batches) => *first /= batches,
        None if batches == 1 => {}
        _ => {
            return Err(Failure::Refused(format!(
                "`{name}` is {all}, but its axis 0 must hold {batches} batches, one for each device \
                 iteration of each replica"
            )));
        }
    }
    Ok(ty)
}

/// Named arguments go to their inputs. The others fill the rest in order, files before shapes.
fn assign<'a>(names: &[String], common: &'a Common) -> Result<Vec<Option<Given<'a>>>, Failure> {
    let all = || {
        format!(
            "the model's inputs are: {}",
            if names.is_empty() { "none".into() } else { names.join(", ") }
        )
    };
    let mut slots = vec![None; names.len()];
    let mut unnamed = Vec::new();
    let files = common.input.iter().map(|text| (text, Given::File as fn(&'a str) -> Given<'a>));
    for (text, given) in files.chain(common.shape.iter().map(|text| (text, Given::Shape as _))) {
        // A file's own name may hold `=`.
        let Some((name, rest)) = text.split_once('=').filter(|_| !Path::new(text).exists()) else {
            unnamed.push(given(text));
            continue;
        };
        let position = names.iter().position(|known| known == name);
        let position = position
            .ok_or_else(|| Failure::Usage(format!("there is no input `{name}`; {}", all())))?;
        if slots[position].replace(given(rest)).is_some() {
            return Err(Failure::Usage(format!("the input `{name}` is given twice")));
        }
    }
    let mut free = slots.iter_mut().filter(|slot| slot.is_none());
    for given in unnamed {
        *free
            .next()
            .ok_or_else(|| Failure::Usage(format!("too many inputs are given; {}", all())))? =
            Some(given);
    }
    Ok(slots)
}

/// `1x3x224x224[:DTYPE]`, with no sizes for a scalar. The dtype defaults to the recorded one.
fn parse_type(text: &str, recorded: Option<DType>) -> Result<TensorType, Failure> {
    let (sizes, dtype) = match text.split_once(':') {
        Some((sizes, dtype)) => (
            sizes,
            dtype.parse().map_err(|error| Failure::Usage(format!("--shape {text}: {error}")))?,
        ),
        None => (text, recorded.unwrap_or(DType::F32)),
    };
    let shape: Result<Vec<usize>, _> =
        sizes.split('x').filter(|_| !sizes.is_empty()).map(str::parse).collect();
    let shape = shape
        .map_err(|_| Failure::Usage(format!("--shape {text}: write sizes as in 1x3x224x224")))?;
    Ok(TensorType::new(dtype, shape))
}

/// NumPy has no `bf16`, so such an input comes as `f32`, as such an output is written.
fn narrowed(tensor: Tensor, wanted: Option<DType>) -> poptile::Result<Tensor> {
    if tensor.dtype() != DType::F32 || wanted != Some(DType::BF16) {
        return Ok(tensor);
    }
    let values: Vec<_> = tensor.as_slice()?.iter().copied().map(poptile::bf16::from_f32).collect();
    Tensor::new(tensor.shape(), &values)
}

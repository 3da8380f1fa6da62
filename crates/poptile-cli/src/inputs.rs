//! Matching `--input` and `--shape` to a model's inputs.

use std::path::Path;

use clap::Args;
use poptile::{DType, Model, Stage, Tensor, TensorType, arrays, suggestion};

use crate::Failure;
use crate::arguments::{Common, Tuning};
use crate::output::note;

/// What a file says of its inputs.
pub struct Wanted {
    pub names: Vec<String>,
    pub types: Option<Vec<TensorType>>,
    pub dtypes: Option<Vec<DType>>,
    pub samples: Option<Vec<Tensor>>,
    /// How many of them one call joins on axis 0.
    pub batches: usize,
}

impl Wanted {
    pub fn by(model: &Model, tuning: &Tuning) -> Wanted {
        Wanted {
            names: model.input_names(),
            types: model.input_types(),
            dtypes: model.input_dtypes(),
            samples: model.sample_inputs(),
            batches: tuning.device_iterations.saturating_mul(tuning.replicas).get(),
        }
    }
}

#[derive(Clone)]
enum Given<'a> {
    Value(Tensor),
    Shape(&'a str),
}

/// What `--input` and `--shape` give. A file is read once, since it may be a pipe.
pub struct Offered<'a> {
    /// Each with whether the command line names it.
    arrays: Vec<(Key, bool, poptile::Result<Tensor>)>,
    shapes: Vec<(Option<&'a str>, &'a str)>,
}

impl<'a> Offered<'a> {
    pub fn read(common: &'a Common<impl Args>) -> Result<Offered<'a>, Failure> {
        let mut arrays = Vec::new();
        for (name, path) in common.input.iter().map(|text| labelled(text)) {
            let found = chosen(name, path)?.into_iter();
            arrays.extend(found.map(|(key, tensor)| (key, name.is_some(), tensor)));
        }
        Ok(Offered { arrays, shapes: common.shape.iter().map(|text| labelled(text)).collect() })
    }

    /// The model that also takes those of its optional inputs that are named here. As in Python,
    /// values that are left over go to the next parameters of a scripted `forward`.
    pub fn overriding(&self, model: &Model) -> poptile::Result<Model> {
        let (required, mut optional) = (model.input_names(), model.optional_input_names());
        let keys = self.arrays.iter().map(|((key, _), ..)| key.as_deref());
        let keys: Vec<_> = keys.chain(self.shapes.iter().map(|&(name, _)| name)).collect();
        let is_named = |name: &String| keys.contains(&Some(name));
        let unnamed = keys.iter().filter(|key| key.is_none()).count();
        let mut left_over = match model.first_stage() {
            Stage::Aten => unnamed.saturating_sub(required.iter().filter(|x| !is_named(x)).count()),
            _ => 0,
        };
        optional.retain(|name| {
            let is_taken = !is_named(name) && left_over > 0;
            left_over -= usize::from(is_taken);
            is_taken || is_named(name)
        });
        model.with_optional_inputs(optional)
    }
}

/// The type of each input in one batch, and their values in one call if all are known.
pub fn resolve(
    Wanted { names, types, dtypes, samples, batches }: &Wanted,
    offered: Offered,
) -> Result<(Vec<TensorType>, Option<Vec<Tensor>>), Failure> {
    let slots = assign(names, offered)?;
    if let Some(samples) = samples.as_ref().filter(|_| slots.iter().all(Option::is_none)) {
        let values = samples.iter().map(|sample| repeated(sample, *batches));
        let values = values.collect::<poptile::Result<_>>()?;
        return Ok((samples.iter().map(|sample| sample.ty().clone()).collect(), Some(values)));
    }
    let mut inputs = Vec::new();
    for (position, (name, slot)) in names.iter().zip(slots).enumerate() {
        let recorded = types.as_ref().map(|types| &types[position]);
        let dtype = dtypes.as_ref().map(|dtypes| dtypes[position]);
        inputs.push(match (slot, recorded) {
            (Some(Given::Value(tensor)), _) => {
                let tensor = converted(name, tensor, dtype)?;
                (one_batch(name, tensor.ty(), *batches)?, Some(tensor))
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

/// Named values go to their inputs. The others fill the rest in order, files before shapes.
fn assign<'a>(names: &[String], offered: Offered<'a>) -> Result<Vec<Option<Given<'a>>>, Failure> {
    let all = if names.is_empty() { "none".into() } else { names.join(", ") };
    let unknown = |name: &str| {
        let nearest = suggestion(name, names);
        Failure::Usage(format!(
            "there is no input `{name}`{nearest}; the model's inputs are: {all}"
        ))
    };
    let (mut given, mut spare) = (Vec::new(), Vec::new());
    for (key, is_named, tensor) in offered.arrays {
        match key {
            (Some(key), _) if is_named && !names.contains(&key) => return Err(unknown(&key)),
            (Some(key), false) if !names.contains(&key) => spare.push(key),
            (key, _) => given.push((key.filter(|key| names.contains(key)), Given::Value(tensor?))),
        }
    }
    let shapes = offered.shapes.into_iter();
    given.extend(shapes.map(|(name, text)| (name.map(str::to_owned), Given::Shape(text))));

    let mut slots = vec![None; names.len()];
    given.sort_by_key(|(name, _)| name.is_none());
    for (name, value) in given {
        let position = match &name {
            Some(name) => names.iter().position(|known| known == name).ok_or_else(|| unknown(name)),
            None => slots.iter().position(Option::is_none).ok_or_else(|| {
                Failure::Usage(format!("too many inputs are given; the model's inputs are: {all}"))
            }),
        }?;
        if slots[position].replace(value).is_some() {
            return Err(Failure::Usage(format!("the input `{}` is given twice", names[position])));
        }
    }
    // Labels are often saved beside the inputs. But if an input is lacking, a key is misspelt.
    match spare.iter().max_by_key(|key| !suggestion(key, names).is_empty()) {
        Some(key) if slots.iter().any(Option::is_none) => return Err(unknown(key)),
        Some(_) => note(&format!("the model has no use for {}", spare.join(", ").escape_debug())),
        None => {}
    }
    Ok(slots)
}

/// Splits `NAME=REST`. A file's own name may hold `=`.
fn labelled(text: &str) -> (Option<&str>, &str) {
    match text.split_once('=').filter(|_| !Path::new(text).exists()) {
        Some((name, rest)) => (Some(name), rest),
        None => (None, text),
    }
}

/// An array's name, and whether it is alone in its file.
type Key = (Option<String>, bool);

/// The arrays of a file, or the one for the input `name`: its only one, or the one of that name.
/// One that cannot be read is an error only if it is used.
fn chosen(name: Option<&str>, path: &str) -> Result<Vec<(Key, poptile::Result<Tensor>)>, Failure> {
    let mut all = arrays::read_each(path)?;
    let is_alone = all.len() == 1;
    if let Some(name) = name {
        all.retain(|(key, _)| is_alone || key.as_deref() == Some(name));
        all.iter_mut().for_each(|(key, _)| *key = Some(name.to_owned()));
    }
    if all.is_empty() {
        let which = name.map(|name| format!(" `{name}`")).unwrap_or_default();
        return Err(Failure::Refused(format!("{path} holds no array{which}")));
    }
    Ok(all.into_iter().map(|(key, tensor)| ((key, is_alone), tensor)).collect())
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

fn converted(name: &str, tensor: Tensor, wanted: Option<DType>) -> poptile::Result<Tensor> {
    let (given, Some(wanted)) = (tensor.dtype(), wanted.filter(|&x| x != tensor.dtype())) else {
        return Ok(tensor);
    };
    let tensor = arrays::convert(&tensor, wanted).map_err(|error| {
        error.context(format!("the input `{name}` is {}, but must be {wanted}", tensor.ty()))
    })?;
    note(&format!("the input `{name}` is converted from {given} to {wanted}"));
    Ok(tensor)
}

//! Cutting the padding off outputs whose shapes depend on data.

use std::collections::BTreeMap;

use poptile_graph::{Error, Result, Tensor, TensorType, ensure, invalid, row_major_strides};
use poptile_ipu::Port;
use poptile_ir::counted::CountOutput;

/// For each counted axis of an output, its length in each batch of a call.
type Lengths<'a> = BTreeMap<usize, &'a [i64]>;

/// The outputs of these `ports` without their padding, and without those that are lengths.
pub(crate) fn trimmed(outputs: Vec<Tensor>, ports: &[Port]) -> Result<Vec<Tensor>> {
    let mut lengths = BTreeMap::<usize, Lengths>::new();
    for (tensor, port) in outputs.iter().zip(ports) {
        if let Some(CountOutput { output, axis }) = CountOutput::named(&port.name) {
            lengths.entry(output).or_default().insert(axis, tensor.as_slice()?);
        }
    }
    let shown = outputs.iter().zip(ports).enumerate();
    let shown = shown.filter(|(_, (_, port))| CountOutput::named(&port.name).is_none());
    let trim =
        |(position, (tensor, port)): (usize, (&Tensor, &Port))| match lengths.get(&position) {
            Some(lengths) => joined(tensor, lengths)
                .map_err(|e| e.context(format!("the output `{}`", port.name))),
            None => Ok(tensor.clone()),
        };
    shown.map(trim).collect()
}

/// The batches of a call are joined on axis 0, as they would be without padding.
fn joined(padded: &Tensor, lengths: &Lengths) -> Result<Tensor> {
    let (mut room, batches) =
        (padded.shape().to_vec(), lengths.values().next().map_or(1, |x| x.len()));
    let fits = |(&axis, each): (&usize, &&[i64])| axis < room.len() && each.len() == batches;
    ensure!(batches > 0 && lengths.iter().all(fits), "its lengths do not suit {}", padded.ty());
    room[0] /= batches;
    let size = TensorType::new(padded.dtype(), room.clone()).bytes();
    let (mut bytes, mut whole) = (Vec::new(), None::<Vec<usize>>);
    for batch in 0..batches {
        let mut shape = room.clone();
        for (&axis, each) in lengths {
            let length = usize::try_from(each[batch]).ok().filter(|&length| length <= room[axis]);
            shape[axis] =
                length.ok_or_else(|| invalid!("it has no room for {} elements", each[batch]))?;
        }
        let strides: Vec<_> =
            row_major_strides(&room).iter().map(|&x| padded.dtype().bytes(x)).collect();
        append(&mut bytes, &padded.as_bytes()[batch * size..], &shape, &strides);
        match &mut whole {
            None => whole = Some(shape),
            Some(whole) if whole[1..] == shape[1..] => whole[0] += shape[0],
            Some(_) => {
                return Err(Error::runtime(
                    "the batches of the call give it different sizes on an axis other than the \
                     first, so they cannot be joined; put that axis first",
                ));
            }
        }
    }
    Tensor::from_bytes(padded.dtype(), &whole.unwrap_or(room), &bytes)
}

/// Appends the elements of the corner of this shape. `strides` are in bytes.
fn append(bytes: &mut Vec<u8>, source: &[u8], shape: &[usize], strides: &[usize]) {
    match shape {
        _ if shape.contains(&0) => {}
        [] => {}
        [size] => bytes.extend_from_slice(&source[..size * strides[0]]),
        [size, rest @ ..] => {
            (0..*size)
                .for_each(|at| append(bytes, &source[at * strides[0]..], rest, &strides[1..]));
        }
    }
}

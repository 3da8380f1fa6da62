//! Moving elements between whole tensors, bit for bit.

use bytemuck::Pod;
use poptile_graph::{DType, Mapping, MappingAxis, Scalar};

/// Carries out `mapping` between two tensors of `dtype`.
pub fn copy(dtype: DType, mapping: &Mapping, from: &[u8], to: &mut [u8]) {
    let axes = mapping.merged_axes();
    let start = (mapping.from as isize, mapping.to);
    use bytemuck::{cast_slice as read, cast_slice_mut as write};
    match dtype.size() {
        1 => copy_box::<[u8; 1]>(&axes, start, read(from), write(to)),
        2 => copy_box::<[u8; 2]>(&axes, start, read(from), write(to)),
        4 => copy_box::<[u8; 4]>(&axes, start, read(from), write(to)),
        _ => copy_box::<[u8; 8]>(&axes, start, read(from), write(to)),
    }
}

fn copy_box<T: Pod>(axes: &[MappingAxis], start: (isize, usize), from: &[T], to: &mut [T]) {
    let step =
        |axis: &MappingAxis, i: usize| (start.0 + i as isize * axis.from, start.1 + i * axis.to);
    match axes {
        [] => to[start.1] = from[start.0 as usize],
        [MappingAxis { size, from: 1, to: 1 }] => {
            to[start.1..][..*size].copy_from_slice(&from[start.0 as usize..][..*size]);
        }
        [axis] => {
            for (read, written) in (0..axis.size).map(|i| step(axis, i)) {
                to[written] = from[read as usize];
            }
        }
        [axis, inner @ ..] => (0..axis.size).for_each(|i| copy_box(inner, step(axis, i), from, to)),
    }
}

/// Sets every element of `bytes`, which are of `dtype`, to `value`.
pub fn fill(dtype: DType, value: Scalar, bytes: &mut [u8]) {
    let pattern = value.to_bytes(dtype);
    let element = &pattern[..dtype.size()];
    if element.iter().all(|&byte| byte == element[0]) {
        return bytes.fill(element[0]);
    }
    let word: [u8; 8] = std::array::from_fn(|i| element[i % element.len()]);
    let (words, tail) = bytes.as_chunks_mut::<8>();
    words.fill(word);
    tail.copy_from_slice(&word[..tail.len()]);
}

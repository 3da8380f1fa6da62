//! Damaged files are refused, and never cause a panic.

use poptile_onnx::proto::{ModelProto, TensorProto};
use prost::Message;

use crate::files::*;

fn varied() -> ModelProto {
    let body = vec![node("Add", "v w", "next", &[])];
    let item = subgraph("body", "s item", vec![node("Add", "s item", "t", &[])], "t t");
    let nodes = vec![
        node("Slice", "x one three one", "a", &[]),
        node("Pad", "a pads", "b", &[]),
        node("Tile", "b twice", "c", &[]),
        node("Split", "c", "d e", &[int("axis", 1), int("num_outputs", 2)]),
        node("Loop", "three yes d", "f", &[subgraph("body", "i go v", body, "go next")]),
        node("Scan", "w f", "g h", &[item, int("num_scan_inputs", 1)]),
        node("F", "h", "k", &[]),
        node("ReduceSum", "k one", "y", &[]),
    ];
    let yes =
        TensorProto { name: "yes".into(), data_type: 9, int32_data: vec![1], ..Default::default() };
    let initializers = vec![
        integers("one", &[1]),
        integers("three", &[3]),
        integers("twice", &[2, 2]),
        integers("pads", &[0, 1, 1, 0]),
        floats("w", &[1.0, 2.0, 3.0]),
        yes,
    ];
    let functions = vec![function("F", vec![node("Flatten", "x", "y", &[int("axis", 1)])])];
    ModelProto { functions, ..model(nodes, initializers) }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let bytes = varied().encode_to_vec();
    import_bytes(bytes.clone()).unwrap();
    for length in 0..bytes.len() {
        assert!(import_bytes(bytes[..length].to_vec()).is_err(), "cut to {length} bytes");
    }
    let half = import_bytes(bytes[..bytes.len() / 2].to_vec()).unwrap_err();
    assert!(half.to_string().contains("truncated or corrupt"));
}

#[test]
fn a_changed_byte_gives_an_error_or_a_valid_graph() {
    let bytes = varied().encode_to_vec();
    for position in 0..bytes.len() {
        for flipped in [0x01, 0x02, 0x04, 0x40, 0x80] {
            let mut bytes = bytes.clone();
            bytes[position] ^= flipped;
            import_bytes(bytes).iter().for_each(|graph| graph.verify().unwrap());
        }
    }
}

#[test]
fn an_extreme_number_gives_an_error_or_a_valid_graph() {
    let sizes: Vec<_> =
        varied().graph.unwrap().initializer.iter().map(|t| t.int64_data.len()).collect();
    let places = sizes.iter().enumerate().flat_map(|(t, &size)| (0..size).map(move |at| (t, at)));
    for (tensor, at) in places {
        for number in [i64::MIN, -(1 << 40), -1, 0, 1 << 40, i64::MAX] {
            let mut model = varied();
            model.graph.as_mut().unwrap().initializer[tensor].int64_data[at] = number;
            import(&model).iter().for_each(|graph| graph.verify().unwrap());
        }
    }
}

#[test]
fn a_tensor_must_hold_what_it_declares() {
    let refused = |dims: &[i64], tensor| {
        refusal(&model(Vec::new(), vec![TensorProto { dims: dims.to_vec(), ..tensor }]))
    };
    assert!(refused(&[1 << 40], floats("w", &[1.0])).contains("but got 4"));
    assert!(refused(&[1 << 40], integers("w", &[1])).contains("has 1 elements"));
    assert!(refused(&[1 << 40, 1 << 40], floats("w", &[1.0])).contains("over 2^48 bytes"));
    assert!(refused(&[-1], floats("w", &[1.0])).contains("a size is -1"));
}

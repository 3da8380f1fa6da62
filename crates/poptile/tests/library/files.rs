//! Reading and writing files.

use std::fs;

use poptile::{DType, Model, Options, Stage, Tensor, arrays, npy};

use crate::{assert_close, example, stored, stored_call, tensor, views};

/// A version 1 file, laid out as NumPy's format specification says.
fn npy_file(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> tempfile::NamedTempFile {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
            .concat(),
    )
    .unwrap();
    file
}

#[test]
fn an_array_may_be_big_endian_and_in_fortran_order() {
    let file = npy_file(">i2", "True", "(2, 3)", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0]);
    assert_eq!(npy::read(&file).unwrap(), Tensor::new(&[2, 3], &[1i16, 2, 3, 4, 5, 256]).unwrap());
}

#[test]
fn a_written_array_reads_back_in_every_dtype() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for &dtype in DType::ALL {
        for shape in [&[][..], &[0, 2], &[3], &[2, 1, 2]] {
            let bytes: Vec<_> =
                (0..shape.iter().product::<usize>() * dtype.size()).map(|i| i as u8 % 2).collect();
            let array = Tensor::from_bytes(dtype, shape, &bytes).unwrap();
            npy::write(&file, &array).unwrap();
            let read = npy::read(&file).unwrap();
            if dtype == DType::BF16 || dtype.float8().is_some() || dtype.bits() < 8 {
                assert_eq!((read.shape(), read.to_f64_vec()), (shape, array.to_f64_vec()));
            } else {
                assert_eq!(read, array);
            }
        }
    }
    npy::write(&file, &Tensor::new(&[], &[poptile::bf16::from_f32(1.5)]).unwrap()).unwrap();
    assert_eq!(npy::read(&file).unwrap(), tensor(&[], |_| 1.5));
}

#[test]
fn a_bad_array_is_refused_with_its_cause() {
    let message = |descr, shape, data: &[u8]| {
        npy::read(npy_file(descr, "False", shape, data)).unwrap_err().to_string()
    };
    assert!(message("<f4", "(3,)", &[0; 8]).contains("takes 12 bytes, but got 8"));
    assert!(message("<U2", "(1,)", &[0; 8]).contains("not plain numbers"));
    assert!(message("|O", "(1,)", &[0; 8]).contains("pickled objects"));
    assert!(message("<f4", "(4294967296, 4294967296, 2)", &[]).contains("2^48"));
    assert!(npy::read(example("mlp.pt2")).unwrap_err().to_string().contains("not a .npy file"));
}

#[test]
fn a_file_that_is_no_model_is_refused_with_its_path() {
    let error = Model::load(example("mlp.input.npy")).unwrap_err().to_string();
    assert!(error.contains("mlp.input.npy: this is not a .pt file"), "{error}");
    assert!(matches!(Model::load(example("absent.pt2")), Err(poptile::Error::Io { .. })));
    assert_eq!(Model::from_bytes("").unwrap_err().to_string(), "the file is empty");
}

#[test]
fn the_text_of_a_graph_stage_compiles_to_the_same_tiles() {
    for file in ["mlp.pt2", "conv_block.pt", "attention.pt2"] {
        let original = Model::load(example(file)).unwrap().compile(&Options::new()).unwrap();
        for stage in [Stage::Aten, Stage::Functional, Stage::Ir] {
            let again = Model::from_bytes(original.stage(stage)).unwrap();
            assert_eq!(
                again.stage(Stage::Tiles, &Options::new()).unwrap(),
                original.stage(Stage::Tiles)
            );
        }
    }
}

#[test]
fn files_from_older_pytorch_give_its_results_or_name_their_version() {
    for name in ["torch-2.4.pt", "torch-2.8.pt", "torch-2.8.pt2"] {
        let (inputs, expected) = stored_call(&format!("{}.npz", name.rsplit_once('.').unwrap().0));
        let executable = Model::load(stored(name)).unwrap().compile(&Options::new()).unwrap();
        assert_close(&executable.session().unwrap().run(&views(&inputs)).unwrap()[0], &expected);
    }
    let error = Model::load(stored("torch-2.4.pt2")).unwrap_err().to_string();
    assert!(error.contains("PyTorch before 2.8 (schema 5.3)"), "{error}");
}

#[test]
fn only_a_safe_conversion_is_made() {
    let floats = Tensor::new(&[3], &[0.1f64, f64::NEG_INFINITY, 1e-60]).unwrap();
    let expected = Tensor::new(&[3], &[0.1f32, f32::NEG_INFINITY, 0.0]).unwrap();
    assert_eq!(arrays::convert(&floats, DType::F32).unwrap(), expected);
    let integers = Tensor::new(&[2], &[-1i32, i32::MAX]).unwrap();
    let expected = Tensor::new(&[2], &[-1i64, i32::MAX.into()]).unwrap();
    assert_eq!(arrays::convert(&integers, DType::I64).unwrap(), expected);
    let unsafe_ones = [
        (Tensor::new(&[], &[1e39f64]), DType::F32, "1e39 is too large for f32"),
        (Tensor::new(&[], &[1i64 << 31]), DType::I32, "2147483648 is out of the range of i32"),
        (Tensor::new(&[], &[u64::MAX]), DType::I64, "out of the range of i64"),
        (Tensor::new(&[], &[-1i8]), DType::U64, "-1 is out of the range of u64"),
        (Tensor::new(&[], &[1u8]), DType::F32, "of another kind"),
        (Tensor::new(&[], &[1.0f32]), DType::I64, "of another kind"),
    ];
    for (tensor, to, cause) in unsafe_ones {
        let error = arrays::convert(&tensor.unwrap(), to).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

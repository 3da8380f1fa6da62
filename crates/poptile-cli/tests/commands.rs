//! The command line: its output, its files and its exit status.

use std::fs;
use std::path::Path;
use std::process::Command;

use poptile::{Tensor, npy};

/// Runs `poptile` in `folder`, with `@` standing for the folder of the example models.
fn poptile(folder: &Path, line: &str) -> (i32, String, String) {
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models/");
    let arguments = line.split(' ').map(|word| word.replace('@', models.to_str().unwrap()));
    let output = Command::new(env!("CARGO_BIN_EXE_poptile"))
        .current_dir(folder)
        .args(arguments)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn run_writes_pytorchs_outputs_and_a_report() {
    let folder = tempfile::tempdir().unwrap();
    let line =
        "run @conv_block.pt --input @conv_block.input.npy --out a/b --repeat 3 --json --target mk1";
    let (status, json, errors) = poptile(folder.path(), line);
    assert_eq!((status, &*errors), (0, ""));

    let expected =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models/conv_block.expected.npy");
    let [ours, theirs] =
        [folder.path().join("a/b/0.npy"), expected].map(|path| npy::read(path).unwrap());
    assert_eq!(ours.ty(), theirs.ty());
    assert!(ours.to_f64_vec().iter().zip(theirs.to_f64_vec()).all(|(a, b)| (a - b).abs() < 1e-5));

    let report: serde_json::Value = serde_json::from_str(&json).unwrap();
    let parts = ["compute", "exchange", "sync", "host_io"]
        .map(|part| report["cycles"][part].as_u64().unwrap());
    assert_eq!(report["cycles"]["total"], parts.iter().sum::<u64>());
    for key in [
        "/memory/max_tile_bytes",
        "/memory/total_bytes",
        "/tiles_used",
        "/ipus",
        "/compile_seconds",
        "/run_seconds",
        "/ops/0/cycles",
    ] {
        assert!(
            report.pointer(key).and_then(|value| value.as_f64()).is_some_and(|value| value > 0.0),
            "{key}"
        );
    }
    let first = &report["ops"][0];
    assert_eq!(
        (&report["target"], &first["op"], &first["scope"]),
        (&"mk1".into(), &"Conv".into(), &"conv".into())
    );
    assert!(first["source"].as_str().unwrap().contains(".py:"));
}

#[test]
fn a_pt2_file_runs_on_its_samples_in_every_mode() {
    for mode in ["tiles", "strict", "evaluate"] {
        let (status, summary, _) = poptile(Path::new("."), &format!("run @mlp.pt2 --mode {mode}"));
        assert!(
            status == 0
                && summary.starts_with("output   0: f32[")
                && summary.contains("chip     mk2"),
            "{summary}"
        );
    }
}

#[test]
fn stage_text_runs_with_named_inputs_a_weights_file_and_a_target_file() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    write("net.txt", b"ir { input %a: f32[2] input %b: f32[2] parameter %w: f32[] %d = Sub(%a, %b) %y = Mul(%d, %w) return %y }");
    write("chip.toml", b"name = 'pair'\ntiles = 2");
    let header = br#"{"w":{"dtype":"F32","shape":[],"data_offsets":[0,4]}}"#;
    write(
        "w.safetensors",
        &[&(header.len() as u64).to_le_bytes()[..], header, &3f32.to_le_bytes()].concat(),
    );
    npy::write(folder.path().join("ones.npy"), &Tensor::new(&[2], &[1f32, 1.0]).unwrap()).unwrap();
    npy::write(folder.path().join("n=2.npy"), &Tensor::new(&[2], &[5f32, 7.0]).unwrap()).unwrap();

    let line = "run net.txt --input b=ones.npy --input n=2.npy --weights w.safetensors --target chip.toml --finest-split";
    let (status, summary, errors) = poptile(folder.path(), line);
    assert_eq!((status, &*errors), (0, ""));
    assert!(
        summary.starts_with("output   0: f32[2] = 12.0000 18.0000\nchip     pair, 2 tiles used"),
        "{summary}"
    );
}

#[test]
fn show_prints_each_stage_without_input_values() {
    for stage in ["aten", "functional", "ir", "optimized", "tiles", "profile"] {
        let (status, text, _) =
            poptile(Path::new("."), &format!("show @conv_block.pt --stage {stage}"));
        assert!(status == 0 && text.lines().any(|line| line.starts_with(stage)), "{text}");
    }
}

#[test]
fn a_wrong_call_exits_with_2_and_a_failure_with_1() {
    let cases = [
        ("show @mlp.pt2 --stage tile", 2, "the stages are aten, functional"),
        ("run @mlp.pt2 --target mk3", 2, "the chips are mk1, mk2, bow and c600"),
        ("run @mlp.pt2 --repeat 0", 2, "--repeat"),
        (
            "run @mlp.pt2 --input y=@mlp.input.npy",
            2,
            "there is no input `y`; the model's inputs are: x",
        ),
        ("run @mlp.pt2 --input @mlp.input.npy --input @mlp.input.npy", 2, "too many inputs"),
        ("run @conv_block.pt", 2, "give them with --input"),
        ("show @mlp.pt2 --stage ir --shape 2,3", 2, "as in 1x3x224x224"),
        (
            "show @mlp.pt2 --stage ir --shape x=7x7:f16",
            1,
            "is f16[7,7], but the model was exported for",
        ),
        ("run @mlp.pt2 --input @conv_block.input.npy", 1, "but the model was exported for"),
        ("run absent.pt2", 1, "absent.pt2: "),
        ("run @mlp.pt2 --target absent.toml", 1, "absent.toml: "),
        ("run @mlp.pt2 --weights @mlp.input.npy", 1, "weights must have names"),
        ("run @mlp.pt2 --ipus 2 --execution pipelined", 1, "at least 2 device iterations"),
        ("run @mlp.pt2 --input @mlp.input.npy --replicas 3", 1, "must hold 3 batches"),
        ("run @mlp.pt2 --io-tiles 7", 1, "an even number from 32 to 192"),
    ];
    for (line, expected, message) in cases {
        let (status, output, errors) = poptile(Path::new("."), line);
        assert!(
            status == expected && output.is_empty() && errors.contains(message),
            "{line}: {status} {errors}"
        );
    }
}

#[test]
fn io_tiles_overlap_every_stream_and_synthetic_data_costs_none() {
    let show = |rest: &str| {
        poptile(Path::new("."), &format!("show @mlp.pt2 --device-iterations 2 --stage {rest}")).1
    };
    let tiles = show("tiles --io-tiles 32");
    assert!(tiles.contains("prefetch %") && tiles.contains("drain %"), "{tiles}");
    assert!(show("profile --synthetic-data").contains(" + 0 host_io"));
}

#[test]
fn check_names_the_op_that_loses_accuracy() {
    let folder = tempfile::tempdir().unwrap();
    let text = "ir { input %x: f32[2] %h = Cast(%x, to=f16) %y = Mul(%h, %h) @square return %y }";
    fs::write(folder.path().join("m.txt"), text).unwrap();
    for (name, values) in [("small", [2f32, 3.0]), ("squares", [4.0, 9.0]), ("large", [2.0, 300.0])]
    {
        let path = folder.path().join(format!("{name}.npy"));
        npy::write(path, &Tensor::new(&[2], &values).unwrap()).unwrap();
    }
    let check = |rest: &str| poptile(folder.path(), &format!("check m.txt --input {rest}"));

    let (status, table, _) = check("large.npy");
    assert!(status == 1 && table.contains("jump     first in Mul in square"), "{table}");
    let json: serde_json::Value = serde_json::from_str(&check("large.npy --json").1).unwrap();
    assert_eq!((&json["first_jump"], &json["ops"][1]["overflows"]), (&1.into(), &1.into()));
    for (rest, status) in [
        ("large.npy --tolerance 0.3", 0),
        ("small.npy --expect squares.npy --tolerance 0", 0),
        ("small.npy --expect small.npy", 1),
        ("small.npy --expect squares.npy --expect squares.npy", 2),
        ("small.npy --tolerance nan", 2),
    ] {
        assert_eq!(check(rest).0, status, "{rest}");
    }
}

#[test]
fn check_sees_what_precision_narrows() {
    let folder = tempfile::tempdir().unwrap();
    let text = "ir { input %x: f32[2] %s = Mul(%x, %x) @square %y = Sqrt(%s) @root return %y }";
    fs::write(folder.path().join("m.txt"), text).unwrap();
    npy::write(folder.path().join("x.npy"), &Tensor::new(&[2], &[2f32, 300.0]).unwrap()).unwrap();
    for (flags, status, dtype, overflows) in [
        ("", 0, "f32", 0),
        (" --precision f16", 1, "f16", 1),
        (" --precision f16 --keep-f32 square --keep-f32 Sqrt", 0, "f32", 0),
    ] {
        let found = poptile(folder.path(), &format!("check m.txt --input x.npy --json{flags}"));
        let json: serde_json::Value = serde_json::from_str(&found.1).unwrap();
        let square = &json["ops"][0];
        assert_eq!(found.0, status, "{flags}");
        assert_eq!((&square["dtype"], &square["overflows"]), (&dtype.into(), &overflows.into()));
    }
}

#[test]
fn snapshot_exits_with_1_until_a_change_is_accepted() {
    let folder = tempfile::tempdir().unwrap();
    let snapshot = |rest: &str| poptile(folder.path(), &format!("snapshot @mlp.pt2 --dir s{rest}"));
    assert_eq!(snapshot(" --check").0, 1);
    assert_eq!([snapshot("").0, snapshot(" --check").0], [0, 0]);
    let (status, diff, _) = snapshot(" --precision f16");
    assert!(status == 1 && diff.starts_with("=== ") && diff.contains("=== cost"), "{diff}");
    assert!(!diff.contains('\x1b'), "a pipe is no terminal");
    assert_eq!(snapshot(" --precision f16 --stages aten,functional").0, 0);
    assert_eq!([snapshot(" --precision f16 --accept").0, snapshot(" --precision f16").0], [0, 0]);
    assert_eq!(snapshot(" --precision f16 --max-cycles 10").0, 1);
}

#[test]
fn show_prints_what_a_pass_did_and_graphs_as_dot() {
    let show = |rest: &str| poptile(Path::new("."), &format!("show @conv_block.pt {rest}"));
    assert!(show("--after prune").1.contains("BatchNormalization"));
    assert!(!show("--after fold_batch_norm").1.contains("BatchNormalization"));
    assert!(show("--after fold_batch_norm --diff").1.contains("\n-  %norm = BatchNormalization"));
    assert!(show("--stage aten --dot").1.starts_with("digraph"));
    let (status, _, error) = show("--after folding");
    assert!(status == 2 && error.contains("fold_batch_norm"), "{error}");
}

#[test]
fn a_printed_chip_is_that_chip_and_report_writes_its_files() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| poptile(folder.path(), line);
    fs::write(folder.path().join("mine.toml"), run("target mk1").1).unwrap();
    let profile = |target| run(&format!("show @mlp.pt2 --stage profile --target {target}"));
    assert_eq!(profile("mine.toml"), profile("mk1"));
    assert_eq!(run("report @mlp.pt2 -o a.html --trace a.json -- --target mine.toml").0, 0);
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(
        read("a.html").starts_with("<!doctype html>") && read("a.json").contains("traceEvents")
    );
}

#[test]
fn completions_know_the_commands_and_a_closed_pipe_is_no_error() {
    assert!(poptile(Path::new("."), "completions bash").1.contains("snapshot"));
    let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models/mlp.pt2");
    let model = model.to_str().unwrap();
    for line in [&["completions", "zsh"][..], &["run", model], &["show", model, "--stage=ir"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = Command::new(env!("CARGO_BIN_EXE_poptile"));
        let output = command.args(line).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn every_command_takes_a_compiled_executable() {
    let folder = tempfile::tempdir().unwrap();
    let call = |line: &str| poptile(folder.path(), line);
    assert_eq!(call("compile @attention.pt2 -o größe.ptile --target mk1").0, 0);
    for rest in
        ["--stage aten", "--stage ir --source-lines", "--stage optimized --dot", "--stage tiles"]
    {
        let [saved, model] = ["größe.ptile", "@attention.pt2"]
            .map(|file| call(&format!("show {file} --target mk1 {rest}")));
        assert_eq!((saved.0, &saved), (0, &model));
    }
    let input = "--input @attention.input.npy";
    for line in [
        format!("run größe.ptile {input} --mode strict --ipus 1"),
        format!("check größe.ptile {input} --expect @attention.expected.npy"),
        "report größe.ptile -o page.html".into(),
        "snapshot @attention.pt2 --target mk1 --dir snapshots".into(),
        "snapshot größe.ptile --dir snapshots --check".into(),
        "export größe.ptile -o back.onnx".into(),
        format!("check back.onnx {input} --expect @attention.expected.npy"),
    ] {
        let (status, _, errors) = call(&line);
        assert_eq!((status, &*errors), (0, ""), "{line}");
    }
    for options in ["--target mk2", "--precision f16", "--ipus 2", "--traps"] {
        let (status, _, errors) = call(&format!("run größe.ptile {input} {options}"));
        assert!(status == 2 && errors.contains("already compiled, for 1 x mk1"), "{errors}");
    }
    assert!(call("compile back.onnx -o ./back.onnx").2.contains("is the model itself"));
}

#[test]
fn processes_share_a_cache_even_when_some_are_killed() {
    let folder = tempfile::tempdir().unwrap();
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models/");
    let start = |cache: &str| {
        Command::new(env!("CARGO_BIN_EXE_poptile"))
            .current_dir(&models)
            .args(["check", "attention.pt2", "--expect", "attention.expected.npy"])
            .env("POPTORCH_CACHE_DIR", folder.path().join(cache))
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    for cache in ["a", "b", "c", "d"] {
        let [mut killed, first, second] = [cache; 3].map(start);
        // It is killed as soon as anyone has begun to write.
        let has_begun =
            || folder.path().join(cache).read_dir().is_ok_and(|mut all| all.next().is_some());
        while !has_begun() && killed.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        killed.kill().and_then(|()| killed.wait()).unwrap();
        assert!([first, second].iter_mut().all(|child| child.wait().unwrap().success()));
        let (_, json, _) =
            poptile(folder.path(), &format!("run @attention.pt2 --json --cache-dir {cache}"));
        assert!(json.contains("\"cached\": true"));
    }
}

#[test]
fn auto_finds_the_chips_and_layers_can_be_split() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("small.toml"), "tiles = 2\nbytes_per_tile = 4096").unwrap();
    let run = |options: &str| {
        let line = format!("run @mlp.pt2 --target small.toml --mode strict --json {options}");
        let (status, report, _) = poptile(folder.path(), &line);
        let chips = |report: serde_json::Value| report["ipus"].as_u64().unwrap();
        (status == 0).then(|| chips(serde_json::from_str(&report).unwrap()))
    };
    let fewest = run("--ipus auto").unwrap();
    assert!(fewest > 1 && run(&format!("--ipus {}", fewest - 1)).is_none());
    assert_eq!(run("--ipus auto --tensor-parallel 3").map(|chips| chips % 3), Some(0));
    assert_eq!(run("--ipus 4 --tensor-parallel 3"), None);
}

#[test]
fn f8_needs_a_target_that_has_it_and_is_checked_layer_by_layer() {
    let folder = tempfile::tempdir().unwrap();
    let (status, _, errors) = poptile(folder.path(), "run @mlp.pt2 --precision f8");
    assert!(status == 1 && errors.contains("c600"), "{errors}");
    let options = "--target c600 --precision f8 --keep-f16 output";
    assert_eq!(poptile(folder.path(), &format!("compile @mlp.pt2 {options} -o a.ptile")).0, 0);
    let line = "check a.ptile --input @mlp.input.npy --expect @mlp.expected.npy --json";
    let (status, found, errors) = poptile(folder.path(), line);
    assert_eq!(status, 0, "{errors}");
    let found: serde_json::Value = serde_json::from_str(&found).unwrap();
    let [layer] = &found["losses"].as_array().unwrap()[..] else { panic!("{found}") };
    assert!(layer["scope"] == "hidden" && (0.01..0.08).contains(&layer["loss"].as_f64().unwrap()));
}

#[test]
fn sweep_prints_a_row_for_each_point_and_refuses_what_it_cannot_vary() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tiny.toml"), "tiles = 1\nbytes_per_tile = 1024").unwrap();
    let line = "sweep @mlp.pt2 --targets tiny.toml,bow --precision f32,f16 -o plot.svg";
    let (status, table, errors) = poptile(folder.path(), line);
    assert_eq!((status, &*errors), (0, ""));
    let rows: Vec<_> = table.lines().skip(1).take_while(|line| !line.is_empty()).collect();
    assert!(rows[..2].iter().all(|row| row.contains("tiny.toml") && row.ends_with("bytes short")));
    assert!(rows.len() == 4 && rows[2..].iter().any(|row| row.starts_with("*  bow")), "{table}");
    assert!(fs::read_to_string(folder.path().join("plot.svg")).unwrap().contains("does not fit"));

    for (line, expected, message) in [
        ("@mlp.pt2 --batch-sizes 1000", 1, "the file fixes the batch size"),
        ("@conv_block.pt --batch-sizes 1000", 1, "the file fixes the batch size"),
        ("@mlp.pt2 --io-tiles 3", 1, "every point was refused"),
        ("@mlp.pt2 --batch-sizes 0", 2, "--batch-sizes"),
        ("@mlp.pt2 --ipus 1,many", 2, "a number from 1, or `auto`"),
        ("@mlp.pt2 --targets mk2,mk3", 2, "unknown chip `mk3`"),
        ("@mlp.pt2 -o plot.png", 2, ".svg or .json"),
        ("@mlp.ptile", 2, "already compiled"),
    ] {
        let (status, _, errors) = poptile(folder.path(), &format!("sweep {line}"));
        assert!(status == expected && errors.contains(message), "{line}: {errors}");
    }
}

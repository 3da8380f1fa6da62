//! Coverage-guided fuzzing, with libFuzzer on the stable toolchain.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::python::Python;
use crate::{cargo, run, target};

pub const TARGETS: [&str; 6] = ["script", "pickle", "pt2", "onnx", "text", "ptile"];

/// What libFuzzer needs of the code that it drives.
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table";

/// Fuzzes each target for so many seconds, and stops at the first finding.
pub fn fuzz(python: &Python, targets: &[String], seconds: u32) -> Result<()> {
    let samples = [
        python.generate("cases", &["op_cases.py", "cases"], &[])?,
        python.generate("onnx-samples", &["onnx_samples.py", "onnx_forms"], &[])?,
    ];
    // With a target named, build scripts do not get the flags.
    let build = ["build", "--profile=fuzz", "--package=poptile-fuzz", "--features=engine"];
    let folder = target().join("fuzzing");
    run(Command::new(cargo())
        .args(build)
        .args(["--target=host-tuple", "--target-dir"])
        .arg(&folder)
        .env("RUSTFLAGS", COVERAGE))?;
    let built = fs::read_dir(&folder)?.flatten().map(|own| own.path().join("fuzz/poptile-fuzz"));
    let program = built.into_iter().find(|path| path.is_file()).unwrap_or_default();

    for name in targets {
        let [corpus, findings] = ["corpus", "findings"].map(|x| folder.join(format!("{x}-{name}")));
        fs::create_dir_all(&findings)?;
        let options = [
            "-entropic_scale_per_exec_time=1",
            "-rss_limit_mb=4096",
            "-timeout=20",
            "-max_len=400000",
        ];
        run(Command::new("sh")
            .args(["-c", "ulimit -v 4194304; exec \"$@\"", "sh"])
            .args([&program, &corpus])
            .args(options)
            .arg(format!("-max_total_time={seconds}"))
            .arg(format!("-artifact_prefix={}/", findings.display()))
            .env("POPTILE_FUZZ_TARGET", name)
            .env("POPTILE_FUZZ_SAMPLES", env::join_paths(&samples)?)
            .env("POPTILE_FUZZ_CORPUS", &corpus)
            .env("RAYON_NUM_THREADS", "1"))
        .with_context(|| format!("the finding is in {}", findings.display()))?;
    }
    Ok(())
}

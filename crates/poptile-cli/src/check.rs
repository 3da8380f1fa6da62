//! `poptile check`.

use std::path::PathBuf;

use clap::Args;
use poptile::{CheckOptions, Tensor};

use crate::arguments::Common;
use crate::{Failure, Job, print, print_json};

#[derive(Args)]
pub struct Check {
    /// Your own value for an output, to compare with too. They are taken in order
    #[arg(long, value_name = "FILE.npy")]
    expect: Vec<PathBuf>,

    /// The greatest error of an output, as a share of its largest value [default: 1e-4, or 1/32
    /// with f16]
    #[arg(long, value_name = "X", value_parser = tolerance)]
    tolerance: Option<f64>,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    common: Common,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| *number >= 0.0).ok_or("give a number that is 0 or more")
}

pub(crate) fn check(Check { common, expect, tolerance, json }: &Check) -> Result<(), Failure> {
    let job = Job::new(common)?;
    let inputs = job.values()?;
    let expected = expect.iter().map(poptile::npy::read).collect::<Result<Vec<_>, _>>()?;
    let executable = job.executable()?;
    let (given, count) = (expected.len(), executable.outputs().len());
    if given > count {
        let mistake =
            format!("--expect is given {given} times, but the model's outputs are {count}");
        return Err(Failure::Usage(mistake));
    }
    let mut options = CheckOptions::new().expect(expected);
    if let Some(tolerance) = tolerance {
        options = options.tolerance(*tolerance);
    }
    let check = executable.check(&inputs.iter().map(Tensor::view).collect::<Vec<_>>(), &options)?;
    match json {
        true => print_json(serde_json::to_string_pretty(&check))?,
        false => print(&format!("{check}\n"))?,
    }
    match check.passed {
        true => Ok(()),
        false => Err(Failure::Refused("an output is beyond the tolerance".into())),
    }
}

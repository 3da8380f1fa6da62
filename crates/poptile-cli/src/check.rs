//! `poptile check`.

use poptile::{CheckOptions, Tensor};

use crate::arguments::Check;
use crate::{Failure, Job, print, print_json};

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

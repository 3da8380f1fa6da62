//! What every command starts from: a model or an executable, with its inputs.

use std::path::Path;

use clap::Args;
use poptile::{Executable, File, FrontEnd, Ipus, Model, Options, Review, Target, Tensor};

use crate::Failure;
use crate::arguments::Common;
use crate::inputs::{self, Offered, Wanted};

pub struct Job {
    pub subject: Subject,
    names: Vec<String>,
    /// The value of each input, if they are all known.
    inputs: Option<Vec<Tensor>>,
}

pub enum Subject {
    Model(Model, Box<Options>),
    Saved(Executable),
}

impl Job {
    pub fn new(common: &Common) -> Result<Job, Failure> {
        let target = common.hardware.target.as_deref().map(target).transpose()?;
        match File::load(&common.model)? {
            File::Model(model) => Job::of_model(model, target.unwrap_or_default(), common),
            File::Executable(executable) => Job::of_saved(&executable, target, common),
        }
    }

    fn of_model(mut model: Model, target: Target, common: &Common) -> Result<Job, Failure> {
        model.set_weights(weights(common)?)?;
        let offered = Offered::read(common)?;
        model = offered.overriding(&model)?;
        let wanted = Wanted::by(&model, &common.tuning);
        let (types, inputs) = inputs::resolve(&wanted, offered)?;
        if let Some(inputs) = inputs.as_ref().filter(|_| wanted.batches == 1) {
            // They are the same in every call, so they may fix shapes.
            model = model.specialize(inputs)?.0;
        }
        let options = options(common)?.target(target).input_types(types);
        Ok(Job { subject: Subject::Model(model, Box::new(options)), names: wanted.names, inputs })
    }

    fn of_saved(
        saved: &Executable,
        target: Option<Target>,
        common: &Common,
    ) -> Result<Job, Failure> {
        let (chip, chips, precision) =
            (saved.target(), saved.report().chips.len(), saved.precision());
        if !(target.is_none_or(|target| target == *chip)
            && common
                .hardware
                .ipus
                .is_none_or(|ipus| matches!(ipus, Ipus::Count(it) if it.get() == chips))
            && common
                .hardware
                .precision
                .as_ref()
                .is_none_or(|name| name.parse().ok() == Some(precision))
            && common.tuning.is_default())
        {
            return Err(Failure::Usage(format!(
                "{} is already compiled, for {chips} x {} in {precision}; for other options, compile \
                 the model again",
                common.model.display(),
                chip.name
            )));
        }
        let ports = saved.inputs();
        let wanted = Wanted {
            names: ports.iter().map(|port| port.name.clone()).collect(),
            types: Some(ports.iter().map(|port| port.ty.clone()).collect()),
            dtypes: Some(ports.iter().map(|port| port.ty.dtype).collect()),
            samples: None,
            batches: 1,
        };
        let (types, inputs) = inputs::resolve(&wanted, Offered::read(common)?)?;
        if let Some((port, ty)) = ports.iter().zip(types).find(|(port, ty)| port.ty != *ty) {
            return Err(Failure::Refused(format!(
                "the input `{}` is {ty}, but the executable was compiled for {}",
                port.name, port.ty
            )));
        }
        let subject = Subject::Saved(saved.with_weights(weights(common)?)?);
        Ok(Job { subject, names: wanted.names, inputs })
    }

    /// The inputs of a call.
    pub fn values(&self) -> Result<&[Tensor], Failure> {
        self.inputs.as_deref().ok_or_else(|| {
            Failure::Usage(format!(
                "running needs a value for each input ({}); give them with --input FILE.npy",
                self.names.join(", ")
            ))
        })
    }

    pub fn executable(&self) -> poptile::Result<Executable> {
        match &self.subject {
            Subject::Model(model, options) => model.compile(options),
            Subject::Saved(executable) => Ok(executable.clone()),
        }
    }

    pub fn review(&self) -> poptile::Result<Review> {
        match &self.subject {
            Subject::Model(model, options) => model.review(options),
            Subject::Saved(executable) => Ok(executable.review()),
        }
    }
}

pub fn target(chip: &Path) -> Result<Target, Failure> {
    match Target::named(&chip.to_string_lossy()) {
        Ok(target) => Ok(target),
        Err(_) if chip.extension().is_some() || chip.exists() => Ok(Target::load(chip)?),
        Err(error) => Err(Failure::Usage(format!("{error}; or give a .toml file"))),
    }
}

pub fn weights(common: &Common<impl Args>) -> Result<Vec<(String, Tensor)>, Failure> {
    let Some(path) = &common.weights else { return Ok(Vec::new()) };
    let named =
        poptile::arrays::read(path)?.into_iter().map(|(name, tensor)| Some((name?, tensor)));
    named.collect::<Option<_>>().ok_or_else(|| {
        Failure::Refused(format!("{}: weights must have names, as in .safetensors", path.display()))
    })
}

fn options(common: &Common) -> poptile::Result<Options> {
    let mut options = common.hardware.ipus.into_iter().fold(tuned(common), Options::with_ipus);
    if let Some(precision) = &common.hardware.precision {
        options = options.precision(precision.parse()?);
    }
    Ok(options)
}

/// The options but for the target, the chips and the precision.
pub fn tuned(Common { tuning, cache_dir, .. }: &Common<impl Args>) -> Options {
    let mut options = Options::new()
        .front_end(FrontEnd::Command)
        .overflow(tuning.overflow)
        .floating_point_exceptions(tuning.traps)
        .stochastic_rounding(tuning.stochastic_rounding)
        .partials(tuning.partials)
        .keep_f32(&tuning.keep_f32)
        .keep_f16(&tuning.keep_f16)
        .finest_split(tuning.finest_split)
        .device_iterations(tuning.device_iterations)
        .tensor_parallel(tuning.tensor_parallel)
        .io_tiles(tuning.io_tiles)
        .synthetic_data(tuning.synthetic_data)
        .replicas(tuning.replicas);
    options = tuning.off_chip.iter().fold(options, |options, &kind| options.off_chip(kind, 2));
    options = tuning.skip_pass.iter().fold(options, Options::skip_pass);
    options = tuning.execution.into_iter().fold(options, Options::execution);
    options =
        cache_dir.iter().filter(|folder| !folder.is_empty()).fold(options, Options::cache_dir);
    if let Some(proportion) = tuning.available_memory_proportion {
        options = options.available_memory_proportion(proportion);
    }
    options
}

//! The points of a sweep, and the review of a model at each.

use std::num::NonZeroUsize;

use poptile_graph::{DType, Error, Result, TensorType, ensure, invalid};
use poptile_ipu::Target;

use super::row::{SweepPoint, SweepRow};
use crate::lists::distinct;
use crate::{Ipus, Model, Options};

/// What [`Model::sweep`] varies. It takes every combination, and a value that is repeated once.
/// What is not set here is as the [`Options`] have it. Setters chain.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SweepOptions {
    batch_sizes: Vec<usize>,
    ipus: Vec<Ipus>,
    precisions: Vec<DType>,
    targets: Vec<Target>,
}

impl SweepOptions {
    /// A single point.
    pub fn new() -> SweepOptions {
        SweepOptions::default()
    }

    /// The sizes of one batch, which is axis 0 of the first input that has an axis. The file must
    /// leave that size open. Other inputs follow if their axis 0 is as long, and open too.
    pub fn batch_sizes(self, sizes: impl IntoIterator<Item = usize>) -> SweepOptions {
        SweepOptions { batch_sizes: distinct(sizes), ..self }
    }

    /// The numbers of chips to cut the model over.
    pub fn ipus(self, counts: impl IntoIterator<Item = Ipus>) -> SweepOptions {
        SweepOptions { ipus: distinct(counts), ..self }
    }

    /// The values for [`Options::precision`].
    pub fn precisions(self, precisions: impl IntoIterator<Item = DType>) -> SweepOptions {
        SweepOptions { precisions: distinct(precisions), ..self }
    }

    /// The chips. Rows tell them apart by name, so each needs its own.
    pub fn targets(self, targets: impl IntoIterator<Item = Target>) -> SweepOptions {
        SweepOptions { targets: distinct(targets), ..self }
    }

    pub(super) fn rows(&self, model: &Model, options: &Options) -> Result<Vec<SweepRow>> {
        options.compile.purpose.passes.check()?;
        self.check()?;
        let points = self.points(&self.batches(model, options)?, options);
        let (total, mut rows) = (points.len(), Vec::new());
        for (point, at_point) in points {
            options.hosting.monitor.report("sweep", rows.len(), total)?;
            rows.push(match model.review(&at_point.skip_remedies(true)) {
                Ok(review) => SweepRow::of(point, &review),
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                Err(error) => SweepRow::refused(point, error.to_string()),
            });
        }
        options.hosting.monitor.report("sweep", total, total)?;
        Ok(rows)
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.batch_sizes.contains(&0), "a batch size must be at least 1");
        self.precisions.iter().copied().try_for_each(poptile_passes::check_precision)?;
        for (at, Target { name, .. }) in self.targets.iter().enumerate() {
            let is_new = self.targets[..at].iter().all(|other| other.name != *name);
            ensure!(is_new, "two targets are called `{name}`; give each a name of its own");
        }
        Ok(())
    }

    /// Each batch size, with the types of the inputs for it.
    fn batches(&self, model: &Model, options: &Options) -> Result<Vec<(usize, Vec<TensorType>)>> {
        let (types, names) = (model.input_types_under(options)?, model.input_names());
        let (wanted, given) = (names.len(), types.len());
        ensure!(wanted == given, "the model takes {wanted} inputs, but got {given}");
        let first = types.iter().position(|ty| ty.rank() > 0);
        let (own, is_open) = (first.map_or(1, |at| types[at].shape[0]), model.open_first_axes());
        if self.batch_sizes.iter().any(|&size| size != own) {
            let first = first.ok_or_else(|| invalid!("no input has an axis for the batch"))?;
            ensure!(
                is_open[first],
                "the file fixes the batch size: axis 0 of `{}` is {own}. To sweep it, export the \
                 model with that axis dynamic, as `torch.export.export(model, inputs, \
                 dynamic_shapes=[{{0: torch.export.Dim(\"batch\")}}])` does, or call \
                 `poptile.sweep` in Python",
                names[first]
            );
        }
        let resized = |size: usize| {
            let mut types = types.clone();
            let open = types.iter_mut().zip(&is_open).filter(|(_, is_open)| **is_open);
            let axes = open.filter_map(|(ty, _)| ty.shape.first_mut());
            axes.filter(|length| **length == own).for_each(|length| *length = size);
            (size, types)
        };
        Ok(or_only(&self.batch_sizes, own).into_iter().map(resized).collect())
    }

    /// Each point, with the options to compile it under.
    fn points(
        &self,
        batches: &[(usize, Vec<TensorType>)],
        options: &Options,
    ) -> Vec<(SweepPoint, Options)> {
        let (base, mut points) = (&options.compile, Vec::new());
        let count = Ipus::Count(base.ipus.unwrap_or(NonZeroUsize::MIN));
        let counts = or_only(&self.ipus, if base.finds_ipus { Ipus::Auto } else { count });
        let precisions = or_only(&self.precisions, base.purpose.precision.unwrap_or(DType::F32));
        for target in or_only(&self.targets, base.target.clone()) {
            for &ipus in &counts {
                for &precision in &precisions {
                    let mut options =
                        options.clone().target(target.clone()).with_ipus(ipus).precision(precision);
                    // Exemptions are for the other precisions, and would be refused in this one.
                    if precision == DType::F32 {
                        options.compile.purpose.keep_f32.clear();
                    }
                    if precision.float8().is_none() {
                        options.compile.purpose.keep_f16.clear();
                    }
                    points.extend(batches.iter().map(|(size, types)| {
                        let point = SweepPoint::new(*size, ipus, precision, target.name.clone());
                        (point, options.clone().input_types(types.clone()))
                    }));
                }
            }
        }
        points
    }
}

/// `values`, or if there are none, `default` alone.
fn or_only<T: Clone>(values: &[T], default: T) -> Vec<T> {
    if values.is_empty() { vec![default] } else { values.to_vec() }
}

//! Saved executables. `docs/executables.md` describes the format.

pub(crate) mod container;
pub(crate) mod convert;
pub(crate) mod format_1;
pub(crate) mod format_2;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use poptile_graph::files::Format;
use poptile_graph::text::Style;
use poptile_graph::{Monitor, Result, SharedBytes, Tensor, Weights, ensure};
use poptile_ipu::{Port, Profile, System};
use poptile_passes::Optimized;

use self::container::{Reader, Table, WANTED, Writer};
use self::convert::{Load, Store};
pub(crate) use self::format_2 as newest;
use crate::executable::{Parts, Saved};
use crate::files::{read_file, write_whole};
use crate::settings::{Hosting, Settings};
use crate::stages::{Choices, Stages, Texts, Tiles};
use crate::weights::WeightSet;
use crate::{Executable, Stage};

/// The number of the format that is written, whose types are in [`newest`].
const VERSION: u32 = 2;

/// The stages that are kept as text alone, so that their ops are no part of the format.
const AS_TEXT: [Stage; 3] = [Stage::Aten, Stage::Functional, Stage::Ir];

/// What a file says besides its tensors' bytes, in the compiler's types.
struct Description {
    written_by: String,
    settings: Settings,
    /// Those of the model and of the compiler, in order of name.
    weights: Vec<Port>,
    values: Table,
    attachments: Table,
    tensor_names: Vec<String>,
    texts: BTreeMap<String, Texts>,
    programs: Programs,
}

impl Description {
    fn read(reader: &Reader) -> Result<Description> {
        match reader.version {
            1 => reader.description::<format_1::Description>()?.load(),
            2 => reader.description::<format_2::Description>()?.load(),
            version => unreachable!("format {version} is refused on opening"),
        }
    }
}

/// The stages from `optimized` on.
pub(crate) struct Programs {
    choices: Choices,
    /// The first values of the compiler's weights.
    state: Table,
    optimized: Optimized,
    system: System,
}

impl Programs {
    pub fn of<'a>(stages: &'a Stages, writer: &mut Writer<'a>) -> Programs {
        Programs {
            choices: stages.choices.clone(),
            state: writer.add(&stages.state),
            optimized: stages.optimized().clone(),
            system: stages.lowered().0.clone(),
        }
    }

    /// Verifies them, and puts them in `stages`. If that fails, nothing changes.
    pub fn restore(
        self,
        stages: &mut Stages,
        reader: &mut Reader,
        monitor: &Monitor,
    ) -> Result<()> {
        self.optimized.verify()?;
        let system = poptile_ipu::verify(self.system, monitor)?;
        let profile = Profile::of(&system);
        // Those that are not zeros are small, and as copies they do not keep the whole file in memory.
        let copied = |(name, tensor): (String, Tensor)| match tensor.as_bytes().len() {
            ..=64 => Ok((name, tensor.view().to_tensor()?)),
            _ => Ok((name, tensor)),
        };
        stages.state =
            reader.tensors(self.state)?.into_iter().map(copied).collect::<Result<_>>()?;
        stages.choices = self.choices;
        stages.optimized = Some(self.optimized);
        stages.tiles = Some((Tiles::Verified(Arc::new(system)), profile));
        Ok(())
    }
}

impl Executable {
    /// Writes a `.ptile` file with the programs and the weights. Every later release reads it.
    ///
    /// The file appears whole or not at all, and the same compile always gives the same bytes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(|parts| write_whole(path.as_ref(), parts))
    }

    /// The bytes that [`Executable::save`] writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.write(|parts| Ok(parts.concat()))
    }

    /// Reads a `.ptile` file, and verifies its checksum and its programs. Nothing in it is run.
    pub fn load(path: impl AsRef<Path>) -> Result<Executable> {
        let (path, start) = (path.as_ref(), Instant::now());
        let file = read_file(path, WANTED, |head| Format::of(head) == Some(Format::Ptile))?;
        Executable::read(file, start).map_err(|error| error.context(path.display()))
    }

    /// Reads what [`Executable::load`] does, from memory.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Executable> {
        Executable::read(SharedBytes::new(bytes.into()), Instant::now())
    }

    /// The same, with tensors of a front end's own for [`Executable::save`] to store.
    #[doc(hidden)]
    pub fn with_attachments(&self, attachments: Weights) -> Executable {
        self.changed(|parts| parts.saved.attachments = attachments)
    }

    /// The same as it was before any weights were given, with the values of those and the
    /// attachments.
    #[doc(hidden)]
    pub fn unpacked(&self) -> (Executable, [Weights; 2]) {
        let mut taken = Default::default();
        let bare = self.changed(|parts| {
            let values = std::mem::replace(&mut parts.weights.values, parts.stages.state.clone());
            taken = [values, std::mem::take(&mut parts.saved.attachments)];
        });
        (bare, taken)
    }

    fn write<T>(&self, write: impl FnOnce(&[&[u8]]) -> Result<T>) -> Result<T> {
        let Parts { stages, weights, settings, saved, .. } = &self.0.parts;
        let texts = |stage: Stage| {
            let shown = stages.shown(stage)?;
            let marked = shown.text(stage, Style { sources: false, marks: true });
            let with_sources = shown.text(stage, Style { sources: true, marks: false });
            Some((stage.name().to_owned(), Texts { marked, with_sources }))
        };
        let mut writer = Writer::default();
        let description = Description {
            written_by: format!("poptile {}", env!("CARGO_PKG_VERSION")),
            settings: settings.clone(),
            weights: weights.ports.clone(),
            values: writer.add(&weights.values),
            attachments: writer.add(&saved.attachments),
            tensor_names: self.tensor_names(),
            texts: AS_TEXT.into_iter().filter_map(texts).collect(),
            programs: Programs::of(stages, &mut writer),
        };
        writer.finish(&newest::Description::store(&description)?, write)
    }

    pub(crate) fn read(file: SharedBytes, start: Instant) -> Result<Executable> {
        let _span = tracing::info_span!("read").entered();
        let mut reader = Reader::open(&file)?;
        let description = Description::read(&reader)
            .map_err(|error| error.context("the executable's description is wrong"))?;
        let Description { settings, weights: ports, tensor_names, mut texts, .. } = description;
        let (mut stages, hosting) = (Stages::default(), Hosting::default());
        (description.programs.restore(&mut stages, &mut reader, &hosting.monitor))
            .map_err(|error| error.context("the executable's program is wrong"))?;
        for stage in AS_TEXT {
            stages
                .early
                .extend(texts.remove(stage.name()).map(|text| (stage, Box::new(text) as _)));
        }
        ensure!(ports.is_sorted_by(|a, b| a.name < b.name), "the weights are not in order of name");
        let mut weights = WeightSet { ports, values: Weights::new() };
        weights.checked(stages.state.clone())?;
        weights.values = weights.checked(reader.tensors(description.values)?)?;
        let attachments = reader.tensors(description.attachments)?;
        let parts = Parts {
            stages: Arc::new(stages),
            weights,
            settings,
            hosting,
            #[cfg(feature = "compiler")]
            options: None,
            saved: Saved { tensor_names, attachments },
        };
        Executable::new(parts, || start.elapsed())
    }
}

//! Where an archive has its weights, its constants and its examples.

use std::collections::HashMap;

use poptile_graph::{Result, Tensor, ensure, invalid};

use super::read_json;
use super::schema::Payloads;
use crate::archive::{Archive, Storages, StoredTensor, WITHIN};

/// How many objects are searched for sample inputs.
const MAX_SAMPLE_OBJECTS: usize = 100_000;

/// The weights' folder and the constants'. A buffer may be in either.
pub(super) struct Index([Folder; 2]);

enum Folder {
    /// Storages, with an index in JSON.
    Raw(&'static str, Payloads),
    /// A dictionary from `torch.save`, as PyTorch 2.8 has it.
    Saved(HashMap<String, StoredTensor>),
}

impl Index {
    pub fn read(archive: &Archive, model: &str, storages: &mut Storages) -> Result<Index> {
        let mut read = |kind| -> Result<_> {
            let saved = format!("data/{kind}/{model}.pt");
            if archive.contains(&saved) {
                return saved_tensors(&saved, storages).map(Folder::Saved);
            }
            let index = read_json(archive, &format!("data/{kind}/{model}_{kind}_config.json"))?;
            Ok(Folder::Raw(kind, index))
        };
        Ok(Index([read("weights")?, read("constants")?]))
    }

    pub fn find(&self, name: &str) -> Result<StoredTensor> {
        for folder in &self.0 {
            match folder {
                Folder::Saved(all) if all.contains_key(name) => return Ok(all[name].clone()),
                Folder::Saved(_) => {}
                Folder::Raw(kind, index) => {
                    let Some(payload) = index.config.get(name) else { continue };
                    ensure!(
                        !payload.use_pickle,
                        "{name} is a tensor subclass; only plain ones are read"
                    );
                    let meta = payload.tensor_meta.as_ref();
                    let meta = meta.ok_or_else(|| invalid!("{name} has no type"))?;
                    let entry = format!("data/{kind}/{}", payload.path_name);
                    return meta.example(&entry).map_err(|error| error.context(name));
                }
            }
        }
        Err(invalid!("the archive lacks the weight {name}"))
    }
}

fn saved_tensors(entry: &str, storages: &mut Storages) -> Result<HashMap<String, StoredTensor>> {
    let (pickle, folder) =
        (storages.nested(entry)?.pickle("data.pkl")?, format!("{entry}{WITHIN}data"));
    let mut tensors = HashMap::new();
    for (key, value) in pickle.root().entries().unwrap_or_default() {
        let name = key.string().unwrap_or_default();
        let stored = StoredTensor::from_pickle(value, &folder).map_err(|e| e.context(name))?;
        tensors.extend(stored.map(|stored| (name.to_owned(), stored)));
    }
    Ok(tensors)
}

/// The tensors of the example `(args, kwargs)` in order, if they can be read.
pub(super) fn read_samples(archive: &Archive, model: &str) -> Option<Vec<Tensor>> {
    let (entry, mut storages) = (format!("data/sample_inputs/{model}.pt"), Storages::new(archive));
    let pickle = storages.nested(&entry).ok()?.pickle("data.pkl").ok()?;
    let folder = format!("{entry}{WITHIN}data");
    let (mut samples, mut pending) = (Vec::new(), vec![pickle.root()]);
    let mut budget = MAX_SAMPLE_OBJECTS;
    while let Some(object) = pending.pop() {
        if let Some(stored) = StoredTensor::from_pickle(object, &folder).ok()? {
            samples.push(storages.load(&stored).ok()?);
        }
        let values = || Some(object.entries()?.into_iter().map(|(_, value)| value).collect());
        let children = object.items().or_else(values).unwrap_or_default();
        budget = budget.checked_sub(children.len())?;
        pending.extend(children.into_iter().rev());
    }
    Some(samples)
}

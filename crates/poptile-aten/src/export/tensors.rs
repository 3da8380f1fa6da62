//! Where an archive has its weights, its constants and its examples.

use std::collections::HashMap;

use poptile_graph::{Result, Scalar, Tensor, ensure, invalid};

use super::arguments::{Call, Key};
use super::read_json;
use super::schema::Payloads;
use crate::archive::{Archive, Object, Pickled, Storages, StoredTensor, WITHIN};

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
                        "{name} is a tensor subclass, as a quantized weight may be; export the model with \
                         plain tensors, or compile it from Python"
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
pub(super) fn read_samples(archive: &Archive, model: &str, call: &Call) -> Option<Vec<Tensor>> {
    let (entry, mut storages) = (format!("data/sample_inputs/{model}.pt"), Storages::new(archive));
    let pickle = storages.nested(&entry).ok()?.pickle("data.pkl").ok()?;
    let folder = format!("{entry}{WITHIN}data");
    let sample = |path: &[Key]| {
        let object = path.iter().try_fold(pickle.root(), child)?;
        storages.load(&StoredTensor::from_pickle(object, &folder).ok()??).ok()
    };
    call.paths_of_tensors().map(sample).collect()
}

fn child<'a>(container: Pickled<'a>, key: &Key) -> Option<Pickled<'a>> {
    let is_key = |name: Pickled| match (name.object(), key.name.as_ref()) {
        (Object::String(text), Some(key)) => key == text,
        (Object::Number(Scalar::Int(number)), Some(key)) => key == number,
        _ => false,
    };
    let by_name = |fields: Pickled<'a>| Some(fields.entries()?.iter().find(|x| is_key(x.0))?.1);
    match (container.call(), container.state()) {
        // A dataclass. With slots, its fields are the second of two dictionaries.
        (_, Some(state)) => by_name(state).or_else(|| by_name(state.item(1)?)),
        // A named tuple is a call of its class.
        (Some((_, fields)), None) => fields.item(key.position),
        (None, None) => container.item(key.position).or_else(|| by_name(container)),
    }
}

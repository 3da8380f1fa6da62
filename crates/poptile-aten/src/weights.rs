//! The tensors that a file holds, sorted into inputs, weights and constants.

use std::collections::{BTreeMap, HashMap, HashSet};

use poptile_graph::text::Namer;
use poptile_graph::{InputKind, Result, Tensor, TensorType, Weights};

use crate::archive::{Storages, StoredTensor};

/// A tensor that the model closes over is a constant up to this many elements, and else a buffer.
const MAX_CONSTANT_ELEMENTS: usize = 16;

/// How a graph gets a tensor of the file.
#[derive(Clone, Debug)]
pub(crate) enum Held {
    /// By this name in the [`WeightTable`].
    Weight(String),
    Constant(Tensor),
}

/// What the file says about an input.
#[derive(Clone)]
pub(crate) struct DataInput {
    pub name: String,
    /// The type of the example that the model was captured with.
    pub ty: Option<TensorType>,
    /// Whether that example had other strides than row-major ones.
    pub is_strided: bool,
    pub sample: Option<Tensor>,
}

/// A weight of a traced closure.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Its path, such as `layer1.0.conv1.weight`.
    pub name: String,
    /// Whether it is a parameter or a buffer.
    pub kind: InputKind,
    /// Its value.
    pub value: Tensor,
    /// Whether libtorch holds it in row-major order.
    pub is_contiguous: bool,
}

/// The weights of a model. Tied weights are one, under the first of their names.
#[derive(Default)]
pub(crate) struct WeightTable {
    pub types: BTreeMap<String, TensorType>,
    /// The values, of those for which the file has any.
    pub tensors: Weights,
    facts: HashMap<String, Facts>,
    by_place: HashMap<StoredTensor, String>,
    names: Namer,
    /// The parameters that were saved with `requires_grad` off.
    frozen: HashSet<String>,
}

/// What the values of a weight do not tell.
struct Facts {
    kind: InputKind,
    is_closed_over: bool,
    is_strided: bool,
    stored: Option<StoredTensor>,
}

impl WeightTable {
    /// Adds a parameter or a buffer.
    pub fn add(
        &mut self,
        name: &str,
        kind: InputKind,
        stored: StoredTensor,
        storages: &mut Storages,
    ) -> Result<Held> {
        // Tensors without elements may share a place without being tied.
        if let Some(first) = self.by_place.get(&stored).filter(|_| stored.ty.elements() > 0) {
            return Ok(Held::Weight(first.clone()));
        }
        let tensor = storages.load(&stored).map_err(|error| error.context(name))?;
        let is_strided = !stored.is_row_major();
        let facts = Facts { kind, is_closed_over: false, is_strided, stored: Some(stored.clone()) };
        let name = self.insert(name, tensor, facts);
        self.by_place.insert(stored, name.clone());
        Ok(Held::Weight(name))
    }

    /// Adds a tensor that is neither a parameter nor a buffer, after all of those.
    pub fn add_closed_over(
        &mut self,
        name: &str,
        stored: StoredTensor,
        storages: &mut Storages,
    ) -> Result<Held> {
        if self.by_place.contains_key(&stored) {
            return self.add(name, InputKind::Buffer, stored, storages);
        }
        let tensor = storages.load(&stored).map_err(|error| error.context(name))?;
        let is_plain = stored.is_contiguous() && !self.overlaps_another(&stored, None);
        if is_plain && stored.ty.elements() <= MAX_CONSTANT_ELEMENTS {
            return Ok(Held::Constant(tensor));
        }
        let (kind, is_strided) = (InputKind::Buffer, !stored.is_row_major());
        let facts = Facts { kind, is_closed_over: true, is_strided, stored: Some(stored) };
        Ok(Held::Weight(self.insert(name, tensor, facts)))
    }

    /// Adds a tensor of which the file has only the type. Such tensors all name one empty storage,
    /// so their places do not tell which are tied, and each is a weight of its own. One that
    /// is neither a parameter nor a buffer has no `kind`.
    pub fn add_without_values(
        &mut self,
        name: &str,
        kind: Option<InputKind>,
        stored: StoredTensor,
    ) -> Held {
        let facts = Facts {
            kind: kind.unwrap_or(InputKind::Buffer),
            is_closed_over: kind.is_none(),
            is_strided: !stored.is_row_major(),
            stored: None,
        };
        Held::Weight(self.declare(name, stored.ty, facts))
    }

    /// Adds a weight that does not come from the file.
    pub fn add_variable(&mut self, variable: &Variable) -> Held {
        let Variable { name, kind, value, is_contiguous } = variable;
        let facts =
            Facts { kind: *kind, is_closed_over: false, is_strided: !is_contiguous, stored: None };
        Held::Weight(self.insert(name, value.clone(), facts))
    }

    /// A name like `stem` for a data input, which no weight or other input has.
    pub fn input_name(&mut self, stem: &str) -> String {
        self.names.fresh(stem)
    }

    /// Notes that `held` needs no gradient.
    pub fn freeze(&mut self, held: &Held) {
        if let Held::Weight(name) = held
            && self.kind(name) == InputKind::Parameter
        {
            self.frozen.insert(name.clone());
        }
    }

    pub fn is_frozen(&self, name: &str) -> bool {
        self.frozen.contains(name)
    }

    pub fn kind(&self, name: &str) -> InputKind {
        self.facts[name].kind
    }

    /// Whether `name` is a weight that PyTorch held with other strides than row-major ones.
    pub fn is_strided(&self, name: &str) -> bool {
        self.facts.get(name).is_some_and(|facts| facts.is_strided)
    }

    /// Why a write to `name` cannot be compiled, if it cannot.
    pub fn why_read_only(&self, name: &str) -> Option<&'static str> {
        let facts = self.facts.get(name)?;
        if facts.is_closed_over {
            Some("it is not a parameter or a buffer; use register_buffer, or clone it first")
        } else if self.overlaps_another(facts.stored.as_ref()?, Some(name)) {
            Some("it shares memory with another weight")
        } else {
            None
        }
    }

    fn overlaps_another(&self, stored: &StoredTensor, own_name: Option<&str>) -> bool {
        let span = stored.span();
        let others = self.facts.iter().filter(|(name, _)| Some(name.as_str()) != own_name);
        others.filter_map(|(_, facts)| facts.stored.as_ref()).any(|other| {
            other.entry == stored.entry
                && other.span().start < span.end
                && span.start < other.span().end
        })
    }

    fn insert(&mut self, name: &str, tensor: Tensor, facts: Facts) -> String {
        let name = self.declare(name, tensor.ty().clone(), facts);
        self.tensors.insert(name.clone(), tensor);
        name
    }

    fn declare(&mut self, name: &str, ty: TensorType, facts: Facts) -> String {
        let name = self.names.fresh(name);
        self.types.insert(name.clone(), ty);
        self.facts.insert(name.clone(), facts);
        name
    }
}

//! Weights that the chips hold in pieces. The user sees them only whole.

use std::collections::BTreeMap;

use poptile_graph::{Result, Weights};
use poptile_passes::Pieces;

/// `weights` as the main graph takes them, given those that it has in pieces.
pub(crate) fn in_pieces(cut: &BTreeMap<String, Pieces>, weights: Weights) -> Result<Weights> {
    let mut all = Weights::new();
    for (name, whole) in weights {
        let Some(pieces) = cut.get(&name) else {
            all.insert(name, whole);
            continue;
        };
        let names = (0..).map(|piece| Pieces::name(&name, piece));
        all.extend(names.zip(pieces.cut(&whole)?));
    }
    Ok(all)
}

/// The weight that an input of the main graph is, or is a piece of.
pub(crate) fn whole_name<'a>(cut: &BTreeMap<String, Pieces>, input: &'a str) -> &'a str {
    Pieces::whole(input).filter(|whole| cut.contains_key(*whole)).unwrap_or(input)
}

//! Which layers a check says to keep in a wider float.

use poptile_graph::Result;

use super::findings::{Advice, LayerLoss, OpCheck};
use crate::lists::distinct;

/// Rounding two operands costs a product about 0.3 of the format's step at 1. A layer that loses
/// more than this share stands out.
const UNUSUAL: f64 = 0.45;

impl Advice {
    /// `losses` start with the greatest, and their format has the step `epsilon`.
    pub(super) fn of_losses(losses: &[LayerLoss], epsilon: f64) -> Advice {
        Advice::of_layers(&losses[..losses.partition_point(|it| it.loss > UNUSUAL * epsilon)])
    }

    fn of_layers(losses: &[LayerLoss]) -> Advice {
        let keep_f16 = names(losses.iter().map(|it| [&it.scope, &it.op]));
        Advice { keep_f16, keep_f32: Vec::new() }
    }

    /// For a check that has failed. It doubles the layers until the model `passes` with them in
    /// `f16`, since a layer also magnifies what those before it have lost. The `jumps` are ops that
    /// the precision has narrowed.
    pub(super) fn after_failure(
        self,
        losses: &[LayerLoss],
        jumps: &[&OpCheck],
        passes: impl Fn(&[String]) -> Result<bool>,
    ) -> Result<Advice> {
        let mut count = self.keep_f16.len().max(1);
        while !losses.is_empty() && count < 2 * losses.len() {
            let wider = Advice::of_layers(&losses[..count.min(losses.len())]);
            if passes(&wider.keep_f16)? {
                return Ok(wider);
            }
            count *= 2;
        }
        Ok(Advice { keep_f32: names(jumps.iter().map(|it| [&it.scope, &it.op])), ..self })
    }
}

fn names<'a>(places: impl Iterator<Item = [&'a String; 2]>) -> Vec<String> {
    distinct(places.map(|[scope, op]| if scope.is_empty() { op } else { scope }).cloned())
}

//! Moving weights between the host and all chips.

#![allow(unsafe_code, reason = "it upholds what receivers ask of tile memory")]

use poptile_graph::{Monitor, Result, Tensor, TensorType, ensure};
use poptile_ipu::{Contents, Port, System};
use poptile_kernels::joined;

use crate::Simulator;
use crate::chip::Chip;
use crate::route::Receiver;

/// Uploads the weights that `pick` gives by name, and with `constants` those too. `chips` has each
/// chip's replicas in a row. It stops at a weight of the wrong type.
pub(crate) fn upload(
    Simulator { system, chips: resolved, .. }: &Simulator,
    chips: &mut [Chip],
    constants: bool,
    pick: &(dyn Fn(&str) -> Result<Option<Tensor>> + Sync),
    monitor: &Monitor,
) -> Result<()> {
    let all = system.chips.iter().zip(resolved).zip(chips.chunks_mut(system.replicas));
    for ((program, resolved), replicas) in all {
        for (done, variable) in program.variables.iter().enumerate() {
            let (tensors, mapping) = match &variable.contents {
                Contents::Weight(Port { name, ty, .. }, mapping) => {
                    let Some(tensor) = pick(name)? else { continue };
                    (dealt(system, name, ty, tensor)?, mapping)
                }
                Contents::Constant(tensor, mapping) if constants => {
                    (vec![tensor.clone(); replicas.len()], mapping)
                }
                _ => continue,
            };
            monitor.report("upload", done, program.variables.len())?;
            let receiver = Receiver::stream(variable, mapping, false, resolved.geometry.pitch)?;
            for (chip, tensor) in replicas.iter_mut().zip(tensors) {
                // SAFETY: the tensor has the type that the mapping was verified for.
                unsafe { chip.deliver(variable, &receiver, Some(tensor.as_bytes())) }?;
            }
        }
        for (at, remote) in program.remotes.iter().enumerate().filter(|(_, own)| own.is_weight) {
            let Some(tensor) = pick(&remote.name)? else { continue };
            monitor.report("upload", at, program.remotes.len())?;
            // The caller may go on to change its own memory.
            let tensors = dealt(system, &remote.name, &remote.ty, tensor.view().to_tensor()?)?;
            replicas
                .iter_mut()
                .zip(tensors)
                .for_each(|(chip, own)| chip.remotes[at][0] = Some(own));
        }
    }
    Ok(())
}

/// What each replica holds of a weight, as a tensor of type `held`.
fn dealt(system: &System, name: &str, held: &TensorType, whole: Tensor) -> Result<Vec<Tensor>> {
    let sharded = system.sharded.iter().find(|port| port.name == name);
    let ty = sharded.map_or(held, |port| &port.ty);
    ensure!(whole.ty() == ty, "`{name}` must be {ty}, but is {}", whole.ty());
    if sharded.is_none() {
        return Ok(vec![whole; system.replicas]);
    }
    let shard = |replica: usize| {
        let rest = whole.as_bytes().get(replica * held.bytes()..).unwrap_or_default();
        let own = &rest[..rest.len().min(held.bytes())];
        joined(held, &[Tensor::from_bytes(poptile_graph::DType::U8, &[own.len()], own)?])
    };
    (0..system.replicas).map(shard).collect()
}

/// Reads a weight back, if a chip has it. Unless it is sharded, it is the first replica's.
pub(crate) fn download(
    Simulator { system, chips: resolved, .. }: &Simulator,
    chips: &mut [Chip],
    name: &str,
) -> Result<Option<Tensor>> {
    let sharded = system.sharded.iter().find(|port| port.name == name);
    let all = system.chips.iter().zip(resolved).zip(chips.chunks_mut(system.replicas));
    for ((program, resolved), replicas) in all {
        let replicas = replicas.iter_mut().take(sharded.map_or(1, |_| system.replicas));
        let on_tiles = program.variables.iter().find_map(|variable| match &variable.contents {
            Contents::Weight(port, mapping) if port.name == name => Some((variable, port, mapping)),
            _ => None,
        });
        let remote = program.remotes.iter().position(|own| own.is_weight && own.name == name);
        let mut parts: Vec<_> = match (on_tiles, remote) {
            (Some((variable, port, mapping)), _) => {
                let back = mapping.inverse().expect("the verifier has inverted it");
                let receiver = Receiver::stream(variable, &back, true, resolved.geometry.pitch)?;
                replicas
                    // SAFETY: the receiver is of this program, and reads from the tiles.
                    .map(|chip| unsafe { chip.collect(&port.ty, &receiver) })
                    .collect::<Result<_>>()?
            }
            (None, Some(at)) => replicas.filter_map(|chip| chip.remotes[at][0].clone()).collect(),
            (None, None) => continue,
        };
        return match sharded {
            Some(port) => joined(&port.ty, &parts).map(Some),
            None => Ok(parts.pop()),
        };
    }
    Ok(None)
}

//! Chips: the four built in, and those that a TOML file describes.

use std::path::Path;

use poptile_graph::files::{decode_text, refuse_placeholder};
use poptile_graph::{Error, Result, ensure, invalid, suggestion};
use serde::{Deserialize, Serialize};

/// The most tiles that a chip may have.
pub(crate) const MAX_TILES: usize = 1 << 16;

/// The physical constants of one chip. The default is `mk2`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Target {
    /// What reports call it.
    pub name: String,
    /// The number of tiles, at most 65,536.
    pub tiles: usize,
    /// Each tile's private memory, at most 2^40.
    pub bytes_per_tile: usize,
    /// Tile cycles per nanosecond.
    pub clock_ghz: f64,
    /// Multiply-adds per tile cycle in the matrix unit, for `f32`.
    pub f32_macs_per_cycle: usize,
    /// The same for `f16` operands with `f32` partial sums.
    pub f16_macs_per_cycle: usize,
    /// The same with `f16` partial sums, where that is more.
    pub f16_partials_macs_per_cycle: usize,
    /// The same for 8-bit floats. It is 0 if the chip cannot multiply them.
    pub f8_macs_per_cycle: usize,
    /// The threads of a tile, which take turns cycle by cycle.
    pub workers: usize,
    /// What the matrix unit loads of a block of weights in a cycle.
    pub weight_bytes_per_cycle: usize,
    /// Starting the workers: once in most vertices, and for each block of weights in a product.
    pub pass_start_cycles: usize,
    /// Starting an inner loop again: for a line of a convolution's field, or for a dot product.
    pub run_start_cycles: usize,
    /// What the tile's supervisor takes to start a vertex, before it starts the workers.
    pub vertex_start_cycles: usize,
    /// Synchronising all tiles before an exchange.
    pub sync_cycles: usize,
    /// What a tile can send, and receive, in a cycle.
    pub exchange_bytes_per_cycle: usize,
    /// The longest that a message waits for both its ends to be free. A short one waits less.
    pub message_cycles: usize,
    /// How many neighbours join their buses when they receive the same data.
    pub tiles_per_shared_bus: usize,
    /// Cycles per nanosecond of what lies outside the chip. The keys for the host, the links and
    /// streaming memory count these cycles, so a change of `clock_ghz` leaves their speed alone.
    pub io_clock_ghz: f64,
    /// What the whole chip can stream from or to the host in a cycle.
    pub host_bytes_per_cycle: usize,
    /// Chips form a ladder, whose rungs are pairs. In a cycle, a chip can send this much to each of
    /// its neighbours along the ladder, and receive as much from each.
    pub link_bytes_per_cycle: usize,
    /// How many times that a rung carries.
    pub rung_width: usize,
    /// A ladder of this many chips, or more, has its ends joined into a torus.
    pub torus_chips: usize,
    /// A sync of several chips takes this long, and as long again for every four of them.
    pub link_sync_cycles: usize,
    /// The delay of a message to a neighbour, after the sync.
    pub link_latency_cycles: usize,
    /// What each further chip on its way adds.
    pub link_hop_cycles: usize,
    /// The chip's streaming memory. It may have none.
    pub streaming_bytes: usize,
    /// What the whole chip can load from it, or store, in a cycle.
    pub streaming_bytes_per_cycle: usize,
    /// The stacks of a tile's threads together.
    pub stack_bytes: usize,
    /// The machine code of one kernel.
    pub codelet_bytes: usize,
    /// The state of one vertex or other step and the code that starts it,
    /// without its operands' addresses.
    pub vertex_bytes: usize,
    /// The exchange code that sends, or receives, one message.
    pub message_bytes: usize,
}

impl Default for Target {
    fn default() -> Target {
        Target {
            name: "mk2".to_owned(),
            tiles: 1472,
            bytes_per_tile: 638_976,
            clock_ghz: 1.33,
            f32_macs_per_cycle: 16,
            f16_macs_per_cycle: 32,
            f16_partials_macs_per_cycle: 64,
            f8_macs_per_cycle: 0,
            workers: 6,
            weight_bytes_per_cycle: 16,
            pass_start_cycles: 109,
            run_start_cycles: 12,
            vertex_start_cycles: 153,
            sync_cycles: 264,
            exchange_bytes_per_cycle: 4,
            message_cycles: 16,
            tiles_per_shared_bus: 2,
            io_clock_ghz: 1.33,
            host_bytes_per_cycle: 6,
            link_bytes_per_cycle: 22,
            rung_width: 2,
            torus_chips: 64,
            link_sync_cycles: 40,
            link_latency_cycles: 417,
            link_hop_cycles: 175,
            streaming_bytes: 64 << 30,
            streaming_bytes_per_cycle: 12,
            stack_bytes: 1024,
            codelet_bytes: 256,
            vertex_bytes: 24,
            message_bytes: 8,
        }
    }
}

impl Target {
    /// A built-in chip: `mk1`, `mk2`, `bow` or `c600`.
    pub fn named(name: &str) -> Result<Target> {
        let mk2 = Target { name: name.to_owned(), ..Target::default() };
        Ok(match name {
            "mk1" => Target {
                tiles: 1216,
                bytes_per_tile: 262_144,
                clock_ghz: 1.6,
                f32_macs_per_cycle: 8,
                f16_partials_macs_per_cycle: 32,
                weight_bytes_per_cycle: 8,
                streaming_bytes: 0,
                ..mk2
            },
            "mk2" => mk2,
            "bow" => Target { clock_ghz: 1.85, ..mk2 },
            "c600" => Target {
                clock_ghz: 1.5,
                f8_macs_per_cycle: 128,
                link_bytes_per_cycle: 12,
                streaming_bytes: 0,
                ..mk2
            },
            _ => {
                return Err(invalid!(
                    "unknown chip `{name}`{}; the chips are mk1, mk2, bow and c600",
                    suggestion(name, ["mk2", "mk1", "bow", "c600"])
                ));
            }
        })
    }

    /// A chip from TOML text. Its keys are this type's fields; those left out are taken from the
    /// built-in chip that the key `base` names, or from `mk2`.
    pub fn from_toml(text: &str) -> Result<Target> {
        let explain = |error: toml::de::Error| invalid!("{}", error.to_string().trim_end());
        let mut given: toml::Table = text.parse().map_err(explain)?;
        ensure!(
            !given.is_empty(),
            "the file describes no chip; give a key, as in `base = \"mk2\"`"
        );
        let base = match given.remove("base") {
            None => Target::default(),
            Some(toml::Value::String(name)) => Target::named(&name)?,
            Some(_) => return Err(invalid!("`base` must be the name of a chip, in quotes")),
        };
        let base = Target { name: "custom".to_owned(), ..base };
        let mut all =
            toml::Table::try_from(base).map_err(|error| Error::internal(error.to_string()))?;
        if let Some(key) = given.keys().find(|key| !all.contains_key(*key)) {
            let nearest = suggestion(key, all.keys().map(String::as_str).chain(["base"]));
            return Err(invalid!(
                "a chip has no key `{key}`{nearest}; `poptile target` lists them"
            ));
        }
        all.extend(given);
        let target: Target = all.try_into().map_err(explain)?;
        target.check()?;
        Ok(target)
    }

    /// A chip from a TOML file, as [`Target::from_toml`] reads it.
    pub fn load(path: impl AsRef<Path>) -> Result<Target> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|error| Error::io(path, error))?;
        let read = || {
            refuse_placeholder(&bytes)?;
            Target::from_toml(&decode_text(&bytes)?)
        };
        read().map_err(|error| error.context(path.display()))
    }

    /// The chip as a file that [`Target::from_toml`] reads, with every key.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a chip has only numbers and a name")
    }

    /// Refuses values that no chip has.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        const PLENTY: usize = 1 << 24;
        let ranges = [
            ("tiles", self.tiles, 1, MAX_TILES),
            ("bytes_per_tile", self.bytes_per_tile, 1, 1 << 40),
            ("f32_macs_per_cycle", self.f32_macs_per_cycle, 1, PLENTY),
            ("f16_macs_per_cycle", self.f16_macs_per_cycle, 1, PLENTY),
            ("f16_partials_macs_per_cycle", self.f16_partials_macs_per_cycle, 1, PLENTY),
            ("f8_macs_per_cycle", self.f8_macs_per_cycle, 0, PLENTY),
            ("workers", self.workers, 1, PLENTY),
            ("weight_bytes_per_cycle", self.weight_bytes_per_cycle, 1, PLENTY),
            ("pass_start_cycles", self.pass_start_cycles, 0, PLENTY),
            ("run_start_cycles", self.run_start_cycles, 0, PLENTY),
            ("vertex_start_cycles", self.vertex_start_cycles, 0, PLENTY),
            ("sync_cycles", self.sync_cycles, 0, PLENTY),
            ("exchange_bytes_per_cycle", self.exchange_bytes_per_cycle, 1, PLENTY),
            ("message_cycles", self.message_cycles, 0, PLENTY),
            ("tiles_per_shared_bus", self.tiles_per_shared_bus, 1, MAX_TILES),
            ("host_bytes_per_cycle", self.host_bytes_per_cycle, 1, PLENTY),
            ("link_bytes_per_cycle", self.link_bytes_per_cycle, 1, PLENTY),
            ("rung_width", self.rung_width, 1, PLENTY),
            ("torus_chips", self.torus_chips, 1, PLENTY),
            ("link_sync_cycles", self.link_sync_cycles, 0, PLENTY),
            ("link_latency_cycles", self.link_latency_cycles, 0, PLENTY),
            ("link_hop_cycles", self.link_hop_cycles, 0, PLENTY),
            ("streaming_bytes", self.streaming_bytes, 0, 1 << 50),
            ("streaming_bytes_per_cycle", self.streaming_bytes_per_cycle, 1, PLENTY),
            ("stack_bytes", self.stack_bytes, 0, PLENTY),
            ("codelet_bytes", self.codelet_bytes, 0, PLENTY),
            ("vertex_bytes", self.vertex_bytes, 0, PLENTY),
            ("message_bytes", self.message_bytes, 0, PLENTY),
        ];
        for (key, value, least, most) in ranges {
            ensure!(
                (least..=most).contains(&value),
                "`{key}` is {value}, but must be from {least} to {most}"
            );
        }
        for (key, clock) in [("clock_ghz", self.clock_ghz), ("io_clock_ghz", self.io_clock_ghz)] {
            ensure!(clock.is_finite() && clock > 0.0, "`{key}` is {clock}, but must be above 0");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changes_only_the_keys_that_it_gives() {
        let target =
            Target::from_toml("\u{feff}base = \"mk1\"\r\ntiles = 7\r\nclock_ghz = 2\r\n").unwrap();
        let name = "custom".to_owned();
        assert_eq!(
            target,
            Target { name, tiles: 7, clock_ghz: 2.0, ..Target::named("mk1").unwrap() }
        );
    }

    #[test]
    fn a_wrong_key_or_value_is_named() {
        let message = |text| Target::from_toml(text).unwrap_err().to_string();
        assert!(message("tile = 4").contains("no key `tile`; the nearest is `tiles`"));
        assert!(message("# Nothing.").contains("describes no chip"));
        assert!(message("tiles = \"many\"").contains("`tiles`"));
        assert_eq!(message("tiles = 0"), "`tiles` is 0, but must be from 1 to 65536");
        assert!(message("base = \"mk3\"").contains("unknown chip `mk3`"));
    }
}

//! When each part of each input and output crosses to or from the host.

use serde::Serialize;

use crate::clock::{Clock, Event};
use crate::lockstep::{Segment, segments};
use crate::profile::cycles_alone;
use crate::timeline::link_cycles;
use crate::{Numbered, Profile, StepKind, System};

/// For each port, the seconds from the start of a call at which each of its streams is asked for,
/// and at which it has ended. All replicas have the same times.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StreamTimes {
    /// An input that the model does not read has none.
    pub inputs: Vec<Vec<[f64; 2]>>,
    /// An output has one for each part that the host gets.
    pub outputs: Vec<Vec<[f64; 2]>>,
}

/// Follows all chips through every round of a call.
pub fn stream_times(system: &System, profile: &Profile) -> StreamTimes {
    let each: Vec<_> = system.chips.iter().map(|program| cycles_alone(program, system)).collect();
    let chips = system.chips.iter().zip(&each).zip(&profile.chips);
    let clocks = chips.map(|((program, each), chip)| Clock::new(program, each, &chip.runs));
    let mut call = Call {
        system,
        clocks: clocks.collect(),
        readers: vec![None; system.inputs.len()],
        times: StreamTimes {
            inputs: vec![Vec::new(); system.inputs.len()],
            outputs: vec![Vec::new(); system.outputs.len()],
        },
    };
    call.run(&segments(system).expect("the programs have a profile"), 0);
    call.times.outputs.truncate(system.outputs.len() - system.updated_inputs.len());
    call.times
}

struct Call<'a> {
    system: &'a System,
    clocks: Vec<Clock<'a>>,
    /// The first chip to stream each input. Only its streams count.
    readers: Vec<Option<usize>>,
    times: StreamTimes,
}

impl<'a> Call<'a> {
    fn run(&mut self, segments: &[Segment<'a>], round: usize) {
        for segment in segments {
            let meeting = match segment {
                Segment::Apart(chips) => {
                    chips.iter().enumerate().for_each(|(ipu, steps)| self.apart(ipu, steps, round));
                    0
                }
                Segment::Link(links) => link_cycles(self.system, links).total,
                Segment::Entry(_, body) => {
                    self.run(body, round);
                    0
                }
                Segment::Loop(count, body) => {
                    (0..*count).for_each(|round| self.run(body, round));
                    0
                }
            };
            let latest = self.clocks.iter().map(|clock| clock.now).max().unwrap_or(0);
            self.clocks.iter_mut().for_each(|clock| clock.now = latest.saturating_add(meeting));
        }
    }

    fn apart(&mut self, ipu: usize, steps: &[Numbered<'a>], round: usize) {
        let Call { system, clocks, readers, times } = self;
        let mut see = |Event { step, flight, .. }| {
            let list = match *step.kind {
                StepKind::StreamIn { input, .. } if *readers[input].get_or_insert(ipu) == ipu => {
                    &mut times.inputs[input]
                }
                StepKind::StreamOut { output, .. } => &mut times.outputs[output],
                _ => return,
            };
            list.push(flight.map(|cycles| cycles as f64 / (system.target().clock_ghz * 1e9)));
        };
        steps.iter().for_each(|&step| clocks[ipu].run(step, round, 1.0, &mut see));
    }
}

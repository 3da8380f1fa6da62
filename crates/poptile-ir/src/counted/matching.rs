//! Finding what a rule needs of the counts, and samples that meet those needs.
//!
//! `pred[mask] - label[mask]` has two counts, and works only if they are equal. `x[mask].view(4, 5)`
//! needs its count to be 20. Such a need shows as an error of the rule on other samples.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use poptile_graph::{Error, InputKind, Location, Result, TensorType, ValueId, unsupported};

use crate::gcd;

use super::padded::{Count, Padded};
use super::size::Size;
use crate::{Builder, Graph};

/// The least sample. It is above the sizes at which rules choose between forms.
const LEAST_SAMPLE: usize = 4099;

/// The most counts among which every grouping is tried.
const MAX_GROUPED: usize = 6;

/// Builds an op on operands of static shapes. It also gets the number that each count then is, for the
/// op's other arguments.
pub type Rule<'a> = dyn Fn(&mut Builder, &[ValueId], &[usize]) -> Result<Vec<ValueId>> + 'a;

/// One use of an op, of which some sizes depend on data.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// The counts that the operands and the other arguments depend on.
    pub counts: &'a [Count],
    /// The op's tensors.
    pub operands: &'a [Padded],
    /// Sizes among its other arguments. It may need a count to be one of these, or a multiple.
    pub sizes: &'a [Size],
    /// Its rule.
    pub rule: &'a Rule<'a>,
}

/// What each count is taken to be: itself, another count, or a number.
#[derive(Clone)]
pub(super) struct Matching {
    pub stand_ins: Vec<Size>,
    /// The two samples of each count.
    pub samples: [Vec<usize>; 2],
    /// The counts that are taken to be 1, and would also do if all counts were 0.
    pub broadcast: Vec<usize>,
}

impl Matching {
    /// The counts that stand for themselves.
    pub fn free(&self) -> Vec<usize> {
        (0..self.stand_ins.len()).filter(|&at| self.stand_ins[at] == Size::count(at)).collect()
    }

    /// A message from a run on the first samples, with a name in place of each.
    pub fn without_samples(&self, message: &str) -> String {
        let samples = self.free().into_iter().map(|count| self.samples[0][count].to_string());
        samples.fold(message.to_owned(), |message, sample| message.replace(&sample, "n"))
    }

    /// The same with a number for one of the free counts.
    pub fn fixing(&self, count: usize, number: usize) -> Matching {
        let fixed = |at| if at == count { number.into() } else { Size::count(at) };
        let stand_ins: Vec<_> = self.stand_ins.iter().map(|size| size.with(fixed)).collect();
        let samples = |old: &Vec<_>| stand_ins.iter().map(|size| size.at(|at| old[at])).collect();
        let (samples, broadcast) = (self.samples.each_ref().map(samples), self.broadcast.clone());
        Matching { stand_ins, samples, broadcast }
    }
}

/// The graph that `build` makes on operands whose counts are these `numbers`.
pub(super) fn graph_at(
    b: &Builder,
    operands: &[Padded],
    numbers: &[usize],
    build: impl FnOnce(&mut Builder, &[ValueId]) -> Result<Vec<ValueId>>,
) -> Result<Graph> {
    let mut graph = Graph::default();
    let input = |x: &Padded| {
        let shape: Vec<_> = x.sizes.iter().map(|size| size.at(|count| numbers[count])).collect();
        graph.add_input("", InputKind::Data, TensorType::new(b.dtype(x.value), shape))
    };
    let inputs: Vec<_> = operands.iter().map(input).collect::<Result<_>>()?;
    for output in build(&mut Builder::new(&mut graph, Location::default()), &inputs)? {
        graph.add_output(None, output);
    }
    Ok(graph)
}

impl Call<'_> {
    pub(super) fn graph_at(&self, b: &Builder, numbers: &[usize]) -> Result<Graph> {
        graph_at(b, self.operands, numbers, |b, inputs| (self.rule)(b, inputs, numbers))
    }

    /// The loosest matching that the rule accepts.
    pub(super) fn matching(&self, b: &Builder) -> Result<Matching> {
        let divisors = self.all_sizes().map(Size::divisor).fold(1, lcm);
        let known = self.sizes.iter().filter(|size| !size.is_counted());
        let multiple = known.map(|size| size.at(|_| 0).max(1)).fold(divisors, lcm);
        let (every, apart): (Vec<_>, Vec<_>) = (0..self.counts.len()).map(|i| (i, vec![i])).unzip();
        let mut tried = vec![divisors, multiple];
        tried.dedup();
        for unit in tried {
            let accepts = |groups: &[Vec<usize>]| self.accepts(b, &self.grouped(groups, unit));
            if accepts(&apart) {
                return Ok(self.grouped(&apart, unit));
            }
            // Beside a larger count, one with room for a single element is broadcast.
            let has_larger = self.counts.iter().any(|count| count.capacity > 1);
            let is_lone = |&at: &usize| has_larger && self.counts[at].capacity == 1;
            let mut lone: Vec<_> = every.iter().copied().filter(is_lone).collect();
            let ones = lone.iter().fold(self.grouped(&apart, unit), |all, &at| all.fixing(at, 1));
            let may_be_equal = every.len() > 1 && accepts(std::slice::from_ref(&every));
            if !lone.is_empty() && self.accepts(b, &ones) {
                lone.retain(|_| may_be_equal);
                return Ok(Matching { broadcast: lone, ..ones });
            }
            if may_be_equal {
                return Ok(self.grouped(&finest(vec![every], accepts), unit));
            }
        }
        for groups in [apart, vec![every]] {
            if let Some(matching) = self.with_a_number(b, &self.grouped(&groups, multiple)) {
                return Ok(matching);
            }
        }
        let capacities: Vec<_> = self.counts.iter().map(|count| count.capacity).collect();
        Err(self.graph_at(b, &capacities).err().map_or_else(no_masked_form, |error| {
            error.context("with each size that depends on data at its greatest")
        }))
    }

    pub(super) fn all_sizes(&self) -> impl Iterator<Item = &Size> {
        self.operands.iter().flat_map(|x| &x.sizes).chain(self.sizes)
    }

    fn accepts(&self, b: &Builder, matching: &Matching) -> bool {
        matching.samples.iter().all(|numbers| self.graph_at(b, numbers).is_ok())
    }

    /// The matching in which the counts of each group are equal, and all are multiples of `unit`.
    ///
    /// The samples are above every capacity, so a bound that they pass is never reached. They are in
    /// the order of the capacities, so an op may take a part of an axis whose size is a later count.
    fn grouped(&self, groups: &[Vec<usize>], unit: usize) -> Matching {
        let least = self.counts.iter().map(|count| count.capacity).fold(LEAST_SAMPLE, usize::max);
        let (least, zeros) = ((least / unit + 1).max(101), vec![0; self.counts.len()]);
        let (mut stand_ins, mut samples) =
            (vec![Size::number(0); zeros.len()], [zeros.clone(), zeros]);
        let room = |count: usize| (self.counts[count].capacity, Reverse(count));
        let tightest = |group: &Vec<usize>| group.iter().copied().min_by_key(|&count| room(count));
        let mut groups: Vec<_> = groups.iter().filter_map(|x| Some((tightest(x)?, x))).collect();
        groups.sort_by_key(|&(count, _)| room(count));
        let mut primes = [least, least * 3 / 2];
        for (rank, (stand_in, group)) in groups.into_iter().enumerate() {
            // Uneven steps keep sums of samples apart.
            primes = [primes[0] + 41 * rank, primes[1] + 67 + 7 * rank * rank].map(prime_from);
            for &count in group {
                stand_ins[count] = Size::count(stand_in);
                for (samples, prime) in samples.iter_mut().zip(primes) {
                    samples[count] = prime.saturating_mul(unit);
                }
            }
        }
        Matching { stand_ins, samples, broadcast: Vec::new() }
    }

    /// `matching` with one count fixed, if the rule takes that number alone.
    fn with_a_number(&self, b: &Builder, matching: &Matching) -> Option<Matching> {
        let wholes: Vec<_> = self.operands.iter().map(|x| Size::product(&x.sizes)).collect();
        let all = || self.all_sizes().chain(&wholes);
        let targets: BTreeSet<_> = all().filter(|x| !x.is_counted()).map(|x| x.at(|_| 0)).collect();
        for count in matching.free() {
            // The numbers at which a size that grows evenly with this count meets a known one.
            let solve = |size: &Size, target: usize| {
                let at = |number| size.signed_at(|_| number);
                let (step, rest) = (at(size.divisor()) - at(0), target as i64 - at(0));
                let number = (rest * size.divisor() as i64).checked_div(step)?;
                usize::try_from(number).ok().filter(|&number| at(number) == target as i64)
            };
            let numbers = targets.iter().flat_map(|&k| all().filter_map(move |x| solve(x, k)));
            let numbers = numbers.filter(|&number| number <= self.counts[count].capacity);
            let is_taken = |&number: &usize| self.accepts(b, &matching.fixing(count, number));
            let mut taken = BTreeSet::from_iter(numbers).into_iter().rev().filter(is_taken);
            if let Some(number) = taken.next() {
                // A count of 1 also passes wherever it is broadcast.
                let mut others = taken.chain(number.checked_sub(1).filter(is_taken));
                return others.all(|other| other < 2).then(|| matching.fixing(count, number));
            }
        }
        None
    }
}

/// Splits `groups` for as long as the result is accepted.
fn finest(mut groups: Vec<Vec<usize>>, accepts: impl Fn(&[Vec<usize>]) -> bool) -> Vec<Vec<usize>> {
    let mut done = 0;
    while let Some(group) = groups.get(done).cloned() {
        let split = |chosen: usize| {
            let is_chosen = |&(place, _): &(usize, usize)| chosen >> place & 1 == 1;
            let parts: (Vec<_>, Vec<_>) = group.iter().copied().enumerate().partition(is_chosen);
            let [first, second] = [parts.0, parts.1].map(|x| x.iter().map(|it| it.1).collect());
            [&groups[..done], &[first, second], &groups[done + 1..]].concat()
        };
        let choices = if group.len() > MAX_GROUPED { 0 } else { 1 << (group.len() - 1) };
        match (1..choices).map(split).find(|groups| accepts(groups)) {
            Some(finer) => groups = finer,
            None => done += 1,
        }
    }
    groups
}

fn lcm(a: usize, b: usize) -> usize {
    (a / gcd(a as u64, b as u64) as usize).saturating_mul(b).min(1 << 48)
}

fn prime_from(start: usize) -> usize {
    let is_prime = |&n: &usize| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    (start..).find(is_prime).unwrap_or(start)
}

pub(super) fn no_masked_form() -> Error {
    unsupported!(
        "the op is not supported along an axis whose size depends on data; use it before the \
         elements are selected, or keep them all and mask with `where`"
    )
}

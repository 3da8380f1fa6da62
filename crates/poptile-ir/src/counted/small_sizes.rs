//! A rule for every count, from its masked form for large ones and from what it does at 0 and 1.

use poptile_graph::{Error, Operation, Result, ValueId};

use super::masker::Masker;
use super::matching::{Call, Matching, no_masked_form};
use super::padded::{Padded, resized};
use super::size::Size;
use crate::BinaryOp::{And, Equal, Greater, Min, NotEqual};
use crate::{Builder, Graph, Op};

/// Adds the masked form of a call, and gives its results. Their sizes are in the call's counts.
pub fn apply(b: &mut Builder, call: Call) -> Result<Vec<Padded>> {
    let matching = call.matching(b)?;
    for (count, stand_in) in matching.stand_ins.iter().enumerate() {
        if *stand_in != Size::count(count) {
            let mut wanted = stand_in.build(b, call.counts)?;
            if matching.broadcast.contains(&count) {
                let all = (0..call.counts.len())
                    .fold(Size::number(0), |all, at| all.plus(&Size::count(at)));
                let all = all.build(b, call.counts)?;
                wanted = b.binary(Min, wanted, all)?;
            }
            let differs = b.binary(NotEqual, call.counts[count].value, wanted)?;
            b.check(differs, "the sizes do not match, of which one depends on the data")?;
        }
    }
    for count in matching.free() {
        check_small_sizes(b, call, &matching, count)?;
    }
    with_empty_cases(b, call, &matching, &matching.free())
}

/// Fails the call where the rule fails for no elements, or gives other axes for one.
fn check_small_sizes(b: &mut Builder, call: Call, matching: &Matching, count: usize) -> Result<()> {
    let shapes = |graph: Graph| {
        Vec::from_iter(graph.outputs().iter().map(|x| graph.ty(x.value).shape.clone()))
    };
    let usual = shapes(call.graph_at(b, &matching.samples[0])?);
    for number in [0, 1] {
        let small = matching.fixing(count, number);
        let is_size = |size: &Size| {
            let size = size.with(|at| small.samples[0][at].into());
            size.divisor() == 1 && !size.may_be_negative()
        };
        if !call.operands.iter().flat_map(|x| &x.sizes).all(is_size) {
            continue;
        }
        let message = match call.graph_at(b, &small.samples[0]).map(shapes) {
            Err(Error::Invalid(why)) if number == 0 => {
                format!("the data leaves no elements: {}", small.without_samples(&why.message))
            }
            Ok(own) if !own.iter().map(Vec::len).eq(usual.iter().map(Vec::len)) => format!(
                "the data leaves {number} elements on an axis, and the result then has other axes \
                 than it was compiled with; a squeeze must name only axes of a fixed size"
            ),
            // Bounds from both ends cross on a long axis, and nothing would check them on a short one.
            Ok(own)
                if own
                    .iter()
                    .zip(&usual)
                    .any(|(own, usual)| usual.contains(&0) && !own.contains(&0)) =>
            {
                return Err(no_masked_form());
            }
            _ => continue,
        };
        let mut fails = b.with(Equal, call.counts[count].value, number as i64)?;
        // The rule was tried with elements on the other axes. It may take none from none.
        for other in small.free().into_iter().filter(|_| number == 0) {
            let has_some = b.with(Greater, call.counts[other].value, 0)?;
            fails = b.binary(And, fails, has_some)?;
        }
        b.check(fails, &message)?;
    }
    Ok(())
}

/// The masked form, but for the results that the rule computes in another way when one of `counts`
/// is 0, as it does the median.
fn with_empty_cases(
    b: &mut Builder,
    call: Call,
    matching: &Matching,
    counts: &[usize],
) -> Result<Vec<Padded>> {
    let Some((&count, others)) = counts.split_first() else { return masked(b, call, matching) };
    let mut results = with_empty_cases(b, call, matching, others)?;
    let is_left = |x: &Padded| x.sizes.iter().flat_map(Size::counts).all(|own| own != count);
    let empty = matching.fixing(count, 0);
    let work = |matching: &Matching| call.graph_at(b, &matching.samples[0]).map(|x| work_of(&x));
    if !results.iter().any(is_left)
        || work(&empty).ok().is_none_or(|x| work(matching).ok() == Some(x))
    {
        return Ok(results);
    }
    let is_empty = b.with(Equal, call.counts[count].value, 0)?;
    let alone = with_empty_cases(b, call, &empty, others)?;
    if alone.len() != results.len() {
        return Err(no_masked_form());
    }
    for (result, own) in results.iter_mut().zip(alone) {
        if result.sizes == own.sizes {
            result.value = b.select(is_empty, own.value, result.value)?;
        }
    }
    Ok(results)
}

/// The names of the ops that compute.
fn work_of(graph: &Graph) -> Vec<String> {
    let ops = graph.nodes().iter().map(|node| &node.op);
    let ops = ops.filter(|op| !op.is_view() && !matches!(op, Op::Constant(_)));
    ops.map(|op| op.name().into_owned()).collect()
}

fn masked(b: &mut Builder, call: Call, matching: &Matching) -> Result<Vec<Padded>> {
    let matched = |size: &Size| size.with(|count| matching.stand_ins[count].clone());
    let operand = |x: &Padded| {
        let sizes: Vec<_> = x.sizes.iter().map(matched).collect();
        let shape: Vec<_> = sizes.iter().map(|size| size.capacity(call.counts)).collect();
        Ok(Padded { value: resized(b, x.value, &shape)?, sizes })
    };
    let operands: Vec<_> = call.operands.iter().map(operand).collect::<Result<_>>()?;
    let known = matching.stand_ins.iter().cloned().chain(call.all_sizes().map(matched));
    let rule = |b: &mut Builder, inputs: &[ValueId], run: usize| {
        (call.rule)(b, inputs, &matching.samples[run])
    };
    Masker::new(call.counts, matching, known).run(b, &operands, &rule)
}

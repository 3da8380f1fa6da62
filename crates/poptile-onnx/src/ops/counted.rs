//! Running a rule where a size depends on data.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;

use poptile_graph::{DType, Error, Graph, InputKind, Range, Result, Tensor, ValueId, unsupported};
use poptile_ir::BinaryOp::NotEqual;
use poptile_ir::Builder;
use poptile_ir::counted::{Call, Count, Padded, Size, apply};

use crate::proto::NodeProto;
use crate::walk::{Context, Known, Need, Selection, Value};

/// The most elements of a tensor that is taken to hold sizes.
const MAX_SIZES: usize = 64;

/// Builds the node from these inputs.
type Build<'a> = dyn Fn(&mut Builder, Context, Vec<Value>) -> Result<Built> + 'a;
type Built = (Vec<Value>, Option<Selection>);

/// Adds a node, in its masked form if it needs one.
pub(super) fn node(
    b: &mut Builder,
    context: Context,
    node: &NodeProto,
    inputs: Vec<Value>,
    takes_padding: bool,
    build: &Build,
) -> Result<Vec<Value>> {
    let counted = &context.known.counted;
    let operands: Vec<_> = inputs.iter().flat_map(Value::tensors).copied().collect();
    let has_padding = operands.iter().any(|&x| counted.has_padding(x));
    let mut behind: BTreeSet<_> = operands.iter().flat_map(|&x| counted.behind(x)).collect();
    if let "Shape" | "Size" = &*node.op_type {
        let sizes = operands.iter().flat_map(|&x| counted.padded(b, x).sizes).collect::<Vec<_>>();
        behind = sizes.iter().flat_map(Size::counts).collect();
    }
    let has_body = node.attribute.iter().any(|attribute| attribute.g.is_some());
    if has_body || inputs.iter().any(|input| matches!(input, Value::Sequence(_))) {
        counted.ensure_fixed(&operands, "a sequence, a loop or a branch")?;
        return build(b, context, inputs).map(|(results, _)| results);
    }
    let plain = (takes_padding || !has_padding).then(|| build(b, context, inputs.clone()));
    let (mut results, selection) = match plain {
        // The rule needs one of those sizes.
        Some(Err(Error::Unsupported(_))) if !takes_padding && !behind.is_empty() => {
            masked(b, context, node, &inputs, build)?
        }
        Some(built) => {
            let built = built?;
            for &result in built.0.iter().flat_map(Value::tensors) {
                if b.ty(result).elements() <= MAX_SIZES && !counted.has_padding(result) {
                    counted.note_behind(result, &behind);
                    count_if_bounded(b, context.known, node, result)?;
                }
            }
            built
        }
        None => masked(b, context, node, &inputs, build)?,
    };
    selection.map_or(Ok(()), |selection| select(b, context.known, &mut results, selection))?;
    Ok(results)
}

/// A minimum or a quotient of sizes is no polynomial in the counts, so it becomes one of them.
fn count_if_bounded(
    b: &mut Builder,
    known: &Known,
    node: &NodeProto,
    result: ValueId,
) -> Result<()> {
    let (counted, ty) = (&known.counted, b.ty(result));
    let is_number =
        ty.dtype == DType::I64 && ty.elements() == 1 && !counted.behind(result).is_empty();
    if !is_number
        || !matches!(&*node.op_type, "Min" | "ReduceMin" | "Max" | "ReduceMax" | "Clip" | "Div")
    {
        return Ok(());
    }
    let counts = counted.counts();
    let full = known
        .supposing(b, counted.behind(result).into_iter().map(|at| (at, counts[at].capacity)))?;
    let most = full.value(b, result, Need::Required).ok().and_then(|x| x.scalars().next());
    if let Some(capacity) = most.and_then(|most| usize::try_from(most.to_i64()).ok()) {
        let number = b.reshape(result, &[])?;
        let value = b.clamp(number, 0, capacity as i64)?;
        counted.count_for(result, Count { value, capacity });
    }
    Ok(())
}

fn select(
    b: &mut Builder,
    known: &Known,
    results: &mut [Value],
    selection: Selection,
) -> Result<()> {
    let Selection { count, axes, most } = selection;
    let stored = known.value(b, count, Need::Stored).ok().and_then(|x| x.scalars().next());
    let stored = stored.map(|count| count.to_i64() as usize);
    let mut size = stored.map(Size::from);
    for (output, axis) in axes {
        let mut x = known.counted.padded(b, results[output].tensor()?);
        let room = b.size(x.value, axis)?.min(stored.or(most).unwrap_or(usize::MAX));
        x.value = b.slice(x.value, axis, Range::dense(0, room))?;
        x.sizes[axis] = size.get_or_insert_with(|| known.counted.new_count(count, room)).clone();
        results[output] = Value::Tensor(known.counted.own(b, x)?);
    }
    Ok(())
}

/// Whether this input of the node is a size. A rule may clamp a bound or divide by a step, and then
/// samples do not show what it does with other numbers.
fn takes_a_count(node: &NodeProto, input: usize, step: impl FnOnce() -> Result<Tensor>) -> bool {
    match (&*node.op_type, input) {
        ("Range", 1) => step().is_ok_and(|step| step.to_f64_vec() == [1.0]),
        ("ConstantOfShape", 0) | ("Reshape" | "Expand" | "Tile" | "TopK" | "Pad" | "OneHot", 1) => {
            true
        }
        _ => false,
    }
}

fn masked(
    b: &mut Builder,
    context: Context,
    node: &NodeProto,
    inputs: &[Value],
    build: &Build,
) -> Result<Built> {
    let (known, counted) = (context.known, &context.known.counted);
    let outer: Vec<_> =
        inputs.iter().flat_map(Value::tensors).map(|&x| counted.padded(b, x)).collect();
    let mut used: BTreeSet<_> = outer.iter().flat_map(|x| counted.behind(x.value)).collect();
    used.extend(outer.iter().flat_map(|x| &x.sizes).flat_map(Size::counts));
    let (used, all) = (Vec::from_iter(used), counted.counts());

    // The form is built in a graph of its own, since the rule reads known values from this one.
    let arguments = outer.iter().map(|x| x.value).chain(used.iter().map(|&at| all[at].value));
    let (arguments, mut graph): (Vec<_>, _) = (arguments.collect(), Graph::default());
    let input = |&x: &ValueId| graph.add_input("", InputKind::Data, b.ty(x).clone());
    let parameters = arguments.iter().map(input).collect::<Result<Vec<_>>>()?;
    let renamed =
        |size: &Size| size.with(|count| Size::count(used.partition_point(|&x| x < count)));
    let operand =
        |(x, &value): (&Padded, _)| Padded { value, sizes: x.sizes.iter().map(renamed).collect() };
    let operands: Vec<_> = outer.iter().zip(&parameters).map(operand).collect();
    let count = |(&at, &value): (&usize, _)| Count { value, capacity: all[at].capacity };
    let counts: Vec<_> = used.iter().zip(&parameters[outer.len()..]).map(count).collect();

    let supposing =
        |numbers: &[usize]| known.supposing(b, used.iter().copied().zip(numbers.iter().copied()));
    let (shape, outer_builder) = (OnceCell::new(), &*b);
    let rule = |b: &mut Builder, operands: &[ValueId], numbers: &[usize]| {
        let (supposed, read) = (supposing(numbers)?, Cell::new(Vec::new()));
        let source = |input: ValueId, need| {
            let x = &outer[input.index()];
            if counted.behind(x.value).is_empty() {
                return known.value(outer_builder, x.value, need);
            }
            if !takes_a_count(node, input.index(), || {
                known.value(outer_builder, outer[outer.len() - 1].value, need)
            }) {
                return Err(unsupported!("it depends on how many elements the data selects"));
            }
            let tensor = supposed.value(outer_builder, x.value, need)?;
            read.set([read.take(), vec![(input, tensor.clone())]].concat());
            Ok(tensor)
        };
        let mut operands = operands.iter().copied();
        let inputs = inputs.iter().map(|x| {
            if let Value::Tensor(_) = x { operands.next().map(Value::Tensor) } else { None }
        });
        let inputs = inputs.map(|input| input.unwrap_or(Value::Absent)).collect();
        let context =
            Context { known: &Known::new(&source), seeded_key: &Cell::new(None), ..context };
        let (results, selection) = build(b, context, inputs)?;
        // Two samples show a formula, which the sizes that were read must follow in every call.
        for (input, tensor) in read.take() {
            let flat = b.reshape(input, &[tensor.ty().elements()])?;
            for (position, number) in tensor.scalars().enumerate() {
                let actual = b.slice(flat, 0, Range::dense(position, 1))?;
                let differs = b.with(NotEqual, actual, number)?;
                b.check(differs, "a size that depends on the data is not as it was compiled")?;
            }
        }
        let mut values = Vec::new();
        for result in &results {
            values.extend(result.optional()?);
        }
        values.extend(selection.as_ref().map(|selection| selection.count));
        shape.get_or_init(|| (results, selection));
        Ok(values)
    };
    let mut sizes = Vec::new();
    if let ("Reshape", Some(target)) = (&*node.op_type, outer.get(1)) {
        // A shape is a product that the elements must divide into.
        let numbers = supposing(&vec![0; used.len()])?.value(b, target.value, Need::Required)?;
        let numbers =
            numbers.scalars().map(|x| Size::number(x.to_i64().max(1))).collect::<Vec<_>>();
        sizes.push(Size::product(&numbers));
    }
    let call = Call { counts: &counts, operands: &operands, sizes: &sizes, rule: &rule };
    let results = apply(&mut Builder::new(&mut graph, b.location().clone()), call)?;
    let (mut outputs, mut selection) =
        shape.into_inner().ok_or_else(|| unsupported!("has no masked form"))?;
    results.iter().for_each(|x| graph.add_output(None, x.value));

    let mut padded =
        b.inline(&graph, &arguments)?.into_iter().zip(results).map(|(value, x)| Padded {
            value,
            sizes: x.sizes.iter().map(|size| size.with(|at| Size::count(used[at]))).collect(),
        });
    for (output, x) in outputs.iter_mut().filter(|x| matches!(x, Value::Tensor(_))).zip(&mut padded)
    {
        *output = Value::Tensor(known.counted.own(b, x)?);
    }
    if let (Some(selection), Some(count)) = (&mut selection, padded.next()) {
        selection.count = count.value;
    }
    Ok((outputs, selection))
}

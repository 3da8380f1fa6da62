//! What an op holds of the sizes that depend on data, and its text.
//!
//! The counts are the node's last operands. In text they and the rest come after the op's own
//! arguments, as in `counts=[%n], capacities=[20], counted=["$0[1]=n0", "size[0]=n0+5"]`. That says
//! that axis 1 of the first operand has `%n` elements, and that the first item of `size` is 5 more.

use poptile_graph::{
    Argument, Arguments, Attribute, DType, FromAttribute, Result, Scalar, TensorType, ValueId,
    ensure, invalid, unsupported,
};
use poptile_ir::Builder;
use poptile_ir::counted::{self, Call, Count, Padded, Size};

use crate::schema::Schema;

/// Where a size is among an op's operands and arguments.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Axis {
        operand: usize,
        axis: usize,
    },
    /// A whole argument, or an item of a list.
    Number {
        parameter: usize,
        item: Option<usize>,
    },
}

pub(crate) struct Counted {
    pub capacities: Vec<usize>,
    pub sizes: Vec<(Place, Size)>,
}

impl Counted {
    /// Adds the masked form of `rule`, which takes the other operands and the arguments' values.
    pub fn apply(
        &self,
        b: &mut Builder,
        operands: &[ValueId],
        values: &[Attribute],
        rule: impl Fn(&mut Builder, &[ValueId], Vec<Attribute>) -> Result<Vec<ValueId>>,
    ) -> Result<Vec<Padded>> {
        let own = operands.len().checked_sub(self.capacities.len());
        let (own, counts) = operands.split_at(own.ok_or_else(|| invalid!("a count is missing"))?);
        let is_count = |&count: &ValueId| *b.ty(count) == TensorType::new(DType::I64, []);
        ensure!(counts.iter().all(is_count), "a count must be an i64 of rank 0");
        let counts = counts.iter().zip(&self.capacities);
        let counts: Vec<_> = counts.map(|(&value, &capacity)| Count { value, capacity }).collect();
        let mut operands: Vec<_> = own.iter().map(|&x| Padded::whole(b, x)).collect();
        let mut sizes = Vec::new();
        for (place, size) in &self.sizes {
            let Place::Axis { operand, axis } = *place else {
                sizes.push(size.clone());
                continue;
            };
            let room = operands.get_mut(operand).and_then(|x| x.sizes.get_mut(axis));
            let room = room.filter(|room| **room == size.capacity(&counts).into());
            *room.ok_or_else(|| invalid!("operand {operand} has no axis {axis} for {size}"))? =
                size.clone();
        }
        // A shape is a product that the elements must divide into.
        for numbers in self
            .values_at(values, &vec![0; counts.len()])
            .iter()
            .flat_map(Vec::<i64>::from_attribute)
        {
            let numbers: Vec<_> =
                numbers.into_iter().filter(|&x| x > 0).map(Size::number).collect();
            sizes.push(Size::product(&numbers));
        }
        let rule = |b: &mut Builder, operands: &[ValueId], numbers: &[usize]| {
            rule(b, operands, self.values_at(values, numbers))
        };
        counted::apply(b, Call { counts: &counts, operands: &operands, sizes: &sizes, rule: &rule })
    }

    /// Refuses a count for any argument but a size. A rule may clamp a bound, or take a shift modulo
    /// something, and then samples do not show what it does with other numbers.
    pub fn check_arguments(&self, schema: &Schema, values: &[Attribute]) -> Result<()> {
        for (place, _) in &self.sizes {
            let Place::Number { parameter, .. } = *place else { continue };
            let (name, step) = (schema.parameters[parameter].name, schema.position("step"));
            let is_size = match (schema.name, name) {
                ("arange", "start" | "end") => step.is_none_or(|at| values[at] == 1_i64.into()),
                ("narrow", "start" | "length")
                | ("eye" | "randperm", "n" | "m")
                | ("topk", "k") => true,
                (
                    _,
                    "size" | "shape" | "sizes" | "repeats" | "pad" | "num_classes" | "output_size",
                ) => true,
                _ => false,
            };
            if !is_size {
                return Err(unsupported!(
                    "`{name}` must be known at compile time, but depends on data"
                ));
            }
        }
        Ok(())
    }

    /// The op's arguments when the counts are these numbers.
    fn values_at(&self, values: &[Attribute], numbers: &[usize]) -> Vec<Attribute> {
        let mut values = values.to_vec();
        for (place, size) in &self.sizes {
            let Place::Number { parameter, item } = *place else { continue };
            let targets = match (&mut values[parameter], item) {
                (Attribute::List(items), Some(item)) => {
                    items.get_mut(item..=item).unwrap_or_default()
                }
                (Attribute::List(items), None) => items,
                (value, _) => std::slice::from_mut(value),
            };
            for target in targets {
                let number = size.signed_at(|count| numbers[count]);
                match target {
                    Attribute::Scalar(Scalar::Int(old)) => *old = number,
                    Attribute::Scalar(Scalar::Float(old)) => *old = number as f64,
                    _ => {}
                }
            }
        }
        values
    }

    /// As text has them, for a node of this many operands.
    pub fn arguments(&self, schema: &Schema, operands: usize) -> [Argument; 3] {
        let counts = (operands - self.capacities.len()..operands).map(Attribute::Operand);
        let line = |(place, size): &(Place, Size)| match *place {
            Place::Axis { operand, axis } => format!("${operand}[{axis}]={size}"),
            Place::Number { parameter, item } => {
                let item = item.map(|item| format!("[{item}]")).unwrap_or_default();
                format!("{}{item}={size}", schema.parameters[parameter].name)
            }
        };
        [
            Argument::named("counts", Attribute::List(counts.collect())),
            Argument::named("capacities", self.capacities.clone()),
            Argument::named("counted", Vec::from_iter(self.sizes.iter().map(line))),
        ]
    }

    /// Takes those out of parsed text, if they are there. The rest tell the schema, which reads them.
    pub fn take_from(
        arguments: &mut Arguments,
    ) -> Result<Option<impl FnOnce(&Schema) -> Result<Counted> + use<>>> {
        let Some(lines) = arguments.take_optional::<Vec<String>>("counted")? else {
            return Ok(None);
        };
        let capacities: Vec<usize> = arguments.take("capacities")?;
        let is_counts = |x: &mut Argument| {
            x.name.as_deref() == Some("counts")
                && matches!(&x.value, Attribute::List(items) if items.len() == capacities.len())
        };
        let has_counts = arguments.given.pop_if(is_counts).is_some();
        ensure!(has_counts, "`counts` must come last, with a value for each of `capacities`");
        let is_small = |&capacity: &usize| capacity <= 1 << 40;
        ensure!(capacities.iter().all(is_small), "a capacity is over 2^40");
        Ok(Some(move |schema: &Schema| {
            let read = |line: &String| {
                let (place, size) = line.split_once('=').unwrap_or((line, ""));
                let (place, size) = (Place::parse(place, schema), size.parse::<Size>()?);
                let is_sound = size.grows() && size.counts().all(|at| at < capacities.len());
                let place = place.filter(|_| is_sound);
                Ok((
                    place.ok_or_else(|| invalid!("`{line}` does not give a size of this op"))?,
                    size,
                ))
            };
            let sizes = lines.iter().map(read).collect::<Result<_>>()?;
            Ok(Counted { capacities, sizes })
        }))
    }
}

impl Place {
    fn parse(text: &str, schema: &Schema) -> Option<Place> {
        let (name, item) = match text.strip_suffix(']') {
            Some(text) => {
                text.split_once('[').and_then(|(x, at)| Some((x, Some(at.parse().ok()?))))?
            }
            None => (text, None),
        };
        Some(match name.strip_prefix('$') {
            Some(operand) => Place::Axis { operand: operand.parse().ok()?, axis: item? },
            None => Place::Number { parameter: schema.position(name)?, item },
        })
    }
}

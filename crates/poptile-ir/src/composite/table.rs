//! The table that each family of composites is declared with.

use std::ops::RangeInclusive;

use poptile_graph::{Argument, Result, ValueId};

use crate::Builder;

/// Who converts 16-bit operands to `f32`, and the results back to the first operand's dtype.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Precision {
    /// The table does, and the first operand must be a float.
    Float,
    /// The table does.
    Widened,
    /// The expansion does, or there is no arithmetic.
    Own,
}

/// What the table knows of an op.
pub(super) trait Entry {
    fn name(&self) -> &'static str;
    fn attributes(&self) -> Vec<Argument>;
    /// How many operands it takes, and who widens them.
    fn traits(&self) -> (RangeInclusive<usize>, Precision);
    fn formula(&self, b: &mut Builder, operands: &[ValueId]) -> Result<Vec<ValueId>>;
}

/// What an expansion may return.
pub(super) trait Results {
    fn into_list(self) -> Vec<ValueId>;
}

impl Results for ValueId {
    fn into_list(self) -> Vec<ValueId> {
        vec![self]
    }
}

impl Results for Vec<ValueId> {
    fn into_list(self) -> Vec<ValueId> {
        self
    }
}

impl<const N: usize> Results for [ValueId; N] {
    fn into_list(self) -> Vec<ValueId> {
        self.into()
    }
}

/// Declares a family. An entry is `Name { attributes }, operand counts, precision => expansion;`.
macro_rules! composites {
    ($(#[$family_doc:meta])* $family:ident:
        $($(#[$doc:meta])* $name:ident $({ $($field:ident: $ty:ty),* })?,
        $operands:expr, $precision:ident => $expand:path;)*) => {
        $(#[$family_doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "each variant describes its fields")]
        pub enum $family {
            $($(#[$doc])* $name $({ $($field: $ty),* })?,)*
        }

        #[allow(unused, unreachable_code, reason = "a family may be empty")]
        const _: () = {
            use poptile_graph::{Argument, Arguments, Result, ValueId};

            use $crate::Builder;
            use $crate::composite::table::{Entry, Precision, Results};

            impl $family {
                #[allow(unused_variables, reason = "a family may have no attributes")]
                pub(super) fn parse(name: &str, arguments: &mut Arguments) -> Result<Option<Self>> {
                    Ok(match name {
                        $(stringify!($name) => Some($family::$name {
                            $($($field: arguments.take(stringify!($field))?),*)?
                        }),)*
                        _ => None,
                    })
                }
            }

            impl Entry for $family {
                fn name(&self) -> &'static str {
                    match *self { $($family::$name { .. } => stringify!($name),)* }
                }

                fn attributes(&self) -> Vec<Argument> {
                    match self.clone() {$(
                        $family::$name { $($($field),*)? } => {
                            vec![$($(Argument::named(stringify!($field), $field)),*)?]
                        }
                    )*}
                }

                fn traits(&self) -> (std::ops::RangeInclusive<usize>, Precision) {
                    match *self { $($family::$name { .. } => ($operands, Precision::$precision),)* }
                }

                fn formula(&self, b: &mut Builder, operands: &[ValueId]) -> Result<Vec<ValueId>> {
                    match self.clone() {$(
                        $family::$name { $($($field),*)? } => {
                            $expand(b, operands $($(, $field)*)?).map(Results::into_list)
                        }
                    )*}
                }
            }
        };
    };
}

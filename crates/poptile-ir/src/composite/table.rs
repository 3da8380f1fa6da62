//! The table that each family of composites is declared with.

use std::ops::RangeInclusive;

use poptile_graph::{Argument, Result, ValueId};

use crate::{Backward, Builder};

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
    fn owns_gradient(&self) -> bool;
    /// Nothing, unless the op owns its gradient.
    fn gradient(&self, b: &mut Builder, backward: &Backward) -> Result<Vec<Option<ValueId>>>;
}

/// What a gradient rule may return: a gradient for each of the first operands, or `None` for zero.
pub(super) trait Gradients {
    fn into_list(self) -> Vec<Option<ValueId>>;
}

impl Gradients for ValueId {
    fn into_list(self) -> Vec<Option<ValueId>> {
        vec![Some(self)]
    }
}

impl<T: Into<Option<ValueId>>> Gradients for Vec<T> {
    fn into_list(self) -> Vec<Option<ValueId>> {
        self.into_iter().map(Into::into).collect()
    }
}

impl<T: Into<Option<ValueId>>, const N: usize> Gradients for [T; N] {
    fn into_list(self) -> Vec<Option<ValueId>> {
        Vec::from(self).into_iter().map(Into::into).collect()
    }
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

/// The gradient rule's result, if there is a rule.
macro_rules! gradient {
    (; $($argument:ident),*) => {{
        let _ = ($(&$argument,)*);
        Ok(Vec::new())
    }};
    ($rule:path; $($argument:ident),*) => {
        $rule($($argument),*).map($crate::composite::table::Gradients::into_list)
    };
}

/// Declares a family. An entry is `Name { attributes }, operand counts, precision => expansion;`.
/// An op that owns its gradient names that rule after its expansion. Both get the attributes.
macro_rules! composites {
    ($(#[$family_doc:meta])* $family:ident:
        $($(#[$doc:meta])* $name:ident $({ $($field:ident: $ty:ty),* })?,
        $operands:expr, $precision:ident => $expand:path $(, $gradient:path)?;)*) => {
        $(#[$family_doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "each variant describes its fields")]
        pub enum $family {
            $($(#[$doc])* $name $({ $($field: $ty),* })?,)*
        }

        const _: () = {
            use poptile_graph::{Argument, Arguments, Result, ValueId};

            use $crate::Builder;
            use $crate::composite::table::{Entry, Precision, Results};

            impl $family {
                pub(super) const NAMES: &[&str] = &[$(stringify!($name)),*];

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

                fn owns_gradient(&self) -> bool {
                    match *self { $($family::$name { .. } => !stringify!($($gradient)?).is_empty(),)* }
                }

                fn gradient(
                    &self,
                    b: &mut Builder,
                    backward: &$crate::Backward,
                ) -> Result<Vec<Option<ValueId>>> {
                    match self.clone() {$(
                        $family::$name { $($($field),*)? } => {
                            gradient!($($gradient)?; b, backward $($(, $field)*)?)
                        }
                    )*}
                }
            }
        };
    };
}

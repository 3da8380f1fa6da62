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

/// What an expansion or a gradient rule may return: one value or several. A gradient rule gives one
/// for each of the first operands, or `None` for zero.
pub(super) trait IntoList<T> {
    fn into_list(self) -> Vec<T>;
}

impl<T: From<ValueId>> IntoList<T> for ValueId {
    fn into_list(self) -> Vec<T> {
        vec![self.into()]
    }
}

impl<T, U: Into<T>> IntoList<T> for Vec<U> {
    fn into_list(self) -> Vec<T> {
        self.into_iter().map(Into::into).collect()
    }
}

impl<T, U: Into<T>, const N: usize> IntoList<T> for [U; N] {
    fn into_list(self) -> Vec<T> {
        self.map(Into::into).into()
    }
}

/// The gradient rule's result, if there is a rule.
macro_rules! gradient {
    (; $($argument:ident),*) => {{
        let _ = ($(&$argument,)*);
        Ok(Vec::new())
    }};
    ($rule:path; $($argument:ident),*) => {
        $rule($($argument),*).map($crate::composite::table::IntoList::into_list)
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
            use $crate::composite::table::{Entry, IntoList, Precision};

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
                            $expand(b, operands $($(, $field)*)?).map(IntoList::into_list)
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

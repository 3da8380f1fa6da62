//! What an entry says about the memory of its results.

/// How PyTorch lays out an op's results, which matters only to writes through aliases and to
/// `as_strided`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Aliasing {
    /// New memory, with its axes in the order that the operands have theirs.
    Fresh,
    /// New memory in row-major order.
    RowMajor,
    /// New memory in an order that the kernel chooses.
    AnyLayout,
    /// New memory as the argument `stride` or `physical_layout` has it.
    Chosen,
    /// A changed copy of all the memory that the first argument lies in.
    Scatter,
    /// Memory that outlives the call.
    Constant,
    /// Always an alias of the operand that the rule views.
    View,
    /// The first argument's memory, read as other elements. Writes are followed only where the
    /// rule builds nothing but views.
    Reinterpret,
    /// The first argument's bytes, as another dtype.
    Retype,
    /// An alias if the strides allow the new shape.
    Reshape,
    /// An alias if the first argument has the memory format.
    Contiguous,
    /// The first argument itself if that has the dtype, the device and the memory format.
    Convert,
    /// A view of the only operand if the equation sums nothing, and else like `AnyLayout`.
    Einsum,
    /// Perhaps the first operand itself, if that has the result's type.
    MaybeSame,
    /// The first argument, which in eager PyTorch may be a view of any of the others.
    AnyOf,
    /// A view of the first argument, at a position that is a tensor.
    Picked,
    /// A view of the memory that the first argument lies in, with the given strides.
    Memory,
    /// A row-major copy of such a view.
    MemoryCopy,
    /// Like `Scatter`, with the change made through such a view.
    MemoryScatter,
}

impl Aliasing {
    pub fn may_alias(self) -> bool {
        use Aliasing::{AnyOf, Contiguous, Convert, Einsum, MaybeSame, Reinterpret, Reshape};
        self.is_view()
            || self == AnyOf
            || matches!(self, Reinterpret | Reshape | Contiguous | Convert | Einsum | MaybeSame)
    }

    /// Whether the op has a `_copy` form, and an in-place form that changes only the shape.
    pub fn is_view(self) -> bool {
        matches!(self, Self::View | Self::Retype | Self::Memory | Self::Picked)
    }

    /// Whether the result's values depend on how the operand is laid out.
    pub fn addresses_memory(self) -> bool {
        matches!(self, Self::Memory | Self::MemoryCopy | Self::MemoryScatter)
    }
}

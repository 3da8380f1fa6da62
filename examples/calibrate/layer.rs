//! A row of poplibs' benchmarks, and the graph that does the same work.

use serde::Deserialize;

/// The columns that a kind does not use are empty.
#[derive(Deserialize)]
pub struct Layer {
    pub name: String,
    pub kind: String,
    pub target: String,
    pub tiles: usize,
    pub cycles: u64,
    dtype: String,
    groups: Option<usize>,
    m: Option<usize>,
    k: Option<usize>,
    n: Option<usize>,
    batch: Option<usize>,
    in_ch_per_group: Option<usize>,
    out_ch_per_group: Option<usize>,
    in_h: Option<usize>,
    in_w: Option<usize>,
    k_h: Option<usize>,
    k_w: Option<usize>,
    stride_h: Option<usize>,
    stride_w: Option<usize>,
    pad_lo_h: Option<usize>,
    pad_lo_w: Option<usize>,
    pad_hi_h: Option<usize>,
    pad_hi_w: Option<usize>,
    out_h: Option<usize>,
    out_w: Option<usize>,
    op: String,
    reduce_shape: String,
    reduce_dims: String,
}

impl Layer {
    /// The text of the `ir` stage, unless the kind is unknown or a column is missing.
    pub fn graph(&self) -> Option<String> {
        let body = match &*self.kind {
            "gemm" => self.gemm(),
            "fc" => self.fully_connected(),
            "conv" => self.convolution(),
            "pool" if self.op == "MAX" => self.max_pool(),
            "reduce" => self.reduction(),
            _ => None,
        };
        Some(format!("ir {{\n{}\n}}", body?))
    }

    fn gemm(&self) -> Option<String> {
        let (t, m, k, n) = (&self.dtype, self.m?, self.k?, self.n?);
        Some(format!(
            "input %a: {t}[{m},{k}]  input %b: {t}[{k},{n}]  input %c: {t}[{m},{n}]  input %scale: {t}[]
             %product = MatMul(%a, %b)
             %scaled = Mul(%product, %scale)
             %sum = Add(%c, %scaled)
             return %sum"
        ))
    }

    fn fully_connected(&self) -> Option<String> {
        let (t, g, m, k, n) = (&self.dtype, self.groups?, self.m?, self.k?, self.n?);
        Some(format!(
            "input %x: {t}[{g},{m},{k}]  input %w: {t}[{g},{k},{n}]  input %dy: {t}[{g},{m},{n}]
             %y = MatMul(%x, %w) @forward
             %wt = Transpose(%w, perm=[0,2,1])
             %dx = MatMul(%dy, %wt) @input_gradient
             %xt = Transpose(%x, perm=[0,2,1])
             %dw = MatMul(%xt, %dy) @weight_gradient
             return %y, %dx, %dw"
        ))
    }

    fn convolution(&self) -> Option<String> {
        let (t, g, c, o) =
            (&self.dtype, self.groups?, self.in_ch_per_group?, self.out_ch_per_group?);
        let Geometry { inputs, field, window, sliding } = self.geometry()?;
        Some(format!(
            "{inputs}  input %w: {t}[{},{c},{window}]
             %y = Conv(%x, %w, {sliding}, groups={g}) @forward
             %dx = ConvTranspose(%dy, %w, {sliding}, groups={g}, field=[{field}]) @input_gradient
             %dw = ConvWeightGradient(%x, %dy, {sliding}, groups={g}, window=[{window}]) @weight_gradient
             return %y, %dx, %dw",
            g * o
        ))
    }

    fn max_pool(&self) -> Option<String> {
        let Geometry { inputs, field, window, sliding } = self.geometry()?;
        Some(format!(
            "{inputs}
             %y = MaxPool(%x, window=[{window}], {sliding}, ceil=false)
             %where = MaxPoolIndices(%x, window=[{window}], {sliding}, ceil=false)
             %dx = MaxPoolGradient(%dy, %where, field=[{field}])
             return %y, %dx"
        ))
    }

    fn reduction(&self) -> Option<String> {
        let (shape, axes) =
            (self.reduce_shape.replace('x', ","), self.reduce_dims.replace(';', ","));
        let reduced = match &*self.op {
            "ADD" => "%y = ReduceSum(%x",
            "MAX" => "%y = ReduceMax(%x",
            "SQUARE_ADD" => "%squares = Mul(%x, %x)  %y = ReduceSum(%squares",
            _ => return None,
        };
        Some(format!(
            "input %x: {}[{shape}]  {reduced}, axes=[{axes}], keep=false)  return %y",
            self.dtype
        ))
    }

    fn geometry(&self) -> Option<Geometry> {
        let pair = |h: Option<usize>, w: Option<usize>| Some(format!("{},{}", h?, w?));
        let (t, batch, field) = (&self.dtype, self.batch?, pair(self.in_h, self.in_w)?);
        let (c, o) = (self.groups? * self.in_ch_per_group?, self.groups? * self.out_ch_per_group?);
        let positions = pair(self.out_h, self.out_w)?;
        Some(Geometry {
            inputs: format!(
                "input %x: {t}[{batch},{c},{field}]  input %dy: {t}[{batch},{o},{positions}]"
            ),
            field,
            window: pair(self.k_h, self.k_w)?,
            sliding: format!(
                "strides=[{}], dilations=[1,1], pads=[{},{}]",
                pair(self.stride_h, self.stride_w)?,
                pair(self.pad_lo_h, self.pad_lo_w)?,
                pair(self.pad_hi_h, self.pad_hi_w)?
            ),
        })
    }
}

/// The pieces of text that a convolution and a pool have in common.
struct Geometry {
    inputs: String,
    field: String,
    window: String,
    sliding: String,
}

//! Tests on files that PyTorch writes. `cargo xtask test` makes them, and names their folders in
//! `POPTILE_OP_CASES` and `POPTILE_PRETRAINED`.

mod capture;
mod case;
mod gradients;
mod guards;
mod op_cases;
mod pretrained;
mod stages;

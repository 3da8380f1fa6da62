//! Why an op has no rule, and what to do about it.

use poptile_graph::{Error, unsupported};

/// The error for an op without a rule. The standard domain is the empty one.
pub(super) fn no_rule(domain: &str, op: &str) -> Error {
    let reason = match (domain, op) {
        ("com.microsoft.nchwc" | "com.ms.internal.nhwc", _) => {
            "ONNX Runtime laid this file out for one kind of processor; use the original model, or \
             save it again at ORT_ENABLE_EXTENDED"
        }
        ("com.microsoft", "EPContext") => {
            "it holds code that was compiled for another accelerator; use the original model"
        }
        ("com.microsoft", "BeamSearch" | "GreedySearch" | "Sampling" | "WhisperBeamSearch") => {
            "a whole search in one node is not supported; run the decoder's own file step by step"
        }
        (
            "com.microsoft",
            "BiasAdd"
            | "BiasSplitGelu"
            | "GatedRelativePositionBias"
            | "GemmFastGelu"
            | "GroupNorm"
            | "LongformerAttention"
            | "NhwcConv"
            | "PackedAttention"
            | "PackedMultiHeadAttention"
            | "RelativePositionBias"
            | "RemovePadding"
            | "RestorePadding"
            | "SkipGroupNorm",
        ) => {
            "ONNX Runtime has this op for GPUs alone; use the original model, or optimize it \
             without that fusion"
        }
        ("ai.onnx.ml", _) => {
            "the ops of ai.onnx.ml are not supported; convert the model to tensor ops, or do this \
             step on the host"
        }
        ("", _) => "the op is not supported; define it with `Options::custom_op`",
        _ => {
            return unsupported!(
                "the op, of the domain {domain}, is not supported; export the model with standard \
                 ops, or define it with `Options::custom_op`"
            );
        }
    };
    Error::unsupported(reason)
}

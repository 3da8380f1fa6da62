"""How many chips Llama-3-8B needs, and how fast it generates, from its configuration alone."""

import poptile
import torch
from transformers import AutoConfig, AutoModelForCausalLM

config = AutoConfig.for_model(
    "llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.half).eval()
prompt = torch.ones(1, 512, dtype=torch.long)

for width in 1, 4:
    options = poptile.Options().target("mk2").ipus("auto").tensorParallel(width)
    report = poptile.inferenceModel(model, options).reviewGenerate(prompt, max_length=1024).report()
    speed = report["generation"]
    print(
        f"tensorParallel({width}): {'fits' if report['fits'] else 'does not fit'} on "
        f"{report['ipus']} chips, first token after {speed['first_token_seconds']:.2f} s, "
        f"then {speed['tokens_per_second']:.0f} tokens a second"
    )

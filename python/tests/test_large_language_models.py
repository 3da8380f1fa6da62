"""Generation by pretrained models, and the sizes of large ones, if `POPTILE_ALL_MODELS` is set."""

import os
import subprocess
import sys

import poptile
import pytest
import torch
import transformers

pytestmark = pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="they are slow")

_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
LARGE = {
    "llama-3-8b": _LLAMA_3 | {"intermediate_size": 14336},
    "llama-3-70b": _LLAMA_3
    | {"hidden_size": 8192, "intermediate_size": 28672}
    | {"num_hidden_layers": 80, "num_attention_heads": 64},
    "mixtral-8x7b": {"model_type": "mixtral"},
}


def assert_generates_alike(model, **arguments):
    executor = poptile.inferenceModel(model, poptile.Options().target("mk2"))
    arguments |= {"max_new_tokens": 32, "do_sample": False}
    assert executor.generate(**arguments).tolist() == model.generate(**arguments).tolist()
    report = executor.report()
    step = report["programs"]["decode"]
    print(f"{type(model).__name__}: {report['generation']}, a step takes {step}")
    assert step["host_io"] < 0.05 * step["total"]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_decoder_continues_as_pytorch_does(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_generates_alike(model, **tokenizer("The history of the computer", return_tensors="pt"))


def test_t5_translates_as_pytorch_does():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    text = "translate English to German: The old house by the river was sold last year."
    assert_generates_alike(model, **tokenizer(text, return_tensors="pt"))


def test_whisper_transcribes_as_pytorch_does():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    assert_generates_alike(model, input_features=0.3 * torch.randn(1, 80, 3000))


def sized(name, options, change=lambda model: None):
    config = transformers.AutoConfig.for_model(**LARGE[name])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.half).eval()
    change(model)
    executor = poptile.inferenceModel(model, options.target("mk2").ipus("auto"))
    report = executor.reviewGenerate(torch.ones(1, 512, dtype=torch.long), max_length=1024).report()
    print(f"{name}: {report['ipus']} chips, {report['generation']}")
    assert report["fits"] and report["generation"]["context"] == 1024
    return report["ipus"], report["generation"]["tokens_per_second"]


def test_llama_8b_takes_few_more_chips_than_its_weights_and_gains_by_split_layers():
    chips, speed = sized("llama-3-8b", poptile.Options())
    assert 17 < chips <= 21
    chips, split_speed = sized("llama-3-8b", poptile.Options().tensorParallel(4))
    assert chips <= 24 and split_speed >= 1.5 * speed


def test_llama_8b_takes_fewer_chips_with_weights_of_a_byte():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    chips, _ = sized(
        "llama-3-8b", poptile.Options(), lambda it: quantize_(it, Int8WeightOnlyConfig())
    )
    assert chips <= 12


@pytest.mark.parametrize("name", LARGE)
def test_a_large_model_is_sized_in_little_memory(name):
    # A new process, whose peak is not that of an earlier test.
    script = f"""
import sys
sys.path[:] = {sys.path!r}
from {__name__} import poptile, sized
sized({name!r}, poptile.Options())
print(*(line for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    print(run.stdout)
    assert int(run.stdout.split()[-2]) < 2 << 20

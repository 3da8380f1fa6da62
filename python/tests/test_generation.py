"""`generate` on the device, against the same call on the host."""

import threading
from pathlib import Path

import poptile
import pytest
import torch
import transformers
from language_models import WORDS, language_model, prompt
from torch import nn
from torch.testing import assert_close

SMALL_CHIP = Path(__file__).with_name("eight_tiles.toml")
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def options():
    return poptile.Options().strictMode().target(SMALL_CHIP)


def assert_same_tokens(executor, *args, **kwargs):
    torch.manual_seed(3)
    found = executor.generate(*args, **kwargs)
    torch.manual_seed(3)
    expected = executor.model.generate(*args, **kwargs)
    if kwargs.get("output_logits"):
        assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
        found, expected = found.sequences, expected.sequences
    assert found.tolist() == expected.tolist()
    return found


@pytest.fixture
def compiles():
    seen = []
    handle = poptile.registerPostCompileHook(lambda: seen.append(None))
    yield seen
    handle.remove()


@pytest.mark.parametrize("kind", ["llama", "gemma", "mixtral", "gpt2", "mistral", "gemma2"])
def test_a_padded_batch_gets_pytorchs_tokens_and_logits(kind):
    executor = poptile.inferenceModel(language_model(kind), options())
    arguments = prompt(2, 41, padding=5) | {"max_new_tokens": 8}
    assert_same_tokens(executor, **arguments)
    assert_same_tokens(executor, **arguments, **WITH_LOGITS)


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_an_encoder_decoder_takes_sources_of_any_length(kind, beams, compiles):
    executor = poptile.inferenceModel(language_model(kind), options())
    for length, padding in (9, 4), (30, 0):
        arguments = prompt(2, length, padding, side="right")
        assert_same_tokens(executor, **arguments, max_new_tokens=6, num_beams=beams, **WITH_LOGITS)
    assert len(compiles) == 1


def test_a_decoder_prompt_and_given_encodings_are_read():
    model, source = language_model("t5"), prompt(2, 7)["input_ids"]
    executor, start = poptile.inferenceModel(model, options()), torch.tensor([[0, 8, 9], [0, 4, 4]])
    assert_same_tokens(executor, source, decoder_input_ids=start, max_new_tokens=4, **WITH_LOGITS)
    encoded = model.get_encoder()(source)
    assert_same_tokens(executor, encoder_outputs=encoded, max_new_tokens=4, **WITH_LOGITS)


def test_speech_goes_through_the_models_own_generate():
    executor = poptile.inferenceModel(language_model("whisper"), options())
    assert_same_tokens(executor, torch.randn(2, 8, 20), max_new_tokens=9)
    assert executor.report()["generation"]["context"] == 32


def test_prompts_of_other_lengths_share_the_programs(compiles):
    executor = poptile.inferenceModel(
        language_model("gpt2", max_position_embeddings=100), options()
    )
    # The last chunk of the longest would pass the end of the positions.
    for length, padding in (3, 0), (97, 0), (64, 9), (1, 0), (65, 0):
        assert_same_tokens(executor, **prompt(1, length, padding), max_new_tokens=4)
    assert len(compiles) == 1


def test_a_longer_cache_serves_shorter_texts(compiles):
    executor = poptile.inferenceModel(language_model("llama"), options())
    for length in 140, 20:
        assert_same_tokens(executor, **prompt(1, length), max_new_tokens=3)
    assert len(compiles) == 1 and executor.report()["generation"]["context"] == 512


def test_the_cache_is_shorter_if_it_must_be(tmp_path):
    (chip := tmp_path / "chip.toml").write_text("tiles = 8\nbytes_per_tile = 100000")
    model = language_model("llama", max_position_embeddings=4096)
    executor = poptile.inferenceModel(model, poptile.Options().target(chip))
    assert_same_tokens(executor, **prompt(8, 5), max_new_tokens=3)
    assert executor.report()["generation"]["context"] < 512


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 20, "temperature": 0.8, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 5, "bad_words_ids": [[7], [8, 9]]},
        {"suppress_tokens": list(range(10, WORDS)), "forced_eos_token_id": 2},
        {"eos_token_id": list(range(40, 70))},
        {"use_cache": False},
        {"prefill_chunk_size": 4, "max_cache_len": 30},
        {"cache_implementation": "static"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_settings_of_the_loop_hold(settings):
    executor = poptile.inferenceModel(language_model("llama"), options())
    assert_same_tokens(executor, **prompt(2, 11, padding=3), max_new_tokens=9, **settings)


def test_a_prompt_may_be_embeddings():
    executor = poptile.inferenceModel(language_model("llama"), options())
    assert_same_tokens(
        executor, inputs_embeds=torch.randn(2, 5, 32), max_new_tokens=4, **WITH_LOGITS
    )


def test_a_streamer_and_a_stopping_criterion_see_each_token():
    class Recorder(transformers.generation.BaseStreamer):
        def __init__(self):
            self.tokens, self.ended = [], threading.Event()

        def put(self, value):
            self.tokens += value.flatten().tolist()

        def end(self):
            self.ended.set()

    model, streamer = language_model("llama"), Recorder()
    arguments = prompt(1, 4) | {"max_new_tokens": 20, "eos_token_id": None}
    arguments["stopping_criteria"] = [lambda ids, _: torch.tensor([ids.shape[1] == 9])]
    generate = poptile.inferenceModel(model, options()).generate
    thread = threading.Thread(target=generate, kwargs=arguments | {"streamer": streamer})
    thread.start()
    thread.join()
    assert streamer.ended.is_set() and streamer.tokens == model.generate(**arguments)[0].tolist()
    assert len(streamer.tokens) == 9


@pytest.mark.parametrize(("ipus", "width", "replicas"), [(3, 1, 1), (1, 2, 1), (4, 2, 2)])
@pytest.mark.parametrize("kind", ["mixtral", "t5"])
def test_several_chips_generate_as_one_does(kind, ipus, width, replicas):
    spread = options().ipus(ipus).tensorParallel(width).replicationFactor(replicas)
    executor = poptile.inferenceModel(language_model(kind), spread)
    assert_same_tokens(executor, **prompt(2, 9), max_new_tokens=5, num_beams=2, **WITH_LOGITS)
    assert executor.report()["ipus"] == max(ipus, width) * replicas


def test_blocks_place_both_programs():
    model = language_model("llama")
    poptile.BeginBlock(model.model.layers[1], ipu_id=1)
    executor = poptile.inferenceModel(model, options())
    assert_same_tokens(executor, **prompt(1, 6), max_new_tokens=5, **WITH_LOGITS)
    assert executor.report()["ipus"] == 2


def test_the_programs_share_weights_and_send_only_tokens():
    model = language_model("llama", vocab_size=8000)
    executor = poptile.inferenceModel(model, options())
    assert_same_tokens(executor, **prompt(1, 70), max_new_tokens=3)
    report, tiles = executor.report(), executor.stage("tiles")
    assert tiles.count("weight %lm_head.weight") == tiles.count("weight %cache.0.keys") == 1
    # At 8 bytes a cycle or less, the logits alone would take this long.
    assert report["programs"]["decode"]["host_io"] < 8000 * 4 / 8
    cycle = report["device_seconds"] / report["cycles"]["total"]
    chunk, step = (report["programs"][name]["total"] * cycle for name in ("prompt", "decode"))
    assert report["generation"]["first_token_seconds"] == pytest.approx(2 * chunk)
    assert report["generation"]["tokens_per_second"] == pytest.approx(1 / step)


def test_changes_of_the_module_are_followed_and_leave_no_trace(compiles):
    model, arguments = language_model("llama"), prompt(1, 6) | {"max_new_tokens": 6}
    executor, attributes = poptile.inferenceModel(model, options()), set(vars(model))
    keys = model.model.layers[0].self_attn.v_proj.weight
    before = keys.detach().clone()
    # This leaves NaN all over the cache.
    keys.data.fill_(torch.nan)
    executor.generate(**prompt(1, 90), max_new_tokens=6, **WITH_LOGITS)
    keys.data.copy_(before)
    assert_same_tokens(executor, **arguments, **WITH_LOGITS)
    assert len(compiles) == 1 and set(vars(model)) == attributes
    logits = executor(arguments["input_ids"], use_cache=False).logits
    assert_close(logits, model(arguments["input_ids"]).logits, rtol=1e-4, atol=1e-4)


def test_a_failure_leaves_the_executor_usable():
    executor = poptile.inferenceModel(language_model("llama"), options().ipus(2))
    with pytest.raises(poptile.Error, match=f"index {WORDS} is out of range"):
        executor.generate(torch.tensor([[3, WORDS]]), max_new_tokens=2)
    with pytest.raises(ZeroDivisionError):
        executor.generate(**prompt(1, 2), max_new_tokens=2, stopping_criteria=[lambda *_: 1 / 0])
    assert_same_tokens(executor, **prompt(1, 2), max_new_tokens=2)


def test_a_wrapper_and_a_training_model_generate_on_the_device(compiles):
    class Tuned(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = language_model("llama")

        def forward(self, ids):
            return self.inner(ids, labels=ids, use_cache=False).loss

        def generate(self, ids):
            return self.inner.generate(ids, max_new_tokens=5)

    ids = prompt(2, 6)["input_ids"]
    training = poptile.trainingModel(Tuned(), options())
    for _ in range(2):
        training(ids)
        assert_same_tokens(training, ids)
    assert len(compiles) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output_hidden_states": True}, "`output_hidden_states`"),
        ({"guidance_scale": 2.0}, "`guidance_scale`"),
        ({"prompt_lookup_num_tokens": 3}, "`prompt_lookup_num_tokens`"),
        ({"cache": transformers.DynamicCache()}, "the cache stays on the tiles"),
        ({"assistant_model": nn.Identity()}, "`assistant_model`"),
    ],
)
def test_what_the_device_cannot_do_is_refused(settings, message):
    executor = poptile.inferenceModel(language_model("llama"), options())
    with pytest.raises(poptile.Error, match=message):
        executor.generate(**prompt(1, 4), max_new_tokens=2, **settings)


def test_other_refusals_name_their_cause(tmp_path):
    with pytest.raises(poptile.Error, match="only the keys and values of attention"):
        poptile.inferenceModel(language_model("mamba")).generate(**prompt(1, 4), max_new_tokens=2)
    executor = poptile.inferenceModel(language_model("llama"), options().replicationFactor(2))
    with pytest.raises(poptile.Error, match="2 replicas cannot share a batch of 3"):
        executor.generate(**prompt(3, 4), max_new_tokens=2)
    executor.generate(**prompt(2, 4), max_new_tokens=2)
    with pytest.raises(poptile.Error, match="is that of a method"):
        executor.save(tmp_path / "model.ptile")


def test_a_model_that_needs_a_growing_cache_is_refused():
    config = transformers.GPTNeoConfig(
        vocab_size=WORDS, hidden_size=16, num_layers=1, attention_types=[[["local"], 1]]
    )
    executor = poptile.inferenceModel(transformers.GPTNeoForCausalLM(config).eval())
    with pytest.raises(poptile.Error, match="a cache of a fixed size"):
        executor.generate(**prompt(1, 4), max_new_tokens=2)


def test_rotations_that_change_with_the_length_are_refused():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 8.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, "rope_theta": 1e4}
    model = language_model("llama", rope_parameters=rope | factors)
    # Its first call stores the long factors.
    model(**prompt(1, 1))
    executor = poptile.inferenceModel(model, options())
    assert_same_tokens(executor, **prompt(1, 12), max_new_tokens=5, **WITH_LOGITS)
    with pytest.raises(poptile.Error, match="its 16 original positions"):
        executor.generate(**prompt(1, 12), max_new_tokens=6)


def test_of_several_forced_tokens_the_first_is_taken():
    executor = poptile.inferenceModel(language_model("llama"), options())
    found = assert_same_tokens(
        executor, **prompt(4, 5), max_new_tokens=3, forced_eos_token_id=[30, 50, 60, 70]
    )
    assert 30 in found[:, -1]


@pytest.mark.parametrize("length", [5, 70])
def test_a_hook_sees_the_whole_prompt(length):
    def steer(module, args, output):
        output[:, -1] += 3

    model = language_model("llama")
    model.model.layers[0].register_forward_hook(steer)
    executor = poptile.inferenceModel(model, options())
    assert_same_tokens(executor, **prompt(1, length), max_new_tokens=3, **WITH_LOGITS)


def test_a_processor_may_call_the_model():
    model = language_model("gpt2")

    def bias(ids, scores):
        return scores + model(ids[:, -1:], use_cache=False).logits[:, 0]

    executor = poptile.inferenceModel(model, options())
    assert_same_tokens(executor, **prompt(1, 5), max_new_tokens=4, logits_processor=[bias])


def test_narrow_ids_and_router_logits_change_nothing():
    model = language_model("mixtral", output_router_logits=True)
    executor, ids = poptile.inferenceModel(model, options()), prompt(1, 5)["input_ids"]
    assert_same_tokens(executor, ids.int(), max_new_tokens=3)
    with pytest.raises(poptile.Error, match="at least one token"):
        executor.generate(ids[:, :0], max_new_tokens=3)


def test_one_program_may_run_in_slices(tmp_path):
    (chip := tmp_path / "chip.toml").write_text("tiles = 8\nbytes_per_tile = 131072")
    model = language_model("t5", vocab_size=3001)
    executor = poptile.inferenceModel(model, options().target(chip).ipus("auto"))
    assert_same_tokens(executor, **prompt(1, 5), max_new_tokens=3, **WITH_LOGITS)

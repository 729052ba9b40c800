"""`gpuact.nn.patch` on tiny random models from Transformers: every result equals the stock model's."""

import copy
import pickle
import re
from pathlib import Path

import pytest

from tests.modules import assert_alike, gradients, nodes_before, saved_bytes, torch, twins

transformers = pytest.importorskip("transformers", reason="needs Transformers")

from functorch.compile import make_boxed_func  # noqa: E402
from torch._dynamo.backends.common import aot_autograd  # noqa: E402

from gpuact.nn import patch, unpatch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")

VOCABULARY = 97

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,  # so that activations leave their nearly linear middle
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}

GATED, PACKED, TANH_GELU = "gated(activation=silu)", "glu(", "gelu(approximate='tanh')"

# Each family, with something that it must come to use, and the settings that it needs beyond SIZES.
CAUSAL = {
    "llama": (GATED, {}),
    "mistral": (GATED, {}),
    "qwen2": (GATED, {}),
    "qwen3": (GATED, {}),
    "olmo2": (GATED, {}),
    "granite": (GATED, {}),
    "cohere": (GATED, {}),
    "stablelm": (GATED, {}),
    "smollm3": (GATED, {}),
    "lfm2": (GATED, {"block_multiple_of": 8}),
    "seed_oss": (GATED, {}),
    "qwen2_moe": (GATED, EXPERTS),
    "gemma": (f"gated(activation={TANH_GELU})", {}),
    "gemma2": (f"gated(activation={TANH_GELU})", {}),
    "phi3": (PACKED, {}),
    "glm4": (PACKED, {}),
    "mixtral": ("silu", {"num_local_experts": 4}),
    "bitnet": ("squared_relu", {}),
    "nemotron": ("squared_relu", {}),
    "gpt2": (TANH_GELU, {}),
    "phi": (TANH_GELU, {}),
    "starcoder2": (TANH_GELU, {}),
    "gpt_neox": ("gelu", {}),
    "opt": ("cross_entropy", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
}

OTHERS = {
    "bert": (transformers.AutoModelForMaskedLM, {}),
    "modernbert": (transformers.AutoModelForMaskedLM, {}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_ff": 48, "feed_forward_proj": "gated-gelu", "num_decoder_layers": 1, "decoder_start_token_id": 0},
    ),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def tiny(family, device="cpu", auto=transformers.AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    return auto.from_config(config).to(device).train()


def batch(device="cpu", seed=0):
    tokens = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)
    labels = tokens.clone()
    labels[0, : 3 + seed] = -100
    return {"input_ids": tokens, "labels": labels}


def train(model, *batches, autocast=False):
    """The loss and logits of each batch, as they are after backward, and the accumulated gradients."""
    torch.manual_seed(1)
    results = []
    for inputs in batches:
        with torch.autocast(inputs["input_ids"].device.type, torch.bfloat16, enabled=autocast):
            output = model(**inputs)
        output.loss.backward()
        results += [output.loss, output.logits]
    return results + list(gradients(model).values())


def assert_trains_alike(patched, stock, *batches, autocast=False, tolerance=1e-4):
    """Each tensor is within `tolerance` by norm. Gradients that should cancel to 0 get a floor."""
    ours, theirs = train(patched, *batches, autocast=autocast), train(stock, *batches, autocast=autocast)
    for found, expected in zip(ours, theirs, strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert (found - expected).float().norm() <= tolerance * (expected.float().norm() + 1e-2)


def assert_saves_no_more(patched, stock, inputs):
    assert saved_bytes(lambda: patched(**inputs)) <= saved_bytes(lambda: stock(**inputs))


@pytest.mark.parametrize("family", CAUSAL)
def test_a_causal_model_trains_as_before(family, device):
    expected, settings = CAUSAL[family]
    stock, patched, report = twins(tiny(family, device, **settings))
    assert f"uses {expected}" in str(report)
    assert "" in report.replaced
    assert "NllLossBackward0" not in nodes_before(patched(**batch(device)).loss)
    assert_trains_alike(patched, stock, batch(device))
    assert_saves_no_more(patched, stock, batch(device))


@pytest.mark.parametrize("family", OTHERS)
def test_another_model_trains_as_before_and_keeps_its_loss(family, device):
    auto, settings = OTHERS[family]
    stock, patched, report = twins(tiny(family, device, auto, **settings))
    assert report.replaced
    assert "" not in report.replaced
    assert_trains_alike(patched, stock, batch(device))
    assert_saves_no_more(patched, stock, batch(device))


@pytest.mark.parametrize("name", sorted(transformers.activations.ACT2CLS.keys() - {"xielu"}))
def test_each_activation_keeps_its_values_and_gradients(name, device):
    stock, patched, report = twins(transformers.activations.ACT2FN[name].to(device, torch.float64))
    assert bool(report.replaced) == (name not in ("linear", "prelu", "relu", "sigmoid", "tanh"))
    x = torch.arange(-12, 12, 0.25, dtype=torch.float64, device=device).requires_grad_()
    assert_alike(patched, stock, x, rtol=1e-10, atol=1e-10)
    assert saved_bytes(lambda: patched(x)) <= saved_bytes(lambda: stock(x))


each_kind = pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])


@each_kind
@pytest.mark.parametrize("count", [23, torch.tensor(23)], ids=["int", "tensor"])
def test_gradient_accumulation(family, count, device):
    stock, patched, _ = twins(tiny(family, device))
    batches = [batch(device, seed) | {"num_items_in_batch": count} for seed in (0, 1)]
    assert_trains_alike(patched, stock, *batches)


@each_kind
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing(family, use_reentrant, device):
    stock, patched, _ = twins(tiny(family, device, use_cache=False))
    for model in (stock, patched):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_trains_alike(patched, stock, batch(device))


@each_kind
@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_bfloat16(family, autocast, device):
    stock, patched, _ = twins(tiny(family, device).to(torch.float32 if autocast else torch.bfloat16))
    assert_trains_alike(patched, stock, batch(device), autocast=autocast, tolerance=2**-4)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert_saves_no_more(patched, stock, batch(device))


@pytest.mark.parametrize("targets", ["all-linear", ["up_proj"]], ids=["all", "up"])
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_lora(targets, is_patched_first, device):
    peft = pytest.importorskip("peft", reason="needs PEFT")

    def adapted(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=2, target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock, patched, _ = twins(tiny("llama", device))
    if not is_patched_first:
        unpatch(patched)
    stock, patched = adapted(stock), adapted(patched)
    assert len(patch(patched).replaced) == (0 if is_patched_first else 5)
    assert "SiluBackward0" not in nodes_before(patched(**batch(device)).loss)
    assert_trains_alike(patched, stock, batch(device))
    assert_saves_no_more(patched, stock, batch(device))
    assert_trains_alike(
        *(model.merge_and_unload().requires_grad_() for model in (patched, stock)), batch(device)
    )


def test_the_loss_takes_what_transformers_passes(device):
    stock, patched, _ = twins(tiny("llama", device))
    inputs = batch(device)
    tokens = inputs["input_ids"]
    assert_trains_alike(patched, stock, inputs | {"shift_labels": tokens.flip(1)})
    assert_trains_alike(patched, stock, inputs | {"labels": tokens, "ignore_index": int(tokens[0, 4])})
    assert_trains_alike(patched.double(), stock.double(), inputs)
    unlabelled = inputs | {"labels": torch.full_like(tokens, -100)}
    torch.testing.assert_close(train(patched, unlabelled), train(stock, unlabelled), equal_nan=True)


def test_the_loss_keeps_no_copy_of_the_logits(device):
    _, patched, _ = twins(tiny("llama"))
    logits = torch.randn(2, 9, 4096, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert saved_bytes(lambda: patched.loss_function(logits, batch()["labels"], 4096)) < 1.01 * logits.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_overwriting_the_logits_before_backward_is_an_error(dtype):
    _, patched, _ = twins(tiny("llama").to(dtype))
    output = patched(**batch())
    output.logits.detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        output.loss.backward()


def test_torch_func_gives_the_same_gradients():
    def gradient(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (), batch()).loss

        return torch.func.grad(loss)(dict(model.named_parameters()))

    stock, patched, _ = twins(tiny("llama"))
    torch.testing.assert_close(gradient(patched), gradient(stock))


def test_a_loss_of_the_user_stays():
    model = tiny("llama")
    model.loss_function = print
    assert "loss is not" in patch(model).left[""]
    unpatch(model)
    assert model.loss_function is print


def test_generation(device):
    stock, patched, _ = twins(tiny("llama", device).eval())
    prompt = batch(device)["input_ids"]
    with torch.inference_mode():
        found, expected = (model.generate(prompt, max_new_tokens=6) for model in (patched, stock))
    assert torch.equal(found, expected)


def test_saved_files_are_the_same(tmp_path):
    stock, patched, _ = twins(tiny("llama"))
    files = []
    for name, model in {"stock": stock, "patched": patched}.items():
        model.save_pretrained(tmp_path / name)
        files.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert files[0] == files[1]


@pytest.mark.parametrize("activation", ["gelu_pytorch_tanh", "gelu_python", "gelu_10"])
def test_copies_stay_patched_until_unpatched(activation):
    stock, patched, _ = twins(tiny("llama", hidden_act=activation))
    ours, theirs = (sorted(nodes_before(model(**batch()).loss)) for model in (patched, stock))
    assert len(ours) < len(theirs)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert sorted(nodes_before(twin(**batch()).loss)) == ours
        assert_trains_alike(twin, stock, batch())
        unpatch(twin)
        assert sorted(nodes_before(twin(**batch()).loss)) == theirs
        assert b"gpuact" not in pickle.dumps(twin)


@pytest.mark.parametrize(("activation", "dynamic"), [("gelu_pytorch_tanh", False), ("gelu_python", True)])
def test_a_model_compiles_whole(activation, dynamic, device):
    stock, patched, _ = twins(tiny("llama", device, num_hidden_layers=1, hidden_act=activation))
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    torch.compiler.reset()
    compiled = torch.compile(
        patched, fullgraph=True, dynamic=dynamic, backend=aot_autograd(fw_compiler=record)
    )
    assert_trains_alike(compiled, stock, batch(device))
    assert len([node for node in graphs[0].graph.nodes if "gpuact" in str(node.target)]) == 2


def test_the_manual_runs():
    page = (Path(__file__).parents[1] / "docs" / "models.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert str(names["report"]) in page

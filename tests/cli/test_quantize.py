"""ridgeline quantize, the example, and the kernels, on SmolLM2's real weights."""

import math
import re

import pytest
import torch

from ridgeline import cli, nvfp4
from ridgeline.ops.nvfp4 import reference
from ridgeline.quantization import scoring
from tests.ops.nvfp4.common import assert_same, check_linear, exact
from tests.quantization import models
from tests.quantization.models import quantised_layers, snapshot, transformers


def test_smollm2_is_quantised_saved_reloaded_scored_and_talks(smol, prose, tmp_path, capsys):
    import generate_nvfp4

    assert cli.main(["quantize", str(smol), str(tmp_path), "--eval", str(prose), "--eval-tokens", "512"]) == 0
    output, progress = capsys.readouterr()
    assert "[209/210] model.layers.29." in progress
    assert "256.6 MiB -> 111.1 MiB" in output
    before, after = map(float, re.search(r"Perplexity on 512 tokens: (\S+) -> (\S+)", output).groups())
    assert 1 < before < after < 1.25 * before < 25
    assert 0.05 < float(re.search(r"KL divergence from the original: (\S+)", output)[1]) < 0.25
    generate_nvfp4.main(["What is the capital of France?", "--checkpoint", str(tmp_path), "--tokens", "8"])
    assert "Paris" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernels_on_smollm2_s_layers_and_activations(smol, prose, dtype):
    model, checked = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=dtype).cuda(), []

    def check(layer, inputs):
        x = inputs[0][0]
        for dense in (layer.weight, x):
            found = nvfp4.quantize(dense)
            assert_same(exact(found), reference.quantize(dense, found.global_scale))
        weight = nvfp4.quantize(layer.weight, search=True)
        checked.extend(check_linear(rows, weight) for rows in (x[:1], x[-1:], x[:16], x[:64], x[:256], x))

    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(check)
    with torch.no_grad():
        model(transformers.AutoTokenizer.from_pretrained(smol)(prose.read_text(), return_tensors="pt").input_ids.cuda())
    assert len(checked) == 6 * 7 * model.config.num_hidden_layers


def test_scores_are_transformers_loss_and_the_definition_of_kl():
    first, second, tokens = models.make(max_position_embeddings=10), models.make(), torch.randint(96, (21,))
    scores = scoring.compare(first, second, tokens, lambda *_: None)
    windows = torch.stack([tokens[:11], tokens[10:]])
    with torch.no_grad():
        results = [model(windows, labels=windows) for model in (first, second)]
    p, q = (result.logits[:, :-1].softmax(-1) for result in results)
    divergence = (p * (p / q).log()).sum(-1).mean().item()
    assert scores == pytest.approx((20, *(math.exp(result.loss) for result in results), divergence), rel=1e-4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("Café\nnoir\n", encoding=encoding, newline=newline)
    assert scoring.read_text(tmp_path / "text") == "Café\nnoir\n"


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.make().save_pretrained("dense")
    (tmp_path / "good.txt").write_text("Text.")
    (tmp_path / "latin.txt").write_text("Café noir", encoding="cp1252")
    return tmp_path


def test_options_and_a_second_run(workplace, real_device):
    for skipped in ("self_attn", "mlp"):
        assert (
            cli.main(
                [
                    "quantize",
                    "dense",
                    "out",
                    "--no-search",
                    "--no-shared-scales",
                    "--skip",
                    skipped,
                    "--device",
                    str(real_device),
                ]
            )
            == 0
        )
    dense, layers = transformers.AutoModel.from_pretrained("dense"), quantised_layers(nvfp4.load_model("out").model)
    assert len(layers) == 8
    for name, layer in layers.items():
        assert torch.equal(layer.codes, nvfp4.quantize(dense.get_submodule(name).weight).codes)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["quantize", "out", "twice"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dense dense", "dense holds a model that is not NVFP4, which would be lost"),
        ("./absent out", "there is no folder absent"),
        ("dense good.txt/out", "good.txt is not a writable folder"),
        ("dense out --eval absent.txt", "No such file"),
        ("dense out --eval latin.txt", "latin.txt is not Unicode text at byte 3"),
        ("dense out --eval good.txt", "--eval needs a tokenizer"),
        ("dense out --eval-tokens 0", "--eval-tokens is 0"),
        ("dense out --rotation 24", "--rotation is 24, expected a power of two"),
        ("dense out --device gpu", "the device 'gpu' cannot be used"),
        ("dense out --skip nothing", "matches no linear layer"),
    ],
)
def test_bad_arguments_change_nothing(workplace, capsys, arguments, message):
    before = snapshot(workplace)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["quantize", *arguments.split()])
    assert message in capsys.readouterr().err
    assert snapshot(workplace) == before


def test_calibration_on_a_text(tmp_path, prose, capsys):
    model = models.mixture("Qwen3Moe", vocab_size=384)
    model.save_pretrained(tmp_path / "dense")
    models.transformers.ByT5Tokenizer().save_pretrained(tmp_path / "dense")
    common, divergences = ["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), "--eval", str(prose)], []
    for options in ([], ["--calibration", str(prose), "--calibration-tokens", "4096"]):
        assert cli.main([*common, "--eval-tokens", "512", *options]) == 0
        printed = capsys.readouterr().out
        divergences.append(float(printed.split("original: ")[1].split()[0]))
    assert "2 x NVFP4 experts, by gptq" in printed and divergences[1] < 0.8 * divergences[0]
    with pytest.raises(SystemExit):
        cli.main([*common, "--method", "gptq"])
    assert "needs calibration data" in capsys.readouterr().err

"""What `ridgeline quantize` keeps, replaces and leaves behind, and how it fails."""

import contextlib
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from ridgeline import cli, nvfp4
from ridgeline.cli import quantize as command
from ridgeline.quantization import scoring
from ridgeline.quantization.rounding import Rounding
from tests.common import DATA
from tests.quantization import models
from tests.quantization.models import edit_json, edit_tensors, logits, safetensors, snapshot, transformers

CHECKPOINT = {"config.json", "generation_config.json", "model.safetensors"}
OTHERS = ("preprocessor_config.json", "chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE")
UNUSED = {"mtp.fc.weight": torch.ones(4, 16), "model.layers.0.mlp.up_proj.bias": torch.ones(80)}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.make().save_pretrained("dense")
    return tmp_path


def quantize(*arguments):
    return cli.main(["quantize", *arguments, "--no-search", "--device", "cpu"])


def write(folder, *names):
    for path in (Path(folder, name) for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"from": folder}))


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def test_all_of_the_new_model_and_nothing_of_the_old(capsys):
    shutil.copytree("dense", "rich")
    write("rich", *OTHERS, "README.md", "pytorch_model.bin", "onnx/model.onnx")
    edit_tensors(Path("rich"), UNUSED)
    write("out", "README.md")

    assert quantize("rich", "out") == 0
    said = capsys.readouterr().out
    assert "does not use them: model.layers.0.mlp.up_proj.bias, mtp.fc.weight" in said
    assert "Not copied: onnx, pytorch_model.bin, README.md" in said
    assert names_in("out") == {*CHECKPOINT, *OTHERS, "README.md"}
    assert all(Path("out", name).read_bytes() == Path("rich", name).read_bytes() for name in OTHERS)
    stored, first = safetensors.load_file("out/model.safetensors"), nvfp4.load_model("out")
    assert all(torch.equal(stored[key], tensor) for key, tensor in UNUSED.items())

    assert quantize("dense", "out") == 0
    assert names_in("out") == {*CHECKPOINT, "README.md"}
    assert json.loads(Path("out/README.md").read_text()) == {"from": "out"}
    assert torch.equal(logits(nvfp4.load_model("out")), logits(first))


def test_an_output_that_lists_no_files_loses_its_tokenizer_too():
    shutil.copytree(DATA / "nvfp4-checkpoint", "out")
    write("out", "tokenizer.json", "chat_template.jinja", "tokenizer_notes.txt")
    assert quantize("dense", "out") == 0
    assert names_in("out") == {*CHECKPOINT, "tokenizer_notes.txt"}


def test_a_listing_of_format_1_is_read():
    shutil.copytree(DATA / "nvfp4-checkpoint-with-listing", "out")
    assert len(models.quantised_layers(nvfp4.load_model("out"))) == 7
    assert quantize("dense", "out") == 0
    assert names_in("out") == CHECKPOINT
    for entry, message in (({"format": 2}, "has format 2"), ({"files": "all"}, "damaged 'ridgeline' entry")):
        edit_json(Path("out/config.json"), lambda config, entry=entry: config.update(ridgeline=entry))
        with pytest.raises(ValueError, match=message):
            nvfp4.load_model("out")


def test_a_model_that_also_sees_stays_whole():
    text = models.SIZES | {"num_key_value_heads": 2, "head_dim": 16, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"num_position_embeddings": 16})
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained("seeing")
    assert quantize("seeing", "out") == 0
    assert type(nvfp4.load_model("out")) is transformers.Qwen3_5ForConditionalGeneration


@pytest.mark.parametrize("through_the_command", [False, True])
def test_sigterm_leaves_nothing(workplace, monkeypatch, through_the_command):
    assert quantize("dense", "out") == 0
    model, before, real = nvfp4.load_model("out"), snapshot(workplace), safetensors.save_file

    def terminated(*arguments, **keywords):
        real(*arguments, **keywords)
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL, "this would end the test's own process"
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(safetensors, "save_file", terminated)
    for out in ("out", "new"):
        with pytest.raises(SystemExit, match="143"):
            quantize("dense", out) if through_the_command else nvfp4.save_model(model, out)
        assert snapshot(workplace) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def raising(error):
    def function(*_, **__):
        raise error

    return function


def failure(capsys, *arguments):
    """Return the one line that a run ends with."""
    capsys.readouterr()
    try:
        status = quantize(*arguments)
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status in (2, 130) and not Path("out").exists()
    return line


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (raising(torch.OutOfMemoryError("CUDA out of memory.\nMore.")), "out of memory; free some"),
        (lambda *_, **__: torch.empty(2**60, dtype=torch.uint8), "out of memory; free some"),
        (raising(KeyboardInterrupt()), "interrupted; no file is half written"),
    ],
)
def test_no_memory_and_ctrl_c_take_one_line(monkeypatch, capsys, function, message):
    monkeypatch.setattr(Rounding, "layer", function)
    monkeypatch.setattr(command, "progress_bar", contextlib.nullcontext)
    assert message in failure(capsys, "dense", "out")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "unknown"}, "transformers cannot read the model in dense"),
        ({"hidden_size": "wide"}, "transformers cannot read the model in dense"),
        ({"vocab_size": 100}, "lm_head.weight has shape (96, 64), and config.json asks for (100, 64)"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
    ],
)
def test_a_damaged_configuration_takes_one_line(capsys, change, message):
    edit_json(Path("dense/config.json"), lambda config: config.update(change))
    assert message in failure(capsys, "dense", "out")


def test_a_damaged_tokenizer_and_an_old_transformers_take_one_line(monkeypatch, capsys):
    write("dense", "tokenizer.json", "text.txt")
    assert "cannot read the tokenizer in dense" in failure(capsys, "dense", "out", "--eval", "dense/text.txt")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    assert "needs transformers 5.17 or newer, and this is 4.57.1" in failure(capsys, "absent", "out")


def test_the_text_to_score_is_never_replaced(capsys):
    write("dense", "LICENSE")
    assert quantize("dense", "earlier") == 0
    assert "score a copy of it" in failure(capsys, "dense", "earlier", "--eval", "earlier/LICENSE")


@pytest.mark.parametrize("kind", ["Llama", "Mamba"])
def test_scoring_holds_one_block_of_one_model(real_device, kind):
    pair = [models.make(kind, torch.bfloat16, intermediate_size=128) for _ in range(2)]
    nvfp4.quantize_model(pair[1], search=False)
    blocks, counts = [block for model in pair for block in model.base_model.layers], []

    def is_brought(module):
        weight = next(module.parameters())
        return weight.is_cuda or weight.dtype == torch.float32

    for block in blocks:
        block.register_forward_hook(lambda *_: counts.append([sum(map(is_brought, group)) for group in (blocks, pair)]))
    scoring.compare(*pair, torch.randint(96, (9,)), lambda *_: None, real_device)
    assert counts == [[1, 1]] * 4
    assert not any(map(is_brought, blocks + pair))

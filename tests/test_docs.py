"""The manual's snippets run as a reader would paste them, with no name given. They hold their own assertions."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ridgeline import cli
from ridgeline.bench import markdown, results
from ridgeline.bench.evo2_baselines import vortex_on
from tests import vortex_models
from tests.common import torchrun

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHAPES = {
    "evo2.md": {"scores": (2,), "track": (70,), "effects": (2,), "vectors": (1, 64), "logits": (1, 21, 512)},
    "formats.md": {"vectors": (1, 64)},
    "hadamard.md": {"y": (8, 13696)},
    "hyena.md": {"y": (2, 1000, 64), "token": (2, 64)},
    "mamba.md": {"token": (2, 32)},
    "mamba2.md": {"token": (2, 64)},
    "mlp.md": {"y": (2, 100, 64)},
    "moving.md": {"weight": (3, 16)},
    "norm.md": {"q": (2, 100, 4, 64)},
    "nvfp4.md": {"y": (2, 5, 256)},
    "training.md": {"z": (1, 700, 192)},
}
PRINTED = {
    "README.md": "The capital of France is Paris",
    "generation.md": "Generation: the fast loop\nthe strategy is beam_search",
    "index.md": "2 x Mamba mixer",
    "mlp.md": "2 x fused MLP, silu, recomputed",
    "nvfp4-models.md": "14 x NVFP4 linear layer",
    "profiling.md": "Self CPU",
    "transformers.md": "2 x Mamba mixer",
}


def snippets(page, language="python"):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def paste(page, request=None):
    names = {"__name__": __name__}
    exec(snippets(page), names)
    return names


def paste_beside_its_kernel(page, request):
    device = "cuda" if torch.cuda.is_available() else "emulated"
    request.getfixturevalue("use_back_end")(device)
    Path("scale.cu").write_text(snippets(page, "cuda"))
    assert paste(page)["kernel_for"].cache_info().currsize == 1


def paste_with_evo2_installed(page, request):
    """The `evo2` package needs a download, so a stand-in loads a small checkpoint with vortex as it would."""
    request.getfixturevalue("vortex")
    settings = vortex_models.settings("tiny") | {"use_flash_attn": False}
    settings |= {f"use_{kind}_kernel": False for kind in ("hcs", "hcm", "hcl")}
    package = SimpleNamespace(
        Evo2=lambda _name: SimpleNamespace(model=vortex_models.load(Path("weights.pt"), settings))
    )
    request.getfixturevalue("monkeypatch").setitem(sys.modules, "evo2", package)
    with vortex_on(torch.device("cuda" if torch.cuda.is_available() else "cpu")), torch.enable_grad():
        torch.save(vortex_models.random(settings).state_dict(), "weights.pt")
        model = paste(page)["model"]
    assert all(weight.grad.isfinite().all() for name, weight in model.named_parameters() if ".filter." in name)


def start_under_torchrun(page, request):
    Path("train.py").write_text(snippets(page))
    done = torchrun("train.py", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    assert "MambaMixer on shard 2 of 2" in done.stdout


def type_commands(page):
    """Return the exit status of each command that the page runs on the toy."""
    Path("examples").symlink_to(ROOT / "examples")
    lines = [line for line in snippets(page, "sh").splitlines() if re.search("--model (toy|tuned)", line)]
    return [cli.main(shlex.split(line, comments=True)[1:]) for line in lines]


def paste_after_the_readme_s_commands(page, request):
    assert type_commands(ROOT / "README.md") == [0, 0, 0, 0, 0, 1]
    return paste(page)


def paste_after_its_commands(page, request):
    assert type_commands(page) == [0] * 6 and Path("bases.png").exists()
    return paste(page)


def paste_after_fine_tuning(page, request):
    assert type_commands(page) == [0] * 3 and Path("tuned.pt").exists()
    return paste(page)


def paste_with_its_model(page, request):
    exec(snippets(page).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(request.getfixturevalue("smol"))), {})


RUNNERS = {
    "README.md": paste_with_its_model,
    "finetuning.md": paste_after_fine_tuning,
    "evo2.md": paste_after_its_commands,
    "formats.md": paste_after_the_readme_s_commands,
    "adding-a-kernel.md": paste_beside_its_kernel,
    "distributed.md": start_under_torchrun,
    "vortex.md": paste_with_evo2_installed,
}


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_a_page_runs(page, request, tmp_path, monkeypatch, capsys):
    if "transformers" in snippets(page):
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    names = RUNNERS.get(page.name, paste)(page, request)
    for name, shape in SHAPES.get(page.name, {}).items():
        assert names[name].shape == shape
    assert PRINTED.get(page.name, "") in capsys.readouterr().out


def test_every_expectation_has_its_page():
    assert {*SHAPES, *PRINTED, *RUNNERS} <= {page.name for page in PAGES if snippets(page)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_figures_are_those_of_the_results_file():
    found = results.load(ROOT / "benchmarks" / "results" / "h200.json")
    assert (ROOT / "docs" / "reference" / "figures.md").read_text() == markdown.page(found)


def test_the_chart_of_jobs_has_every_stored_job_that_a_rival_finished(tmp_path):
    chart, folder = runpy.run_path(str(ROOT / "benchmarks" / "chart_of_jobs.py")), ROOT / "benchmarks" / "results"
    raced = {
        (job["family"], job["name"])
        for path in folder.glob("h200-*.json")
        for job in json.loads(path.read_text()).get("jobs", ())
        if any("time_s" in cost for cost in job["peers"].values())
    }
    assert {job[:2] for job in chart["JOBS"]} == raced
    bars = chart["bars"]()
    assert (round(bars[0].speed_up, 2), bars[0].rival) == (1.62, "vortex")
    chart["draw"](bars, tmp_path / "jobs.png")
    assert (tmp_path / "jobs.png").read_bytes().startswith(b"\x89PNG")


def test_evo_2_s_figures_are_those_of_its_results_file():
    page = (ROOT / "docs" / "reference" / "benchmarks.md").read_text().replace("**", "")
    for job in results.load(ROOT / "benchmarks" / "results" / "h200-evo2.json")["jobs"]:
        seconds = f"{job['time_s']:.{3 if job['peers'] else 1}f}"
        assert f"| {seconds} | {job['peak_bytes'] / 2**30:.1f} |" in page


@pytest.mark.parametrize("family", ["generation", "finetune"])
def test_the_rates_are_those_of_their_results_file(family):
    page = (ROOT / "docs" / "reference" / "benchmarks.md").read_text().replace("**", "")
    for job in results.load(ROOT / "benchmarks" / "results" / f"h200-{family}.json")["jobs"]:
        tokens = job.get("tokens") or int(job["name"].split()[1].replace(",", ""))
        assert job["error"]["passes"]
        assert f"| {tokens / job['time_s']:,.0f} | {job['peak_bytes'] / 2**30:.1f} |" in page


def test_the_figures_of_experts_and_calibration_are_those_of_their_results_files():
    page = (ROOT / "docs" / "reference" / "benchmarks.md").read_text().replace("**", "")
    experts, calibration = (
        results.load(ROOT / "benchmarks" / "results" / f"h200-{n}.json") for n in ("experts", "calibration")
    )
    for case in experts["cases"]:
        assert (
            case["error"]["passes"] and f"| {case['time_us']:.1f} | {case['time_us'] / case['floor_us']:.2f} |" in page
        )
    assert f"{experts['jobs'][0]['tokens'] / experts['jobs'][0]['time_s']:.0f} tokens a second" in page
    for job in calibration["jobs"]:
        assert job["error"]["passes"] and f"| {job['time_s']:.0f} s, {job['peak_bytes'] / 2**30:.1f} GiB |" in page


def test_the_figures_of_mamba2_are_those_of_their_results_file():
    page = (ROOT / "docs" / "reference" / "benchmarks.md").read_text()
    found = results.load(ROOT / "benchmarks" / "results" / "h200-ssd.json")
    assert all(row["error"]["passes"] for row in results.rows(found))
    for case in [case for case in found["cases"] if case["peers"]]:
        assert f"| {case['time_us']:,.0f} | {case['peers']['mamba-ssm']['time_us']:,.0f} |" in page
    for cost in (found["jobs"][0], found["jobs"][0]["peers"]["mamba-ssm"]):
        assert f"| {1e3 * cost['time_s']:.0f} | {cost['peak_bytes'] / 2**30:.1f} |" in page


def test_the_shares_of_the_costliest_kernels_are_those_of_their_results_file():
    page = (ROOT / "docs" / "reference" / "benchmarks.md").read_text()
    profiles = json.loads((ROOT / "benchmarks" / "results" / "h200-kernel-shares.json").read_text())["profiles"]
    rows = re.findall(r"^\| `(\w+)` \|[^|]+\| ([\d.]+)% \|", page, re.MULTILINE)
    assert len(rows) == 5
    for name, share in rows:
        jobs = [[own["share"] for key, own in job["kernels"].items() if key.startswith(name)] for job in profiles]
        assert f"{100 * max(map(sum, jobs)):.1f}" == share


def test_overlapping_launches_count_once():
    shares = runpy.run_path(str(ROOT / "benchmarks" / "kernel_shares.py"))["shares"]
    found = shares([(30, 40, "a"), (0, 10, "a"), (5, 20, "b"), (6, 8, "c")])["kernels"]
    assert {name: own["share"] for name, own in found.items()} == {"a": 0.5, "b": 0.25, "c": 0, "idle": 0.25}

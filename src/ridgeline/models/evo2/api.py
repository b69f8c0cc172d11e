"""The public class: the network, with the jobs that it is used for."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ridgeline.generation import Sampling
from ridgeline.io import checkpoints
from ridgeline.models.evo2 import (
    adapter_files,
    compression,
    embeddings,
    files,
    generation,
    passes,
    placement,
    scoring,
    tokens,
)
from ridgeline.models.evo2 import config as configs
from ridgeline.models.evo2 import export as arc_export
from ridgeline.models.evo2 import variants as variant_effects
from ridgeline.models.evo2 import weights as states
from ridgeline.models.evo2.generation import Generation
from ridgeline.models.evo2.model import Network
from ridgeline.models.evo2.placement import Devices, Placement
from ridgeline.nn import adapters
from ridgeline.nn.fp8 import FP8Linear, rounds_input
from ridgeline.nn.quantized import QuantizedLinear
from ridgeline.runtime.checks import integer

RANDOM = "random:"


class Evo2(Network):
    """Evo 2, a language model of DNA. Make one with `from_pretrained` or `random`.

    Sequences are strings. As in the evo2 package, letter case counts and `U` is not `T`. The jobs run without
    gradients. Their `chunk_size`, the most tokens in a block at once, by default follows the free memory.
    """

    @classmethod
    def _holding(
        cls, config: configs.Config, fill: Callable[[], dict[str, Tensor]], place: Placement, fp8: str
    ) -> Evo2:
        with torch.device("meta"):
            model = cls(config)
        if place.weights is not None:
            compression.require_sizes(config, "fp8='all'" if fp8 == "all" else f"weights={place.weights!r}")
            compression.replace_layers(model, place.weights)
        model.load_state_dict(fill(), assign=True)
        for layer in model.modules():
            if isinstance(layer, QuantizedLinear):
                layer.dense_dtype = place.dtype
            if isinstance(layer, FP8Linear):
                layer.rounds_input = fp8 == "all"
        return model.eval().requires_grad_(False)

    @classmethod
    def _from_folder(cls, folder: Path, place: Placement, fp8: str) -> Evo2:
        own, kind = files.read_config(folder)
        if kind is not None and place.weights not in (None, kind):
            raise ValueError(
                f"{folder} holds weights in {kind}, and to round those to {place.weights} would lose twice"
            )
        place = place._replace(weights=place.weights or kind)
        return cls._holding(
            own, lambda: states.from_own(checkpoints.map_tensors(folder), own, kind, place, folder), place, fp8
        )

    @classmethod
    def _named(cls, source: str | os.PathLike[str], config: Any, base: Any = None, **options: Any) -> Evo2:
        """Take `random:tiny` and the like too, as the commands do."""
        if not str(source).startswith(RANDOM):
            return cls.from_pretrained(source, config=config, base=base, **options)
        if config is not None:
            raise ValueError(f"--config is for Arc's .pt files; for random weights, use --model {RANDOM}{config}")
        if base is not None:
            raise ValueError("base is for a folder of adapters, and the model is random")
        return cls.random(str(source).removeprefix(RANDOM), **options)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        device: Devices = None,
        dtype: torch.dtype | None = None,
        fp8: str = "auto",
        weights: str | None = None,
        base: str | os.PathLike[str] | None = None,
    ) -> Evo2:
        """Load a model, frozen and in evaluation mode. No code from the checkpoint is run.

        Args:
            source: A released name such as `"evo2_7b"`, a repository on the Hub, one of Arc's `.pt` files, a folder
                that `save_pretrained` or `finetune` wrote, or `"toy"`, a tiny model that comes with Ridgeline.
            config: One of evo2's YAML files, a mapping of its keys, or a released name. A `.pt` file needs it unless
                it has a released model's name.
            device: By default the GPU, if there is one. Several, such as `"cuda:0,cuda:1"`, share the blocks equally.
            dtype: By default bfloat16 on a GPU and float32 on a CPU. float16 is refused.
            fp8: `"auto"` gives FP8 input projections to the models that were trained with them. `"all"` also runs the
                other linear layers after block 0 in FP8, which is faster and less accurate.
            weights: `"fp8"` or `"nvfp4"` rounds the linear layers after block 0 as they are loaded. By default they
                stay as they are stored, or as a folder's adapters were trained.
            base: For a folder of adapters: the model under them, if it is no longer where it was.
        """
        place, chosen = placement.choose(device, dtype, fp8, weights), None if config is None else configs.read(config)
        path = files.locate(source, chosen is not None)
        if path.is_dir() and chosen is not None:
            raise ValueError(f"config is for Arc's .pt files, and {path} is a folder, which has its own")
        if path.is_dir() and (under := adapter_files.read_base(path)):
            options = {"device": place.devices, "dtype": place.dtype, "fp8": fp8, "weights": weights or under.weights}
            if base is None and Path(under.source).is_absolute() and not files.is_local(under.source):
                raise FileNotFoundError(f"{path} holds adapters of {under.source}, which is gone; name it with base=")
            model = cls._named(base or under.source, None if base and Path(base).is_dir() else under.config, **options)
            adapter_files.apply(model, path, under)
            return model
        if base is not None:
            raise ValueError(f"base is for a folder of adapters, and {path} is a whole model")
        if path.is_dir():
            return cls._from_folder(path, place, fp8)
        if (own := chosen or configs.RELEASED.get(path.stem)) is None:
            raise ValueError(f"{path} has no released model's name, and its shapes do not say all; pass config=")
        return cls._holding(own, lambda: states.from_arc(files.read_arc(path), own, place, path), place, fp8)

    @classmethod
    def random(
        cls,
        size_or_config: str | os.PathLike[str] | Mapping[str, Any],
        *,
        seed: int = 0,
        device: Devices = None,
        dtype: torch.dtype | None = None,
        fp8: str = "auto",
        weights: str | None = None,
    ) -> Evo2:
        """Make a model with random weights, for tests and timings. A seed's weights depend on the kind of device.

        Args:
            size_or_config: `"tiny"`, `"1b"`, `"7b"`, `"20b"` or `"40b"`, or a `config` as for `from_pretrained`.
        """
        config, place = configs.read(size_or_config), placement.choose(device, dtype, fp8, weights)
        return cls._holding(config, lambda: states.random(config, integer("seed", seed, 0), place), place, fp8)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder of safetensors for `from_pretrained`. It replaces an earlier one only once it is whole."""
        if any(map(rounds_input, self.modules())):
            raise ValueError("fp8='all' is no part of a folder; save the model without it, and pass it when loading")
        if any(isinstance(each, adapters.Adapted) or adapters.is_peft(type(each)) for each in self.modules()):
            raise ValueError("the model has adapters beside its weights; merge them, or write a .pt file with export")
        compression.require_uniform(self)
        files.write_state(self.state_dict(), self.config, compression.kind_of(self), Path(folder).expanduser())

    def export(self, path: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None) -> None:
        """Write one of Arc's `.pt` files in bfloat16, and its configuration beside it as `.yml`.

        Adapters are merged, and smaller weights are expanded.

        Args:
            base: Arc's own file or name of a model with FP8 projections. Transformer Engine's states come from there.
        """
        arc_export.write(self, Path(path).expanduser(), base)

    @torch.no_grad()
    def log_probs(self, sequence: str, *, overlap: int | None = None, chunk_size: int | None = None) -> Tensor:
        """Return the log-probability of each base but the first, given those before it, as float32 `(length - 1,)`.

        Args:
            overlap: Take a sequence that is longer than the model's context in windows that overlap by so many bases.
                Without it, such a sequence is refused.
        """
        encoded = [tokens.encode("sequence", sequence, 1)]
        return next(scoring.log_probs(self, encoded, passes.chunk_size(self, chunk_size), overlap))

    @torch.no_grad()
    def score(
        self,
        sequences: Iterable[str],
        *,
        reduce: str = "mean",
        both_strands: bool = False,
        overlap: int | None = None,
        chunk_size: int | None = None,
    ) -> Tensor:
        """Return each sequence's log-likelihood in float32. Beyond rounding, it does not depend on the others.

        Args:
            reduce: `"mean"` or `"sum"` of its `log_probs`.
            both_strands: Average the score with that of the reverse complement.
            overlap: As for `log_probs`.
        """
        if reduce not in ("mean", "sum"):
            raise ValueError(f"reduce is {reduce!r}, expected 'mean' or 'sum'")
        forward = tokens.encode_all(sequences, 2)
        strands = [forward, [tokens.reverse_complement(each) for each in forward]] if both_strands else [forward]
        scores = torch.empty(len(strands), len(forward), dtype=torch.float32, device=self.device)
        for row, strand in zip(scores, strands, strict=True):
            for i, terms in enumerate(scoring.log_probs(self, strand, passes.chunk_size(self, chunk_size), overlap)):
                row[i] = terms.mean() if reduce == "mean" else terms.sum()
        return scores.mean(0)

    @torch.no_grad()
    def score_variants(
        self,
        reference: str,
        variants: Iterable[tuple[int, str, str]],
        *,
        window: int = 8192,
        chunk_size: int | None = None,
    ) -> Tensor:
        """Return each variant window's mean log-likelihood minus the reference window's, in float32.

        Args:
            reference: One sequence, of any length.
            variants: Each is `(position, ref, alt)`, counted from 1 as in VCF. All are checked before any is scored.
            window: It starts `window // 2` bases before the variant, and is cut at the reference's ends. An insertion
                lengthens it, up to the model's context.
        """
        encoded = tokens.encode("reference", reference, 2)
        return variant_effects.score(self, encoded, variants, window, passes.chunk_size(self, chunk_size))

    def generate(
        self,
        prompts: Iterable[str],
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int = 4,
        top_p: float = 1.0,
        seed: int | None = None,
        alphabet: str | None = None,
        on_bases: Callable[[list[str]], None] | None = None,
        chunk_size: int | None = None,
    ) -> Generation:
        """Continue the prompts in one batch. They may differ in length, and equal ones share their prefill.

        The state stays on the device for the next call, until `ridgeline.generation.release(model)`.

        Args:
            prompts: Bases, after a taxonomy tag if you like. With the new ones they must fit the model's context.
            temperature: Like `top_k` and `top_p`, as in `ridgeline.generation.Sampling`. `top_k=1` is greedy.
            seed: Repeats the draws of the same call on the same kind of device. By default PyTorch's generator draws.
            alphabet: The only characters that are drawn, such as `"ACGT"`. By default any token may be.
            on_bases: Hears each step's new character of every row.
        """
        sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
        request = generation.request(self, prompts, max_new_tokens, sampling, seed, alphabet, on_bases)
        drawn, log_probs = generation.run(self, request, chunk_size)
        return Generation([tokens.decode(row.tolist()) for row in drawn], torch.stack(log_probs))

    @torch.no_grad()
    def embed(
        self,
        sequences: Iterable[str],
        layers: str | Sequence[str],
        *,
        pool: str | None = "mean",
        chunk_size: int | None = None,
    ) -> dict[str, Any]:
        """Return the outputs of modules by their names. Only the blocks up to the last of them run.

        Args:
            layers: Names such as `"blocks.28.mlp.l3"` or `"blocks.26"`.
            pool: `"mean"` over the bases, or the `"last"` base's. Either gives float32 `(sequences, width)`. None
                gives a list with each sequence's `(length, width)`, on the CPU and in the model's dtype.
        """
        encoded, names = tokens.encode_all(sequences, 1), [layers] if isinstance(layers, str) else list(layers)
        scoring.require_context(self, encoded, "cut it into pieces")
        return embeddings.embed(self, encoded, names, pool, passes.chunk_size(self, chunk_size))

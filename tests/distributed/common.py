"""Start ranks, and compare a sharded call with the same call on the whole sequence."""

import copy
import multiprocessing
import os
from datetime import timedelta

import torch
from torch import distributed

import ridgeline
from ridgeline.nn import Mamba2Mixer, MambaMixer
from tests.common import assert_accurate
from tests.ops.hyena.common import Filter, make_mixer, streams
from tests.ops.mamba.common import WITH_TIME, conv_inputs, scan_inputs
from tests.ops.ssd.common import inputs as ssd_inputs

FUNCTIONS = ["hyena_fir", "hyena_modal", "causal_conv1d", "selective_scan", "ssd"]
MIXERS = ["fir7", "fir128", "modal16", "mamba", "mamba2"]
SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils"]  # done once for all ranks


def _rank_main(rank, ranks, backend, file, main, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.set_device(0)
    distributed.init_process_group(backend, f"file://{file}", timedelta(seconds=240), ranks, rank)
    main(*arguments)
    distributed.barrier()
    distributed.destroy_process_group()


def spawn(main, ranks, folder, *arguments, backend="gloo"):
    multiprocessing.set_forkserver_preload(SLOW_IMPORTS)
    arguments = (ranks, backend, folder / "store", main, arguments)
    method = "spawn" if torch.cuda.is_available() else "forkserver"  # with torchao, those imports start CUDA
    torch.multiprocessing.start_processes(_rank_main, arguments, ranks, start_method=method)


class Problem:
    """One of FUNCTIONS or MIXERS on random inputs, with a loss on the output and on the state after every shard."""

    def __init__(self, name, lengths, device, layout="time_contiguous", has_state=True, has_mask=False, channels=4):
        self.name, self.lengths, self.mixer = name, lengths, None
        shape = (2, channels, sum(lengths))
        if name in MIXERS:
            if name == "mamba":
                self.mixer, self.timed = MambaMixer(channels, device=device), {"hidden_states": 1}
            elif name == "mamba2":
                self.mixer, self.timed = Mamba2Mixer(channels, 4, headdim=2, device=device), {"hidden_states": 1}
            else:
                self.mixer, self.timed = make_mixer(name, channels, device, groups=2).requires_grad_(), {"z": 1}
            x = torch.randn(2, shape[2], channels * (1 if name.startswith("mamba") else 3)).to(device)
            state = tuple(torch.randn_like(part) for part in self.mixer.zero_state(2))
            self.inputs = {next(iter(self.timed)): x, "initial_state": state}
        elif name == "ssd":
            self.inputs = ssd_inputs(device, torch.float32, 2, shape[2], channels, 3, 2, 5) | {"dt_limit": (0.01, 0.5)}
            self.inputs["z"] = torch.randn_like(self.inputs["x"])
            self.timed = dict.fromkeys(("x", "dt", "B", "C", "z"), 1)
        elif name.startswith("hyena"):
            inner = Filter.make("fir128" if name == "hyena_fir" else "modal16", channels, 2, device)
            names = [
                "x1",
                "x2",
                "v",
                *(["residues", "log_poles"] if inner.modal else ["taps"]),
                "skip",
                "initial_state",
            ]
            values = [*streams(shape, device, layout=layout), *inner.weights, inner.skip, inner.state(2)]
            self.inputs, self.timed = dict(zip(names, values, strict=True)), dict.fromkeys(names[:3], 2)
        else:
            self.inputs = (conv_inputs if name == "causal_conv1d" else scan_inputs)(shape, device, layout=layout)
            self.timed = {key: 2 for key in self.inputs if key in WITH_TIME}
        if not has_state:
            del self.inputs["initial_state"]
        if has_mask and name not in FUNCTIONS[2:]:
            self.inputs["padding_mask"], self.timed["padding_mask"] = torch.rand(2, shape[2]).to(device) > 0.3, 1

    def _shard(self, rank, state, run, mixer):
        """Return a shard's loss, its results, its own leaves, and those that all ranks share."""
        inputs = self.inputs | {
            key: self.inputs[key].split(self.lengths, axis)[rank] for key, axis in self.timed.items()
        }
        inputs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs
        )
        y, final = run(**inputs | state, return_final_state=True)
        results, generator = torch.utils._pytree.tree_leaves((y, final)), torch.Generator().manual_seed(rank)
        loss = sum((x * torch.randn(x.shape, generator=generator).to(x.device)).sum() for x in results)
        leaves = [(key, x) for key, value in inputs.items() for x in torch.utils._pytree.tree_leaves(value)]
        leaves = [(key in self.timed, x) for key, x in leaves if torch.is_tensor(x) and x.requires_grad]
        shared = [x for own, x in leaves if not own] + (list(mixer.parameters()) if mixer else [])
        return loss, results, final, [x for own, x in leaves if own], shared

    def in_one_process(self):
        """Chain the shards by their states, which other tests show to equal one pass. Returns each rank's results
        and own gradients, and the shared gradients."""
        run, state, shards = self.mixer or getattr(ridgeline, self.name), {}, []
        for rank in range(len(self.lengths)):
            shards.append(self._shard(rank, state, run, self.mixer))
            state = {"initial_state": shards[-1][2]}
        leaves = {id(x): x for shard in shards for x in (*shard[3], *shard[4])}
        found = torch.autograd.grad(sum(shard[0] for shard in shards), list(leaves.values()), materialize_grads=True)
        found = dict(zip(leaves, found, strict=True))
        shared = [
            sum(found[key] for key in {id(x) for x in copies}) for copies in zip(*(s[4] for s in shards), strict=True)
        ]
        return [[*shard[1], *(found[id(x)] for x in shard[3])] for shard in shards], shared

    def on_rank(self, rank, group, wrap=lambda run: run):
        mixer = copy.deepcopy(self.mixer)
        if mixer:
            ridgeline.distributed.context_parallel(mixer, group)
        run = mixer or (lambda **inputs: getattr(ridgeline.distributed, self.name)(**inputs, group=group))
        loss, results, _, own, shared = self._shard(rank, {}, wrap(run), mixer)
        found = torch.autograd.grad(loss, [*own, *shared], materialize_grads=True)
        return [*results, *found[: len(own)]], list(found[len(own) :])


def assert_all_accurate(found, expected, name):
    for i, pair in enumerate(zip(found, expected, strict=True)):
        assert_accurate(pair[0], pair[1].double(), name=f"{name}, result {i}")

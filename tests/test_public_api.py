"""The released names and signatures. A line here may gain a keyword argument; none may change or go."""

import inspect
import subprocess
import sys
from functools import reduce

import pytest

import ridgeline

STATE = "*, initial_state=None, return_final_state=False, cu_seqlens=None, padding_mask=None"
SIGNATURES = {
    "hyena_fir": f"(x1, x2, v, taps, skip=None, {STATE})",
    "hyena_modal": f"(x1, x2, v, residues, log_poles, skip=None, {STATE})",
    "hyena_fir_step": "(x1, x2, v, taps, skip=None, *, state)",
    "hyena_modal_step": "(x1, x2, v, residues, log_poles, skip=None, *, state)",
    "modal_filter": "(residues, log_poles, length)",
    "fft_conv": "(u, h, skip=None, *, gate=None)",
    "accelerate": "(model)",
    "restore": "(model)",
    "Report": "(replaced=<factory>, restored=<factory>, left=<factory>)",
    "nn.HyenaMixer": "(channels, *, taps=None, modes=None, groups=None, short_taps=3, short_bias=False, skip=True, "
    "interleaved=True, device=None, dtype=None)",
    "nn.HyenaMixer.forward": f"(self, z, {STATE})",
    "nn.HyenaMixer.step": "(self, z, state)",
    "nn.HyenaMixer.zero_state": "(self, batch)",
    "nn.HyenaMixer.reset_parameters": "(self)",
    "nn.HyenaState": "(short, inner)",
    "compat.vortex.hcs_depthwise_conv": "(u, weight)",
    "compat.vortex.hcs_conv": "(x1, x2, v, weight, bias=None, *, gated_bias=False, padding_mask=None)",
    "compat.vortex.hcm_fft_conv": "(u, k, D, dropout_mask, gelu=False, k_rev=None, bidirectional=False, "
    "print_activations=False, layer_idx=None, **kwargs)",
    "compat.vortex.hcl_fft_conv": "(h, x1v, x2, D, L, fft_size)",
    "compat.vortex.hcl_compute_filter": "(residues, log_poles, t)",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    signature = inspect.signature(reduce(getattr, name.split("."), ridgeline))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


def test_every_exported_name_is_listed():
    modules = {"": ridgeline, "nn.": ridgeline.nn, "compat.vortex.": ridgeline.compat.vortex}
    exported = {prefix + name for prefix, module in modules.items() for name in module.__all__}
    assert exported - set(SIGNATURES) == {"FallbackError", "FallbackWarning", "compat", "nn"}


def test_import_needs_no_context_no_triton_and_no_compiler():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['triton', 'cuda', 'vortex']));"
        "import ridgeline, torch; x = torch.ones(1, 1, 3);"
        "print(ridgeline.hyena_fir(x, x, x, x[0]).tolist(), torch.cuda.is_initialized())"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output == "[[[1.0, 2.0, 3.0]]] False\n"

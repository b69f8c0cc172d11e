"""Which layers a server joins into one matrix, with one global scale."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Each matches the part of a layer's name that tells it from the rest of its group, between dots or underscores.
_ROLES = {
    "qkv": r"w?[qkv]|query|key|value|kv",
    "gate_up": r"gate|up|w[13]|l[12]|wi_[01]|c_fc_[01]",
    "latent": r"q_a_proj|kv_a_proj_with_mqa",
    "qkvz": r"in_proj_(?:qkvz?|z)",
    "ba": r"in_proj_[ab]",
}
# The longer names come first, since they contain the shorter.
_ROLE = re.compile(
    "(?<![^._])(?:" + "|".join(f"(?P<{group}>{names})" for group, names in reversed(_ROLES.items())) + ")(?![^._])",
    re.IGNORECASE,
)
_NEVER_JOINED = ("q_b_proj", "kv_b_proj")  # their inputs differ


def joined(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of two or more among the names of linear layers: q, k and v, or gate and up."""
    names = list(names)
    groups: dict[str, list[str]] = {}
    known = set(names)
    for name in names:
        if name.endswith("w2") and f"{name[:-2]}c_proj" in known:  # the first Qwen's gate; elsewhere w2 is down
            roles = list(_ROLE.finditer(f"{name[:-2]}w3"))
        else:
            roles = list(_ROLE.finditer(name))
        if roles and not name.endswith(_NEVER_JOINED):
            role = roles[-1]
            groups.setdefault(f"{name[: role.start()]}<{role.lastgroup}>{name[role.end() :]}", []).append(name)
    return [group for group in groups.values() if len(group) > 1]

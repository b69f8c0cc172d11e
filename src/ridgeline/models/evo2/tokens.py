"""Sequences as tokens. A token is a byte of UTF-8, and letter case counts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BASES, _COMPLEMENTS = b"ACGTRYKMBVDHSWN", b"TGCAYRMKVBHDSWN"  # IUPAC's
_COMPLEMENT = bytes.maketrans(_BASES + _BASES.lower(), _COMPLEMENTS + _COMPLEMENTS.lower())


def encode(name: str, sequence: Any, least: int) -> bytes:
    if not isinstance(sequence, (str, bytes)):
        raise TypeError(f"{name} must be a string, got {type(sequence).__name__}")
    encoded = sequence.encode() if isinstance(sequence, str) else sequence
    if len(encoded) < least:
        raise ValueError(f"{name} has a length of {len(encoded)}, expected {least} or more")
    return encoded


def encode_all(sequences: Iterable[Any], least: int, name: str = "sequence") -> list[bytes]:
    if isinstance(sequences, (str, bytes)):
        raise TypeError(f"{name}s is one string, expected a list of them")
    return [encode(f"{name} {i}", sequence, least) for i, sequence in enumerate(sequences)]


def reverse_complement(sequence: bytes) -> bytes:
    if others := sequence.translate(None, _BASES + _BASES.lower()):
        raise ValueError(f"a sequence holds {chr(others[0])!r}, which is no DNA base, so it has no other strand")
    return sequence.translate(_COMPLEMENT)[::-1]


def as_tensor(sequence: bytes, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(sequence), dtype=torch.uint8).to(device).long()


def decode(tokens: Iterable[int]) -> str:
    """As in the evo2 package, control tokens become spaces."""
    return "".join(chr(max(token, ord(" "))) for token in tokens)

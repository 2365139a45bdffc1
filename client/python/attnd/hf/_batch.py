"""A padded batch as the daemon holds it: one sequence a row, without the padding."""

from __future__ import annotations

import hashlib

import torch

import attnd

from ._model import Layer


class Batch:
    """The daemon cache for a model's shapes, and the sequences that one Cache has in it.

    `real` is the record of what is cached, and changes by a single assignment. An interrupt can
    leave the sequences ahead of it, never behind, and `trim` brings them back.
    """

    def __init__(
        self, client: attnd.Client, layers: dict[int, Layer], dtype: torch.dtype, page_size: int
    ) -> None:
        kv_heads = [layer.kv_heads for layer in layers.values()]
        head_dim = [layer.head_dim for layer in layers.values()]
        v_head_dim = [layer.v_head_dim for layer in layers.values()]
        digest = hashlib.sha256(repr((kv_heads, head_dim, v_head_dim)).encode()).hexdigest()
        self.cache = client.cache(
            f"hf-{digest[:12]}-{str(dtype).removeprefix('torch.')}-page{page_size}",
            layers=len(layers),
            kv_heads=kv_heads,
            head_dim=head_dim,
            v_head_dim=v_head_dim,
            dtype=dtype,
            page_size=page_size,
        )
        self.dtype = dtype
        self.layers = layers
        self.real = torch.zeros(0, 0, dtype=torch.bool)  # [rows, columns]; false at padding
        self._sequences: list[attnd.Sequence] = []

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    def step(self, counts: list[int]) -> attnd.Step:
        self.trim()
        if not self.columns:
            self._sequences = [self.cache.sequence() for _ in counts]
        return self.cache.step(self._sequences, counts)

    def crop(self, columns: int) -> None:
        self.real = self.real[:, :columns]
        self.trim()

    def trim(self) -> None:
        """Drops whatever the daemon holds beyond `real`."""
        if not self.columns:
            while self._sequences:
                self._sequences.pop().close()
            return
        for sequence, length in zip(self._sequences, self.real.sum(1).tolist(), strict=True):
            if sequence.length != length:
                sequence.truncate(length)

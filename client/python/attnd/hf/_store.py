"""What attnd.hf.Cache keeps in the daemon: a cache for the model's shapes, and a batch in it."""

import functools
import hashlib

import torch
from transformers import PreTrainedModel

import attnd

from ._mask import MaskPattern, Unpadder
from ._model import cached_layers


class Store:
    """Opens the daemon's cache for a model. Models with the same shapes share it, by name."""

    def __init__(
        self,
        model: PreTrainedModel,
        client: attnd.Client | None,
        page_size: int,
        kv_dtype: torch.dtype | None,
        rollback: int | None,
        mapped: bool | None,
    ) -> None:
        if rollback is not None and (not isinstance(rollback, int) or rollback < 0):
            raise attnd.InvalidArgument(f"rollback is {rollback!r}; it must be 0 or more, or None")
        self.layers = cached_layers(model)
        self.dtype = model.dtype
        layers = self.layers.values()
        # The windows that the daemon enforces. With no rollback it keeps all keys, and masks apply.
        self._windows = [None if rollback is None else layer.window for layer in layers]
        self._narrowest = min(filter(None, self._windows), default=None)
        self._rollback = rollback if rollback and self._narrowest else 0

        kv_heads = [layer.kv_heads for layer in layers]
        head_dim = [layer.head_dim for layer in layers]
        v_head_dim = [layer.v_head_dim for layer in layers]
        shapes = digest(kv_heads, head_dim, v_head_dim, self._windows, self._rollback)
        dtypes = [str(each).removeprefix("torch.") for each in (self.dtype, kv_dtype) if each]
        if client is None:
            client = attnd.default_client(model.device)
        self.address = client.address
        self._name = "-".join([shapes[:12], *dtypes, f"page{page_size}"])
        self._open = functools.partial(
            client.cache,
            layers=len(layers),
            kv_heads=kv_heads,
            head_dim=head_dim,
            v_head_dim=v_head_dim,
            dtype=self.dtype,
            page_size=page_size,
            kv_dtype=kv_dtype,
            window=self._windows,
            rollback=self._rollback,
            device=model.device if model.device.type == "cuda" else "cpu",
            mapped=mapped,
            model=_label(model),
        )
        # Clients share prefixes only under a fingerprint. Salts keep the models apart.
        self.cache = self._open(f"hf2-{self._name}", fingerprint="salted")

    def first_release_cache(self) -> attnd.Cache:
        """The cache where version 0.1.0's snapshots, which have no fingerprint, are restored."""
        return self._open(f"hf-{self._name}")

    def check_rollback(self, longest: int, columns: int) -> None:
        """Refuses for all rows at once, where the daemon might truncate some and refuse others."""
        kept = longest - self._rollback
        if self._narrowest and columns < kept and kept >= self._narrowest:
            raise attnd.InvalidArgument(
                f"the cache cannot go back from {longest} columns to {columns}: its rollback is "
                f"{self._rollback}, and sliding-window layers have given up older keys. Raise "
                "rollback, or make it None"
            )

    def check_window(self, layer: int, pattern: MaskPattern) -> None:
        """The daemon would hide a key beyond a layer's window, whatever the mask says."""
        window = self._windows[self.layers[layer].slot]
        if window and not pattern.stays_within(window):
            raise attnd.Unsupported(
                f"the mask of layer {layer} is not confined to its sliding window of {window}, "
                "beyond which keys are given up; make rollback None"
            )


def _label(model: PreTrainedModel) -> str:
    """Not a part of the cache's name, since workers may load one model from different paths."""
    name = str(model.config.name_or_path or model.config.model_type)
    printable = "".join(each if each.isprintable() else "?" for each in name)
    return printable.encode()[-128:].decode(errors="ignore")  # the daemon's limit


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Batch:
    """A padded batch as the daemon holds it: one sequence a row, without the padding.

    `real` records what is cached, and changes by a single assignment. An interrupt can leave the
    sequences longer than it says, never shorter, and `trim` cuts them back.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.real = torch.zeros(0, 0, dtype=torch.bool)  # [rows, columns]; false at padding
        self._sequences: list[attnd.Sequence] = []
        self._longest = 0  # the most columns since it was empty, which is how far windows slid

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    def step(self, real: torch.Tensor) -> tuple[attnd.Step, Unpadder]:
        """Begins the step that extends the batch to `real`. Also gives that step's tokens."""
        self.trim()
        if not self.columns:
            self._sequences = [self.store.cache.sequence() for _ in real]
        new = Unpadder(real[:, self.columns :])
        return self.store.cache.step(self._sequences, new.counts), new

    def check_pattern(self, pattern: MaskPattern) -> None:
        """For a subclass to refuse some kinds of attention."""

    def select(self, rows: list[int]) -> None:
        """Row i becomes a copy of what rows[i] was. Copies share their pages until one writes."""
        self.trim()
        before, after = self.real, self.real[rows]
        if len(rows) != len(before):
            self._sequences, self.real = [self._sequences[row].fork() for row in rows], after
            return
        # After an interrupt the daemon's order is unknown, so the batch counts as empty meanwhile.
        self.real = before[:, :0]
        try:
            self.store.cache.reorder(self._sequences, rows)
        except (attnd.InvalidArgument, attnd.OutOfPages, attnd.ResourceExhausted):
            self.real = before
            raise
        self.real = after

    def crop(self, columns: int) -> None:
        self._longest = max(self._longest, self.columns)
        if columns:
            self.store.check_rollback(self._longest, columns)
        self.real = self.real[:, :columns]
        self._truncate()

    def trim(self) -> None:
        """Drops whatever the daemon holds beyond `real`."""
        self._truncate()

    def _truncate(self) -> None:
        if not self.columns:
            self._longest = 0
            while self._sequences:
                self._sequences.pop().close()
            return
        for sequence, length in zip(self._sequences, self.real.sum(1).tolist(), strict=True):
            if sequence.length != length:
                sequence.truncate(length)

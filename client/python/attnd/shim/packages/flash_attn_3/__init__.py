"""FlashAttention-3's package, by which diffusers knows that it is installed."""

__version__ = "3.0.0"

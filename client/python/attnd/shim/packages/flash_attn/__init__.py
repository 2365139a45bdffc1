"""The interface of flash-attn 2, on attnd."""

from flash_attn.flash_attn_interface import *  # noqa: F403

# Libraries check for a range, and some stop at 2.8.0. The 2.8 releases have one interface.
__version__ = "2.8.0"

"""The other name of flash_attn_interface."""

import sys

import flash_attn_interface

sys.modules[__name__] = flash_attn_interface

"""attnd in vLLM: `--attention-backend ATTND`, and the KV connector `AttndConnector`.

vLLM calls `register` in each of its processes, through the `vllm.general_plugins` entry point.
The modules that import vLLM are loaded only once they are chosen.
"""

import importlib.metadata
import warnings

import attnd

NAME = "ATTND"
CONNECTOR = "AttndConnector"
TESTED_VERSION = "0.36"  # vLLM's interfaces change with each minor release


def check_version() -> None:
    found = importlib.metadata.version("vllm")
    if found.split(".")[:2] != TESTED_VERSION.split("."):
        raise attnd.Unsupported(
            f"attnd {attnd.__version__} works with vLLM {TESTED_VERSION}, and this is {found}; "
            f"run `pip install 'vllm=={TESTED_VERSION}.*'`"
        )


def _registered_backend() -> object:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[NAME]


def register() -> None:
    """Adds to vLLM's choices, and changes nothing for an engine that makes none of them."""
    try:
        check_version()
    except attnd.Unsupported as error:
        warnings.warn(f"--attention-backend {NAME} is not available: {error}", stacklevel=1)
        return
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, "attnd.vllm._backend.Backend")
        # A spawned worker unpickles its config before it loads the plug-ins.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda _: (_registered_backend, ())
        register_backend(AttentionBackendEnum.CPU_ATTN, "attnd.vllm._cpu_choice.Backend")
        KVConnectorFactory.register_connector(CONNECTOR, __name__, CONNECTOR)


def __getattr__(name: str) -> object:
    if name != CONNECTOR:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_version()  # before another version's modules fail to import
    from ._connector import AttndConnector

    return AttndConnector

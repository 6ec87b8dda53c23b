"""What each of vLLM's KV connectors allows. One that is not listed gets prompts as they were sent."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ctx_engine.vllm.compat.offloading import HAS_TIER_ACCESS

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# These store blocks under their content, so any order is right.
STORAGE_CONNECTORS = (
    *("OffloadingConnector", "SimpleCPUOffloadConnector", "ExampleConnector"),
    *("LMCacheConnectorV1", "LMCacheConnectorV1Dynamic", "LMCacheMPConnector"),
)
# The decode side of these starts from the prefill side's reply, which can thus carry the order.
PULL_CONNECTORS = ("NixlConnector", "NixlPullConnector")
TIER_OPTIONS = {
    "spec_name": "CPUOffloadingSpec",
    "store_trigger": "on_compute",
    "blocks_per_chunk": 1,
    "block_size": None,
}


def list_connectors(config: "VllmConfig") -> list[str]:
    """Returns their names, with whatever makes a known name mean something else."""
    return list(_iterate_names(vars(config.kv_transfer_config))) if config.kv_transfer_config else []


def _iterate_names(fields: Mapping[str, Any]) -> Iterator[str]:
    name, module, role = map(fields.get, ("kv_connector", "kv_connector_module_path", "kv_role"))
    if module and not module.startswith("lmcache."):
        yield f"{module}.{name}"
    elif name == "MultiConnector":
        for child in fields["kv_connector_extra_config"].get("connectors", ()):
            yield from _iterate_names(child)
    elif name:  # two sides that share a store would each choose an order of their own
        yield f"{name} as {role}" if name in STORAGE_CONNECTORS and role not in (None, "kv_both") else name


def find_unknown_connector(config: "VllmConfig") -> str | None:
    return next((name for name in list_connectors(config) if name not in STORAGE_CONNECTORS + PULL_CONNECTORS), None)


def has_storage_connector(config: "VllmConfig") -> bool:
    return any(name in STORAGE_CONNECTORS for name in list_connectors(config))


def has_tier_access(config: "VllmConfig") -> bool:
    """Whether we can ask the connector for a block without side effects, and tell it which blocks not to store."""
    if not (
        HAS_TIER_ACCESS and config.kv_transfer_config and config.kv_transfer_config.kv_connector != "MultiConnector"
    ):
        return False
    options = config.kv_transfer_config.kv_connector_extra_config
    is_default = all(options.get(name, value) == value for name, value in TIER_OPTIONS.items())
    return is_default and list_connectors(config) == ["OffloadingConnector"]


def allows_splicing(config: "VllmConfig") -> bool:
    """Any other connector would publish approximate blocks under exact hashes."""
    return not list_connectors(config) or has_tier_access(config)

"""Tells JAX's collectives on CPUs where to listen, for which JAX has no public setting."""

from typing import Any

from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.extend.backend import register_backend_factory


def listen_at(address: str, interface: str | None) -> None:
    """Makes gloo use `interface`, or else `address`. By itself it takes that of the host's name."""

    def cpu_client() -> Any:
        place: dict[str, Any] = {"interface": interface} if interface else {"hostname": address}
        client: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, **place))

    register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)

"""Defines the `backend.*` keys, which every backend must honour."""

from dataclasses import dataclass
from typing import Annotated, Literal

from twinstep.contracts.settings import OPERATIONAL, Positive, SettingError


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    name: Annotated[Literal["jax", "lightning"], OPERATIONAL] = "jax"
    """Names the backend. `backend=` sets it."""
    accelerator: Annotated[Literal["auto", "cpu", "gpu", "tpu"], OPERATIONAL] = "auto"
    """Chooses the kind of device. `auto` takes an accelerator if the framework sees one."""
    devices: Annotated[Positive, OPERATIONAL] = 1
    """Sets the devices per node. On a CPU they are virtual (JAX) or processes (Lightning)."""
    nodes: Annotated[Positive, OPERATIONAL] = 1
    """Sets the number of machines."""
    processes: Annotated[Positive | None, OPERATIONAL] = None
    """Sets the processes per node. JAX has one by default, and Lightning always one per device."""
    sharding: Annotated[Literal["ddp", "fsdp", "hsdp"], OPERATIONAL] = "ddp"
    """Sets how the state is spread over the devices.

    `ddp` copies it to all, `fsdp` splits it over all, and `hsdp` splits it within groups.
    """
    shards: Annotated[Positive | None, OPERATIONAL] = None
    """Sets the size of a group under `hsdp`. By default it is a node, or half of a single node."""
    reshard: Annotated[bool, OPERATIONAL] = True
    """Frees each gathered weight after the forward pass, and gathers it again for the backward one.

    `false` keeps it, which sends less and takes more memory.
    """
    gather_rounded: Annotated[bool, OPERATIONAL] = True
    """Under `bf16` and `fp16`, gathers in 16 bits the weights that a step only uses in 16 bits."""
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    """Sets the precision of matrix products. Weights stay float32, and `fp16` scales the loss."""
    deterministic: Annotated[bool | None, OPERATIONAL] = None
    """Allows only kernels that repeat bit for bit.

    It is the default on a CPU, where they cost little.
    """
    microbatches: Annotated[Positive, OPERATIONAL] = 1
    """Splits each step into this many parts to accumulate gradients.

    The global batch stays the same.
    """
    activation_checkpointing: Annotated[bool, OPERATIONAL] = False
    """Recomputes each block in the backward pass, to save memory."""
    compile: Annotated[bool | None, OPERATIONAL] = None
    """Turns on `torch.compile` or `jax.jit`. By default JAX compiles and Lightning does not."""
    ema_on_cpu: Annotated[bool, OPERATIONAL] = False
    """Holds the EMA in host memory."""
    bridge: Annotated[bool, OPERATIONAL] = False
    """Makes JAX trace the model's torch twin, even if it has a Flax twin."""
    check_bridge: Annotated[bool, OPERATIONAL] = True
    """Compares a traced torch twin with eager torch, before each phase and kind of evaluation."""

    def __post_init__(self) -> None:
        if self.shards and self.sharding != "hsdp":
            raise SettingError(f"shards={self.shards} needs backend.sharding=hsdp.")
        for name in ("reshard", "gather_rounded"):
            if not getattr(self, name) and self.sharding == "ddp":
                raise SettingError(f"{name}=false needs backend.sharding=fsdp or hsdp.")
        if self.shards and self.total_devices % self.shards:
            raise SettingError(
                f"shards={self.shards} does not divide {self.total_devices} devices."
            )
        if self.name == "lightning" and self.accelerator == "tpu":
            raise SettingError("accelerator=tpu needs backend=jax.")
        if self.name == "lightning" and self.processes not in (None, self.devices):
            raise SettingError(
                f"processes={self.processes} differs from backend.devices={self.devices}, "
                "but Lightning runs one process per device."
            )
        if self.devices % self.processes_per_node:
            raise SettingError(
                f"processes={self.processes} does not divide backend.devices={self.devices}."
            )

    @property
    def total_devices(self) -> int:
        return self.devices * self.nodes

    @property
    def gathers_in_16_bits(self) -> bool:
        return self.gather_rounded and self.precision in ("bf16", "fp16") and self.mesh[1] > 1

    @property
    def processes_per_node(self) -> int:
        return self.processes or (1 if self.name == "jax" else self.devices)

    @property
    def mesh(self) -> tuple[int, int]:
        """Returns the numbers of replicas and of shards."""
        halves = self.nodes == 1 and self.devices > 2 and self.devices % 2 == 0
        group = self.shards or (self.devices // 2 if halves else self.devices)
        shards = {"ddp": 1, "fsdp": self.total_devices, "hsdp": group}[self.sharding]
        return self.total_devices // shards, shards

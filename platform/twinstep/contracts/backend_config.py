"""The `backend.*` keys, which every backend must honour."""

from dataclasses import dataclass
from typing import Annotated, Literal

from twinstep.contracts.settings import OPERATIONAL, Positive, SettingError


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    name: Annotated[Literal["jax", "lightning"], OPERATIONAL] = "jax"
    """Set by `backend=`."""
    accelerator: Annotated[Literal["auto", "cpu", "gpu", "tpu"], OPERATIONAL] = "auto"
    """`auto` takes an accelerator if the framework sees one."""
    devices: Annotated[Positive, OPERATIONAL] = 1
    """Devices per node. On a CPU they are virtual (JAX) or processes (Lightning)."""
    nodes: Annotated[Positive, OPERATIONAL] = 1
    """Machines."""
    processes: Annotated[Positive | None, OPERATIONAL] = None
    """Processes per node. By default JAX has one, and Lightning always has one per device."""
    sharding: Annotated[Literal["ddp", "fsdp", "hsdp"], OPERATIONAL] = "ddp"
    """State is copied to all devices, split over all, or split within groups."""
    shards: Annotated[Positive | None, OPERATIONAL] = None
    """The size of a group under `hsdp`. By default a node, or half of a single node."""
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    """The precision of matrix products. Weights stay float32; `fp16` scales the loss."""
    deterministic: Annotated[bool | None, OPERATIONAL] = None
    """Use only kernels that repeat bit for bit. By default on a CPU, where they cost little."""
    microbatches: Annotated[Positive, OPERATIONAL] = 1
    """Gradient accumulation. The global batch stays the same."""
    activation_checkpointing: Annotated[bool, OPERATIONAL] = False
    """Recompute each block in the backward pass, to save memory."""
    compile: Annotated[bool | None, OPERATIONAL] = None
    """`torch.compile` or `jax.jit`. By default JAX compiles and Lightning does not."""
    ema_on_cpu: Annotated[bool, OPERATIONAL] = False
    """Hold the EMA in host memory."""

    def __post_init__(self) -> None:
        if self.shards and self.sharding != "hsdp":
            raise SettingError(f"shards={self.shards} needs backend.sharding=hsdp.")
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
    def processes_per_node(self) -> int:
        return self.processes or (1 if self.name == "jax" else self.devices)

    @property
    def mesh(self) -> tuple[int, int]:
        """The numbers of replicas and of shards."""
        halves = self.nodes == 1 and self.devices > 2 and self.devices % 2 == 0
        group = self.shards or (self.devices // 2 if halves else self.devices)
        shards = {"ddp": 1, "fsdp": self.total_devices, "hsdp": group}[self.sharding]
        return self.total_devices // shards, shards

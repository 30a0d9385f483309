"""The Lightning backend: Fabric, FSDP2 and torch.distributed.checkpoint."""

"""Implements the Lightning backend, on Fabric, FSDP2 and torch.distributed.checkpoint."""

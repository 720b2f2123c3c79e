"""The APIs of DeepSpeed, ModelScope and torch.ao, on this library's layers (docs/migration.md)."""

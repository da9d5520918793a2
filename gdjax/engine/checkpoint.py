from gdjax.storage.checkpoint import Checkpoint, Store

__all__ = ["Checkpoint", "Store"]

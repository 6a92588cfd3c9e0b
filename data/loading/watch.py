from concern.snapshots import GENERATOR_TYPES as GENERATORS
from concern.snapshots import GLOBAL_GENERATORS
from data.loading.changes.parts import Change
from data.loading.changes.snapshot import DatasetSnapshot as Watch

__all__ = ["GENERATORS", "GLOBAL_GENERATORS", "Change", "Watch"]

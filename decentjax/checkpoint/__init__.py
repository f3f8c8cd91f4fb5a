"""Save and restore every worker's state."""

from decentjax.checkpoint._average import average, leaves_of, read_one
from decentjax.checkpoint._checkpoints import Checkpoints, Restored
from decentjax.checkpoint._format_1 import OLD_STATES
from decentjax.checkpoint._manifest import Keys, Manifest, show, walk
from decentjax.checkpoint._of_fit import FitCheckpoints, Snapshot, identify
from decentjax.checkpoint._store import Store, open_store

"""Save and restore every worker's state."""

from decentjax.checkpoint._average import average, given_dtype, leaves_of, read_one
from decentjax.checkpoint._checkpoints import Checkpoints, Restored
from decentjax.checkpoint._manifest import Keys, Manifest, show, walk
from decentjax.checkpoint._of_fit import FitCheckpoints, Snapshot, identify
from decentjax.checkpoint._old_formats import OLD_LINK, OLD_STATES, described_as_then
from decentjax.checkpoint._store import Store, open_store

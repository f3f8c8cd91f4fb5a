"""Processes: joining a job, agreeing, holding leases, and averaging in the background."""

from decentjax.cluster._address import LOOPBACK, Address
from decentjax.cluster._agree import from_processes_of, on_all, on_first
from decentjax.cluster._background import BackgroundAverage
from decentjax.cluster._child import JOINING, SCRIPT
from decentjax.cluster._environment import HEARTBEAT_TIMEOUT, JOIN_TIMEOUT, for_process, seconds
from decentjax.cluster._initialize import initialize
from decentjax.cluster._lease import Heartbeat, is_beating
from decentjax.cluster._planning import measured, planned
from decentjax.cluster._same_run import require_same_run
from decentjax.cluster._sigterm import SigtermNotice

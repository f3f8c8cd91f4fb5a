"""Who, when and how much: with whom a worker averages, how often, how late and in how many bits."""

from decentjax.mixers._compressed import checked_rate, compressed, with_compressor
from decentjax.mixers._every import Alternating, Clock, Every, Period, delayed, every
from decentjax.mixers._fragments import Cut, Fragments, Piece, replace_rows, rows_of
from decentjax.mixers._gossip import as_mixer, clipped, gossip, unreliable
from decentjax.mixers._increments import CompressionState, GatheredMean, MeanOfIncrements
from decentjax.mixers._low_rank import compressed_mean
from decentjax.mixers._mailboxes import mailboxes
from decentjax.mixers._mean import exact_mean, hierarchical, mean, require_whole_machines
from decentjax.mixers._mixer import Mixer, Route, Traits, Wrapper, move
from decentjax.mixers._needs import Needs, require_stable
from decentjax.mixers._partition import merged, only, partition
from decentjax.mixers._replicas import Replicas
from decentjax.mixers._round import Mixed, Round
from decentjax.mixers._settings import checked_period, setting

__all__ = [
    "Mixed",
    "Mixer",
    "Needs",
    "Round",
    "Traits",
    "Wrapper",
    "clipped",
    "compressed",
    "delayed",
    "every",
    "gossip",
    "hierarchical",
    "mean",
    "partition",
    "unreliable",
]

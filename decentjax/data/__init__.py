"""Shards, loaders and their positions."""

from decentjax.data._arrays import as_arrays, is_stream
from decentjax.data._feeds import ArrayFeed, Dealer, Layout, Shard, Share
from decentjax.data._fingerprints import merge_fingerprints, same_data
from decentjax.data._json import from_json, to_json
from decentjax.data._shards import shard_by_dirichlet, shard_by_label
from decentjax.data._stream import StreamFeed, check_stream

#!/bin/sh
# Train on two hosts with no scheduler. Give both the same DECENTJAX_SECRET, such as one from
# `openssl rand -hex 16`. Then run this on both, with the first host's address:
#
#   first$  ./two_hosts.sh 0 10.0.0.1
#   second$ ./two_hosts.sh 1 10.0.0.1
#
# Further arguments go to train.py. PROCESSES is the number on each host: one a GPU, say.
set -eu
node=${1:?give the node rank, 0 or 1}
first=${2:?give the address of node 0}
shift 2

exec "${PYTHON:-python}" -m decentjax launch \
    -n "${PROCESSES:-1}" --nnodes 2 --node-rank "$node" --coordinator "$first:${PORT:-29500}" \
    --max-restarts "${RESTARTS:-3}" \
    "$(dirname "$0")/train.py" "$@"

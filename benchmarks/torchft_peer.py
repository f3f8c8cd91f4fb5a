"""torchft's DiLoCo around the transformer. It listens on every interface, so it needs a namespace.

`make bench` installs it in the folder TARGET, since it needs an older protobuf than the rest.
"""

import os
import sys
import uuid
from datetime import timedelta
from pathlib import Path

TARGET, PORT = Path(sys.prefix, "torchft"), 29510
#: Its default of 60 s is too short for the slowest link.
TIMEOUT = timedelta(seconds=600)


def _import():
    sys.path.insert(0, str(TARGET))
    os.environ.setdefault("RUST_LOG", "error")
    import torchft.coordination
    import torchft.local_sgd

    return torchft


def lighthouse(address, min_replicas):
    return _import().coordination.LighthouseServer(f"{address}:{PORT}", min_replicas)


def diloco(model, inner, address, lighthouse, every, outer, fragments=1, delay=0, alpha=0.0):
    """A context in which each of `inner`'s steps does what DiLoCo needs."""
    import torch

    torchft = _import()
    store = torch.distributed.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(TIMEOUT),
        lambda state: (model.load_state_dict(state[0]), inner.load_state_dict(state[1])),
        lambda: (model.state_dict(), inner.state_dict()),
        min_replica_size=1,
        use_async_quorum=False,
        timeout=TIMEOUT,
        quorum_timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}:{PORT}",
        replica_id=uuid.uuid4().hex,
        hostname=address,
        init_sync=False,
    )
    manager.own_store = store
    layers = [model.tokens, *model.blocks, model.positions, model.norm]
    parts = [torch.nn.ModuleList(layers[i::fragments]) for i in range(fragments)]
    outers = [torch.optim.SGD(part.parameters(), *outer, nesterov=True) for part in parts]
    # One message for each fragment, or each leaf would cost round trips of its own.
    options = {"pin_memory": False, "use_bucketization": True, "fragment_sync_delay": delay}
    options["fragment_update_alpha"] = alpha
    return torchft.local_sgd.DiLoCo(manager, parts, inner, outers, every, **options)


def shared_parameters(model, diloco):
    """By name, the tensors in which it keeps the model of the last outer step."""
    names = {id(leaf): name for name, leaf in model.named_parameters()}
    return {
        names[id(leaf)]: fragment.original_parameters[name]
        for fragment in diloco._fragments
        for name, leaf in fragment._model_fragment.named_parameters()
    }


if __name__ == "__main__":
    server = lighthouse(sys.argv[1], int(sys.argv[2]))
    print("> listening", flush=True)
    sys.stdin.read()

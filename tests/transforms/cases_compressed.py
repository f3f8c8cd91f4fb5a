import optax

import decentjax as dj
from decentjax import compression as C
from tests.transforms.common import Case

T = dj.topology

CASES = [
    # Under a tight budget, the plan would depend on the tree. test_auto.py has those.
    Case("auto", lambda n, opt: dj.auto(opt, bytes_per_step=1e6, workers=n)),
    Case("allreduce sign", lambda n, opt: dj.allreduce(opt, compressor=C.scaled_sign())),
    Case(
        "allreduce power_sgd",
        lambda n, opt: dj.allreduce(opt, compressor=C.power_sgd(2), local_size=min(n, 2)),
    ),
    Case("bytegrad", lambda n, opt: optax.chain(dj.bytegrad(local_size=min(n, 2)), opt)),
    Case("decentralized", lambda n, opt: dj.decentralized(n, opt, peers="shift_one", interval=2)),
    Case(
        "low_precision_decentralized",
        lambda n, opt: dj.low_precision_decentralized(n, opt, interval=2, local_size=min(n, 2)),
    ),
    Case(
        "qadam",
        lambda n, opt: optax.chain(dj.qadam(1.0, warmup_steps=2), optax.scale(-1.0), opt),
        differs_alone="It is an optimizer itself.",
    ),
    Case("choco", lambda n, opt: dj.choco(T.ring(n), opt, C.top_k(0.5))),
    Case("local_sgd", lambda n, opt: dj.local_sgd(opt, 2), reaches_a_mean=True),
    Case(
        "local_sgd compressed outer steps",
        lambda n, opt: dj.local_sgd(opt, 2, outer=optax.sgd(0.7, 0.9), compressor=C.minmax_uint8()),
        differs_alone="The outer optimizer acts on one worker too.",
        reaches_a_mean=True,
    ),
]

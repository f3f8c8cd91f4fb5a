"""XLA's plan for a training step on eight H100s: its memory, and what overlaps communication.

    make plan

It compiles for GPUs without one, with the CUDA plug-in that `make plan` puts in the folder `cuda`
of the environment. Nothing runs, so this says nothing about time.
"""

import argparse
import json
import math
import os
import re
import sys
from pathlib import Path

PLUGIN = Path(sys.prefix, "cuda")
WORKERS, WIDTH, LAYERS, VOCABULARY, ROWS, CONTEXT = 8, 1024, 2, 4096, 4, 256
_SIZES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
CARD = (
    'platform_name: "CUDA" device_description_str: "H100" dnn_version_info {major: 9 minor: 10} '
    "gpu_device_info {cuda_compute_capability {major: 9} "
    + " ".join(f"{name}: {value}" for name, value in _SIZES.items())
    + "}"
)
#: The kernels come after the plan, so they needn't be good.
QUICK = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_llvm_disable_expensive_passes": True}
_ASYNC, _PAYLOAD = r"(?:all-[\w-]+|collective-\w+|async)", 4096


def rules():
    import optax

    import decentjax as dj

    adam, outer = optax.adamw(1e-3), optax.sgd(0.7, 0.9, nesterov=True)
    ring, one_peer = dj.topology.ring(WORKERS), dj.topology.one_peer_exponential(WORKERS)
    with_combine = {"mode": "adapt_with_combine"}
    return {
        "no communication": dj.by_name("empty", WORKERS, adam),
        "allreduce": dj.allreduce(adam),
        "ring": dj.neighbor_average(ring, adam),
        "ring, adapt with combine": dj.neighbor_average(ring, adam, **with_combine),
        "one peer": dj.neighbor_average(one_peer, adam),
        "one peer, adapt with combine": dj.neighbor_average(one_peer, adam, **with_combine),
        "gradient tracking": dj.gradient_tracking(ring, adam),
        "DiLoCo": dj.local_sgd(adam, 50, outer=outer),
        "Streaming DiLoCo, delay 1": dj.streaming_diloco(
            adam, 48, outer=outer, fragments=4, delay=1
        ),
        "ByteGrad": dj.bytegrad(adam),
        "PowerSGD": dj.allreduce(adam, compressor=dj.compression.power_sgd(4)),
        "top-k": dj.allreduce(adam, compressor=dj.compression.top_k(0.01)),
        "auto, 1/100 of the bytes": dj.auto(adam, bytes_per_step=2e6, workers=WORKERS),
        "auto, 1/500 of the bytes": dj.auto(adam, bytes_per_step=4e5, workers=WORKERS),
    }


def overlaps(text):
    """For each phase that communicates: its products beside a collective, and all its products.

    A collective counts if it carries part of the model, and not only a checksum or a weight.
    """
    found, products = [], 0
    for computation in text.split("\n}\n"):
        flying, beside, total, sends = set(), 0, 0, False
        for line in computation.splitlines():
            if match := re.search(rf"(%\S+) = (.*) {_ASYNC}-start\(", line):
                shapes = re.findall(r"\[([\d,]+)\]", match[2])
                if any(math.prod(map(int, shape.split(","))) >= _PAYLOAD for shape in shapes):
                    flying.add(match[1])
                    sends = True
            elif match := re.search(rf" {_ASYNC}-done\((%[^)]+)\)", line):
                flying.discard(match[1])
            elif 'custom_call_target="__cublas' in line:
                beside, total = beside + bool(flying), total + 1
        assert not flying, flying
        found += [(beside, total)] * (sends and total > 0)
        products = max(products, total)
    return [pair for pair in found if 2 * pair[1] > products] or [(0, products)]


def plan(tx, own_loop=False):
    import jax
    import optax
    from jax.experimental import topologies

    import decentjax as dj
    from decentjax import _language as language

    def losses(model, rows):
        return language.token_losses(model, rows).mean(-1)

    def by_hand(model, state, rows):
        grads = jax.grad(lambda model: losses(model, rows).mean())(model)
        updates, state = tx.update(grads, state, model)
        return optax.apply_updates(model, updates), state

    def new_model():
        shape = {"width": WIDTH, "layers": LAYERS, "vocabulary": VOCABULARY}
        return language.Transformer(context=CONTEXT, heads=16, **shape)

    cards = topologies.get_topology_desc(platform="cuda", target_config=CARD, topology="1x1x8")
    workers, model = dj.Workers(WORKERS, cards.devices), jax.eval_shape(new_model)
    sharding = jax.NamedSharding(workers.mesh, jax.P(workers.mesh.axis_names))

    def placed(tree, *rows):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*rows, *x.shape), x.dtype, sharding=sharding), tree
        )

    if own_loop:
        batch = jax.ShapeDtypeStruct((ROWS, CONTEXT + 1), "int32")
        arguments = placed((model, jax.eval_shape(tx.init, model), batch), WORKERS)
        step = workers.map(dj.overlapped(by_hand), donate_argnums=(0, 1))
    else:
        batch = jax.ShapeDtypeStruct((WORKERS * ROWS, CONTEXT + 1), "int32")
        tiny = dj.Trainer(losses, optax.identity(), workers=WORKERS).init(
            jax.tree.map(lambda _: 0.0, model)
        )
        rows = placed({"params": model, "optimizer": jax.eval_shape(tx.init, model)}, WORKERS)
        # What `Trainer.step` calls. A jit around that would drop its compiler options.
        trainer, fixed = dj.Trainer(losses, tx, workers=workers), ("frozen", "structure")
        state = placed({part: tiny[part] for part in tiny if part not in fixed}) | rows
        shard = placed(jax.eval_shape(trainer._dealer._deal_on_devices, batch))
        step, arguments = (
            trainer._stepper,
            (state, shard, tiny["frozen"].tree, tiny["structure"], {}),
        )
    # With cuBLAS, each matrix product is one instruction.
    compiled = step.lower(*arguments).compile({"xla_gpu_enable_triton_gemm": False} | QUICK)
    size, memory = sum(4 * x.size for x in jax.tree.leaves(model)), compiled.memory_analysis()
    return {
        "state": memory.argument_size_in_bytes / size,
        "scratch": memory.temp_size_in_bytes / size,
        "overlaps": overlaps(compiled.as_text()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="by default all rules")
    parser.add_argument("--own-loop", action="store_true", help="`dj.overlapped`, not `Trainer`")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    sys.path.append(str(PLUGIN))
    os.environ.pop("JAX_PLATFORMS", None)
    os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "CUDA_VISIBLE_DEVICES": ""}
    known = rules()
    plans = {name: plan(known[name], args.own_loop) for name in args.names or known}
    if args.json:
        return print(json.dumps(plans))
    print("| | state | scratch | products beside a collective |\n|---|--:|--:|--:|")
    for name, found in plans.items():
        beside = ", ".join(str(beside) for beside, _ in found["overlaps"])
        figures = f"{found['state']:.0f} | {found['scratch']:.2f}"
        print(f"| {name} | {figures} | {beside} of {found['overlaps'][0][1]} |")


if __name__ == "__main__":
    main()

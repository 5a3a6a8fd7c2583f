"""Compiles every kernel for a GPU that need not be here, and prints what each needs, as JSON.

    TRITON_INTERPRET=0 python -m tests.shard.cuda.compile_kernels CAPABILITY SHAPE...

The real launchers are called, so Triton specialises each kernel exactly as it would in a server.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from shoal_shard.backends.base import Activation, KVCache, Norm
from shoal_shard.backends.cuda.operations import KERNELS
from tests.shard.cuda.tensors import BLOCK, make_batch, make_qkv, make_spec

SHAPES = {
    "llama": (torch.bfloat16, {"heads": 32, "group_size": 4, "head_size": 128}),
    "gemma": (
        torch.bfloat16,
        {"heads": 8, "group_size": 2, "head_size": 256, "window": 4096, "soft_cap": 50.0},
    ),
    "phi": (torch.float16, {"heads": 32, "group_size": 1, "head_size": 80, "rotated": 32}),
    "gpt2": (torch.float16, {"heads": 12, "group_size": 1, "head_size": 64, "rotated": 0}),
    "falcon": (torch.bfloat16, {"heads": 36, "group_size": 71, "offset": 35, "head_size": 64}),
    "float32": (torch.float32, {"heads": 8, "group_size": 2, "head_size": 256}),
}


class AbsentGpu:
    """As much of Triton's driver as compiling asks for."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def launch_attention(shape, spans):
    dtype, sizes = SHAPES[shape]
    spec, batch = make_spec(**sizes), make_batch(spans, table_blocks=128)
    cache = KVCache(*torch.empty(2, 1, BLOCK, spec.kv_heads, spec.head_size, dtype=dtype))
    KERNELS.attend(*make_qkv(spec, len(batch.slots), dtype), spec, cache, batch)


def launch_the_rest(rows):
    x, weight = torch.empty(rows, 4096, dtype=torch.bfloat16), torch.empty(4096)
    KERNELS.add_norm(x, x, Norm(weight, None, 1e-5, centered=False))
    KERNELS.add_norm(x, None, Norm(weight[:128], weight[:128], 1e-5, centered=True))
    for kind in Activation:
        KERNELS.activate(x, kind, gated=kind == Activation.SILU)
    logits = torch.empty(rows, 128256)
    KERNELS.summarise(logits)
    KERNELS.choose(logits, torch.empty(rows, 3, dtype=torch.int32))
    for by_mass in (False, True):
        KERNELS.keep_best(logits, logits, torch.empty(rows), by_mass=by_mass)


def main(capability, shapes):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    run, compiled, late = triton.JITFunction.run, {}, False

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = {
                "name": kernel.name,
                "shared_memory": kernel.metadata.shared,
                "tensor_cores": any(x in kernel.asm["ptx"] for x in ("mma.sync", "wgmma.")),
                "late": late,
            }

    triton.JITFunction.run = compile_only
    # The first batch stands for warm-up. The others have every size that Triton tells apart.
    for spans in ([(0, 37), (9, 1), (5, 1)], [(0, 1)], [(0, 64)], [(7, 1)] * 16, [(7, 2)] * 131):
        for shape in shapes:
            launch_attention(shape, spans)
        launch_the_rest(len(spans))
        late = True
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

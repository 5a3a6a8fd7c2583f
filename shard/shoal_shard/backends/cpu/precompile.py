"""A program that compiles the kernels that most models need, into the cache.

On a first start it runs on a spare core, while the shard loads the model and compiles the rest. The
shard never waits for it, and compiles whatever is not there yet.
"""

from collections.abc import Callable, Iterable

from shoal_common.imports import without_garbage_collection


def layer_kernels() -> tuple[Callable[..., None], ...]:
    """Those that every model's layers run."""
    from shoal_shard.backends.cpu.kernels import kv_cache, rowwise, segments

    return rowwise.add_norm, kv_cache.write_cache, segments.merge_split, rowwise.activate


def load_kernels(kernels: Iterable[Callable[..., None]]) -> None:
    from shoal_shard.backends.cpu.codegen.compiler import compile_function
    from shoal_shard.backends.cpu.kernels.tasks import KERNEL_SIGNATURE

    for kernel in kernels:
        compile_function(kernel, KERNEL_SIGNATURE)


if __name__ == "__main__":
    with without_garbage_collection():
        import torch

        from shoal_shard.backends.cpu.codegen.isa import ISA
        from shoal_shard.backends.cpu.kernels import attention, sampling

        # Attention takes the longest, and can be ready by the time that the model has loaded.
        attend = attention.attend_for(torch.bfloat16 if ISA.has_bfloat16 else torch.float16)
        # The shard needs these in this order. Taken from the other end, few are compiled twice.
        draws = sampling.summarise, sampling.temper, sampling.keep_best, sampling.choose
        options = sampling.likeliest, sampling.keep_allowed
        load_kernels((attend, *reversed((*layer_kernels(), *draws, *options))))

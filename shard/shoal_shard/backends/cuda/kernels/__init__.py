"""Triton kernels, each beside the function that launches it.

- Nothing here waits for the device, and a launch depends only on its tensors' shapes, never on
  their values. So a CUDA graph can replay it for any batch that is padded to those shapes.
- Triton recompiles a kernel for each value of a constexpr, for each pointer alignment, and
  according to whether an integer is 1 or a multiple of 16. To avoid compiling while serving,
  whatever varies between steps is either a grid size or listed in `do_not_specialize`.
- An index is widened to 64 bits before it is multiplied by a stride.
- No kernel uses atomics, whose order varies: every rank must get the same bits from the same
  logits.
"""

import os

# Fused multiply-adds: Triton 3.9 warns unless this is set, as later releases turn them off.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

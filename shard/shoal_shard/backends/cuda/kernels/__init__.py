"""Triton kernels, each beside the function that launches it.

- Nothing here waits for the device, and a launch depends on its tensors' shapes alone, never on
  their values. So a CUDA graph can replay it for any batch that is padded to those shapes.
- Triton compiles a kernel anew for each constexpr, for an integer that is 1 or a multiple of 16,
  and for a pointer's alignment. So whatever varies between steps is a grid size, or is listed in
  `do_not_specialize`.
- An index is widened to 64 bits before it is multiplied by a stride.
- No kernel uses atomics: every rank must get the same bits from the same logits.
"""

import os

# Fused multiply-adds: Triton 3.9 warns unless this is set, as later releases turn them off.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

"""The operations that have a Triton kernel, and the check of each against the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal_shard.backends.cuda.kernels import attention, rowwise, sampling

# The error allowed, relative to a result's norm. Kernel and reference round at different points.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 2e-4}
# How far two sums of the same probabilities may differ, which can move a top-p cut-off by a token.
_MASS_SLACK = 1e-4


class Operations(NamedTuple):
    """One implementation of each operation, with the signature of the Backend method."""

    add_norm: Callable[..., tuple[Tensor, Tensor]]
    activate: Callable[..., Tensor]
    attend: Callable[..., Tensor]
    summarise: Callable[..., tuple[Tensor, Tensor]]
    keep_best: Callable[..., None]
    choose: Callable[..., Tensor]


KERNELS = Operations(
    rowwise.add_norm,
    rowwise.activate,
    attention.attend,
    sampling.summarise,
    sampling.keep_best,
    sampling.choose,
)


class Comparison:
    """Its `operations` run kernel and reference on the same inputs, and compare the results.

    They return the reference's result. So rounding differences never build up over layers, and a
    rank whose kernel is wrong or does not compile still makes the same collective calls as the
    others. `problem` describes the first such kernel.
    """

    def __init__(self, kernels: Operations, reference: Operations) -> None:
        self.problem: str | None = None
        self._kernels, self._reference = kernels, reference
        pure: dict[str, Any] = {name: self._checked(name) for name in Operations._fields}
        self.operations = Operations(**pure)._replace(keep_best=self._keep_best)

    def _checked(self, name: str) -> Callable[..., Any]:
        def run(*args: Any, **options: Any) -> Any:
            # The kernel runs first. Otherwise the reference would already have written the right
            # keys to the cache, and hide a kernel that fails to.
            actual = self._try(name, *args, **options)
            expected = getattr(self._reference, name)(*args, **options)
            if not self.problem:
                if isinstance(expected, Tensor):
                    self._note(name, difference(actual, expected))
                else:
                    for pair in zip(actual, expected, strict=True):
                        self._note(name, difference(*pair))
            return expected

        return run

    def _keep_best(self, logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
        actual, fewest, most = logits.clone(), logits.clone(), logits.clone()
        self._try("keep_best", actual, keys, limits, by_mass=by_mass)
        slack = _MASS_SLACK * by_mass
        self._reference.keep_best(fewest, keys, limits * (1 - slack), by_mass=by_mass)
        self._reference.keep_best(most, keys, limits * (1 + slack), by_mass=by_mass)
        if wrong := int(((actual < fewest) | (actual > most)).sum()):
            self._note("keep_best", f"differs in {wrong} tokens")
        self._reference.keep_best(logits, keys, limits, by_mass=by_mass)

    def _try(self, name: str, *args: Any, **options: Any) -> Any:
        if not self.problem:
            try:
                return getattr(self._kernels, name)(*args, **options)
            except Exception as error:  # Triton and its compiler raise errors of many classes
                self._note(name, f"failed with {describe(error)}")
        return None

    def _note(self, name: str, fault: str | None) -> None:
        if fault and not self.problem:
            self.problem = f"the {name} kernel {fault}"


def difference(actual: Tensor, expected: Tensor, tolerance: float | None = None) -> str | None:
    """Describes how two results differ, or returns None if it is only by rounding.

    Elements whose expected value is not finite are ignored.
    """
    if not expected.is_floating_point():
        wrong = int((actual != expected).sum())
        return f"differs in {wrong} of {expected.numel()} results" if wrong else None
    tolerance = tolerance or _TOLERANCES[expected.dtype]
    finite = expected.isfinite()
    actual, expected = actual[finite].double(), expected[finite].double()
    size = float(expected.norm()) + 0.01 * len(expected) ** 0.5 + 1e-9  # for results near zero
    error = float((actual - expected).norm()) / size
    return None if error <= tolerance else f"is off by {error:.2%}, over {tolerance:.2%}"


def describe(error: Exception) -> str:
    """An error in one line. Triton's messages begin with the location and end with the reason."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}" + (f" ... {lines[-1]}" if lines[1:] else "")

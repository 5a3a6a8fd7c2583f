"""The operations that have a kernel, and a version of each that checks it against the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal_shard.backends.cuda.kernels import attention, rowwise, sampling

# Of a result's norm. The two sides round 16-bit values at different points.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 2e-4}
# Sums of probabilities differ by this much at most, which may move a cutoff by a token.
_MASS_SLACK = 1e-4


class Operations(NamedTuple):
    """With the signatures of the back end's methods."""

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
    """Its `operations` run both versions on the same inputs, and return the reference's results.

    So rounding never builds up over layers, and a rank whose kernel is wrong or does not compile
    still makes the same collective calls as the others. `problem` describes the first such kernel.
    """

    def __init__(self, kernels: Operations, reference: Operations) -> None:
        self.problem: str | None = None
        self._kernels, self._reference = kernels, reference
        pure: dict[str, Any] = {name: self._checked(name) for name in Operations._fields}
        self.operations = Operations(**pure)._replace(keep_best=self._keep_best)

    def _checked(self, name: str) -> Callable[..., Any]:
        def run(*args: Any, **options: Any) -> Any:
            # The kernel goes first, or it would find its keys in the cache whatever it wrote.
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
            except Exception as error:  # Triton's share no base class with the compiler's
                self._note(name, f"failed with {describe(error)}")
        return None

    def _note(self, name: str, fault: str | None) -> None:
        if fault and not self.problem:
            self.problem = f"the {name} kernel {fault}"


def difference(actual: Tensor, expected: Tensor, tolerance: float | None = None) -> str | None:
    """How two results differ, if by more than rounding. Only finite expectations count."""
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
    """In one line. Triton's errors begin with the source, and end with the reason."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}" + (f" ... {lines[-1]}" if lines[1:] else "")

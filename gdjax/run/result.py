"""The result of one run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from gdjax.pytree import PyTree, Record, static
from gdjax.rules.base import State
from gdjax.run.status import MEANINGS, Status

if TYPE_CHECKING:
    import pandas as pd

SHOWN_LEAVES = 3  # of those that are not finite
SHOWN_NUMBERS = 20  # of the parameters or of a metric; more are only counted


class Failure(NamedTuple):
    """The step at which a run stopped being finite, with what the loss was given there."""

    step: int
    cause: str  # "loss", "gradient" or "parameters"
    leaves: tuple[str, ...]  # of the gradient or the parameters
    params: PyTree
    model_state: PyTree
    batch: PyTree  # None without minibatches
    rows: np.ndarray | None  # the batch's places in the data, unless that is streamed
    key: jax.Array | None

    def __repr__(self) -> str:
        more = f" and {len(self.leaves) - SHOWN_LEAVES} more" if len(self.leaves) > SHOWN_LEAVES else ""
        leaves = ", ".join(self.leaves[:SHOWN_LEAVES]) + more
        what = {"loss": "the loss", "gradient": f"the gradient of {leaves}", "parameters": leaves}[self.cause]
        return f"{what} was NaN or infinite at step {self.step:,}"


class Remarks:
    """What is printed with a result. All remarks are equal, so that they never tell two pytrees apart."""

    def __init__(
        self,
        coords: dict[str, Any] | None = None,
        limits: dict[str, str] | None = None,  # by the name of the value, or of the status, that they explain
        note: str = "",
        index: int | None = None,
        failure: Failure | None = None,
    ) -> None:
        self.coords, self.limits, self.note, self.index = coords or {}, limits or {}, note, index
        self.failure = failure

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remarks)

    def __hash__(self) -> int:
        return 0


class Result(Record):
    """How one run ended. Every field but `steps`, `status` and `history` belongs to one point."""

    params: PyTree
    loss: Any  # over all the data, with any penalty
    grad_norm: Any  # NaN for a noisy run, unless a gradient test paid for a full pass
    steps: Any
    status: Any  # a Status, or its integer under a trace
    aux: PyTree
    val_loss: Any  # None without val_data
    metrics: dict[str, Any]
    state: State  # the rule's; pass it as `state=` to continue
    history: dict[str, PyTree]
    kept_step: Any = None  # the step that `params` is from, unless `keep` is "last"
    model_state: PyTree = None
    multipliers: Any = None  # a list like `constraints`, with None for each set
    violation: Any = None  # the most by which a constraint is broken, in its own units
    remarks: Remarks = static(Remarks())

    @property
    def success(self) -> Any:
        """Whether the run converged, or reached its target."""
        return (self.status == Status.CONVERGED) | (self.status == Status.TARGET_REACHED)

    def to_pandas(self) -> pd.DataFrame:
        """The history, with a row for each point. Each entry of a tree or an array has a column, like "norms/w"."""
        import pandas as pd

        if not self.history:
            raise ValueError("There is no history, since record_every was 0.")
        names = dict.fromkeys(["step", "loss", "grad_norm", *self.history])
        columns = {key: values for name in names for key, values in flat_entries(name, self.history[name], 1).items()}
        return pd.DataFrame(columns).dropna(subset="step").astype({"step": int})

    @property
    def coords(self) -> dict[str, Any]:
        """This run's label on each axis of its sweep."""
        return self.remarks.coords

    @property
    def index(self) -> int | None:
        """This run's place in the table that it was taken from."""
        return self.remarks.index

    @property
    def failure(self) -> Failure | None:
        """Where a NONFINITE run failed, with that step's batch. For a run of a sweep, take it from `rerun`."""
        return self.remarks.failure

    def __repr__(self) -> str:
        if isinstance(self.loss, jax.core.Tracer) or not hasattr(self.loss, "shape") or self.loss.shape:
            return f"Result(loss={self.loss}, status={self.status}, steps={self.steps})"
        status, limits = Status(int(self.status)), self.remarks.limits
        values = {
            "loss": self.loss,
            "grad_norm": self.grad_norm,
            "val_loss": self.val_loss,
            "violation": self.violation,
        }
        values = {name: v for name, v in values.items() if v is not None and (name != "grad_norm" or not np.isnan(v))}
        shown: dict[str, str] = {}
        for name, tree in (values | self.metrics | {"params": self.params, "multipliers": self.multipliers}).items():
            shown |= _shown(name, tree)
        width, meaning = max(map(len, shown)), limits.get(status.name, MEANINGS[status])
        if status == Status.NONFINITE and self.failure:
            meaning = repr(self.failure) + ("" if self.failure.batch is None else ", on the batch in .failure.batch")
        elif status == Status.NONFINITE and self.index is not None:
            meaning += f"; rerun({self.index}) says where"
        lines = [f"{status.name} after {int(self.steps):,} step{'s' * (int(self.steps) != 1)}: {meaning}"]
        lines += [] if self.kept_step is None else [f"kept step {int(self.kept_step):,}"]
        if self.state.skipped:
            lines += [f"updates skipped for a bad batch: {int(self.state.skipped):,}"]
        lines += [format_coords(self.coords)] * bool(self.coords)
        lines += [f"{name:{width}}  {v}  {limits.get(name, '')}".rstrip() for name, v in shown.items()]
        advice = limits.get(f"{status.name} advice", status.advice)
        return "\n  ".join(lines + [line for line in (self.remarks.note, advice) if line])


def flat_entries(name: str, tree: PyTree, leading: int) -> dict[str, np.ndarray]:
    """Each entry of each leaf, under a name like "norms/w/0". The first `leading` axes are kept."""
    entries = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        stem, array = [name, *(jax.tree_util.keystr((key,), simple=True) for key in path)], np.asarray(leaf)
        for index in np.ndindex(array.shape[leading:]):
            entries["/".join([*stem, *map(str, index)])] = array[(..., *index)]
    return entries


def _shown(name: str, tree: PyTree) -> dict[str, str]:
    """A line for each array of floats, or one for them all if they are large."""
    arrays = {
        name + jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, jax.Array | np.ndarray | np.generic) and jax.dtypes.issubdtype(leaf.dtype, np.inexact)
    }
    if (size := sum(array.size for array in arrays.values())) > SHOWN_NUMBERS:
        return {name: f"{size:,} numbers in {len(arrays):,} array{'s' * (len(arrays) > 1)}"}
    digits: Any = {"all": lambda number: f"{number.item():.6g}"}
    return {key: np.array2string(np.asarray(a), formatter=digits).replace("\n", "") for key, a in arrays.items()}


def format_value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float | np.floating) else str(value)


def format_coords(coords: dict[str, Any]) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in coords.items())

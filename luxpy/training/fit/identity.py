"""What tells one training from another, so that a checkpoint is resumed only by the training that wrote it.

Each fact has a name `"topic: detail"`. Two trainings differ in a topic if they both have a fact of that topic, with
different values. A fact that only one of them has is no difference.
"""

import contextlib
import dataclasses
import os
import platform
import sys
from typing import Any, Self

import jax
import jaxlib
import numpy as np
import optax

from luxpy.backend.forms import Form, flatten
from luxpy.backend.leaves import numbers_of
from luxpy.backend.programs import trace
from luxpy.core.calls import Call, Frame, intercepting
from luxpy.core.trees import Tree
from luxpy.data.checksums import checksum, checksum_of_program, stable_text
from luxpy.data.placement import Placement
from luxpy.data.protocol import Source
from luxpy.kernels import native_status
from luxpy.training import optimizers
from luxpy.training.fit.dispatch import Dispatcher
from luxpy.training.step import TrainState, objective_at

UPDATE = "objective or optimizer"  # the one topic that may change when a training resumes
# The names under which the checkpoints of versions 0.1.0 and 0.2.0 store some of the settings.
_OLD_NAMES = {"model": "model: repr", "seed": "seed: key", "choice of batches": "data: choice of batches"}


@dataclasses.dataclass
class Identity:
    """The facts about a training, in values that a checkpoint's metadata can hold.

    Attributes:
        environment: The processor, the devices and the versions of the packages.
        settings: The facts that do not depend on the environment.
        checksums: The facts that do: checksums of arrays and of traces.
        runs: A record of each run that a call of `fit` has started from or has saved.
    """

    environment: dict[str, str]
    settings: dict[str, str]
    checksums: dict[str, int]
    runs: list[dict[str, Any]]

    @classmethod
    def of(cls, run: TrainState, key: jax.Array, placement: Placement) -> Self:
        """Return the facts that are known without reading any data."""
        settings = {"model: repr": stable_text(run.model), "seed: key": str(jax.random.key_data(key))}
        return cls(_environment(placement), settings, {}, [record_of(run)])

    @classmethod
    def read(cls, metadata: dict[str, Any]) -> Self:
        """Return the identity in the metadata of a checkpoint."""
        if "identity" in metadata:
            return cls(**metadata["identity"])
        settings = {_OLD_NAMES[name]: value for name, value in metadata["settings"].items() if name in _OLD_NAMES}
        start = metadata.get("start")
        if start is None:  # version 0.1.0, whose layers had other reprs
            settings.pop("model: repr", None)
        return cls({}, settings, {}, [] if start is None else [_without_checksums(start)])

    def add_validation(self, run: TrainState, source: Source) -> None:
        """Add the values of the validation data. Its settings, such as the batch size, do not affect the results."""
        data = source.describe(run.replace(step=np.int32(0)))
        self.checksums |= {f"validation data: {name}": value for name, value in data.checksums.items()}

    def add_training(self, run: TrainState, source: Source, dispatcher: Dispatcher) -> None:
        """Add the training data, and the traces on its first batch. They show what no repr does, such as a lambda."""
        data = source.describe(run)
        self.settings |= {f"data: {name}": value for name, value in data.settings.items()}
        self.checksums |= {f"data: {name}": value for name, value in data.checksums.items()}
        self.checksums[f"{UPDATE}: trace on {data.form.shapes}"] = checksum_of_program(dispatcher.step(run, data.form))
        with contextlib.suppress(Exception):  # a model that cannot be traced alone is still told by its repr
            arguments = _first_call(run, dispatcher, data.form.example())
            self.checksums[f"model: trace on {arguments.shapes}"] = checksum_of_program(
                trace(run.model, *arguments.example())
            )

    def comparable_in(self, environment: dict[str, str]) -> Self:
        """Return the identity without the facts that would have other values in `environment`."""
        if environment == self.environment:
            return self
        runs = list(map(_without_checksums, self.runs))
        return dataclasses.replace(self, environment=environment, checksums={}, runs=runs)

    def without_code(self) -> Self:
        """Return the identity without the facts that a callback outdates if it replaces the model or the optimizer."""
        settings = {name: value for name, value in self.settings.items() if name != "model: repr"}
        checksums = {name: value for name, value in self.checksums.items() if ": trace" not in name}
        return dataclasses.replace(self, settings=settings, checksums=checksums)

    def differences(self, other: "Identity") -> list[str]:
        """Return the topics in which two identities differ. The runs are not compared."""
        topics: dict[str, str] = {}
        for name in differing(self.settings, other.settings) + differing(self.checksums, other.checksums):
            topic, _, detail = name.partition(": ")
            topics.setdefault(topic, f"{topic} ({detail})" if topic.endswith("data") else topic)
        return list(topics.values())


def _first_call(run: TrainState, dispatcher: Dispatcher, batch: Tree) -> Form:
    """Return the form of the input, params and state with which the objective first calls the model."""
    forms = []

    def note(frame: Frame, call: Call) -> tuple[Any, Tree]:
        if frame.layer is run.model:
            forms.append(flatten((frame.x, frame.params, frame.state))[1])
        return call(frame.x, frame.params, frame.state)

    with intercepting(note):
        trace(
            lambda run, batch: objective_at(run, dispatcher.objective, batch, dispatcher.seed, run.params), run, batch
        )
    return forms[0]


def differing(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    """Return the names that two dicts both have, with different values."""
    return [name for name, value in a.items() if b.get(name, value) != value]


def record_of(run: TrainState) -> dict[str, Any]:
    """Describe a run by its step, its injected hyperparameters, and checksums of its other arrays."""
    hyperparams = {name: str(numbers_of(value)) for name, value in optimizers.hyperparams(run.opt_state).items()}
    checksums = {
        "params": checksum(run.params),
        "state": checksum(run.state),
        "optimizer state": checksum(optimizers.without_hyperparams(run.opt_state)),
    }
    return {"step": int(run.step), "hyperparams": hyperparams, "checksums": checksums}


def _without_checksums(record: dict[str, Any]) -> dict[str, Any]:
    return {"step": record["step"], "hyperparams": record["hyperparams"], "checksums": {}}


def _environment(placement: Placement) -> dict[str, str]:
    """Describe everything outside the user's script that can change the bits of an array, or a trace."""
    instructions = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found")
    devices = placement.whole.device_set
    versions = {package.__name__: package.__version__ for package in (jax, jaxlib, np, optax, sys.modules["luxpy"])}
    return versions | {
        "python": platform.python_version(),
        "processor": f"{platform.system()} {platform.machine()} {platform.processor()} {instructions}",
        "devices": f"{len(devices)} {next(iter(devices)).device_kind} {placement.mesh and placement.mesh.shape_tuple}",
        "native kernels": str(native_status().instructions),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
    }

"""`fit`: the training loop's arguments, checked and put together."""

import re
from collections.abc import Iterable
from typing import Any

import jax

from luxpy.checkpoint.atomic import FilePath
from luxpy.core.checks.settings import as_key, check_flag
from luxpy.core.errors import ArgumentError, CheckpointError, StructureError, attach, naming
from luxpy.core.trees import describe
from luxpy.training.callbacks import Callback
from luxpy.training.fit.batches import Kind, kind_of
from luxpy.training.fit.bookmarks import forget_unused_iterators
from luxpy.training.fit.evaluation import Evaluate, Evaluation
from luxpy.training.fit.iterables import FromIterable
from luxpy.training.fit.loop import Loop
from luxpy.training.fit.progress import Progress
from luxpy.training.fit.resume import Checkpoint, Standing, ready_to_train
from luxpy.training.fit.schedule import NEVER, Schedule
from luxpy.training.fit.sources import FromBatch, FromFunction, Source
from luxpy.training.fit.streams import FromDraws, is_streamed, loader_source
from luxpy.training.fit.trainer import Trainer
from luxpy.training.fit.validation import Metrics, Validation
from luxpy.training.history import History
from luxpy.training.objective import as_objective
from luxpy.training.placement import Placement
from luxpy.training.step import TrainState, check_run


@naming("fit")
def fit(
    run: TrainState,
    objective: Any,
    data: Any,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    seed: Any = 0,
    validation: Any = None,
    metrics: Metrics | None = None,
    evaluate: Evaluate | None = None,
    evaluate_every: int | None = None,
    patience: int | None = None,
    monitor: str = "loss",
    callbacks: Iterable[Callback] | Callback = (),
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    mesh: Any = None,
    progress: bool | None = None,
) -> tuple[TrainState, History]:
    """Train, and return the new run and its history.

    It makes the steps that a `for` loop over `train_step` would, but many of them in each compiled call. The objective,
    the model, the optimizer and a data function are traced at each call, so a change in what they close over is seen.
    Nothing is compiled unless the traced program is new. The run that is passed in stays valid.

    Args:
        run: The train state to go on from.
        objective: A `Loss`, or a function `objective(model, params, state, batch) -> (loss, state, aux)`. With a
            further parameter `key`, it gets a fresh random key at each step.
        data: One batch (a tuple, dict or array); a `DataLoader`, list or other iterable of batches; or a function
            `data(key, step) -> batch`, which is compiled into the step. With a further parameter `run`, that
            function gets the run too.
        epochs: How many passes over the data to make. Give this or `steps`.
        steps: How many steps to make.
        seed: With `run.step`, decides the keys that a data function and an objective get.
        validation: Held-out data, in any form that `data` takes. It is evaluated in test mode, with
            `run.eval_params`. The objective's loss and scalar aux on it go into `history.validation`.
        metrics: Functions `f(prediction, target)` by name, to measure on the validation data.
        evaluate: A function `evaluate(run)` that returns a dict of numbers for `history.validation`. It is not
            compiled, so it may use NumPy. It works with or without `validation`.
        evaluate_every: The steps between evaluations, at which the callbacks run too. By default one epoch, or 100
            for one batch, a function or an iterator. There is always one at the end.
        patience: Stop after this many evaluations in a row without a new best value of `monitor`. The best run is
            then returned in place of the last, whichever argument ends the training.
        monitor: The entry of `history.validation` that `patience` follows. Lower is better. With a minus in front, as
            in `"-accuracy"`, higher is better.
        callbacks: Functions `callback(run, history)`. One that returns True stops the training. One that returns a
            `TrainState` replaces the run, apart from its `step`.
        checkpoint: A file to save the run and the history to: as the training goes, at its end, on Ctrl-C and on
            an error other than a divergence.
        checkpoint_every: The steps between saves. By default, about a minute's worth.
        resume: If the checkpoint exists, go on from it to the same end. Without this, that raises.
        mesh: A `jax.sharding.Mesh` to split each batch over.
        progress: Whether to show a bar. By default, on a terminal and in a notebook.

    Raises:
        DivergenceError: The loss, the updated params or the model's state are no longer finite. It holds the run from
            before that step. Any error that ends the training has `.run`, `.best`, `.history` and `.batches`.
        CheckpointError: The checkpoint exists without `resume`, does not fit the run, or cannot be written.

    Examples:
        >>> model = lux.Dense(1, 1)
        >>> run = lux.TrainState.create(model, *lux.setup(0, model), optax.sgd(0.1))
        >>> x = jnp.linspace(-1, 1, 32)[:, None]
        >>> run, history = lux.fit(run, lux.MSELoss(), lux.DataLoader((x, 3 * x), 8, shuffle=True), epochs=50)
        >>> round(float(run.params["weight"][0, 0]), 3), history.stop_reason
        (3.0, 'epochs')
    """
    check_run(run)
    forget_unused_iterators()
    _check_needs("validation", validation, metrics=metrics or None)
    if evaluate is None:
        monitored = None if monitor == "loss" else monitor
        _check_needs("validation", validation, instead="evaluate", patience=patience, monitor=monitored)
    _check_needs(
        "checkpoint", checkpoint, checkpoint_every=checkpoint_every, resume=check_flag("resume", resume) or None
    )
    objective, key, callbacks = as_objective(objective), as_key(seed), _check_callbacks(callbacks)
    placement = Placement.of(run, mesh)
    with placement.active():
        standing, history = Standing(ready_to_train(run, placement)), History(int(run.step))
        source = _source(data, key, standing.run, placement, epochs is not None, checkpoint is not None)
        held_out = None if validation is None else Validation(validation, objective, metrics, key, placement)
        evaluation = None
        if held_out is not None or evaluate is not None:
            evaluation = Evaluation(held_out, evaluate, monitor, has_patience=patience is not None)
        schedule = Schedule.of(
            source,
            history.first_step,
            evaluates=bool(evaluation or callbacks),
            epochs=epochs,
            steps=steps,
            evaluate_every=evaluate_every,
            patience=patience,
            checkpoint_every=checkpoint_every,
        )
        file = None
        if checkpoint is not None:
            file = Checkpoint(checkpoint, _settings(run, data, key, patience, monitor), placement)
        if file and (saved := file.open(standing.run, resume=resume)):
            standing, history = saved
            if patience is None:  # or a best run from earlier, never updated, would be returned
                standing = standing.without_best()
            schedule = schedule.resumed(history)
            try:
                _catch_up(source, schedule, history)
            except BaseException as error:
                attach(error, run=standing.run, best=standing.best, history=history, batches=[])
                raise
        history._may_repeat_steps = resume
        loop = Loop(objective, key, placement)
        trainer = Trainer(standing, history, loop, source, placement, schedule, evaluation, callbacks, file)
        with Progress(progress if placement.leads() else False, lambda: _total(schedule, source), history) as bar:
            trained = trainer.train(bar)
    return placement.hand_back(trained, run), history


def _check_needs(name: str, value: Any, *, instead: str | None = None, **dependants: Any) -> None:
    for dependant, given in dependants.items():
        if value is None and given is not None:
            needed = f"`{name}`" if instead is None else f"`{name}` or `{instead}`"
            raise ArgumentError(f"expects {needed} together with `{dependant}`, but got none. Pass {needed}.")


def _settings(run: TrainState, data: Any, key: jax.Array, patience: Any, monitor: str) -> dict[str, str]:
    settings = {"model": re.sub(r" at 0x\w+", "", repr(run.model)), "seed": str(jax.random.key_data(key))}
    settings["use of patience"] = str(patience is not None)
    settings["monitor"] = "loss" if patience is None else monitor
    return settings | ({"choice of batches": data._lux_settings()} if hasattr(data, "_lux_settings") else {})


def _source(
    data: Any, key: jax.Array, run: TrainState, placement: Placement, counts_epochs: bool, is_saved: bool
) -> Source:
    match kind_of(data, "data"):
        case Kind.ONE_BATCH:
            return FromBatch(data, placement)
        case Kind.LOADER:
            return loader_source(data, placement)
        case Kind.FUNCTION if is_streamed(data):
            return FromDraws(data, key, placement)
        case Kind.FUNCTION:
            return FromFunction(data, key, run, placement)
        case Kind.ITERABLE:
            return FromIterable(data, placement, counts_epochs=counts_epochs, is_saved=is_saved)


def _catch_up(source: Source, schedule: Schedule, history: History) -> None:
    """Bring the data to where the saved history ends."""
    if history.stop_reason != "callbacks":  # the other reasons are found again, if they still hold
        history.stop_reason = None
    if not schedule.is_passed(history):
        source.catch_up(history, schedule.given_step)
    if schedule.is_passed(history):
        raise CheckpointError(
            f"expects a checkpoint from before the end that `{schedule.limit}` sets, but it is at step "
            f"{history._last_step}. Ask for at least as much training, or pass a new path."
        )


def _total(schedule: Schedule, source: Source) -> int | None:
    """Return the number of steps for the progress bar to expect."""
    if schedule.steps != NEVER:
        return schedule.steps
    epoch = source.expected_epoch()
    return None if epoch is None else epoch * schedule.epochs


def _check_callbacks(callbacks: Any) -> list[Callback]:
    given = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    for callback in given:
        if not callable(callback):
            raise StructureError(
                f"expects `callbacks` to be functions of (run, history), but got {describe(callback)}. "
                "Pass a list of them."
            )
    return given

"""`fit`, the training loop. This file checks the arguments and puts the parts together.

The files of this package share these terms:

- A *run* is a `TrainState`.
- The *form* of a pytree is its structure with the shape and dtype of each leaf. Each form is traced separately.
- A *source* wraps the `data` argument on the host (sources.py, streams.py, iterables.py).
- A *chunk* is the data that a source gives for the steps between two checks of the results by the host.
- A *feed* is a pytree on the device from which a compiled loop picks one batch for each step (feeds.py).
- A *part* is a range of batches in one feed. A chunk consists of parts.
- A step is *healthy* if the loss, the params and the model's state stay finite.

trainer.py has the loop on the host, loop.py compiles and starts the loops on the device, and advance.py defines them.
"""

import re
from collections.abc import Iterable
from typing import Any

import jax

from luxpy.checkpoint.atomic import FilePath
from luxpy.core.checks.settings import as_key, check_flag
from luxpy.core.errors import ArgumentError, CheckpointError, StructureError, attach, naming
from luxpy.core.trees import describe
from luxpy.data.placement import Placement
from luxpy.training.callbacks import Callback
from luxpy.training.fit.batches import Kind, kind_of
from luxpy.training.fit.bookmarks import forget_unused_iterators
from luxpy.training.fit.checkpointing import Checkpoint, Standing, ready_to_train
from luxpy.training.fit.dispatch import Loop
from luxpy.training.fit.evaluation import Evaluate, Evaluation
from luxpy.training.fit.host_loop import Trainer
from luxpy.training.fit.iterables import FromIterable
from luxpy.training.fit.progress import Progress
from luxpy.training.fit.schedule import NEVER, Schedule
from luxpy.training.fit.sources import FromBatch, FromFunction, Source
from luxpy.training.fit.streams import FromDraws, is_streamed, loader_source
from luxpy.training.fit.validation import Metrics, Validation
from luxpy.training.history import History
from luxpy.training.objective import as_objective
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
    """Train a model, and return the new train state and the history of the training.

    Each step makes the update that `train_step` makes on the same batch with the same `seed`, up to rounding errors.
    `fit` is faster than a loop over `train_step`, because each compiled call makes many steps. It also stops with an
    error if the training diverges.

    Each call of `fit` traces the objective, the model, the optimizer and a data function again. So it uses the current
    values of the variables that they close over. It compiles only if the traced program is new.

    Args:
        run: The `TrainState` to start from. It is not changed, and its arrays stay valid.
        objective: A `Loss`, which needs batches `(x, target)`, or a function
            `objective(model, params, state, batch) -> (loss, state, aux)`. `aux` is a dict of further values to record.
            If the function has a fifth parameter named `key`, with no default, it gets a new random key at each step.
        data: One batch (a tuple, dict or array), which every step uses; a `DataLoader`; a list or another iterable of
            batches; or a function `data(key, step) -> batch`, which is compiled into the step. If the function has a
            third parameter named `run`, with no default, it also gets the current train state.
        epochs: The number of passes over the data. Pass either `epochs` or `steps`. A data function needs `steps`.
        steps: The number of steps to make in this call.
        seed: An integer or a JAX key. The keys for the objective and a data function depend only on `seed` and
            `run.step`. A `DataLoader` has its own seed.
        validation: Held-out data, of any kind that `data` takes. The model is evaluated on it in test mode, with
            `run.eval_params`. The loss and each scalar in the aux are stored in `history.validation`.
        metrics: A dict of functions `f(prediction, target)` to evaluate on the validation data, whose batches must
            then be `(x, target)`. The results are stored in `history.validation` under the same names.
        evaluate: A function `evaluate(run)` that returns a dict of numbers for `history.validation`. It is not
            compiled, so it may use NumPy. It works with or without `validation`.
        evaluate_every: The number of steps between evaluations. An evaluation runs the validation, then `evaluate`,
            then the callbacks. The default is one epoch, or 100 steps for one batch, a data function, or an iterator
            with `steps`. There is also an evaluation after the last step, but none before the first step.
        patience: Stop after this many evaluations in a row without a new best value of `monitor`. With `patience`,
            `fit` returns the train state of the best evaluation, even if another argument ends the training. That is
            the state from before the callbacks of that evaluation. If the monitored value was always NaN, `fit` returns
            the last train state. A callback that replaces the model or the optimizer discards the best state so far.
        monitor: The name of the entry in `history.validation` that `patience` follows. Lower is better. With a minus
            sign in front, as in `"-accuracy"`, higher is better.
        callbacks: A function `callback(run, history)`, or a list of such functions, to call at each evaluation. A
            callback can return None to continue, True to stop the training, or a `TrainState` to replace the current
            train state. It cannot change `run.step`.
        checkpoint: The path of a file for the train state and the history. `fit` saves it during the training, at the
            end, after Ctrl-C, and after any error other than a divergence.
        checkpoint_every: The number of steps between saves. By default `fit` saves about once a minute, or less often
            if saving would take more than 5% of the time.
        resume: Whether to continue from `checkpoint` if that file exists. `epochs` and `steps` still count from the
            `run` that you pass. If `resume` is False, an existing file is an error.
        mesh: A `jax.sharding.Mesh`. Each batch is split among its devices.
        progress: Whether to show a progress bar. By default the bar is shown in a terminal and in a notebook.

    Returns:
        A pair `(run, history)`: the last `TrainState`, or the best with `patience`, and the `History` of all steps.

    Raises:
        DivergenceError: The loss, the updated params or the model's state are not finite. The error's `.run` is the
            train state from before that step. Any error during the training, Ctrl-C included, has the attributes
            `.run`, `.best`, `.history` and `.batches`.
        CheckpointError: The checkpoint exists but `resume` is False, it does not match `run`, or it cannot be written.

    Examples:
        >>> model = lux.Dense(1, 1)
        >>> run = lux.TrainState.create(model, *lux.setup(0, model), optax.sgd(0.1))
        >>> x = np.linspace(-1, 1, 32)[:, None]
        >>> loader = lux.DataLoader((x, 3 * x), batch_size=8, shuffle=True)
        >>> run, history = lux.fit(run, lux.MSELoss(), loader, epochs=50)
        >>> round(run.params["weight"].item(), 3)
        3.0
        >>> history.loss.shape, history.stop_reason
        ((200,), 'epochs')
    """
    check_run(run)
    forget_unused_iterators()
    _check_needs("validation", validation, metrics=metrics or None)
    if evaluate is None:
        monitored = None if monitor == "loss" else monitor
        _check_needs("validation", validation, instead="evaluate", patience=patience, monitor=monitored)
    resumes = check_flag("resume", resume)
    _check_needs("checkpoint", checkpoint, checkpoint_every=checkpoint_every, resume=resumes or None)
    objective = as_objective(objective)
    key = as_key(seed)
    callbacks = _check_callbacks(callbacks)
    placement = Placement.of(run, mesh)

    with placement.active():
        standing = Standing(ready_to_train(run, placement))
        history = History(int(run.step))
        source = _source(
            data, key, standing.run, placement, counts_epochs=epochs is not None, is_saved=checkpoint is not None
        )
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
        saved = None
        if checkpoint is not None:
            file = Checkpoint(checkpoint, _settings(run, data, key, patience, monitor), placement)
            saved = file.open(standing.run, resume=resume)
        if saved is not None:
            standing, history = saved
            if patience is None:  # otherwise `fit` would return a saved best run that nothing updates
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
        shows_bar = progress if placement.leads() else False
        with Progress(shows_bar, lambda: _total(schedule, source), history) as bar:
            trained = trainer.train(bar)
    return placement.hand_back(trained, run), history


def _check_needs(name: str, value: Any, *, instead: str | None = None, **dependants: Any) -> None:
    """Raise if the argument `name` is None although an argument that depends on it was passed.

    `instead` names another argument that would serve as well. It is used only in the message.
    """
    if value is not None:
        return
    needed = f"`{name}`" if instead is None else f"`{name}` or `{instead}`"
    for dependant, given in dependants.items():
        if given is not None:
            raise ArgumentError(f"expects {needed} together with `{dependant}`, but got none. Pass {needed}.")


def _settings(run: TrainState, data: Any, key: jax.Array, patience: Any, monitor: str) -> dict[str, str]:
    """Describe the arguments that should stay the same when a training resumes.

    The names are stored in the checkpoint, and appear in the warning about a change.
    """
    settings = {
        "model": re.sub(r" at 0x\w+", "", repr(run.model)),  # a function's address differs between processes
        "seed": str(jax.random.key_data(key)),
        "use of patience": str(patience is not None),
        "monitor": "loss" if patience is None else monitor,
    }
    if hasattr(data, "_lux_settings"):
        settings["choice of batches"] = data._lux_settings()
    return settings


def _source(
    data: Any, key: jax.Array, run: TrainState, placement: Placement, counts_epochs: bool, is_saved: bool
) -> Source:
    """Return the source for this kind of `data` argument."""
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
    """Advance the data to the last step of a resumed history. Raise if that step is after the requested end."""
    if history.stop_reason != "callbacks":  # the trainer finds the other reasons again, if they still hold
        history.stop_reason = None
    if not schedule.is_passed(history):
        source.catch_up(history, schedule.given_step)
    if schedule.is_passed(history):
        raise CheckpointError(
            f"expects a checkpoint from before the end that `{schedule.limit}` sets, but it is at step "
            f"{history._last_step}. Pass a larger `{schedule.limit}`, or a new path for `checkpoint`."
        )


def _total(schedule: Schedule, source: Source) -> int | None:
    """Return the total number of steps for the progress bar, or None if it is unknown."""
    if schedule.steps != NEVER:
        return schedule.steps
    steps_per_epoch = source.expected_epoch()
    return None if steps_per_epoch is None else steps_per_epoch * schedule.epochs


def _check_callbacks(callbacks: Any) -> list[Callback]:
    """Return the `callbacks` argument as a list of functions."""
    if callbacks is None:
        return []
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in given:
        if not callable(callback):
            raise StructureError(
                f"expects `callbacks` to be functions of (run, history), but got {describe(callback)}. "
                "Pass a function `callback(run, history)`, or a list of such functions."
            )
    return given

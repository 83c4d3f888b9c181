"""From users' data to a run and its report. `groupdis train` calls the same `train`."""

import copy
import json
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

import groupdis
from groupdis import ops, recipes
from groupdis._boundary import boundary, is_path
from groupdis._files import PathLike, as_path
from groupdis._progress import say
from groupdis.data import ImageSet, as_image_set, load_images
from groupdis.data.folders import require_apart
from groupdis.data.groups import require_usable
from groupdis.methods import METHODS, method_of
from groupdis.models import Model
from groupdis.nn import Pretrained
from groupdis.training import Settings, Trainer, runs
from groupdis.training.trainer import claimed

# The options of `train`, by where they go.
_READING = "image_size channels fit bits background path_column group_column kinds circular"
_ARGUMENTS = "instance_dims group_dims latent beta encoder decoder"
_RECIPE = " ".join(
    ["batch_size members augment width", *(field.name for field in fields(Settings))]
)
_OWN = "model arguments flow train_encoder hold_out init"
_SWITCH = {"auto": None, "on": True, "off": False, None: None, True: True, False: False}


@boundary
def train(
    data: Any,
    groups: Any = None,
    factors: Mapping[str, Any] | None = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    report: bool = True,
    tensorboard: bool = False,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Train on anything that `load_images` takes, and return the model.

    With `out`, the run and its report are saved there. `resume` continues it, with the options that
    it had. They are the flags of `groupdis train`, and None leaves one to its default:

    - the method: `model`, `instance_dims`, `group_dims`, `latent`, `beta`, `flow`, `augment`,
      and any other `arguments` of its model
    - the networks: `width`, `encoder` (a module, or a timm model's name), `train_encoder`,
      `decoder`, and `init` (a run or a model to start from)
    - the data: `hold_out`, `image_size`, and the keywords of `load_images` from `channels` to
      `circular`
    - `batch_size`, `members` of each group in a batch, and any field of `Settings`
    """
    for name in options.keys() - f"{_READING} {_ARGUMENTS} {_RECIPE} {_OWN}".split():
        raise TypeError(f"train() got an unexpected keyword argument {name!r}")
    run = None if out is None else as_path(out)
    if run is None and (resume or tensorboard):
        raise ValueError(f"{'resume' if resume else 'tensorboard'} needs the run's folder, out")
    options = {name: value for name, value in options.items() if value is not None}
    if is_path(options.get("init")):
        options["init"] = str(as_path(options["init"]).absolute())
    with claimed(run, resume):
        options = (runs.remembered(run) if run and resume else {}) | options
        labels = {"groups": groups, "factors": factors}
        trainer, training, validation = _prepare(data, labels, options, run, resume, progress)
        trainer.notes["options"] = _memorable(options)
        if fit(trainer, run, resume, progress, tensorboard, validation) and run and report:
            with ops.backend(trainer.settings.backend):
                # Only the run knows which images an earlier training has seen.
                knowing = run if "init" in options else None
                found = groupdis.evaluate(
                    trainer.model, training, validation, progress, run=knowing
                )
                write_report(run, found, trainer.model, validation or training, progress=progress)
    return trainer.model


def fit(
    trainer: Trainer,
    run: Path | None,
    resume: bool,
    progress: bool = True,
    tensorboard: bool = False,
    validation: ImageSet | None = None,
) -> bool:
    """Train, with a word on what is chosen. Say whether this process should go on to report."""

    def tell(choices: dict[str, tuple[str, str]]) -> None:
        for name, (value, why) in choices.items() if progress else ():
            say(f"  {name}: {value} ({why})")

    if progress:
        say(f"{trainer.describe()}{f', into {run}' if run else ''}.")
    tell(before := dict(trainer.model.choices))
    start = time.perf_counter()
    with ExitStack() as stack:
        board = None
        if run and tensorboard:
            board = groupdis.evaluation.Board(run / "tensorboard", trainer, validation)
            stack.enter_context(board)
        trainer.fit(run, resume, progress, board)
    if progress:
        say(f"Reached step {trainer.steps_done:,} in {time.perf_counter() - start:.0f} s.")
    tell({name: new for name, new in trainer.model.choices.items() if new != before.get(name)})
    return trainer.ranks.leads


def write_report(folder: Path, found: Any, *shown: Any, progress: bool = True, **how: Any) -> None:
    """Print an evaluation, and pass it on to `evaluation.write_report`."""
    if progress:
        say(groupdis.evaluation.summary(found))
    page = groupdis.evaluation.write_report(folder, found, *shown, **how)
    if progress:
        say(f"The report is {page}")


def _picked(options: dict[str, Any], names: str) -> dict[str, Any]:
    return {name: options[name] for name in names.split() if name in options}


def _memorable(options: dict[str, Any]) -> dict[str, Any]:
    """A module, say, must be given again. The device belongs to the machine."""
    kept = {}
    for name, value in options.items():
        with suppress(TypeError):
            kept[name] = json.loads(json.dumps(value))
    return {name: kept[name] for name in kept if name not in ("device", "steps", "seed")}


def _switch(name: str, value: Any) -> bool | None:
    if not isinstance(value, str | bool | None) or value not in _SWITCH:
        raise ValueError(f"{name} must be auto, on or off, got {value!r}")
    return _SWITCH[value]


def _arguments(options: dict[str, Any]) -> dict[str, Any]:
    arguments = options.get("arguments", {}) | _picked(options, _ARGUMENTS)
    if (flow := _switch("flow", options.get("flow"))) is not None:
        arguments["fit_flow"] = flow
    if options.get("train_encoder") and "init" not in options:
        if not isinstance(arguments.get("encoder"), str):
            raise ValueError("train_encoder is for an encoder that is given by its name")
        arguments["encoder"] = Pretrained(arguments["encoder"], frozen=False)
    return arguments


def _method_of(model: Model) -> str:
    return method_of(type(model).__name__, model.arguments)


def _starting_model(options: dict[str, Any], run: Path | None, resume: bool) -> Model | None:
    """Return the model that `init` names. It decides the method and the networks."""
    if (init := options.get("init")) is None:
        return None
    given = _arguments(options)
    own = {r: given.pop(r) for r in ("encoder", "decoder") if isinstance(given.get(r), nn.Module)}
    if run and resume and runs.has_checkpoint(run):
        model = runs.rebuilt(run, **own)
    elif isinstance(init, Model):
        model, given = copy.deepcopy(init), given | own
    else:
        model = runs.load(init, **own)
    if "fit_flow" in given and "fit_flow" in model.arguments:
        model.arguments["fit_flow"] = given.pop("fit_flow")
    if options.get("train_encoder"):
        model.encoder.requires_grad_(True)
        if "timm" in (named := model.arguments["encoder"] or {}):
            named["frozen"] = False
    if isinstance(name := given.get("encoder"), str):
        given["encoder"] = (model.arguments["encoder"] or {}) | {"timm": name.removeprefix("timm/")}
    differing = [name for name, value in given.items() if model.arguments.get(name) != value]
    differing += ["width"] * ("width" in options)
    if (name := options.get("model")) in METHODS and name != _method_of(model):
        differing.append("model")
    if differing:
        raise ValueError(f"init keeps the model as it is, so its {differing[0]} cannot be changed")
    return model


def _prepare(
    data: Any,
    labels: dict[str, Any],
    options: dict[str, Any],
    run: Path | None,
    resume: bool,
    progress: bool,
) -> tuple[Trainer, ImageSet, ImageSet]:
    """Return a trainer, the images that it trains on, and those held out.

    All that can be refused is, before pixels are read.
    """
    start, hold_out = _starting_model(options, run, resume), options.get("hold_out", "auto")
    name = options.get("model") or (_method_of(start) if start else "aae")
    arguments, how = {} if start else _arguments(options), _picked(options, _RECIPE)
    how["augment"] = _switch("augment", how.get("augment"))

    def plan(images: ImageSet) -> recipes.Recipe:
        if name in METHODS and METHODS[name].batches == "groups":
            require_usable(images.require_groups(), images.origin)
        training = images.split(by=hold_out)[0]
        return recipes.plan(name, training, None, arguments, start=start, **how)

    reading = labels | _picked(options, _READING)
    reading["size"] = reading.pop("image_size", None)
    if isinstance(data, ImageSet):
        if given := [name for name, value in reading.items() if value is not None]:
            raise ValueError(f"an ImageSet is already prepared: give {given[0]} to load_images")
    else:
        like: Any = start
        if run and resume:
            preparation, columns = runs.how_read(run, runs.read_config(run))
            # Format 1 knew no splits, and its batches must stay the same.
            columns = replace(columns, splits=not (preparation and preparation.format_1))
            like = SimpleNamespace(preparation=preparation, columns=columns)
        elif run and is_path(data):
            require_apart(run, as_path(data))
        data = load_images(
            data,
            **reading,
            like=like,
            on_plan=lambda images: plan(images).require_room(),
            progress=progress,
        )
    recipe = plan(data if start is None else as_image_set(data, start))
    recipe.choices = {"hold out": data.hold_out(hold_out)} | recipe.choices
    trainer, (training, validation) = recipe.trainer(), data.split(by=hold_out)
    if progress:
        held = f"Read {data.describe()}. Held out: {validation.describe(briefly=True)}."
        say("\n".join([held, *data.details(), f"Network: {trainer.model.describe()}."]))
    return trainer, training, validation

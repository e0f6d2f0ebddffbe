"""`keeptune.ForgettingCallback`: the measuring and the report, inside a trainer of transformers or TRL."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import MODEL_FOR_MASKED_LM_MAPPING, TrainerCallback

from keeptune import processes, progress
from keeptune.errors import InputError, KeeptuneError, RunError, first_line
from keeptune.inputs.encode import tokenizer_digest
from keeptune.integrations.rows import IGNORED
from keeptune.integrations.starting_model import adapter_names, keyed_randomness, unwrapped, weights_digest
from keeptune.integrations.storage import (
    Notes,
    Saved,
    choose_folder,
    load_state,
    publish,
    reserve,
    save_state,
)
from keeptune.integrations.watch import Request, Watch
from keeptune.models.modes import inner_model
from keeptune.models.source import ModelSource
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import Result, StepLog
from keeptune.seeds import keyed_seed
from keeptune.setup.run import guarded
from keeptune.setup.settings import CheckSettings, Config, S, build
from keeptune.setup.sources import ProbeSources, PromptSource, open_probe_files, open_prompts
from keeptune.train.method import Method

_MODEL = "starting model"


class ForgettingCallback(TrainerCallback):
    """Measure what a trainer's run learns and forgets, and leave its training exactly as it is.

    The arguments are those of `keeptune.tune`. After `trainer.train()`, `result` is the outcome and
    `folder` the run folder: `out`, or else one inside the trainer's output_dir.
    """

    _command = "ForgettingCallback"

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        eval_learn: ProbeSources = None,
        eval_keep: ProbeSources = None,
        prompts: PromptSource = None,
        probe_tokens: int | None = None,
        budget: str | float | None = None,
        strict: bool | None = None,
        text: bool | None = None,
        tokenizer: Any = None,
        config: Config = None,
    ) -> None:
        arguments = {"probe_tokens": probe_tokens, "budget": budget, "strict": strict, "text": text}
        settings = self._settings(config, arguments)
        files = open_probe_files(eval_learn, eval_keep, settings)
        self._request = Request(settings, files, open_prompts(prompts, settings))
        self._out, self._tokenizer = out, tokenizer
        self._methods: list[Method] = []
        self._recorder: StepRecorder | None = None
        self._outcome: Result | KeeptuneError = RunError(
            "There is no result until trainer.train() has ended."
        )
        self.folder: Path | None = None

    @property
    def result(self) -> Result:
        if isinstance(self._outcome, KeeptuneError):
            raise self._outcome
        return self._outcome

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **given: Any) -> None:
        require_supported(args, model)
        self._model, self._seed, self._shared = model, args.seed, args.world_size > 1
        self._folder = choose_folder(self._out, args.output_dir)
        self._outcome = RunError("There is no result: trainer.train() has not run to its end.")
        if args.enable_jit_checkpoint:
            progress.warn(
                "Callbacks are not told of a just-in-time checkpoint, so keeptune cannot resume one."
            )
        stored = load_state(self._resumed_from(args, state)) if state.global_step else None
        with self._isolated("begin"), guarded():
            watch = self._watch = self._plan(args, state, stored, given)
            identity = self._identity(stored)
            if stored:
                stored.require_same_run(identity)
            self._prepare(stored, given["train_dataloader"])
            self._manifest = self._paths(args).out_of(watch.manifest(self._command, identity, self._methods))
            reserve(self._folder, self._manifest)
            self.folder = self._folder.path
            if stored:
                self._notes = stored.notes
                stored.restore([*self._methods, watch.curve])
            else:
                before = watch.measurement.read(self._starting_model(), watch.objective, "the starting model")
                tokens = watch.probe_tokens
                self._notes = Notes(identity=identity, probe_tokens=tokens, deep=True, before=before, log=[])

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._recorder:
            self._recorder.stop_listening()  # a step that failed is still listening
        self._recorder = StepRecorder(self._model, self._watch.rows.paired)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        assert self._recorder
        self._recorder.stop_listening()
        self._recorder.lr = float(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._recorder
        with self._isolated("observe", state.global_step), torch.no_grad():
            self._notes.log.append(log := self._recorder.log(state.global_step))
            stops = [method.observe(self._model, log) for method in (*self._methods, self._watch.curve)]
            control.should_training_stop |= any(processes.pooled(stops))

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, Any], **_: Any) -> None:
        if self._recorder and "loss" in logs:
            self._notes.log = with_logged_loss(self._notes.log, float(logs["loss"]))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            methods = [*self._methods, self._watch.curve]
            save_state(_checkpoint(args, state), self._notes, methods, self._starting_adapter())

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recorder = None
        missing = "keeptune could not finish its work on it"
        try:
            with self._isolated("end"), guarded():
                self._follow_best_checkpoint(args, state)
                self._end_stage()
                missing = "there is no report"
                self._outcome = self._report(args)
        except Exception as error:
            # Raised here, it would end the user's script before that has saved the trained model.
            if isinstance(error, KeeptuneError):
                self._outcome = error
            else:
                self._outcome = RunError(f"{type(error).__name__}: {first_line(error)}.")
                self._outcome.__cause__ = error
            progress.fail(f"The model is trained, but {missing}. {self._outcome}")

    def _follow_best_checkpoint(self, args: Any, state: Any) -> None:
        best = state.best_model_checkpoint
        if args.load_best_model_at_end and best and state.best_global_step != state.global_step:
            # The trainer has gone back to those weights, so the methods and the log go back with it.
            stored = load_state(Path(best))
            stored.restore([*self._methods, self._watch.curve])
            self._notes = stored.notes
            self._watch.warnings.add(
                f"The trainer went back to its best checkpoint, at step {state.best_global_step} of "
                f"{state.global_step}. The figures are of that model."
            )

    @contextmanager
    def _isolated(self, *purpose: int | str) -> Iterator[None]:
        """Around all that keeptune does, so that the trainer draws the numbers that it would have."""
        with (
            processes.together() if self._shared else processes.alone(),
            keyed_randomness(keyed_seed(self._seed, *purpose)),
            unwrapped(self._model),
        ):
            yield

    def _plan(self, args: Any, state: Any, stored: Saved | None, given: dict[str, Any]) -> Watch:
        settings, loader = self._request.settings, given["train_dataloader"]
        collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)
        found = self._tokenizer, given["processing_class"], getattr(collator, "tokenizer", None)
        tokenizer = next((getattr(one, "tokenizer", one) for one in found if one is not None), None)
        source = ModelSource(self._model, settings.trust_remote_code, tokenizer)
        # The default grows with the steps, which a resumed run may have more of.
        tokens = (
            stored.notes.probe_tokens if stored and settings.probe_tokens is None else settings.probe_tokens
        )
        deep = stored.notes.deep if stored else True
        return Watch(self._request, source, args, state.max_steps, loader, self._eval_loaders(), tokens, deep)

    def _identity(self, stored: Saved | None) -> dict[str, str]:
        start, tokenizer = self._starting_model(), self._watch.source.tokenizer
        if stored and start is self._model:  # which by now has the checkpoint's weights
            digest = stored.notes.identity[_MODEL]
        else:
            digest = weights_digest(start, adapter_names(self._model), tokenizer.vocab_size)
        methods = [(method.name, method.settings.model_dump_json()) for method in self._methods]
        return {
            _MODEL: digest,
            "tokenizer": tokenizer_digest(tokenizer),
            "probes": self._watch.digest(),
            "methods": repr(methods),
        }

    def _paths(self, args: Any) -> Paths:
        names = [self._watch.source.location, str(Path(args.output_dir).absolute())]
        names += [file.reader.name for file in self._request.files]
        return Paths([*names, *named_in(self._request.settings.model_dump())])

    def _report(self, args: Any) -> Result:
        run_data = self._watch.run_data(self._notes.before, self._notes.log, self._methods)
        run_data = run_data.model_copy(update={"result": self._paths(args).out_of(run_data.result)})
        self.folder = publish(self._folder, self._manifest, run_data, self._request.settings.text).path
        return run_data.result

    # `protect` overrides these, since it has the trainer and a callback does not.

    def _settings(self, config: Config, arguments: dict[str, Any]) -> CheckSettings:
        return build_settings(CheckSettings, config, arguments)

    def _resumed_from(self, args: Any, state: Any) -> Path:
        return _checkpoint(args, state)

    def _eval_loaders(self) -> dict[str, Any]:
        return {}

    def _starting_model(self) -> Any:
        return self._model

    def _starting_adapter(self) -> dict[str, Tensor]:
        return {}

    def _prepare(self, stored: Saved | None, loader: Any) -> None:
        """Measuring alone has no method to prepare."""

    def _end_stage(self) -> None:
        """Nor any to finish."""


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"checkpoint-{state.global_step}"


def build_settings(kind: type[S], config: Config, arguments: Mapping[str, Any]) -> S:
    settings = build(kind, config, arguments)
    if "device" in settings.model_fields_set:
        raise InputError("The trainer chooses the device. Remove device from the config.")
    return settings


def require_supported(args: Any, model: Any) -> None:
    """What measuring needs: a whole causal language model, on one device in each process."""
    elsewhere = "Train without keeptune, and measure the saved model with `keeptune check`."
    if args.deepspeed or args.fsdp:
        raise InputError(f"keeptune cannot run inside a trainer that uses DeepSpeed or FSDP. {elsewhere}")
    kind = getattr(args.distributed_state, "distributed_type", "NO")
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") or args.parallelism_config:
        raise InputError(f"Of the ways to train in several processes, keeptune takes only DDP. {elsewhere}")
    if args.n_gpu > 1 or len({weight.device for weight in model.parameters()}) > 1:
        raise InputError(
            "keeptune needs the whole model on one device. Start a process for each GPU with torchrun, or "
            "show the trainer a single one, as with CUDA_VISIBLE_DEVICES=0. Offload nothing."
        )
    inner = inner_model(model)
    if not _is_causal(inner):
        raise InputError(
            f"The trainer's model is a {type(inner).__name__}, not a causal language model. "
            "Give it one from AutoModelForCausalLM."
        )
    if inner is not model and model.active_peft_config.is_prompt_learning:
        raise InputError(
            "An untrained prompt already changes every output, so the trainer's model is not the one "
            f"whose forgetting matters. Use LoRA instead. Or else: {elsewhere}"
        )


def _is_causal(model: Any) -> bool:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return False
    config = model.config
    # BERT has a class that generates, and sees the token to predict unless it is made a decoder.
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return not (encoder or config.is_encoder_decoder)


class StepRecorder:
    """Logs one step from its forward passes. A trainer tells callbacks only a mean loss, now and then."""

    def __init__(self, model: nn.Module, paired: bool) -> None:
        self.lr, self._paired = 0.0, paired
        self.extra: dict[str, float] = {}
        self.trainer_loss: float | None = None  # the loss that was differentiated, where it is known
        self._summed_loss = 0.0
        self._labelled = self._unlabelled = 0
        self._started = time.monotonic()
        self._hook: RemovableHandle = model.register_forward_hook(self._count, with_kwargs=True)

    def stop_listening(self) -> None:
        self._hook.remove()

    def log(self, step: int) -> StepLog:
        """Over all processes. The loss is NaN where the model's own is not the trainer's, or it has none."""
        own = self._summed_loss, self._labelled, self._unlabelled
        summed, labelled, unlabelled = map(sum, zip(*processes.gathered(own), strict=True))
        mean = summed / labelled if labelled and not self._paired else math.nan
        return StepLog(
            step=step,
            lr=self.lr,
            loss=mean if self.trainer_loss is None else fmean(processes.gathered(self.trainer_loss)),
            extra=self.extra,
            tokens=labelled or unlabelled,
            seconds=max(processes.gathered(time.monotonic() - self._started)),
        )

    def _count(self, _: nn.Module, __: object, inputs: dict[str, Any], output: Any) -> None:
        if not torch.is_grad_enabled():  # DPO's reference can be the model itself, without its adapter
            return
        loss = getattr(output, "loss", None)
        if inputs.get("labels") is None or loss is None:
            if (ids := inputs.get("input_ids")) is not None:
                mask = inputs.get("attention_mask")
                self._unlabelled += int(mask.sum()) if mask is not None and mask.ndim == 2 else ids.numel()
        elif tokens := int((inputs["labels"][..., 1:] != IGNORED).sum()):
            denominator = inputs.get("num_items_in_batch")
            self._summed_loss += loss.item() * (tokens if denominator is None else int(denominator))
            self._labelled += tokens


def with_logged_loss(log: list[StepLog], loss: float) -> list[StepLog]:
    """Give the trainer's logged mean to the steps since its last one whose own loss is unknown."""
    known = len(log)
    while known and math.isnan(log[known - 1].loss):
        known -= 1
    return log[:known] + [entry.model_copy(update={"loss": loss}) for entry in log[known:]]

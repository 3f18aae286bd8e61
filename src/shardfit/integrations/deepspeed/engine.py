"""What a DeepSpeed config changes in one Accelerator: its optimizer is stepped by `backward()`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper, DummyOptim, DummyScheduler
from torch import optim
from torch.optim.lr_scheduler import LRScheduler

from shardfit.fsdp import local_shards
from shardfit.integrations.deepspeed import optimizer as parts
from shardfit.spec.errors import ShardfitError, UsageError
from shardfit.spec.notices import announce
from shardfit.spec.training import DeepSpeed, LossScale
from shardfit.train.clipping import clip_by_norm
from shardfit.train.master_weights import MasterWeights
from shardfit.train.optimizers import unwrapped, weights_of


class DeepSpeedRun:
    def __init__(self) -> None:
        self.stepper: Stepper | None = None
        self.under_trainer = False  # which fills the config, builds its parts and counts accumulation steps itself
        self._built: dict[Any, Any] = {}  # by their stand-ins

    def start(self, accelerator: Accelerator, given: Sequence[Any]) -> list[Any]:
        """The arguments of `prepare()`, with the config's optimizer and schedule in place of their stand-ins."""
        if self.under_trainer:
            return list(given)
        plugin = accelerator.deepspeed_plugin
        parts.fill_autos(accelerator, given)
        spec = parts.spec_of(plugin)
        parts.require_one_of_each(spec, given)
        accelerator.deepspeed_config = plugin.deepspeed_config
        if spec.accumulation_steps and spec.accumulation_steps != accelerator.gradient_accumulation_steps:
            announce(
                f"note: gradient_accumulation_steps is the DeepSpeed config's {spec.accumulation_steps}, "
                f"not {accelerator.gradient_accumulation_steps}, as under Accelerate"
            )
            accelerator.gradient_accumulation_steps = spec.accumulation_steps

        def real(part: Any) -> Any:
            if not isinstance(part, DummyOptim | DummyScheduler):
                return part
            if part not in self._built and isinstance(part, DummyOptim):
                self._built[part] = parts.build_optimizer(spec, part.params)
            elif part not in self._built:
                optimizer, make = unwrapped(real(part.optimizer)), part.lr_scheduler_callable
                self._built[part] = make(optimizer) if make else parts.build_scheduler(spec, optimizer)
            return self._built[part]

        return list(map(real, given))

    def take_optimizer(
        self, plugin: DeepSpeedPlugin, optimizer: optim.Optimizer, masters: MasterWeights | None
    ) -> DeepSpeedOptimizerWrapper:
        """The wrapper whose `step()` and `zero_grad()` do nothing. A new optimizer for the same weights takes over."""
        if self.stepper is None or self.stepper.optimizer is not optimizer:
            if self.stepper and not self.stepper.steps_any(weights_of(optimizer)):
                raise UsageError(
                    "under a DeepSpeed config, backward() steps one optimizer, and the script prepares a second. "
                    "Give each model an Accelerator of its own, or drop the config and use --layout zero3."
                )
            self.stepper = Stepper(parts.spec_of(plugin), optimizer, masters)
            announce(f"backward() {self.stepper}, as under DeepSpeed")
        return DeepSpeedOptimizerWrapper(optimizer)

    def take_scheduler(
        self, scheduler: LRScheduler, optimizers: list[optim.Optimizer]
    ) -> DeepSpeedSchedulerWrapper | None:
        """The wrapper whose `step()` does nothing, or None for a schedule that the script steps."""
        if (
            not self.stepper
            or scheduler not in self._built.values()
            or scheduler.optimizer is not self.stepper.optimizer
        ):
            return None
        self.stepper.scheduler = scheduler
        return DeepSpeedSchedulerWrapper(scheduler, optimizers)

    def forget(self) -> None:
        self.stepper, self._built = None, {}


# DeepSpeed's own, as of its version 0.20.
_DEFAULTS = LossScale(0, 16, 1000, 2, False, 1)
_DEFAULT_CLIPPING = 1.0


class Stepper:
    def __init__(self, spec: DeepSpeed, optimizer: optim.Optimizer, masters: MasterWeights | None) -> None:
        self.optimizer, self._masters = optimizer, masters
        self.scheduler: LRScheduler | None = None
        self.norm: float | None = None  # of the last step's gradients, before clipping
        self._clipping = _DEFAULT_CLIPPING if spec.gradient_clipping is None else spec.gradient_clipping
        self._skips_overflow = spec.precision in ("bf16", "fp16") or spec.autocast == "fp16"
        self._scaler = _Scaler(spec.loss_scale, optimizer) if "fp16" in (spec.precision, spec.autocast) else None
        vars(optimizer)["overflow"] = False  # which Accelerate reports as a skipped step

    def __str__(self) -> str:
        return f"{f'clips to {self._clipping:g} (gradient_clipping), ' if self._clipping else ''}steps and zeroes"

    def steps_any(self, weights: list[torch.Tensor]) -> bool:
        own = set(map(id, weights_of(self.optimizer)))
        return any(id(weight) in own for weight in weights)

    def backward(self, loss: torch.Tensor, step: bool, **options: Any) -> None:
        scale = self._scaler.scale if self._scaler else 1
        (loss if scale == 1 else loss.float() * scale).backward(**options)
        if step:
            self._step(scale)

    def _step(self, scale: float) -> None:
        if self._masters and self._masters.can_scale(self.optimizer):
            self._step_in_one_pass(self._masters, scale)
        else:
            self._step_on_gradients(scale)
        self.optimizer.zero_grad()
        overflow = vars(self.optimizer)["overflow"]
        if self._scaler:
            self._scaler.update(overflow)
        if self.scheduler and not overflow:
            self.scheduler.step()

    def _step_in_one_pass(self, masters: MasterWeights, scale: float) -> None:
        norm = masters.gradient_norm(self.optimizer) / scale
        if self._accepts(norm):  # with the coefficient of torch's clipping
            masters.step_scaled(
                self.optimizer, (min(self._clipping / (norm + 1e-6), 1) if self._clipping else 1) / scale
            )

    def _step_on_gradients(self, scale: float) -> None:
        optimizer = self.optimizer
        with self._masters.standing_in(optimizer) if self._masters else contextlib.nullcontext():
            gradients = [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]
            for gradient in gradients if scale != 1 else ():
                local_shards.held(gradient).div_(scale)
            if self._accepts(clip_by_norm(gradients, self._clipping or math.inf, 2).item() if gradients else 0.0):
                optimizer.step()

    def _accepts(self, norm: float) -> bool:
        """Every rank has the same norm, so an overflow on one skips the step on all."""
        overflow = self._skips_overflow and not math.isfinite(norm)
        self.norm, vars(self.optimizer)["overflow"] = norm, overflow
        return not overflow


class _Scaler:
    """Its state lies in the optimizer's first group, and so is saved and loaded with the optimizer."""

    def __init__(self, given: LossScale, optimizer: optim.Optimizer) -> None:
        self._settings = {name: getattr(_DEFAULTS, name) if v is None else v for name, v in vars(given).items()}
        self._optimizer = optimizer

    @property
    def _state(self) -> dict[str, float]:
        settings = self._settings
        first = {"scale": 2.0 ** settings["initial_scale_power"], "patience": settings["hysteresis"], "calm_steps": 0}
        state: dict[str, float] = self._optimizer.param_groups[0].setdefault("loss_scale", first)
        return state

    @property
    def scale(self) -> float:
        return self._settings["loss_scale"] or self._state["scale"]

    def update(self, overflow: bool) -> None:
        settings, state = self._settings, dict(self._state)
        if settings["loss_scale"]:
            return
        if not overflow:
            grows = state["calm_steps"] and state["calm_steps"] % settings["loss_scale_window"] == 0
            state["scale"] *= 2 if grows else 1
            if grows or settings["consecutive_hysteresis"]:
                state["patience"] = settings["hysteresis"]
        elif state["patience"] > 1:
            state["patience"] -= 1
        elif state["scale"] > settings["min_loss_scale"]:
            state["scale"] = max(state["scale"] / 2, settings["min_loss_scale"])
        else:
            raise ShardfitError(
                f"fp16 gradients overflow even at the least loss scale, {state['scale']:g}. "
                "Use bf16, or look for a loss that is not finite."
            )
        self._optimizer.param_groups[0]["loss_scale"] = {
            **state,
            "calm_steps": 0 if overflow else state["calm_steps"] + 1,
        }

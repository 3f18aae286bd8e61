"""A job to be planned."""

from dataclasses import dataclass, field

from shardfit.spec.training import Training

TASKS = ("train", "generate", "dpo")
QUANTIZATIONS = ("nf4", "fp4", "int8")


@dataclass(frozen=True)
class Work:
    """What the script does. All of it bears on the result, so none is chosen for the user."""

    models: tuple[str, ...]
    task: str = "train"
    dtype: str | None = None  # None is the checkpoint's
    batch_size: int = 1  # per rank
    seq_len: int = 2048
    new_tokens: int = 128
    optimizer: str = "adamw"
    accumulates: bool = False
    attention: str | None = None  # None is the model's default
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    lora_dropout: float = 0.0
    loss_only: bool = False
    frozen: tuple[int, ...] = ()  # places in `models`
    training: Training = field(default_factory=Training)
    named: tuple[str, ...] = ()  # the techniques whose flags the user has given
    leaves_weights_unused: bool = False  # so that under DDP the script must set `find_unused_parameters`
    quantize: str | None = None  # how bitsandbytes quantizes the models as they are loaded
    double_quant: bool = False
    revision: str | None = None  # of the models on the hub

    @property
    def tokens(self) -> int:
        """Of a sequence at its longest."""
        return self.seq_len + self.new_tokens * (self.task == "generate")

    @property
    def rows(self) -> int:
        """Of a rank's batch. A sample of DPO has a chosen and a rejected one."""
        return self.batch_size * (2 if self.task == "dpo" else 1)

    @property
    def trains(self) -> bool:
        return self.task != "generate" and len(self.frozen) < len(self.models)

    @property
    def held_models(self) -> list[tuple[int, bool]]:
        """Each model in memory, as its place in `models` and whether it is trained."""
        held = [(number, self.trains and number not in self.frozen) for number in range(len(self.models))]
        copies_reference = self.task == "dpo" and len(held) == 1 and not self.lora_rank
        return [*held, (0, False)] if copies_reference else held

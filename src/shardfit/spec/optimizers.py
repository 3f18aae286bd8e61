"""The optimizers that a job can be planned with."""

from collections.abc import Mapping
from typing import NamedTuple


class OptimizerSpec(NamedTuple):
    path: str  # of its class
    settings: Mapping[str, float] = {}
    moments: int = 2  # tensors of state for each weight. Only for the estimate of Accelerate's needs

    @property
    def library(self) -> str:
        return self.path.partition(".")[0]


def _of_bitsandbytes(name: str, class_name: str, moments: int) -> dict[str, OptimizerSpec]:
    """Built as Trainer builds them."""
    return {
        f"{paged}{name}-{bits}bit": OptimizerSpec(
            f"bitsandbytes.optim.{class_name}", {"optim_bits": bits, **({"is_paged": True} if paged else {})}, moments
        )
        for paged in (("",) if name == "rmsprop" else ("", "paged-"))
        for bits in (8, 32)
    }


MUON = "muon"  # it takes the matrices of the hidden layers, and AdamW the other weights
OPTIMIZERS = {
    "adamw": OptimizerSpec("torch.optim.AdamW"),
    "adamw-fused": OptimizerSpec("torch.optim.AdamW", {"fused": True}),
    "adam": OptimizerSpec("torch.optim.Adam"),
    "sgd": OptimizerSpec("torch.optim.SGD", moments=0),
    "sgd-momentum": OptimizerSpec("torch.optim.SGD", {"momentum": 0.9}, moments=1),
    "adafactor": OptimizerSpec("torch.optim.Adafactor", moments=0),
    "adagrad": OptimizerSpec("torch.optim.Adagrad", moments=1),
    "rmsprop": OptimizerSpec("torch.optim.RMSprop", moments=1),
    MUON: OptimizerSpec("torch.optim.Muon", moments=1),
    **_of_bitsandbytes("adamw", "AdamW", 2),
    **_of_bitsandbytes("lion", "Lion", 1),
    **_of_bitsandbytes("ademamix", "AdEMAMix", 3),
    **_of_bitsandbytes("rmsprop", "RMSprop", 1),
}
# The values of `TrainingArguments.optim` that are not our names with `_` for `-`.
TRAINER_NAMES = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw-fused",
    "adamw_bnb_8bit": "adamw-8bit",
    "ademamix": "ademamix-32bit",
    "rmsprop_bnb": "rmsprop-32bit",
    "rmsprop_bnb_8bit": "rmsprop-8bit",
    "rmsprop_bnb_32bit": "rmsprop-32bit",
}

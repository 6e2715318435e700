"""The options of fine-tuning. Few have a variable, as one that was set for serving a model must
not change how it is trained."""

from typing import Literal, Self

from pydantic import model_validator

from paceline.options.base import (
    MAX_THREADS,
    Names,
    Options,
    UserPath,
    flag_only,
    force_option,
    option,
)

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Recipe(Options):
    """What decides which adapter comes out. A run can be resumed only with the same."""

    rank: int = flag_only(16, "The rank of the adapter.", "--lora-rank", ge=1, le=1024)
    alpha: float = flag_only(32, "The adapter is scaled by alpha / rank.", "--lora-alpha", gt=0)
    target_modules: Names = flag_only(
        PROJECTIONS, "The matrices to adapt, by their names in transformers or in GGUF."
    )

    epochs: int = flag_only(2, "Passes over the data.", "-epochs", ge=1, le=100_000)
    batch_size: int = flag_only(8, "Examples in a step.", "-b", ge=1)
    ctx_size: int = flag_only(
        1024, "The most tokens in an example, up to the model's own limit.", "-c", ge=2
    )
    val_split: float = flag_only(
        0.05,
        "The share of the data to hold out, if there is no eval_data.",
        "-val-split",
        ge=0,
        lt=1,
    )
    seed: int = flag_only(0, "For the start, the split and the order.", "-s", ge=0, lt=2**63)

    optimizer: Literal["adamw", "sgd"] = flag_only("adamw", "How a step is taken.", "-opt")
    learning_rate: float = flag_only(2e-4, "The rate after warm-up.", "-lr --lr", gt=0, le=1000)
    learning_rate_min: float = flag_only(
        -1, "The rate at which the decay ends; -1 is none, so 0.", "-lr-min --lr-min"
    )
    schedule: Literal["cosine", "linear", "constant"] = flag_only(
        "cosine", "How the rate decays.", "--lr-scheduler"
    )
    decay_epochs: float = flag_only(
        -1,
        "Epochs until the decay ends; -1 is all of them.",
        "-decay-epochs --learning-rate-decay-epochs",
        le=100_000,
    )
    warmup_ratio: float = flag_only(
        0.05, "The share of the steps in which the rate rises.", ge=0, lt=1
    )
    weight_decay: float = flag_only(
        0, "The share of each weight that a step takes off, times the rate.", "-wd", ge=0, le=1000
    )
    max_grad_norm: float = flag_only(1, "Clip gradients to this norm; 0 is never.", ge=0)

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if not self.target_modules:
            raise ValueError("target_modules should name at least one matrix")
        if self.learning_rate_min > self.learning_rate:
            raise ValueError("learning_rate_min should not exceed learning_rate")
        return self


class TrainingOptions(Recipe):
    eval_data: UserPath | None = flag_only(None, "A file of examples to evaluate on.")
    truncate: bool = flag_only(False, "Cut conversations that are longer than ctx_size.")
    chat_template: str | None = option(None, "Jinja source or a name, to replace the model's.")
    chat_template_file: UserPath | None = option(None, "A file with that source.")

    force: bool = force_option()
    checkpoint_dir: UserPath | None = flag_only(
        None, "The folder for checkpoints; OUTPUT.checkpoint if unset."
    )
    checkpoint_steps: int = flag_only(100, "Steps between checkpoints; 0 is only at a pause.", ge=0)

    device: str = flag_only(
        "auto", "A device as torch names it; auto is cuda if there is one, or else cpu.", "-dev"
    )
    dtype: Literal["auto", "float32", "bfloat16"] = flag_only(
        "auto", "The type of the frozen weights; auto is bfloat16 on a GPU that has it."
    )
    gradient_checkpointing: bool = flag_only(False, "Compute layers twice, to save memory.")
    threads: int = option(
        -1, "Threads; -1 is one for each physical core.", "-t", ge=-1, le=MAX_THREADS
    )
    hf_token: str | None = flag_only(
        None, "A Hugging Face token; HF_TOKEN if unset.", "-hft", repr=False
    )
    offline: bool = option(False, "Use only what has been downloaded.")

    @model_validator(mode="after")
    def _one_source_of_evaluation(self) -> Self:
        if self.eval_data and self.val_split and "val_split" in self.model_fields_set:
            raise ValueError("eval_data cannot be combined with val_split")
        return self

"""The keys and defaults of `task: dpo`."""

from everyrank.tasks.language.settings import LanguageModel, PostTraining
from everyrank.tasks.settings import Footprint
from everyrank.utils.errors import StudyError
from everyrank.utils.settings import Count, Positive


class DpoModel(LanguageModel):
    """`model` for `dpo`."""

    beta: Positive = 0.1
    """The higher it is, the closer the model stays to the one that the run started from."""
    max_seq_len: Count = 1024
    """The most tokens in a prompt with one of its answers."""
    truncate: bool = False
    """Cut answers to fit. A prompt that leaves no room keeps its end, in half of the tokens."""


class Dpo(PostTraining):
    implementation = "everyrank.tasks.dpo.task:DpoTask"
    panels = "everyrank.tasks.language.panels:panels"
    trials = "everyrank.tasks.language.trials:dpo"
    memory_keys = ("model.lora: true", "lower model.max_seq_len")
    dataset_kind = "preferences"

    model: DpoModel = DpoModel()

    def check(self) -> None:
        super().check()
        if not (self.model.name or self.init_from):
            raise StudyError("dpo needs a model. Add init_from with a tuned run, or model.name")

    def footprint(self) -> Footprint:
        return self.footprint_of(tokens=2 * self.micro_batch * self.model.max_seq_len)

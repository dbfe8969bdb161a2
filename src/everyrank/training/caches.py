"""Tells the buffers that are caches from those that hold state, which all ranks have to share."""

import torch

from everyrank.exact.modules import known_caches, saved_buffers
from everyrank.exact.seeding import seed_everything
from everyrank.parallel.strategy import Strategy
from everyrank.tasks.objective import Objective
from everyrank.training.batches import Timetable, prepare, to_device


def cache_buffers(strategy: Strategy, timetable: Timetable) -> set[str]:
    """Return the buffers to leave alone; none is persistent. Every rank has to call this."""
    model, saved = strategy.model, saved_buffers(strategy.model)
    caches = known_caches(model)
    unsure = {name for name, _ in model.named_buffers()} - saved.keys() - caches
    if unsure and not strategy.objective.task.generates:
        caches |= strategy.ranks.on_leader(
            lambda: _filled_once(strategy.plain_objective(), timetable, unsure)
        )
    return caches


@torch.no_grad()
def _filled_once(spare: Objective, timetable: Timetable, names: set[str]) -> set[str]:
    """Undo what a pass has written. State is then written again; a cache behind a flag is not."""
    start = {f"model.{name}": spare.model.get_buffer(name).clone() for name in names}
    written = []
    for _ in range(2):
        batch = prepare(spare.task, timetable.split, timetable.step(1), slot=0)[1]
        seed_everything(spare.task.settings.seed, "caches")
        spare(to_device(batch, next(spare.parameters()).device))
        now = dict(spare.named_buffers())
        written.append({n for n in start if n not in now or not torch.equal(now[n], start[n])})
        spare.set_buffers(start)
    return {name.removeprefix("model.") for name in written[0] - written[1]}

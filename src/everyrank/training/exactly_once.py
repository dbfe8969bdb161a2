"""`exactly_once`: compares what the ranks trained on with the index, epoch by epoch."""

from everyrank.exact.ledger import Ledger
from everyrank.shards.rows import WholeSamples, first_spans
from everyrank.storage import Record
from everyrank.training.batches import Step, Timetable
from everyrank.verdicts import verdict


def close_epoch(ledger: Ledger, timetable: Timetable, last: Step) -> Record:
    """A run that ends within an epoch is compared with its plan. Every rank has to call this."""
    if last.ends_epoch:
        samples = timetable.samples
        lengths = timetable.task.sample_lengths(timetable.split, samples)
        expected = first_spans(WholeSamples(samples, lengths), len(samples))
    else:
        expected = first_spans(last.rows, last.micro_batches[-1].stop)
    return {"epoch": last.epoch, "complete": last.ends_epoch} | ledger.close_epoch(expected)


def exactly_once(epochs: list[Record], unit: str) -> Record:
    def total(key: str) -> int:
        return sum(epoch[key] for epoch in epochs)

    faults = total("missing") + total("repeated")
    detail = (
        f"{total('used'):,} of {total('expected'):,} {unit} used up to epoch "
        f"{epochs[-1]['epoch']}; {total('missing'):,} missing, {total('repeated'):,} repeated"
    )
    if not faults and (faults := total("misplaced")):
        detail += ", but some were used in place of others"
    return verdict("exactly_once", faults, 0, detail)

"""Before training: finds the chats and prompts that cannot be trained on as they are."""

from everyrank.core.order import first_of_permutation
from everyrank.data.shards.manifest import DATASET
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.base import Rejected
from everyrank.data.sources.causes import abridged, by_cause
from everyrank.tasks.language.chats import name_of
from everyrank.tasks.language.packing import NO_TARGET
from everyrank.tasks.lm.documents import DocumentTokenizer
from everyrank.tasks.lm.encoding import Encoder
from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import BadFile, DataError, bullets
from everyrank.utils.findings.training import SPECIAL_STRINGS
from everyrank.utils.storage import read_record

_DOCUMENTS_SEARCHED = 300


def skips_bad_samples(split: ShardDataset) -> bool:
    """Only a task knows the chat template, so it has to honour the dataset's `on_bad_file`."""
    if not isinstance(split, ShardDataset) or not (path := split.folder.parent / DATASET).exists():
        return False
    return bool(read_record(path, "dataset")["settings"]["on_bad_file"] == "skip")


def too_long(settings: Experiment, width: int, found: str) -> DataError:
    return DataError(
        f"{settings.dataset_label}: {found}, and a row has {width:,}. Raise model.max_seq_len, "
        "or set model.truncate: true to cut off their ends."
    )


def review_whole_samples(
    encoder: Encoder, settings: Experiment, width: int, name: str, split: ShardDataset
) -> list[str]:
    """Raise an error, or return what was left out or cut."""
    refused, long, unscored, longest, warnings = [], [], [], 0, []
    unanswered = []
    for sample in split:
        try:
            encoded = encoder.encode_or_refuse(sample)
        except BadFile as error:
            refused.append(Rejected(f"the sample {name_of(sample)}", str(error)))
            continue
        longest = max(longest, len(encoded.tokens))
        if len(encoded.tokens) > width:
            long.append(name_of(sample))
        if (encoded.segment(0, width).targets == NO_TARGET).all():
            unscored.append(name_of(sample))
        elif "messages" in sample and sample["messages"][-1]["role"] != "assistant":
            unanswered.append(name_of(sample))

    of_all = f"of {len(split):,} {name} samples"
    if refused and not skips_bad_samples(split):
        raise DataError(
            f"{settings.dataset_label}: {len(refused):,} {of_all} cannot be trained on:"
            f"{bullets(by_cause(refused))}\nUse a model whose chat template writes them whole, "
            "mend them, or add 'on_bad_file: skip' to the dataset to leave them out."
        )
    if refused:
        warnings.append(f"left out {len(refused):,} {of_all}:{bullets(by_cause(refused))}")
    found = f"{len(long):,} {of_all}, such as {abridged(long)},"
    if long and not settings.model.truncate:
        raise too_long(settings, width, f"{found} have up to {longest:,} tokens")
    if long:
        warnings.append(f"{found} are cut off after {width:,} of up to {longest:,} tokens")
    lack = f"have no assistant's answer in their first {width:,} tokens"
    if len(unscored) + len(refused) == len(split):
        raise DataError(
            f"{settings.dataset_label}: all {name} samples {lack}. Give the answers the role "
            "assistant, or raise model.max_seq_len."
        )
    if unanswered:
        warnings.append(
            f"{len(unanswered):,} {of_all} end with messages that no answer follows, which the "
            f"model never sees: {abridged(unanswered)}"
        )
    if unscored:
        warnings.append(
            f"{len(unscored):,} {name} samples {lack}, and count for nothing: {abridged(unscored)}"
        )
    return warnings


def review_special_strings(documents: DocumentTokenizer, train: ShardDataset) -> None:
    """HTML has `<s>`. Others, such as `<|endoftext|>` between stories, may be meant as tokens."""
    special = [string for string in documents.special if string not in ("<s>", "</s>")]
    places = first_of_permutation(len(train), _DOCUMENTS_SEARCHED, "special").tolist()
    texts = (train[place].get("text", "") for place in places)
    plain = [t[: documents.length_without_end(t)] for t in texts if documents.is_plain_text(t)]
    found = [
        next((s for s in special if s in text), None)
        for text in plain
        if "<" in text or "[" in text
    ]
    if (count := sum(map(bool, found))) > len(places) / 100:
        SPECIAL_STRINGS.report(
            f"{count:,} of {len(places):,} training documents have special tokens inside, such as "
            f"{next(filter(None, found))}, and those are read as ordinary text. Set "
            "model.special_strings to tokens if they are meant as such, or else to text."
        )

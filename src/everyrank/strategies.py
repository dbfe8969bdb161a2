"""The table of strategies. It stands apart from them because planning must not import torch."""

STRATEGIES = {
    "exact": "everyrank.parallel.exact:Exact",
    "ddp": "everyrank.parallel.ddp:Ddp",
    "fsdp": "everyrank.parallel.fsdp:Fsdp",
    "zero2": "everyrank.parallel.zero:Zero2",
    "zero3": "everyrank.parallel.zero:Zero3",
}

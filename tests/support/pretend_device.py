"""A device that is not the CPU, for machines without one: pretend_device.py STUDY JOB...

Its tensors keep their numbers in CPU memory, but follow CUDA's rules on what may be mixed. It
cannot show autocast, NCCL or CUDA's own kernels. Any use of a Python socket fails the job too.
"""

import os
import sys
import traceback
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.checkpoint import set_checkpoint_early_stop

from everyrank import load_study
from everyrank.cli.doctor.trial_study import variation
from everyrank.core import ranks
from everyrank.train import environment
from everyrank.train.job import Job, train
from everyrank.workflow.launch.rank import run_as_rank

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
# CUDA lets CPU indices select from a tensor of its own.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        made.values_on_cpu = values
        return made

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})

    # With these two, `Module.to` swaps a parameter's content, as it does for CUDA.
    def __tensor_flatten__(self):
        return ["values_on_cpu"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnDevice(parts["values_on_cpu"])

    def __setitem__(self, index, value):
        super().__setitem__(index, value if torch.is_tensor(value) else self.new_full((), value))

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.values_on_cpu})"


def refuse_mixing(operation, args, tensors):
    if operation.overloadpacket is aten.copy_:
        return
    if operation.overloadpacket in INDEXING and isinstance(args[0], OnDevice):
        tensors = [args[0], *args[2:3]]
    if any(tensor.ndim and not isinstance(tensor, OnDevice) for tensor in tensors):
        raise RuntimeError(f"{operation} got tensors on the device and on the CPU")


def compute(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
    if from_device:
        refuse_mixing(operation, args, tensors)
    wanted = kwargs.get("device")
    to_device = from_device if wanted is None else wanted.type == DEVICE.type

    def on_cpu(leaf):
        if isinstance(leaf, torch.device) and leaf.type == DEVICE.type:
            return torch.device("cpu")
        return leaf.values_on_cpu if isinstance(leaf, OnDevice) else leaf

    def as_result(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        written = (t for t in tensors if on_cpu(t) is leaf and operation._schema.is_mutable)
        return next(written, OnDevice(leaf) if to_device else leaf)

    if not (from_device or to_device):
        return operation(*args, **kwargs)
    return tree_map(as_result, operation(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs)))


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})


def made_on_cpu_first(make):
    """torch turns Python numbers into tensors below the reach of `Operations`."""

    def make_and_move(data, *arguments, device=None, **options):
        made = make(data, *arguments, **options)
        return made if device is None else made.to(device)

    return make_and_move


def install():
    with torch.device("cpu"):
        torch.empty(0)  # This context lists torch's constructors once, and must get the real ones.
    torch.tensor, torch.as_tensor = map(made_on_cpu_first, (torch.tensor, torch.as_tensor))
    ranks._device = lambda kind: DEVICE
    environment.runs_bf16_natively = lambda device: False  # It cannot autocast.
    torch.autograd.set_multithreading_enabled(False)  # The mode holds for this thread alone.


def main():
    connections = []

    def refuse_sockets(event, details):
        if event in ("socket.connect", "socket.getaddrinfo"):
            connections.append(details)  # A library may catch the error and carry on.
            raise ConnectionRefusedError("this test allows no network")

    sys.addaudithook(refuse_sockets)
    install()
    study = load_study(sys.argv[1])
    for job in sys.argv[2:]:
        experiment, name = job.split("/")
        try:
            # An early stop is an exception within the backward pass, which this device cannot bear.
            with Operations(), set_checkpoint_early_stop(False):
                train(Job.from_study(study, variation(study.run(experiment), name)))
            assert not connections, f"the network was asked for {connections}"
        except Exception:
            if os.environ["WORLD_SIZE"] != "1":
                raise
            with Path(sys.argv[1]).with_name(f"{experiment}.error").open("a") as errors:
                errors.write(traceback.format_exc())  # After the first, which may be its cause.
        connections.clear()


if __name__ == "__main__":
    run_as_rank(main)

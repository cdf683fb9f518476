"""A torchrun script that checks that two ranks with `sync=True` and uneven batches match a single process."""

import faulthandler
import gc
import os
import weakref

import torch

# DistributedDataParallel imports this module lazily. If that happened after `init_process_group`, the module's default
# arguments would keep the process group alive until the interpreter exits.
import torch.distributed.nn
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import unalike
from tests.references import compute_relative_error
from tests.regularization.helpers import SmallClassifier, copy_and_attach, create_batch, flatten_gradients
from unalike.nn import BagOfFeatures
from unalike.penalties import LDMCritics

RANK_TIMEOUT_SECONDS = 180


def compute_weighted_gradients(model, x, y, loss_weight):
    model.zero_grad()
    unalike.attachments(model)[0].feed(labels=y)
    (loss_weight * nn.functional.cross_entropy(model(x), y)).backward()
    return flatten_gradients(model)


def check_synchronized_training(rank):
    torch.manual_seed(0)
    base_model = SmallClassifier()
    x, y = create_batch()
    for rank_0_row_count in (15, 1):
        local_slice = slice(rank_0_row_count, None) if rank else slice(rank_0_row_count)
        for penalty, max_rows in [(None, 1024), (None, 10), ("ldm", 1024), (LDMCritics, 1024)]:
            single_process_model, distributed_model = (
                copy_and_attach(
                    base_model, None, penalty(3, (8,)) if callable(penalty) else penalty, max_rows=max_rows, sync=sync
                )
                for sync in (False, True)
            )
            distributed_model = DistributedDataParallel(distributed_model)
            for _ in range(2):
                actual = compute_weighted_gradients(
                    distributed_model, x[local_slice], y[local_slice], 2 * len(x[local_slice]) / len(x)
                )
                assert (
                    compute_relative_error(actual, compute_weighted_gradients(single_process_model, x, y, 1)) < 1e-4
                ), (rank_0_row_count, penalty, max_rows)

    # This model computes the penalty in its forward pass, and each rank initializes the codebook from another batch.
    class ExplicitPenaltyModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool, self.critics = BagOfFeatures(2, 4), LDMCritics(3, (8,))

        def forward(self, x, y):
            return self.critics(self.pool(x.view(-1, 3, 2)), y)

    model = DistributedDataParallel(ExplicitPenaltyModel())
    for _ in range(2):
        model(x[rank::2], y[rank::2]).backward()
    codebooks = [torch.empty(4, 2) for _ in range(2)]
    distributed.all_gather(codebooks, model.module.pool.codebook.data)
    assert torch.equal(*codebooks)


def main():
    # A rank that hangs prints its stack and exits, so that torchrun fails and leaves no orphan process.
    faulthandler.dump_traceback_later(RANK_TIMEOUT_SECONDS, exit=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo")
    process_group_reference = weakref.ref(distributed.group.WORLD)
    check_synchronized_training(distributed.get_rank())
    # The group's destructor joins Gloo's threads, which need the GIL to free the tensors of their last collective.
    # That can deadlock if it runs in the destructor of a DDP reducer or at interpreter exit, so the DDP models are
    # collected first, and `destroy_process_group` drops the last reference.
    gc.collect()
    distributed.barrier()
    distributed.destroy_process_group()
    assert process_group_reference() is None, "The process group is still referenced after destroy_process_group."
    print("matched")


if __name__ == "__main__":
    main()

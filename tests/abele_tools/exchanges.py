"""A program that checks `horovod.torch` against known values, in a job of any size."""

import horovod.torch as hvd
import torch
from torch.testing import assert_close

hvd.init()
rank, size = hvd.rank(), hvd.size()
assert (hvd.local_rank(), hvd.local_size(), hvd.cross_size()) == (rank, size, 1)
every = torch.stack([torch.tensor([[1.0, -2.0], [3.0, 5.0]]).T * (r + 1) for r in range(size)])
own = every[rank].T.contiguous().T
last = size - 1

assert_close(hvd.allreduce(own), every.mean(0))
assert_close(hvd.allreduce(own, average=False), every.sum(0))
assert_close(hvd.allreduce(own, op=hvd.Sum, prescale_factor=3), 3 * every.sum(0))
assert_close(hvd.allreduce(own, op=hvd.Max), every.amax(0))
assert_close(hvd.allreduce(own.half(), op=hvd.Product), every.prod(0).half())
assert_close(hvd.allreduce(torch.tensor(rank + 1)), torch.tensor((size + 1) // 2))
sums = hvd.grouped_allreduce([own, torch.tensor(2)], op=hvd.Sum)
assert_close(sums, [every.sum(0), torch.tensor(2 * size)])
assert_close(hvd.broadcast(own, root_rank=last), every[last])
assert_close(hvd.broadcast(torch.tensor(rank == last), last), torch.tensor(True))
assert_close(own, every[rank])
assert_close(hvd.allgather(own[:rank]), torch.cat([every[r, :r] for r in range(size)]))
assert hvd.allgather_object("x" * rank) == ["x" * r for r in range(size)]
assert hvd.broadcast_object({"from": [rank] * rank}, last) == {"from": [last] * last}
assert_close(hvd.allreduce_(own.clone(), op=hvd.Min), every.amin(0))

x = torch.ones(2, requires_grad=True)
(hvd.allreduce(x, op=hvd.Sum) * (rank + 1)).sum().backward()
assert_close(x.grad, torch.full((2,), size * (size + 1) / 2))
x.grad = None
(hvd.allgather(x) * (rank + 1) * torch.arange(2 * size)).sum().backward()
assert_close(x.grad, (size + 1) / 2 * torch.tensor([2 * rank, 2 * rank + 1]))


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (seed + 1), momentum=0.9)
    model(torch.randn(4, 2)).pow(3).sum().backward()
    optimizer.step()
    return model, optimizer


(model, optimizer), (root_model, root_optimizer) = trained(rank), trained(0)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)
assert_close(model.state_dict(), root_model.state_dict(), rtol=0, atol=0)
assert_close(optimizer.state_dict()["state"], root_optimizer.state_dict()["state"])
assert optimizer.param_groups[0]["lr"] == 0.1
hvd.barrier()
print(f"{rank} of {size} agrees")

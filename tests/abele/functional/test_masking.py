import pytest
import torch
from torch import nn

import poptorch

WRITES = [
    lambda x, mask, token: x.__setitem__(mask, token),
    lambda x, mask, token: x.__setitem__(mask, token[None]),
    lambda x, mask, token: x.__setitem__(x > 0, token[0]),
    lambda x, mask, token: x.__setitem__((mask, slice(1, 3)), token[:2]),
    lambda x, mask, token: x.__setitem__((slice(None), mask[0]), token),
    lambda x, mask, token: x.__setitem__((1, None, mask[0]), token),
    lambda x, mask, token: x.__setitem__((..., mask[1], 2), token[1]),
    lambda x, mask, token: x[1].__setitem__(mask[0], token),
    lambda x, mask, token: x.index_put_((mask,), token, accumulate=True),
    lambda x, mask, token: x.copy_(torch.index_put(x, (mask,), values=token)),
    lambda x, mask, token: x.masked_fill_(mask[..., None], token[2]),
]


class Masked(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.writes = writes
        self.tokens = nn.Parameter(torch.arange(4.0 * len(writes)).view(-1, 4).cos())
        self.scale = nn.Parameter(torch.ones(2, 3, 4))

    def forward(self, x, mask):
        copies = [x * self.scale for _ in self.writes]
        for write, copy, token in zip(self.writes, copies, self.tokens, strict=True):
            write(copy, mask, token)
        return poptorch.identity_loss((torch.stack(copies) - x).square(), "sum")


def test_a_token_is_trained_as_in_eager(backend):
    model, twin = Masked(WRITES), Masked(WRITES)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.01))
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    for share in (0.5, 0, 1):
        x, mask = torch.randn(2, 3, 4), torch.rand(2, 3) < share
        optimizer.zero_grad()
        (loss := twin(x, mask)).backward()
        optimizer.step()
        torch.testing.assert_close(trainer(x, mask), loss.detach())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_value_for_each_chosen_place_is_refused():
    model = Masked([lambda x, mask, token: x.__setitem__(mask, token.expand(2, 4))])
    with pytest.raises(poptorch.Error, match="Indexing with a mask"):
        poptorch.trainingModel(model)(torch.ones(2, 3, 4), torch.eye(2, 3).bool())

"""Each schedule, against worked values or PyTorch's own."""

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from vlgraft.config.training import TrainSettings
from vlgraft.errors import UserError
from vlgraft.train.schedule import Schedule


def rates(num_steps, **settings):
    schedule = Schedule(TrainSettings(lr=2, **settings), num_steps)
    return [2 * schedule.factor(step) for step in range(1, num_steps + 1)]


def optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup": 0.4}, [0.5, 1, 1.5, 2, 1.7071, 1, 0.2929]),
        ({"warmup": 0}, [2, 1]),
        ({"warmup": "3 steps", "schedule": "linear"}, [0.5, 1, 1.5, 2, 1.5, 1, 0.5]),
        ({"warmup": "1 step", "schedule": "constant"}, [1, 2, 2]),
        ({"warmup": "1 step", "optimizer": "schedule_free"}, [1, 2, 2]),
        ({"warmup": "3 steps", "schedule": "linear", "min_lr": 1}, [1.25, 1.5, 1.75, 2, 1.5]),
    ],
)
def test_warm_up_and_decay(settings, expected):
    assert rates(len(expected), **settings) == pytest.approx(expected, abs=1e-4)


def test_one_cycle_is_that_of_pytorch_from_a_25th_to_a_625th():
    peer = OneCycleLR(optimizer(), 2, 40, pct_start=0.25, final_div_factor=25, cycle_momentum=False)
    expected = []
    for _ in range(40):
        expected += peer.get_last_lr()
        peer.step()
    found = rates(40, schedule="one_cycle", warmup=0.25)
    assert found == pytest.approx(expected)
    assert (found[0], max(found), found[-1]) == pytest.approx((2 / 25, 2, 2 / 625))


@pytest.mark.parametrize("patience", [0, 2])
def test_plateau_is_that_of_pytorch(patience):
    options = {"factor": 0.3, "patience": patience}
    settings = TrainSettings(
        lr=2, min_lr=0.01, warmup=0, schedule="plateau", plateau=options, validation={"rows": 1}
    )
    peer = ReduceLROnPlateau(optimizer(), threshold=0, min_lr=0.01, **options)
    losses = torch.rand(30, generator=torch.Generator().manual_seed(0)).tolist()
    for count, loss in enumerate(losses, start=1):
        peer.step(loss)
        assert [2 * Schedule(settings, 50).factor(count, losses[:count])] == pytest.approx(
            peer.get_last_lr()
        )
    assert peer.get_last_lr() == [0.01]


def test_warm_up_that_outlasts_the_run_is_refused():
    with pytest.raises(UserError, match="100 steps outlasts the 50 steps"):
        rates(50, warmup="100 steps")

import math

import numpy as np
import pytest
import torch

import haframe_fast as hf
from haframe_fast.schedules import NAMES, scheduled_alpha

# At epochs 0, 1, 2, 4, 6 and 8 of 8, with period 4.
EXPECTED = {
    "linear-increase": [0, 0.125, 0.25, 0.5, 0.75, 1],
    "linear-decrease": [1, 0.875, 0.75, 0.5, 0.25, 0],
    "cosine": [0, 0.5, 1, 0, 1, 0],
    "cosine-linear-increase": [0, 0.0625, 0.25, 0, 0.75, 0],
    "cosine-linear-decrease": [1, 0.9375, 0.75, 1, 0.25, 1],
}


@pytest.mark.parametrize("schedule", NAMES)
def test_values(schedule):
    alphas = [scheduled_alpha(schedule, epoch, 8, period=4) for epoch in (0, 1, 2, 4, 6, 8)]
    assert alphas == pytest.approx(EXPECTED[schedule], abs=1e-15)


@pytest.mark.parametrize("schedule", NAMES)
def test_the_loss_takes_every_value_and_beta_follows(schedule):
    criterion = hf.FixedFrameLoss(torch.eye(3))
    for epoch in np.linspace(0, 100, 301):
        criterion.alpha = alpha = scheduled_alpha(schedule, epoch, torch.tensor(100), period=7.5)
        assert type(alpha) is float
        assert criterion.beta == 1 - alpha >= 0


@pytest.mark.parametrize("schedule", [0.5, "0.5", np.float32(0.5), torch.tensor(0.5)])
def test_a_constant(schedule):
    assert scheduled_alpha(schedule, 17) == 0.5


def test_a_schedule_needs_only_what_it_uses():
    assert scheduled_alpha("cosine", 1002, period=4) == pytest.approx(1)
    assert scheduled_alpha("linear-increase", 1, 4) == 0.25


@pytest.mark.parametrize(
    ("arguments", "period", "error", "message"),
    [
        (("linear", 0, 8), None, ValueError, "a number or one of .*got 'linear'"),
        ((None, 0, 8), None, TypeError, "schedule to be a number"),
        ((-0.1, 0), None, ValueError, "at least 0"),
        (("nan", 0), None, ValueError, "finite"),
        (("cosine", 0, 8), None, ValueError, "needs period"),
        (("cosine", 0, 8), 0, ValueError, "period to be finite and greater than 0"),
        (("linear-increase", 0), None, ValueError, "needs epochs"),
        (("linear-decrease", 9, 8), None, ValueError, "between 0 and epochs=8, got 9"),
        (("linear-decrease", -1, 8), None, ValueError, "got -1"),
        (("cosine", math.nan), 4, ValueError, "got nan"),
    ],
)
def test_bad_arguments(arguments, period, error, message):
    with pytest.raises(error, match=message):
        scheduled_alpha(*arguments, period=period)

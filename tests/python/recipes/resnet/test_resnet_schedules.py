"""The expected rates were worked out by hand, for 10 epochs of 100 steps."""

import pytest

from roundel.recipes.resnet.schedules import make_schedule
from tests.python.recipes.resnet.support import configured

EXPONENTIAL = {"name": "exponential", "decay_epochs": 2, "decay_rate": 0.25, "warmup_epochs": 1}
POLYNOMIAL = {"name": "polynomial", "initial_lr": 2.5, "scale_by_batch_size": 0, "warmup_epochs": 1}
AUTOMATIC = {"name": "polynomial", "initial_lr": 0, "warmup_epochs": None}


@pytest.mark.parametrize(
    ("settings", "batch", "rates"),
    [
        ({}, 512, {0: 0, 250: 0.1, 500: 0.2, 3000: 0.2, 3001: 0.02, 6001: 2e-3, 8001: 2e-4}),
        (  # Boundaries count epochs of 1281167 // 512 = 2502 steps.
            {"examples_per_epoch": 1281167},
            512,
            {0: 0, 250: 0.1, 500: 0.2, 75060: 0.2, 75061: 0.02, 150121: 2e-3, 200161: 2e-4},
        ),
        ({"initial_lr": 1, "scale_by_batch_size": None}, 512, {499: 0.998, 500: 0.2}),
        (
            {"boundaries": 2, "multipliers": [2, 1], "examples_per_epoch": 400, "warmup_epochs": 0},
            4,
            {0: 8, 200: 8, 201: 4},
        ),
        (EXPONENTIAL, 1024, {50: 0.2, 100: 0.2, 200: 0.1, 300: 0.05, 400: 0.025}),
        (EXPONENTIAL | {"staircase": True}, 1024, {100: 0.4, 199: 0.4, 200: 0.1, 400: 0.025}),
        (
            {"name": "cosine_with_warmup", "warmup_epochs": 4},
            1024,
            {0: 0, 100: 0.1, 400: 0.4, 600: 0.3, 700: 0.2, 800: 0.1, 1000: 0},
        ),
        (
            POLYNOMIAL,
            32,
            {0: 0, 40: 1, 100: 2.5, 551: 2.4999 * (450 / 901) ** 2 + 0.0001, 1001: 0.0001},
        ),
        (POLYNOMIAL | {"warmup_epochs": 0}, 32, {0: 2.5}),
        (POLYNOMIAL | {"warmup_epochs": None}, 32, {100: 0.5, 500: 2.5}),
        (AUTOMATIC, 16383, {100: 2, 500: 10}),
        (AUTOMATIC, 16384, {100: 5, 500: 25}),
        (AUTOMATIC, 32768, {500: 6.24}),
    ],
)
def test_rates_follow_the_formulas(settings, batch, rates):
    section = configured({"model.learning_rate": settings}).section("model.learning_rate")
    schedule = make_schedule(section, batch, epoch_steps=100, epochs=10)
    assert {step: schedule(step) for step in rates} == pytest.approx(rates, rel=1e-9, abs=1e-12)

import pytest

from tests.optim.support import STEPS, assert_like_a_plain_loop

pytestmark = pytest.mark.xdist_group("hub")


@pytest.mark.parametrize(
    ("function", "arguments", "supplied"),
    [
        ("get_scheduler", {"name": "cosine", "num_warmup_steps": 3}, {"num_training_steps": STEPS}),
        ("get_linear_schedule_with_warmup", {"num_warmup_steps": 3}, {"num_training_steps": STEPS}),
        ("get_cosine_schedule_with_warmup", {"num_warmup_steps": 2, "num_training_steps": 20}, {}),
        ("get_constant_schedule_with_warmup", {"num_warmup_steps": 3}, {}),
        ("get_wsd_schedule", {"num_warmup_steps": 3, "num_decay_steps": 4}, {"num_training_steps": STEPS}),
    ],
)
def test_the_schedules_of_transformers_go_by_step_and_get_the_length(
    stopped_at, function, arguments, supplied
):
    import transformers

    def create(optimizer):
        return getattr(transformers, function)(optimizer=optimizer, **arguments, **supplied)

    assert_like_a_plain_loop(stopped_at, {"class": f"transformers.{function}", **arguments}, create, "step")

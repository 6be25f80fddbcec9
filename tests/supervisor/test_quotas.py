from hypothesis import given
from hypothesis import strategies as st

from volery.supervisor.quotas import ActorQuota, QuotaAllocator


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.sampled_from(["work", "work", "die"]))))
def test_exactly_the_allowed_steps_are_stored_whoever_dies(events):
    quotas, stored, serving = QuotaAllocator(), 0, {slot: slot for slot in range(3)}
    quotas.by_incarnation = {slot: ActorQuota(slot) for slot in serving}
    for incarnation, (slot, steps, event) in enumerate(
        events + [(0, 30, "work"), (1, 30, "work"), (2, 30, "work")] * 9, 3
    ):
        quotas.allocate(serving.values(), allowed=200, max_per_actor=25, warmup_steps=0)
        quota = quotas.by_incarnation[serving[slot]]
        steps = min(steps, quota.outstanding)
        stored += steps
        if event == "work":
            quota.acknowledged += steps
        else:  # the shards took these, and the actor never got to say so
            quotas.settle(serving[slot], quota.acknowledged + steps)
            serving[slot], quotas.by_incarnation[incarnation] = incarnation, ActorQuota(slot)
        assert quotas.env_steps == stored <= quotas.allocated <= 200
    assert stored == 200


def test_a_successor_waits_until_its_slot_is_settled_and_only_the_warm_up_is_random():
    quotas = QuotaAllocator()
    quotas.by_incarnation = {1: ActorQuota(0, allocated=10, random=10), 2: ActorQuota(0), 3: ActorQuota(1)}
    quotas.allocate({2, 3}, allowed=100, max_per_actor=10, warmup_steps=14)
    assert [(quota.allocated, quota.random) for quota in quotas.by_incarnation.values()] == [(10, 10), (0, 0), (10, 4)]
    quotas.settle(1, 2)
    quotas.allocate({2, 3}, allowed=100, max_per_actor=10, warmup_steps=14)
    assert (quotas.by_incarnation[2].allocated, quotas.by_incarnation[2].random) == (10, 2)

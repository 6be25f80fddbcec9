from hypothesis import given
from hypothesis import strategies as st

from volery.supervisor.ledger import Account, Ledger


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.sampled_from(["work", "work", "die"]))))
def test_exactly_the_allowed_steps_are_stored_whoever_dies(events):
    ledger, stored, serving = Ledger(), 0, {slot: slot for slot in range(3)}
    ledger.accounts = {slot: Account(slot) for slot in serving}
    for incarnation, (slot, steps, event) in enumerate(
        events + [(0, 30, "work"), (1, 30, "work"), (2, 30, "work")] * 9, 3
    ):
        ledger.grant(serving.values(), allowed=200, most_each=25, warmup_steps=0)
        account = ledger.accounts[serving[slot]]
        steps = min(steps, account.outstanding)
        stored += steps
        if event == "work":
            account.acknowledged += steps
        else:  # the shards took these, and the actor never got to say so
            ledger.settle(serving[slot], account.acknowledged + steps)
            serving[slot], ledger.accounts[incarnation] = incarnation, Account(slot)
        assert ledger.env_steps == stored <= ledger.granted <= 200
    assert stored == 200


def test_a_successor_waits_until_its_slot_is_settled_and_only_the_warm_up_is_random():
    ledger = Ledger()
    ledger.accounts = {1: Account(0, granted=10, random=10), 2: Account(0), 3: Account(1)}
    ledger.grant({2, 3}, allowed=100, most_each=10, warmup_steps=14)
    assert [(account.granted, account.random) for account in ledger.accounts.values()] == [(10, 10), (0, 0), (10, 4)]
    ledger.settle(1, 2)
    ledger.grant({2, 3}, allowed=100, most_each=10, warmup_steps=14)
    assert (ledger.accounts[2].granted, ledger.accounts[2].random) == (10, 2)

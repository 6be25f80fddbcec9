"""One suite for both stores."""

import contextlib

import pytest
from processes import free_port

from volery.common.errors import UserError
from volery.common.messages import StepQuota
from volery.common.store import MemoryStore, StoreClient, StoreUnavailable
from volery.runtime.redis_store import RedisStore


@pytest.fixture(params=["embedded", "redis"])
def store(request):
    return (
        MemoryStore() if request.param == "embedded" else RedisStore(request.getfixturevalue("redis_server").url, "a")
    )


def test_reads_come_before_writes_and_the_latest_wins(store):
    assert store.exchange(["a", "b"], {"a": b"1"}) == [None, None]
    assert store.exchange(["a"], {"a": b"2", "b": b"\x00\xff" * 10**6}) == [b"1"]
    assert store.exchange([], {"missing": None}) == []
    assert store.exchange(["b", "a"], {"a": None}) == [b"\x00\xff" * 10**6, b"2"]
    assert store.exchange(["a"], {}) == [None]


def test_boards_pass_on_what_is_posted(store):
    writer, reader = StoreClient(store, "writer"), StoreClient(store, "reader")
    writer.post("grant", StepQuota(steps=3))
    writer.post("large", b"weights")
    assert (reader.watch("grant", StepQuota), reader.fetch("large")) == (None, None)
    for client in writer, reader, reader:
        client.sync()
    assert (reader.watch("grant", StepQuota), reader.fetch("large")) == (StepQuota(steps=3), b"weights")
    writer.remove("large")
    writer.sync()
    assert store.exchange(["large"], {}) == [None]


def test_a_store_that_comes_back_empty_is_filled_again(store):
    writer, reader = StoreClient(store, "writer"), StoreClient(store, "reader")
    writer.post("grant", StepQuota(steps=3))
    writer.post("large", b"weights")
    reader.watch("grant", StepQuota)
    writer.sync()
    reader.sync()
    store.close()
    reader.sync()
    assert reader.watch("grant", StepQuota) == StepQuota(steps=3), "meanwhile the last value stands"
    writer.sync()
    assert writer.needs_sync
    writer.sync()
    assert store.exchange(["large"], {}) == [b"weights"]


def test_a_post_outlasts_a_redis_that_is_away(redis_server):
    store = RedisStore(redis_server.url, "a")
    client = StoreClient(store, "writer")
    client.sync()
    redis_server.kill()
    client.post("key", b"value")
    with pytest.raises(StoreUnavailable):
        client.sync()
    redis_server.start()
    client.sync()
    assert store.exchange(["key"], {}) == [b"value"]


def test_runs_that_share_a_redis_are_apart_and_clean_up(redis_server):
    first, second = RedisStore(redis_server.url, "a"), RedisStore(redis_server.url, "b")
    first.exchange([], {"key": b"1"})
    assert second.exchange(["key"], {}) == [None]
    assert 0 < redis_server.client().ttl("volery:a") <= 24 * 3600
    first.close()
    assert redis_server.client().keys() == [b"volery:b"]


def test_a_role_that_outlives_the_run_leaves_no_key(redis_server):
    supervisor, role = RedisStore(redis_server.url, "a"), RedisStore(redis_server.url, "a", is_owner=False)
    supervisor.exchange([], {})
    role.exchange([], {"weights": b"1"})
    assert supervisor.exchange(["weights"], {}) == [b"1"]
    supervisor.close()
    with pytest.raises(StoreUnavailable):
        role.exchange([], {"weights": b"2"})
    assert redis_server.client().keys() == []


def test_a_redis_that_restarts_from_an_older_snapshot_is_not_believed_and_is_brought_forward(redis_server):
    store = RedisStore(redis_server.url, "a")
    writer, reader, newcomer = (StoreClient(store, name) for name in ("writer", "reader", "newcomer"))

    def post(steps):
        writer.post("control", StepQuota(steps=steps), send_with_every_post=True)
        writer.post("grant", StepQuota(steps=steps))
        writer.post("large", b"%d" % steps)
        writer.sync()

    def seen(client, key):
        client.watch(key, StepQuota)
        client.sync()
        return client.watch(key, StepQuota).steps

    post(1)
    redis_server.client().save()
    post(2)
    assert seen(reader, "grant") == 2
    redis_server.kill()
    redis_server.start()
    with contextlib.suppress(StoreUnavailable):
        store.exchange([], {})  # so that no board meets the broken connection, and all go by what they read
    assert store.exchange(["large"], {}) == [b"1"]
    assert seen(reader, "grant") == 2
    writer.post("another", StepQuota(steps=3))
    writer.sync()
    assert (seen(newcomer, "another"), seen(newcomer, "control")) == (3, 2), (
        "no quota stands beside an older control state"
    )
    writer.sync()
    assert (seen(newcomer, "grant"), store.exchange(["large"], {})) == (2, [b"2"])


def test_an_unusable_redis_is_named_without_its_password(redis_server):
    for url in redis_server.url.replace("sesame", "hunter2"), f"redis://:hunter2@127.0.0.1:{free_port()}", "hunter2":
        with pytest.raises(UserError, match="Redis") as raised:
            RedisStore(url, "a").check()
        assert "hunter2" not in str(raised.value)


def test_a_lost_reply_does_not_hide_that_the_store_came_back_empty(store, monkeypatch):
    client, exchange = StoreClient(store, "writer"), store.exchange
    client.post("large", b"weights")
    client.sync()
    store.close()

    def without_reply(reads, writes):
        exchange(reads, writes)
        raise StoreUnavailable

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):  # noqa: PT012
        patch.setattr(store, "exchange", without_reply)
        client.sync()
    client.sync()
    assert store.exchange(["large"], {}) == [b"weights"]

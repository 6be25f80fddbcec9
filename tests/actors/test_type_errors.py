"""The messages for a TypeError from an environment's constructor or reset."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from volery.actors.env_factory import EnvFactory
from volery.actors.envs import make_envs
from volery.common.errors import UserError


class Sized(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, size=1, shape=(1,)):
        self.size, self.grid = int(size), np.zeros(*shape)


class Subclass(Sized):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


class NeedsSize(Sized):
    def __init__(self, size):
        super().__init__(size)


def wrapped(**kwargs):
    return gym.Wrapper(Sized(**kwargs))


def fixed_size(**kwargs):
    return Sized(size=3, **kwargs)


def decorated(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class NoSeed(Sized):
    def reset(self):
        return 0


class DecoratedNoSeed(Sized):
    reset = decorated(NoSeed.reset)


class NoOptions(Sized):
    def reset(self, seed=None):
        return 0, {}


class BrokenReset(Sized):
    def reset(self, *, seed=None, options=None):
        return Sized(seed=seed)


class BrokenResetNoOptions(Sized):
    def reset(self, seed=None):
        return Sized(seed=seed)


class OldWrapper(gym.Wrapper):
    def reset(self):
        return self.env.reset()


@pytest.fixture(params=["factory", "gym.make"])
def env_id(request, monkeypatch):
    def name(creator):
        if request.param == "factory":
            return f"{__name__}:{creator.__name__}"
        monkeypatch.setitem(gym.registry, "Typed-v0", EnvSpec("Typed-v0", creator))
        return "Typed-v0"

    return name


def reset(name, *wrappers):
    factory = EnvFactory(name, wrappers=tuple({"name": wrapper} for wrapper in wrappers))
    return make_envs(factory, factory.probe().spec, 1).reset([0])


@pytest.mark.parametrize(
    ("creator", "kwargs"),
    [(Sized, {"sise": 2}), (Subclass, {"sise": 2}), (wrapped, {"sise": 2}), (fixed_size, {"size": 2}), (NeedsSize, {})],
)
def test_keywords_that_do_not_fit_are_blamed_on_env_kwargs(env_id, creator, kwargs):
    with pytest.raises(UserError, match=r"cannot be made with the env_kwargs .*'si[sz]e'"):
        EnvFactory(env_id(creator), kwargs).make(1)


@pytest.mark.parametrize("creator", [Sized, Subclass, wrapped])
@pytest.mark.parametrize("kwargs", [{"size": None}, {"shape": [1.5]}])
def test_a_type_error_inside_a_constructor_is_shown_with_its_line(env_id, creator, kwargs):
    with pytest.raises(UserError, match=r"TypeError: .* \(test_type_errors.py, line 19\)"):
        EnvFactory(env_id(creator), kwargs).make(1)
    with pytest.raises(TypeError):  # in an actor it is a crash, which is retried
        EnvFactory(env_id(creator), kwargs).make(1, index=2)


@pytest.mark.parametrize(
    ("creator", "wrappers"),
    [
        (NoSeed, []),
        (DecoratedNoSeed, []),
        (NoOptions, ["gymnasium:Wrapper", "gymnasium:Wrapper"]),
        (BrokenReset, [f"{__name__}:OldWrapper", "gymnasium:Wrapper"]),
    ],
)
def test_a_reset_without_seed_or_options_is_the_old_api(env_id, creator, wrappers):
    with pytest.raises(UserError, match="old Gym API"):
        reset(env_id(creator), *wrappers)


def test_a_type_error_inside_reset_stays_one(env_id):
    with pytest.raises(TypeError, match="seed"):
        reset(env_id(BrokenReset), "gymnasium:Wrapper")


def test_an_unwrapped_reset_needs_no_options():
    assert reset(f"{__name__}:NoOptions").is_first.all()
    with pytest.raises(TypeError, match="seed"):
        reset(f"{__name__}:BrokenResetNoOptions")

"""SPR: its loss by hand, its update against the paper's, and each of its parts."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from learning import AS_PUBLISHED, batch_for, image_space, make_trainer, spec_of, state_of, train
from pydantic import ValidationError
from torch.nn import functional

from volery.common.chunk import POSITION_COLUMNS, Chunk
from volery.common.replay import SampleWindow
from volery.learner.algorithms.spr import SPRConfig
from volery.learner.batch import Batch, SequenceBatch
from volery.learner.losses.auxiliary import feature_std, prediction_loss
from volery.learner.losses.td import project
from volery.replay_server.config import ShardLayout
from volery.replay_server.gather import gather
from volery.replay_server.shard import ReplayShard

FLAT = {"latent_size": 32, "transition": "gru"}


def test_the_loss_by_hand():
    predicted = torch.tensor([[[3.0, 0], [1, 1]], [[0, 2], [-5, 0]]])[:, :, None]  # [2 steps, 2 samples, 1 place, 2]
    target = torch.tensor([7.0, 0]).expand_as(predicted)  # at 0°, 45°; then 90°, 180°
    loss = prediction_loss(predicted, target, torch.tensor([[True, True], [True, False]]))
    assert loss.tolist() == pytest.approx([(0 + 2) / 2, (2 - 2**0.5 + 0) / 2])


def test_spread_tells_a_collapse():
    assert feature_std(torch.tensor([[1.0, 2], [2, 4]])) == pytest.approx(0, abs=1e-6)
    assert feature_std(torch.tensor([[1.0, 0], [-3, 0]])) == pytest.approx(1)


class Paper:
    """The published update, in torch's own layers, without noise or augmentation."""

    def __init__(self, spr):
        self.weights = copy.deepcopy(dict(spr.named_parameters()))
        self.optimizer = torch.optim.Adam(self.weights.values(), 1e-4, eps=1.5e-4)
        self.support = torch.linspace(-10, 10, 51)

    def of(self, name):
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    @staticmethod
    def rescale(z):
        low, high = z.amin((1, 2, 3), keepdim=True), z.amax((1, 2, 3), keepdim=True)
        return (z - low) / (high - low + 1e-5)

    def encode(self, frames):
        z = frames[:, :, 0] / 255
        for layer, stride in (0, 4), (2, 2), (4, 1):
            z = functional.conv2d(z, *self.of(f"policy.network.encoder.images.0.layers.{layer}"), stride).relu()
        return self.rescale(z)

    def first_layer(self, z):
        return functional.linear(z.permute(0, 2, 3, 1).flatten(1), *self.of("policy.network.head.hidden.0.mean"))

    def logits(self, z):
        hidden = self.first_layer(z * 0.5**0.5 + z.detach() * (1 - 0.5**0.5)).relu()
        advantage = functional.linear(hidden[:, :64], *self.of("policy.network.head.advantage.mean")).view(-1, 3, 51)
        value = functional.linear(hidden[:, 64:], *self.of("policy.network.head.value.mean"))
        return value[:, None] + advantage - advantage.mean(1, keepdim=True)

    def transition(self, z, action):
        planes = functional.one_hot(action, 3)[:, :, None, None].expand(-1, -1, *z.shape[2:])
        z = functional.conv2d(torch.cat([z, planes], 1), *self.of("dynamics.transition.layers.0"), padding=1).relu()
        z = functional.batch_norm(z, None, None, *self.of("dynamics.transition.layers.2"), training=True)
        return self.rescale(functional.conv2d(z, *self.of("dynamics.transition.layers.3"), padding=1).relu())

    def update(self, batch):
        frames, actions, mask = (batch.columns[f"sequence_{name}"] for name in ("obs", "action", "mask"))
        z, rows = self.encode(batch.obs["obs"]), torch.arange(len(mask))
        with torch.no_grad():
            later = self.logits(self.encode(batch.next_obs["obs"])).softmax(2)
            target = project(self.support, later[rows, (later @ self.support).argmax(1)], batch.reward, batch.discount)
        log_p = self.logits(z)[rows, batch.action + 1].log_softmax(1)
        loss = -(target * log_p).sum(1)
        for k in range(1, 6):
            z = self.transition(z, actions[:, k - 1] + 1)
            predicted = functional.linear(self.first_layer(z), *self.of("comparisons.0.predictor"))
            cosine = functional.cosine_similarity(
                predicted, self.first_layer(self.encode(frames[:, k : k + 4])).detach()
            )
            loss = loss + 5 * mask[:, k - 1] * (2 - 2 * cosine) / 5
        self.optimizer.zero_grad()
        (batch.weight * loss).mean().backward()
        for group in "policy", "dynamics":
            torch.nn.utils.clip_grad_norm_([p for name, p in self.weights.items() if name.startswith(group)], 2.0)
        self.optimizer.step()
        return functional.kl_div(log_p.detach(), target, reduction="none").sum(1)


def test_the_update_equals_the_paper_s():
    settings = {"jumps": 5, "noisy": False, "augment": "none", "max_gradient_norm": 2.0}
    trainer = make_trainer("spr", spec=spec_of(image_space(44, 52)), value_max=10, **settings, **AS_PUBLISHED)
    paper = Paper(trainer.algorithm)
    for number in range(2):
        batch = batch_for(trainer, number)
        torch.testing.assert_close(trainer.update(batch, 0.0), paper.update(batch), atol=1e-4, rtol=0)
    torch.testing.assert_close(dict(trainer.algorithm.named_parameters()), paper.weights, atol=1e-5, rtol=0)


def test_the_defaults_are_the_published_ones():
    spr = make_trainer("spr", spec=spec_of(image_space(84, 84), spaces.Discrete(7)), width=256, jumps=5).algorithm
    config = SPRConfig()
    assert spr.needs(config, spec_of(image_space(84, 84))).window == SampleWindow(10, 0.99, stack=4, sequence=5)
    assert (config.updates_per_step, config.batch_size, config.warmup_steps, config.spr_weight) == (2, 32, 2000, 5)
    assert (config.priority_exponent, config.new_priority, config.noisy_std) == (0.5, 1, 0.5)
    shapes = {name: tuple(p.shape) for name, p in spr.named_parameters()}
    assert shapes["policy.network.head.hidden.0.std.weight"] == (512, 3136)
    assert shapes["dynamics.transition.layers.0.weight"] == (64, 71, 3, 3)
    assert shapes["comparisons.0.predictor.weight"] == (512, 512)


@pytest.mark.parametrize("settings", [{}, {"time_offset": 1}, {"predicted_q_weight": 1, "n_step": 2}], ids=str)
def test_nothing_past_an_episode_s_end_is_learned_from(settings):
    def state_after(changed_frames, taken=2):
        trainer = make_trainer("spr", jumps=3, transition_norm="group", **settings)
        batch = batch_for(trainer, 0)
        batch.columns["sequence_mask"][:] = torch.arange(batch.columns["sequence_mask"].shape[1]) < taken
        batch.columns["sequence_obs"][:, changed_frames] = 7
        trainer.update(batch, 0.0)
        return state_of(trainer)["policy.network.encoder.images.0.layers.0.weight"]

    untouched = state_after(slice(0, 0))
    assert torch.equal(state_after(slice(4, None)), untouched), "with a stack of 2, two steps end at frame 3"
    assert not torch.equal(state_after(slice(3, 4)), untouched), "the episode's last observation is a target"


def test_each_view_has_a_draw_of_its_own():
    trainer = make_trainer("spr")
    batch = batch_for(trainer, 0)
    for name in "obs", "next_obs", "sequence_obs":
        batch.columns[name][:] = batch.obs["obs"][0, 0].clone()
    views = trainer.algorithm.augmented(batch).columns
    together = torch.cat([views[name] for name in ("obs", "next_obs", "choosing_obs", "future_obs")])
    assert len(together) == 5 * 8
    assert len(together.unique(dim=0)) >= 38


@pytest.mark.parametrize("terminal", [False, True])
def test_windows_inside_a_sequence_are_those_that_replay_gives(terminal):
    spec, rng = spec_of(image_space(8, 8), stack=2), np.random.default_rng(0)
    shard = ReplayShard(ShardLayout(spec, SampleWindow(3, 0.9, stack=2, sequence=5), 100), rng)
    rows = {name: field.zeros(9) for name, field in (shard.ring.layout.schema | POSITION_COLUMNS).items()}
    rows |= {"obs": rng.integers(256, size=(9, 1, 8, 8), dtype=np.uint8), "reward": rng.random(9, np.float32)}
    rows |= {"index": np.arange(9), "first": np.arange(9) == 0, "counted": np.arange(9) > 0}
    rows["terminated" if terminal else "truncated"][-1] = True
    assert shard.insert(Chunk(0, 0, 0, rows).encode()) is None
    columns = {name: torch.from_numpy(column) for name, column in gather(shard.ring, np.arange(1, 9)).items()}
    sequences = SequenceBatch(Batch(columns | {"weight": None}))
    reward, discount, later = sequences.windows([1, 2], 3, 0.9)
    for part, step in enumerate([1, 2]):
        found = slice(8 * part, 8 * part + 8 - step)
        torch.testing.assert_close(reward[found], columns["reward"][step:])
        torch.testing.assert_close(discount[found], columns["discount"][step:])
        assert torch.equal(later["obs"][found], columns["next_obs"][step:])
        assert torch.equal(sequences.observations([1, 2])["obs"][found], columns["obs"][step:])
        assert sequences.step_mask[:, step].tolist() == [True] * (8 - step) + [False] * step


VARIANTS = [
    {"jumps": 0},
    {"jumps": 0, "time_offset": 2, "latent_size": 16},
    {"transition_blocks": 2, "transition_norm": "group", "transition_residual": True},
    {"transition_norm": "none", "rescale": "none"},
    FLAT | {"rescale": "layer-norm", "projection": "bilinear", "predictor": "none"},
    FLAT | {"spec": spec_of(spaces.Dict(a=image_space(8, 8), b=spaces.Discrete(3))), "target_encoder": "separate"},
    {"projection": "q-output", "predictor": "mlp", "categorical": False, "dueling": False},
    {"projection": "mlp", "projection_size": 16, "target_encoder": "momentum", "target_tau": 0.5},
    {"projection": "none", "target_encoder": "separate", "local_weight": 1, "local_projection": "bilinear"},
    {"spr_weight": 0, "local_weight": 1, "target_encoder": "momentum", "target_tau": 0.5},
    {"local_weight": 1, "local_projection": "none", "encoder": "impala"},
    {"augment": "none", "dropout": 0.5, "target_interval": 2},
    {"predicted_q_weight": 1, "n_step": 3, "double": False},
]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("settings", VARIANTS, ids=lambda settings: "-".join(settings))
def test_every_part_builds_runs_learns_and_resumes(settings, precision, tmp_path):
    trainer = make_trainer("spr", precision, **settings)
    before, after = state_of(trainer), train(trainer, range(3))
    assert [key for key, _ in trainer.algorithm.named_parameters() if torch.equal(before[key], after[key])] == []
    (tmp_path / "saved").write_bytes(trainer.checkpoint())
    expected = train(trainer, range(3, 5))
    second = make_trainer("spr", precision, seed=1, **settings)
    second.load(tmp_path / "saved")
    torch.testing.assert_close(train(second, range(3, 5)), expected, rtol=0, atol=0)


def test_a_momentum_encoder_moves_its_share_of_the_way():
    trainer, name = (
        make_trainer("spr", target_encoder="momentum", learning_rate=0.1),
        "encoder.images.0.layers.0.weight",
    )
    before, after = state_of(trainer)[f"policy.network.{name}"], train(trainer, range(1))
    torch.testing.assert_close(
        after[f"targets.copy.network.network.{name}"], before.lerp(after[f"policy.network.{name}"], 0.01)
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"transition": "gru"}, "needs a flat latent"),
        ({"latent_size": 8}, "needs algo.transition gru"),
        (FLAT | {"transition_blocks": 1}, "belongs to the conv transition"),
        (FLAT | {"local_weight": 1}, "compares places"),
        ({"local_projection": "none"}, "does nothing"),
        ({"target_tau": 0.5}, "does nothing"),
        ({"projection_size": 8}, "does nothing"),
        ({"batch_size": 1}, "at least 2"),
        ({"spr_weight": 0}, "use dqn"),
        ({"jumps": 0, "predicted_q_weight": 1}, "needs a transition model"),
        ({"jumps": 0, "augment": "none"}, "predict itself"),
        ({"batch_size": 0}, "greater than or equal to 1"),
    ],
)
def test_combinations_that_make_no_sense_are_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        SPRConfig(**settings)

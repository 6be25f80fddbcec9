"""Each algorithm's update against the paper's, written out plainly with torch's own layers and optimiser."""

import copy

import pytest
import torch
from learning import AS_PUBLISHED, SPEC, fixed_batch, make_trainer, state_of, train
from torch import distributions, nn

LEARNING_RATE, TAU = 1e-3, 0.005


def plain(mlp, member=None):
    layers = []
    for layer in *mlp.hidden, mlp.output:
        weight, bias = (layer.weight, layer.bias) if member is None else (layer.weight[member], layer.bias[member])
        linear = nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": weight, "bias": bias})
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Paper:
    def __init__(self, policy, critics, count):
        self.policy, self.critics = plain(policy), nn.ModuleList(plain(critics.layers, i) for i in range(count))
        self.old_policy, self.old_critics = copy.deepcopy(self.policy), copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        groups = self.policy.parameters(), self.critics.parameters(), [self.log_alpha]
        self.optimizers = [torch.optim.Adam(group, LEARNING_RATE) for group in groups]

    def descend(self, which, loss):
        self.optimizers[which].zero_grad()
        loss.backward()
        self.optimizers[which].step()

    def fit_critics(self, batch, next_value):
        low, high = torch.tensor(SPEC.action.low), torch.tensor(SPEC.action.high)
        action = (batch.action - (low + high) / 2) / ((high - low) / 2)
        target = batch.reward + batch.discount * next_value.detach()
        losses = [(batch.weight * (q - target) ** 2).mean() for q in values(self.critics, batch.obs["obs"], action)]
        self.descend(1, sum(losses) / len(losses))

    def follow(self):
        for old, new in (self.old_policy, self.policy), (self.old_critics, self.critics):
            for target, source in zip(old.parameters(), new.parameters(), strict=True):
                target.data = (1 - TAU) * target.data + TAU * source.data

    def sample(self, obs):
        mean, raw = self.policy(obs).chunk(2, 1)
        normal = distributions.Normal(mean, (-5 + 3.5 * (raw.tanh() + 1)).exp())
        u = normal.loc + normal.scale * torch.randn(mean.shape)
        return u.tanh(), (normal.log_prob(u) - torch.log(1 - u.tanh() ** 2)).sum(1)

    def assert_equals(self, policy, critics, old_critics):
        pairs = [(self.policy, plain(policy))]
        for i in range(len(self.critics)):
            pairs += [
                (self.critics[i], plain(critics.layers, i)),
                (self.old_critics[i], plain(old_critics.network.layers, i)),
            ]
        for expected, actual in pairs:
            torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=3e-5)


def values(critics, obs, action):
    return torch.stack([critic(torch.cat([obs, action], 1))[:, 0] for critic in critics])


def side_by_side(trainer, paper_update):
    for number in range(6):
        torch.manual_seed(number)
        paper_update(number, fixed_batch(number))
        torch.manual_seed(number)
        trainer.update(fixed_batch(number), 0.0)


def test_sac():
    trainer = make_trainer("sac", **AS_PUBLISHED)
    sac = trainer.algorithm
    paper = Paper(sac.policy.head.layers, sac.critics, 2)

    def update(_, batch):
        obs, next_obs, alpha = batch.obs["obs"], batch.next_obs["obs"], paper.log_alpha.exp().item()
        action, log_pi = paper.sample(next_obs)
        paper.fit_critics(batch, values(paper.old_critics, next_obs, action).min(0).values - alpha * log_pi)
        action, log_pi = paper.sample(obs)
        paper.descend(0, (alpha * log_pi - values(paper.critics, obs, action).min(0).values).mean())
        paper.descend(2, -(paper.log_alpha * (log_pi.detach() - 2)).mean())
        paper.follow()

    side_by_side(trainer, update)
    paper.assert_equals(sac.policy.head.layers, sac.critics, sac.target_critics)
    assert sac.temperature.log.item() == pytest.approx(paper.log_alpha.item(), abs=1e-6)


def test_ddpg():
    trainer = make_trainer("ddpg", **AS_PUBLISHED)
    ddpg = trainer.algorithm
    paper = Paper(ddpg.policy.head.layers, ddpg.critic, 1)

    def update(_, batch):
        obs, next_obs = batch.obs["obs"], batch.next_obs["obs"]
        paper.fit_critics(batch, values(paper.old_critics, next_obs, paper.old_policy(next_obs).tanh())[0])
        paper.descend(0, -values(paper.critics, obs, paper.policy(obs).tanh()).mean())
        paper.follow()

    side_by_side(trainer, update)
    paper.assert_equals(ddpg.policy.head.layers, ddpg.critic, ddpg.target_critic)


def test_td3():
    trainer = make_trainer("td3", **AS_PUBLISHED)
    td3 = trainer.algorithm
    paper = Paper(td3.policy.head.layers, td3.critics, 2)

    def update(number, batch):
        obs, next_obs = batch.obs["obs"], batch.next_obs["obs"]
        action = (paper.old_policy(next_obs).tanh() + (0.2 * torch.randn(32, 2)).clamp(-0.5, 0.5)).clamp(-1, 1)
        paper.fit_critics(batch, values(paper.old_critics, next_obs, action).min(0).values)
        if number % 2 == 1:
            paper.descend(0, -values(paper.critics, obs, paper.policy(obs).tanh())[0].mean())
            paper.follow()

    side_by_side(trainer, update)
    paper.assert_equals(td3.policy.head.layers, td3.critics, td3.target_critics)


def test_drqv2():
    """On vectors, where its encoder does nothing. The noise has fallen halfway by the first update."""
    settings = {"policy_learning_rate": LEARNING_RATE, "critic_learning_rate": LEARNING_RATE, "tau": TAU}
    trainer = make_trainer("drqv2", **AS_PUBLISHED, spec=SPEC, noise_steps=20, warmup_steps=10, **settings)
    drq = trainer.algorithm
    paper = Paper(drq.policy.head.layers, drq.critics, 2)

    def noisy(obs, std):
        action = paper.policy(obs).tanh() + (std * torch.randn(32, 2)).clamp(-0.3, 0.3)
        return action - action.detach() + action.detach().clamp(-1, 1)

    def update(number, batch):
        obs, next_obs, std = batch.obs["obs"], batch.next_obs["obs"], 0.55 - 0.09 * number
        paper.fit_critics(batch, values(paper.old_critics, next_obs, noisy(next_obs, std)).min(0).values)
        paper.descend(0, -values(paper.critics, obs, noisy(obs, std)).min(0).values.mean())
        paper.follow()

    side_by_side(trainer, update)
    paper.assert_equals(drq.policy.head.layers, drq.critics, drq.target_critics)


def test_a_fixed_temperature_stays_fixed():
    trainer = make_trainer("sac", **AS_PUBLISHED, temperature=0.2, learn_temperature=False)
    train(trainer, range(5))
    assert trainer.metrics()["temperature"] == pytest.approx(0.2)


def test_a_state_independent_deviation_is_learned_and_the_same_everywhere():
    trainer = make_trainer("sac", **AS_PUBLISHED, state_independent_std=True)
    before = state_of(trainer)["policy.head.raw_log_std"]
    assert not torch.equal(train(trainer, range(3))["policy.head.raw_log_std"], before)
    log_std = trainer.algorithm.policy.head(fixed_batch(0).obs["obs"])[1]
    assert (log_std == log_std[0]).all()


def test_sac_with_a_delay_moves_its_policy_and_temperature_only_at_every_third_update():
    trainer, moved = make_trainer("sac", **AS_PUBLISHED, policy_delay=3), []
    for _ in range(6):
        before = state_of(trainer)
        trainer.update(fixed_batch(0), 0.0)
        after = state_of(trainer)
        moved.append({name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])})
    assert [{"policy", "temperature"} & names for names in moved] == [set(), set(), {"policy", "temperature"}] * 2
    assert all({"critics", "target_critics"} <= names for names in moved)

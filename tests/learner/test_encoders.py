import copy

import pytest
import torch
from learning import CASES, LEVERS, batch_for, image_space, make_trainer, spec_of, state_of, train

from volery.common.errors import UserError
from volery.learner.algorithms import ALGORITHMS
from volery.learner.backend.parameters import FlatParameters, gradients
from volery.learner.networks.encoders import Encoder, EncoderConfig
from volery.learner.networks.images import ARCHITECTURES


def images(count, side):
    return {"obs": torch.randint(256, (count, 4, 1, side, side), dtype=torch.uint8)}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_encoder_takes_its_smallest_image_keeps_rows_apart_and_is_close_in_bf16(name):
    torch.manual_seed(0)
    side = max(8, ARCHITECTURES[name].min_side)
    exact, obs = Encoder(spec_of(image_space(side, side)), EncoderConfig(encoder=name)), images(3, side)
    torch.testing.assert_close(exact(obs)[1:2], exact({"obs": obs["obs"][1:2]}), atol=1e-4, rtol=1e-4)
    results = []
    for encoder, dtype in (copy.deepcopy(exact), torch.bfloat16), (exact, torch.float32):
        flat = FlatParameters(encoder, dtype, fuse=False)
        (found,) = gradients((features := encoder(obs)).float().square().sum(), [flat])
        assert (features.shape, features.dtype) == ((3, encoder.size), dtype)
        assert all(gradient.any() for gradient in found)
        by_name = dict(zip(flat.names, found, strict=True))
        results.append([features.float(), torch.cat([by_name[key].float().flatten() for key in sorted(by_name)])])
    for fast, expected in zip(*results, strict=True):
        assert (fast - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(("name", "smallest"), [("der", 25), ("nature", 36), ("drq", 15), ("resnet18", 32)])
def test_too_small_an_image_is_refused_with_the_minimum(name, smallest):
    with pytest.raises(UserError, match=f"at least {smallest}x{smallest}"):
        Encoder(spec_of(image_space(64, smallest - 1)), EncoderConfig(encoder=name))
    config = EncoderConfig(encoder=name, augment=[{"name": "crop", "size": smallest - 1}])
    with pytest.raises(UserError, match=f"reaches it as {smallest - 1}x"):
        Encoder(spec_of(image_space(64, 64)), config)


@pytest.mark.parametrize(("name", "features"), [("auto", 3136), ("der", 576), ("drq", 39_200), ("impala", 3872)])
def test_published_sizes(name, features):
    assert Encoder(spec_of(image_space(84, 84)), EncoderConfig(encoder=name)).size == features


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "paint"])  # which has networks of its own
def test_every_algorithm_trains_any_encoder_on_augmented_images(name):
    action = {} if CASES[name][1].action.discrete else {"action": LEVERS}
    trainer = make_trainer(
        name, spec=spec_of(image_space(16, 16, 3), **action), encoder="impala", augment="crop,simclr"
    )
    before, after = state_of(trainer), train(trainer, range(2))
    of_encoder = [key for key in before if key.removeprefix("learner.").startswith("policy.") and ".encoder." in key]
    of_encoder = [key for key in of_encoder if ".contrast." not in key]
    assert len(of_encoder) == 30
    assert not any(torch.equal(before[key], after[key]) for key in of_encoder)
    rows = 32 if name in ("ppo", "appo", "reinforce") else 8
    assert trainer.algorithm.augmented(batch_for(trainer, 0)).next_obs["obs"].shape == (rows, 9, 15, 15)


def test_the_policy_s_loss_does_not_train_the_encoder():
    trainer = make_trainer("sac-pixels")
    before = state_of(trainer)
    trainer.algorithm.update_policy(trainer.algorithm.augmented(batch_for(trainer, 0)))
    moved = [key for key, value in state_of(trainer).items() if not torch.equal(value, before[key])]
    assert "policy.head.trunk.images.0.0.weight" in moved
    assert not [key for key in moved if "encoder" in key]

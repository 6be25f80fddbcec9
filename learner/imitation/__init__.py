"""Rewards that come from demonstrations, for any learner to train on."""

"""Imitation learning: rewards that come from demonstrations, for an RL algorithm to train on."""

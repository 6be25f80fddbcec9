"""SPR's interchangeable parts: the latent, the transition model, projections and predictors, and target encoders."""

"""The mathematics: models, tasks, noise, update rules, tricks and metrics, as pure functions."""

"""Rolling-window regression and forecasts."""

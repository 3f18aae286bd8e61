"""What forecasts need to know of TRL. Its trainers themselves run as Trainer does."""

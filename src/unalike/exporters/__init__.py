"""Export saved models to formats that run without unalike."""

"""Models that transformers or timm build from a config. Both are optional, so they are imported on use."""

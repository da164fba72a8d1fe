"""A whole sparse layer in static shapes, for any engine that pads its steps to buckets. docs/layer.md describes it."""

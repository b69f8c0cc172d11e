"""The hooks that a checkpoint's rotations put on a model's modules."""

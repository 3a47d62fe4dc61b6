"""The devices that run programs. Each has a compile half and a run half."""
